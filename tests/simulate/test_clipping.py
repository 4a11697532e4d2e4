"""Clipped sums and their derivatives against a loop over single records through the user's own module."""

import random

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map

from noiseplan import NoiseplanError
from noiseplan.gradients.factors import Dense
from noiseplan.simulate.network.functional import Network
from noiseplan.simulate.training.preparing import prepare

RECORDS = 9


class Wired(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, inputs):
        return self.function(self, inputs)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 3), nn.Embedding(6, 3)

    def forward(self, values, tokens):
        return (self.first(values) * self.second(tokens).sum(1)).tanh()


def normal(*shape):
    return lambda: torch.randn(RECORDS, *shape, dtype=torch.float64)


def tokens():
    return torch.randint(6, (RECORDS, 5))


def head(*layers):
    return nn.Sequential(*layers, nn.Tanh(), nn.Flatten(), nn.LazyLinear(3))


def tied_table():
    model = Wired(
        lambda m, x: m.out(m.table(x).mean(1).tanh())[:, :3], table=nn.Embedding(6, 4), out=nn.Linear(4, 6)
    )
    model.out.weight = model.table.weight
    return model


def frozen_first():
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
    model[0].weight.requires_grad_(False)
    return model


def attention():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, activation="gelu", batch_first=True)
    return head(layer)


# name: (model, inputs, how records must pass)
CASES = {
    "mlp": (lambda: head(nn.Linear(4, 5), nn.GELU(), nn.SiLU(), nn.Mish()), normal(4), "traced"),
    "in-place activation": (lambda: head(nn.Linear(4, 5), nn.ReLU(inplace=True)), normal(4), "traced"),
    "short sequences": (lambda: head(nn.Linear(12, 12)), normal(2, 12), "traced"),
    "long sequences": (lambda: head(nn.Linear(3, 2, bias=False)), normal(4, 5, 3), "traced"),
    "conv1d": (lambda: head(nn.Conv1d(2, 3, 3, stride=2, padding=1, dilation=2)), normal(2, 11), "traced"),
    "conv2d": (lambda: head(nn.Conv2d(2, 3, (3, 2), (1, 2), (1, 0)), nn.MaxPool2d(2), nn.Conv2d(3, 9, 3)), normal(2, 6, 12), "traced"),
    "grouped, reflected": (lambda: head(nn.Conv2d(4, 6, 2, padding="same", groups=2, padding_mode="reflect")), normal(4, 4, 4), "traced"),
    "embedding": (lambda: head(nn.Embedding(6, 4, padding_idx=0)), tokens, "traced"),
    "layer norm": (lambda: head(nn.Linear(4, 4), nn.LayerNorm(4), nn.LayerNorm((3, 4))), normal(3, 4), "traced"),
    "group norm": (lambda: head(nn.GroupNorm(1, 2), nn.Conv2d(2, 4, 1), nn.GroupNorm(2, 4)), normal(2, 3, 3), "traced"),
    "reused layer": (lambda: Wired(lambda m, x: m.a(m.a(x).tanh()), a=nn.Linear(3, 3)), normal(3), "traced"),
    "tied table": (tied_table, tokens, "traced"),
    "frozen": (frozen_first, normal(4), "traced"),
    "unused layer": (lambda: Wired(lambda m, x: m.a(x), a=nn.Linear(4, 3), b=nn.Linear(2, 2)), normal(4), "traced"),
    "tuple inputs": (TwoInputs, lambda: (normal(4)(), tokens()), "traced"),
    "dict inputs": (TwoInputs, lambda: {"tokens": tokens(), "values": normal(4)()}, "traced"),
    "one dict argument": (lambda: Wired(lambda m, x: m.a(x["x"]), a=nn.Linear(4, 3)), lambda: {"x": normal(4)()}, "traced"),
    "layer without a rule": (lambda: head(nn.Linear(4, 4), nn.PReLU(4)), normal(4), "traced"),
    "weight used outside its layer": (lambda: Wired(lambda m, x: m.a(x).tanh() @ m.a.weight, a=nn.Linear(3, 3)), normal(3), "traced"),
    "sequence first": (lambda: Wired(lambda m, x: m.a(x.transpose(0, 1)).tanh().sum(0), a=nn.Linear(4, 3)), normal(7, 4), "traced"),
    "shared positions": (lambda: Wired(lambda m, x: (x + m.a(torch.arange(5)[None])).tanh().sum(1), a=nn.Embedding(5, 3)), normal(5, 3), "traced"),
    "attention": (attention, normal(3, 4), "traced"),
    "lstm": (lambda: Wired(lambda m, x: m.a(x)[0][:, -1], a=nn.LSTM(2, 3, batch_first=True)), normal(4, 2), "traced"),
    "a branch on the record": (lambda: Wired(lambda m, x: m.a(x if x.max() < 50 else -x), a=nn.Linear(4, 3)), normal(4), "isolated"),
    "a list from the record": (lambda: Wired(lambda m, x: m.a(x * (x.max() < 50).tolist()), a=nn.Linear(4, 3)), normal(4), "isolated"),
    "a coin from Python": (lambda: Wired(lambda m, x: m.a(x * (random.random() < 1)), a=nn.Linear(4, 3)), normal(4), "isolated"),
    "a weight's values alone": (lambda: Wired(lambda m, x: m.a(x) * m.a.bias.data, a=nn.Linear(4, 3)), normal(4), "isolated"),
    "a stopped gradient": (lambda: Wired(lambda m, x: m.a(x) * m.a(x).detach(), a=nn.Linear(4, 3)), normal(4), "isolated"),
}  # fmt: skip


