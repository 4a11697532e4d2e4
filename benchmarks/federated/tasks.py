"""Federated tasks, and rounds on them in which a whole cohort trains at once.

The server's side is the product's own `Aggregator`. The cohorts, the noise and the local steps are not.
"""

from dataclasses import dataclass, replace
from functools import cache, lru_cache

import numpy as np
import torch
from scipy import linalg
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.utils.data import TensorDataset

import noiseplan as npl
from benchmarks.common import recipes
from benchmarks.federated.loop import schedules
from benchmarks.rates import tasks as rate_tasks
from noiseplan.training.rates import scaled_rates
from noiseplan.training.rounds.aggregator import Aggregator

PUBLIC_INPUTS = 1_000


@cache
def splits(data: str) -> dict[str, TensorDataset]:
    """Rates are scored on the "public" records, whose first thousand are also the public inputs."""
    if "*" in data:  # such as "raw*255"
        data, scale = data.split("*")
        return {name: TensorDataset(float(scale) * x[:][0], x[:][1]) for name, x in splits(data).items()}
    if data in ("raw", "standardised"):
        return recipes.unscaled() if data == "raw" else recipes.fashion(pooled=True)
    if data == "pixels":  # all 784, standardised as one
        return {
            name: TensorDataset(x[:][0].flatten(1), x[:][1]) for name, x in recipes.fashion(False).items()
        }
    if data == "wide":
        return _parted(_faint_classes(), 5_000, 5_000)
    read, scoring, testing = rate_tasks.DATA[data]
    return _parted(read(), scoring, testing)


def _faint_classes() -> tuple[Tensor, Tensor]:
    """Independent inputs, of which the class shifts each a little."""
    generator = torch.Generator().manual_seed(0)
    labels, centres = torch.arange(40_000) % 10, 0.12 * torch.randn(10, 400, generator=generator)
    return centres[labels] + torch.randn(len(labels), 400, generator=generator), labels


def _parted(records: tuple[Tensor, Tensor], scoring: int, testing: int) -> dict[str, TensorDataset]:
    inputs, labels = records
    parts = slice(-scoring - testing), slice(-scoring - testing, -testing), slice(-testing, None)
    return {
        name: TensorDataset(inputs[rows], labels[rows])
        for name, rows in zip(("private", "public", "test"), parts, strict=True)
    }


@dataclass(frozen=True)
class Task:
    data: str
    network: str = "linear"
    optimizer: str = "sgd"
    epsilon: float = 4
    clients: int = 500
    cohort: int = 50
    rounds: int = 60
    local_steps: int = 3
    local_batch: int = 25
    local_rate: float = 0.15
    concentration: float = 0.5
    schedule: str = "linear"
    poisson: bool = False
    geometry: str = "private"
    """Where its directions come from: "private" moments, "public" inputs, or "none"."""
    clip: float | None = None

    @property
    def name(self) -> str:
        return "_".join(map(str, vars(self).values()))

    def federated(self, rate: float, seed: int) -> npl.Federated:
        torch.manual_seed(seed)
        inputs, labels = splits(self.data)["public"].tensors
        model = rate_tasks.NETWORKS[self.network](int(labels.max()) + 1)
        model(inputs[:1])  # gives the lazy layers their shapes
        server = rate_tasks.OPTIMIZERS[self.optimizer](model.parameters(), lr=rate)
        return npl.Federated(
            model,
            nn.CrossEntropyLoss(),
            server,
            torch.optim.lr_scheduler.LambdaLR(server, schedules(self.rounds)[self.schedule]),
            public_inputs=inputs[:PUBLIC_INPUTS] if self.geometry == "public" else None,
            rounds=self.rounds,
            clip=self.clip,
            sampling=(npl.Poisson if self.poisson else npl.FixedOrder)(
                batch_size=self.cohort, records=self.clients
            ),
            local_optimizer=torch.optim.SGD(model.parameters(), self.local_rate),
            local_steps=self.local_steps,
            local_batch_size=self.local_batch,
        )

    @property
    def plan(self) -> npl.Plan:
        return _designed(replace(self, local_rate=1.0))

    def members(self, seed: int) -> np.ndarray:
        """A row of private records for each client."""
        return _members(self.data, self.clients, self.concentration, seed)

    def accuracy(self, model: nn.Module, split: str) -> float:
        inputs, labels = splits(self.data)[split].tensors
        return 100 * (model(inputs).argmax(1) == labels).double().mean().item()


