"""Records each layer's inputs and backprops, in place of the model's ordinary gradients.

Opacus's own hooks take any first dimension for the batch, miss a parameter used outside its layer, and leave
the unclipped gradient in `.grad`. Here a layer runs with its parameters frozen and a tap on its output, so
no unclipped gradient exists, and one that still reaches a parameter is known to have bypassed the taps.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from opacus.layers.dp_rnn import DPRNNBase
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten
from torch.utils.hooks import RemovableHandle

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.masks import BypassHook
from noiseplan.gradients.validation import describe, has_frozen_statistics, keeps_statistics, mixes_records
from noiseplan.integrations.opacus._buffers import Buffers
from noiseplan.integrations.opacus._calls import ROWS_REMEDY, Call, Layer, has_rows
from noiseplan.integrations.opacus._cursor import Ticket
from noiseplan.integrations.opacus._empty import StandIn, mapped
from noiseplan.integrations.opacus._layers import check_rule_holds, find_layers
from noiseplan.integrations.opacus._order import REORDERED, check_inputs
from noiseplan.integrations.opacus._origins import Origins, tensors_in
from noiseplan.integrations.opacus._outputs import Outputs
from noiseplan.integrations.opacus._packing import Packing
from noiseplan.integrations.opacus._probe import Probe
from noiseplan.integrations.opacus._replay import random_state
from noiseplan.integrations.opacus._scope import Scope
from noiseplan.integrations.opacus._shared import Audience
from noiseplan.integrations.opacus._spectral import PowerIterations
from noiseplan.integrations.opacus._tap import Tap
from noiseplan.integrations.opacus._watch import graph_of, unwatched
from noiseplan.integrations.opacus._writes import Writes

PENALTY = (
    "The loss is built on a gradient (create_graph=True), as a gradient penalty is. That reaches the weights "
    "through the backward pass, which is not split by record. Penalise a finite difference between two "
    "forward passes instead, or bound the slope with spectral norm."
)


@dataclass(frozen=True)
class Pass:
    """What is known of the model's latest forward pass."""

    ticket: Ticket | None = None
    fits: bool | None = None
    """Whether the inputs could be the ticket's batch; None if no input tensor was seen."""
    audience: Audience | None = None
    is_merged: bool = False
    """The inputs look like the batch's, though none has a row for each record."""


