"""A model is served in the precision in which its thresholds were proved."""

import json

import numpy as np
import pytest
import torch
from helpers import refusal, run_tst, write_class_folders
from safetensors.numpy import load_file
from scipy.special import log_softmax

import tst_utils


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_class_folders(tmp_path_factory.mktemp("photos") / "all", 50)


def usual_gap(model, files):
    """Between each held-out image's log-probabilities in the proof, and the nearest that are served."""
    proved = log_softmax(load_file(model / "held-out.safetensors")["logits"], 1)
    served = np.array([list(answer.probabilities.values()) for answer in tst_utils.load(model).predict_many(files)])
    return np.median(np.abs(proved[:, None] - np.log(served)).max(2).min(1))


def test_a_model_that_was_calibrated_in_bf16_is_served_in_it(stored_run, photos, tmp_path):
    model, files = tmp_path / "model", sorted(photos.glob("*/*"))
    run_tst("calibrate", "--model", stored_run, "--data", photos, "--precision", "bf16", "--out", model)
    run_tst("export", model, "--out", tmp_path / "copy")
    assert usual_gap(model, files) == usual_gap(tmp_path / "copy", files) < 1e-4
    assert "proved in bf16" in refusal("export", model, "--onnx", tmp_path / "model.onnx")
    assert "proved in bf16" in refusal("predict", model, files[0], "--precision", "fp32")

    record = model / "calibrated.yaml"
    record.write_text(record.read_text().replace("precision: bf16", "precision: fp32"))
    assert usual_gap(model, files) > 1e-3
    assert "proved in fp32" in refusal("predict", model, files[0], "--precision", "bf16")
    record.write_text(record.read_text().replace("precision: fp32", "precision: half"))
    assert "Unknown `precision`" in refusal("predict", model, files[0])


@pytest.mark.slow
def test_a_network_that_is_stored_as_onnx_is_calibrated_in_fp32(photos, tmp_path, capsys):
    network = torch.nn.Sequential(torch.nn.AvgPool2d(8), torch.nn.Flatten(), torch.nn.Linear(48, 3))
    given = {"classes": ["Coat", "Sandal", "Trouser"], "image_size": 32, "mean": 0.5, "std": 0.5}
    tst_utils.calibrate(network, photos, tmp_path / "model", precision="bf16", **given)
    assert "calibrated in fp32 and not in bf16" in capsys.readouterr().err


def test_a_run_is_served_in_fp32_unless_asked(stored_run, photos):
    def confidence(*flags):
        return json.loads(run_tst("predict", stored_run, min(photos.glob("*/*")), "--json", *flags).stdout)[
            "confidence"
        ]

    assert confidence() == confidence("--precision", "fp32") != confidence("--precision", "bf16")
    assert confidence() == pytest.approx(confidence("--precision", "bf16"), abs=0.05)
