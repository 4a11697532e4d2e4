"""The closed form for perceptrons, against one record at a time under plain autograd."""

import pytest
import torch
from torch import nn, optim
from torch.nn import functional
from torch.utils.data import TensorDataset

from noiseplan.gradients.clipping import clipped_sum
from noiseplan.simulate.network.functional import Network
from noiseplan.simulate.training.perceptron import Perceptron
from noiseplan.simulate.training.preparing import prepare

RECORDS = 9
LABELS = torch.arange(RECORDS) % 3
BITS = (LABELS == 1).double().unsqueeze(1)
VALUES = torch.linspace(-1, 1, 3 * RECORDS).double().view(RECORDS, 3)


def stack(*activations, outputs=3, bias=True):
    layers = [layer for each in activations for layer in (nn.Linear(4, 4, bias=bias), each)]
    return nn.Sequential(*layers, nn.Linear(4, outputs))


class Written(nn.Module):
    """A model with a `forward` of its own."""

    def __init__(self, forward):
        super().__init__()
        self.first, self.last, self.compute = nn.Linear(4, 4), nn.Linear(4, 3), forward

    def forward(self, inputs):
        return self.compute(self, inputs)


def written(before=lambda x: x, between=torch.tanh):
    return Written(lambda own, x: own.last(between(own.first(before(x)))))


def classifying(model):
    return model, nn.CrossEntropyLoss(), LABELS


CASES = {
    "a class": lambda: classifying(written(between=functional.softplus)),
    "a class, in place": lambda: classifying(written(between=lambda x: functional.relu(x, inplace=True))),
    "a class, flattened": lambda: classifying(written(lambda x: torch.flatten(x, 1), functional.tanh)),
    "flattened by size": lambda: classifying(written(lambda x: x.view(x.size(0), -1), lambda x: x.sigmoid())),
    "flattened by shape": lambda: classifying(written(lambda x: x.reshape(x.shape[0], -1))),
    "flattened by width": lambda: classifying(written(lambda x: x.view(-1, 4))),
    "nested": lambda: classifying(nn.Sequential(stack(outputs=4), nn.Tanh(), written())),
    "softplus": lambda: (stack(nn.Softplus()), nn.CrossEntropyLoss(), LABELS),
    "deep": lambda: (stack(nn.Tanh(), nn.ReLU(), nn.Sigmoid()), functional.cross_entropy, LABELS),
    "flattened, no bias": lambda: (
        nn.Sequential(nn.Flatten(), *stack(nn.Tanh(), bias=False)),
        nn.CrossEntropyLoss(),
        LABELS,
    ),
    "ignored labels": lambda: (
        stack(nn.Tanh()),
        nn.CrossEntropyLoss(reduction="sum"),
        LABELS.where(LABELS > 0, -100),
    ),
    "an ignored class": lambda: (stack(), nn.CrossEntropyLoss(reduction="sum", ignore_index=1), LABELS),
    "smoothed labels": lambda: (stack(nn.Tanh()), nn.CrossEntropyLoss(label_smoothing=0.2), LABELS),
    "soft labels": lambda: (stack(nn.Tanh()), nn.CrossEntropyLoss(), VALUES.softmax(1)),
    "logistic": lambda: (nn.Linear(4, 1, bias=False), nn.BCEWithLogitsLoss(), BITS),
    "weighted logistic": lambda: (stack(outputs=1), nn.BCEWithLogitsLoss(pos_weight=torch.tensor(3.0)), BITS),
    "several logits": lambda: (stack(nn.Tanh()), nn.BCEWithLogitsLoss(), VALUES.abs()),
    "squares": lambda: (stack(nn.Tanh()), nn.MSELoss(reduction="sum"), VALUES),
    "a linear loss": lambda: (stack(nn.Tanh()), nn.NLLLoss(), LABELS),
}


def one_by_one(model, loss, names, point, batch, smooth, clip=None):
    """The clipped sum, and the median norm if no clip is given."""
    shapes = [model.get_parameter(name).shape for name in names]
    parts = point.split([shape.numel() for shape in shapes])
    values = {name: part.view(shape) for name, part, shape in zip(names, parts, shapes, strict=True)}
    losses = [
        loss(torch.func.functional_call(model, values, x[None]), y[None]) for x, y in zip(*batch, strict=True)
    ]
    rows = torch.stack([torch.autograd.grad(each, point, create_graph=True)[0] for each in losses])
    if clip is None:
        return 1.01 * rows.norm(dim=1).median().item()
    excess = rows.square().sum(1, keepdim=True) / clip**2
    return (rows / (1 + excess if smooth else excess.clamp(min=1)).sqrt()).sum(0)


