"""A description with something changed: its evaluation records, its start, or a standard perturbation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from noiseplan.advice.optimizer.closed_form import OptimizerAlone, speeds
from noiseplan.advice.optimizer.hyperparameters import Group
from noiseplan.descriptions.problem import Extent, Problem, problem_of
from noiseplan.options import Options
from noiseplan.simulate.batches import PublicData, records_in, take
from noiseplan.simulate.randomness import normal
from noiseplan.simulate.rounds.clients import Clients, Indices, _in_folds
from noiseplan.simulate.rounds.dynamics import Rounds
from noiseplan.simulate.simulation import Simulation
from noiseplan.study.measuring.pretraining import fitted

Change = Callable[[Simulation], Simulation]

RELABELLED = 0.1
KEPT_FEATURE, FEATURE_NOISE = 0.9, 0.15
RESERVED_CLIENTS = 5
"""One in this many of the clients that a design trains on."""


@dataclass(frozen=True)
class Variant:
    description: Any
    changes: tuple[Change, ...]
    extent: Extent | None = None
    """Steps and a sampling in the place of the description's."""
    design_batch: int | None = None
    is_private: bool = False
    """Its records are private, so all that is measured on it is outside the certificate."""

    def then(self, change: Change) -> "Variant":
        return replace(self, changes=(*self.changes, change))

    def _problem(self) -> Problem:
        problem = problem_of(self.description)
        if self.extent and problem.resized:
            problem = problem.resized(self.extent)
        if (original := problem.simulate) is None:
            return problem

        @contextmanager
        def simulate(objective: str, seed: int, options: Options, on_step: Any) -> Iterator[Simulation]:
            options = replace(options, batch_size=self.design_batch or options.batch_size)
            with original(objective, seed, options, on_step) as simulation:
                for change in self.changes:
                    simulation = change(simulation)
                yield simulation

        return replace(problem, simulate=simulate)


def for_evaluation(description: Any) -> Variant:
    """As `selection` records it has some that a design only trains on, and it trains without them."""
    return Variant(description, (_reserve,))


def as_if_seen(simulation: Simulation) -> Simulation:
    """Scored on the records that `for_evaluation` reserves, though it trains on them."""
    return _with_data(simulation, replace(simulation.data, selection=_reserve(simulation).data.selection))


def warm_start(rate: float, simulation: Simulation) -> Simulation:
    """Starts from a fit to half of the training records. The run gets the others: private ones are new."""
    records, training = simulation.data.training, simulation.training
    if isinstance(training, Rounds):
        simulation, rows = _spare_clients(simulation, training, 2, np.random.default_rng(0))
        known = take(records, torch.from_numpy(rows))
    else:
        half = records_in(records) // 2
        known, new = take(records, slice(half)), take(records, slice(half, None))
        simulation = _with_data(simulation, replace(simulation.data, training=new))
    network = training.network  # This simulation's own copy.
    point = simulation.team.broadcast(fitted(simulation, known, rate).cpu())
    for parameter, values in zip(network.parameters(), network.split(point), strict=True):
        parameter.detach().copy_(values)
    return simulation


def perturbations(simulation: Simulation) -> dict[str, Change]:
    """The standard ways for a description to be wrong, those that apply to this one."""
    found: dict[str, Change] = {
        "half the learning rate": partial(scale_rate, 0.5),
        "twice the learning rate": partial(scale_rate, 2.0),
        "more weight decay": _add_decay,
    }
    inputs, targets = simulation.data.training
    if tree_leaves(targets):
        found["label noise"] = _relabel
    if any(values.is_floating_point() for values in tree_leaves(inputs)):
        found["feature shift"] = _shift
    return found


def scale_rate(factor: float, simulation: Simulation) -> Simulation:
    return _regrouped(simulation, lambda group: replace(group, rate=factor * group.rate))


def _add_decay(simulation: Simulation) -> Simulation:
    """As much as shrinks the weights by a factor e over the run, at the recipe's own rate."""

    def decayed(group: Group) -> Group:
        distance = (group.rate if group.decoupled else speeds(group)).sum()
        return replace(group, weight_decay=group.weight_decay + (1 / distance if distance else 0))

    return _regrouped(simulation, decayed)


def _regrouped(simulation: Simulation, change: Callable[[Group], Group]) -> Simulation:
    groups = [change(group) for group in simulation.training.groups]
    training = replace(simulation.training, groups=groups)
    return replace(simulation, training=training, optimizer=OptimizerAlone(groups), _noiseless={})


def _relabel(simulation: Simulation) -> Simulation:
    """A tenth of the training records pass their targets round. Held-out records keep theirs."""
    inputs, targets = records = simulation.data.training
    count = records_in(records)
    chosen = np.random.default_rng(0).permutation(count)[: max(2, round(RELABELLED * count))]
    rows = np.arange(count)
    rows[chosen] = np.roll(chosen, 1)
    mixed = tree_map(lambda values: values[rows], targets)
    return _with_data(simulation, replace(simulation.data, training=(inputs, mixed)))


def _shift(simulation: Simulation) -> Simulation:
    def moved(seed: int, values: Tensor, usual: Tensor) -> Tensor:
        if not values.is_floating_point():
            return values
        return KEPT_FEATURE * values + FEATURE_NOISE * usual.std(0) * normal(seed, values.shape, values)

    data = simulation.data
    parts = [
        (tree_map(partial(moved, seed), inputs, data.training[0]), targets)
        for seed, (inputs, targets) in enumerate((data.training, data.objective, data.selection))
    ]
    return _with_data(simulation, PublicData(*parts))


def _reserve(simulation: Simulation) -> Simulation:
    data, training = simulation.data, simulation.training
    if not isinstance(training, Rounds):
        held = records_in(data.selection)
        rest = tree_map(lambda ours, spent: torch.cat([ours[held:], spent]), data.training, data.selection)
        return _with_data(simulation, PublicData(rest, data.objective, take(data.training, slice(held))))
    generator = np.random.default_rng(0)
    simulation, rows = _spare_clients(simulation, training, RESERVED_CLIENTS, generator)
    reserved = take(data.training, torch.from_numpy(_in_folds(rows, generator)))
    return _with_data(simulation, replace(simulation.data, selection=reserved))


def _spare_clients(
    simulation: Simulation, training: Rounds, one_in: int, generator: np.random.Generator
) -> tuple[Simulation, Indices]:
    """Without one client in so many, and the rows of their training records."""
    sizes = training.clients.sizes
    owners = np.repeat(np.arange(len(sizes)), sizes)
    is_held = owners < len(sizes) // one_in
    if is_held.sum() < 2:  # Too few clients to spare one, so each gives up some records.
        is_held = generator.permutation(len(owners)) < len(owners) // one_in
    rest = take(simulation.data.training, torch.from_numpy(np.flatnonzero(~is_held)))
    sizes = np.unique(owners[~is_held], return_counts=True)[1]
    clients = Clients(replace(simulation.data, training=rest), sizes)
    rounds = replace(training, clients=clients, design_cohort=min(training.design_cohort, len(sizes)))
    return _with_data(replace(simulation, training=rounds), clients.data), np.flatnonzero(is_held)


def _with_data(simulation: Simulation, data: PublicData) -> Simulation:
    training: Any = simulation.training
    if isinstance(training, Rounds):
        training = replace(training, clients=replace(training.clients, data=data))
    else:
        training = replace(training, records=data.training)
    return replace(simulation, training=training, data=data, _noiseless={})
