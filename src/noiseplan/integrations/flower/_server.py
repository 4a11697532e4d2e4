"""The global model and its optimizer. They see only noisy gradients."""

import hashlib
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer, SparseAdam
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils._pytree import tree_map_only

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.validation import trained_by
from noiseplan.integrations.flower._arrays import Arrays
from noiseplan.training.rates import scaled_rates

MOST_SAVED_BASE = 2**26
"""Bytes of frozen tensors that are worth writing again in each round."""


class Server:
    def __init__(self, model: nn.Module, optimizer: Optimizer, scheduler: LRScheduler | None) -> None:
        if not isinstance(optimizer, Optimizer) or isinstance(optimizer, LBFGS | SparseAdam):
            raise NoiseplanError(
                f"server_optimizer is a {type(optimizer).__name__}. Pass a torch.optim optimizer that steps "
                "on one dense gradient, such as SGD or Adam."
            )
        if scheduler is not None and (
            not isinstance(scheduler, LRScheduler)
            or isinstance(scheduler, ReduceLROnPlateau)
            or scheduler.optimizer is not optimizer
        ):
            raise NoiseplanError(
                "scheduler must be a fixed torch LR schedule, such as LambdaLR, built on server_optimizer."
            )
        self._model, self.optimizer, self._scheduler = model, optimizer, scheduler
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        if not self.parameters or set(trained_by(optimizer)) != set(self.parameters.values()):
            raise NoiseplanError(
                "server_optimizer must hold exactly the model's trainable parameters. Build it on this "
                "model, and freeze the others with requires_grad_(False)."
            )
        if any(p.dtype not in (torch.float32, torch.float64) for p in self.parameters.values()):
            raise NoiseplanError(
                "The server's trained parameters must be float32 or float64. Call model.float(); clients may "
                "still train in half precision."
            )
        self.arrays = Arrays(model, self.parameters)

    def step(self, gradient: Tensor, lr_scale: float, factors: dict[Tensor, float], *, is_last: bool) -> None:
        parameters = list(self.parameters.values())
        self.optimizer.zero_grad()  # a frozen parameter may still hold a gradient
        for parameter, part in zip(parameters, gradient.split([p.numel() for p in parameters]), strict=True):
            parameter.grad = part.view(parameter.shape).to(parameter, copy=True)
        with scaled_rates(self.optimizer, lr_scale, factors):
            self.optimizer.step()
        self.optimizer.zero_grad()
        if self._scheduler is not None and not is_last:  # a schedule need not reach past the plan
            self._scheduler.step()

    def layout(self) -> list[str]:
        """What must be the same for a saved state, and the noise history's columns, to fit."""
        names = {id(p): name for name, p in self._model.named_parameters()}
        return [
            f"optimizer {type(self.optimizer).__name__}",
            f"scheduler {type(self._scheduler).__name__ if self._scheduler else None}",
            *(f"array {key} {tuple(value.shape)}" for key, value in self._model.state_dict().items()),
            *(f"trained {name} {p.dtype}" for name, p in self.parameters.items()),
            *(f"group {[names.get(id(p)) for p in g['params']]}" for g in self.optimizer.param_groups),
        ]

    def state(self) -> dict[str, Any]:
        left_out = self._unsaved()
        state = {
            "model": {key: value for key, value in self._model.state_dict().items() if key not in left_out},
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self._scheduler.state_dict() if self._scheduler else None,
        }
        # Schedules often compute rates with NumPy, whose numbers torch.load(weights_only=True) refuses.
        return tree_map_only((np.generic, np.ndarray), lambda values: values.tolist(), state)

    def restore(self, state: dict[str, Any], base: str | None) -> None:
        if base and base != self.base:
            raise NoiseplanError(
                "The model's frozen weights are not those that the run started with, and the checkpoint "
                "leaves them out for their size. Load the same base model."
            )
        self._model.load_state_dict(state["model"], strict=not base)
        self.optimizer.load_state_dict(state["optimizer"])
        if self._scheduler is not None:
            self._scheduler.load_state_dict(state["scheduler"])

    def _unsaved(self) -> dict[str, Tensor]:
        """The plain frozen parameters that do not fit. PEFT's copy of a new head is random, so is kept."""
        frozen = {
            key: value.detach()
            for key, value in self._model.state_dict(keep_vars=True).items()
            if type(value) is nn.Parameter and not (value.requires_grad or value.is_meta or value.is_sparse)
        }
        keys = sorted(frozen, key=lambda key: ("original_module." not in key, frozen[key].nbytes))
        totals = accumulate(frozen[key].nbytes for key in keys)
        return {key: frozen[key] for key, total in zip(keys, totals, strict=True) if total > MOST_SAVED_BASE}

    @cached_property
    def base(self) -> str | None:
        """A digest of what a checkpoint leaves out. It reads the whole base, so only a checkpoint asks."""
        frozen, digest = self._unsaved().values(), hashlib.sha256()
        if not frozen:
            return None
        for tensor in frozen:
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()
