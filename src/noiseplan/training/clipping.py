"""Turns a backward pass into the sum of its records' clipped gradients."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import Annotated, Literal

import torch
from torch import Tensor, nn

from noiseplan.arguments import Must
from noiseplan.geometry.input_scale import VOTES, InputScale, energies
from noiseplan.geometry.whitening import Whitening
from noiseplan.gradients import rules
from noiseplan.gradients.clipping import Clipped
from noiseplan.gradients.factors import Dense, Gradients, Outer, cast, written_out
from noiseplan.gradients.forms import SMALL, cheapest, is_cheaper_written, written
from noiseplan.gradients.isolation.taps import Records, Use, cohorts
from noiseplan.privacy.plan import Plan
from noiseplan.training.masks import Masks
from noiseplan.training.noise.stream import working_dtype
from noiseplan.training.sharding.shards import Shards, local, units_of

Clipping = Annotated[
    Literal["flat", "ghost", "per-layer"],
    Must("'flat', 'ghost' or 'per-layer' (adaptive clipping is outside the certificate)"),
]


class Clipper:
    """Lays out the one vector that a step releases, and reads it back once it has its noise."""

    def __init__(
        self, plan: Plan, mode: Clipping, model: nn.Module, parameters: list[Tensor], scales_inputs: bool
    ) -> None:
        self._plan, self._masks, self._dtype = plan, Masks(model), working_dtype(parameters)
        self.parameters, self.sizes = parameters, [p.numel() for p in parameters]
        self.shards = Shards(model, parameters) if units_of(model) else None
        self.own_sizes = [len(span) for span in self.shards.spans] if self.shards else self.sizes
        """Of the parts that this rank holds."""
        self.whitening = Whitening.of(plan, model, parameters, self._empty(0), scales_inputs)
        owners = {index: block.weight for block in self.whitening.blocks for index in block.positions}
        self._whitened = owners.keys()
        self._shares = [owners.get(i, i) for i in range(len(parameters))] if mode == "per-layer" else None
        self._tables = {index for index, p in enumerate(parameters) if p in self._masks.tables}

    def condensed(self, use: Use) -> list[Use]:
        """Writes a layer's gradients out during the backward pass, if that is their cheaper form.

        Its inputs and backprops are then freed as early as in plain training.
        """
        scaled = self.whitening.input_scale and self.whitening.input_scale.block.weight
        if any(i in self._tables or i in self._whitened or i == scaled for i in use.rules):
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
        plan, size, voting = self._plan, sum(self.own_sizes), self._voting(step)
        entries = self.whitening.entries(step)
        whole = self._empty(size + entries + (VOTES if voting else 0))
        whole[size:] = 0
        sums, moments, votes = whole.tensor_split([size, size + entries])
        self._masks.refresh(self.parameters)
        for use in uses:
            if use.scale != loss_scale:  # before any norm is taken, which could overflow
                use.backprops = use.backprops.to(self._dtype) * (use.scale / loss_scale)
                use.scale = loss_scale
        groups = [self._clipped(records, own, voting, moments, votes) for records, own in cohorts(uses)]
        scales = self.whitening.scales(step, voting.share if voting else 0.0)
        if len(whole) > size:
            moments *= scales.moments * plan.clip / plan.sampling.batch_size
            votes *= scales.votes * plan.clip / plan.sampling.batch_size
        scale = scales.gradient / plan.sampling.batch_size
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

    def receive(self, step: int, release: Tensor, measured: Tensor, deviation: float) -> None:
        """Puts the noisy sums in `.grad`, and learns from the rest. `deviation` is the noise's, in clips."""
        parts = release[None].split(self.own_sizes, 1)
        self.whitening.restore(parts, step)
        if voting := self._voting(step):
            # This step's moments are of inputs that were not yet rescaled, so they go unused.
            voting.learn(measured[-VOTES:] / self._plan.clip, deviation)
        else:
            self.whitening.learn(step, measured[None] / self._plan.clip, deviation)
        for parameter, part in zip(self.parameters, parts, strict=True):
            self._masks.set_gradient(parameter, part)

    def _voting(self, step: int) -> InputScale | None:
        """The input scale, if this step measures it."""
        return self.whitening.input_scale if step == 0 else None

    def _empty(self, size: int) -> Tensor:
        return local(self.parameters[0]).new_empty(size, dtype=self._dtype)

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
        self, records: Records, uses: list[Use], voting: InputScale | None, moments: Tensor, votes: Tensor
    ) -> Clipped:
        """Of records that all have these uses and no others. It adds their moments and votes."""
        plan = self._plan
        gradients, measured = self._gradients(records, uses, voting)
        if voting and measured:
            votes += voting.votes(written_out(measured), plan.clip)
        self.whitening.prepare(gradients, plan.clip, moments[None])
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
                if (kept := self._masks.kept.get(self.parameters[index])) is not None:
                    rows = Dense(written([rows]).values.masked_fill(~kept.flatten(), 0))
                elif isinstance(rows, Dense) and use.inputs is None and index in self._whitened:
                    # It is whitened in place, and a step may be tried again.
                    rows = Dense(rows.values.clone())
                found[index].append(rows)
                if isinstance(rows, Dense):  # a recurrent layer has many uses: hold only their sum
                    found[index] = [written(found[index])]
        for block in self.whitening.blocks:
            pair = {block.weight, block.bias}
            if block.bias is None or not pair & found.keys():
                continue
            # Joined to the weight's factors, the bias would lose its mask, or a use of its own.
            if self.parameters[block.bias] in self._masks.kept or any(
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
