"""An empty batch ends no run, and releases noise alone."""

from collections import UserDict, namedtuple
from dataclasses import dataclass, replace
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Bernoulli, Dirichlet, Normal
from torch.nn.functional import cross_entropy
from torch.utils.data import default_collate

from noiseplan.errors import NoiseplanError
from noiseplan.integrations.opacus import make_private
from noiseplan.privacy.sampling import Poisson
from noiseplan.training.batches.sampler import Sampler

from ..support.loops import Composed, release
from ..support.neighbours import TASKS, distances, holds, masked_mean, neighbour_plan
from ..support.plans import plan_of

PLAN = plan_of(Poisson(batch_size=2, records=6), 4)
RECORDS = [(torch.tensor([1.0, 2.0 + index]), index % 2) for index in range(6)]
Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True, slots=True)
class Fields:
    x: object
    y: object = None
    unused: None = None


@pytest.fixture(autouse=True)
def batches(monkeypatch):
    drawn = [[], [0, 3, 4], [], [5]]
    monkeypatch.setattr(Sampler, "batch", lambda _, step: np.array(drawn[step], np.int64))
    return drawn


def releases(forward, loss, collate=default_collate):
    torch.manual_seed(0)
    model = Composed(forward, layer=nn.Linear(2, 2))
    model.register_buffer("first", None)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model, optimizer, loader = make_private(
        PLAN, model, optimizer, RECORDS, collate_fn=collate, insecure_seed=0
    )
    found = []
    for batch in loader:
        if (value := loss(model, batch)) is not None:
            value.backward()
        optimizer.step()
        found.append(release(model, PLAN))
    return np.array(found)


def skipping(model, batch):
    return cross_entropy(model(batch[0]), batch[1]) if len(batch[1]) else None


def viewed(model, x):
    return model.layer(x.view(len(x), -1))


def by_name(batch):
    return batch.x, batch.y


HOLDERS = {  # how a batch is packed and unpacked, and the rows that the loop sees in an empty one
    "dataclass": (Fields, by_name, 0),
    "nested": (lambda x, y: UserDict(a=[Pair(x, y)], b=["name"] * len(x)), lambda b: by_name(b["a"][0]), 0),
    "read-only": (lambda x, y: MappingProxyType({"x": x, "y": y}), lambda b: b.values(), 0),
    "arrays": (
        lambda x, y: (x.numpy(), y.tolist()),
        lambda b: (torch.tensor(b[0]), torch.tensor(b[1]).long()),
        0,
    ),
    "object": (lambda x, y: SimpleNamespace(x=x, y=y), by_name, 0),
    "a-number": (lambda x, y: (x, y, 7), lambda b: (b[0] * (b[2] / 7), b[1]), 1),
    "shared-field": (lambda x, y: (x, y, torch.eye(2)), lambda b: (b[0] @ b[2], b[1]), 1),
    "lists": (lambda x, y: (x.tolist(), y.tolist()), lambda b: map(torch.tensor, b), 1),
    "ragged": (lambda x, y: (list(x), y), lambda b: (torch.stack(b[0]), b[1]), 1),
}


@pytest.mark.parametrize("unpacked_by", ["loop", "model"])
@pytest.mark.parametrize("holder", HOLDERS)
def test_whatever_a_batch_holds(holder, unpacked_by):
    (pack, unpack, rows), seen = HOLDERS[holder], []

    def forward(model, inputs):
        return viewed(model, inputs if unpacked_by == "loop" else next(iter(unpack(inputs))))

    def loss(model, batch):
        x, y = unpack(batch)
        seen.append(len(y))
        return cross_entropy(model(x if unpacked_by == "loop" else batch), y)

    found = releases(forward, loss, lambda records: pack(*default_collate(records)))
    assert found == pytest.approx(releases(viewed, skipping), abs=1e-6)
    assert seen == [rows, 3, rows, 1]


def checking(check):
    def forward(model, x, *others):
        check(x, *others)
        return viewed(model, x)

    return forward


def rises(x):
    assert (x[:, 1] > x[:, 0]).all()


CHECKS = {  # the model, and what the loop gives it
    "not-zero": (checking(lambda x: Normal(0, x / x.sum(1, keepdim=True))), lambda x: [x]),
    "a-moved-record": (checking(rises), lambda x: [x.clone()]),
    "scaled-by-the-loop": (checking(lambda x: Dirichlet(x) and Bernoulli(x)), lambda x: [x / 10]),
    "lengths": (checking(lambda x, n: 1 / n[0]), lambda x: [x, x[:, 0].long().tolist()]),
    "flat-outputs": (lambda m, x: m.layer(x).repeat(1, 2).view(-1, 2), lambda x: [x]),
    "dataclass-outputs": (lambda m, x: Fields(viewed(m, x)), lambda x: [x]),
}


@pytest.mark.parametrize("check", CHECKS)
def test_whatever_the_model_checks(check):
    forward, prepare = CHECKS[check]

    def loss(model, batch):
        with torch.no_grad():
            model(*prepare(batch[0]))
        logits = getattr(output := model(*prepare(batch[0])), "x", output)
        return cross_entropy(logits, batch[1].repeat_interleave(2 if check == "flat-outputs" else 1))

    skipped = releases(forward, lambda model, batch: loss(model, batch) if len(batch[1]) else None)
    assert np.array_equal(releases(forward, loss), skipped)


def test_a_check_that_only_the_loops_own_preparation_passes(batches):
    def loss(model, batch):
        return cross_entropy(model(batch[0].softmax(1)), batch[1])

    batches[0] = [1]
    forward = checking(lambda x: Dirichlet(torch.ones(2)).log_prob(x))
    assert np.array_equal(releases(forward, loss), releases(viewed, loss))


@pytest.mark.parametrize("holder", ["dataclass", "object"])
def test_the_stand_in_cannot_stay_in_a_buffer(holder):
    def forward(model, x):
        model.first = x.mean(0) + 1 if model.first is None else model.first
        return model.layer(x)

    with pytest.raises(NoiseplanError, match="changes buffer 'first'"):
        releases(forward, lambda m, b: m(b.x).mean(), lambda r: HOLDERS[holder][0](*default_collate(r)))


def test_a_divisor_from_a_dataclass_is_followed():
    def loss(model, batch):
        return model(batch.x).sum() / (batch.y + 1.5).sum()

    with pytest.raises(NoiseplanError, match="batch"):
        releases(viewed, loss, lambda records: Fields(*default_collate(records)))


def test_a_record_in_a_dataclass_moves_a_release_by_one_clip(monkeypatch):
    monkeypatch.undo()

    def loss(model, batch):
        return masked_mean(model, batch.x, batch.y)

    task = replace(
        TASKS["masked-mean"], loss=loss, collate=lambda records: [Fields(*default_collate(records))]
    )
    plan = neighbour_plan("poisson")
    assert holds(plan, *distances(plan, task))
