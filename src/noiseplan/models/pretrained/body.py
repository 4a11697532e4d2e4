"""Tells a pretrained body from the layers that start afresh."""

from typing import Any

from torch import nn

from noiseplan.gradients.input_scale import looks_trained

SAMPLED_WEIGHTS = 5


def is_adapter(name: str) -> bool:
    return "lora_" in name


def pretrained_layers(model: nn.Module, names: list[str]) -> set[str]:
    """Those of these Linear or convolution layers that are adapters, or in a Hugging Face model's body."""
    transformer = transformer_in(model)
    body = set(transformer.base_model.modules()) if transformer else set()

    def is_pretrained(name: str) -> bool:
        layer = model.get_submodule(name)
        # A language model's own head lies outside its body.
        return layer in body or bool(transformer and looks_trained(layer.get_parameter("weight")))

    return {name for name in names if is_adapter(name) or is_pretrained(name)}


def transformer_in(model: nn.Module) -> Any:
    """The one Hugging Face model that `model` is or holds, if it is pretrained or has LoRA. Else None."""
    found = [layer for layer in model.modules() if hasattr(type(layer), "main_input_name")]
    if not found or not set(found) <= set(found[0].modules()):
        return None
    weights = dict(found[0].base_model.named_parameters())  # type: ignore[union-attr]
    if any(map(is_adapter, weights)):
        return found[0]
    matrices = [weight for weight in weights.values() if weight.ndim == 2 and min(weight.shape) > 2]
    sample = matrices[:: max(1, len(matrices) // SAMPLED_WEIGHTS)]
    return found[0] if 2 * sum(map(looks_trained, sample)) > len(sample) else None
