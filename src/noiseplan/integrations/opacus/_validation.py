"""Refuses, before training, what a certificate cannot cover."""

from collections.abc import Sized

from opacus.optimizers import DPOptimizer
from torch import nn, optim
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.data import DataLoader, IterableDataset

from noiseplan.errors import NoiseplanError


def dataset_length(dataset: object) -> int:
    if isinstance(dataset, DataLoader):
        raise NoiseplanError("make_private draws the batches itself. Pass loader.dataset, not a DataLoader.")
    indexed = hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset)
    if not indexed or not isinstance(dataset, Sized):
        raise NoiseplanError(
            f"Sampling needs len(dataset) and dataset[index], which {type(dataset).__name__} does not offer. "
            "Pass a map-style Dataset."
        )
    return len(dataset)


def check_model(model: nn.Module) -> None:
    for name, layer in model.named_modules():
        if reason := _objection(layer):
            raise NoiseplanError(f"{describe(name, layer)} {reason}")


def describe(name: str, layer: nn.Module) -> str:
    return f"Layer '{name}' ({type(layer).__name__})" if name else f"The model ({type(layer).__name__})"


def _objection(layer: nn.Module) -> str | None:
    if hasattr(layer, "autograd_grad_sample_hooks"):
        return (
            "is already set up for private training. Pass a fresh model, or call to_standard_module() on "
            "the private one first."
        )
    if isinstance(layer, _BatchNorm):
        return (
            "is a BatchNorm, which mixes records and keeps their statistics without noise. Use GroupNorm or "
            "LayerNorm; opacus.validators.ModuleValidator.fix(model) converts a model."
        )
    if getattr(layer, "track_running_stats", False):
        return "keeps statistics of the records without noise. Build it with track_running_stats=False."
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and (layer.max_norm or layer.scale_grad_by_freq):
        return "depends, without noise, on which rows a batch uses. Drop max_norm and scale_grad_by_freq."
    if isinstance(layer, nn.RNNBase) and any(p.requires_grad for p in layer.parameters()):
        return "has no per-record gradients. Use DPLSTM, DPGRU or DPRNN from opacus.layers."
    if any(nn.parameter.is_lazy(parameter) for parameter in layer.parameters(recurse=False)):
        return "has no shape yet. Run the model once on public data first."
    return None


def trained_parameters(model: nn.Module, optimizer: object) -> list[nn.Parameter]:
    if isinstance(optimizer, DPOptimizer):
        raise NoiseplanError(
            f"{type(optimizer).__name__} clips and adds noise by rules of its own, and adaptive clipping or "
            "a second source of noise is outside the plan. Pass the plain torch optimizer."
        )
    if not isinstance(optimizer, optim.Optimizer) or isinstance(optimizer, optim.LBFGS | optim.SparseAdam):
        raise NoiseplanError(
            "Expected a torch optimizer that takes one dense gradient a step, such as SGD or AdamW, not "
            f"{type(optimizer).__name__}."
        )
    parameters = trainable(optimizer)
    names = {p: name for name, p in model.named_parameters() if p.requires_grad}
    if not parameters or any(p not in names for p in parameters):
        raise NoiseplanError(
            "The optimizer must train this model's parameters and no others. Build it on model.parameters(), "
            "with at least one of them not frozen."
        )
    held = set(parameters)
    for parameter, name in names.items():
        if parameter not in held:
            raise NoiseplanError(
                f"Parameter '{name}' requires a gradient but is not in the optimizer. Add it, or freeze it "
                "with requires_grad_(False)."
            )
        if parameter.is_complex():
            raise NoiseplanError(
                f"Parameter '{name}' is complex. Store its real and imaginary parts instead."
            )
    return parameters


def trainable(optimizer: optim.Optimizer) -> list[nn.Parameter]:
    listed = (p for group in optimizer.param_groups for p in group["params"] if p.requires_grad)
    return list(dict.fromkeys(listed))
