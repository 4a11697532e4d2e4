"""The one validator: what, in a model's structure, private training cannot cover."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, jit, nn, optim
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from noiseplan.errors import NoiseplanError

Objection = Callable[[nn.Module], str | None]
"""From a layer to the rest of a sentence about it, or None if it is fine."""


def has_frozen_statistics(layer: nn.Module) -> bool:
    """Whether it is a BatchNorm or InstanceNorm that only applies the statistics that it came with."""
    return isinstance(layer, _NormBase) and not layer.training and layer.running_mean is not None


def mixes_records(layer: nn.Module) -> str | None:
    if not isinstance(layer, _BatchNorm) or has_frozen_statistics(layer):
        return None
    if layer.running_mean is None:
        return (
            "is a BatchNorm without running statistics, which mixes records in either mode, so clipping "
            "cannot bound one record's influence. Use GroupNorm or LayerNorm."
        )
    return (
        "is a BatchNorm in training mode, which mixes records, so clipping cannot bound one record's "
        "influence. To keep pretrained statistics, call eval() on each BatchNorm layer, and again after any "
        "model.train(). To train from scratch, use GroupNorm or LayerNorm."
    )


def keeps_statistics(layer: nn.Module) -> str | None:
    if not getattr(layer, "track_running_stats", False) or has_frozen_statistics(layer):
        return None
    return (
        "keeps running statistics of the records without noise. Build it with track_running_stats=False, or "
        "keep it in eval mode."
    )


def is_scripted(layer: nn.Module) -> str | None:
    if not isinstance(layer, jit.ScriptModule) or not any(p.requires_grad for p in layer.parameters()):
        return None
    return (
        "is compiled by TorchScript, which hides its layers' inputs, so its gradients cannot be split by "
        "record. Train the nn.Module that it was made from, and script or trace that afterwards."
    )


def cannot_be_recorded(layer: nn.Module) -> str | None:
    if hasattr(layer, "autograd_grad_sample_hooks"):
        return (
            "is already set up for private training. Pass a fresh model, or call to_standard_module() on "
            "the private one first."
        )
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and (layer.max_norm or layer.scale_grad_by_freq):
        return "depends, without noise, on which rows a batch uses. Drop max_norm and scale_grad_by_freq."
    if any(nn.parameter.is_lazy(parameter) for parameter in layer.parameters(recurse=False)):
        return "has no shape yet. Run the model once on public data first."
    return None


OBJECTIONS = (mixes_records, keeps_statistics, is_scripted, cannot_be_recorded)


def check_layers(model: nn.Module, objections: Iterable[Objection] = OBJECTIONS) -> None:
    for name, layer in model.named_modules():
        for objection in objections:
            if reason := objection(layer):
                raise NoiseplanError(f"{describe(name, layer)} {reason}")


def describe(name: str, layer: nn.Module) -> str:
    return f"Layer '{name}' ({type(layer).__name__})" if name else f"The model ({type(layer).__name__})"


def trained_by(optimizer: optim.Optimizer) -> list[Tensor]:
    listed = (p for group in optimizer.param_groups for p in group["params"] if p.requires_grad)
    return list(dict.fromkeys(listed))


def check_owned(model: nn.Module, trained: list[Tensor]) -> None:
    if not trained:
        raise NoiseplanError("Every parameter of the optimizer is frozen, so there is nothing to train.")
    if not set(trained) <= set(model.parameters()):
        raise NoiseplanError(
            "The optimizer holds parameters that are not the model's. Build it on model.parameters()."
        )


def check_covered(model: nn.Module, trained: list[Tensor]) -> None:
    """Every gradient must be one that the optimizer's release replaces."""
    held = set(trained)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter not in held:
            raise NoiseplanError(
                f"Parameter '{name}' requires a gradient but is not in the optimizer. Add it, or freeze it "
                "with requires_grad_(False)."
            )
        if parameter.requires_grad and parameter.is_complex():
            raise NoiseplanError(
                f"Parameter '{name}' is complex. Store its real and imaginary parts instead."
            )


def starting_rate(group: dict[str, Any]) -> float:
    """The rate that a parameter group was given, whatever a warm-up has made of it since."""
    return float(group.get("max_lr", group.get("initial_lr", group.get("lr", 0))) or 0)
