"""Does to the noisy gradient what torch would do to a plain one: padding rows, and the user's hooks."""

import torch
from torch import Tensor, nn

from noiseplan.gradients.masks import Hook, kept_by_hooks, padding_rows, through_hooks, users_hooks
from noiseplan.gradients.operations import is_shard
from noiseplan.training.sharding import shards


class Masks:
    """Nothing here reads a record, so whatever it does after the noise is post-processing."""

    def __init__(self, model: nn.Module) -> None:
        self._padding = padding_rows(model)
        self.tables = {layer.weight for layer in model.modules() if isinstance(layer, nn.Embedding)}
        self._not_masks: set[tuple[Hook, ...]] = set()
        self.kept: dict[Tensor, Tensor] = {}
        """For each parameter whose hooks only zero some entries: which they keep in this step."""

    def refresh(self, parameters: list[Tensor]) -> None:
        """Tries the hooks on made-up gradients. Masked entries can then be left out of the clipping too."""
        self.kept = {}
        for parameter in parameters:
            if not is_shard(parameter) and (hooks := users_hooks(parameter)) and hooks not in self._not_masks:
                if (kept := kept_by_hooks(parameter)) is not None and not kept.all():
                    self.kept[parameter] = kept
                else:  # Not tried again: a hook that logs would log the trials.
                    self._not_masks.add(hooks)

    def set_gradient(self, parameter: Tensor, release: Tensor) -> None:
        """The gradient is `release` itself where that is laid out like the parameter, to save a copy."""
        own = shards.local(parameter)
        gradient = release.view(own.shape).detach()
        if _layout(gradient) != _layout(own):
            gradient = torch.empty_like(own).copy_(gradient)
        if parameter in self._padding:
            row = self._padding[parameter] - (shards.first_row(parameter) if is_shard(parameter) else 0)
            if 0 <= row < len(gradient):
                gradient[row] = 0
        if is_shard(parameter):  # FSDP runs no gradient hook of a sharded parameter.
            parameter.grad = shards.like(parameter, gradient)
        elif parameter in self.kept:
            parameter.grad = gradient.masked_fill_(~self.kept[parameter], 0)
        else:
            parameter.grad = through_hooks(parameter, gradient)
        for hook in list((parameter._post_accumulate_grad_hooks or {}).values()):
            hook(parameter)


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.device, tensor.stride()
