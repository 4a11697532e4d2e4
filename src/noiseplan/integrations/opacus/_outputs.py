"""Puts taps on a layer's outputs: those with a row for each record, and those that the batch shares."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from noiseplan.integrations.opacus._calls import ROWS_REMEDY, Call, Layer, has_rows
from noiseplan.integrations.opacus._lineage import Kind
from noiseplan.integrations.opacus._replay import (
    check_reads_parameters,
    check_replay,
    repeatable_places,
    run_with_copies,
)
from noiseplan.integrations.opacus._shared import Audience, Copies, Shared, copies_of, spread


@dataclass
class Outputs:
    """Of one forward pass."""

    rows: int
    """The records in the batch, or 0 if there are none or they are not the loader's."""
    audience: Audience | None
    """None unless the model was given the loader's batch, and that has records."""
    tap: Callable[[Call, dict[int, Tensor]], dict[int, Tensor]]
    refusing: Callable[[Tensor, str], Tensor]
    """A copy of the tensor that reports the problem if a gradient reaches it."""
    paused: Callable[[], AbstractContextManager[None]]

    def tapped(
        self, call: Call, outputs: dict[int, Tensor], *, is_trial: bool, random: bool
    ) -> dict[int, Tensor]:
        """`random` says whether the layer drew random numbers, which step() cannot draw again."""
        layer = call.layer
        trained = {x: name for name, x in layer.parameters.items()}
        found = {i: self.parameter(layer, trained[x]) for i, x in outputs.items() if x in trained}
        shared = {i for i, x in outputs.items() if i not in found and self._may_be_shared(call, i, x)}
        if shared and random:
            with self.paused():
                shared = repeatable_places(call, {i: outputs[i] for i in shared})
        for i in shared:
            if not has_rows(outputs[i], self.rows):
                layer.shared_outputs.add(i)
                found[i] = self._shared(layer.title, outputs[i], self._copies(call, i, outputs[i]))
        by_record = {i: x for i, x in outputs.items() if i not in found}
        if by_record and not layer.has_rule:
            found |= self._replayed(call, by_record, shared, is_trial, random)
        if rest := {i: x for i, x in by_record.items() if i not in found}:
            found |= self.tap(call, rest)
        for i in shared & by_record.keys():  # As long as the batch, perhaps by chance: its use will tell.
            assert self.audience
            found[i] = Shared.of(found[i].clone(), self._copies(call, i, outputs[i]), self.audience)
        return found

    def parameter(self, layer: Layer, name: str) -> Tensor:
        """A trained parameter that is returned as it is."""
        parameter = layer.parameters[name]
        alone = Layer(layer.module, layer.title, {name: parameter}, has_rule=False)
        call = Call(alone, [], None, {}, copied=True)
        copies = Copies(partial(self._tapped_copies, call, 0, parameter.detach()))
        return self._shared(f"{layer.title}, with its parameter '{name}',", parameter, copies)

    def _may_be_shared(self, call: Call, place: int, output: Tensor) -> bool:
        """Whether no record went into it."""
        if not self.audience or isinstance(call.layer.module, nn.EmbeddingBag) or call.packing:
            return False
        if self.rows == 1 and (has_rows(output, 1) or call.layer.takes_any_shape):
            return False
        if copies_of(output):
            return True
        if output.grad_fn and self.rows > 1:
            return False
        inputs, lineage_of = [x for x in call.inputs if isinstance(x, Tensor)], self.audience.lineages.of
        is_lookup = not any(x.is_floating_point() for x in inputs)
        was_shared = place in call.layer.shared_outputs
        if lineage := lineage_of(output):  # Position ids as long as the batch are taken for records.
            return was_shared and is_lookup and lineage.kind in (Kind.ROWS, Kind.JUMBLED)
        return not has_rows(output, self.rows) or is_lookup or was_shared or any(map(lineage_of, inputs))

    def _copies(self, call: Call, place: int, output: Tensor) -> Copies:
        call = replace(call, is_shared=True)
        if self.rows == 1:  # It is that record's copy already.
            return Copies(lambda: self.tap(call, {place: output[None]})[place])
        if earlier := copies_of(output):
            return Copies(lambda copies: self.tap(call, {place: copies})[place], (earlier,))
        return Copies(partial(self._tapped_copies, call, place, output.detach()))

    def _tapped_copies(self, call: Call, place: int, value: Tensor) -> Tensor:
        return self.tap(call, {place: value.expand(max(1, self.rows), *value.shape)})[place]

    def _shared(self, title: str, value: Tensor, copies: Copies) -> Tensor:
        if not self.audience or self.rows == 1:
            return copies.made({})[0].clone()
        problem = (
            f"{title} returned shape {tuple(value.shape)}, without the batch as its first dimension, and "
            "that is used where its gradient cannot be split by record. If all records share it, expand it "
            "to the batch, or combine it with their tensors before any sum over them. Otherwise, "
            f"{ROWS_REMEDY}"
        )
        return Shared.of(self.refusing(value, problem), copies, self.audience)

    def _replayed(
        self, call: Call, outputs: dict[int, Tensor], unsure: set[int], is_trial: bool, random: bool
    ) -> dict[int, Tensor]:
        """Checks a layer that has no rule. If it drew random numbers, returns outputs to use in their place.

        Those draws cannot be repeated at step(), so the per-record gradients come from this very pass.
        """
        rows = self.rows
        by_record = [rows == 1 or has_rows(output, rows) for output in outputs.values()]
        if not rows or not any(by_record):
            return {}
        if self.audience or rows > 1:
            call.note_shared(rows)
        if self.audience and rows > 1:
            for i, x in call.doubtful(rows).items():
                is_trial = True
                if copies_of(x) or not self.audience.lineages.of(x):
                    call.layer.shared.add((i, x.shape))
        if is_trial:
            with self.paused():
                if rows > 1:
                    check_replay(call, outputs, rows, random=random, unsure=unsure)
                check_reads_parameters(call)
        if not random or not all(by_record):
            return {}
        parameters = call.layer.parameters
        copies = {i: p.detach().expand(rows, *p.shape) for i, p in enumerate(parameters.values())}
        copies = self.tap(replace(call, inputs=[], copied=True), copies)
        call = replace(call, inputs=[_with_rows(x) for x in call.inputs])
        with self.paused():
            return run_with_copies(call, dict(zip(parameters, copies.values(), strict=True)), outputs, rows)


def _with_rows(leaf: Any) -> Any:
    """A layer that is run on each record can take that record's copy of a shared input."""
    return spread(leaf, leaf.ndim) if copies_of(leaf) and has_rows(leaf, 1) else leaf
