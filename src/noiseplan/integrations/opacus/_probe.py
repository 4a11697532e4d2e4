"""Tries the model on its first batches, for leaks that its structure does not show."""

from collections.abc import Callable, Hashable, Iterable
from itertools import combinations

import torch
from torch import Tensor

from noiseplan.errors import NoiseplanError
from noiseplan.integrations.opacus._calls import Call, Layer, has_rows

# Zero weights downstream leave a trial without evidence, so a layer gets a few.
TRIALS = 3
MOST_PASSES = 6

PullBack = Callable[[list[Tensor], list[Tensor]], list[Call]]


class Probe:
    def __init__(self, layers: list[Layer]) -> None:
        self._trials_left = dict.fromkeys(layers, TRIALS)
        self._due: set[Layer] = set()
        self._courses: set[frozenset[Hashable]] = set()

    @property
    def is_due(self) -> bool:
        return bool(self._due)

    def start_pass(self) -> None:
        self._due.clear()

    def note(self, layer: Layer) -> bool:
        """Notes that the layer ran, and says whether this pass needs a trial."""
        if self._trials_left[layer]:
            self._due.add(layer)
        return self.is_due

    def is_new(self, course: Iterable[Hashable]) -> bool:
        """Whether no pass has taken this course. Shapes that are equal by chance can change it."""
        known = len(self._courses)
        self._courses.add(frozenset(course))
        return len(self._courses) > known

    def check_rows(
        self,
        rows: int,
        outputs: list[Tensor],
        last_layer_outputs: list[Tensor],
        pull_back: PullBack,
    ) -> None:
        """Clipping row by row bounds a record only if no row of a layer reaches another row of the output."""
        # A model that returns only its loss is tried as far as its last trained layer.
        outputs = _by_record(outputs, rows) or _by_record(last_layer_outputs, rows)
        if rows > 1 and outputs:
            reached = self._reached(rows, outputs, pull_back)
            for layer in self._due:
                self._trials_left[layer] = 0 if layer in reached else max(0, self._trials_left[layer] - 1)

    def check_parts(self, rows: int, layer_outputs: list[Tensor], pull_back: PullBack) -> None:
        """The same between layers. Each gets every trial, since reaching its own output is no evidence."""
        if rows > 1 and (outputs := _by_record(layer_outputs, rows)):
            self._reached(rows, outputs, pull_back)
            for layer in self._due:
                self._trials_left[layer] = max(0, self._trials_left[layer] - 1)
        self._due.clear()

    @staticmethod
    def _reached(rows: int, outputs: list[Tensor], pull_back: PullBack) -> set[Layer]:
        generator = torch.Generator("cpu").manual_seed(0)
        reached = set()
        for silent in _silences(rows, generator):
            cotangents = [torch.randn(x.shape, generator=generator, device="cpu").to(x) for x in outputs]
            for cotangent in cotangents:
                cotangent[silent] = 0
            for call in pull_back(outputs, cotangents):
                if not call.has_rows(rows):  # step() refuses this, if the loss depends on it
                    continue
                for backprop in call.backprops.values():
                    touched = backprop.nan_to_num(0, 0, 0).reshape(rows, -1).ne(0).any(1).cpu()
                    if touched[silent].any():
                        raise NoiseplanError(
                            f"{call.layer.title} affects other records' outputs, so clipping cannot bound a "
                            "record. Keep the batch in the first dimension of every trained layer, and "
                            "remove any sorting, statistics or attention across the batch."
                        )
                    if touched.any():
                        reached.add(call.layer)
        return reached


def _silences(rows: int, generator: torch.Generator) -> list[Tensor]:
    """For each backward pass, the rows that get no gradient.

    A sort can map half of a small batch to itself. So there, each row is silent in its own choice of half the
    passes, and for any two rows some pass silences the one and not the other.
    """
    for passes in range(2, MOST_PASSES + 1):
        if len(choices := list(combinations(range(passes), passes // 2))) >= rows:
            return [torch.tensor([i in own for own in choices[:rows]], device="cpu") for i in range(passes)]
    half = torch.randperm(rows, generator=generator, device="cpu") < rows // 2
    return [half, ~half]


def _by_record(tensors: list[Tensor], rows: int) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.requires_grad and has_rows(tensor, rows)]
