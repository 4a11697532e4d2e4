"""Opacus's module wrapper, with the recorder as its hooks."""

from typing import Any

from opacus import GradSampleModule
from torch import nn

from noiseplan.integrations.opacus._recorder import Recorder


class PlanModule(GradSampleModule):
    """Calls the user's model. `to_standard_module()` removes the hooks and returns that model."""

    def __init__(self, model: nn.Module, loss_reduction: str) -> None:
        # Strict Opacus refuses any buffer in a trained layer; the recorder refuses those that change.
        super().__init__(model, loss_reduction=loss_reduction, strict=False)

    def add_hooks(self, **_: Any) -> None:
        self.recorder = Recorder(self._module)
        self.autograd_grad_sample_hooks = self._module.autograd_grad_sample_hooks = self.recorder.attach()
        self.enable_hooks()

    def enable_hooks(self) -> None:
        self.hooks_enabled = self.recorder.enabled = True

    def disable_hooks(self) -> None:
        self.hooks_enabled = self.recorder.enabled = False
        self.recorder.thaw()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.recorder.clear()
        super().zero_grad(set_to_none)
