"""Tells a pretrained body from the layers that start afresh."""

from typing import Any

from torch import Tensor, nn

from noiseplan.geometry.input_scale import looks_trained
from noiseplan.gradients.operations import is_shard

SAMPLED_WEIGHTS, MOST_ROWS = 5, 4_096


def is_adapter(name: str) -> bool:
    return "lora_" in name


def pretrained_layers(model: nn.Module, names: list[str]) -> set[str]:
    """Which of these Linear or convolution layers are adapters, or pretrained in a Hugging Face model."""
    transformer = transformer_in(model)
    body = set(transformer.base_model.modules()) if transformer else set()

    def is_pretrained(layer: nn.Module) -> bool:
        # A language model's own head lies outside its body.
        return layer in body or _has_learned(layer.get_parameter("weight"), transformer)

    return {x for x in names if is_adapter(x) or (transformer and is_pretrained(model.get_submodule(x)))}


def transformer_in(model: nn.Module) -> Any:
    """The one Hugging Face model that `model` is or holds, if it is pretrained or has LoRA. Else None."""
    found: list[Any] = [layer for layer in model.modules() if hasattr(type(layer), "main_input_name")]
    if not found or not set(found) <= set(found[0].modules()):
        return None
    weights = dict(found[0].base_model.named_parameters())
    matrices = [weight for weight in weights.values() if weight.ndim > 1 and len(weight) > 2]
    sample = matrices[:: max(1, len(matrices) // SAMPLED_WEIGHTS)]
    has_learned = (_has_learned(weight, found[0]) for weight in sample)
    return found[0] if any(map(is_adapter, weights)) or 2 * sum(has_learned) > len(sample) else None


def _has_learned(weight: Tensor, transformer: Any) -> bool:
    """Where it cannot be read, it counts as pretrained if the model was loaded by name."""
    if is_shard(weight) or weight.is_meta:
        return bool(transformer.config.name_or_path)
    return looks_trained(weight[:MOST_ROWS])
