from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import random_images

from tst_utils import Preprocessing, TstError
from tst_utils.data.augment import Augmentation
from tst_utils.data.batches import ToInput
from tst_utils.data.images import ImageSet
from tst_utils.models.backbone import Backbone
from tst_utils.models.networks import wide_resnet
from tst_utils.training.features import FeatureStore
from tst_utils.training.runtime import Runtime

IMAGES = ImageSet.whole(random_images(50), np.zeros(50))
PREPROCESSING = Preprocessing.of(32, [0.5] * 3, [0.25] * 3)


def backbone(preprocessing=PREPROCESSING):
    torch.manual_seed(0)
    network = wide_resnet(3, 10, 1, 0.5)
    network(torch.randn(8, 3, 32, 32))  # Moves the BatchNorm statistics off their start.
    return Backbone(network, preprocessing)


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr("tst_utils.training.features.SHARD_IMAGES", (16, 16))


@pytest.mark.parametrize("view", [None, 3])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 0.05)])
def test_stored_features_equal_a_plain_forward_pass(tmp_path, view, precision, tolerance):
    stored = FeatureStore(backbone(), tmp_path, precision, Runtime()).of(IMAGES, "", view).values
    draws = None if view is None else Augmentation.draw("on", 50, "view", view)
    plain = backbone().network[:-1](ToInput(PREPROCESSING, torch.device("cpu"))(torch.from_numpy(IMAGES.store), draws))
    np.testing.assert_allclose(stored, plain.detach(), atol=tolerance)
    assert stored.dtype == np.float32
    assert isinstance(stored.base, np.memmap)


def test_the_key_covers_all_that_features_depend_on_and_nothing_else(tmp_path):
    weights, buffers, pixels = backbone(), backbone(), IMAGES.store.copy()
    weights.network.stem.weight.data[0, 0, 0, 0] += 1
    buffers.network.bn.running_mean[0] += 1
    pixels[49, 0, 0, 0] ^= 1
    cases = [
        (backbone(), "fp32", IMAGES, None),
        (weights, "fp32", IMAGES, None),
        (buffers, "fp32", IMAGES, None),
        (backbone(replace(PREPROCESSING, mean=(0, 0, 0))), "fp32", IMAGES, None),
        (backbone(), "bf16", IMAGES, None),
        (backbone(), "fp32", replace(IMAGES, store=pixels), None),
        (backbone(), "fp32", IMAGES, 0),
        (backbone(), "fp32", IMAGES, 1),
    ]
    same = backbone(), "fp32", ImageSet.whole(IMAGES.store.copy(), np.ones(50)), None
    for model, precision, images, view in [*cases, same]:
        FeatureStore(model, tmp_path, precision, Runtime()).of(images, "", view)
    assert len(list(tmp_path.glob("features/[!.]*"))) == len(cases)


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-40], lambda data: b"", lambda data: data[:500] + b"!" + data[501:]]
)
def test_a_damaged_entry_is_rebuilt(tmp_path, damage, capsys):
    store = FeatureStore(backbone(), tmp_path, "fp32", Runtime())
    expected = store.of(IMAGES, "").values.copy()
    [file] = tmp_path.glob("features/*.npy")
    file.write_bytes(damage(file.read_bytes()))
    assert np.array_equal(store.of(IMAGES, "").values, expected)
    assert "damaged" in capsys.readouterr().err


def test_extraction_goes_on_from_the_last_finished_shard(tmp_path, monkeypatch, backbone_passes):
    store, read = FeatureStore(backbone(), tmp_path, "fp32", Runtime()), ImageSet.read
    assert IMAGES.digest

    def interrupted(self, start, stop):
        if start >= 32:
            raise KeyboardInterrupt
        return read(self, start, stop)

    with monkeypatch.context() as patch:
        patch.setattr(ImageSet, "read", interrupted)
        with pytest.raises(KeyboardInterrupt):
            store.of(IMAGES, "")
    resumed = store.of(IMAGES, "").values
    assert sum(backbone_passes) == 50
    assert np.array_equal(
        resumed, FeatureStore(backbone(), tmp_path / "other", "fp32", Runtime()).of(IMAGES, "").values
    )


def test_two_jobs_share_a_cache(tmp_path):
    stores = [FeatureStore(backbone(), tmp_path, "fp32", Runtime()) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda store: [store.of(IMAGES, "", view).values for view in range(6)], stores)
    assert np.array_equal(first, second)
    assert len(list(tmp_path.glob("features/[!.]*"))) == 6


def test_a_lack_of_disk_is_reported_before_any_pass(tmp_path, monkeypatch, backbone_passes):
    import shutil

    usage = shutil.disk_usage(tmp_path)._replace(free=20_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(TstError, match="Storing features needs"):
        FeatureStore(backbone(), tmp_path, "fp32", Runtime()).of_all(
            {"one": IMAGES, "two": IMAGES.subset(np.arange(40))}
        )
    assert backbone_passes == []


def test_a_users_module_may_use_view_and_a_change_to_its_code_is_seen(tmp_path):
    class Network(torch.nn.Module):
        def __init__(self, activation):
            super().__init__()
            torch.manual_seed(0)
            self.conv, self.fc, self.activation = torch.nn.Conv2d(3, 2, 16, 16), torch.nn.Linear(8, 2), activation

        def forward(self, x):
            return self.fc(self.activation(self.conv(x)).view(len(x), -1))

    stores = (
        FeatureStore(Backbone(Network(own), PREPROCESSING, True), tmp_path, "fp32", Runtime())
        for own in (torch.relu, torch.tanh)
    )
    assert [store.of(IMAGES, "").values.min() < 0 for store in stores] == [False, True]


def test_extraction_halves_its_batch_when_memory_is_short(tmp_path, monkeypatch):
    expected, plain = (
        FeatureStore(backbone(), tmp_path / "ample", "fp32", Runtime()).of(IMAGES, "").values,
        Backbone.features,
    )

    def cramped(self, pixels):
        if len(pixels) > 5:
            raise torch.OutOfMemoryError
        return plain(self, pixels)

    monkeypatch.setattr(Backbone, "features", cramped)
    np.testing.assert_allclose(
        FeatureStore(backbone(), tmp_path, "fp32", Runtime()).of(IMAGES, "").values, expected, atol=1e-5
    )
