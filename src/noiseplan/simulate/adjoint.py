"""The one simulator and the one adjoint, for any dynamics that is cut where the noise enters."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

SWEEP_EFFORT = 3
"""A step that is taped and pulled back costs about this many plain steps."""

State = dict[str, Tensor]
"""Tensors of shape (paths, size), under names of the dynamics' choosing."""


class Dynamics(Protocol):
    """Both steps are pure: the same state and step give the same result, so a run can be replayed."""

    @property
    def steps(self) -> int: ...

    def start(self, paths: int) -> State: ...

    def query(self, state: State, step: int) -> Tensor:
        """The clipped sum, in units of the clip. Any further columns reach `update` without noise."""

    def update(self, state: State, release: Tensor, step: int) -> State: ...

    def parameters(self, state: State) -> Tensor:
        """The model that a state holds."""


class _Taped(NamedTuple):
    step: int
    before: State
    release: Tensor
    after: State


@dataclass(frozen=True)
class Run:
    dynamics: Dynamics
    paths: int
    noise: Callable[[int], Tensor | float]
    """What is added to the clipped sum at a step."""
    on_step: Callable[[float], None] = lambda effort: None

    def final(self) -> Tensor:
        start = self.dynamics.start(self.paths)
        return self.dynamics.parameters(self._advance(start, range(self.dynamics.steps)))

    def pull_back(
        self, direction: Callable[[Tensor], Tensor], tape_steps: int
    ) -> Iterator[tuple[int, Tensor]]:
        """Last step first: the derivative along `direction(final parameters)` in each release.

        At most `tape_steps` steps keep their autograd graph at once. The rest are replayed from about
        2 sqrt(steps) saved states.
        """
        steps, start = self.dynamics.steps, self.dynamics.start(self.paths)
        strides = [max(tape_steps, math.isqrt(steps) + 1), tape_steps]
        adjoint: State | None = None
        for step, before, release, after in self._reverse(start, range(steps), strides):
            if adjoint is None:
                with torch.enable_grad():
                    final = self.dynamics.parameters(after)
                outputs, weights = [final], [direction(final.detach())]
            else:
                outputs, weights = [after[name] for name in adjoint], list(adjoint.values())
            pulled, *earlier = torch.autograd.grad(
                outputs, [release, *before.values()], weights, materialize_grads=True
            )
            adjoint = dict(zip(before, earlier, strict=True))
            self.on_step(SWEEP_EFFORT)
            yield step, pulled[:, : final.shape[1]]

    def _reverse(self, state: State, steps: range, strides: list[int]) -> Iterator[_Taped]:
        if not strides:
            tape = []
            for step in steps:
                before = {name: values.detach().requires_grad_() for name, values in state.items()}
                with torch.enable_grad():
                    # A release need not depend on the state: a round can be empty, and a loss linear.
                    release = self._release(before, step).requires_grad_()
                    state = self.dynamics.update(before, release, step)
                tape.append(_Taped(step, before, release, state))
            while tape:
                yield tape.pop()
            return
        segments = [steps[start : start + strides[0]] for start in range(0, len(steps), strides[0])]
        saved = [state]
        for segment in segments[:-1]:
            saved.append(self._advance(saved[-1], segment))
        for segment in reversed(segments):
            yield from self._reverse(saved.pop(), segment, strides[1:])

    @torch.no_grad()
    def _advance(self, state: State, steps: range) -> State:
        for step in steps:
            state = self.dynamics.update(state, self._release(state, step), step)
            self.on_step(1)
        return state

    def _release(self, state: State, step: int) -> Tensor:
        return noised(self.dynamics.query(state, step), self.noise(step))


def noised(query: Tensor, noise: Tensor | float) -> Tensor:
    if isinstance(noise, Tensor) and noise.shape[-1] < query.shape[1]:
        noise = torch.nn.functional.pad(noise, (0, query.shape[1] - noise.shape[-1]))
    return query + noise
