"""What training and federated rounds share: an optimizer that steps on each noisy sum."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from noiseplan.advice.optimizer.hyperparameters import Group
from noiseplan.advice.optimizer.updates import advance, first_moments
from noiseplan.geometry.blocks import Block
from noiseplan.geometry.whitening import Whitening
from noiseplan.simulate.adjoint import State
from noiseplan.simulate.network.functional import Network
from noiseplan.simulate.randomness import Stream, derived_seed


@dataclass(frozen=True)
class Descent(ABC):
    """An optimizer that steps on each release. Subclasses say what is clipped and summed."""

    network: Network
    groups: list[Group]
    clip: float
    batch_size: int
    """The sampling's batch size, which the optimizer divides by."""
    _: KW_ONLY
    draw: int = 0
    lr_scales: tuple[float, ...] = (1.0,)
    """A factor on the learning rate, for all paths or for each."""
    moving: Tensor | None = None
    """The entries that a release reaches, if not all."""
    blocks: Sequence[Block] = ()
    """The layers that a geometry can whiten."""

    @property
    def steps(self) -> int:
        return len(self.groups[0].rate)

    def start(self, paths: int) -> State:
        points = self.network.start().split([group.size for group in self.groups])
        return {
            f"{index}.{name}": values.repeat(paths, 1)
            for index, (group, point) in enumerate(zip(self.groups, points, strict=True))
            for name, values in {"point": point, **first_moments(group)}.items()
        }

    def parameters(self, state: State) -> Tensor:
        points = [state[f"{index}.point"] for index in range(len(self.groups))]
        return points[0] if len(points) == 1 else torch.cat(points, 1)

    @abstractmethod
    def query(self, state: State, step: int) -> Tensor: ...

    @abstractmethod
    def whitened_query(self, whitening: Whitening, state: State, step: int) -> tuple[Tensor, Tensor]:
        """`query` in a geometry, and the summed moments of a step that measures them."""

    def update(self, state: State, release: Tensor, step: int) -> State:
        gradient = release * (self.clip / self.batch_size)
        if self.moving is not None:
            gradient = gradient * self.moving
        parts = gradient.split([group.size for group in self.groups], 1) if self.groups[1:] else [gradient]
        after: State = {}
        for index, (group, part) in enumerate(zip(self.groups, parts, strict=True)):
            prefix = f"{index}."
            moments = {name.removeprefix(prefix): state[name] for name in state if name.startswith(prefix)}
            point, moments = advance(group, step, self._lr_scales, moments.pop("point"), moments, part)
            after |= {prefix + name: values for name, values in {"point": point, **moments}.items()}
        return after

    @cached_property
    def _seed(self) -> int:
        return derived_seed(Stream.BATCHES, self.draw)

    @cached_property
    def _lr_scales(self) -> Tensor:
        return self.groups[0].parameters[0].new_tensor(self.lr_scales).unsqueeze(1)

    @cached_property
    def _device(self) -> torch.device:
        return self.groups[0].parameters[0].device


def summed(pieces: Sequence[Callable[[Tensor], Tensor]], point: Tensor) -> Tensor:
    """Of several pieces, only one has its graph in memory at a time."""
    if len(pieces) == 1:
        return pieces[0](point)
    return sum((_Replayed.apply(piece, point) for piece in pieces), torch.zeros_like(point))


class _Replayed(torch.autograd.Function):
    """Keeps no graph, and computes again to differentiate. Unlike checkpoint, it allows an inner backward."""

    @staticmethod
    def forward(context: Any, function: Callable[[Tensor], Tensor], point: Tensor) -> Tensor:
        context.function = function
        context.save_for_backward(point)
        return function(point.detach())

    @staticmethod
    def backward(context: Any, *pulled: Tensor) -> tuple[None, Tensor]:
        point = context.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            result = context.function(point).requires_grad_()  # It is a constant under a linear loss.
        return None, torch.autograd.grad(result, point, pulled, materialize_grads=True)[0]
