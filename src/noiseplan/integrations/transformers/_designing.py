"""Designs a trainer's plan from its own arguments, and finds that plan again for a run that resumes.

It is the one module of the integrations that may call `design`. Of the dataset, it reads only the length.
"""

import math
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from noiseplan.advice.learning_rate import advised_rates, reworded
from noiseplan.arguments import Positive, checked
from noiseplan.descriptions.problem import problem_of
from noiseplan.descriptions.recipe import Recipe
from noiseplan.errors import NoiseplanError
from noiseplan.options import Options
from noiseplan.planner import design
from noiseplan.privacy.budget import Budget
from noiseplan.privacy.calibration import calibrate
from noiseplan.privacy.plan import Plan, plan_at
from noiseplan.privacy.sampling import Poisson
from noiseplan.training.batches.units import unit_of
from noiseplan.training.checks.validation import dataset_length
from noiseplan.training.rates import ScaleLr

PLAN_NAME = "trainer_plan.json"
"""Not plan.json, which `noiseplan design` writes by default: the folder may hold one of the user's."""
FEWEST_STEPS = 20
"""No batch is advised that would leave fewer."""
MUCH_MORE_NOISE, NEGLIGIBLE_NOISE = 1.5, 1.15


def budget_of(plan: object, epsilon: float | None, delta: float | None) -> Budget | None:
    """None if the trainer has been given its plan."""
    if plan is not None and (epsilon, delta) != (None, None):
        raise NoiseplanError("A plan has its own epsilon and delta. Give plan=, or else epsilon= and delta=.")
    if plan is None and epsilon is None:
        raise NoiseplanError(
            "The trainer needs a budget. Give it epsilon= and delta=, as in epsilon=3, delta=1e-5, or a "
            "plan= from design or Plan.load."
        )
    return None if plan is not None else Budget(epsilon=epsilon, delta=delta)


