"""Turns a backward pass into the sum of its records' clipped gradients."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, Literal

import torch
from torch import Tensor

from noiseplan.arguments import Must
from noiseplan.gradients.clipping import guarded_sums
from noiseplan.gradients.factors import Dense, Gradients, Outer, combine, written_out
from noiseplan.gradients.geometry.shaper import Shaper
from noiseplan.gradients.input_scale import VOTES, InputScale, energies
from noiseplan.gradients.isolation.taps import Records, Use, cohorts
from noiseplan.privacy.plan import Plan
from noiseplan.training.masks import Masks
from noiseplan.training.noise.stream import working_dtype

Clipping = Annotated[
    Literal["flat", "ghost", "per-layer"],
    Must("'flat', 'ghost' or 'per-layer' (adaptive clipping is outside the certificate)"),
]


class Clipper:
    def __init__(
        self, plan: Plan, mode: Clipping, parameters: list[Tensor], masks: Masks, shaper: Shaper | None
    ) -> None:
        self._plan, self._mode, self.masks = plan, mode, masks
        self.parameters, self.sizes = parameters, [p.numel() for p in parameters]
        self._dtype = working_dtype(parameters)
        self.input_scale: InputScale | None = None
        self.shaper = shaper
        blocks = shaper.blocks if shaper else []
        self._shares = len(parameters) - sum(block.bias is not None for block in blocks)
        shaped = {index for block in blocks for index in (block.weight, block.bias)}
        self._factored = set(range(len(parameters))) if mode == "ghost" else shaped

    def clipped_sum(self, uses: list[Use], step: int, loss_scale: float) -> Tensor:
        """One vector, to which each record adds at most one clip: the parameters' sums, then any moments,
        then any votes on the inputs' size."""
        plan, shaper, size = self._plan, self.shaper, sum(self.sizes)
        extra = shaper.geometry.entries if shaper and shaper.geometry.share(step) else 0
        voting = self.voting(step)
        whole = self.parameters[0].new_zeros(size + extra + (VOTES if voting else 0), dtype=self._dtype)
        sums, moments, votes = whole.tensor_split([size, size + extra])
        self.masks.refresh(self.parameters)
        for use in uses:
            if use.scale != loss_scale:  # before any norm is taken, which could overflow
                use.backprops, use.scale = (
                    use.backprops.to(self._dtype) * (use.scale / loss_scale),
                    loss_scale,
                )
        for records, own in cohorts(uses):
            self._add(records, own, step, sums.split(self.sizes), moments, votes)
        if shaper and extra:
            sums *= shaper.geometry.gradient_scale(step)
            moments *= plan.clip * shaper.geometry.moment_scale(step)
        if voting:
            whole[: size + extra] *= (1 - voting.share) ** 0.5
            votes *= plan.clip * voting.share**0.5
        return whole

    def voting(self, step: int) -> InputScale | None:
        """The input scale, if this step measures it."""
        return self.input_scale if step == 0 else None

    def _add(
        self,
        records: Records,
        uses: list[Use],
        step: int,
        sums: Sequence[Tensor],
        moments: Tensor,
        votes: Tensor,
    ) -> None:
        """Adds the clipped gradients of records that all have these uses and no others."""
        plan, shaper, voting = self._plan, self.shaper, self.voting(step)
        gradients, measured = self._gradients(records, uses, voting)
        if voting and measured:
            votes += voting.votes(written_out(measured), plan.clip)
        if self.input_scale and not voting:
            self.input_scale.rescale(gradients)
        if shaper:
            gradients, told = shaper.whiten(gradients, step, plan.clip)
            if len(moments):
                moments += torch.cat(told, 1)[0]
            if self._mode != "ghost":
                gradients = {index: _exactly_normed(found) for index, found in gradients.items()}
        shares = self._shares if self._mode == "per-layer" else None
        found = guarded_sums(list(gradients.values()), plan.clip, plan.smooth_clip, shares)
        clipped = dict(zip(gradients, found, strict=True))
        for index, part in (shaper.part(clipped) if shaper else clipped).items():
            sums[index].add_(part.to(sums[index].device))

    def _gradients(
        self, records: Records, uses: list[Use], voting: InputScale | None
    ) -> tuple[dict[int, Gradients], list[Gradients]]:
        """By the position of each parameter that the records used, and any `energies`."""
        measured: list[Gradients] = []
        found: dict[int, list[Gradients]] = defaultdict(list)
        for use in uses:
            for index, rows in use.gradients(records, self._dtype).items():
                if voting and self.parameters[index] is voting.weight and isinstance(rows, Outer):
                    measured.append(energies(rows))
                if (kept := self.masks.kept.get(self.parameters[index])) is not None:
                    rows = Dense(rows.dense().masked_fill(~kept.flatten(), 0))
                found[index].append(rows)
                if index not in self._factored:  # a recurrent layer has many uses: hold only their sum
                    found[index] = [written_out(found[index])]
        for block in self.shaper.blocks if self.shaper else []:
            pair = {block.weight, block.bias}
            if block.bias is None or not pair & found.keys():
                continue
            # Joined to the weight's factors, the bias would lose its mask, or a use of its own.
            if self.parameters[block.bias] in self.masks.kept or any(
                len(pair & x.rules.keys()) == 1 for x in uses
            ):
                for index in (block.weight, block.bias):
                    zeros = self.parameters[index].new_zeros(
                        1, len(records), self.sizes[index], dtype=self._dtype
                    )
                    found[index] = [written_out([Dense(zeros), *found[index]])]
        return {index: combine(each) for index, each in found.items()}, measured


def _exactly_normed(gradients: Gradients) -> Gradients:
    """Only ghost clipping takes norms from several positions' factors, which is loose where they cancel."""
    is_loose = isinstance(gradients, Outer) and gradients.backprops.shape[2] > 1
    return written_out([gradients]) if is_loose else gradients
