"""Turns a backward pass into the sum of its records' clipped gradients."""

from collections import defaultdict
from dataclasses import replace
from typing import Literal, get_args

import torch
from torch import Tensor

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.clipping import guarded_sums
from noiseplan.gradients.factors import Dense, Gradients, combine, written_out
from noiseplan.integrations._noise import working_dtype
from noiseplan.integrations.opacus._calls import Call
from noiseplan.integrations.opacus._layers import gradients_of
from noiseplan.integrations.opacus._masks import Masks
from noiseplan.privacy.plan import Plan

Clipping = Literal["flat", "ghost", "per-layer"]


class Clipper:
    def __init__(self, plan: Plan, mode: Clipping, parameters: list[Tensor], masks: Masks) -> None:
        if mode not in get_args(Clipping):
            raise NoiseplanError(
                f"clipping must be 'flat', 'ghost' or 'per-layer', not {mode!r}. The bound is always the "
                "plan's: adaptive clipping is outside its certificate."
            )
        self._plan, self._mode, self.masks = plan, mode, masks
        self.parameters, self.sizes = parameters, [p.numel() for p in parameters]
        self._dtype = working_dtype(parameters)

    def clipped_sum(self, calls: list[Call], rows: int, loss_scale: float) -> Tensor:
        """One vector over all parameters. Those that the batch did not use get zero."""
        total = torch.zeros(sum(self.sizes), dtype=self._dtype, device=self.parameters[0].device)
        self.masks.refresh(self.parameters)
        if not rows:
            return total
        gradients = self._gradients(calls, rows, loss_scale)
        shares = len(self.parameters) if self._mode == "per-layer" else None
        sums = guarded_sums(list(gradients.values()), self._plan.clip, self._plan.smooth_clip, shares)
        parts = dict(zip(self.parameters, total.split(self.sizes), strict=True))
        for parameter, clipped in zip(gradients, sums, strict=True):
            parts[parameter].copy_(clipped)
            self.masks.check_padding(parameter, parts[parameter])
        return total

    def _gradients(self, calls: list[Call], rows: int, loss_scale: float) -> dict[Tensor, Gradients]:
        uses: dict[Tensor, list[Gradients]] = defaultdict(list)
        for call in calls:
            # Scaled before any norm is taken, so that the batch's size cannot decide whose overflows.
            own = {i: g.to(self._dtype) * (call.scale / loss_scale) for i, g in call.backprops.items()}
            for parameter, use in gradients_of(replace(call, backprops=own), rows, self._dtype).items():
                if (kept := self.masks.kept.get(parameter)) is not None:
                    use = Dense(use.dense().masked_fill(~kept.flatten(), 0))
                uses[parameter].append(use)
                if self._mode != "ghost":  # a recurrent layer has many uses: hold only their sum
                    uses[parameter] = [written_out(uses[parameter])]
        return {parameter: combine(found) for parameter, found in uses.items()}
