"""Turns a backward pass into the sum of its records' clipped gradients."""

from collections import defaultdict
from dataclasses import replace
from typing import Literal, get_args

import torch
from torch import Tensor

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.clipping import guarded_sums
from noiseplan.gradients.factors import Dense, Gradients, Outer, combine, written_out
from noiseplan.gradients.geometry.shaper import Shaper
from noiseplan.gradients.input_scale import VOTES, InputScale, energies
from noiseplan.gradients.units import by_unit
from noiseplan.integrations._noise import working_dtype
from noiseplan.integrations.opacus._calls import Call
from noiseplan.integrations.opacus._cursor import Ticket
from noiseplan.integrations.opacus._layers import gradients_of
from noiseplan.integrations.opacus._masks import Masks
from noiseplan.privacy.plan import Plan

Clipping = Literal["flat", "ghost", "per-layer"]


class Clipper:
    def __init__(
        self, plan: Plan, mode: Clipping, parameters: list[Tensor], masks: Masks, shaper: Shaper | None
    ) -> None:
        if mode not in get_args(Clipping):
            raise NoiseplanError(
                f"clipping must be 'flat', 'ghost' or 'per-layer', not {mode!r}. The bound is always the "
                "plan's: adaptive clipping is outside its certificate."
            )
        self._plan, self._mode, self.masks = plan, mode, masks
        self.parameters, self.sizes = parameters, [p.numel() for p in parameters]
        self._dtype = working_dtype(parameters)
        self.input_scale: InputScale | None = None
        self.shaper, self._position = shaper, {parameter: index for index, parameter in enumerate(parameters)}
        blocks = shaper.blocks if shaper else []
        self._shares = len(parameters) - sum(block.bias is not None for block in blocks)
        shaped = {index for block in blocks for index in (block.weight, block.bias)}
        self._factored = set(range(len(parameters))) if mode == "ghost" else shaped

    def clipped_sum(self, calls: list[Call], ticket: Ticket, loss_scale: float) -> Tensor:
        """One vector, to which each unit adds at most one clip: the parameters' sums, then any moments,
        then any votes on the inputs' size."""
        plan, shaper, size, step = self._plan, self.shaper, sum(self.sizes), ticket.step
        extra = shaper.geometry.entries if shaper and shaper.geometry.share(step) else 0
        voting = self.voting(step)
        whole = self.parameters[0].new_zeros(size + extra + (VOTES if voting else 0), dtype=self._dtype)
        total = whole[: size + extra]
        self.masks.refresh(self.parameters)
        if not ticket.rows:
            return whole
        gradients, measured = self._gradients(calls, ticket, loss_scale)
        if voting and measured:
            whole[-VOTES:] = voting.votes(written_out(measured), plan.clip) * (plan.clip * voting.share**0.5)
        if self.input_scale and not voting:
            self.input_scale.rescale(gradients)
        if shaper:
            gradients, moments = shaper.whiten(gradients, step, plan.clip)
            if self._mode != "ghost":
                gradients = {index: _exactly_normed(found) for index, found in gradients.items()}
        shares = self._shares if self._mode == "per-layer" else None
        found = guarded_sums(list(gradients.values()), plan.clip, plan.smooth_clip, shares)
        sums, parts = dict(zip(gradients, found, strict=True)), total[:size].split(self.sizes)
        for index, clipped in (shaper.part(sums) if shaper else sums).items():
            parts[index].copy_(clipped)
            self.masks.check_padding(self.parameters[index], clipped)
        if shaper and extra:
            total[:size] *= shaper.geometry.gradient_scale(step)
            total[size:] = torch.cat(moments, 1)[0] * (plan.clip * shaper.geometry.moment_scale(step))
        if voting:
            total *= (1 - voting.share) ** 0.5
        return whole

    def voting(self, step: int) -> InputScale | None:
        """The input scale, if this step measures it."""
        return self.input_scale if step == 0 else None

    def _gradients(
        self, calls: list[Call], ticket: Ticket, loss_scale: float
    ) -> tuple[dict[int, Gradients], list[Gradients]]:
        """Each unit's, by the position of each parameter that the batch used, and any `energies`."""
        voting, measured = self.voting(ticket.step), []
        uses: dict[int, list[Gradients]] = defaultdict(list)
        for call in calls:
            # Scaled before any norm is taken, so that the batch's size cannot decide whose overflows.
            own = {i: g.to(self._dtype) * (call.scale / loss_scale) for i, g in call.backprops.items()}
            if self._mode == "ghost":  # Its factors keep these, so the call lets go of the unscaled ones.
                vars(call).update(backprops=own, scale=loss_scale)
            by_row = gradients_of(replace(call, backprops=own), ticket.rows, self._dtype)
            for parameter, rows in by_row.items():
                if voting and parameter is voting.weight and isinstance(rows, Outer):
                    measured.append(by_unit(energies(rows), ticket.unit_sizes))
                use = by_unit(rows, ticket.unit_sizes)
                if (kept := self.masks.kept.get(parameter)) is not None:
                    use = Dense(use.dense().masked_fill(~kept.flatten(), 0))
                uses[index := self._position[parameter]].append(use)
                if index not in self._factored:  # a recurrent layer has many uses: hold only their sum
                    uses[index] = [written_out(uses[index])]
        for block in self.shaper.blocks if self.shaper else []:
            if (
                block.bias is not None
                and self.parameters[block.bias] in self.masks.kept
                and block.bias in uses
            ):
                # Joined to the weight's factors, the bias would lose its mask.
                uses[block.weight] = [written_out(uses[block.weight])]
        return {index: combine(found) for index, found in uses.items()}, measured


def _exactly_normed(gradients: Gradients) -> Gradients:
    """Only ghost clipping takes norms from several positions' factors, which is loose where they cancel."""
    is_loose = isinstance(gradients, Outer) and gradients.backprops.shape[2] > 1
    return written_out([gradients]) if is_loose else gradients