@dataclass(frozen=True)
class Order:
    """The run that a script asks for. It is known before the trainer has a model to design for."""

    budget: Budget
    sampling: Poisson
    steps: int
    privacy_unit: Any
    asked: TrainingArguments
    clip: float = 1.0
    """Unless the model gets rates by layer, and a clip with them."""

    @classmethod
    def of(cls, budget: Budget, args: TrainingArguments, dataset: Any) -> "Order":
        records, steps = dataset_length(dataset), args.max_steps
        batch_size = checked("The batch size in args", _batch_size(args), Positive)
        sampling = Poisson(batch_size=min(int(batch_size), records), records=records)
        if steps <= 0:
            epochs = checked("num_train_epochs", args.num_train_epochs, Positive)
            steps = max(1, math.ceil(round(epochs * (records // sampling.batch_size), 6)))
        return cls(budget, sampling, steps, unit_of(dataset)[0], args)

    def designed(self, trainer: Trainer, scale_lr: ScaleLr | None, noise_memory: int) -> Plan:
        """For the optimizer and the scheduler that the trainer will go on to use."""
        trainer.create_optimizer_and_scheduler(self.steps)
        recipe = Recipe(
            trainer.model,
            None,
            trainer.optimizer,
            trainer.lr_scheduler,
            steps=self.steps,
            clip=self.clip,
            sampling=self.sampling,
            privacy_unit=self.privacy_unit,
        )
        is_advised = scale_lr in (None, "advised")
        if is_advised and (tolerances := problem_of(recipe).grounds().tolerances):
            recipe = replace(recipe, clip=tolerances.clip)
        options = Options(noise_memory=max(1, noise_memory), distributed=False)
        with warnings.catch_warnings():
            if is_advised:
                warnings.filterwarnings("ignore", "The recipe's learning rate")
            plan = replace(design(recipe, self.budget, options=options), count_is_public=True)
        return reworded(plan, "It was designed from a trainer's arguments.", rate_is_set=True)

    def saved_in(self, checkpoint: Path) -> Plan:
        if not (file := checkpoint / PLAN_NAME).is_file():
            raise NoiseplanError(
                f"{checkpoint} holds no {PLAN_NAME}, and a run resumes only under the plan that it started "
                "with. Restore that file, or pass that plan as plan= in place of epsilon= and delta=."
            )
        if difference := self._difference(plan := Plan.load(file)):
            raise NoiseplanError(
                f"{checkpoint} is of a run with {difference}. Resume with the budget, the records, the batch "
                "and the length that it started with. Nothing is spent."
            )
        return plan

    def started_in(self, output_dir: str) -> Plan | None:
        """The plan of the folder's latest checkpoint, if this run could resume from that."""
        latest = Path(output_dir).is_dir() and get_last_checkpoint(output_dir)
        plan = plan_at(Path(latest, PLAN_NAME)) if latest else None
        return None if plan is None or self._difference(plan) else plan

    def notice(self, plan: Plan, scale_lr: ScaleLr, replaced: list[str]) -> str:
        """What the plan has made of the script's settings."""
        unit, args = plan.privacy_unit, self.asked
        lines = [
            f"Training privately at {plan.budget}, for {plan.steps:,} steps. The number of {unit}s is taken "
            "as public. These settings change:",
            f"- shuffling: replaced by {plan.sampling.summary(unit)}.",
            f"- max_grad_norm: replaced by clipping each {unit}'s gradient to {plan.clip:g}.",
            *(f"- {line}" for line in (*_rate_change(plan, scale_lr), *replaced)),
        ]
        if _batch_size(args) > self.sampling.records:
            lines.append(f"- the batch of {_batch_size(args):,}: cut to the number of {unit}s.")
        return "\n".join([*lines, *self._larger_batch(plan)])

    def _difference(self, plan: Plan) -> str | None:
        pairs = [
            (plan.budget, self.budget, str),
            (plan.sampling, self.sampling, lambda sampling: sampling.summary(self.privacy_unit)),
            (plan.steps, self.steps, "{:,} steps".format),
        ]
        found = (f"{words(saved)}, not {words(own)}" for saved, own, words in pairs if saved != own)
        return next(found, None)

    def _larger_batch(self, plan: Plan) -> list[str]:
        """Compares independent noise over the same epochs. Bands make up for most of a small batch."""
        if plan.bands > 1:
            return []
        size, args = self.sampling.batch_size, self.asked
        most = min(self.steps // FEWEST_STEPS, self.sampling.records // size)
        noises = {1 << power: self._noise(1 << power) for power in range(most.bit_length())}
        times = min((x for x in noises if noises[x] <= NEGLIGIBLE_NOISE * min(noises.values())), default=1)
        if times == 1 or noises[1] < MUCH_MORE_NOISE * noises[times]:
            return []
        length = f" and max_steps={self.steps // times}" * (args.max_steps > 0)
        return [
            f"Batches of {size:,} need {noises[1] / noises[times]:.1f} times the noise of batches of "
            f"{times * size:,} over the same epochs. For those, set "
            f"gradient_accumulation_steps={times * args.gradient_accumulation_steps}{length}."
        ]

    def _noise(self, times: int) -> float:
        """In the mean of all the run's gradients, with batches that are so many times as large."""
        steps = self.steps // times
        sampling = replace(self.sampling, batch_size=times * self.sampling.batch_size)
        return float(calibrate(np.ones(steps), sampling, self.budget)[0]) / sampling.batch_size / steps**0.5


def _batch_size(args: TrainingArguments) -> int:
    return args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size


def _rate_change(plan: Plan, scale_lr: ScaleLr) -> list[str]:
    if scale_lr == "advised":
        return [f"learning_rate: replaced by {advised_rates(plan)}. To keep yours, pass scale_lr=True."]
    why = " None is advised for this run: trainer.plan.notes.verdict says why." * (not plan.learning_rate)
    if scale_lr and plan.lr_scale != 1:
        return [f"learning_rate: multiplied by {plan.lr_scale:g}, to suit the plan's noise.{why}"]
    return [f"learning_rate: kept.{why}"] if why else []
