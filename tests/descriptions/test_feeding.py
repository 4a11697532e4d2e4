"""A design takes the records and models that training takes, and simulates the gradients that they give."""

import threading
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, embedding_bag
from torch.nn.utils import prune
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

import noiseplan as npl
from noiseplan.gradients.isolation import unfused
from noiseplan.simulate.batches import Collated
from noiseplan.study.measuring.identity import identify

BUDGET, COUNT, CLIP = npl.Budget(rho=1), 24, 0.7


def sequences():
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(1, 9, (2 + row % 4,), generator=generator) for row in range(COUNT)]


def vectors():
    return torch.randn(COUNT, 5, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def labelled(inputs):
    return [(each, row % 3) for row, each in enumerate(inputs)]


def in_dicts(name, label):
    return [{name: inputs, label: target, "note": "text"} for inputs, target in labelled(vectors())]


def padded(records):
    ids, targets = zip(*records, strict=True)
    return pad_sequence(ids, batch_first=True), torch.tensor(targets)


def flat(records):
    ids, targets = zip(*records, strict=True)
    lengths = torch.tensor([len(each) for each in ids])
    return (torch.cat(ids), lengths.cumsum(0) - lengths), torch.tensor(targets)


@dataclass
class Boxed:
    x: torch.Tensor
    y: torch.Tensor


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag, self.head = nn.EmbeddingBag(9, 4, padding_idx=0), nn.Linear(4, 3)

    def forward(self, ids, offsets=None):
        return self.head(self.bag(ids, offsets))


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(5, 3)

    def forward(self, x, scale=1):
        return self.layer(x * scale)


class TakesBatch(Head):
    def forward(self, batch):
        return self.layer(batch.x if isinstance(batch, Boxed) else batch["x"])


class ReturnsLoss(Head):
    def forward(self, x, labels):
        return {"loss": cross_entropy(self.layer(x), labels, label_smoothing=0.2)}


def uncopyable():
    model = Head().double()
    prune.l1_unstructured(model.layer, "weight", 0.4)
    model.kept = {"outputs": [model(vectors())], "guard": threading.Condition(), "library": torch}
    return model


def of_pair(model, batch):
    inputs, targets = batch
    return cross_entropy(model(*inputs) if isinstance(inputs, tuple) else model(inputs), targets)


# The model, the recipe's settings, and the loss of a batch as a training loop would write it.
CASES = {
    "dict by name": (
        Head,
        {"public_data": in_dicts("x", "y")},
        lambda m, b: cross_entropy(m(b["x"]), b["y"]),
    ),
    "dict of one input": (
        Head,
        {"public_data": in_dicts("image", "label")},
        lambda m, b: cross_entropy(m(b["image"]), b["label"]),
    ),
    "dict whole": (
        TakesBatch,
        {"public_data": in_dicts("x", "kind"), "loss": lambda o, b: cross_entropy(o, b["kind"])},
        lambda m, b: cross_entropy(m(b), b["kind"]),
    ),
    "own loss": (
        ReturnsLoss,
        {"public_data": in_dicts("x", "label"), "loss": None},
        lambda m, b: m(b["x"], b["label"])["loss"],
    ),
    "three fields": (
        Head,
        {"public_data": [(x, x.abs(), y) for x, y in labelled(vectors())]},
        lambda m, b: cross_entropy(m(*b[:2]), b[2]),
    ),
    "dataclass": (
        TakesBatch,
        {"public_data": labelled(vectors()), "collate_fn": lambda r: Boxed(*default_collate(r))},
        lambda m, b: cross_entropy(m(b), b.y),
    ),
    "padded bag": (Bag, {"public_data": labelled(sequences()), "collate_fn": padded}, of_pair),
    "bag with offsets": (Bag, {"public_data": labelled(sequences()), "collate_fn": flat}, of_pair),
    "uncopyable": (uncopyable, {"public_data": labelled(vectors())}, of_pair),
}


def described(model, loss=cross_entropy, **settings):
    optimizer = torch.optim.SGD(model.double().parameters(), 0.1)
    sampling = npl.AnyBatches(batch_size=COUNT)
    return npl.Recipe(model, loss, optimizer, steps=2, clip=CLIP, sampling=sampling, **settings)


def assert_simulates_the_loop(recipe, cost, simulate):
    """A step's batch is all the training records: the last of the design's order, after those held out."""
    with simulate(recipe) as simulation:
        found = simulation.training.query(simulation.training.start(1), 0)[0]
    clipped = []
    for row in np.random.default_rng(0).permutation(COUNT)[8:]:
        batch = (recipe.collate_fn or default_collate)([recipe.public_data[row]])
        parts = torch.autograd.grad(cost(recipe.model, batch), list(recipe.model.parameters()))
        gradient = torch.cat([part.flatten() for part in parts])
        clipped.append(gradient / gradient.norm().clamp(min=CLIP))
    torch.testing.assert_close(found, COUNT * torch.stack(clipped).mean(0), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_a_simulated_step_is_that_of_a_loop_over_records(case, simulate):
    build, settings, cost = CASES[case]
    recipe = described(build(), **settings)
    assert_simulates_the_loop(recipe, cost, simulate)
    plan = npl.design(recipe, BUDGET, "linearized", options=npl.Options(paths=1))
    assert (plan.notes.evidence, plan.loss_reduction) == ("public-data", "mean")


@pytest.mark.parametrize("kind", ["causal", "sequence to sequence"])
def test_a_transformers_model_gives_each_record_the_loss_that_it_has_alone(kind, simulate):
    transformers = pytest.importorskip("transformers")
    if kind == "causal":
        sizes = {
            "n_embd": 4,
            "n_layer": 1,
            "n_head": 1,
            "n_positions": 8,
            "bos_token_id": 0,
            "eos_token_id": 0,
        }
        still = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=9, **sizes, **still))
    else:
        sizes = {"d_model": 4, "d_kv": 4, "d_ff": 4, "num_layers": 1, "num_heads": 1, "dropout_rate": 0.0}
        config = transformers.T5Config(vocab_size=9, decoder_start_token_id=0, **sizes)
        model = transformers.T5ForConditionalGeneration(config)

    def collate(records):
        ids = pad_sequence([record["input_ids"] for record in records], batch_first=True)
        columns = {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.where(ids > 0, -100)}
        return transformers.BatchEncoding(columns)

    records = [{"input_ids": ids} for ids in sequences()]
    recipe = described(model, None, public_data=records, collate_fn=collate)
    assert_simulates_the_loop(recipe, lambda model, batch: model(**batch).loss, simulate)