# The settings on which the advised rate of federated rounds is fitted.
FITTED = [
    Task("standardised"),
    Task("standardised", geometry="public"),
    Task("raw", local_rate=0.5),
    Task("raw", local_rate=0.5, geometry="public"),
    Task("raw*0.15", local_rate=3, geometry="public"),
    Task("raw*255", "relu-32", local_rate=3e-5, rounds=40),
    Task("raw", "relu-32", local_rate=0.3, geometry="public", rounds=40),
    Task("raw", optimizer="adam", epsilon=2, local_steps=8, local_rate=0.2, schedule="flat, then linear"),
    Task("raw", epsilon=10, clients=2_000, cohort=100, rounds=40, local_rate=0.5),
    Task("standardised", "tanh-48", "momentum", 8, rounds=40),
    Task("standardised", "relu-64-64", epsilon=8, clients=1_000, rounds=40, schedule="constant"),
    Task("standardised", poisson=True, schedule="constant", rounds=100, cohort=25, concentration=100),
    Task("standardised", epsilon=2, clients=200, cohort=100, rounds=20, concentration=0.1),
    Task("table", "relu-32", "adam", 8, clients=400, cohort=40, local_rate=0.3),
    Task("table", "relu-32", epsilon=3, local_rate=0.3, concentration=5),
    Task("table", "relu-64-64", epsilon=8, clients=1_000, rounds=80, local_batch=10, geometry="public"),
    Task("fashion", "cnn-8-16", epsilon=8, clients=1_000, rounds=40, local_steps=2, local_batch=10),
    Task("fashion", "cnn-8-16", "adam", clients=1_000, rounds=40, local_steps=2, local_batch=10),
    Task("fashion", "tanh-cnn-12-24", "momentum", rounds=40, local_steps=2, local_batch=10),
    Task("standardised", epsilon=1, rounds=40),
    Task("pixels", rounds=40, local_rate=0.05),
    Task("pixels", "relu-32", "adam", 8, rounds=30, local_rate=0.1),
    Task("wide", rounds=40, local_rate=0.1),
    Task("wide", optimizer="momentum", epsilon=10, rounds=40, local_rate=0.1),
    Task("words", epsilon=3, rounds=40, local_batch=10, local_rate=4.8),
    Task("words", epsilon=8, rounds=40, local_batch=10, local_rate=4.8),
    Task("words", "relu-32", epsilon=8, rounds=40, local_batch=10, local_rate=1.0),
]


@cache
def _designed(task: Task) -> npl.Plan:
    budget = npl.Budget(epsilon=task.epsilon, delta=recipes.DELTA)
    return npl.design(task.federated(1.0, 0), budget, options=npl.Options(geometry=task.geometry != "none"))


@lru_cache
def _members(data: str, clients: int, concentration: float, seed: int) -> np.ndarray:
    shares = npl.split_by_label(splits(data)["private"], clients, concentration=concentration, seed=seed)
    return np.array([share.indices[: min(map(len, shares))] for share in shares])


def train(task: Task, rate: float, seed: int, *, is_advised: bool = False) -> nn.Module:
    """Runs of one seed share their clients, starting weights and white noise."""
    plan, run, members = task.plan, task.federated(rate, seed), task.members(seed)
    parameters = list(run.model.parameters())
    sizes = [parameter.numel() for parameter in parameters]
    aggregator = Aggregator(plan, run.model, parameters, is_advised=is_advised)
    sampler, noise, other_noise = np.random.default_rng(seed).spawn(3)
    white = noise.standard_normal((plan.steps, sum(sizes)))
    correlated = torch.from_numpy(linalg.solve_triangular(plan.strategy().toarray(), white, lower=True))
    for step, cohort in enumerate(_cohorts(task, sampler)):
        updates, input_sizes = _local_training(task, run.model, sampler.permuted(members[cohort], axis=1))
        total = aggregator.clipped_sum(step, updates, input_sizes)
        fresh = torch.from_numpy(other_noise.standard_normal(aggregator.measured_entries(step)))
        total += plan.clip * plan.noise_multipliers[step] * torch.cat([correlated[step], fresh])
        release, measured = (total / task.cohort).tensor_split([sum(sizes)])
        gradient = aggregator.gradient(step, -release, measured).float()
        for parameter, part in zip(parameters, gradient.split(sizes), strict=True):
            parameter.grad = part.view_as(parameter)
        with scaled_rates(run.server_optimizer, 1.0, aggregator.rate_factors):
            run.server_optimizer.step()
        run.scheduler.step()
    return run.model


def _cohorts(task: Task, sampler: np.random.Generator) -> list[np.ndarray]:
    steps, bands = range(task.rounds), task.plan.bands
    if not task.poisson:
        turns = sampler.permutation(task.clients).reshape(-1, task.cohort)
        return [turns[step % len(turns)] for step in steps]
    groups, chance = sampler.integers(bands, size=task.clients), bands * task.cohort / task.clients
    return [
        np.flatnonzero((groups == step % bands) & (sampler.random(task.clients) < chance)) for step in steps
    ]


def _local_training(task: Task, model: nn.Module, rows: np.ndarray) -> tuple[Tensor, Tensor]:
    """Each client's update, and the root mean square of its last batch's inputs."""
    start = {name: parameter.detach() for name, parameter in model.named_parameters()}
    local = {name: values.expand(len(rows), *values.shape).requires_grad_() for name, values in start.items()}
    for step in range(task.local_steps):
        batch = rows.take(range(step * task.local_batch, (step + 1) * task.local_batch), 1, mode="wrap")
        inputs, labels = splits(task.data)["private"][torch.from_numpy(batch)]
        outputs = vmap(lambda weights, own: functional_call(model, weights, own))(local, inputs)
        loss = len(rows) * nn.functional.cross_entropy(outputs.flatten(0, 1), labels.flatten())
        gradients = zip(local.items(), torch.autograd.grad(loss, list(local.values())), strict=True)
        local = {name: (x.detach() - task.local_rate * g).requires_grad_() for (name, x), g in gradients}
    updates = torch.cat([(local[name].detach() - start[name]).flatten(1) for name in start], 1)
    return updates, inputs.flatten(1).square().mean(1).sqrt()
