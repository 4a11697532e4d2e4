"""Reads a model's `forward` as a chain of stock layers, as if it had been written as a Sequential."""

import copy
import operator
from itertools import pairwise
from typing import Any

import torch
from torch import fx, nn
from torch.nn import functional

LAYERS: dict[Any, type[nn.Module]] = {
    **dict.fromkeys([torch.relu, functional.relu, "relu"], nn.ReLU),
    **dict.fromkeys([torch.tanh, functional.tanh, "tanh"], nn.Tanh),
    **dict.fromkeys([torch.sigmoid, functional.sigmoid, "sigmoid"], nn.Sigmoid),
    functional.softplus: nn.Softplus,
}
"""For each function, or name of a tensor's method, the layer that does the same."""


def chain_of(model: nn.Module) -> list[nn.Module]:
    """Empty if the model does anything but pass its one input through one layer after another."""
    if type(model) is nn.Linear:
        return [model]
    if type(model) is nn.Sequential and not any(any(layer.children()) for layer in model):
        return list(model)
    try:
        graph = fx.Tracer().trace(copy.copy(model))  # Tracing leaves constants on what it traces.
    except Exception:  # The user's code may fail in any way on a symbol, as when it branches on one.
        return []
    nodes = [node for node in graph.nodes if not _reads_shape(node)]
    first, *steps, last = nodes
    is_chain = all(node.args[:1] == (before,) for before, node in pairwise(nodes))
    if not (is_chain and first.op == "placeholder" and last.op == "output"):
        return []
    layers = [_layer_of(node, model) for node in steps]
    return [] if None in layers else layers  # type: ignore[return-value]


def _layer_of(node: fx.Node, model: nn.Module) -> nn.Module | None:
    settings = *node.args[1:], *(value for name, value in node.kwargs.items() if name != "inplace")
    if node.op == "call_module":
        return None if settings else model.get_submodule(str(node.target))
    if node.target in LAYERS:
        return None if settings else LAYERS[node.target]()
    if node.target in (torch.flatten, "flatten"):
        return nn.Flatten() if settings == (1,) and "end_dim" not in node.kwargs else None
    # Before a Linear that is as wide as one record, a reshaping to two axes can only be a flattening.
    return nn.Flatten() if node.target in ("view", "reshape") and len(settings) == 2 else None


def _reads_shape(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return isinstance(node.args[0], fx.Node) and _reads_shape(node.args[0])
    is_size = (node.op, node.target) == ("call_method", "size")
    return is_size or (node.target is getattr and node.args[1] == "shape")


def is_stock(layer: nn.Module) -> bool:
    """Whether it has no hooks, and its `forward` was replaced neither on it nor on torch's class."""
    registry = nn.modules.module
    hooks = layer._forward_pre_hooks, layer._forward_hooks, layer._backward_hooks, layer._backward_pre_hooks
    if any((*hooks, registry._global_forward_hooks, registry._global_forward_pre_hooks)):
        return False
    owner = next(kind for kind in type(layer).__mro__ if "forward" in vars(kind))
    home = getattr(vars(owner)["forward"], "__globals__", {}).get("__name__", "")
    return "forward" not in vars(layer) and (
        home.startswith("torch.") or not owner.__module__.startswith("torch.")
    )
