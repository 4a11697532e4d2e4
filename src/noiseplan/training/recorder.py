"""Records what each record's gradient is made of, from the moment that a batch is handed out until its step.

Every call of the model or of a part of it runs on each record alone. Around those calls the loop is watched,
and a backward pass counts only if it starts from a loss that is known for each record. No parameter ever gets
an ordinary gradient.
"""

import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils.hooks import RemovableHandle

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.isolation.compiling import Compiler
from noiseplan.gradients.isolation.eager import Backend, backend_of
from noiseplan.gradients.isolation.isolator import Isolator
from noiseplan.gradients.isolation.passes import Pass
from noiseplan.gradients.isolation.state import Change, State
from noiseplan.gradients.isolation.taps import Use
from noiseplan.gradients.masks import BypassHook
from noiseplan.gradients.trees import tensors_in
from noiseplan.gradients.validation import describe, has_frozen_statistics, keeps_statistics, mixes_records
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.spent.progress import Progress
from noiseplan.training.batches.collation import Layout, marked
from noiseplan.training.batches.cursor import Ticket
from noiseplan.training.batches.empty import StandIn
from noiseplan.training.clipping import Clipper
from noiseplan.training.loop import watch
from noiseplan.training.loop.backward import mark_gradients, own_losses, roots_of
from noiseplan.training.loop.batch import Batch
from noiseplan.training.loop.calls import Caller
from noiseplan.training.loop.marks import FOREIGN, Call, Marks, Mixed
from noiseplan.training.loop.numbers import Numbers
from noiseplan.training.loop.sizes import SizeWatch
from noiseplan.training.loop.splitting import Splitter
from noiseplan.training.noise.draws import GENERATORS
from noiseplan.training.noise.randomness import Randomness
from noiseplan.training.sharding.gathering import Gatherer
from noiseplan.training.spectral import DerivedWeights

PENALTY = (
    "The loss is built on a gradient (create_graph=True), as a gradient penalty is. That reaches the weights "
    "through the backward pass, which is not split by record. Penalise a finite difference between two "
    "forward passes instead, or bound the slope with spectral norm."
)


@dataclass(frozen=True)
class _Entry:
    """Stands where torch looks for a module's compiled call. A copy of the module has none."""

    recorder: "Recorder"
    module: nn.Module
    compiled: Callable[..., Any] | None
    """What `module.compile()` had put there."""
    backend: Backend | None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.recorder.call(self, args, kwargs)

    def __reduce__(self) -> Any:
        return type(None), ()


