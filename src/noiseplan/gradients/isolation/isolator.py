"""Runs a function of the model on each record alone, by the fastest way that works."""

import random
import traceback
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._C._functorch import is_batchedtensor
from torch.autograd import Variable
from torch.utils.checkpoint import _StopRecomputationError

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.isolation.passes import Disagreement, Pass
from noiseplan.gradients.isolation.state import Change, State, is_equal, kept
from noiseplan.gradients.isolation.taps import Records, Use
from noiseplan.gradients.operations import is_library, is_shard, unwatched
from noiseplan.gradients.trees import with_tensors

FEW = 6
"""More records than this do not all disagree by chance, so there is no use in trying the map again."""
_FINAL = (NoiseplanError, torch.OutOfMemoryError, _StopRecomputationError)
"""Errors that a loop over the records would not mend."""


@dataclass
class Group:
    """Records whose inputs have the same shapes."""

    records: Records
    tensors: Sequence[Tensor]
    """With the records as their first dimension, before the shape that each has in a batch of its own."""

    is_opaque: bool = False
    """Whether the function also gets some of a record in another form, which no pass can follow."""
    replaced: Sequence[Tensor] = ()
    """The whole batch's tensors that the first of `tensors` stand for, wherever the function meets them."""

    def only(self, chosen: Any) -> "Group":
        rows = np.arange(len(self.records))[chosen]
        tensors = [x[torch.from_numpy(rows).to(x.device)] for x in self.tensors]
        return replace(self, records=self.records[rows], tensors=tensors)


@dataclass
class Outcome:
    records: Records
    output: Any
    """What the function returned. Each tensor has the records as a new first dimension."""
    attributes: list[Change] = field(default_factory=list)
    """The tensors that it set on the model's modules, in the same form. They have been taken off again."""
    strays: list[Tensor] = field(default_factory=list)
    """Every tensor of the records that outlived the pass."""


