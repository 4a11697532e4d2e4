"""Runs a function of the model on each record alone, by the fastest way that works."""

import random
import traceback
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._C._functorch import is_batchedtensor
from torch.utils.checkpoint import _StopRecomputationError

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.isolation.passes import Disagreement, Group, Pass
from noiseplan.gradients.isolation.state import Change, State, is_equal, kept
from noiseplan.gradients.isolation.tapping import Trained
from noiseplan.gradients.isolation.taps import Records, Report
from noiseplan.gradients.operations import is_library, unwatched
from noiseplan.gradients.trees import with_tensors

FEW = 6
"""More records than this do not all disagree by chance, so there is no use in trying the map again."""
_FINAL = (NoiseplanError, torch.OutOfMemoryError, _StopRecomputationError)
"""Errors that a loop over the records would not mend."""


@dataclass
class Outcome:
    records: Records
    output: Any
    """What the function returned. Each tensor has the records as a new first dimension."""
    attributes: list[Change] = field(default_factory=list)
    """The tensors that it set on the model's modules, in the same form. They have been taken off again."""
    strays: list[Tensor] = field(default_factory=list)
    """Every tensor of the records that outlived the pass."""


class Isolator(Trained):
    """Runs functions of a model, and remembers which of them cannot be mapped."""

    def __init__(self, model: nn.Module, parameters: Sequence[Tensor], report: Report) -> None:
        super().__init__(model, parameters, report)
        self._keeps_batch_axis = False
        self._looped: set[Hashable] = set()
        self._warned: set[str] = set()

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
            if self._keeps_batch_axis or isinstance(failure, torch.OutOfMemoryError):
                raise
            self._keeps_batch_axis = True  # The model may fail only since `squeeze()` took that axis too.
            try:
                return self._isolated(function, group, State(self.model), key, seed)
            except (IndexError, ValueError, RuntimeError):
                self._keeps_batch_axis = False
                raise failure from None

    def _isolated(
        self, function: Any, group: Group, state: State | None, key: Hashable, seed: int | None
    ) -> list[Outcome]:
        """Tries the map. The group is split where its records disagree, and looped over if the map fails."""
        waiting, outcomes, cause, check = [group], [], None, None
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
        run = Pass(self, group, state, self._keeps_batch_axis)
        if seed is not None:
            random.seed(seed)
            np.random.seed(np.frombuffer(seed.to_bytes(32), np.uint32))  # noqa: NPY002
        # A model may write into its inputs, and this pass may be given up.
        tensors = [x.clone() for x in group.tensors] if state else group.tensors
        try:
            output = run.call(function, tensors)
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
