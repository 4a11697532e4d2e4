"""Finds how the user wants the model compiled.

Trainer would take a `torch.compile` wrapper for another kind of model, with other labels, columns and keys.
So it gets the model itself, and the function that computes the loss is compiled in the wrapper's place.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from accelerate.utils import DynamoBackend, TorchDynamoPlugin  # type: ignore[import-untyped]
from torch import nn
from torch._dynamo import OptimizedModule
from transformers import TrainingArguments

from noiseplan.errors import NoiseplanError
from noiseplan.integrations._swapping import swapped
from noiseplan.training.sharding.shards import units_of

Compile = Callable[[Callable[..., Any]], Callable[..., Any]]


def unwrapped(model: Any) -> tuple[Any, Compile | None]:
    """The model, and what its wrapper would have compiled it with."""
    if not isinstance(model, OptimizedModule):
        return model, None
    if model in units_of(model):
        raise NoiseplanError("Apply fully_shard to the whole model before torch.compile, not after it.")
    return model._orig_mod, model.dynamo_ctx


def without_wrappers(model: nn.Module) -> AbstractContextManager[None]:
    """Meanwhile, the parts that were compiled one by one have their ordinary names."""
    parts = [(x._modules, *part) for x in model.modules() for part in x._modules.items()]
    return swapped((held, name, x._orig_mod) for held, name, x in parts if isinstance(x, OptimizedModule))


def compiled(loss: Callable[..., Any], args: TrainingArguments, own: Compile | None) -> Callable[..., Any]:
    """As in Trainer, a wrapper's settings come before the arguments, and those before `accelerate config`."""
    if own:
        return own(loss)
    plugin = TorchDynamoPlugin(backend=args.torch_compile_backend, mode=args.torch_compile_mode)
    return loss if plugin.backend == DynamoBackend.NO else torch.compile(loss, **plugin.to_kwargs())
