"""Entries that private training holds still: those that a gradient hook zeroes, and padding rows."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from noiseplan.dynamics.network import Network
from noiseplan.errors import NoiseplanError


def hook_masks(trained: Sequence[Tensor]) -> dict[int, Tensor]:
    """For each parameter whose hooks zero some entries, by its position: the entries that they keep."""
    masks = {}
    for index, parameter in enumerate(trained):
        # make_private leaves hooks of its own, which must not be called.
        hooks = (parameter._backward_hooks or {}).values()
        if not (users := [hook for hook in hooks if not type(hook).__module__.startswith("noiseplan.")]):
            continue
        trial = torch.full_like(parameter, 0.5)
        for hook in users:
            trial = trial if (changed := hook(trial)) is None else changed
        if not ((trial == 0) | (trial == 0.5)).all():
            raise NoiseplanError(
                "A parameter has a gradient hook that does more than zero some entries, which a design "
                "cannot simulate. To scale a gradient, give its parameter a learning rate of its own; or "
                "design without public data."
            )
        if not trial.all():
            masks[index] = trial != 0
    return masks


def moving_entries(network: Network) -> Tensor | None:
    """Which entries of the flat parameters get a gradient and noise, or None if all do."""
    moving = torch.ones_like(network.start(), dtype=torch.bool)
    for index, part in enumerate(network.split(moving)):
        if index in network.masks:
            part.copy_(network.masks[index])
        # A padding row that is also a row of a tied head does move.
        row, *others = {_padding_row(slot.layer) for slot in network.slots if slot.parameter == index}
        if row is not None and not others:
            part[row] = False
    return None if moving.all() else moving


def _padding_row(layer: nn.Module) -> int | None:
    return layer.padding_idx if isinstance(layer, nn.Embedding | nn.EmbeddingBag) else None