class Isolator:
    """`report` is handed the uses of the parameters, whenever a backward pass reaches some."""

    def __init__(
        self, model: nn.Module, parameters: Sequence[Tensor], report: Callable[[list[Use]], None]
    ) -> None:
        self.model, self.parameters, self.report = model, list(parameters), report
        self.positions = {id(parameter): position for position, parameter in enumerate(parameters)}
        self.values: list[Tensor] = []
        """What the layers compute with. A design puts tensors here that it can differentiate by."""
        self.anchor = torch.zeros((), requires_grad=True, device="cpu")
        self.writers: dict[int, Pass] = {}
        """The pass that has constrained each parameter, by its id. Whoever takes the steps clears it."""
        self.keeps_batch_axis = False
        """Whether `squeeze()` spares a batch's first dimension, without which the model fails."""
        self.is_of_the_batch: Callable[[Tensor], bool] | None = None
        """Tells the tensors that a function must not read unless it is given them."""
        self._looped: set[Hashable] = set()
        self._warned: set[str] = set()
        self._repeated_in = -1
        self._tracked = {id(parameter) for parameter in parameters if parameter.requires_grad}
        self._slots = [
            (module._parameters, name, parameter)
            for module in model.modules()
            for name, parameter in module._parameters.items()
            if id(parameter) in self.positions
        ]
        self.refresh()

    def refresh(self) -> None:
        """A parameter may have been moved, or given other memory."""
        self.values = [parameter.detach() for parameter in self.parameters]

    def trains(self, tensor: Any) -> bool:
        """Whether it is one of the parameters, and has not been frozen for this pass."""
        return id(tensor) in self.positions and (tensor.requires_grad or id(tensor) not in self._tracked)

    def operation(self, function: Callable[..., Any], group: Group) -> list[Outcome]:
        """For one of torch's own operations, which keeps no state."""
        return self._isolated(function, group, None, None, None)

    def run(
        self, function: Callable[..., Any], group: Group, key: Hashable, seed: int | None = None
    ) -> list[Outcome]:
        """`function(*tensors)` may do anything with the model. `key` names it, in case it cannot be mapped.

        NumPy and `random` start from `seed` for each record, since records in one pass share their draws.
        """
        try:
            return self._isolated(function, group, State(self.model), key, seed)
        except (IndexError, ValueError, RuntimeError) as failure:
            if self.keeps_batch_axis or isinstance(failure, torch.OutOfMemoryError):
                raise
            self.keeps_batch_axis = True
            try:
                return self._isolated(function, group, State(self.model), key, seed)
            except (IndexError, ValueError, RuntimeError):
                self.keeps_batch_axis = False
                raise failure from None

    @contextmanager
    def holding(self, stand_ins: dict[int, Tensor]) -> Iterator[None]:
        """Puts other tensors in the parameters' places, so that a kernel that no mode sees gets them too."""
        held = [
            (holder, name, x)
            for holder, name, x in self._slots
            if holder.get(name) is x and self.trains(x) and not is_shard(x)
        ]
        try:
            for holder, name, parameter in held:
                holder[name] = stand_ins[self.positions[id(parameter)]]  # type: ignore[assignment]
            yield
        finally:
            for holder, name, parameter in held:
                if holder.get(name) is stand_ins[self.positions[id(parameter)]]:
                    holder[name] = parameter

    def guard_backward(self) -> None:
        """When checkpointed blocks run again, what they leave in the model goes after the backward pass."""
        if (task := torch._C._current_graph_task_id()) not in (-1, self._repeated_in):
            self._repeated_in, state = task, State(self.model)
            Variable._execution_engine.queue_callback(state.restore)  # type: ignore[arg-type]

    def _isolated(
        self, function: Any, group: Group, state: State | None, key: Hashable, seed: int | None
    ) -> list[Outcome]:
        waiting, outcomes, cause = [group], [], None
        check = None
        with unwatched():
            while waiting:
                group = waiting.pop()
                if len(group.records) > 1 and (cause or key in self._looped):
                    waiting += [group.only([row]) for row in range(len(group.records))][::-1]
                    continue
                is_alone = len(group.records) == 1
                if is_alone and state:  # Under the map, torch cannot write a record into a shared tensor.
                    check = check or state.guard()
                try:
                    outcomes.append(self._pass(function, group, state, seed))
                except Disagreement as split:
                    answers = np.unique(split.answers)
                    waiting += [group.only(split.answers == answer) for answer in answers]
                    if len(answers) == len(group.records) > FEW:
                        cause = _cause(split)
                except Exception as error:  # If it is the model's own fault, a single record will raise it.
                    if is_alone or isinstance(error, _FINAL):
                        raise
                    cause = _cause(error)
                    waiting.append(group)
                finally:
                    if is_alone and check:
                        check()
        if cause and state:
            self._looped.add(key)
            self.warn_once(
                "loop",
                f"The model runs one record at a time, because torch.vmap cannot map it: {cause}. The result "
                "is the same, but slower: a step of a small CNN takes about 20 times as long. The more work "
                "one record is, the less is lost.",
            )
        return outcomes

    def _pass(self, function: Any, group: Group, state: State | None, seed: int | None) -> Outcome:
        run = Pass(self, group.records, state, group.is_opaque)
        if seed is not None:
            random.seed(seed)
            np.random.seed(np.frombuffer(seed.to_bytes(32), np.uint32))  # noqa: NPY002
        # A model may write into its inputs, and this pass may be given up.
        tensors = [x.clone() for x in group.tensors] if state else group.tensors
        try:
            with run.entered():
                with unwatched():
                    own = list(map(run.own, tensors))
                    run.substitute(group.replaced, own)
                output = function(*own)
        finally:
            changes = run.finish()
        outcome = Outcome(group.records, with_tensors(run.whole, output))
        if state:
            outcome.attributes = [
                change._replace(after=run.whole(change.after))
                for change in changes
                if self._is_attribute(change, state)
            ]
        del output, changes
        outcome.strays = run.strays() if state else []
        return outcome

    def _is_attribute(self, change: Change, state: State) -> bool:
        """Whether the loop may want to read it. Nothing that a model saves may change."""
        if state.is_saved(change):
            is_own = isinstance(change.after, Tensor) and is_batchedtensor(change.after)
            if is_own or not is_equal(change.before, change.after):
                raise kept(change.title)
        elif all(isinstance(x, int | float | np.ndarray) for x in (change.before, change.after)):
            if not np.array_equal(change.after, change.before):
                self.warn_once(
                    change.title,
                    f"The forward pass changes {change.title}. It is put back after each pass, since it "
                    "could keep records without noise. Set it from the training loop, where it stays.",
                )
        else:
            return isinstance(change.after, Tensor) and change.title.startswith("attribute")
        return False

    def warn_once(self, subject: str, message: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            warnings.warn(message, stacklevel=2)


def _cause(error: BaseException) -> str:
    """The first sentence of torch's reason, and the model's line."""
    reason = " ".join(str(error).split()).removeprefix("vmap: ").partition(". ")[0].rstrip(".")
    frames = [
        f"{frame.f_code.co_filename}, line {line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not is_library(frame)
    ]
    return f"{reason} ({frames[-1]})" if frames else reason
