"""A private copy of the user's model, run as a function of a flat parameter vector."""

import inspect
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.masks import kept_by_hooks, padding_rows, users_hooks
from noiseplan.gradients.rules import rule_for
from noiseplan.simulate.network.copying import copy_of, start_training
from noiseplan.simulate.network.kernels import unfused
from noiseplan.simulate.network.layout import CrossEntropyByFeature, linear_by_feature
from noiseplan.simulate.network.pooling import PoolingByChannel
from noiseplan.simulate.network.unfusing import Unfusing, needs_unfusing

Loss = Callable[..., Tensor]


class Slot(NamedTuple):
    """A place where a trained parameter sits. Tied parameters have several."""

    layer: nn.Module
    name: str
    parameter: int


class Call(NamedTuple):
    """One call of a watched layer. The gradient at `tap`, a zero added to its output, is the output's."""

    layer: nn.Module
    inputs: Tensor
    tap: Tensor


class ModelCall:
    """Calls a model on a batch's inputs: a dict or tuple is unpacked if `forward` takes it that way."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._signature = model, inspect.signature(model.forward)

    def __call__(self, inputs: Any) -> Any:
        if isinstance(inputs, Mapping) and self._accepts(**inputs):
            return self._model(**inputs)
        if isinstance(inputs, tuple | list) and self._accepts(*inputs):
            return self._model(*inputs)
        return self._model(inputs)

    def _accepts(self, /, *arguments: Any, **keywords: Any) -> bool:
        try:
            self._signature.bind(*arguments, **keywords)
        except TypeError:
            return False
        return True


class Network:
    def __init__(self, model: nn.Module, loss: Loss, trained: Sequence[Tensor]) -> None:
        self.module, self._parameters = copy_of((model, list(trained)))
        self.loss = loss
        self.shapes = [parameter.shape for parameter in trained]
        self.sizes = [parameter.numel() for parameter in trained]
        start_training(self.module)
        for layer in self.module.modules():
            if isinstance(layer, nn.Embedding):
                layer.sparse = False  # The flat parameters take dense gradients.
        self.module.requires_grad_(False)
        position = {id(parameter): index for index, parameter in enumerate(self._parameters)}
        self.slots = [
            Slot(layer, name, position[id(parameter)])
            for layer in self.module.modules()
            for name, parameter in layer.named_parameters(recurse=False, remove_duplicate=False)
            if id(parameter) in position
        ]
        self.masks: dict[int, Tensor] = {}
        """For some parameters, by position: the only entries that get a gradient."""
        self._is_recurrent = any(isinstance(layer, nn.RNNBase) for layer in model.modules())
        self._needs_unfusing = any(map(needs_unfusing, model.modules()))
        self._may_pool = trained[0].is_cpu and any(isinstance(layer, nn.Conv2d) for layer in model.modules())
        is_patched = any("forward" in vars(layer) for layer in model.modules())
        self._twins = list(zip(model.modules(), self.module.modules(), strict=True)) if is_patched else []
        self._call = ModelCall(self.module)
        self._watch: tuple[Container[nn.Module], Tensor, list[Call]] | None = None
        self.rules = {slot.layer: rule for slot in self.slots if (rule := rule_for(slot.layer))}
        for layer in self.rules:
            layer.register_forward_hook(self._tap, prepend=True, with_kwargs=True)
            if isinstance(layer, nn.Linear):
                layer.forward = partial(linear_by_feature, layer)  # type: ignore[method-assign]
        self._padding = padding_rows(self.module)

    def moving_entries(self) -> Tensor | None:
        """Which entries of the flat parameters get a gradient and noise, or None if all do."""
        moving = torch.ones_like(self.start(), dtype=torch.bool)
        for index, (part, parameter) in enumerate(zip(self.split(moving), self._parameters, strict=True)):
            if index in self.masks:
                part.copy_(self.masks[index])
            if parameter in self._padding:
                part[self._padding[parameter]] = False
        return None if moving.all() else moving

    def start(self) -> Tensor:
        return torch.cat([parameter.detach().reshape(-1) for parameter in self._parameters])

    def parameters(self) -> list[Tensor]:
        """As they start, and tracked, so that whatever depends on them shows it."""
        return [parameter.detach().requires_grad_() for parameter in self._parameters]

    def split(self, flat: Tensor) -> list[Tensor]:
        """Views of each parameter, keeping the leading axes of `flat`."""
        pieces = zip(flat.split(self.sizes, -1), self.shapes, strict=True)
        return [piece.reshape((*flat.shape[:-1], *shape)) for piece, shape in pieces]

    def outputs(self, parameters: Sequence[Tensor], inputs: Any) -> Any:
        masked = list(parameters)
        for index, mask in self.masks.items():
            masked[index] = masked[index].where(mask, masked[index].detach())
        self.place(masked)
        with self.running():
            return self._call(inputs)

    def place(self, parameters: Sequence[Tensor]) -> None:
        # The copy is ours alone, so nothing needs restoring: a fraction of functional_call's cost.
        for layer, name, index in self.slots:
            layer._parameters[name] = parameters[index]  # type: ignore[assignment]

    @contextmanager
    def running(self) -> Iterator[None]:
        with (
            unfused() if self._is_recurrent and torch.is_grad_enabled() else nullcontext(),
            Unfusing() if self._needs_unfusing else nullcontext(),
            PoolingByChannel() if self._may_pool else nullcontext(),
            self._lending() if self._twins else nullcontext(),
        ):
            yield

    @contextmanager
    def _lending(self) -> Iterator[None]:
        """A replaced `forward` may close over the user's own layers, so for one call they act as ours."""
        held = [(theirs, theirs._parameters, theirs.training) for theirs, _ in self._twins]
        try:
            for theirs, ours in self._twins:
                theirs._parameters, theirs.training = ours._parameters, ours.training
            yield
        finally:
            for theirs, parameters, training in held:
                theirs._parameters, theirs.training = parameters, training

    def batch_loss(self, parameters: Sequence[Tensor], batch: Any) -> Tensor:
        inputs, targets = batch
        outputs = self.outputs(parameters, inputs)
        with CrossEntropyByFeature():
            return self.loss(outputs, targets)

    def loss_at(self, point: Tensor, batch: Any) -> Tensor:
        return self.batch_loss(self.split(point), batch)

    @torch.enable_grad()
    def gradient(self, point: Tensor, batch: Any, scale: int = 1) -> Tensor:
        """Of `scale` times the batch's loss, by plain autograd."""
        leaf = point.detach().requires_grad_()
        return torch.autograd.grad(self.loss_at(leaf, batch).sum() * scale, leaf)[0]

    @contextmanager
    def watching(self, layers: Container[nn.Module], zero: Tensor) -> Iterator[list[Call]]:
        """Collect the calls of `layers`. Their taps are views of `zero`, so they share its vmap axes."""
        calls: list[Call] = []
        self._watch = (layers, zero, calls)
        try:
            yield calls
        finally:
            self._watch = None

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = {layer: layer.training for layer in self.module.modules()}
        fused = torch.backends.mha.get_fastpath_enabled()
        self.module.eval()
        torch.backends.mha.set_fastpath_enabled(False)  # Its kernel has no derivative.
        try:
            yield
        finally:
            torch.backends.mha.set_fastpath_enabled(fused)
            for layer, training in modes.items():
                layer.training = training

    def _tap(self, layer: nn.Module, arguments: Any, keywords: Any, output: Tensor) -> Tensor | None:
        if self._watch is None or layer not in self._watch[0]:
            return None
        _, zero, calls = self._watch
        calls.append(Call(layer, arguments[0] if arguments else keywords["input"], zero.expand(output.shape)))
        return output + calls[-1].tap


def hook_masks(trained: Sequence[Tensor]) -> dict[int, Tensor]:
    """For each parameter whose hooks zero some entries, by its position: the entries that they keep."""
    kept = {index: kept_by_hooks(tensor) for index, tensor in enumerate(trained) if users_hooks(tensor)}
    if any(mask is None for mask in kept.values()):
        raise NoiseplanError(
            "A parameter has a gradient hook that does more than zero some entries, which a design "
            "cannot simulate. To scale a gradient, give its parameter a learning rate of its own; or "
            "design without public data."
        )
    return {index: mask for index, mask in kept.items() if mask is not None and not mask.all()}
