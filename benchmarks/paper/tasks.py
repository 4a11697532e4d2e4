"""The four tasks of Biccari and Song (arXiv:2610.39954, Appendix D), drawn from a seed."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from benchmarks.common.recipes import images
from benchmarks.paper.networks import Logistic, TwoLayers
from benchmarks.paper.training import Records, Task

TABULAR, CONSTANT, RESTART, HEAD = "tabular", "fashion-constant", "fashion-restart", "nonlinear-head"


class PathCounts(NamedTuple):
    design: int
    evaluation: int


PATHS = {
    TABULAR: PathCounts(256, 512),
    CONSTANT: PathCounts(8, 256),
    RESTART: PathCounts(8, 256),
    HEAD: PathCounts(128, 512),
}
"""As in the paper."""

COLUMNS, NEIGHBOUR_CORRELATION, FLIPPED_SHARE = 64, 0.65, 0.05
EFFECTS = {0: 1.7, 1: -1.4, 2: 1.1, 3: -1.0, 4: 0.9, 5: -0.8}
EFFECTS |= {9: 0.7, 13: -0.65, 21: 0.6, 34: -0.55, 45: 0.5, 55: -0.45}
"""The tabular columns that move the odds linearly."""
PRIVATE_IMAGES, AUXILIARY_IMAGES, TEST_IMAGES = 8_000, 12_000, 3_000
HEAD_INPUTS = 8


def make(name: str, seed: int) -> Task:
    """For one seed, the three Fashion-MNIST tasks share their records."""
    generator = Generator().manual_seed(seed)
    if name == TABULAR:
        return _tabular(generator)
    if name not in PATHS:
        raise ValueError(f"There is no task {name!r}. The tasks are {', '.join(PATHS)}.")
    task, auxiliary = _from_scratch(generator)
    if name == CONSTANT:
        return task
    pretraining = replace(task, rates=[0.05] * 300, batches=_batches(300, 192, AUXILIARY_IMAGES, generator))
    task = replace(task, start=pretraining.noiseless(auxiliary)[0], rates=[0.02] * 25 + [0.075] * 20)
    return task if name == RESTART else _head_on(task, generator)


def perturbed(task: Task, seed: int) -> Task:
    """A tenth of the public labels are wrong, and the public features are shrunk and blurred."""
    (features, labels), classes = task.public, task.network.classes
    generator = Generator().manual_seed(3_000 + seed)
    is_wrong = torch.randperm(len(labels), generator=generator) < len(labels) // 10
    labels = (labels + is_wrong * torch.randint(1, classes, labels.shape, generator=generator)) % classes
    blur = torch.randn(features.shape, generator=generator)
    return replace(task, public=Records(0.9 * features + 0.15 * blur, labels))


def _tabular(generator: Generator) -> Task:
    return Task(
        network=Logistic(COLUMNS),
        start=torch.zeros(COLUMNS),
        rates=[0.18] * 60,
        batches=_batches(60, 256, 4_500, generator),
        clip=4.0,
        weight_decay=0.002,
        public=_table(4_500, generator),
        private=_table(4_500, generator),
        test=_table(1_500, generator),
    )


def _table(count: int, generator: Generator) -> Records:
    """Gaussian columns in a first-order autoregression, and labels that no linear model fits exactly."""
    columns = torch.randn(COLUMNS, count, generator=generator)
    for index in range(1, COLUMNS):
        innovation = (1 - NEIGHBOUR_CORRELATION**2) ** 0.5 * columns[index]
        columns[index] = NEIGHBOUR_CORRELATION * columns[index - 1] + innovation
    linear = sum(effect * columns[index] for index, effect in EFFECTS.items())
    interactions = 0.85 * columns[0] * columns[1] - 0.65 * columns[2] * columns[3]
    bends = 0.45 * columns[4].sin() + 0.35 * (columns[5] > 0)
    chances = (1.35 / 2.43 * (linear + interactions + bends)).sigmoid()
    labels = torch.bernoulli(chances.lerp(1 - chances, FLIPPED_SHARE), generator=generator)
    return Records(columns.T.contiguous(), labels.long())


def _from_scratch(generator: Generator) -> tuple[Task, Records]:
    """Also the auxiliary records, which standardise all others. The public ones are among them."""
    train, test = _pooled("train"), _pooled("t10k")
    shuffled = torch.randperm(len(train.labels), generator=generator)
    private_rows, auxiliary_rows, _ = shuffled.tensor_split(
        [PRIVATE_IMAGES, PRIVATE_IMAGES + AUXILIARY_IMAGES]
    )
    spread, mean = torch.std_mean(train.features[auxiliary_rows], dim=0, correction=0)

    def standardised(records: Records, rows: Tensor) -> Records:
        return Records((records.features[rows] - mean) / (spread + 1e-6), records.labels[rows])

    network = TwoLayers(196, 32)
    task = Task(
        network=network,
        start=network.random_point(generator),
        rates=[0.15] * 45,
        batches=_batches(45, 192, PRIVATE_IMAGES, generator),
        clip=1.75,
        weight_decay=1e-4,
        public=standardised(train, auxiliary_rows[:PRIVATE_IMAGES]),
        private=standardised(train, private_rows),
        test=standardised(test, torch.randperm(len(test.labels), generator=generator)[:TEST_IMAGES]),
    )
    return task, standardised(train, auxiliary_rows)


def _head_on(body: Task, generator: Generator) -> Task:
    """A tiny network on the whitened principal components of the pretrained hidden layer."""

    def hidden(records: Records) -> Tensor:
        return body.network.hidden(body.start[None], records.features)[0].T.double()

    public = hidden(body.public)
    variances, axes = (part[..., -HEAD_INPUTS:].flip(-1) for part in torch.linalg.eigh(public.T.cov()))
    signs = axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()  # eigh's own differ between machines.

    def encoded(records: Records) -> Records:
        components = (hidden(records) - public.mean(0)) @ (axes * signs) / variances.sqrt()
        return Records(components.float(), records.labels)

    network = TwoLayers(HEAD_INPUTS, 4)
    return Task(
        network=network,
        start=network.random_point(generator),
        rates=[1.0] * 120,
        batches=_batches(120, 384, PRIVATE_IMAGES, generator),
        clip=1.0,
        weight_decay=1e-4,
        public=encoded(body.public),
        private=encoded(body.private),
        test=encoded(body.test),
    )


@cache
def _pooled(split: str) -> Records:
    pixels, labels = images(split)
    return Records(torch.nn.functional.avg_pool2d(pixels, 2).flatten(1), labels)


def _batches(steps: int, size: int, records: int, generator: Generator) -> Tensor:
    """Each step draws its own, without replacement."""
    return torch.stack([torch.randperm(records, generator=generator)[:size] for _ in range(steps)])