class Recorder:
    # A copy has no state, and falls back on these.
    enabled, is_copy, is_finished = False, True, False
    ticket: Ticket | None = None
    """The loader's latest batch, until a step uses it."""
    batch: Batch | None = None
    """What is known of it."""
    gatherer: Gatherer | None = None
    progress: Progress | None = None
    """For the statement beside a saved model."""
    size_watch: SizeWatch | None = None

    def __init__(
        self,
        model: nn.Module,
        clipper: Clipper,
        plan: Plan,
        randomness: Randomness,
        rank: int,
        usual_records: int,
    ) -> None:
        self.enabled, self.is_copy = True, False
        self.model, self._plan, self._randomness, self.rank = model, plan, randomness, rank
        self._isolator = Isolator(model, clipper.parameters, self._collect)
        self._condensed, self._compiler = clipper.condensed, Compiler(self._isolator.warn_once)
        self.gatherer = Gatherer(model, clipper.shards.group) if clipper.shards else None
        self.marks, self.stand_in = Marks(), StandIn()
        self._numbers = Numbers(plan.sampling.size_is_secret or plan.privacy_unit == "user")
        self._derived = DerivedWeights(model)
        self._growths: dict[Hashable, Any] = {}
        self._uses: list[Use] = []
        self._problem: str | None = None
        self._unarmed, self._scale = FOREIGN.problem, 0.0
        """Why a gradient that arrives now is refused, unless it has a scale that makes it a record's own."""
        self._steady = 1 << usual_records.bit_length()
        self._is_inside = self._saw_half = self._is_penalised = False
        self._step: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copied or pickled model is an ordinary one: no optimizer would read what it records."""
        return {"enabled": False}

    def attach(self) -> list[RemovableHandle]:
        watch.drop_closed()
        handles = self._derived.attach()
        self._enter_modules()
        for name, module in self.model.named_modules():
            if has_frozen_statistics(module):
                handles.append(module.register_forward_pre_hook(partial(self._check_still_frozen, name)))
        return handles + [p.register_hook(BypassHook(self._bypassed)) for p in self._isolator.parameters]

    def detach(self) -> None:
        for module in self.model.modules():
            if isinstance(entry := vars(module).get("_compiled_call_impl"), _Entry):
                module._compiled_call_impl = entry.compiled
        self._finish()

    @property
    def has_gradients(self) -> bool:
        """Whether a backward pass awaits its step."""
        return bool(self._uses)

    def seed(self, purpose: str, ticket: Ticket) -> int:
        """Fresh for each physical batch and rank."""
        return self._randomness.seed(f"{purpose}, part {ticket.part}, rank {self.rank}", ticket.step)

    def expect(self, ticket: Ticket | None, collated: Any = None, layout: Layout = None) -> None:
        """Takes up a batch, or with None lets go of the latest."""
        self._finish()
        if self._uses and ticket:
            self._problem = self._problem or FOREIGN.problem
        if not ticket:
            return
        self._reshard()
        if ticket.step != self._step:
            self._step = ticket.step
            self._enter_modules()
            self._isolator.writers.clear()
            self._derived.advance()
        self.ticket, self._is_penalised = ticket, False
        self._numbers.begin(ticket.rows)
        splitter = Splitter(np.array(ticket.sizes))
        self.batch = Batch(self._isolator, self.marks, self._numbers, splitter, self.differentiate)
        self.batch.mark_fields(collated, marked(collated, layout))
        self._isolator.refresh()
        self._feed_scaler_if_empty()
        self._lend_generators("loop", ticket)
        watch.start(self.batch)

    def pause(self, ticket: Ticket | None = None) -> None:
        """Gives the process back as it was. If the loop has only taken the batch so far, it stays watched."""
        if ticket is None or ticket is self.ticket:
            GENERATORS.give_back(self)
            if self.batch:
                self.batch.is_open = False
            if ticket is None or (self.batch and self.batch.passes):
                watch.stop(self.batch)

    def join(self) -> None:
        """Under `fully_shard`, waits until every rank has finished its passes over the latest batch."""
        if self.gatherer and (ticket := self.ticket):
            with watch.lifted():
                self.gatherer.finish((ticket.step, ticket.part, int(ticket.is_last)))

    def clear(self) -> None:
        self._uses, self._problem = [], None

    def zero_grad(self, zero: Callable[[], None]) -> None:
        """Forgets the recorded gradients, around an ordinary `zero_grad`."""
        with watch.lifted():
            zero()
            if not self.is_copy:
                self.clear()
                self._feed_scaler_if_empty()

    def uses_for(self, ticket: Ticket) -> list[Use]:
        """Those since the last `clear`, if every one is of a record of the ticket's batch alone."""
        if self.batch:
            self.batch.take_back(refuses=True)
        if not ticket.rows:
            return []
        if self._problem or self._is_penalised:
            raise NoiseplanError(PENALTY if self._is_penalised else self._problem)
        if not self._uses:
            raise NoiseplanError("This batch has no gradients. Call backward() on its loss before step().")
        return self._uses

    def call(self, entry: _Entry, args: Any, kwargs: Any) -> Any:
        """Every call of one of the model's modules comes here first."""
        module = entry.module
        # Asked first, since the compiler must not be shown the model here.
        watcher = None if torch.compiler.is_dynamo_compiling() else self.size_watch
        if watcher and module is self.model and not self._is_inside:
            with watch.lifted():
                watcher.see(tensors_in((args, kwargs)), self._numbers.rows)
        if self._is_recording:
            return self.apart(entry, args, kwargs, id(module), module is not self.model)
        if torch.compiler.is_dynamo_compiling():
            return module._call_impl(*args, **kwargs)
        if self.enabled and self.batch and (run := _running_pass()):
            call = partial(self._compiler.call, run, module, entry.backend)
            return (
                self.gatherer.call(run, module, call, args, kwargs) if self.gatherer else call(args, kwargs)
            )
        if self.gatherer and torch.is_grad_enabled():
            with torch.no_grad():  # FSDP's own backward pass would put raw gradients in the parameters.
                return self.call(entry, args, kwargs)
        if module is self.model and self.gatherer and self.batch:  # The hooks are off, and a batch is out.
            try:
                return module._call_impl(*args, **kwargs)
            finally:
                self._reshard()
        is_late = module is self.model and self.batch is None
        if is_late and any(map(self.marks.is_of_a_batch, tensors_in((args, kwargs)))):
            return self._after_the_step(args, kwargs)
        return (entry.compiled or module._call_impl)(*args, **kwargs)

    def _after_the_step(self, args: Any, kwargs: Any) -> Any:
        """The loop may score its batch once more, but that must leave nothing in the model."""
        self._reshard()
        state = State(self.model)
        check = state.guard()
        try:
            return self.model._call_impl(*args, **kwargs)
        finally:
            self._reshard()
            state.restore()
            check()

    def method(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A method of the model, such as `encode`, also sees one record if it is given the batch."""
        is_recording = self._is_recording
        with watch.lifted():
            is_private = is_recording and self.marks.holds_records((args, kwargs))
        return self.apart(method, args, kwargs, method) if is_private else method(*args, **kwargs)

    def apart(
        self, function: Callable[..., Any], args: Any, kwargs: Any, key: Hashable, is_part: bool = False
    ) -> Any:
        """`function(*args, **kwargs)` on each record alone. `key` is the same whenever the function is."""
        ticket, batch = self.ticket, self.batch
        assert ticket
        assert batch
        if torch._C._current_graph_task_id() == -1:
            batch.passes += 1
            watch.start(batch)
        elif batch.passes > 1:  # Gradient checkpointing runs a pass again, and needs its draws again.
            raise NoiseplanError("Checkpoint the model's blocks, not several passes of the whole model.")
        seed = self._randomness.seed(f"shared draws, pass {batch.passes}", ticket.step)
        call = Caller(batch, self._growths, function, key, seed, is_part)
        with self._inside(batch):
            self._isolator.refresh()
            self._lend_generators(f"pass {batch.passes}", ticket)  # The loop may have called manual_seed.
            if not ticket.rows:
                return self.stand_in.through(lambda *inputs: call(*inputs)[0], (args, kwargs), self.marks)
            self.stand_in.note((args, kwargs), ticket.rows)
            output, attributes = call(args, kwargs)
            self._lend(attributes)
            return output

    def knows_each_record(self, loss: Tensor) -> bool:
        """Whether the loop has computed `loss` in a way that is certain to give each record's own."""
        if not (self.batch and self.ticket and self.ticket.rows):
            return True
        with watch.lifted():
            is_refused = isinstance(own_losses(self.batch, loss, self._plan), Mixed)
        is_guessed = getattr(self.marks.of(loss), "is_guessed", False)
        return not (is_refused or is_guessed or self.batch.has_used_padding)

    @property
    def has_escaped(self) -> bool:
        """Whether some of the batch's values have left torch."""
        return bool(self._numbers.exit)

    def afresh(self, function: Callable[..., Any], args: Any, kwargs: Any, owner: nn.Module) -> Any:
        """`apart`, for a method of a module that holds the model, after it has run on the whole batch."""
        assert self.batch
        self.batch.early_division = self.batch.problem = None
        self._numbers.begin(self._numbers.rows)
        self._isolator.model = owner
        try:
            return self.apart(function, args, kwargs, id(owner))
        finally:
            self._isolator.model = self.model

    def differentiate(self, call: Call) -> Any:
        """Runs a backward pass from each record's own loss, if that is known."""
        assert self.batch
        # In float16, a gradient as large as a record's own would overflow where a mean's does not.
        steady = self._steady if self._saw_half and self._plan.loss_reduction == "mean" else 1
        roots = roots_of(self.batch, call, self._plan, 1 / steady)
        try:
            if isinstance(roots, Mixed):
                self._unarmed = roots.problem
                result = call()
            else:
                self._scale = steady
                result = roots()
            self._serve_other_ranks()
        finally:
            self._unarmed, self._scale = FOREIGN.problem, 0.0
        return mark_gradients(self.batch, call, result, roots if isinstance(roots, Mixed) else None)

    @property
    def _is_recording(self) -> bool:
        """A checkpointed block that runs again is in a pass, though no call of ours is under way."""
        return self.enabled and self.batch is not None and not self._is_inside and not _running_pass()

    @contextmanager
    def _inside(self, batch: Batch) -> Iterator[None]:
        device = self._isolator.parameters[0].device.type
        with watch.lifted():
            is_cast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16
            self._saw_half |= is_cast or any(p.dtype == torch.float16 for p in self._isolator.parameters)
            self._is_inside = True
            try:
                yield
                self._serve_other_ranks()
            finally:
                self._is_inside = False
                if not batch.is_open:
                    GENERATORS.give_back(self)

    def _enter_modules(self) -> None:
        """Again for each step, since `module.compile()` takes an entry's place."""
        for module in self.model.modules():
            compiled, is_scripted = module._compiled_call_impl, isinstance(module, torch.jit.ScriptModule)
            if getattr(compiled, "recorder", None) is not self and not is_scripted:
                compiled = compiled.compiled if isinstance(compiled, _Entry) else compiled  # another run's
                module._compiled_call_impl = _Entry(self, module, compiled, compiled and backend_of(compiled))

    def _serve_other_ranks(self) -> None:
        if self.gatherer:
            self.gatherer.pause()

    def _reshard(self) -> None:
        if self.gatherer:
            self.gatherer.reshard()

    def _lend(self, attributes: list[Change]) -> None:
        """Lets the loop read what the pass set on the model, such as an extra loss, until the step."""
        for change in attributes:
            if not self._derived.derives(change.holder, change.key):
                change.after.__reduce_ex__ = lambda _: (type(None), ())  # It must not reach a save.
                change.after.__deepcopy__ = lambda _: None
                change.holder[change.key] = change.after

    def _finish(self) -> None:
        self.pause()
        if self.batch:
            self.batch.take_back(refuses=False)
        self.ticket = self.batch = None
        self.marks.next_batch()

    def _lend_generators(self, purpose: str, ticket: Ticket) -> None:
        GENERATORS.take(self, self.seed(purpose, ticket), {p.device for p in self._isolator.parameters})

    def _collect(self, uses: list[Use]) -> None:
        """Keeps what a backward pass reports, if `differentiate` started it from the records' own losses."""
        if torch.is_grad_enabled():
            self._is_penalised = True
        if uses and not self._scale:
            self._problem = self._problem or self._unarmed
        elif uses:
            with torch.no_grad():
                for use in uses:
                    inputs = None if use.inputs is None else use.inputs.detach()
                    bare = Use(use.rules, use.records, inputs, use.backprops.detach(), self._scale)
                    self._uses += self._condensed(bare)
        self._feed_scaler()

    def _bypassed(self) -> None:
        if self.is_finished:
            warnings.warn(
                "The plan's steps are all taken, and the private model computes no more gradients. To train "
                "on public data, use model.to_standard_module().",
                stacklevel=1,
            )
        self._problem = self._problem or self._unarmed

    def _check_still_frozen(self, name: str, module: nn.Module, _: Any) -> None:
        """At every call, since a pass without gradients would also write records into the statistics."""
        if not self.is_copy and (reason := mixes_records(module) or keeps_statistics(module)):
            raise NoiseplanError(f"{describe(name, module)} {reason}")

    def _feed_scaler_if_empty(self) -> None:
        """The loop may skip the backward pass of an empty batch."""
        if self.ticket and not self.ticket.rows:
            self._feed_scaler()

    def _feed_scaler(self) -> None:
        """GradScaler insists on a gradient to inspect. This one tells it nothing about the records."""
        if (last := self._isolator.parameters[-1]).grad is None:
            last.grad = torch.zeros_like(last)


def _running_pass() -> Pass | None:
    return next((x for x in reversed(_get_current_function_mode_stack()) if isinstance(x, Pass)), None)
