"""Whatever a model does, it does to one record at a time, and it keeps nothing of it."""

import copy
import gc
import io
import pickle
import random
import warnings
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from noiseplan.errors import NoiseplanError
from noiseplan.integrations.opacus import Units, make_private

from ..support.loops import Composed
from ..support.truth import by_training, clipped, error, everyone, own_gradients

pytestmark = pytest.mark.filterwarnings("error:The model runs one record", "ignore:.*weight_norm")
SAMPLES = Path(__file__).parents[1] / "integrations" / "samples"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def sequences(count=5):
    return list(torch.randn(count, 5, 4))


def squared(model, x):
    return model(x).square().mean()


def around(function, layer=None, **parts):
    return Composed(function, layer=layer or nn.Linear(4, 4), **parts)


def recurrent(kind, **options):
    def forward(model, x):
        steps, state = model.layer(x if model.layer.batch_first else x.transpose(0, 1))
        ends = torch.cat(
            [each.transpose(0, 1).flatten(1) for each in (state if type(state) is tuple else [state])], 1
        )
        return ends * steps.square().mean()

    return around(forward, kind(4, 3, **options))


class Rounding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return (4 * weight).round() / 4

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def halving_its_input(model, x):
    x /= 2
    return model.layer(x) if x[0, 0, 0] > 0 else -model.layer(x).exp()


def block(model, x):
    return model.layer(x).tanh()


MAPPED = {
    "time-first": lambda: around(lambda m, x: m.layer(x.transpose(0, 1)).mean(0)),
    "rows-of-tokens": lambda: around(lambda m, x: m.layer(x.flatten(0, 1)).view(len(x), -1)),
    "batch-statistics": lambda: around(lambda m, x: (h := m.layer(x)) - h.mean((0, 1)) / h.std()),
    "softmax-over-the-batch": lambda: around(lambda m, x: (h := m.layer(x)) * h.softmax(0)),
    "weight-read-by-the-parent": lambda: around(lambda m, x: F.linear(m.layer(x), m.layer.weight.T)),
    "branch": lambda: around(halving_its_input),
    "squeezed": lambda: around(lambda m, x: m.layer(x.mean(1, keepdim=True)).squeeze().unsqueeze(0)),
    "time-first-attention": lambda: around(
        lambda m, x: m.layer(*[x.transpose(0, 1)] * 3)[0].transpose(0, 1), nn.MultiheadAttention(4, 2)
    ),
    "lstm": lambda: recurrent(nn.LSTM, num_layers=2, bidirectional=True),
    "projected-lstm": lambda: recurrent(nn.LSTM, num_layers=2, proj_size=2, batch_first=True),
    "gru": lambda: recurrent(nn.GRU, bias=False, bidirectional=True, batch_first=True),
    "rnn": lambda: recurrent(nn.RNN, nonlinearity="relu"),
    "weight-norm": lambda: around(block, parametrizations.weight_norm(nn.Linear(4, 4))),
    "older-weight-norm": lambda: around(block, nn.utils.weight_norm(nn.Linear(4, 4))),
    "pruned": lambda: around(block, prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5)),
    "checkpointed": lambda: around(lambda m, x: checkpoint(block, m, m.layer(x), use_reentrant=False)),
    "transposed-convolution": lambda: around(block, nn.ConvTranspose1d(5, 2, 2)),
}
LOOPED = {
    "own-function": lambda: around(lambda m, x: F.linear(x, Rounding.apply(m.layer.weight), m.layer.bias)),
    "picked": lambda: around(lambda m, x: m.layer(x[x[..., 0] > -1])),
    "numpy": lambda: around(lambda m, x: m.layer(torch.from_numpy(np.sort(x.numpy(), 1)))),
}


@pytest.mark.parametrize("name", MAPPED)
def test_a_mapped_model_equals_the_loop(name):
    assert error(MAPPED[name](), sequences(), lambda m, x: squared(m, x.clone())) < 1e-4


@pytest.mark.parametrize("name", LOOPED)
def test_what_cannot_be_mapped_says_why_once_and_equals_the_loop(name):
    model, data = LOOPED[name](), sequences()
    expected = clipped(own_gradients(model, (x[None] for x in data), squared), 0.5)
    with warnings.catch_warnings(record=True, action="always") as seen:
        found = by_training(model, data, squared, 0.5, everyone(5, 0.5, steps=3))
    [message] = [str(each.message) for each in seen if "learning rate is 0" not in str(each.message)]
    assert "test_models.py, line" in message
    assert "times as long" in message
    assert found == pytest.approx(expected, abs=1e-5)


def test_reentrant_checkpointing():
    model = around(lambda m, x: checkpoint(block, m, m.layer(x), use_reentrant=m.reenters))

    def loss(reenters):
        return lambda _, x: setattr(model, "reenters", reenters) or squared(model, x)

    assert error(model, sequences(), loss(True), alone=loss(False)) < 1e-4


