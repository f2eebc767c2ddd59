import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Normal, kl_divergence

from tst_utils.config.stages import HeadConfig
from tst_utils.data.feature_set import FeatureSet
from tst_utils.models import heads
from tst_utils.models.heads import HeadShape, StackedLinear, seeded_generators
from tst_utils.registry import HEADS
from tst_utils.scripts.train_head import HeadTrainer, epochs
from tst_utils.training.runtime import Runtime

CPU = torch.device("cpu")
D, Z, CLASSES = 12, 5, 3


def feature_set(count, seed):
    values = np.random.default_rng(seed).standard_normal((count, D), np.float32)
    return FeatureSet(values, values[:, :CLASSES].argmax(1))


VIEWS, VAL = [feature_set(70, 0), feature_set(70, 1)], feature_set(30, 2)


def trainer(seeds, **settings):
    config = HeadConfig(base="unused", **{"latent_dim": Z, "batch_size": 16, "lr": 0.01} | settings)
    return HeadTrainer(config, HeadShape.of(config, D, CLASSES), seeds, VIEWS, VAL, Runtime())


class PlainHead(nn.Module):
    """The paper's head, written without a thought for speed."""

    def __init__(self, layers, variational):
        super().__init__()

        def encoder():
            if layers == 4:
                return nn.Sequential(
                    nn.Linear(D, 6 * Z), nn.ReLU(), nn.Linear(6 * Z, 3 * Z), nn.ReLU(), nn.Linear(3 * Z, Z)
                )
            return nn.Sequential(nn.Linear(D, 3 * Z), nn.ReLU(), nn.Linear(3 * Z, Z)) if layers == 3 else nn.Identity()

        self.mean = encoder()
        self.variance = encoder() if variational else None
        self.classifier = nn.Linear(D if layers == 1 else Z, CLASSES)


def of_seed(state, position):
    return {name: tensor[position].clone() for name, tensor in state.items()}


