"""A private copy of the user's model, run as a function of a flat parameter vector."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from noiseplan.errors import MODEL_FAILURES, NoiseplanError
from noiseplan.gradients.masks import kept_by_hooks, padding_rows, users_hooks
from noiseplan.simulate.batches import Batch, records_in
from noiseplan.simulate.network.copying import copy_of, start_training
from noiseplan.simulate.network.kernels import Replacing, kernels_for, unfused, without_checkpoints
from noiseplan.simulate.randomness import seeded
from noiseplan.simulate.team import Team, joined

Loss = Callable[..., Tensor]
Measure = Callable[[Batch], Tensor]
"""Runs the network's `call` on a batch, and gives numbers that add up over the records."""


class Slot(NamedTuple):
    """A place where a trained parameter sits. Tied parameters have several."""

    layer: nn.Module
    name: str
    parameter: int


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
    """It runs whole batches, as a federated client does. `Isolated` runs each record alone."""

    def __init__(self, model: nn.Module, loss: Loss, trained: Sequence[Tensor]) -> None:
        self.module, self._parameters = copy_of((model, list(trained)))
        self.call: Callable[[Any], Any] = ModelCall(self.module)
        self.loss = loss
        self.loss_is_mean = True
        """Whether the loss of a whole batch is a mean. A rehearsal finds that out."""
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
        self._kernels = kernels_for(model, trained[0].device)
        is_patched = any("forward" in vars(layer) for layer in model.modules())
        self._twins = list(zip(model.modules(), self.module.modules(), strict=True)) if is_patched else []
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
        with self._running(parameters):
            return self.call(inputs)

    def measured(self, measure: Measure, parameters: Sequence[Tensor], batch: Batch) -> Tensor:
        """With a first axis for what was run apart. Here that is the one batch."""
        with self._running(parameters):
            return measure(batch).unsqueeze(0)

    def total_loss(self, outputs: Any, batch: Batch) -> Tensor:
        """The sum over a batch's records, from the `outputs` for it."""
        return self.loss(outputs, batch[1]).sum() * self.divisor(batch)

    def divisor(self, batch: Batch) -> int:
        """What the loss divides the sum over a batch's records by."""
        return records_in(batch) if self.loss_is_mean else 1

    def batch_loss(self, parameters: Sequence[Tensor], batch: Batch) -> Tensor:
        """As the user's own loop computes it."""
        with self._running(parameters):
            return self.loss(self.call(batch[0]), batch[1])

    @torch.enable_grad()
    def gradient(self, point: Tensor, batch: Batch) -> Tensor:
        """Of the total loss, by plain autograd."""
        leaf = point.detach().requires_grad_()
        return torch.autograd.grad(self.total_loss(self.outputs(self.split(leaf), batch[0]), batch), leaf)[0]

    @contextmanager
    def _running(self, parameters: Sequence[Tensor]) -> Iterator[None]:
        self._place(parameters)
        with (
            unfused() if self._is_recurrent and torch.is_grad_enabled() else nullcontext(),
            Replacing(self._kernels) if self._kernels else nullcontext(),
            self._lending() if self._twins else nullcontext(),
        ):
            yield

    def _place(self, parameters: Sequence[Tensor]) -> None:
        # The copy is ours alone, so nothing needs restoring: a fraction of functional_call's cost.
        for layer, name, index in self.slots:
            layer._parameters[name] = parameters[index]  # type: ignore[assignment]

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


@contextmanager
def shared_network(
    model: nn.Module, loss: Loss, trained: list[Tensor], seed: int = 0, distributed: bool = False
) -> Iterator[tuple[Network, Team]]:
    """A copy of the model to simulate, the same in every process. On exit, torch is as it was found."""
    with (
        joined() if distributed else nullcontext(Team()) as team,
        seeded(trained[0].device, seed),
        torch.enable_grad(),
        sdpa_kernel(SDPBackend.MATH),  # Fused attention has no second derivative.
        without_checkpoints(),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "There is a performance drop")
        network = Network(model, loss, trained)
        if team.size > 1:  # Unseeded processes build different weights; as in DDP, the first one's count.
            weights = {name: values.cpu() for name, values in network.module.state_dict().items()}
            network.module.load_state_dict(team.broadcast(weights))
        yield network, team


@contextmanager
def naming_failures() -> Iterator[None]:
    try:
        yield
    except MODEL_FAILURES as error:
        hint = " (is a label or a token out of range?)" if isinstance(error, IndexError) else ""
        raise NoiseplanError(
            f"loss(model(inputs), targets) fails on a batch of public records{hint}: {error}"
        ) from error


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