def test_a_block_that_runs_again_mistakes_no_new_tensor_for_an_input_that_was_freed():
    def many(hidden):
        return torch.stack([hidden * (count / 300) for count in range(300)]).sin().mean(0)

    def forward(m, inputs):
        return checkpoint(many, m.layer(torch.stack(inputs).mean(0)), use_reentrant=False)

    def loss(model, x):
        outputs = model([x + count / 100 for count in range(100)])
        gc.collect()
        return outputs.square().mean()

    assert error(around(forward), sequences(), loss) < 1e-4


@pytest.mark.parametrize("shift", [torch.mean, lambda x: x.mean(1, keepdim=True), lambda _: 2.0])
def test_a_block_that_runs_again_reads_its_own_records_attributes(shift):
    def forward(m, x):
        m.shift = shift(x)
        return checkpoint(lambda hidden: m.layer(hidden - m.shift).tanh(), x, use_reentrant=False)

    assert error(around(forward), sequences(), squared) < 1e-4


def test_and_none_that_the_loop_has_set_since():
    def loss(_, x):
        outputs = model(x)
        model.shift = x.mean()
        return outputs.square().mean()

    model = around(lambda m, x: checkpoint(lambda x: m.layer(x - m.shift).tanh(), x, use_reentrant=False))
    model.shift = torch.zeros(())
    with pytest.raises(NoiseplanError, match="checkpointed block reads a tensor of the batch"):
        by_training(model, sequences(), loss, 1.0)


def test_a_steps_outputs_do_not_wait_for_a_garbage_collection(request):
    request.addfinalizer(gc.enable)
    gc.disable()
    held = []

    def loss(model, x):
        outputs = model(x)
        held.append(weakref.ref(outputs.untyped_storage()))
        return outputs.square().mean()

    by_training(nn.Linear(4, 4), sequences(), loss, 1.0, everyone(len(sequences()), 1.0, steps=3))
    assert [storage() for storage in held] == [None] * 3


def test_a_model_that_squeezes_away_a_batch_of_one():
    model = around(lambda m, x: m.layer(x.mean(1, keepdim=True)).squeeze().log_softmax(1))
    assert error(model, sequences(), squared, alone=lambda m, x: squared(m, x.repeat(2, 1, 1))) < 1e-4


def test_a_time_first_model_with_a_state_that_the_loop_makes():
    def loss(model, x):
        steps, last = model(x.transpose(0, 1), torch.zeros(2, len(x), 3))
        return (steps.square().mean(0) + last[-1]).mean()

    assert error(nn.GRU(4, 3, num_layers=2), sequences(), loss) < 1e-4


def test_a_method_of_the_model_sees_one_record():
    class Encoder(nn.Linear):
        def encode(self, x):
            return self(x / x.abs().max()).softmax(0) * self(x)

    assert error(Encoder(4, 3), sequences(), lambda model, x: model.encode(x).square().mean()) < 1e-4


def test_a_unit_is_one_record_to_the_model_and_the_loss():
    model, rows, ids = (
        MAPPED["batch-statistics"](),
        torch.randn(9, 5, 4),
        np.array([0, 1, 1, 2, 2, 2, 3, 3, 4]),
    )
    gradients = own_gradients(model, (rows[ids == user] for user in range(5)), squared)
    plan = everyone(5, 0.5, privacy_unit="user")
    found = by_training(model, Units(list(rows), ids, max_records=3), squared, 0.5, plan)
    assert found == pytest.approx(clipped(gradients, 0.5), abs=1e-5)


def test_a_loss_with_in_batch_negatives_is_refused_inside_the_model_too():
    model = around(lambda m, x: F.cross_entropy((h := m.layer(x[:, 0])) @ h.T, torch.arange(len(x))))
    with pytest.raises(NoiseplanError, match="zero for each record alone"):
        by_training(model, sequences(), lambda m, x: m(x), 1.0)


def test_a_branch_on_a_draw_is_taken_as_often_as_alone():
    """Passes that were given up whenever the records disagreed would favour the likelier branch."""
    model = Composed(lambda m, x: x * m.gain * bool(torch.rand(1) < 0.2), gain=nn.Parameter(torch.ones(1)))
    taken = []

    def loss(model, x):
        taken.extend((outputs := model(x)).detach().flatten())
        return outputs.mean()

    with pytest.warns(UserWarning, match="random draw"):
        by_training(
            model, [torch.ones(1)] * 3, loss, 1.0, everyone(3, 1.0, steps=100, sigma=50.0), insecure_seed=0
        )
    assert np.mean(taken) == pytest.approx(0.2, abs=0.06)