@pytest.mark.parametrize("smooth", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_the_sum_and_its_derivative_match_a_loop_over_records(case, smooth):
    torch.manual_seed(0)
    model, loss, targets = CASES[case]()
    names = [name for name, _ in model.double().named_parameters()][::-1]  # An optimizer may list them so.
    network = Network(model, loss, [model.get_parameter(name) for name in names])
    batch = torch.randn(RECORDS, *((2, 2) if "flattened" in case else (4,))).double(), targets
    perceptron = prepare(network, batch).gradients
    assert isinstance(perceptron, Perceptron)
    points, direction = torch.randn(2, 2, sum(network.sizes)).double()
    clip = one_by_one(model, loss, names, points.requires_grad_()[0], batch, smooth)
    expected = torch.stack([one_by_one(model, loss, names, point, batch, smooth, clip) for point in points])
    found = perceptron.clipped_sum(points, batch, clip, smooth)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        clipped_sum(*perceptron.record_gradients(points, batch), clip, smooth), expected
    )
    torch.testing.assert_close(perceptron.clipped_sum(points[1:].detach(), batch, clip, smooth), expected[1:])
    torch.testing.assert_close(*(torch.autograd.grad(each, points, direction) for each in (found, expected)))


class Residual(nn.Sequential):
    def forward(self, inputs):
        return super().forward(inputs) + inputs[:, :3]


def changed(change):
    model = stack(nn.Tanh(), nn.Tanh())
    change(model)
    return model


OTHERS = {
    "scaled inputs": lambda: written(lambda x: 2 * x),
    "a setting": lambda: written(between=lambda x: functional.softplus(x, beta=2)),
    "a branch on the data": lambda: written(lambda x: x if x.sum() > 0 else -x),
    "a write on the side": lambda: written(between=lambda x: (x.mul_(2), x.tanh())[1]),
    "a write through data": lambda: written(between=lambda x: (x.data.clamp_(max=1), x.tanh())[1]),
    "a skipped layer": lambda: Written(lambda own, x: (own.first(x).tanh(), own.last(x))[1]),
    "a wrapped output": lambda: Written(lambda own, x: (own.last(own.first(x).tanh()),)),
    "records flattened together": lambda: written(lambda x: x.flatten(end_dim=1)),
    "another activation": lambda: stack(nn.GELU()),
    "a sharper softplus": lambda: stack(nn.Softplus(beta=2)),
    "a last activation": lambda: stack().append(nn.Tanh()),
    "a subclass": lambda: Residual(*stack(nn.Tanh())),
    "a frozen bias": lambda: changed(lambda model: model[0].bias.requires_grad_(False)),
    "a frozen weight": lambda: changed(lambda model: model[0].weight.requires_grad_(False)),
    "tied weights": lambda: changed(lambda model: setattr(model[2], "weight", model[0].weight)),
    "a layer used twice": lambda: changed(lambda model: setattr(model, "2", model[0])),
    "a hook": lambda: changed(lambda model: model[0].register_forward_hook(lambda *call: 2 * call[2])),
    "a hook before": lambda: changed(lambda model: model.register_forward_pre_hook(lambda _, x: 2 * x[0])),
    "a replaced forward": lambda: changed(lambda model: setattr(model[1], "forward", torch.sin)),
}


@pytest.mark.parametrize("case", OTHERS)
def test_any_other_model_is_left_to_autograd(case):
    model = OTHERS[case]()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    assert Perceptron.of(Network(model, nn.CrossEntropyLoss(), trained), (torch.zeros(3, 4), None)) is None


def test_a_record_that_is_reshaped_to_several_rows_is_left_to_autograd():
    model = written(lambda x: x.view(-1, 4))
    network = Network(model, nn.CrossEntropyLoss(), list(model.parameters()))
    assert [bool(Perceptron.of(network, (torch.zeros(3, rows, 4), None))) for rows in (1, 2)] == [True, False]


@pytest.mark.parametrize(
    ("loss", "label", "expected"),
    [
        (nn.CrossEntropyLoss(), 2, True),
        (nn.CrossEntropyLoss(), 3, False),
        (nn.CrossEntropyLoss(), -100, False),
        (nn.CrossEntropyLoss(ignore_index=2), 2, False),
        (lambda outputs, labels: functional.cross_entropy(outputs - outputs.mean(0), labels), 2, False),
    ],
)
def test_only_a_stock_loss_on_valid_labels_is_known_to_keep_records_apart(loss, label, expected):
    model = stack(nn.Tanh())
    records = torch.zeros(3, 4), torch.tensor([0, label, 1])
    perceptron = Perceptron.of(Network(model, loss, list(model.parameters())), records)
    assert perceptron.keeps_apart(records) == expected


@pytest.mark.parametrize(("shape", "is_used"), [((30, 4), True), ((30, 2, 4), False)])
def test_a_simulation_uses_it_where_each_record_is_one_row(
    shape, is_used, make_recipe, simulate, monkeypatch
):
    calls, closed_form = [], Perceptron.clipped_sum
    monkeypatch.setattr(Perceptron, "clipped_sum", lambda *call: calls.append(1) or closed_form(*call))
    data = TensorDataset(torch.randn(shape), torch.randn(*shape[:-1], 3))
    recipe = make_recipe(
        stack(nn.Tanh()),
        lambda model: optim.SGD(model.parameters(), 0.1),
        loss=nn.MSELoss(),
        public_data=data,
    )
    with simulate(recipe) as simulation:
        simulation.training.query(simulation.training.start(1), 0)
    assert bool(calls) == is_used