class Recorder:
    # A copy has no state, and falls back on these.
    enabled, is_copy = False, True
    _running: Layer | None = None

    def __init__(self, model: nn.Module, scope: Scope) -> None:
        self.enabled, self.is_copy = True, False
        self.scope, self._model = scope, model
        self._modules = list(model.named_modules())
        self._layers = list({layer.module: layer for layer in find_layers(model)}.values())
        self._probe, self._origins = Probe(self._layers), Origins()
        self._pass, self.stand_in = Pass(), StandIn()
        self._power_iterations = PowerIterations(model)
        self._batch_shapes: set[torch.Size] = set()
        self._grouped_batch: list[Tensor] = []
        self._packing: Packing | None = None
        self._needs_trial = self._built_on_gradients = False
        self._has_last_offset = any(getattr(m, "include_last_offset", False) for _, m in self._modules)
        self._calls: list[tuple[Pass, Call]] = []
        self._problem: str | None = None
        self._buffers: Buffers | None = None
        self._random_state = torch.get_rng_state()
        self._last_output: list[Tensor] = []
        self._untried_outputs: list[Tensor] = []
        """Of layers that ran where the model's own pass cannot try them."""
        self._writes: Writes | None = None
        self.is_finished = False
        # Makes every tap part of the graph, though nothing before it may need a gradient.
        self._anchor = torch.zeros((), requires_grad=True, device="cpu")

    def __getstate__(self) -> dict[str, Any]:
        """A copied or pickled model is an ordinary one: no optimizer would read what its hooks record."""
        return {"enabled": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Takes nothing, though earlier releases saved more."""

    def attach(self) -> list[RemovableHandle]:
        handles = [self._model.register_forward_pre_hook(self._before_model, with_kwargs=True)]
        for layer in self._layers:
            # A rule knows the bare layer, so its tap goes before any hook that edits the output.
            after = partial(layer.module.register_forward_hook, prepend=layer.has_rule)
            handles += [
                layer.module.register_forward_pre_hook(partial(self._freeze, layer), prepend=True),
                after(partial(self._tap, layer), with_kwargs=True, always_call=True),
            ]
            layer.tap_id = handles[-1].id
        handles += [
            self._model.register_forward_pre_hook(self._enter_model, with_kwargs=True, prepend=True),
            self._model.register_forward_hook(self._after_model, always_call=True),
        ]
        for name, module in self._modules:
            if has_frozen_statistics(module):
                handles.append(module.register_forward_pre_hook(partial(self._check_still_frozen, name)))
            if isinstance(module, DPRNNBase):
                handles += [
                    module.register_forward_pre_hook(self._enter_recurrent, with_kwargs=True),
                    module.register_forward_hook(self._leave_recurrent, always_call=True),
                ]
        handles += self._power_iterations.attach()
        trained = ((name, p) for name, p in self._model.named_parameters() if p.requires_grad)
        return handles + [p.register_hook(BypassHook(partial(self._bypassed, name))) for name, p in trained]

    @property
    def ticket(self) -> Ticket | None:
        """The loader's latest batch, until a step uses it."""
        return self._pass.ticket

    @property
    def has_gradients(self) -> bool:
        """Whether a backward pass awaits its step."""
        return bool(self._calls)

    def expect(self, ticket: Ticket | None, batch: Any = None) -> None:
        self._pass, self._built_on_gradients = Pass(ticket), False
        self._writes, self._untried_outputs = None, []
        self.scope.finish()
        if ticket:
            self._power_iterations.advance_to(ticket.step)
            tensors = list(tensors_in(batch))
            self._batch_shapes = {tensor.shape for tensor in tensors}
            self._grouped_batch = tensors if ticket.is_grouped else []
            self._origins.assign(tensors, ticket)
            self._feed_scaler_if_empty()
            self.scope.open(ticket, tensors, self._anchor, self._report)
            if watch := self.scope.watch:
                self._pass = Pass(ticket, audience=self._audience())
                self._writes = Writes(self._modules, watch.divisors.lineages)
                watch.before_operation, watch.before_backward = self._writes.check_operation, self._try_parts

    def _audience(self) -> Audience | None:
        return Audience(watch.divisors.lineages, self._report) if (watch := self.scope.watch) else None

    def clear(self) -> None:
        self._calls, self._last_output, self._problem, self._packing = [], [], None, None
        self.thaw()

    def zero_grad(self, zero: Callable[[], None]) -> None:
        """Forgets the recorded calls, around an ordinary `zero_grad`."""
        with unwatched():
            self.clear()
            zero()
            if not self.is_copy:
                self._feed_scaler_if_empty()

    def thaw(self) -> None:
        """Unfreezes the running layer. Ctrl-C in a forward pass skips the hook that would."""
        if self._running:
            for parameter in self._running.parameters.values():
                parameter.requires_grad_(True)
            self._running = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        enabled, self.enabled = self.enabled, False
        try:
            yield
        finally:
            self.enabled = enabled

    def calls_for(self, ticket: Ticket) -> list[Call]:
        """The calls since the last `clear`, if they are what the ticket's batch would give."""
        if self._writes:
            self._writes.check_replaced()
        if self._problem:
            raise NoiseplanError(PENALTY if self._built_on_gradients else self._problem)
        if not ticket.rows:
            return []
        if not self._calls:
            raise NoiseplanError("This batch has no gradients. Call backward() on its loss before step().")
        for seen, call in self._calls:
            if seen.ticket == ticket and seen.is_merged:
                raise NoiseplanError(
                    f"No input of the model has the batch's {ticket.rows} records as its first dimension, "
                    f"so the gradients cannot be split by record. In collate_fn and the model, {ROWS_REMEDY}"
                )
            if seen.ticket != ticket or seen.fits is False:
                raise NoiseplanError(
                    "The gradients are not from the loader's latest batch. Give the model that batch, whole "
                    f"and with its {ticket.rows} records in the first dimension, and call zero_grad() after "
                    "any other backward pass."
                )
            if not call.has_rows(ticket.rows):
                shapes = ", ".join(str(tuple(backprop.shape)) for backprop in call.backprops.values())
                raise NoiseplanError(
                    f"{call.layer.title} returned shape {shapes} for the loader's batch of {ticket.rows} "
                    f"records, which must be its first dimension. In the model, {ROWS_REMEDY}"
                )
        return [call for _, call in self._calls]

    @property
    def _active(self) -> bool:
        return self.enabled and not self.is_copy and torch.is_grad_enabled()

    @property
    def _rows(self) -> int | None:
        """The size of the batch in the model, if it is the loader's."""
        return self._pass.ticket.rows if self._pass.ticket and self._pass.fits else None

    def _enter_model(self, model: nn.Module, args: Any, kwargs: Any) -> Any:
        """Runs first, and for passes without gradients too: they can fill a buffer, or make targets."""
        if not self.enabled or self.is_copy or not (ticket := self.ticket):
            return None
        with unwatched():
            inputs = list(tensors_in((args, kwargs)))
            records = self._records((*args, *kwargs.values()), ticket)
            if records or not inputs or not ticket.rows:  # An empty batch's stand-in is a record too.
                self._buffers = Buffers(self._modules)
                self.scope.enter_model(records)
            if ticket.rows:
                self.stand_in.note(records)
                return None
            with self.paused():
                return self.stand_in.enter((args, kwargs), model)

    def _before_model(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        if not self._active or not (ticket := self.ticket) or not ticket.rows:
            return
        with unwatched():
            inputs = list(tensors_in((args, kwargs)))
            records = self._records((*args, *kwargs.values()), ticket)
            check_inputs(records, self._grouped_batch)
            fits = self._origins.claim(records, ticket) if inputs else None
            audience = None if fits is False else self._audience()
            is_merged = fits is False and not records and all(x.shape in self._batch_shapes for x in inputs)
            self._pass = Pass(ticket, fits, audience, is_merged)
            self._probe.start_pass()

    def _records(self, arguments: tuple[Any, ...], ticket: Ticket) -> list[Tensor]:
        """The tensors with a row for each record, or else those that say where each record lies."""
        inputs, rows = list(tensors_in(arguments)), ticket.rows
        return (
            [x for x in inputs if has_rows(x, rows)]
            or [x for x in inputs if self._has_last_offset and x.shape == (rows + 1,)]
            or [
                x.data for x in arguments if isinstance(x, PackedSequence) and x.batch_sizes[:1].sum() == rows
            ]
        )

    def _after_model(self, model: nn.Module, _: Any, output: Any) -> Any:
        if self.is_copy or not self.enabled:
            return None
        last_output, self._last_output = self._last_output, []
        buffers, self._buffers = self._buffers, None
        with unwatched():
            if buffers:
                self.scope.leave_model()
                buffers.check()
            if self._active and self.ticket and any(isinstance(x, nn.Parameter) for x in tensors_in(output)):
                output = mapped(self._returned, output)
            if self.ticket and not self.ticket.rows:
                return self.stand_in.leave(output)
            if not self._active or self._rows is None or output is None:
                return output
            if self._is_trial_due(self._rows):
                self._probe.check_rows(self._rows, list(tensors_in(output)), last_output, self._pull_back)
        return output

    def _try_parts(self, losses: list[Any]) -> None:
        """The trial for layers that the loop, or a method such as `model.encode`, called by themselves."""
        outputs, self._untried_outputs = self._untried_outputs, []
        if not outputs or not self.ticket or not self._is_trial_due(self.ticket.rows):
            return
        with unwatched():
            reached = set(graph_of(list(tensors_in(losses))))  # The graph of any other may be freed.
            outputs = [output for output in outputs if output.grad_fn in reached]
            self._probe.check_parts(self.ticket.rows, outputs, self._pull_back)

    def _is_trial_due(self, rows: int) -> bool:
        needs_trial, self._needs_trial = self._needs_trial, False
        if rows > 1 and (audience := self._pass.audience):
            needs_trial |= self._probe.is_new(audience.broadcasts.items())
        return needs_trial or self._probe.is_due

    def _returned(self, output: Any) -> Any:
        """Taps an output of the model that is a trained parameter."""
        for layer in self._layers:
            for name, parameter in layer.parameters.items():
                if parameter is output:
                    return self._outputs().parameter(layer, name)
        return output

    def _enter_recurrent(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        if self._active and self._running is None:
            with unwatched():
                self._packing = Packing.of(args[0] if args else kwargs.get("input"))
            if self._packing and self._packing.was_sorted_by_user:
                if self._grouped_batch:
                    raise NoiseplanError(REORDERED.format("Sorting by length"))
                # A model that sorts its own batch passes a trial whenever the batch comes sorted.
                self._needs_trial = True

    def _leave_recurrent(self, *_: Any) -> None:
        self._packing = None

    def _pull_back(self, outputs: list[Tensor], cotangents: list[Tensor]) -> list[Call]:
        kept, problem, self._calls = self._calls, self._problem, []
        try:
            plain = [output.view_as(output) for output in outputs]
            with torch._C._EnableTorchFunction():  # A checkpointed block must spread shared tensors again.
                torch.autograd.grad(plain, self._anchor, cotangents, retain_graph=True, allow_unused=True)
            return [call for _, call in self._calls]
        except RuntimeError as error:
            raise NoiseplanError(
                f"The model must allow more than one backward pass, so that it can be checked ({error}). "
                "For gradient checkpointing, pass use_reentrant=False."
            ) from error
        finally:
            self._calls, self._problem = kept, problem

    def _check_still_frozen(self, name: str, module: nn.Module, _: Any) -> None:
        """At every call, since a pass without gradients would also write records into the statistics."""
        if not self.is_copy and (reason := mixes_records(module) or keeps_statistics(module)):
            raise NoiseplanError(f"{describe(name, module)} {reason}")

    def _freeze(self, layer: Layer, *_: Any) -> None:
        if not self._active or self._running is not None:
            return
        with unwatched():
            if all(p.requires_grad for p in layer.parameters.values()):
                self._running = layer
                if not layer.has_rule:
                    self._random_state = random_state(layer)
                for parameter in layer.parameters.values():
                    parameter.requires_grad_(False)

    def _tap(self, layer: Layer, module: nn.Module, args: Any, kwargs: Any, output: Any = None) -> Any:
        if self._running is not layer:
            return None
        with unwatched():
            self.thaw()
            if output is None:  # the layer raised
                return None
            if layer.has_rule:
                check_rule_holds(layer, args, kwargs, output)
            return self._tap_outputs(layer, args, kwargs, output)

    def _tap_outputs(self, layer: Layer, args: Any, kwargs: Any, output: Any) -> Any:
        leaves, form = tree_flatten(output)
        outputs = {i: x for i, x in enumerate(leaves) if isinstance(x, Tensor) and x.is_floating_point()}
        if not outputs:
            raise NoiseplanError(f"{layer.title} must return its tensors alone, or in tuples or dicts.")
        call = Call(layer, *_flatten_call(args, kwargs), {}, packing=self._packing)
        random = not layer.has_rule and not torch.equal(self._random_state, random_state(layer))
        is_trial = self._probe.note(layer)
        tapped = self._outputs().tapped(call, outputs, is_trial=is_trial, random=random)
        if watch := self.scope.watch:
            for i, untapped in outputs.items():
                watch.divisors.carry(untapped, tapped[i])
        if self._buffers:  # inside the model's pass, whose end lets go of them
            self._last_output = list(tapped.values())
        is_untried = not (self._buffers and self._pass.fits) and torch._C._current_graph_task_id() == -1
        if is_untried and self._pass.audience and not call.packing:
            self._untried_outputs = [*(self._untried_outputs if is_trial else []), *tapped.values()]
        return tree_unflatten([tapped.get(i, leaf) for i, leaf in enumerate(leaves)], form)

    def _outputs(self) -> Outputs:
        seen = self._pass
        rows = seen.ticket.rows if seen.ticket and seen.fits is not False else 0
        return Outputs(rows, seen.audience, partial(self._tapped, seen), self._refusing, self.paused)

    def _tapped(self, seen: Pass, call: Call, tensors: dict[int, Tensor]) -> dict[int, Tensor]:
        record = partial(self._record, seen, replace(call, inputs=[]), list(tensors))
        tapped = Tap.apply(record, call.inputs, self._anchor.clone(), *tensors.values())
        return dict(zip(tensors, tapped, strict=True))

    def _refusing(self, tensor: Tensor, problem: str) -> Tensor:
        def refuse(_: Any, backprops: Any) -> None:
            if backprops[0] is not None:
                self._report(problem)

        return Tap.apply(refuse, [], self._anchor.clone(), tensor.detach())[0].clone()

    def _record(self, seen: Pass, call: Call, places: list[int], inputs: list[Any], backprops: Any) -> None:
        if torch.is_grad_enabled():
            self._problem, self._built_on_gradients = PENALTY, True
        found = {i: g.detach() for i, g in zip(places, backprops, strict=True) if g is not None}
        if found and self.is_finished:
            warnings.warn(
                "The plan's steps are all taken, and the private model computes no more gradients. To train "
                "on public data, use model.to_standard_module().",
                stacklevel=1,
            )
        elif found:
            if packing := call.packing:
                inputs, found = [packing.unpacked(inputs[0])], {0: packing.unpacked(found[0])}
            scale = self.scope.watch.backprop_scale if self.scope.watch else 1
            self._calls.append((seen, replace(call, inputs=inputs, backprops=found, scale=scale)))
        _feed_scaler(call.layer)

    def _feed_scaler_if_empty(self) -> None:
        """The loop may skip the backward pass of an empty batch."""
        if self.ticket and not self.ticket.rows:
            _feed_scaler(self._layers[0])

    def _report(self, problem: str) -> None:
        self._problem = problem

    def _bypassed(self, name: str) -> None:
        self._problem = (
            f"Parameter '{name}' is used outside the layer that holds it, where its gradient cannot be split "
            "by record. Tie weights by assignment (head.weight = embedding.weight), call layers as "
            "layer(x), and use the optimizer's weight_decay in place of a penalty in the loss. If the loss "
            "needs the parameter, return it from the model's forward."
        )


def _feed_scaler(layer: Layer) -> None:
    """GradScaler insists on a gradient to inspect. This one tells it nothing about the records."""
    smallest = min(layer.parameters.values(), key=Tensor.numel)
    if smallest.grad is None:
        smallest.grad = torch.zeros_like(smallest)


_ONE_ARGUMENT = tree_flatten(((0,), {}))[1]


def _flatten_call(args: Any, kwargs: Any) -> tuple[list[Any], TreeSpec]:
    # On a small model, flattening takes as long as the layer.
    is_plain = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
    return (list(args), _ONE_ARGUMENT) if is_plain else tree_flatten((args, kwargs))
