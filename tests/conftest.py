import contextlib
import gc
import os
import shutil
import tempfile
from pathlib import Path

import pytest

# Set before torch or huggingface_hub load. The real data is kept from every test that does not ask for it.
REAL_DATA = os.environ.pop("TST_DATA_DIR", None) or os.environ.get("TST_TEST_DATA")
os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", TST_TEST_DATA=REAL_DATA or "")
os.environ.setdefault("HF_HUB_OFFLINE", "1")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
if not os.environ.get("TST_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Exact comparisons hold on a CPU only.

from helpers import QUICK_EVALUATION, QUICK_HEAD, TINY, loopback_server, run_tst, write_class_folders  # noqa: E402
from loopback_hub import Hub  # noqa: E402

gc.set_threshold(100_000)  # An ONNX export makes many objects, and collecting them often costs a fifth of its time.

HUB, SESSION = Hub(), contextlib.ExitStack()
if os.environ["HF_HUB_OFFLINE"] != "0":
    # The libraries read these once. So a test that turns offline mode off can reach nothing but our own Hub.
    os.environ["HF_ENDPOINT"] = SESSION.enter_context(loopback_server(HUB.respond))
    os.environ["HF_HOME"] = SESSION.enter_context(tempfile.TemporaryDirectory())
    os.environ.update(HF_UPDATE_DOWNLOAD_COUNTS="0", HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_XET="1")

if not os.environ.get("TST_TEST_GPU"):  # The GPU tests need only pytest, which Colab and Kaggle ship.
    from hypothesis import settings

    settings.register_profile("quick", max_examples=30, derandomize=True, deadline=None, database=None)
    settings.load_profile("quick")


def pytest_unconfigure():
    SESSION.close()


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    """An empty Hub on loopback, for this process and those that it starts."""
    import datasets
    from huggingface_hub import HfFileSystem, constants

    assert constants.ENDPOINT.startswith("http://127.0.0.1:"), "Run this test without HF_HUB_OFFLINE=0."
    for name, value in {"HF_HUB_OFFLINE": 0, "HF_HUB_CACHE": str(tmp_path_factory.mktemp("hub"))}.items():
        monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(constants, name, value)
    for name in ("HF_HUB_OFFLINE", "USE_PARQUET_EXPORT"):
        monkeypatch.setattr(datasets.config, name, False)
    HfFileSystem.clear_instance_cache()
    HUB.__init__()
    return HUB


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["TST_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def real_data():
    if not REAL_DATA:
        pytest.skip("needs TST_DATA_DIR, a folder with real CIFAR-10, CIFAR-100 and the study's CNN weights")
    return Path(REAL_DATA).absolute()


@pytest.fixture(scope="session")
def stored_run(tmp_path_factory):
    """A small CNN on the demo's images. Read it, or copy it through `run`."""
    folder = tmp_path_factory.mktemp("stored") / "run"
    run_tst("train-base", *TINY, "--limit", 300, "--epochs", 8, "--lr", 3e-3, "--augment", "on", "--out", folder)
    return folder


@pytest.fixture(scope="session")
def wrn_run(tmp_path_factory):
    """Unlike the CNN's, its early layers can be read. Only read it."""
    folder = tmp_path_factory.mktemp("wrn") / "run"
    run_tst(
        "train-base", *TINY, "--model", "wrn-10-1", "--limit", 300, "--epochs", 4, "--recipe", "quick", "--out", folder
    )
    return folder


@pytest.fixture(scope="session")
def evaluated_run(stored_run, tmp_path_factory):
    """The stored run with the head vtst-z8, and a row for every calibrator. Only read it."""
    from tst_utils.registry import CALIBRATORS

    run = shutil.copytree(stored_run, tmp_path_factory.mktemp("evaluated") / "run")
    run_tst("train-head", "--base", run, *QUICK_HEAD, "--method", "vtst", "--epochs", 10, "--batch-size", 32)
    calibrators = [name for name in CALIBRATORS if name != "base"]
    run_tst("evaluate", run, *QUICK_EVALUATION, "--calibrators", *calibrators, "--ood", "demo-held-out")
    return run


@pytest.fixture(scope="session")
def calibrated(stored_run, tmp_path_factory):
    """The stored run, calibrated with a promise that holds, beside `photos` and the labelled `new`. Only read them."""
    place = tmp_path_factory.mktemp("calibrated")
    write_class_folders(place / "new", 100, skip=150)
    data = "--data", write_class_folders(place / "photos", 150), "--error-rate", 0.1, "--coverage", 0.9
    run_tst("calibrate", "--model", stored_run, *data, "--out", place / "model", status=0)
    return place / "model"


@pytest.fixture
def run(stored_run, tmp_path):
    return shutil.copytree(stored_run, tmp_path / "run")


@pytest.fixture
def images(tmp_path):
    return write_class_folders(tmp_path / "images", 40)


@pytest.fixture
def brief_heads(monkeypatch):
    """`tst calibrate` trains its heads for a few epochs only."""
    monkeypatch.setattr("tst_utils.commands.candidates.MOST_EPOCHS", 4)


@pytest.fixture
def backbone_passes(monkeypatch):
    """The size of every batch that goes through a backbone for its features, in PyTorch."""
    import torch

    from tst_utils.models.backbone import Backbone

    sizes, features = [], Backbone.features

    def counted(backbone, pixels):
        if not torch.compiler.is_exporting():  # There, asking for the size would fix it in the ONNX model.
            sizes.append(len(pixels))
        return features(backbone, pixels)

    monkeypatch.setattr(Backbone, "features", counted)
    return sizes


@pytest.fixture(scope="session")
def tiny_vit(tmp_path_factory):
    """A saved transformers classifier for three of the demo's classes."""
    import torch
    from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessor

    folder = tmp_path_factory.mktemp("vit")
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    torch.manual_seed(0)
    config = ViTConfig(**shape, image_size=224, patch_size=56, id2label={0: "Trouser", 1: "Sandal", 2: "Coat"})
    ViTForImageClassification(config).save_pretrained(folder)
    ViTImageProcessor().save_pretrained(folder)
    return folder
