"""From the clients' updates to the server's gradient, on either side of the noise.

Whatever a client sends, it adds at most `plan.clip` in norm to what `clipped_sum` returns. The clip, the
whitening and the input scale change only in `gradient`, which reads releases alone. docs/certificate.md has
the proof.
"""

import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from noiseplan.geometry.input_scale import InputScale, elected
from noiseplan.gradients.bounds import row_bounds
from noiseplan.gradients.clipping import Clipped
from noiseplan.gradients.factors import Dense, Gradients
from noiseplan.privacy.plan import Plan
from noiseplan.training.rounds.moving_clip import MovingClip
from noiseplan.training.shaping import input_scale_for, read_whiteners, saved_whiteners, whitening_for
from noiseplan.training.state.saved_run import damaged

HEAD_START = 4.0
"""Early updates are the longest. At the advised rate too low a clip costs nothing, so it starts lower."""


class Aggregator:
    """It works on the host, in double precision.

    At the advised rate the gradient keeps the length `plan.clip`, so the rate suits any local training.
    At another rate it has the updates' own units, as in FedAvg.
    """

    def __init__(self, plan: Plan, model: nn.Module, parameters: list[Tensor], *, is_advised: bool) -> None:
        self._plan, self._sizes, self.is_advised = plan, [p.numel() for p in parameters], is_advised
        self._whitening = whitening_for(
            plan, model, parameters, torch.zeros(0, dtype=torch.float64, device="cpu")
        )
        quantile = plan.clip_quantile
        self._input_scale = input_scale_for(plan, model, parameters) if quantile and is_advised else None
        self._moving = MovingClip(plan, quantile, 2 if self._input_scale else 1) if quantile else None

    @property
    def clip(self) -> float:
        """For the next round's updates."""
        return self._moving.value if self._moving else self._plan.clip

    @property
    def rate_factors(self) -> dict[Tensor, float]:
        scale = self._input_scale
        return {scale.weight: 1 / scale.size} if scale and scale.size else {}

    def voted_weight(self, step: int) -> Tensor | None:
        """Of the layer whose inputs' size this round measures, if it does."""
        scale, moving = self._input_scale, self._moving
        return scale.weight if scale and moving and step < moving.voting_rounds else None

    def measured_entries(self, step: int) -> int:
        """In a round's sum, after the parameters': any moments, then any answers about the clip."""
        return self._moment_entries(step) + (self._moving.entries(step) if self._moving else 0)

    @torch.no_grad()
    def clipped_sum(self, step: int, updates: Tensor, input_sizes: Tensor) -> Tensor:
        """`updates` has a row for each client. An input size of NaN is no vote."""
        plan, whitening, moving = self._plan, self._whitening, self._moving
        in_clips = (updates.double() / self.clip)[None]
        parts: dict[int, Gradients] = dict(enumerate(map(Dense, in_clips.split(self._sizes, 2))))
        if self._input_scale:
            self._input_scale.rescale(parts)
        moments = in_clips.new_zeros(0)
        if whitening and self._moment_entries(step):
            squares = [row_bounds(part.dense()) for part in parts.values()]
            moments = whitening.moments(parts, squares, 1.0)[0] * whitening.geometry.moment_scale(step)
        rows = (
            whitening.whiten_flat(parts) if whitening else torch.cat([x.dense() for x in parts.values()], 2)
        )
        total = Clipped({0: Dense(rows)}, 1.0, plan.smooth_clip).take_sum(0, may_be_broken=True)
        if whitening:
            total = torch.cat([total * whitening.geometry.gradient_scale(step), moments])
        if moving:
            answers = moving.answers(step, row_bounds(rows[0]).sqrt() * self.clip, input_sizes.double())
            share = moving.share(step)
            total = torch.cat([total * math.sqrt(1 - share), answers * math.sqrt(share)])
        return total * plan.clip

    @torch.no_grad()
    def gradient(self, step: int, release: Tensor, measured: Tensor) -> Tensor:
        """From the two parts of a round's noisy sum, each over the cohort's planned size."""
        plan, whitening, moving = self._plan, self._whitening, self._moving
        release, measured = release.to(torch.float64, copy=True), measured.double() / plan.clip
        moments, answers = measured.tensor_split([self._moment_entries(step)])
        if whitening:
            whitening.restore(release[None].split(self._sizes, 1), step, plan.bands > 1)
            left = math.sqrt(1 - moving.share(step)) if moving else 1.0
            deviation = float(plan.noise_multipliers[step]) / plan.sampling.batch_size
            whitening.learn(step, moments[None] / left, deviation / left)
        if moving is None:
            return release
        length = moving.value
        moving.learn(step, answers)
        if step + 1 == moving.voting_rounds:
            length = moving.value
            if self.is_advised:
                moving.value /= HEAD_START
            if self._input_scale:
                self._follow_inputs(self._input_scale, moving)
        return release if self.is_advised else release * (length / plan.clip)

    def state(self) -> dict[str, Any]:
        """All of it comes from releases, so none is secret."""
        state = {
            "whiteners": saved_whiteners(self._whitening),
            **(self._moving.state() if self._moving else {}),
        }
        return state | {"input_size": self._input_scale.size} if self._input_scale else state

    def restore(self, state: dict[str, Any], name: str) -> None:
        try:
            if not state["whiteners"]:  # A run that began without the geometry goes on without it.
                self._whitening = None
            elif self._whitening:
                self._whitening.whiteners = read_whiteners(self._whitening, state["whiteners"])
            if self._moving:
                self._moving.restore(state)
            if self._input_scale:
                self._input_scale.size = size = state["input_size"]
                if size is not None and not 0 < size < math.inf:
                    raise ValueError("out of range")
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise damaged("its clip or its geometry does not fit the plan", name) from error

    def _follow_inputs(self, scale: InputScale, moving: MovingClip) -> None:
        if elected(moving.votes[1], moving.vote_noise) is None:
            warnings.warn(
                "The clients' votes show no size of their inputs, which only torch clients can report. The "
                "advised rate takes it to be 1, as for standardised inputs.",
                stacklevel=2,
            )
        size = scale.learn(moving.votes[1], moving.vote_noise)
        moving.value /= max(1.0, size)  # The votes were for updates that were not yet rescaled.
        if self._whitening:
            self._whitening.follow_input_scale(scale.block, size)

    def _moment_entries(self, step: int) -> int:
        geometry = self._whitening and self._whitening.geometry
        return geometry.entries if geometry and geometry.share(step) else 0
