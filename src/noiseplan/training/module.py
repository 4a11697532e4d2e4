"""Opacus's module wrapper, with the recorder in place of its hooks."""

from collections.abc import Callable, Mapping
from functools import partial
from inspect import ismethod
from typing import Any

import torch
from opacus import GradSampleModule
from torch import nn

from noiseplan.errors import NoiseplanError
from noiseplan.privacy.spent import statement
from noiseplan.privacy.spent.progress import Progress
from noiseplan.training.recorder import Recorder

PREFIX = "_module."
"""Opacus puts this before each key of the model's state."""


class PlanModule(GradSampleModule):
    """Stands in for the user's model: it has that model's attributes and methods, and loads its state.

    `to_standard_module()` removes the hooks and returns that model.
    """

    def __init__(self, model: nn.Module, loss_reduction: str, recorder: Recorder) -> None:
        self.recorder = recorder
        # Strict Opacus refuses any buffer in a trained layer; the recorder refuses those that change.
        super().__init__(model, loss_reduction=loss_reduction, strict=False)
        self.training = model.training
        self._is_built = True

    def __getattr__(self, name: str) -> Any:
        try:
            return nn.Module.__getattr__(self, name)
        except AttributeError:
            # The model's own __deepcopy__ would copy it without this wrapper.
            if name == "_module" or name.startswith("__"):
                raise
        if "." in name and name in (submodules := dict(self._module.named_modules())):
            return submodules[name]
        found = getattr(self._module, name)
        if name == "save_pretrained":
            return partial(_save_pretrained, found, self.recorder.progress)
        return partial(self.recorder.method, found) if ismethod(found) and self.recorder.ticket else found

    def __setattr__(self, name: str, value: Any) -> None:
        """`model.generation_config = ...` must reach the model that reads it."""
        is_own = "_is_built" not in vars(self) or name in vars(self) or hasattr(type(self), name)
        if is_own or name == "_module" or not hasattr(self._module, name):
            super().__setattr__(name, value)
        else:
            setattr(self._module, name, value)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Takes this wrapper's state, or the plain model's."""
        if assign and not (self.recorder.is_copy or self.recorder.is_finished):
            raise NoiseplanError(
                "assign=True would replace the parameters that the optimizer trains, and the model would "
                "never learn. Drop it, or load the state before make_private."
            )
        if any(key.startswith(PREFIX) for key in state_dict):
            return super().load_state_dict(state_dict, strict, assign)
        return self._module.load_state_dict(state_dict, strict, assign)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """The same, when a module that holds this one is loaded."""
        for key in [k for k in state_dict if k.startswith(prefix) and not k.startswith(prefix + PREFIX)]:
            state_dict[prefix + PREFIX + key.removeprefix(prefix)] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *args)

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

    def remove_hooks(self) -> None:
        if not self.recorder.is_copy:
            self.recorder.detach()
        super().remove_hooks()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.recorder.zero_grad(partial(super().zero_grad, set_to_none))


def _save_pretrained(
    save: Callable[..., Any], progress: Progress | None, save_directory: Any, *args: Any, **kwargs: Any
) -> Any:
    """Given the wrapper's state, `save` would write weights that `from_pretrained` does not recognise."""
    if state := kwargs.get("state_dict"):
        kwargs["state_dict"] = {key.removeprefix(PREFIX): value for key, value in state.items()}
    result = save(save_directory, *args, **kwargs)
    if progress:
        statement.save_in(save_directory, progress)
    return result
