"""Runs a rule that a user registered with Opacus, so that a wrong one cannot break the clip.

The norm is taken of whatever the rule returns, so its values cannot exceed the clip. It is given one record
at a time, so it cannot let one record change another's gradient.
"""

from collections.abc import Callable
from typing import Any

import torch
from opacus import GradSampleModule
from torch import Tensor, nn
from torch.func import vmap

from noiseplan.errors import NoiseplanError
from noiseplan.integrations.opacus._calls import Call
from noiseplan.integrations.opacus._replay import agree, run_layer


def registered_rule(module: nn.Module) -> Callable[..., Any] | None:
    return GradSampleModule.GRAD_SAMPLERS.get(type(module))


def is_stock(rule: Callable[..., Any]) -> bool:
    return (getattr(rule, "__module__", None) or "").startswith("opacus.")


def has_custom_rule(call: Call) -> bool:
    """As in Opacus, a rule covers the layer's own parameters and its first output."""
    rule, covered = registered_rule(call.layer.module), set(call.layer.module.parameters(recurse=False))
    is_whole = covered.issuperset(call.layer.parameters.values()) and list(call.backprops) == [0]
    return rule is not None and not is_stock(rule) and is_whole and "forward" not in vars(call.layer.module)


def custom_gradients(call: Call, rows: int) -> dict[Tensor, Tensor]:
    batched, backprops = call.batched(rows), call.backprops[0].to(call.layer.dtype)
    if rows == 1 and backprops.shape[:1] != (1,):
        backprops = backprops[None]

    def record(row: int) -> dict[int, Tensor]:
        return {i: x[row] for i, x in batched.items()}

    def alone(inputs: dict[int, Tensor], backprop: Tensor) -> list[Tensor]:
        return _by_rule(call, inputs, backprop)

    if not call.layer.is_rule_checked:
        call.layer.is_rule_checked = _check_against_autograd(call, record(0), backprops[0])
    try:
        samples = vmap(alone)(batched, backprops)
    except RuntimeError:  # It branches on a value, or calls what vmap cannot map.
        found = [alone(record(row), backprops[row]) for row in range(rows)]
        samples = [torch.stack(each) for each in zip(*found, strict=True)]
    return dict(zip(call.layer.parameters.values(), samples, strict=True))


def _by_rule(call: Call, record: dict[int, Tensor], backprop: Tensor) -> list[Tensor]:
    layer, rule = call.layer, registered_rule(call.layer.module)
    assert rule
    inputs = [
        record[i][None] if i in record else x for i, x in enumerate(call.inputs) if isinstance(x, Tensor)
    ]
    found = rule(layer.module, inputs, backprop[None])
    for name, parameter in layer.parameters.items():
        sample = found.get(parameter) if isinstance(found, dict) else None
        if not isinstance(sample, Tensor) or sample.shape != (1, *parameter.shape):
            raise NoiseplanError(
                f"The rule registered for {type(layer.module).__name__} must return a dict that maps "
                f"layer.{name} to a tensor of shape {(1, *parameter.shape)} when it is given one record."
            )
    return [found[parameter][0] for parameter in layer.parameters.values()]


def _check_against_autograd(call: Call, record: dict[int, Tensor], like: Tensor) -> bool:
    """With a made-up backprop. Returns whether the record gave any evidence."""
    generator = torch.Generator("cpu").manual_seed(0)
    backprop = torch.randn(like.shape, generator=generator, device="cpu").to(like)
    found = _by_rule(call, record, backprop)
    values = {name: p.detach().requires_grad_() for name, p in call.layer.parameters.items()}
    with torch.enable_grad():
        output = run_layer(call, values, {i: x[None] for i, x in record.items()})[0]
        pairing = (output.flatten() * backprop.flatten()).sum()
    expected = torch.autograd.grad(pairing, list(values.values()), materialize_grads=True)
    if not all(gradient.isfinite().all() for gradient in expected):
        return False
    for name, truth, sample in zip(values, expected, found, strict=True):
        if not agree(truth, sample):
            raise NoiseplanError(
                f"{call.layer.title} has a registered rule whose gradient for '{name}' is not autograd's. "
                "Return each record's own gradient, with no division by the batch's size, or drop the rule."
            )
    return any(gradient.any() for gradient in expected)
