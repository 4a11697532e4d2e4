"""The torch objects that a Recipe and a Federated both hold: their checks, and the problem they pose."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from noiseplan.advice.optimizer.closed_form import OptimizerAlone, Unmodelled
from noiseplan.advice.optimizer.hyperparameters import check_optimizer, read_groups, why_unmodelled
from noiseplan.descriptions.advisable import input_width, is_regression
from noiseplan.descriptions.problem import Problem
from noiseplan.errors import NoiseplanError
from noiseplan.gradients.validation import check_owned, starting_rate, trained_by

SMALL_MODEL = 1_000_000
"""Parameters, frozen ones included."""


@dataclass(frozen=True)
class Parts:
    """Checked when made. They may change afterwards, so each design makes them again."""

    model: nn.Module
    loss: Callable[..., Tensor]
    optimizer: Optimizer
    scheduler: LRScheduler | None
    is_simulated: bool
    scheduled_steps: int
    """The run that the scheduler was written for. In any other it is stretched."""
    scheduler_period: int = 1

    def __post_init__(self) -> None:
        if not callable(self.loss) or isinstance(self.loss, type):
            raise NoiseplanError(
                "loss must be a function of (outputs, targets), such as nn.CrossEntropyLoss()."
            )
        check_optimizer(self.optimizer, self.scheduler)
        check_owned(self.model, trained := trained_by(self.optimizer))
        kinds = {(tensor.dtype, tensor.device) for tensor in trained}
        if self.is_simulated and (len(kinds) > 1 or trained[0].dtype not in (torch.float32, torch.float64)):
            raise NoiseplanError(
                "A design simulates float32 or float64 parameters of one type on one device, and these are "
                f"{', '.join(sorted(f'{dtype} on {device}' for dtype, device in kinds))}. Design on a "
                "float32 copy; the plan holds for any precision."
            )

    @property
    def trained(self) -> list[Tensor]:
        return trained_by(self.optimizer)

    def problem(
        self, steps: int, simulate: Callable[..., Any], is_mean: Callable[[], bool], **settings: Any
    ) -> Problem:
        """`simulate` takes the optimizer's groups first. It and `is_mean` are used only with public data."""
        self._check_materialized(trained := trained_by(self.optimizer))
        groups, reason = [], why_unmodelled(self.optimizer)
        if not reason:
            read = read_groups(self.optimizer, self.scheduler, self.scheduled_steps, self.scheduler_period)
            groups = [group.stretched(steps) for group in read]
        declares_mean = getattr(self.loss, "keywords", {}).get("reduction") != "sum"
        declares_mean &= getattr(self.loss, "reduction", None) != "sum"
        return Problem(
            steps=steps,
            unsimulated=Unmodelled(reason, steps) if reason else OptimizerAlone(groups),
            simulate=partial(simulate, groups) if self.is_simulated and groups else None,
            trained_bytes=sum(max(4, tensor.element_size()) * tensor.numel() for tensor in trained),
            is_small=sum(each.numel() for each in self.model.parameters()) <= SMALL_MODEL,
            loss_reduction=lambda: "mean" if (is_mean() if self.is_simulated else declares_mean) else "sum",
            starting_rate=starting_rate(self.optimizer.param_groups[0]),
            input_width=partial(input_width, self.model, trained),
            is_regression=is_regression(self.loss),
            **settings,
        )

    def _check_materialized(self, trained: list[Tensor]) -> None:
        needed = set(map(id, trained))
        for name, values in (*self.model.named_parameters(), *self.model.named_buffers()):
            if nn.parameter.is_lazy(values) and (self.is_simulated or id(values) in needed):
                raise NoiseplanError(
                    f"{name!r} belongs to a lazy layer, and has no shape yet. Call the model once on a "
                    "public or made-up batch before designing."
                )
            if self.is_simulated and values.is_meta:
                raise NoiseplanError(f"{name!r} is on the meta device, and has no values. Load the weights.")
