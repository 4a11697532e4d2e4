"""Turns a backward pass into the sum of its records' clipped gradients."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import Annotated, Literal

import torch
from torch import Tensor

from noiseplan.arguments import Must
from noiseplan.geometry.input_scale import VOTES, InputScale, energies
from noiseplan.geometry.whitening import Whitening
from noiseplan.gradients import rules
from noiseplan.gradients.bounds import bounds_of
from noiseplan.gradients.clipping import Clipped
from noiseplan.gradients.factors import Dense, Gradients, Outer, cast, written_out
from noiseplan.gradients.forms import SMALL, cheapest, is_cheaper_written, written
from noiseplan.gradients.isolation.taps import Records, Use, cohorts
from noiseplan.privacy.plan import Plan
from noiseplan.training.masks import Masks
from noiseplan.training.noise.stream import working_dtype
from noiseplan.training.sharding.shards import Shards, local

Clipping = Annotated[
    Literal["flat", "ghost", "per-layer"],
    Must("'flat', 'ghost' or 'per-layer' (adaptive clipping is outside the certificate)"),
]


class Clipper:
    def __init__(
        self,
        plan: Plan,
        mode: Clipping,
        parameters: list[Tensor],
        masks: Masks,
        whitening: Whitening | None,
        shards: Shards | None,
    ) -> None:
        self._plan, self.masks, self.shards = plan, masks, shards
        self.parameters, self.sizes = parameters, [p.numel() for p in parameters]
        self.own_sizes = [len(span) for span in shards.spans] if shards else self.sizes
        """Of the parts that this rank holds."""
        self._dtype = working_dtype(parameters)
        self.input_scale: InputScale | None = None
        self.whitening = whitening
        self._blocks = whitening.blocks if whitening else []
        self._shaped = {index for block in self._blocks for index in (block.weight, block.bias)}
        owners = {block.bias: block.weight for block in self._blocks}
        self._shares = [owners.get(i, i) for i in range(len(parameters))] if mode == "per-layer" else None
        self._tables = {index for index, p in enumerate(parameters) if p in masks.tables}

    def condensed(self, use: Use) -> list[Use]:
        """Writes a layer's gradients out during the backward pass, if that is their cheaper form.

        Its inputs and backprops are then freed as early as in plain training.
        """
        scaled = self.input_scale and self.input_scale.block.weight
        if any(i in self._tables or i in self._shaped or i == scaled for i in use.rules):
            return [use]
        found = {}
        for index, rule in use.rules.items():
            [part] = self._read(replace(use, rules={index: rule}), use.records).values()
            if not (isinstance(part, Dense) or (isinstance(part, Outer) and is_cheaper_written(part))):
                return [use]
            found[index] = written([part]).values[0]
        return [Use({index: rules.written}, use.records, None, x, use.scale) for index, x in found.items()]

    def clipped_sum(self, uses: list[Use], step: int, loss_scale: float) -> Tensor:
        """One vector, to which each record adds at most one clip over the plan's batch size: the parameters'
        sums, then any moments, then any votes on the inputs' size.

        Under `fully_shard` the sums are this rank's part of those of all ranks.
        """
        plan, whitening, size, voting = self._plan, self.whitening, sum(self.own_sizes), self.voting(step)
        extra = whitening.geometry.entries if whitening and whitening.geometry.share(step) else 0
        whole = local(self.parameters[0]).new_empty(
            size + extra + (VOTES if voting else 0), dtype=self._dtype
        )
        whole[size:] = 0
        sums, moments, votes = whole.tensor_split([size, size + extra])
        self.masks.refresh(self.parameters)
        for use in uses:
            if use.scale != loss_scale:  # before any norm is taken, which could overflow
                use.backprops, use.scale = (
                    use.backprops.to(self._dtype) * (use.scale / loss_scale),
                    loss_scale,
                )
        groups = [self._clipped(records, own, step, moments, votes) for records, own in cohorts(uses)]
        scale = 1 / plan.sampling.batch_size
        if voting:
            votes *= scale * plan.clip * voting.share**0.5
            scale *= (1 - voting.share) ** 0.5
        if whitening and extra:
            moments *= scale * plan.clip * whitening.geometry.moment_scale(step)
            scale *= whitening.geometry.gradient_scale(step)
        places, small = sums.split(self.own_sizes), []
        for index, part in self._sums(groups):
            if self.shards:
                part = self.shards.reduced(index, part.to(self._dtype))
            if self.shards or len(part) > SMALL:
                torch.mul(part.to(whole.device), scale, out=places[index])
            else:
                small.append((places[index], part.to(whole.device)))
        if small:
            targets, parts = zip(*small, strict=True)
            torch._foreach_copy_(targets, parts)
            torch._foreach_mul_(targets, scale)
        return whole

    def voting(self, step: int) -> InputScale | None:
        """The input scale, if this step measures it."""
        return self.input_scale if step == 0 else None

    def _sums(self, groups: list[Clipped]) -> Iterator[tuple[int, Tensor]]:
        """One parameter at a time, so that no second copy of the model's size is made."""
        # The host's one wait. To clear every factor of NaNs, just in case, would cost far more.
        device = self.parameters[0].device
        is_broken = bool(groups and torch.cat([group.broken.to(device) for group in groups]).any())
        for index, size in enumerate(self.sizes):
            if users := [group for group in groups if index in group]:
                yield index, reduce(Tensor.add_, (group.take_sum(index, is_broken) for group in users))
            else:
                yield index, torch.zeros(size, dtype=self._dtype, device=device)

    def _clipped(
        self, records: Records, uses: list[Use], step: int, moments: Tensor, votes: Tensor
    ) -> Clipped:
        """Of records that all have these uses and no others. It adds their moments and votes."""
        plan, voting = self._plan, self.voting(step)
        gradients, measured = self._gradients(records, uses, voting)
        if voting and measured:
            votes += voting.votes(written_out(measured), plan.clip)
        if self.input_scale and not voting:
            self.input_scale.rescale(gradients)
        if self.whitening and len(moments):
            squares = [bound.square[None] for bound in bounds_of(list(gradients.values()))]
            moments += self.whitening.moments(gradients, squares, plan.clip)[0]
        if self.whitening:
            self.whitening.whiten_apart(gradients)
        return Clipped(gradients, plan.clip, plan.smooth_clip, self._shares)

    def _gradients(
        self, records: Records, uses: list[Use], voting: InputScale | None
    ) -> tuple[dict[int, Gradients], list[Gradients]]:
        """By the position of each parameter that the records used, and any `energies`."""
        measured: list[Gradients] = []
        found: dict[int, list[Gradients]] = defaultdict(list)
        for use in uses:
            for index, rows in self._read(use, records).items():
                if voting and self.parameters[index] is voting.weight and isinstance(rows, Outer):
                    measured.append(energies(cast(rows, self._dtype)))
                if (kept := self.masks.kept.get(self.parameters[index])) is not None:
                    rows = Dense(written([rows]).values.masked_fill(~kept.flatten(), 0))
                elif isinstance(rows, Dense) and use.inputs is None and index in self._shaped:
                    # It is whitened in place, and a step may be tried again.
                    rows = Dense(rows.values.clone())
                found[index].append(rows)
                if isinstance(rows, Dense):  # a recurrent layer has many uses: hold only their sum
                    found[index] = [written(found[index])]
        for block in self._blocks:
            pair = {block.weight, block.bias}
            if block.bias is None or not pair & found.keys():
                continue
            # Joined to the weight's factors, the bias would lose its mask, or a use of its own.
            if self.parameters[block.bias] in self.masks.kept or any(
                len(pair & x.rules.keys()) == 1 for x in uses
            ):
                for index in (block.weight, block.bias):
                    shape, device = (1, len(records), self.sizes[index]), self.parameters[index].device
                    zeros = torch.zeros(shape, dtype=self._dtype, device=device)
                    found[index] = [written([Dense(zeros), *found[index]])]
        return {index: cheapest(each) for index, each in found.items()}, measured

    def _read(self, use: Use, records: Records) -> dict[int, Gradients]:
        """bfloat16 stays as it is. float16 is widened, since a weighted factor would underflow."""
        return use.gradients(
            records, torch.bfloat16 if use.backprops.dtype == torch.bfloat16 else self._dtype
        )
