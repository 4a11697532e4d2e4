"""Once a step, updates what torch derives from a layer's weights in every forward pass.

A pass may leave nothing in the model, but these values depend on the weights alone. Spectral norm's power
iteration reads only the weights, but the number of passes can be private: a larger batch has more
physical batches. One record would then change the vectors, and through them the other records' gradients.
"""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils.hooks import RemovableHandle


class DerivedWeights:
    _is_holding = False  # A copy has no state, and iterates as torch does.

    def __init__(self, model: nn.Module) -> None:
        self._norms: list[tuple[nn.Module, Any, int]] = [
            (module, norm, norm.n_power_iterations)
            for module in model.modules()
            for norm in _norms_of(module)
        ]
        self._hooks = [
            (module, hook)
            for module in model.modules()
            for hook in module._forward_pre_hooks.values()
            if isinstance(hook, WeightNorm | SpectralNorm | BasePruningMethod)
        ]
        self._is_holding = True

    def __getstate__(self) -> dict[str, Any]:
        return {"_is_holding": False}

    def attach(self) -> list[RemovableHandle]:
        handles = []
        for module, norm, count in self._norms:
            handles += [
                module.register_forward_pre_hook(partial(self._set_count, norm, 0), prepend=True),
                module.register_forward_hook(partial(self._set_count, norm, count), always_call=True),
            ]
        return handles

    def derives(self, attributes: dict[str, Any], name: str) -> bool:
        """Whether this attribute of a module is a weight that a hook computes."""
        return any(vars(module) is attributes and _name_of(hook) == name for module, hook in self._hooks)

    def advance(self) -> None:
        with torch.no_grad():
            for module, norm, count in self._norms:
                norm.n_power_iterations = count
                if isinstance(norm, SpectralNorm):
                    norm.compute_weight(module, do_power_iteration=True)
                else:
                    was_training, norm.training = norm.training, True
                    module.forward()  # without the hooks
                    norm.training = was_training
            for module, hook in self._hooks:
                if isinstance(hook, SpectralNorm):
                    setattr(module, hook.name, hook.compute_weight(module, do_power_iteration=False))
                else:
                    hook(module, ())

    def _set_count(self, norm: Any, count: int, *_: Any) -> None:
        if self._is_holding:
            norm.n_power_iterations = count


def _name_of(hook: Any) -> str:
    return str(hook._tensor_name if isinstance(hook, BasePruningMethod) else hook.name)


def _norms_of(module: nn.Module) -> list[Any]:
    """torch has two kinds: a parametrization, and an older hook. The norm of a vector needs no iteration."""
    held = (
        module.children() if isinstance(module, ParametrizationList) else module._forward_pre_hooks.values()
    )
    return [
        x for x in held if isinstance(x, _SpectralNorm | SpectralNorm) and hasattr(x, "n_power_iterations")
    ]