@pytest.mark.parametrize(
    "settings",
    [
        {"layers": 1},
        {"layers": 3},
        {"layers": 4, "loss": "fl"},
        {"method": "vtst"},
        {"method": "vtst", "layers": 4, "train_samples": 3, "kl_weight": 0.5},
    ],
    ids=str,
)
def test_stacked_training_equals_a_plain_module_trained_alone(settings):
    stacked = trainer([3, 7, 9], **settings)
    config = stacked.config
    plain = PlainHead(config.layers, (config.method == "vtst"))
    plain.load_state_dict(of_seed(stacked.stack.state_dict(), 1))
    optimizer = torch.optim.Adam(plain.parameters(), config.lr)

    def classification(logits, labels):
        nll = F.cross_entropy(logits, labels, reduction="none")
        return (nll * (1 - (-nll).exp()) ** 3 if config.loss == "fl" else nll).mean()

    for epoch in range(3):
        next(epochs(stacked))
        view = VIEWS[epoch % 2]
        [order], [noise] = (seeded_generators([7], CPU, purpose, epoch) for purpose in ("order", "noise"))
        for batch in torch.randperm(70, generator=order).split(16):
            x, labels = torch.from_numpy(view.values)[batch], torch.from_numpy(view.labels)[batch]
            if config.method == "vtst":
                q = Normal(plain.mean(x), plain.variance(x).sigmoid().sqrt())
                samples = q.loc + q.scale * torch.randn(config.train_samples, len(x), Z, generator=noise)
                loss = sum(classification(plain.classifier(z), labels) for z in samples) / len(samples)
                loss = loss + config.kl_weight * kl_divergence(q, Normal(0, 1)).sum(1).mean() / Z
            else:
                loss = classification(plain.classifier(plain.mean(x)), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    torch.testing.assert_close(of_seed(stacked.stack.state_dict(), 1), plain.state_dict(), atol=2e-5, rtol=0)


def test_a_seed_keeps_its_own_best_epoch_whichever_seeds_run_beside_it():
    together, alone = trainer(range(6), method="vtst", lr=0.1), trainer([4], method="vtst", lr=0.1)
    losses, weights = [], []
    for _ in range(8):
        losses.append(next(epochs(together))[1][4]["loss"])
        weights.append(of_seed(together.stack.state_dict(), 4))
        next(epochs(alone))
    assert len({best.epoch for best in together.best_epochs}) > 1
    assert together.best_epochs[4].epoch == alone.best_epochs[0].epoch == np.argmin(losses) + 1
    torch.testing.assert_close(of_seed(together.best_weights, 4), weights[np.argmin(losses)], atol=0, rtol=0)
    torch.testing.assert_close(of_seed(together.best_weights, 4), of_seed(alone.best_weights, 0), atol=1e-4, rtol=0)


def test_patience_gives_a_seed_the_same_result_in_any_company():
    trainers = [trainer(seeds, lr=0.1, patience=2, epochs=50) for seeds in (range(6), *([seed] for seed in range(6)))]
    for own in trainers:
        list(epochs(own))
    assert trainers[0].epoch < 50
    assert [own.epoch for own in trainers[0].best_epochs] == [own.best_epochs[0].epoch for own in trainers[1:]]


@pytest.mark.parametrize("method", list(HEADS))
def test_every_head_learns_counts_its_parameters_and_answers_alike_alone_and_in_a_stack(method):
    training = trainer([0, 1], method=method)
    for _ in range(30):
        next(epochs(training))
    assert min(best.validation["accuracy"] for best in training.best_epochs) > 60  # Chance is 33.
    stack, x = training.stack, torch.from_numpy(VAL.values)
    assert sum(parameter.numel() for parameter in stack.parameters()) == 2 * stack.shape.parameters
    both, alone = (head(x, head.fresh_noise(3, 30, "")) for head in (stack, stack.first_seed()))
    assert both.shape == (2, 30, CLASSES)
    torch.testing.assert_close(both[:1], alone)


def test_initial_weights_are_pytorchs_default_and_differ_by_seed():
    shape = HeadShape("vtst", 400, 10, 100, 3)
    stack = shape.build([0, 1])
    ours, theirs = stack.mean[0].weight.detach(), nn.Linear(400, 300).weight.detach()
    assert ours.abs().max().item() == pytest.approx(theirs.abs().max().item(), rel=0.01)
    assert ours.std().item() == pytest.approx(theirs.std().item(), rel=0.01)
    assert not torch.equal(ours[0], ours[1])
    assert not torch.equal(ours, stack.variance[0].weight)


def test_a_prediction_is_the_mean_of_m_softmax_outputs():
    stack, x = HeadShape("vtst", D, CLASSES, Z, 3).build([5]), torch.from_numpy(VAL.values)
    plain = PlainHead(3, True)
    plain.load_state_dict(of_seed(stack.state_dict(), 0))
    [noise] = seeded_generators([5], CPU, "prediction", "name")
    samples = [
        plain.mean(x) + plain.variance(x).sigmoid().sqrt() * torch.randn(30, Z, generator=noise) for _ in range(4)
    ]
    expected = torch.stack([plain.classifier(z).softmax(1) for z in samples]).mean(0)
    torch.testing.assert_close(stack(x, stack.fresh_noise(4, 30, "name"))[0].softmax(1), expected)


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("shared_input", [False, True])
def test_stacked_product_and_gradients_equal_autograds(shared_input, onednn, monkeypatch):
    if onednn and not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(heads, "_onednn_is_faster", lambda: onednn)
    monkeypatch.setattr(heads, "ONEDNN_FROM_PRODUCTS", 0)
    torch.manual_seed(0)
    layer = StackedLinear(20, 11, seeded_generators(range(3), CPU))
    inputs = [torch.randn(1 if shared_input else 3, 37, 20, requires_grad=True), layer.weight, layer.bias]
    x, gradient = inputs[0].expand(3, -1, -1), torch.randn(3, 37, 11)
    fast, plain = layer(x), x @ layer.weight.mT + layer.bias[:, None]
    gradients = torch.autograd.grad(fast, inputs, gradient)
    torch.testing.assert_close(fast, plain)
    torch.testing.assert_close(gradients, torch.autograd.grad(plain, inputs, gradient))
    assert gradients[1].is_contiguous()