def test_records_share_a_steps_coins_however_they_are_grouped():
    def forward(model, x):
        coins = random.random() + np.random.rand() + torch.rand([])  # noqa: NPY002
        return model.layer(x) * 0 + (coins if x.sum() > 0 else coins + 0)

    seen = []

    def loss(model, x):
        seen.append((outputs := model(x)).detach().flatten())
        return outputs.mean()

    by_training(
        around(forward), sequences(9), loss, 1.0, everyone(9, 1.0, steps=2), max_physical_batch_size=5
    )
    assert [len(torch.cat(step).unique()) for step in (seen[:3], seen[3:], seen)] == [1, 1, 2]


KEEPING = {
    "attribute": lambda m, x: setattr(m, "last", x.detach()),
    "number": lambda m, x: setattr(m, "scale", x.max().item()),
    "list": lambda m, x: m.seen.append(x.detach()),
    "dict": lambda m, x: m.table.update(last=x.tolist()),
    "object": lambda m, x: setattr(m.notes, "last", x),
    "cache": lambda m, x: m.register_buffer("cache", x.detach().clone(), persistent=False),
    "array": lambda m, x: m.totals.__iadd__(x.flatten()[0].item()),
    "config": lambda m, x: m.notes.history.append(x.flatten()[0].item()),
}


@pytest.mark.filterwarnings("ignore:The forward pass changes attribute '(scale|totals)'")
@pytest.mark.parametrize("way", ["mapped", "alone", "checkpointed"])
@pytest.mark.parametrize("name", KEEPING)
def test_nothing_of_a_record_stays_in_the_model_or_reaches_a_save(name, way):
    def forward(model, x):
        KEEPING[name](model, x)
        return model.layer(x).tanh()

    model = around(forward, scale=1.0, seen=[], table={}, notes=SimpleNamespace(history=[]))
    model.totals = np.zeros(1)
    if way == "checkpointed":
        model.function = lambda m, x: checkpoint(forward, m, x, use_reentrant=False)
    function, saves = model.function, []

    def save():
        model.function = None
        saves.append(pickle.dumps(copy.deepcopy(model)) + pickle.dumps(model))
        model.function = function

    def loss(private, x):
        value = squared(private, x)
        save()
        return value

    options = {"max_physical_batch_size": 1} if way == "alone" else {}
    by_training(model, [torch.full((5, 4), 1234.5)] * 3, loss, 1.0, **options)
    save()
    assert (model.scale, model.seen, model.table, vars(model.notes)) == (1.0, [], {}, {"history": []})
    assert not model.totals.any()
    assert not hasattr(model, "last")
    assert not hasattr(model, "cache")
    assert not any(np.float32(1234.5).tobytes() in each for each in saves)


def test_nor_when_the_loop_scores_its_batch_after_the_step():
    model = around(lambda m, x: KEEPING["attribute"](m, x) or m.layer(x))
    private, optimizer, loader = make_private(
        everyone(5, 1.0), model, torch.optim.SGD(model.parameters()), sequences()
    )
    for x in loader:
        squared(private, x).backward()
        optimizer.step()
        torch.testing.assert_close(private(x), model.layer(x))
    assert not hasattr(model, "last")


def test_a_model_may_hold_its_optimizer():
    model = around(lambda m, x: KEEPING["attribute"](m, x) or m.layer(x))
    optimizer = torch.optim.SGD(model.parameters())
    private, model.optimizer, loader = make_private(everyone(5, 1.0, 2), model, optimizer, sequences())
    for x in loader:
        squared(private, x).backward()
        model.optimizer.step()
    assert model.optimizer.steps_taken == 2


def test_a_pass_reads_only_its_own_record_of_what_an_earlier_one_set():
    class Attending(nn.Linear):
        def encode(self, x):
            self.memory = super().forward(x).flatten(0, 1)

        def forward(self, x):
            return (x @ self.memory.T).softmax(-1) @ self.memory

    assert error(Attending(4, 4), sequences(), lambda m, x: m.encode(x) or squared(m, x)) < 1e-4


def test_nor_of_what_the_loop_set():
    model = around(lambda m, x: m.layer(x) * m.context.sum(0))

    def loss(private, x):
        model.context = x.exp()
        return squared(private, x)

    assert error(model, sequences(), loss) < 1e-4


@pytest.mark.parametrize(
    "statistic", [lambda x: x.mean(0), lambda x: x.max().item()], ids=["tensor", "number"]
)
def test_a_statistic_of_the_batch_that_the_loop_sets_on_the_model_is_refused(statistic):
    model = around(lambda m, x: m.layer(x - m.centre))

    def loss(private, x):
        model.centre = statistic(x)
        return squared(private, x)

    with pytest.raises(NoiseplanError, match=r"`forward` \(.*test_models.py"):
        by_training(model, sequences(), loss, 1.0)


