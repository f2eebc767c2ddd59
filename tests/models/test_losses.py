import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Normal, kl_divergence

from tst_utils.models.heads import kl_per_dimension
from tst_utils.models.losses import focal_cost
from tst_utils.registry import LOSSES

GENERATOR = torch.Generator().manual_seed(0)
LOGITS, LABELS = 3 * torch.randn(200, 4, generator=GENERATOR), torch.randint(4, (200,), generator=GENERATOR)
P_TRUE = LOGITS.double().softmax(1)[range(200), LABELS]


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_cross_entropy_is_torchs(smoothing):
    expected = F.cross_entropy(LOGITS, LABELS, reduction="none", label_smoothing=smoothing)
    torch.testing.assert_close(LOSSES.load("ce")(LOGITS, LABELS, smoothing), expected)


@pytest.mark.parametrize(("name", "gamma"), [("fl", 3), ("fla", torch.where(P_TRUE < 0.2, 5, 3))])
def test_focal_losses_equal_their_definitions(name, gamma):
    assert (P_TRUE < 0.2).any()
    assert (P_TRUE > 0.2).any()
    expected = -((1 - P_TRUE) ** gamma) * P_TRUE.log()
    torch.testing.assert_close(LOSSES.load(name)(LOGITS, LABELS), expected.float())


@pytest.mark.parametrize("name", list(LOSSES))
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_losses_are_float32_with_finite_gradients_at_the_extremes(name, dtype):
    logits = torch.tensor([[1e4, -1e4], [-1e4, 1e4], [0, 0]], dtype=dtype, requires_grad=True)
    loss = LOSSES.load(name)(logits, torch.zeros(3, dtype=torch.long))
    loss.sum().backward()
    assert loss.dtype == torch.float32
    assert loss[0] == 0 or name == "oko"
    assert loss.isfinite().all()
    assert logits.grad.isfinite().all()


def test_focal_gradient_is_finite_at_certainty_for_a_gamma_below_one():
    log_p = torch.zeros(1, requires_grad=True)
    focal_cost(log_p, 0.5).backward()
    assert log_p.grad.isfinite().all()


def test_kl_is_the_gaussian_divergence_divided_by_z():
    mean, log_variance = LOGITS, F.logsigmoid(LOGITS.flip(0))
    expected = kl_divergence(Normal(mean, (log_variance / 2).exp()), Normal(0, 1)).sum(1) / 4
    torch.testing.assert_close(kl_per_dimension(mean, log_variance), expected)


def test_kl_gradient_is_finite_at_the_extremes():
    raw = torch.tensor([[-1e4, 1e4]], requires_grad=True)
    kl_per_dimension(raw, F.logsigmoid(raw)).backward()
    assert raw.grad.isfinite().all()
