"""Measures how far noise in each of a pretrained body's parameters moves the features that it gives."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from noiseplan.models.pretrained.inputs import made_up
from noiseplan.simulate.network.functional import ModelCall
from noiseplan.simulate.randomness import seeded

PROBES = 2


class Measured(NamedTuple):
    sensitivities: dict[Tensor, float]
    """For each parameter that the features depend on: their squared change under noise of deviation 1 in
    its entries, over their own variance."""
    input_sizes: dict[nn.Module, float]
    """For each of the watched layers that ran, in that order: the root mean square of its input."""


def measure(
    model: nn.Module, transformer: Any, trained: list[Tensor], watched: list[nn.Module]
) -> Measured | None:
    """Runs the model itself, since a copy may not fit, and leaves it as it was. None if no input suits it."""
    features: list[Tensor] = []
    sizes: dict[nn.Module, float] = {}

    def note_size(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        sizes.setdefault(layer, float(inputs[0].detach().float().square().mean().sqrt()))

    with ExitStack() as stack:
        stack.enter_context(_measuring(model, trained[0].device))
        for layer in watched:
            stack.enter_context(layer.register_forward_pre_hook(note_size))
        body = getattr(transformer.base_model, "decoder", transformer.base_model)
        stack.enter_context(body.register_forward_hook(lambda _, __, outputs: features.append(outputs[0])))
        if (inputs := made_up(transformer)) is None:
            return None
        # A wrapper that adds nothing to train may have no forward pass, as under Lightning.
        ModelCall(transformer if set(trained) <= set(transformer.parameters()) else model)(inputs)
        return Measured(_sensitivities(features[0], trained), sizes) if features else None


def _sensitivities(features: Tensor, trained: list[Tensor]) -> dict[Tensor, float]:
    """The mean squared norm of the features' derivative is that of its product with a random vector."""
    rows = (features.movedim(1, -1) if features.ndim == 4 else features).flatten(0, -2).float()
    scaled = rows / (rows.detach() - rows.detach().mean(0)).norm()
    found: dict[Tensor, float] = {}
    for _ in range(PROBES if scaled.requires_grad else 0):
        probe = torch.randn(scaled.shape, device="cpu").to(scaled)
        gradients = torch.autograd.grad(scaled, trained, probe, retain_graph=True, allow_unused=True)
        for parameter, gradient in zip(trained, gradients, strict=True):
            if gradient is not None:
                found[parameter] = found.get(parameter, 0) + float(gradient.float().norm()) ** 2 / PROBES
    return found


@contextmanager
def _measuring(model: nn.Module, device: torch.device) -> Iterator[None]:
    modes = {layer: layer.training for layer in model.modules()}
    # Trainer mixes a bfloat16 body with float32 adapters or heads under autocast.
    is_mixed = len({parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()}) > 1
    try:
        model.eval()
        with seeded(device, 0), torch.enable_grad(), torch.autocast(device.type, torch.bfloat16, is_mixed):
            yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode
