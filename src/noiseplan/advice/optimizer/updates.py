"""torch.optim's updates as pure, differentiable functions of (paths, size) tensors."""

import torch
from torch import Tensor

from noiseplan.advice.optimizer.hyperparameters import Group

Moments = dict[str, Tensor]
"""A group's optimizer state, under torch.optim's own names."""


def moment_names(group: Group) -> list[str]:
    options, has_momentum = group.options, bool(group.momentum.any())
    by_kind: dict[str, dict[str, object]] = {
        "sgd": {"momentum_buffer": has_momentum},
        "adam": {"exp_avg": True, "exp_avg_sq": True, "max_exp_avg_sq": options.get("amsgrad")},
        "rmsprop": {"square_avg": True, "momentum_buffer": has_momentum, "grad_avg": options.get("centered")},
    }
    return [name for name, is_used in by_kind[group.kind].items() if is_used]


def first_moments(group: Group) -> Moments:
    """The state that the group's updates use, continuing from the user's optimizer if it has stepped."""

    def gather(name: str) -> Tensor:
        pairs = zip(group.parameters, group.states, strict=True)
        found = (torch.zeros_like(like) if state.get(name) is None else state[name] for like, state in pairs)
        return torch.cat([values.detach().reshape(-1) for values in found])

    return {name: gather(name) for name in moment_names(group)}


def advance(
    group: Group, step: int, lr_scale: Tensor, point: Tensor, moments: Moments, gradient: Tensor
) -> tuple[Tensor, Moments]:
    """One update. `lr_scale` is (paths, 1)."""
    rate, decay = float(group.rate[step]), float(group.weight_decay[step])
    if group.options.get("maximize"):
        gradient = -gradient
    if decay and group.decoupled:
        point = point.addcmul(point, lr_scale, value=-rate * decay)
    elif decay:
        gradient = gradient.add(point, alpha=decay)
    direction, changed = _DIRECTIONS[group.kind](group, step, moments, gradient)
    return point.addcmul(direction, lr_scale, value=-rate), moments | changed


def _sgd(group: Group, step: int, moments: Moments, gradient: Tensor) -> tuple[Tensor, Moments]:
    momentum = float(group.momentum[step])
    if not momentum:
        return gradient, {}
    fed = gradient
    if group.options["dampening"] and (step or group.states[0].get("momentum_buffer") is not None):
        fed = gradient * (1 - group.options["dampening"])  # torch starts the buffer undamped.
    buffer = fed.add(moments["momentum_buffer"], alpha=momentum)
    direction = gradient.add(buffer, alpha=momentum) if group.options["nesterov"] else buffer
    return direction, {"momentum_buffer": buffer}


def _adam(group: Group, step: int, moments: Moments, gradient: Tensor) -> tuple[Tensor, Moments]:
    first, second = float(group.momentum[step]), float(group.options["betas"][1])
    count = group.steps_taken + step + 1
    mean = moments["exp_avg"].lerp(gradient, 1 - first)
    square = moments["exp_avg_sq"].lerp(gradient * gradient, 1 - second)
    changed = {"exp_avg": mean, "exp_avg_sq": square}
    if group.options["amsgrad"]:
        square = changed["max_exp_avg_sq"] = torch.maximum(moments["max_exp_avg_sq"], square)
    spread = _root(square / (1 - second**count)) + group.options["eps"]
    return mean / (spread * (1 - first**count)), changed


def _rmsprop(group: Group, step: int, moments: Moments, gradient: Tensor) -> tuple[Tensor, Moments]:
    renewal, momentum = 1 - group.options["alpha"], float(group.momentum[step])
    square = moments["square_avg"].lerp(gradient * gradient, renewal)
    changed = {"square_avg": square}
    if group.options["centered"]:
        changed["grad_avg"] = moments["grad_avg"].lerp(gradient, renewal)
        square = square - changed["grad_avg"] ** 2
    direction = gradient / (_root(square) + group.options["eps"])
    if momentum:
        direction = changed["momentum_buffer"] = direction.add(moments["momentum_buffer"], alpha=momentum)
    return direction, changed


def _root(square: Tensor) -> Tensor:
    """A square root whose derivative stays finite where a gradient is exactly zero."""
    return square.clamp(min=torch.finfo(square.dtype).tiny).sqrt()


_DIRECTIONS = {"sgd": _sgd, "adam": _adam, "rmsprop": _rmsprop}
