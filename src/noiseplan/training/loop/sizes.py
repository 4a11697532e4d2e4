"""Notices another network that learns through the private model from as many rows as the batch has.

A GAN's generator does so when it gets one fake for each record. Its weights then show each batch's size
without noise, and Poisson sampling amplifies privacy only while that is secret.
"""

import warnings
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from noiseplan.errors import NoiseplanError
from noiseplan.privacy.spent.progress import Progress

_SHOWN = (
    "Another network, such as a GAN's generator, learns through the private model from as many rows as the "
    "batch has. That shows each batch's size, {}. Give the generator's step a fixed number of new fakes, and "
    "the private step only detached ones."
)
_NO_CREDIT = "so this run's epsilon takes no credit for secret sampling, and is far above Opacus's"
_NOT_COVERED = "which the plan certifies as secret, so discard that network"


class SizeWatch:
    def __init__(self, progress: Progress, model: nn.Module) -> None:
        self._progress, self._own = progress, set(model.parameters())
        self._matched: set[int] = set()
        self._others: dict[Tensor, int] = {}
        """Parameters outside the model, with their versions when they were first seen."""
        self._has_differed = False

    def see(self, inputs: Iterable[Tensor], rows: int) -> None:
        """`inputs` are those of a call of the model, and `rows` those of the latest batch."""
        progress = self._progress
        if (progress.is_open_ended and len(self._matched) > 1) or not torch.is_grad_enabled():
            return
        sizes = {len(x) for x in inputs if x.ndim and self._trains_another(x)}
        self._matched |= sizes & {rows}
        self._has_differed |= bool(sizes - {rows})
        # A fixed number can equal one size by chance, but not two.
        is_shown = len(self._matched) > 1
        if progress.is_open_ended:
            progress.may_show_sizes = bool(self._matched) and not self._has_differed
            if is_shown:
                progress.note_shown_sizes()
                warnings.warn(_SHOWN.format(_NO_CREDIT), stacklevel=1)
        elif is_shown and any(other._version != first for other, first in self._others.items()):
            raise NoiseplanError(_SHOWN.format(_NOT_COVERED))  # One that never steps shows nothing.

    def _trains_another(self, tensor: Tensor) -> bool:
        waiting, seen = [tensor.grad_fn], set()
        while waiting:
            if (node := waiting.pop()) is None or node in seen:
                continue
            seen.add(node)
            leaf = getattr(node, "variable", None)
            if isinstance(leaf, nn.Parameter) and leaf not in self._own:
                self._others.setdefault(leaf, leaf._version)
                return True
            waiting += [earlier for earlier, _ in node.next_functions]
        return False
