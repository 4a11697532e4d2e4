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
from noiseplan.geometry.whitening import Whitening
from noiseplan.gradients.bounds import row_bounds
from noiseplan.gradients.clipping import Clipped
from noiseplan.gradients.factors import Dense
from noiseplan.privacy.plan import Plan
from noiseplan.training.rounds.moving_clip import MovingClip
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
        quantile, like = plan.clip_quantile, torch.zeros(0, dtype=torch.float64, device="cpu")
        self._whitening = Whitening.of(plan, model, parameters, like, bool(quantile and is_advised))
        self._input_scale = self._whitening.input_scale
        self._moving = MovingClip(plan, quantile, 2 if self._input_scale else 1) if quantile else None

    @property
    def clip(self) -> float:
        """For the next round's updates."""
        return self._moving.value if self._moving else self._plan.clip

    @property
    def rate_factors(self) -> dict[Tensor, float]:
        return self._whitening.rate_factors

    def voted_weight(self, step: int) -> Tensor | None:
        """Of the layer whose inputs' size this round measures, if it does."""
        scale, moving = self._input_scale, self._moving
        return scale.weight if scale and moving and step < moving.voting_rounds else None

    def measured_entries(self, step: int) -> int:
        """In a round's sum, after the parameters': any moments, then any answers about the clip."""
        return self._whitening.entries(step) + (self._moving.entries(step) if self._moving else 0)

    @torch.no_grad()
    def clipped_sum(self, step: int, updates: Tensor, input_sizes: Tensor) -> Tensor:
        """`updates` has a row for each client. An input size of NaN is no vote."""
        plan, whitening, moving = self._plan, self._whitening, self._moving
        scales = whitening.scales(step, moving.share(step) if moving else 0.0)
        in_clips = (updates.double() / self.clip)[None]
        moments = in_clips.new_zeros(1, whitening.entries(step))
        rows = whitening.prepared(in_clips, self._sizes, 1.0, moments)
        total = Clipped({0: Dense(rows)}, 1.0, plan.smooth_clip).take_sum(0, may_be_broken=True)
        parts = [total * scales.gradient, moments[0] * scales.moments]
        if moving:
            answers = moving.answers(step, row_bounds(rows[0]).sqrt() * self.clip, input_sizes.double())
            parts.append(answers * scales.votes)
        return torch.cat(parts) * plan.clip

    @torch.no_grad()
    def gradient(self, step: int, release: Tensor, measured: Tensor) -> Tensor:
        """From the two parts of a round's noisy sum, each over the cohort's planned size."""
        plan, whitening, moving = self._plan, self._whitening, self._moving
        release, measured = release.to(torch.float64, copy=True), measured.double() / plan.clip
        moments, answers = measured.tensor_split([whitening.entries(step)])
        deviation = float(plan.noise_multipliers[step]) / plan.sampling.batch_size
        whitening.restore(release[None].split(self._sizes, 1), step)
        whitening.learn(step, moments[None], deviation, moving.share(step) if moving else 0.0)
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
        state = {"whiteners": self._whitening.saved(), **(self._moving.state() if self._moving else {})}
        return state | {"input_size": self._input_scale.size} if self._input_scale else state

    def restore(self, state: dict[str, Any], name: str) -> None:
        try:
            size = state["input_size"] if self._input_scale else None
            if size is not None and not 0 < size < math.inf:
                raise ValueError("out of range")
            # It is empty if the run began in a release that applied no geometry.
            whiteners = self._whitening.read(state["whiteners"]) if state["whiteners"] else []
            self._whitening.resume(whiteners, size)
            if self._moving:
                self._moving.restore(state)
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
        self._whitening.follow_input_scale()
