"""A design warns of exactly the models that training refuses."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, linear
from torch.utils.data import TensorDataset

import noiseplan as npl
from noiseplan.training.make_private import make_private

LENGTH, WIDTH = 4, 6


class Wired(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.head = function, nn.Linear(WIDTH, 3)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.head(self.function(self, x).tanh().mean(1))


def square():
    return nn.Linear(WIDTH, WIDTH)


def counting(model, x):
    model.calls += 1
    return x


def with_counter():
    model = Wired(counting)
    model.register_buffer("calls", torch.zeros(()))
    return model


def attending(batch_first):
    turn = (lambda x: x) if batch_first else (lambda x: x.transpose(0, 1))
    layer = nn.MultiheadAttention(WIDTH, 2, batch_first=batch_first)
    return Wired(lambda m, x: turn(m.a(turn(x), turn(x), turn(x))[0]), a=layer)


def with_places(ids, **options):
    return Wired(lambda m, x: x + m.a(ids), a=nn.Embedding(LENGTH, WIDTH, **options))


SOUND = {
    "linear": lambda: Wired(lambda m, x: m.a(x), a=square()),
    "convolution": lambda: Wired(lambda m, x: m.a(x), a=nn.Conv1d(LENGTH, 2, 3, padding="same")),
    "dropout": lambda: Wired(lambda m, x: m.a(x), a=nn.Sequential(square(), nn.Dropout())),
    "bare-parameter": lambda: Wired(lambda m, x: x * m.a, a=nn.Parameter(torch.ones(WIDTH))),
    "attention": lambda: attending(True),
    "positions": lambda: with_places(torch.arange(LENGTH)[None]),
    "bare-positions": lambda: with_places(torch.arange(LENGTH)),
    "frozen-lstm": lambda: Wired(
        lambda m, x: m.a(x)[0], a=nn.LSTM(WIDTH, WIDTH, batch_first=True).requires_grad_(False)
    ),
    "lstm": lambda: Wired(lambda m, x: m.a(x)[0], a=nn.LSTM(WIDTH, WIDTH, batch_first=True)),
    "time-first-attention": lambda: attending(False),
    "merged-rows": lambda: Wired(lambda m, x: m.a(x.flatten(0, 1)).view_as(x), a=square()),
    "borrowed-weight": lambda: Wired(lambda m, x: linear(m.a(x), m.a.weight), a=square()),
}
BY_STRUCTURE = {
    "by-frequency": lambda: with_places(torch.arange(LENGTH)[None], scale_grad_by_freq=True),
    "left-out": lambda: Wired(lambda m, x: m.left_out(x), left_out=square()),
}
MODELS = SOUND | BY_STRUCTURE


def design_and_train(name, public, loss=cross_entropy):
    """The design's warnings, and training's refusal."""
    torch.manual_seed(0)
    model, data = MODELS[name](), TensorDataset(torch.randn(30, LENGTH, WIDTH), torch.arange(30) % 3)
    optimizer = torch.optim.SGD([p for key, p in model.named_parameters() if "left_out" not in key], 0.1)
    settings = {"steps": 2, "clip": 1.0, "sampling": npl.AnyBatches(batch_size=5)}
    recipe = npl.Recipe(model, loss, optimizer, public_data=data if public else None, **settings)
    before = [tensor.clone() for tensor in (torch.get_rng_state(), *model.state_dict().values())]
    with warnings.catch_warnings(record=True, action="always") as caught:
        plan = npl.design(recipe, npl.Budget(rho=1e4), "uniform")
    assert all(map(torch.equal, before, (torch.get_rng_state(), *model.state_dict().values())))
    assert all(parameter.grad is None for parameter in model.parameters())
    warned = [str(each.message) for each in caught if "will refuse" in str(each.message)]
    assert all(message in plan.notes.verdict for message in warned)
    try:
        model, optimizer, loader = make_private(plan, model, optimizer, data)
        for inputs, targets in loader:
            loss(model(inputs), targets).backward()
            optimizer.step()
    except npl.NoiseplanError as error:
        return warned, str(error)
    return warned, None


@pytest.mark.parametrize("public", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_a_design_gives_trainings_own_refusal(name, public):
    warned, refusal = design_and_train(name, public)
    assert bool(refusal) == (name not in SOUND)
    assert warned == ([f"make_private will refuse this recipe. {refusal}"] if refusal else [])


def test_a_loss_over_the_whole_batch_is_refused_only_by_a_hand_written_loop():
    def centred(outputs, targets):
        return cross_entropy(outputs - outputs.mean(0) / 2, targets)

    [warned], refusal = design_and_train("linear", True, centred)
    assert f"in a hand-written loop. {refusal} If the cause is in the loss, PlanTrainer" in warned


def test_a_model_that_keeps_something_of_its_batches_gets_no_plan(make_recipe):
    data = TensorDataset(torch.randn(30, LENGTH, WIDTH), torch.arange(30) % 3)
    with warnings.catch_warnings(action="ignore"), pytest.raises(npl.NoiseplanError, match="buffer 'calls'"):
        npl.design(make_recipe(with_counter(), public_data=data), npl.Budget(rho=1e4), "uniform")
