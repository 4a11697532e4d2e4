"""How noise travels through the optimizer alone, in closed form."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from noiseplan.allocate.model import Array
from noiseplan.dynamics.hyperparameters import Group
from noiseplan.dynamics.known_gains import KnownGains

RELAXATIONS = np.geomspace(0.3, 100, 12)
"""Curvatures, as the number of times that an error decays by a factor e over the run."""
PRIOR_GROUPS = 3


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


@dataclass(frozen=True)
class OptimizerAlone:
    """Adam and RMSprop count as momentum with a fixed preconditioner, as they are once noise dominates."""

    groups: list[Group]

    def rates(self) -> Array:
        return np.sqrt(self._shares @ np.array([group.rate for group in self.groups]) ** 2)

    def retention(self) -> Array:
        return self._shares @ np.array([abs(1 - group.rate * group.weight_decay) for group in self.groups])

    def gains(self) -> Array:
        """The squared response of the final parameters to each step's noise, on a flat loss."""
        last = np.zeros((len(self.groups[0].rate), 1))
        last[-1] = 1
        return self._shares @ np.array([_response(group, last, 0.0)[:, 0] ** 2 for group in self.groups])

    def prior(self, width: int) -> Array:
        """Equal parts of two errors: of every iterate on a flat loss, and of the last over many curvatures.

        The first keeps the run near its path, where a linear model holds. The second forgets early noise,
        as training does.
        """
        steps = len(self.groups[0].rate)
        last = np.zeros((steps, len(RELAXATIONS)))
        last[-1] = len(RELAXATIONS) ** -0.5
        every = (
            np.eye(steps)
            if width >= steps
            else np.random.default_rng(0).choice([-1, 1], (steps, width)) / width**0.5
        )
        sources, parts = np.hstack([last, every / steps**0.5]), []
        for share, group in self._main_groups():
            speeds = _speeds(group)
            curvatures = np.zeros(sources.shape[1])
            curvatures[: len(RELAXATIONS)] = np.minimum(RELAXATIONS / speeds.sum(), 0.5 / speeds.max())
            parts.append(share**0.5 * _response(group, sources, curvatures))
        return np.hstack(parts)

    @cached_property
    def _shares(self) -> Array:
        sizes = np.array([group.size for group in self.groups], dtype=float)
        return sizes / sizes.sum()

    def _main_groups(self) -> list[tuple[float, Group]]:
        """The few groups that carry the most noise; a model may have one for every layer."""
        weights = self._shares * [(group.rate**2).sum() for group in self.groups]
        heaviest = np.argsort(-weights, kind="stable")[:PRIOR_GROUPS]
        return [(self._shares[index], self.groups[index]) for index in heaviest if weights[index]]


def optimizer_alone(groups: list[Group]) -> KnownGains:
    closed = OptimizerAlone(groups)
    return KnownGains(closed.gains, closed.rates, closed.retention, closed.prior, "optimizer-only", "noise")


def _response(group: Group, sources: Array, curvatures: Array | float) -> Array:
    """Column k: the derivative of `sources[:, k] @ iterates` in each step's gradient, at curvature k."""
    responses = np.empty_like(sources)
    to_point = to_buffer = np.zeros(sources.shape[1])
    table = np.column_stack(_recurrence(group)).tolist()
    for step in reversed(range(len(sources))):
        keep, feed, shrink, through, direct, decay = table[step]
        to_point = to_point + sources[step]
        to_new_buffer = to_buffer - through * to_point
        responses[step] = to_gradient = feed * to_new_buffer - direct * to_point
        to_point, to_buffer = shrink * to_point + (decay + curvatures) * to_gradient, keep * to_new_buffer
    return responses


def _speeds(group: Group) -> Array:
    """How far a steady unit gradient moves a parameter in each step."""
    if group.kind == "adam":
        return group.rate
    return group.rate / np.maximum(1 - group.momentum, 1 / len(group.rate))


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
