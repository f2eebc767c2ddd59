"""Batched augmentation and resizing against torchvision and Pillow, and the seeded corruptions."""

import numpy as np
import pytest
import torch
from helpers import random_images
from PIL import Image
from torchvision import transforms
from torchvision.transforms import functional

from tst_utils import Preprocessing
from tst_utils.config.names import SYNTHETIC
from tst_utils.data.augment import Augmentation
from tst_utils.data.batches import ToInput
from tst_utils.data.corruptions import CORRUPTIONS, CorruptedSet, distorted_views
from tst_utils.data.datasets import demo_source
from tst_utils.data.preprocessing import Geometry

MEAN, STD, CPU = (0.5, 0.4, 0.3), (0.2, 0.25, 0.3), torch.device("cpu")


def test_batched_augmentation_equals_torchvision_image_by_image():
    images, draws = random_images(40)[:, :, :24].copy(), Augmentation.draw("on", 40, "test")
    expected = []
    for pixels, (top, left, flip) in zip(images, draws.crops.tolist(), strict=True):
        image = functional.crop(functional.pad(Image.fromarray(pixels), 4), top, left, 32, 24)
        expected.append(
            functional.normalize(functional.to_tensor(functional.hflip(image) if flip else image), MEAN, STD)
        )
    ours = ToInput(Preprocessing.of((32, 24), MEAN, STD), CPU)(torch.from_numpy(images), draws)
    torch.testing.assert_close(ours, torch.stack(expected))
    assert ours.is_contiguous(memory_format=torch.channels_last)


def test_draws_cover_every_crop_and_flip_and_differ_by_purpose():
    crops, again, others = (Augmentation.draw("on", 5000, purpose).crops for purpose in ("one", "one", "two"))
    assert len(np.unique(crops, axis=0)) == 9 * 9 * 2
    assert np.array_equal(crops, again)
    assert not np.array_equal(crops, others)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize(("size", "resize"), [(224, 224), (21, 24), (48, 55)])
def test_resizing_on_the_device_and_of_files_equals_torchvision(interpolation, size, resize):
    image = Image.fromarray(random_images(1, 6)[0] // 2 + 64).resize((50, 37), Image.Resampling.BILINEAR)
    steps = [transforms.Resize(resize, transforms.InterpolationMode(interpolation)), transforms.CenterCrop(size)]
    expected = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])(image)
    preprocessing = Preprocessing.of(size, MEAN, STD, resize=resize, interpolation=interpolation)
    to_input = ToInput(preprocessing, CPU)
    torch.testing.assert_close(to_input(torch.tensor(preprocessing.geometry.apply(image))[None])[0], expected)
    one_level = 1.01 / 255 / min(STD)
    torch.testing.assert_close(to_input(torch.tensor(np.asarray(image))[None])[0], expected, atol=one_level, rtol=0)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos", "hamming", "box"])
@pytest.mark.parametrize("resize", [24, 224])
def test_every_filter_equals_pillows_where_sharp_edges_overshoot(interpolation, resize):
    image, geometry = random_images(1, 50)[0, :37] // 128 * 255, Geometry((21, 21), resize, interpolation)
    ours = ToInput(Preprocessing(geometry, (0.0,) * 3, (1 / 255,) * 3), CPU)(torch.tensor(image)[None])[0]
    difference = np.abs(ours.permute(1, 2, 0).numpy() - geometry.apply(Image.fromarray(image)))
    assert difference.max() <= 2.01
    assert difference.mean() < 0.5


@pytest.fixture(scope="module")
def clean():
    return demo_source("test").load(np.arange(30), None, None)[0]


@pytest.mark.parametrize("corruption", SYNTHETIC)
def test_corruptions_grow_with_severity_and_do_not_depend_on_the_batch(clean, corruption):
    original = clean.read(0, 30).astype(float)
    sets = [CorruptedSet.of(clean, corruption, severity) for severity in range(1, 6)]
    distances = [np.abs(own.read(0, 30) - original).mean() for own in sets]
    assert np.all(np.diff([0, *distances]) > 0)
    assert np.array_equal(sets[2].read(0, 30)[11:17], sets[2].read(11, 17))
    assert np.array_equal(clean.read(0, 30), original)
    assert len({own.digest for own in (clean, *sets)}) == 6
    assert tuple(CORRUPTIONS) == SYNTHETIC


def test_distorted_views_are_seeded_and_differ(clean):
    first, second, *_ = distorted_views(clean, 4).values()
    assert np.array_equal(first.read(0, 30)[5:9], first.read(5, 9))
    assert not np.array_equal(first.read(0, 30), second.read(0, 30))
    assert first.digest != second.digest
