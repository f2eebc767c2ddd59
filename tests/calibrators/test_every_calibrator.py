"""One test over the registry, so a new entry is tested by being there."""

import numpy as np
import pytest
from helpers import assert_onnx_agrees, encode, in_pytorch, load_run, mean_result, run_tst

import tst_utils
from tst_utils.registry import CALIBRATORS


@pytest.mark.parametrize("name", list(CALIBRATORS))
def test_it_is_fitted_saved_loaded_and_exported_with_the_answers_that_are_reported(evaluated_run, tmp_path, name):
    row, out = f"vtst-z8+{name}" if "head" in CALIBRATORS.load(name).needs else name, tmp_path / "model"
    promise = "--error-rate", 0.5, "--coverage", 0.8, "--per-class"
    run_tst("export", evaluated_run, "--head", row, *promise, "--out", out)

    test = load_run(evaluated_run).splits.sets["test"]
    files = [encode(image) for image in test.read(0, len(test))]
    served = np.array([list(answer.probabilities.values()) for answer in tst_utils.load(out).predict_many(files)])
    nll = -np.log(served[np.arange(len(test)), test.labels]).mean()
    assert nll == pytest.approx(mean_result(evaluated_run, row, "test", "nll"), rel=1e-5)
    base_nll = mean_result(evaluated_run, "base", "test", "nll")
    assert (abs(nll - base_nll) > 1e-4) == (name != "base") or name == "laplace"  # It cannot raise a low confidence.
    assert nll < 1.25 * base_nll or "head" in CALIBRATORS.load(name).needs  # The test's heads hardly train.
    assert_onnx_agrees(in_pytorch(out), out / "model.onnx", files[::25])
