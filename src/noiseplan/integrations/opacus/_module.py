"""Opacus's module wrapper, with the recorder as its hooks."""

from functools import partial
from typing import Any

import torch
from opacus import GradSampleModule
from torch import nn

from noiseplan.integrations.opacus._recorder import Recorder
from noiseplan.integrations.opacus._scope import Scope


class PlanModule(GradSampleModule):
    """Calls the user's model. `to_standard_module()` removes the hooks and returns that model."""

    def __init__(self, model: nn.Module, loss_reduction: str, scope: Scope) -> None:
        self.recorder = Recorder(model, scope)
        # Strict Opacus refuses any buffer in a trained layer; the recorder refuses those that change.
        super().__init__(model, loss_reduction=loss_reduction, strict=False)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        run = super().forward
        if torch.compiler.is_compiling() and self.recorder.enabled and self.recorder.ticket:
            run = torch.compiler.disable(run)  # The batch's iterator is gone, so no watch has turned it off.
        return run(*args, **kwargs)

    def add_hooks(self, **_: Any) -> None:
        self.autograd_grad_sample_hooks = self._module.autograd_grad_sample_hooks = self.recorder.attach()
        self.enable_hooks()

    def enable_hooks(self) -> None:
        self.hooks_enabled = self.recorder.enabled = True

    def disable_hooks(self) -> None:
        self.hooks_enabled = self.recorder.enabled = False
        self.recorder.thaw()

    def remove_hooks(self) -> None:
        if not self.recorder.is_copy:
            self.recorder.scope.finish()
        super().remove_hooks()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.recorder.zero_grad(partial(super().zero_grad, set_to_none))