def forward(model, parameters, inputs):
    if isinstance(model, TwoInputs):
        return functional_call(model, parameters, *(((), inputs) if isinstance(inputs, dict) else (inputs,)))
    return functional_call(model, parameters, (inputs,))


def looped_sum(model, flat, batch, clip, smooth):
    named = {name: value for name, value in model.named_parameters() if value.requires_grad}
    total = 0
    for record in range(RECORDS):
        inputs, target = tree_map(lambda values, row=record: values[row : row + 1], batch)
        parts = zip(named.items(), flat.split([value.numel() for value in named.values()]), strict=True)
        outputs = forward(model, {name: part.view_as(value) for (name, value), part in parts}, inputs)
        [gradient] = torch.autograd.grad(
            nn.functional.cross_entropy(outputs, target), flat, create_graph=True
        )
        ratio = gradient.norm() / clip
        total = total + gradient / ((1 + ratio**2).sqrt() if smooth else ratio.clamp(min=1))
    return total


def network_of(model, loss=None):
    return Network(
        model, loss or nn.CrossEntropyLoss(), [value for value in model.parameters() if value.requires_grad]
    )


@pytest.mark.parametrize(("paths", "smooth"), [(1, True), (3, False)])
@pytest.mark.parametrize("name", CASES)
def test_clipped_sum_and_its_derivative_match_a_loop(name, paths, smooth):
    torch.manual_seed(0)
    build, draw, passage = CASES[name]
    model, batch = build().double(), (draw(), torch.randint(3, (RECORDS,)))
    forward(model, {}, batch[0])  # Sizes the lazy layers.
    with sdpa_kernel(SDPBackend.MATH):
        network = network_of(model)
        gradients = prepare(network, batch, steps=100).gradients
        assert type(gradients).__name__.lower() == passage

        start = network.start()
        points = start + 0.3 * torch.randn(
            1 if passage == "isolated" else paths, len(start), dtype=torch.float64
        )
        direction = torch.randn_like(points)
        untaped = gradients.clipped_sum(points, batch, 1.5, smooth)
        found = gradients.clipped_sum(points.requires_grad_(), batch, 1.5, smooth)
        expected = torch.stack([looped_sum(model, point, batch, 1.5, smooth) for point in points])
    assert not untaped.requires_grad
    torch.testing.assert_close(untaped, expected)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(total, points, direction) for total in (found, expected))
    )


def test_a_model_that_constrains_its_weights_is_not_traced():
    def constrained(model, inputs):
        with torch.no_grad():
            model.a.weight.clamp_(-5, 5)  # It changes nothing until the weights have grown.
        return model.a(inputs)

    network = network_of(Wired(constrained, a=nn.Linear(4, 3)).double())
    assert (
        type(prepare(network, (normal(4)(), torch.arange(RECORDS) % 3), steps=100).gradients).__name__
        == "Isolated"
    )


def test_linear_weights_get_no_per_record_gradient():
    network, batch = network_of(nn.Linear(4, 3).double()), (normal(4)(), torch.randint(3, (RECORDS,)))
    [(weight, _)] = prepare(network, batch).gradients.record_gradients(network.start().repeat(2, 1), batch)
    assert not isinstance(weight, Dense)
    assert (weight.backprops.shape, weight.activations.shape) == ((2, RECORDS, 1, 3), (1, RECORDS, 1, 4))


def test_linear_weights_keep_their_factors_when_records_pass_alone():
    model, batch = nn.Sequential(nn.Linear(4, 3), nn.PReLU()), (normal(4)(), torch.randint(3, (RECORDS,)))
    network = network_of(model.double())
    [cohort] = prepare(network, batch).gradients.record_gradients(network.start()[None], batch)
    assert [isinstance(part, Dense) for part in cohort] == [False, True, True]


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_either_reduction_gives_each_record_its_own_gradient(reduction):
    model, batch = nn.Linear(4, 3).double(), (normal(4)(), torch.randint(3, (RECORDS,)))
    network = network_of(
        model, lambda outputs, targets: nn.functional.cross_entropy(outputs, targets, reduction=reduction)
    )
    gradients = prepare(network, batch).gradients
    assert network.loss_is_mean == (reduction == "mean")
    expected = looped_sum(model, network.start().requires_grad_(), batch, 1.5, False)
    torch.testing.assert_close(gradients.clipped_sum(network.start()[None], batch, 1.5, False)[0], expected)


@pytest.mark.parametrize(
    ("model", "loss", "cause"),
    [
        (
            nn.Linear(4, 3),
            lambda x, _: nn.functional.cross_entropy(x @ x.T, torch.arange(len(x))),
            "in-batch",
        ),
        (nn.Linear(4, 3), lambda x, y: (x[:, 0] * (y > 0)).sum() / (y > 0).sum(), "clamp that count"),
        (nn.Linear(4, 3), nn.CrossEntropyLoss(reduction="none"), "one number"),
        (nn.Linear(5, 3), None, "fails on a batch"),
    ],
)
def test_what_cannot_be_clipped_is_refused(model, loss, cause):
    with pytest.raises(NoiseplanError, match=cause):
        prepare(network_of(model.double(), loss), (normal(4)(), torch.arange(RECORDS) % 3))
