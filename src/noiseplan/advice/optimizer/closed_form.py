"""How noise travels through the optimizer alone, in closed form."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.linalg import lapack

from noiseplan.allocate.response import Array, Candidate, Noise, Paths, Propagation, Response, column_blocks

if TYPE_CHECKING:
    from noiseplan.advice.optimizer.hyperparameters import Group

RELAXATIONS = np.geomspace(0.3, 100, 12)
"""Curvatures, as the number of times that an error decays by a factor e over the run."""
MAIN_GROUPS = 3


class _Recurrence(NamedTuple):
    """With g = gradient + decay point:

    buffer' = keep buffer + feed g
    point' = shrink point - through buffer' - direct g
    """

    keep: Array
    feed: Array
    shrink: Array
    through: Array
    direct: Array
    decay: Array


class KnownSensitivities(Response):
    """A response whose error is `sensitivities @ multipliers**2`, with nothing to simulate."""

    groups: Sequence[Group] = ()
    """The optimizer's, if there is one."""
    usual_paths = 1
    is_costly = False

    @property
    @abstractmethod
    def sensitivities(self) -> Array: ...

    @cached_property
    def steps(self) -> int:
        return len(self.rates())

    def assumed_sensitivities(self) -> Array:
        return self.sensitivities

    def prior(self, width: int) -> Array:
        return self.sensitivities[:, None] ** 0.5

    def propagation(self, noise: Noise, paths: Paths, width: int = 0) -> Propagation:
        return Propagation(self.sensitivities[None])

    def slopes(self, noise: Noise, paths: Paths) -> tuple[Array, Array]:
        terms = (self.sensitivities * noise.multipliers**2)[None]
        return terms.sum(1), 2 * terms

    def errors(self, candidates: Sequence[Candidate], paths: Paths, *, selecting: bool = False) -> Array:
        return np.reshape(
            [self.sensitivities @ each.noise.multipliers**2 for each in candidates], (-1, 1, 1, 1)
        )


@dataclass
class Unmodelled(KnownSensitivities):
    """An optimizer whose update noiseplan does not know, so no step is known to matter more than another."""

    reason: str
    length: int
    evidence, measure = "optimizer-only", "noise"

    @property
    def sensitivities(self) -> Array:
        return np.ones(self.length)

    def rates(self) -> Array:
        return self.sensitivities

    def retention(self) -> Array:
        return self.sensitivities


@dataclass
class OptimizerAlone(KnownSensitivities):
    """Adam and RMSprop count as momentum with a fixed preconditioner, as they are once noise dominates."""

    groups: Sequence[Group]
    evidence, measure = "optimizer-only", "noise"

    def rates(self) -> Array:
        return np.sqrt(self._shares @ np.array([group.rate for group in self.groups]) ** 2)

    def retention(self) -> Array:
        return self._shares @ np.array([abs(1 - group.rate * group.weight_decay) for group in self.groups])

    @cached_property
    def sensitivities(self) -> Array:
        """The squared response of the final parameters to each step's noise, on a flat loss."""
        return self._shares @ np.array([final_response(group)[:, 0] ** 2 for group in self.groups])

    def prior(self, width: int) -> Array:
        """Equal parts of two errors: of every iterate on a flat loss, and of the last over many curvatures.

        The first keeps the run near its path, where a linear model holds. The second forgets early noise,
        as training does.
        """
        last, every, parts = _last(self.steps) / len(RELAXATIONS) ** 0.5, _probes(self.steps, width), []
        for share, group in self.main_groups():
            update, paces = _recurrence(group), speeds(group)
            curvatures = np.minimum(RELAXATIONS / paces.sum(), 0.5 / paces.max())
            parts += [share**0.5 * _response(update, last, curvature) for curvature in curvatures]
            parts.append(share**0.5 * _response(update, every))
        return np.hstack(parts)

    @cached_property
    def _shares(self) -> Array:
        sizes = np.array([group.size for group in self.groups], dtype=float)
        return sizes / sizes.sum()

    def main_groups(self) -> list[tuple[float, Group]]:
        """The few groups that carry the most noise; a model may have one for every layer."""
        weights = self._shares * [(group.rate**2).sum() for group in self.groups]
        heaviest = np.argsort(-weights, kind="stable")[:MAIN_GROUPS]
        return [(self._shares[index], self.groups[index]) for index in heaviest if weights[index]]


def final_response(group: Group, scaling: Array | None = None) -> Array:
    """A column: the derivative of the last iterate in each step's gradient, on a flat loss.

    `scaling` is what the optimizer multiplies each step by, in the units of real gradients.
    """
    update = _recurrence(group)
    if scaling is not None:
        if group.kind == "rmsprop":
            update = update._replace(feed=scaling)
        else:
            update = update._replace(through=update.through * scaling, direct=update.direct * scaling)
        # Only in real units is it known how strongly Adam and RMSprop feel a decay added to the gradient.
        update = update._replace(decay=group.weight_decay * (not group.decoupled))
    return _response(update, _last(len(group.rate)))


def _response(update: _Recurrence, sources: Array, curvature: float = 0.0) -> Array:
    """Column k: the derivative of `sources[:, k] @ iterates` in each step's gradient."""
    keep, feed, shrink, through, direct, decay = update
    pull = decay + curvature
    # With the unknowns in the order buffer, point, buffer, ..., the run is one banded triangular system.
    system = np.zeros((3, 2 * len(keep)), order="F")
    system[1, ::2], system[2, :-2:2] = through, -keep[1:]
    system[1, 1:-1:2], system[2, 1:-1:2] = -(feed * pull)[1:], (direct * pull - shrink)[1:]
    found = []
    for block in column_blocks(sources):
        targets = np.zeros((2 * len(keep), block.shape[1]), order="F")
        targets[1::2] = block
        pulled = lapack.dtbtrs(system, targets, uplo="L", trans="T", diag="U", overwrite_b=True)[0]
        found.append(feed[:, None] * pulled[::2] - direct[:, None] * pulled[1::2])
    return np.vstack([block.T for block in found]).T


def _last(steps: int) -> Array:
    return np.eye(steps, 1, 1 - steps)


def _probes(steps: int, width: int) -> Array:
    """Columns whose squared products with a vector add up to its mean square: on average, if they are few."""
    if width >= steps:
        return np.eye(steps) / steps**0.5
    return np.random.default_rng(0).choice([-1, 1], (steps, width)) / (width * steps) ** 0.5


def speeds(group: Group) -> Array:
    """How far a steady unit gradient moves a parameter in each step."""
    if group.kind == "adam":
        return group.rate
    fed = np.where(group.momentum > 0, 1 - group.options.get("dampening", 0), 1.0)
    return group.rate * fed / group.prompt_share


def _recurrence(group: Group) -> _Recurrence:
    rate, keep, decay = group.rate, group.momentum, group.weight_decay
    ones, zeros = np.ones_like(rate), np.zeros_like(rate)
    shrink = 1 - rate * decay if group.decoupled else ones
    if group.kind == "adam":
        count = group.steps_taken + 1 + np.arange(len(rate))
        return _Recurrence(keep, 1 - keep, shrink, rate / (1 - keep**count), zeros, zeros)
    if group.kind == "rmsprop":
        return _Recurrence(keep, ones, shrink, rate, zeros, zeros)
    feed = np.where(keep > 0, 1 - group.options["dampening"], 1.0)
    if group.states[0].get("momentum_buffer") is None:
        feed[0] = 1
    if group.options["nesterov"]:
        return _Recurrence(keep, feed, shrink, rate * keep, rate, decay)
    return _Recurrence(keep, feed, shrink, rate, zeros, decay)
