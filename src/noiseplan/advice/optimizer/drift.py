"""How far noise moves the parameters, and how much faster than under uniform noise a run may go."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy import signal

from noiseplan.advice.optimizer.closed_form import OptimizerAlone, final_response, speeds
from noiseplan.allocate.correlated.fitting import predicted_error, step_variances
from noiseplan.allocate.response import Array, Noise
from noiseplan.allocate.selection.advice import CLOSED_FORM_GAIN, MOST_ADDED_DECAY, Advice, rounded

if TYPE_CHECKING:
    from noiseplan.advice.optimizer.hyperparameters import Group

STRIDE_WEIGHT = 0.15
"""The drift that disturbs training as much as a stride of 1. See docs/method.md."""
SWING = 0.3
"""The norm of a batch's mean gradient, in clips, in a tuned run with no momentum: it keeps overshooting."""
NEGLIGIBLE_CHANGE = 1.1
"""A rate is never tuned more finely than this factor."""

STRIDE_HARM = 0.02
"""The same for choosing a rate outright, fitted to tuned runs: see docs/learning-rate.md."""
USUAL_WIDTH = 100
"""The inputs to a unit of a usual first layer."""


class Motion(NamedTuple):
    """Of a typical parameter on a flat loss."""

    reach: float
    """How far the largest possible gradient takes it, if that never changes."""
    drift: float
    """The standard deviation of where the noise leaves it."""
    stride: float
    """How far the largest possible gradient moves it in the step that sees it."""

    @property
    def disturbance(self) -> float:
        """Drift limits the rate when the noise is large, and strides that overshoot when it is small."""
        return float(np.hypot(self.drift, STRIDE_WEIGHT * self.stride))

    @property
    def harm(self) -> float:
        """The same for choosing a rate outright. `disturbance` weighs strides more, to keep a rate safe."""
        return float(np.hypot(self.drift, STRIDE_HARM * self.stride))


@dataclass(frozen=True)
class Drift:
    groups: Sequence[Group]
    clip: float
    batch_size: int

    @property
    def size(self) -> int:
        return sum(group.size for group in self.groups)

    @property
    def undecayed(self) -> Drift:
        """Without weight decay, motion is in proportion to the rate."""
        return replace(self, groups=[replace(g, weight_decay=0 * g.weight_decay) for g in self.groups])

    def surviving_noise(self, noise: Noise) -> float:
        """The drift over the reach, less what momentum has not yet delivered when the run ends."""
        undecayed = self.undecayed
        group = OptimizerAlone(undecayed.groups).main_groups()[0][1]
        motion, delivered = undecayed.motion(noise), abs(final_response(group).sum()) / speeds(group).sum()
        return float(motion.drift / (motion.reach * delivered))

    def advice(self, uniform: Noise, noise: Noise, tracking: bool = False) -> Advice:
        """First restore uniform noise's speed of learning, then raise the rate to its disturbance.

        With `tracking` the run must follow the recipe's own path, so it gets the first part alone.
        """
        baseline = self.motion(uniform)
        with np.errstate(divide="ignore", invalid="ignore"):
            slowdown = baseline.reach / self.motion(noise).reach
            ratio = self.motion(noise, slowdown).disturbance / baseline.disturbance
        if not (0 < ratio < np.inf and 0 < slowdown < np.inf):  # The run overflows, or forgets everything.
            return Advice()
        # Timing moves noise to steps that curvature forgets, which a flat loss cannot credit.
        may_hurry = noise.bands > 1 and not tracking
        headroom = 1 / ratio if may_hurry else 1.0
        decay = max(float(group.rate @ group.weight_decay) * group.decoupled for group in self.groups)
        added_decay = float(decay * (slowdown - 1))
        if added_decay > 0:  # The headroom would multiply that too.
            headroom = min(headroom, max(1.0, MOST_ADDED_DECAY / added_decay))
        return Advice(
            lr_scale=rounded(_snapped(slowdown * headroom)),
            slowdown=_snapped(slowdown),
            is_futile=bool(ratio**2 > (1 - CLOSED_FORM_GAIN if may_hurry else NEGLIGIBLE_CHANGE)),
            added_decay=added_decay,
        )

    def motion(self, noise: Noise, boost: float = 1.0) -> Motion:
        """`boost` multiplies the step that a gradient causes, and leaves decoupled weight decay as it is."""
        unit = self.clip / self.batch_size
        variances = step_variances(noise) * unit**2
        squares = np.zeros(3)
        with np.errstate(over="ignore", invalid="ignore"):
            for share, group in OptimizerAlone(self.groups).main_groups():
                scaling = boost * _preconditioner(group, variances + self._gradient_square(group))
                paces = self.clip * speeds(group) * scaling
                drift = predicted_error(unit * final_response(group, scaling), noise)
                stride = np.mean((paces * group.prompt_share) ** 2)
                squares += share * np.array([paces.sum() ** 2, drift, stride])
        return Motion(*np.sqrt(squares))

    def _gradient_square(self, group: Group) -> Array:
        """A guess at one entry of the noiseless gradient: sampling error, or the swing of a tuned run."""
        return self.clip**2 * np.maximum(1 / self.batch_size, (SWING * group.prompt_share) ** 2) / self.size


def _snapped(scale: float) -> float:
    return 1.0 if 1 / NEGLIGIBLE_CHANGE < scale < NEGLIGIBLE_CHANGE else float(scale)


def _preconditioner(group: Group, squares: Array) -> Array:
    """What the optimizer multiplies each step by, if gradients have these mean squares."""
    if group.kind == "sgd":
        return np.ones_like(squares)
    is_adam = group.kind == "adam"
    keep = float(group.options["betas"][1] if is_adam else group.options["alpha"])
    name = "exp_avg_sq" if is_adam else "square_avg"
    start = sum(float(state[name].sum()) for state in group.states if name in state) / group.size
    average = signal.lfilter([1 - keep], [1, -keep], squares, zi=[keep * start])[0]
    if group.options.get("amsgrad"):
        average = np.maximum.accumulate(average)
    if is_adam:
        average /= 1 - keep ** (group.steps_taken + 1.0 + np.arange(len(squares)))
    return 1 / (np.sqrt(average) + group.options["eps"])