def test_a_weight_that_is_changed_after_its_use_is_refused():
    def forward(model, x):
        weight = model.layer.weight.data
        model.layer.weight.data = weight.sign()
        outputs = model.layer(x)
        model.layer.weight.data = weight
        return outputs

    with pytest.raises(NoiseplanError, match=r"parameter 'layer.weight' after using it"):
        by_training(around(forward), sequences(), squared, 1.0)


def test_what_a_hook_carries_out_of_the_model_can_be_logged():
    model, features, data = around(block), [], sequences()
    expected = model.layer(torch.stack(data))
    model.layer.register_forward_hook(lambda *args: features.append(args[2].detach()))
    by_training(model, data, squared, 1.0)
    torch.testing.assert_close(features[-1].sort(0).values, expected.sort(0).values)


def test_a_counter_that_is_put_back_says_so():
    model = around(lambda m, x: setattr(m, "calls", m.calls + 1) or m.layer(x), calls=0)
    with pytest.warns(UserWarning, match="attribute 'calls'"):
        by_training(model, sequences(), squared, 1.0)
    assert model.calls == 0


def test_the_loop_may_read_what_a_pass_sets_on_the_model():
    def forward(model, x):
        model.extra = (hidden := model.layer(x)).abs().mean()
        return hidden

    assert error(around(forward), sequences(), lambda m, x: squared(m, x) + 0.3 * m.extra) < 1e-4


@pytest.mark.parametrize("physical", [None, 1])
def test_what_a_hook_carries_out_of_the_model_is_refused(physical):
    model, features = around(block), []
    model.layer.register_forward_hook(lambda *args: features.append(args[2]))
    if physical:  # The last record's would then stand in for everyone's.
        model.function = lambda m, x: block(m, torch.from_numpy(x.numpy()))
    with (
        warnings.catch_warnings(action="ignore"),
        pytest.raises(NoiseplanError, match="Return it from forward"),
    ):
        by_training(model, sequences(), lambda m, x: (m(x) * features[-1].detach()).mean(), 1.0)


def test_so_is_what_an_operation_in_place_has_changed():
    model, features = nn.Sequential(nn.Linear(4, 5), nn.ReLU(inplace=True), nn.Linear(5, 2)), []
    model[1].register_forward_hook(lambda *args: features.append(args[2]))
    with pytest.raises(NoiseplanError, match="Return it from forward"):
        by_training(model, sequences(), lambda m, x: squared(m, x) + features[-1].var(0).mean(), 1.0)


def test_a_kernels_write_into_a_buffer_is_undone_and_refused():
    model = around(lambda m, x: m.layer(F.batch_norm(x, m.mean, m.variance, training=True)))
    model.register_buffer("mean", torch.zeros(5))
    model.register_buffer("variance", torch.ones(5))
    with pytest.raises(NoiseplanError, match="buffer 'mean'"):
        by_training(model, sequences(), squared, 1.0)
    assert (model.mean.tolist(), model.variance.tolist()) == ([0] * 5, [1] * 5)


@pytest.mark.parametrize("physical", [None, 2])
def test_a_constraint_on_a_weight_is_applied_once_a_step(physical):
    def forward(model, x):
        model.layer.weight.data = model.layer.weight.data / 2
        return model.layer(x)

    model, data = around(forward), sequences()
    halved = nn.Linear(4, 4)
    halved.load_state_dict({"weight": model.layer.weight / 2, "bias": model.layer.bias})
    found = by_training(model, data, squared, 0.5, max_physical_batch_size=physical)
    assert torch.equal(model.layer.weight, halved.weight)
    assert found == pytest.approx(
        clipped(own_gradients(halved, (x[None] for x in data), squared), 0.5), abs=1e-5
    )


def test_the_older_weight_norm_keeps_its_weight_up_to_date():
    layer = nn.utils.weight_norm(nn.Linear(4, 4))
    private, optimizer, loader = make_private(
        everyone(5, 1.0, steps=3), layer, torch.optim.SGD(layer.parameters(), 1), sequences()
    )
    for x in loader:
        expected = layer.weight_g * F.normalize(layer.weight_v)
        squared(private, x).backward()
        optimizer.step()
        torch.testing.assert_close(layer.weight, expected)


@pytest.mark.parametrize("release", ["6564859", "90e40fb"])
def test_a_private_model_that_a_release_pickled(release):
    saved = torch.load(SAMPLES / f"private-model-{release}.pt", weights_only=False)
    torch.save(saved["model"], file := io.BytesIO())
    again = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for model in (saved["model"], again):
        torch.testing.assert_close(outputs := model(saved["inputs"]), saved["outputs"])
        model.zero_grad()
        outputs.sum().backward()
        assert model._module[-1].bias.grad.tolist() == [3, 3, 3]  # an ordinary model
    assert error(again.to_standard_module()[:3], list(torch.randn(4, 5)), squared) < 1e-4
