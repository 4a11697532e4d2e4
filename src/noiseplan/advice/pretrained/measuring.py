"""Measures how far noise in each of a pretrained body's parameters moves the features that it gives."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from noiseplan.simulate.network.functional import ModelCall
from noiseplan.simulate.randomness import seeded

PROBES = 2
TEXTS, TOKENS = 8, 24
IMAGES, MOST_PIXELS = 2, 224
ZIPF_OFFSET = 3


class Measured(NamedTuple):
    sensitivities: dict[Tensor, float]
    """For each parameter that the features depend on: their squared change under noise of deviation 1 in
    its entries, over their own variance. For a language model, the KL divergence of its predictions."""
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
        outputs = ModelCall(transformer if set(trained) <= set(transformer.parameters()) else model)(inputs)
        logits = getattr(outputs, "logits", None)
        if not sizes and transformer.get_output_embeddings() is not None and logits is not None:
            return Measured(_sensitivities(logits, _divergence_probe, trained), sizes)
        return Measured(_sensitivities(features[0], _spread_probe, trained), sizes) if features else None


def _sensitivities(
    outputs: Tensor, probe: Callable[[Tensor], Tensor], trained: list[Tensor]
) -> dict[Tensor, float]:
    """The squared norm of a derivative is the mean of that of its products with random vectors."""
    rows = (outputs.movedim(1, -1) if outputs.ndim == 4 else outputs).flatten(0, -2).float()
    found: dict[Tensor, float] = {}
    for _ in range(PROBES if rows.requires_grad else 0):
        gradients = torch.autograd.grad(
            rows, trained, probe(rows.detach()), retain_graph=True, allow_unused=True
        )
        for parameter, gradient in zip(trained, gradients, strict=True):
            if gradient is not None:
                found[parameter] = found.get(parameter, 0) + float(gradient.float().norm()) ** 2 / PROBES
    return found


def _spread_probe(features: Tensor) -> Tensor:
    return _normal(features) / (features - features.mean(0)).norm()


def _divergence_probe(logits: Tensor) -> Tensor:
    """Its covariance is half the Hessian of the mean KL divergence from these predictions."""
    chances = logits.softmax(1)
    drawn = chances.sqrt() * _normal(logits)
    return (drawn - chances * drawn.sum(1, keepdim=True)) / (2 * len(logits)) ** 0.5


def _normal(like: Tensor) -> Tensor:
    """Drawn on the CPU, so that every device measures the same."""
    return torch.randn(like.shape, device="cpu").to(like)


def _is_quantised(layer: nn.Module) -> bool:
    """In eval mode on a CPU, bitsandbytes repacks such a layer for good, in a form that has no derivative."""
    return any(type(parameter) is not nn.Parameter for parameter in layer.parameters(recurse=False))


@contextmanager
def _measuring(model: nn.Module, device: torch.device) -> Iterator[None]:
    modes = {layer: layer.training for layer in model.modules()}
    # Trainer mixes a bfloat16 body with float32 adapters or heads under autocast.
    is_mixed = len({parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()}) > 1
    try:
        for layer in modes:  # A layer's own eval() may merge its adapter into its weight.
            layer.training = _is_quantised(layer)
        with seeded(device, 0), torch.enable_grad(), torch.autocast(device.type, torch.bfloat16, is_mixed):
            yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode


def made_up(transformer: Any) -> dict[str, Tensor] | None:
    """Arguments on which it behaves about as it does on real ones. None unless it reads texts or images.

    They are drawn from torch's global generator.
    """
    config = transformer.config
    if transformer.main_input_name == "input_ids":
        table = transformer.get_input_embeddings().weight
        length = min(TOKENS, getattr(config, "max_position_embeddings", None) or TOKENS)
        tokens = _tokens(table.detach(), length, getattr(config, "pad_token_id", None))
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        return inputs | ({"decoder_input_ids": tokens.roll(1, 0)} if config.is_encoder_decoder else {})
    first = next((layer for layer in transformer.modules() if isinstance(layer, nn.Conv2d)), None)
    if transformer.main_input_name != "pixel_values" or first is None:
        return None
    size = getattr(config, "image_size", MOST_PIXELS)
    return {"pixel_values": _images(first.in_channels, size).to(first.weight)}


def _tokens(table: Tensor, length: int, padding: int | None) -> Tensor:
    """By Zipf's law. Training pushes all rare tokens one way, so the common ones lie least along the mean."""
    ranks = (table @ table.mean(0)).argsort().argsort().cpu()
    chances = 1 / (ranks + ZIPF_OFFSET)
    if padding is not None:
        chances[padding] = 0
    return torch.multinomial(chances, TEXTS * length, replacement=True).view(TEXTS, -1).to(table.device)


def _images(channels: int, size: int | tuple[int, int]) -> Tensor:
    """Noise with equal contrast at every scale, as photographs have."""
    scales = (torch.randn(IMAGES, channels, 2**power, 2**power, device="cpu") for power in range(8))
    images = torch.stack([functional.interpolate(each, size, mode="bilinear") for each in scales]).sum(0)
    return images / images.std()
