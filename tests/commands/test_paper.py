"""The study's own CNN on real CIFAR-10."""

import pytest
from helpers import LAUNCH, finish, load_run, mean_result, run_tst, start

from tst_utils.calibrators.base import FitInputs, LastLayer, fit_calibrator

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def published_cnn(real_data, tmp_path_factory):
    run = tmp_path_factory.mktemp("cnn")
    adopt = "--init-weights", real_data / "cnn-cifar10.safetensors", "--epochs", 0, "--precision", "fp32"
    finish(
        start(
            *LAUNCH,
            "train_base.py",
            "--model",
            "cnn",
            "--dataset",
            "cifar10",
            "--data-dir",
            real_data,
            *adopt,
            "--out",
            run,
        )
    )
    return run


def test_the_published_cnn_gives_the_papers_row(published_cnn):
    printed = run_tst("evaluate", published_cnn, "--ood", "cifar100").stdout
    rows = [line.replace("†", "").split()[1:] for line in printed.splitlines() if line.startswith("base")]
    assert rows == [["70.83", "0.803", "19.46", "0.8369", "0.3993", "0.7641"], ["0.6949", "0.870"]]
    assert mean_result(published_cnn, "base", "train", "nll") == pytest.approx(0.76414, abs=1e-5)


def test_the_truncated_fit_stops_where_the_published_code_does(published_cnn):
    loaded_run = load_run(published_cnn)
    test = loaded_run.store().of(loaded_run.splits.sets["test"], "test")
    layer = LastLayer.of(loaded_run.backbone.classifier)
    fit_inputs = FitInputs(test, 10, lambda features: 3 * layer(features))
    truncated, converged = (
        fit_calibrator(name, fit_inputs, print).calibrator for name in ("temperature-truncated", "temperature")
    )
    assert truncated.temperature == pytest.approx(1.79, abs=0.02)
    assert converged.temperature == pytest.approx(3.11, abs=0.1)
