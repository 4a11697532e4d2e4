"""Trains on two neighbouring datasets under one seed, and measures how far apart the releases are.

The rate is zero, so both runs meet each step with the same model, as the proof has it. A new feature of
training belongs in TASKS, or among the options that test_neighbours.py passes.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import TensorDataset, default_collate

from noiseplan.integrations.opacus import make_private
from noiseplan.privacy.sampling import AnyBatches, FixedOrder, Poisson
from noiseplan.training.batches.sampler import Sampler
from noiseplan.training.noise.randomness import Randomness

from .geometries import geometry_for, whole_releases
from .loops import TEST_DEVICE, Composed, release
from .plans import plan_of

RECORDS, SEED = 200, 0
SAMPLINGS = {
    "any": (AnyBatches(batch_size=64), 1),
    "fixed": (FixedOrder(batch_size=64, records=RECORDS), 1),
    "poisson": (Poisson(batch_size=64, records=RECORDS), 1),
    "fixed-correlated": (FixedOrder(batch_size=64, records=RECORDS), 2),
    "poisson-correlated": (Poisson(batch_size=64, records=RECORDS), 2),
}
CLIPS_ALLOWED = {"add-remove": 1, "zero-out": 1, "replace-one": 2}


@dataclass
class Task:
    """The crowd's records are all alike, so whatever one record does to the others adds up.

    Records are (input, target). `blank` has no gradient, and `odd` and `opposite` pull against each other.
    """

    build: Callable
    loss: Callable
    crowd: tuple
    odd: tuple
    opposite: tuple
    blank: tuple
    collate: Callable | None = None


def zeroed(layer):
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def language_model():
    def own_loss(model, tokens, labels):
        return cross_entropy(model.head(model.words(tokens)).flatten(0, 1), labels.flatten())

    words = nn.Embedding.from_pretrained(torch.tensor([[0.0], [0.5], [30.0]]), freeze=False, padding_idx=0)
    return Composed(own_loss, words=words, head=zeroed(nn.Linear(1, 2)))


def masked_mean(model, tokens, labels):
    errors, mask = model(tokens).squeeze(2).float() - (labels - 0.5), labels >= 0
    return (errors.square() / 2 * mask).sum() / mask.sum()


def labelled(loss):
    records = ([0.5], 0), ([30.0], 1), ([30.0], 0), ([0.5], -100)
    return Task(lambda: zeroed(nn.Linear(1, 2)), lambda model, x, y: loss(model(x), y), *records)


SENTENCES = [
    ([1] + [0] * 47, [1] + [-100] * 47),
    ([2] * 48, [0] * 48),
    ([2] + [0] * 47, [1] + [-100] * 47),
    ([0] * 48, [-100] * 48),
]

TASKS = {
    "ignored-labels": labelled(cross_entropy),
    "class-weights": labelled(lambda x, y: cross_entropy(x, y, torch.tensor([0.5, 40.0]).to(x))),
    "model's-token-loss": Task(language_model, lambda model, x, y: model(x, y), *SENTENCES),
    "masked-mean": Task(
        lambda: nn.Sequential(language_model().words, zeroed(nn.Linear(1, 1))), masked_mean, *SENTENCES
    ),
    # At a loss scale of 1024, the crowd's gradient overflows float16 if it is divided by 64 and not by 65.
    "near-overflow": Task(
        lambda: zeroed(nn.Linear(1, 1)),
        lambda model, x, y: mse_loss(output := model(x), y.to(output)),
        *(([1.0], [target]) for target in (2060.0, 9.0, -9.0, 0.0)),
    ),
}


def on_sentences(build):
    """For a model from architectures.py. The odd record is the only long one."""

    def seeded():
        torch.manual_seed(0)
        return build()

    records = ([1, 2, 0, 0], 0), ([6, 5, 4, 3], 1), ([6, 5, 4, 3], 2), ([1, 2, 0, 0], -100)
    return Task(seeded, lambda model, x, y: cross_entropy(model(x), y), *records)


def padded_to_the_longest(records):
    tokens, signs = default_collate(records)
    length = max(1, int((tokens != 0).sum(1).max()))
    return tokens[:, :length], signs[:, :length]


def uneven(crowd, signs):
    """The odd record is the only long one. It pads the others, and has their gradients written out."""

    def build():
        words = torch.tensor([[1.0] * 15, [2.0] * 15, [2.0] * 14 + [2.0625], [-3.0] * 7 + [1.0] * 8])
        return nn.Sequential(nn.Embedding.from_pretrained(words), zeroed(nn.Linear(15, 16)))

    def loss(model, tokens, signs):
        return (model(tokens).float().sum(2) * signs).sum(1).mean()

    crowd = crowd + [0] * (12 - len(crowd)), signs + [0.0] * (12 - len(signs))
    others = ([3] * 12, [1.0] * 12), ([3] + [0] * 11, [-1.0] + [0.0] * 11), ([0] * 12, [0.0] * 12)
    return Task(build, loss, crowd, *others, padded_to_the_longest)


UNEVEN_TASKS = {
    "short": uneven([1], [1.0]),
    "faint": uneven([1], [2.0**-36]),
    "cancelling": uneven([1, 2], [1.0, -1.0]),
}

PRECISIONS = {  # the parameters' type, and autocast's
    "float32": (torch.float32, None),
    "float64": (torch.float64, None),
    "bfloat16": (torch.bfloat16, None),
    "autocast-bfloat16": (torch.float32, torch.bfloat16),
    "autocast-float16": (torch.float32, torch.float16),
}


def neighbour_plan(name, **options):
    sampling, bands = SAMPLINGS[name]
    return plan_of(sampling, 4, bands, clip=1.0, **options)


def steps_and_record(plan):
    """A record of the first batch, and which steps use it."""
    sampler = Sampler(plan, RECORDS, Randomness.create(secure=False, insecure_seed=SEED))
    batches = [sampler.batch(step) for step in range(plan.steps)]
    return np.array([batches[0][0] in batch for batch in batches]), batches[0][0]


def neighbouring_records(plan, task):
    """What stands in one place of the two datasets. None is no record."""
    other = {"add-remove": None, "zero-out": task.blank, "replace-one": task.opposite}
    return task.odd, other[plan.sampling.adjacency]


def without_record(index):
    """Every other record keeps its draws, which couples the two runs' sampling."""
    draw = Sampler.batch
    return patch.object(Sampler, "batch", lambda *args: (batch := draw(*args))[batch != index])


