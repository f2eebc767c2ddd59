"""A wrong value in a stored record is named."""

import shutil

import numpy as np
import pytest
from helpers import QUICK_EVALUATION, ROOT, overconfident_logits, refusal, run_tst


@pytest.mark.parametrize(
    ("model", "old", "new", "message"),
    [
        ("head", "abstain_below: 2.0", "abstain_below: .nan", "`abstain_below` must be a finite number"),
        ("onnx", "abstain_below: 2.0", "abstain_below: high", "`abstain_below` must be a finite number"),
        ("head", "error_rate: 0.05", "error_rate: true", "`error_rate` must be a finite number"),
        ("head", "error_rate: 0.05", "error_rate: 0.05\n  error_rate: 0.1", "given twice"),
        ("head", "error_rate: 0.05", "error_rate: 0.05\n  coverge: 0.9", "`coverge` is not a known entry"),
        ("head", "  error_rate: 0.05\n", "", "`error_rate` is missing"),
        ("head", "ood_acceptance: 0.95", "ood_acceptance: null", "`ood_acceptance` must be a finite number"),
        ("head", "outputs: 9", "outputs: 9\n  taps: [3]", "`taps` must be a set of"),
        ("head", "- Dress", "- Coat", "'Coat' more than once"),
        ("head", "- Dress", "- 7", "must hold text"),
        ("head", "- Dress\n", "", "8 names, and the model 9 outputs"),
        ("onnx", "- Sandal\n", "", "2 names, and the model 3 outputs"),
        ("onnx", "classes:\n- Coat\n- Sandal\n- Trouser", "classes: abc", "must be a list"),
        ("head", "method: vtst-z2+ensemble", "method: [1]", "`method` must be text"),
        ("head", "mean:\n    - 0.5", "mean:\n    - .nan", "`mean` must be three numbers"),
        ("onnx", "std:\n    - 0.5", "std:\n    - 0", "three positive ones"),
        ("head", "interpolation: bilinear", "interpolation: smooth", "`interpolation` must name"),
        ("head", "size:\n    - 8\n    - 8\n    resize", "size: eight\n    resize", "positive numbers of pixels"),
        ("head", "mean:\n    - 0.5", "mean:\n    - true", "`mean` must be three numbers"),
        ("onnx", "std:\n    - 0.5", "std:\n    - 1.0e-60", "three positive ones"),
        ("onnx", "resize: null", "resize: true", "positive numbers of pixels"),
        ("head", "kind: head", "kind: tail", "Unknown calibrator"),
        ("head", "latent_dim: 2", "latent_dim: 200000", "larger than its stored weights"),
    ],
)
def test_a_wrong_value_in_a_calibrated_models_record_is_named(tmp_path, model, old, new, message):
    record = shutil.copytree(ROOT / f"tests/stored/v1/model-{model}", tmp_path / "model") / "calibrated.yaml"
    assert old in record.read_text()
    record.write_text(record.read_text().replace(old, new))
    error = refusal("predict", tmp_path / "model", ROOT / "tests/stored/v1/image.png")
    assert message in error
    assert "calibrated.yaml" in error


@pytest.mark.parametrize(
    ("old", "new"), [("- Dress", "- Coat"), ("- 0.21", "- .nan"), ("outputs: 9", "outputs: 900000000")]
)
def test_a_wrong_value_in_a_runs_record_is_named(tmp_path, old, new):
    record = shutil.copytree(ROOT / "tests/stored/v1/run", tmp_path / "run") / "config.yaml"
    record.write_text(record.read_text().replace(old, new))
    assert "`" in refusal("evaluate", tmp_path / "run", *QUICK_EVALUATION)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("guaranteed: false", "guaranteed: perhaps", "`guaranteed` must be true or false"),
        ("coverage: 0.9", "coverage: 90", "`coverage` must be below 1"),
        ("abstain_below:\n", "abstain_below:\n  - 0.5\n", "a list of one for each class"),
        ("columns: 3", "columns: 3\n  reading: {headers: [a, b, 3]}", "`headers` must be text"),
        ("- -1.0310262441635132", "- .nan", "`shortlist_from` must be"),
        ("role: resampled", "role: spare", "Unknown role"),
        ("pool: 1200", "pool: 0", "`pool` must be at least"),
        ("  digest: ", "  digest: a", "another held-out.safetensors"),
    ],
)
def test_a_wrong_value_about_a_promise_is_named(tmp_path, old, new, message):
    record = shutil.copytree(ROOT / "tests/stored/v3/calibrator", tmp_path / "model") / "calibrated.yaml"
    assert old in record.read_text()
    record.write_text(record.read_text().replace(old, new))
    assert message in refusal("export", tmp_path / "model", "--out", tmp_path / "new")


def test_a_shortlist_of_all_classes_is_a_valid_threshold(tmp_path):
    record = shutil.copytree(ROOT / "tests/stored/v3/calibrator", tmp_path / "model") / "calibrated.yaml"
    record.write_text(record.read_text().replace("- -1.0310262441635132", "- -.inf"))
    run_tst("export", tmp_path / "model", "--out", tmp_path / "new")
    assert "- -.inf" in (tmp_path / "new/calibrated.yaml").read_text()


def test_a_calibration_of_predictions_that_stored_the_default_heads_can_be_repeated(tmp_path):
    logits, labels = overconfident_logits(300)
    np.savez(tmp_path / "given.npz", logits=logits, labels=labels)
    words = "calibrate", "--predictions", tmp_path / "given.npz", "--error-rate", "none", "--out", tmp_path / "model"
    run_tst(*words)
    record = tmp_path / "model/calibrated.yaml"
    assert "latent_dims: []" in record.read_text()
    stored = record.read_text().replace("latent_dims: []", "latent_dims: [32, 64, 128]")
    record.write_text(stored := stored.replace("  head_dims: []\n", ""))
    run_tst(*words)
    assert record.read_text() == stored
