"""What `fit` was given: the checks on it, and the recipe that it makes."""

from dataclasses import dataclass
from typing import Any, Literal

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from noiseplan.advice.fitting import defaults
from noiseplan.advice.running.losses import Loss
from noiseplan.advice.running.task import task_of
from noiseplan.descriptions.recipe import Recipe
from noiseplan.errors import NoiseplanError
from noiseplan.gradients.validation import trained_by
from noiseplan.options import Options
from noiseplan.privacy.budget import Budget, budget_json, share_spent
from noiseplan.privacy.ledger import compose
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.sampling import Poisson
from noiseplan.privacy.sampling.base import FromRecords
from noiseplan.privacy.spent.progress import amount
from noiseplan.tables.columns import Missing
from noiseplan.training.batches.units import unit_of
from noiseplan.training.checks.validation import dataset_length
from noiseplan.training.state.checkpoint import checksum

_DECIDES = {"plan": ("sampling", "batch_size", "epochs", "clip", "standardise"), "sampling": ("batch_size",)}


@dataclass(frozen=True, kw_only=True)
class Given:
    model: nn.Module
    loss: Loss | None
    budget: Budget
    standardise: bool | None
    missing: Missing
    sampling: FromRecords | None
    batch_size: int | None
    epochs: int | None
    clip: float | None
    optimizer: Optimizer | None
    scheduler: LRScheduler | None
    learning_rate: float | Literal["advised"] | None
    plan: Plan | None
    options: Options | None
    training: dict[str, Any]

    def __post_init__(self) -> None:
        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            raise NoiseplanError("The model has no trainable parameter. Unfreeze some.")
        for one, others in _DECIDES.items():
            if getattr(self, one) and (both := [name for name in others if getattr(self, name)]):
                raise NoiseplanError(f"{one}= already decides {both[0]}=. Give one of the two.")
        if self.optimizer is not None and isinstance(self.learning_rate, float):
            raise NoiseplanError("optimizer= already has a learning rate. Leave learning_rate= out.")
        if self.optimizer is None and (self.plan or self.scheduler):
            raise NoiseplanError(f"A {'plan' if self.plan else 'scheduler'} needs its optimizer= too.")
        spent = self.plan and compose([self.plan], self.budget.delta)
        if spent and share_spent(self.budget, spent) > 1:
            raise NoiseplanError(f"The plan spends {amount(spent)}, over the budget of {self.budget}.")

    @property
    def has_a_rate(self) -> bool:
        return self.learning_rate != "advised" and (self.learning_rate or self.optimizer) is not None

    def recipe(self, dataset: Any, *, is_deep: bool, usual_clip: float = 1.0) -> Recipe:
        """With defaults for whatever is not given."""
        optimizer = self.optimizer or defaults.optimizer_for(self.model, is_deep=is_deep)
        if isinstance(self.learning_rate, float):
            for group in optimizer.param_groups:
                group["lr"] = self.learning_rate
        run = self._extent(dataset_length(dataset), is_deep, usual_clip)
        run.update(collate_fn=self.training.get("collate_fn"), privacy_unit=unit_of(dataset)[0])
        recipe = Recipe(self.model, self.loss, optimizer, self.scheduler, **run)
        return recipe if self.optimizer else defaults.scheduled(recipe)

    def _extent(self, length: int, is_deep: bool, usual_clip: float) -> dict[str, Any]:
        if self.plan:
            return {"steps": self.plan.steps, "clip": self.plan.clip, "sampling": self.plan.sampling}
        batch_size = self.batch_size or defaults.batch_size_for(length)
        sampling = self.sampling or Poisson(batch_size=batch_size, records=length)
        epochs = self.epochs or defaults.epochs_for(sampling.records, is_deep=is_deep)
        return {"epochs": epochs, "clip": self.clip or usual_clip, "sampling": sampling}

    def arguments(self, recipe: Recipe) -> dict[str, Any]:
        """What a run that resumes must agree on, by the name that an error gives it."""
        plain, task = ("standardise", "missing", "epochs", "clip", "learning_rate"), task_of(recipe, None)
        layers = [type(layer).__name__ for layer in self.model.modules()]
        frozen = [parameter for parameter in self.model.parameters() if not parameter.requires_grad]
        optimizer = [type(self.optimizer).__name__, task["optimizer"], task["scheduler"]]
        return {name: getattr(self, name) for name in plain} | {
            "budget": budget_json(self.budget),
            "batch_size": self.batch_size,
            "sampling": self.sampling and self.sampling.as_json(),
            "plan": self.plan and [self.plan.fingerprint, len(self.plan.earlier)],
            "model": [layers, [list(each.shape) for each in trained_by(recipe.optimizer)]],
            "set of frozen weights": checksum({"frozen": frozen}),
            "loss": task["loss"],
            "optimizer": self.optimizer and optimizer,
        }
