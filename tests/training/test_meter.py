import pytest
import torch
from helpers import overconfident_logits

from tst_utils.metrics.outcomes import ModelOutputs
from tst_utils.metrics.scores import Tally, tally_figures
from tst_utils.training.tracking import Meter


def test_training_meter_equals_the_tally():
    logits, labels = overconfident_logits(600)
    meter, expecting_more = Meter(600), Meter(601)
    for pair in zip(torch.from_numpy(logits).split(64), torch.from_numpy(labels).split(64), strict=True):
        meter.add(*pair)
        expecting_more.add(*pair)
    whole = tally_figures(Tally.of(ModelOutputs(logits).outcomes(labels), 10))
    assert meter.figures()[0] == pytest.approx({name: whole[name] for name in ("accuracy", "ece", "nll")})
    with pytest.raises(RuntimeError, match="600 images of 601"):
        expecting_more.figures()
