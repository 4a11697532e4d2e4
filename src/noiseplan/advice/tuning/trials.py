"""Trains one trial and releases its noisy score. Both read private records through `make_private` alone."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from noiseplan.advice.running.loop import Loop, take_step
from noiseplan.advice.running.losses import forgiving
from noiseplan.advice.tuning.plans import SCORE_CLIP
from noiseplan.descriptions.recipe import Recipe
from noiseplan.errors import DivergenceError
from noiseplan.gradients.isolation.isolator import Group, Isolator
from noiseplan.privacy.plan import Plan
from noiseplan.simulate.network.copying import copy_of
from noiseplan.simulate.rehearsal import Score, rehearse
from noiseplan.training.make_private import make_private

_SCORING_OPTIONS = ("collate_fn", "secure", "insecure_seed")


def default_score(loss: Callable[..., Tensor] | None) -> Score:
    def score(outputs: Any, targets: Any) -> Tensor:
        if isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) and not targets.is_floating_point():
            return (outputs.argmax(1) == targets).sum() / (targets != loss.ignore_index).sum()
        return 1 / (1 + forgiving(loss)(outputs, targets))

    return score


class Trial:
    """A copy of the recipe's model, set up to train. Nothing is spent until `run`."""

    def __init__(
        self, recipe: Recipe, plan: Plan, dataset: Any, score: Score, training: dict[str, Any]
    ) -> None:
        self._dataset, self._score = dataset, score
        self._training: dict[str, Any] = {"collate_fn": recipe.collate_fn} | training
        parts = "model", "optimizer", "scheduler", "loss"
        copied = replace(recipe, **copy_of({name: getattr(recipe, name) for name in parts}))
        split = rehearse(
            recipe.model, forgiving(recipe.loss), dataset, self._training["collate_fn"], score
        ).split
        self._model = copied.model
        self._loop = Loop(copied, plan, dataset, split, self._training | {"scale_lr": "advised"})
        self._has_diverged = False

    @property
    def has_spent(self) -> bool:
        return self._has_diverged or self._loop.optimizer.progress.all_attempts() != [(0, 0)]

    def run(self, plan: Plan) -> float:
        """The trained model's mean score, released under `plan`. A rate that diverges scores 0."""
        with warnings.catch_warnings():  # A poor rate is what a trial is there to find.
            warnings.filterwarnings("ignore", "This run carries no signal|The learning rate is 0")
            try:
                self._train()
            except DivergenceError:
                self._has_diverged = True
                return 0.0
            self._model.eval()
            return self._noisy_mean(plan)

    def _train(self) -> None:
        for _ in self._loop.steps():
            pass

    def _noisy_mean(self, plan: Plan) -> float:
        """The gradient of `weight * value` is the value, so one private step of that releases their mean.

        Records are scored one at a time, so that none can change another's score, even by rounding.
        """
        tally = nn.Linear(1, 1, bias=False, device="cpu")
        shared = {name: self._training[name] for name in _SCORING_OPTIONS if name in self._training}
        if shared.get("insecure_seed") is not None:
            shared["insecure_seed"] = ~shared["insecure_seed"]  # The trial's own noise must not come again.
        private, optimizer, loader = make_private(
            plan,
            tally,
            torch.optim.SGD(tally.parameters()),
            self._dataset,
            max_physical_batch_size=1,
            **shared,
        )
        scorer = Isolator(self._model, [], lambda _: None)

        def tallied(record: Any) -> Tensor:
            def score() -> Tensor:
                return torch.as_tensor(self._score(*self._loop.outputs_and_targets(record)))

            with torch.no_grad():
                [outcome] = scorer.run(score, Group(np.zeros(1, np.int64), [], is_opaque=True), "score")
            centred = outcome.output.to(tally.weight).mean().nan_to_num(0).clamp(0, 1) - SCORE_CLIP
            return tally(centred.view(1, 1)).sum()

        for record in loader:
            take_step(private, optimizer, tallied, record)
        return float(tally.weight.grad) + SCORE_CLIP  # type: ignore[arg-type]
