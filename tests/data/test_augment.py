"""The batched augmentations against torchvision's, image by image."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

from tst_utils.data.augment import AUGMIX, OPERATIONS, PADDING, TRIVIAL, Augmentation

THEIR_NAMES = {"colour": "Color", "autocontrast": "AutoContrast", "shift-x": "TranslateX", "shift-y": "TranslateY"}
HEIGHT, WIDTH = 32, 48


def their_name(name):
    return THEIR_NAMES.get(name, name.title().replace("-", ""))


def photos(count):
    """Smooth images that use only part of the range, so that every operation changes them."""
    coarse = np.random.default_rng(0).integers(30, 240, (count, 6, 8, 3), np.uint8)
    return torch.from_numpy(np.stack([Image.fromarray(image).resize((WIDTH, HEIGHT)) for image in coarse]))


def their_operation(transform, image, name, magnitude, kind):
    if kind == "augmix" and name.startswith("shift"):
        magnitude *= WIDTH if name == "shift-x" else HEIGHT
    arguments = their_name(name), float(magnitude), transform.interpolation, transform._fill
    return transform._apply_image_or_video_transform(image, *arguments)


@pytest.mark.parametrize(("kind", "count"), [("trivial", 300), ("augmix", 40)])
def test_each_image_equals_torchvisions_operations_with_its_draws(kind, count):
    transform = v2.TrivialAugmentWide() if kind == "trivial" else v2.AugMix(all_ops=False)
    images, drawn = photos(count), Augmentation.draw(kind, count, "test")
    for position, ours in enumerate(drawn(images)):
        top, left, flip = drawn.crops[position].tolist()
        image = v2.functional.pad(images[position].permute(2, 0, 1), PADDING)
        image = v2.functional.crop(image, top, left, HEIGHT, WIDTH)
        image = image.flip(2) if flip else image
        expected = image * (1 - drawn.weights[position].sum())
        for chain, weight in enumerate(drawn.weights[position]):
            changed = image
            for at, magnitude in zip(drawn.operations[position, chain], drawn.magnitudes[position, chain], strict=True):
                changed = their_operation(transform, changed, OPERATIONS[at], magnitude, kind)
            expected += changed * weight
        # A source that lies exactly between two pixels may be rounded either way.
        off = (ours.permute(2, 0, 1) - expected).abs() > 1.01
        assert off.float().mean() < 0.03, [OPERATIONS[at] for at in drawn.operations[position].ravel()]


@pytest.mark.parametrize("kind", ["trivial", "augmix"])
def test_the_magnitudes_are_torchvisions(kind):
    ours, theirs, bins, used = {
        "trivial": (TRIVIAL, v2.TrivialAugmentWide._AUGMENTATION_SPACE, 31, 31),
        "augmix": (AUGMIX, v2.AugMix._PARTIAL_AUGMENTATION_SPACE, 10, 3),
    }[kind]
    assert set(map(their_name, ours)) == set(theirs)
    for name, magnitudes in ours.items():
        levels_of, signed = theirs[their_name(name)]
        levels = [0] if (levels := levels_of(bins, 1, 1)) is None else levels[:used].tolist()
        assert sorted(magnitudes) == pytest.approx(sorted(levels + [-level for level in levels if signed]), abs=1e-5)


def test_every_image_has_its_own_draws():
    trivial, augmix = (Augmentation.draw(kind, 20_000, "test") for kind in ("trivial", "augmix"))
    assert np.bincount(trivial.operations.ravel()) / 20_000 == pytest.approx([1 / 14] * 14, abs=0.01)
    assert len(np.unique(trivial.magnitudes[trivial.operations == OPERATIONS.index("rotate")])) == 61
    depths = (augmix.operations != OPERATIONS.index("identity")).sum(-1)
    assert np.bincount(depths.ravel()) / depths.size == pytest.approx([0, 1 / 3, 1 / 3, 1 / 3], abs=0.01)
    assert np.quantile(augmix.weights.sum(1), [0.1, 0.5, 0.9]) == pytest.approx([0.1, 0.5, 0.9], abs=0.02)
