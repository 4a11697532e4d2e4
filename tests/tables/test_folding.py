import pytest
import torch
from torch import nn
from torch.nn import functional

from noiseplan.advice.running.losses import behaves_as_regression, forgiving
from noiseplan.tables.ends import ends_of


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.a, self.b, self.c, self.wiring = nn.Linear(3, 3), nn.Linear(3, 1), nn.Linear(3, 1), wiring

    def forward(self, x):
        return self.wiring(self, x)


def zeroed(model):
    nn.init.zeros_(model.b.weight)
    return model


# Each gives a model, how many layers read its inputs, and whether one gives its outputs.
MODELS = {
    "linear": lambda: (nn.Linear(3, 1), 1, True),
    "no bias": lambda: (nn.Linear(3, 1, bias=False), 1, True),
    "dropout": lambda: (
        nn.Sequential(nn.Dropout(), nn.Linear(3, 4), nn.ReLU(True), nn.Linear(4, 1)),
        1,
        True,
    ),
    "squeezed": lambda: (Wired(lambda m, x: m.b(m.a(x).tanh()).squeeze(-1)), 1, True),
    "wide and deep": lambda: (Wired(lambda m, x: m.b(m.a(x).tanh()) + m.c(x)), 2, False),
    "skip": lambda: (Wired(lambda m, x: m.b(m.a(x).tanh() + x)), 0, True),
    "skip behind zeros": lambda: (zeroed(Wired(lambda m, x: m.b(m.a(x).tanh() + x))), 0, True),
    "used twice": lambda: (Wired(lambda m, x: m.b(m.a(m.a(x)))), 0, True),
    "norm first": lambda: (nn.Sequential(nn.LayerNorm(3), nn.Linear(3, 1)), 0, True),
    "softplus": lambda: (nn.Sequential(nn.Linear(3, 1), nn.Softplus()), 1, False),
    "relu last": lambda: (Wired(lambda m, x: (m.b(x) + 0).relu()), 1, False),
    "clamped": lambda: (nn.Sequential(nn.Hardtanh(-10, 10), nn.Linear(3, 1)), 0, True),
    "positive so far": lambda: (Wired(lambda m, x: m.b(x).clamp(min=-50)), 1, False),
    "frozen": lambda: (nn.Sequential(nn.Linear(3, 3).requires_grad_(False), nn.Linear(3, 1)), 0, True),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_folded_model_gives_on_raw_values_what_it_gave_on_standardised_ones(name):
    torch.manual_seed(0)
    model, readers, has_writer = MODELS[name]()
    ends = ends_of(model.eval(), torch.zeros(3), inputs=True, targets=1)
    assert (len(ends.readers), ends.writer is not None) == (readers, has_writer)
    kept = [True] * 3 * bool(readers) + [False] * 3 * (not readers) + [has_writer]
    means, spreads = torch.tensor([[2000, 1e-3, -4e6, 3e5], [5, 1e-4, 1e6, 1e4]], dtype=torch.float64)
    inputs, targets = ends.scales(means[kept], spreads[kept])
    raw = (means[:3] + spreads[:3] * torch.randn(50, 3)).float() if readers else torch.randn(50, 3)
    expected = model(inputs.standardised(raw).float() if readers else raw).flatten()
    ends.fold(inputs, targets)
    found = model(raw).flatten()
    found = targets.standardised(found[:, None]).flatten().float() if has_writer else found
    assert torch.allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("loss", "shape", "expected"),
    [
        (nn.HuberLoss(), (), True),
        (lambda out, y: functional.mse_loss(out.squeeze(-1), y), (), True),
        (lambda out, y: torch.maximum(0.9 * (y - out), 0.1 * (out - y)).mean(), (2,), True),
        (nn.BCEWithLogitsLoss(), (1,), False),
        (nn.BCELoss(), (1,), False),
        (nn.PoissonNLLLoss(), (1,), False),
        (nn.CrossEntropyLoss(), (), False),
        (nn.CrossEntropyLoss(), (3,), False),
        (None, (), False),
    ],
)
def test_a_regression_is_told_by_what_its_loss_does(loss, shape, expected):
    assert behaves_as_regression(loss, torch.Size(shape)) == expected


def test_targets_get_the_shape_and_type_that_torchs_losses_need():
    outputs, labels = torch.randn(4, 2), torch.tensor([0, 1, 1, 0])
    for loss, given, targets, right in [
        (functional.mse_loss, outputs[:, :1], labels, labels[:, None].float()),
        (nn.BCEWithLogitsLoss(), outputs[:, 0], labels[:, None].bool(), labels.float()),
        (nn.CrossEntropyLoss(), outputs, labels[:, None].float(), labels),
        (nn.CrossEntropyLoss(), outputs, outputs.softmax(1), outputs.softmax(1)),
    ]:
        assert forgiving(loss)(given, targets) == loss(given, right)
