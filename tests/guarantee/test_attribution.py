"""Ways in which a gradient could be booked to the wrong record, or a record be written into the model."""

import numpy as np
import pytest
import torch
from opacus.layers import DPGRU
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pack_padded_sequence

from noiseplan.errors import NoiseplanError
from noiseplan.privacy.sampling import Poisson
from noiseplan.training.batches.sampler import Sampler

from ..gradients.test_architectures import check, holding, seeded, sentences, with_scale  # noqa: F401
from ..gradients.test_clipping import RECORDS, compare
from ..gradients.test_edited_models import private
from ..support.architectures import ARCHITECTURES, WIDTH, WORDS, gained, reading
from ..support.loops import Composed, flat
from ..support.plans import plan_of
from ..support.truth import error

# ruff: noqa: F811


def train(loader, optimizer, loss):
    for batch in loader:
        loss(*batch).backward()
        optimizer.step()


def around_forward(model, optimizer, x, y):
    """As `model.encode(x)` or a `training_step` does, it calls the model's parts and not the model."""
    cross_entropy(model.function(model, x), y).backward()
    optimizer.step()


@pytest.mark.parametrize("name", ["flat-positions", "returned-scale"])
def test_a_method_that_calls_the_layers_itself(name, check):
    model = ARCHITECTURES[name]()
    for parameter in model.parameters():  # so that records are clipped
        parameter.data *= 3
    check(model, run=around_forward, sizes=(WIDTH, 3, 1))


def sorted_for_packing(model, h, x):
    lengths, order = (x != 0).sum(1).sort(descending=True)
    return model.rnn(pack_padded_sequence(h[order], lengths, batch_first=True))[1][0][order.argsort()]


@pytest.mark.parametrize("features", [sorted_for_packing, lambda m, h, x: h.softmax(0).mean(1)])
def test_a_method_that_mixes_records(features, check):
    with pytest.raises(NoiseplanError, match=r"`s[a-z]+`.*records of a batch apart"):
        check(reading(features, rnn=DPGRU(WIDTH, WIDTH)), run=around_forward, sizes=(7,))


def test_a_table_of_changing_length_that_comes_to_be_as_long_as_the_batch(monkeypatch):
    def features(model, h, x):
        length = int(x.max())
        return model.layer(h[:, :length], torch.arange(length)[:, None] + 1.0).tanh().mean(1)

    model = reading(features, layer=gained(lambda m, h, table: h * m.gain * table))
    inputs = torch.tensor([2] * 6 + [3] * 6)[:, None].expand(-1, WIDTH)
    monkeypatch.setattr(Sampler, "batch", lambda _, step: np.arange(3) + 6 * step)
    compare(plan_of(Poisson(batch_size=4, records=RECORDS), 2), model, inputs, "flat")


def with_prototypes():
    parts = {"words": nn.Embedding(WORDS, 3), "classes": nn.Embedding(4, 3)}
    return Composed(lambda m, x: (m.words(x).mean(1), m.classes(torch.arange(4))), **parts)


AS_LONG_AS_THE_BATCH = {
    "constant": (
        lambda: with_scale(holding(lambda m: m.scale), ()),
        lambda h, scale: h.square().mean() * (scale * torch.arange(4)).sum(),
    ),
    "computed": (
        lambda: with_scale(holding(lambda m: m.scale.tanh())),
        lambda h, scale: h.square().mean() + scale.sum(),
    ),
    "product": (with_prototypes, lambda h, classes: (h @ classes.T).square().mean()),
    "distances": (with_prototypes, lambda h, classes: torch.cdist(h, classes).mean()),
}


@pytest.mark.parametrize("records", [4, 5])
@pytest.mark.parametrize("name", AS_LONG_AS_THE_BATCH)
def test_a_shared_output_is_told_from_the_rows_of_a_batch_as_long(name, records):
    build, loss = AS_LONG_AS_THE_BATCH[name]
    assert error(build(), list(sentences(records)), lambda model, x: loss(*model(x))) < 1e-4


WRITES = {
    "trained": lambda m, value: m.layer.bias.data.copy_(value),
    "frozen": lambda m, value: m.frozen.data.mul_(1).add_(value),
    "set": lambda m, value: setattr(m.frozen, "data", value),
    "item": lambda m, value: m.layer.weight.data.__setitem__((slice(None), 0), value),
    "out": lambda m, value: torch.add(m.total, value, out=m.total),
    "many": lambda m, value: torch._foreach_add_([m.total], [value]),
    "new-parameter": lambda m, value: setattr(m, "frozen", nn.Parameter(value, requires_grad=False)),
    "new-buffer": lambda m, value: setattr(m, "total", m.total + value),
}


def writing(write):
    def forward(model, x):
        write(model, x[:, :3].mean(0))
        return model.layer(x)

    model = Composed(forward, layer=nn.Linear(5, 3), frozen=nn.Parameter(torch.ones(3), requires_grad=False))
    model.register_buffer("total", torch.zeros(3))
    return model


@pytest.mark.parametrize("entry", [lambda m, x: m(x), lambda m, x: m.function(m._module, x)])
@pytest.mark.parametrize("name", WRITES)
def test_records_cannot_be_written_into_the_model(name, entry):
    model, optimizer, loader = private(writing(WRITES[name]))
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with pytest.raises(NoiseplanError, match="without noise"):
        train(loader, optimizer, lambda x, y: cross_entropy(entry(model, x), y))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_constraint_on_the_weights_is_no_such_write():
    model, optimizer, loader = private(writing(lambda m, x: m.layer.weight.data.mul_(torch.eye(3, 5).to(x))))
    before = flat(model)
    for x, y in loader:
        model.total += 1
        cross_entropy(model(x), y).backward()
        optimizer.step()
    assert optimizer.steps_taken == model.total[0] == 9
    assert (flat(model) != before).all()


def test_a_state_that_would_replace_the_trained_parameters():
    model, _, _ = private(nn.Linear(5, 3))
    with pytest.raises(NoiseplanError, match="assign"):
        model.load_state_dict(nn.Linear(5, 3).state_dict(), assign=True)