def releases(
    plan, task, index, record, precision="float32", wrap=lambda model: model, dataset=None, **options
):
    dtype, autocast = PRECISIONS[precision]
    records = [record if i == index and record else task.crowd for i in range(RECORDS)]
    inputs, targets = (torch.tensor(field) for field in zip(*records, strict=True))
    dataset = dataset or TensorDataset(inputs.to(dtype) if inputs.is_floating_point() else inputs, targets)
    model = task.build().to(TEST_DEVICE, dtype)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    model, optimizer, loader = make_private(
        plan, wrap(model), optimizer, dataset, collate_fn=task.collate, insecure_seed=SEED, **options
    )
    device = TEST_DEVICE.type
    scaler = torch.amp.GradScaler(device, 1024, growth_interval=2**31 - 1, enabled=autocast == torch.float16)
    seen = []
    with nullcontext() if record else without_record(index):
        for batch in loader:
            optimizer.zero_grad()
            with torch.autocast(device, autocast, enabled=autocast is not None):
                loss = task.loss(model, *(x if device == "cpu" else x.to(device) for x in batch))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            if optimizer.updated:
                seen.append(release(model, plan))
    return np.array(seen)


def shaped_plan(name, task, probes=(None,), **options):
    """It never refreshes, so both runs meet each step with the same whitening, as the proof has it."""
    return neighbour_plan(name, geometry=geometry_for(task.build(), probes, (0.4,) * 4, ()), **options)


def shaped_releases(plan, *args, **options):
    """The gradient and the moments as one vector."""
    with whole_releases(plan) as seen:
        releases(plan, *args, **options)
    return np.array([np.concatenate(parts) for parts in seen])


def distances(plan, task, run=releases, **options):
    """In clips: between the two runs' releases at the steps that use the record, and at the others."""
    used, index = steps_and_record(plan)
    one, other = (run(plan, task, index, record, **options) for record in neighbouring_records(plan, task))
    apart = np.linalg.norm(one - other, axis=1) / plan.clip
    return apart[used], apart[~used]


def holds(plan, used, unused, rounding=1e-4):
    drift = 0 if TEST_DEVICE.type == "cpu" else rounding  # A GPU's sums vary in order from run to run.
    return used.max() <= CLIPS_ALLOWED[plan.sampling.adjacency] + rounding and (unused <= drift).all()