@pytest.mark.parametrize(
    ("loss", "reduction"), [(None, "mean"), (partial(npl.token_loss, shift=True, reduction="sum"), "sum")]
)
def test_without_public_data_the_loss_is_taken_at_its_word(loss, reduction):
    assert npl.design(described(uncopyable(), loss), BUDGET, "uniform").loss_reduction == reduction


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"padding_idx": -1},
        {"offsets": torch.tensor([0, 0, 1, 5]), "padding_idx": 2},
        {"offsets": torch.tensor([0, 2, 6]), "include_last_offset": True},
    ],
)
def test_plain_bags_are_torchs(mode, arguments):
    ids = torch.tensor([2, 0, 1, 3, 3, 3]).view((6,) if "offsets" in arguments else (2, 3))
    weight = torch.randn(4, 3, requires_grad=True)
    weights = {"per_sample_weights": torch.rand(ids.shape)} if mode == "sum" else {}
    both = [
        bag(ids, weight, mode=mode, **arguments, **weights) for bag in (unfused.embedding_bag, embedding_bag)
    ]
    torch.testing.assert_close(*both)
    torch.testing.assert_close(*(torch.autograd.grad(each.sin().sum(), weight) for each in both))


def test_a_long_record_leaves_room_for_fewer():
    lengths = [10] * 600 + [100] + [10] * 399
    dataset = Collated(1_000, list, lambda rows: max(lengths[row] for row in rows))
    held = [len(dataset.fitting(list(range(1_000)), memory)) for memory in (3_000, 10_000, 70_000, 10**6)]
    assert held == [300, 512, 700, 1_000]


def test_a_study_tells_apart_records_that_are_collated_late(simulate):
    recipe = described(Bag(), public_data=labelled(sequences()), collate_fn=flat)
    names, row = set(), None
    for _ in range(2):
        records = [
            (ids, (label + (index == row)) % 3) for index, (ids, label) in enumerate(recipe.public_data)
        ]
        with simulate(replace(recipe, public_data=records)) as simulation:
            row = int(simulation.data.selection[0][0])  # No probed step reads this one.
            names.add(identify(recipe, simulation))
    assert len(names) == 2


@pytest.mark.parametrize(
    ("cause", "settings"),
    [
        ("give the Recipe a collate_fn", {"public_data": [{"x": ids, "y": 0} for ids in sequences()]}),
        ("collate_fn must be", {"collate_fn": "pad"}),
        ("collate_fn fails", {"public_data": in_dicts("x", "y"), "collate_fn": padded}),
        ("it returned none", {"public_data": in_dicts("x", "y"), "loss": None}),
        ("fails on a batch", {"public_data": [{"a": x, "b": x, "y": y} for x, y in labelled(vectors())]}),
    ],
)
def test_records_that_do_not_fit_are_refused_with_the_cause(cause, settings):
    with pytest.raises(npl.NoiseplanError, match=cause):
        npl.design(described(Head(), **settings), BUDGET)
