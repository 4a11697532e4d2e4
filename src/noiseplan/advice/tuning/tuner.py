"""`tune`: a learning rate chosen on private data, inside the budget."""

import hashlib
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from noiseplan.advice import rate_search
from noiseplan.advice.learning_rate import reworded
from noiseplan.advice.running.checks import check_agreement, check_options
from noiseplan.advice.running.folder import locked
from noiseplan.advice.running.task import task_of
from noiseplan.advice.tuning.journal import Journal, Result
from noiseplan.advice.tuning.plans import designed
from noiseplan.advice.tuning.trials import Trial, default_score
from noiseplan.arguments import Must, Positive, UserPath, validated
from noiseplan.descriptions.recipe import Recipe
from noiseplan.errors import NoiseplanError
from noiseplan.gradients.validation import starting_rate, trained_by
from noiseplan.options import Options
from noiseplan.privacy.budget import Budget, budget_json
from noiseplan.privacy.certificate import Certificate
from noiseplan.privacy.ledger import all_runs, compose
from noiseplan.privacy.plan import Plan
from noiseplan.progress import meter
from noiseplan.simulate.rehearsal import Score

Trials = Annotated[
    int, Field(ge=2, le=20), Must("an integer of at least 2, and up to 20, as each costs budget")
]
Share = Annotated[
    Positive, Field(lt=1), Must("a number above zero and below 1, to leave some for the final run")
]


@dataclass(frozen=True)
class Tuning:
    """What `tune` found."""

    plan: Plan
    """For the final run. Its `learning_rate` is the tuned one, and its certificate includes the trials."""
    certificate: Certificate
    """For everything: the budget's earlier runs, the trials, their scores, and one run of `plan`."""
    scores: list[tuple[float, float]]
    """Each finished trial's learning rate, restated for the final run, and its noisy score."""


@validated("budget")
def tune(
    recipe: Recipe,
    budget: Budget,
    dataset: Any,
    *,
    folder: UserPath,
    trials: Trials = 5,
    share: Share = 0.2,
    score: Score | None = None,
    options: Options | None = None,
    progress: bool = False,
    **training: Any,
) -> Tuning:
    """Tries a few learning rates in cheap private runs, and returns the plan for the final run.

    Train that plan once, with `make_private(..., scale_lr="advised")`. docs/tuning.md has an example.

    Args:
        recipe: Left untouched: each trial trains a copy.
        budget: The total, for the trials and the final run.
        dataset: The private records, in the form that the recipe's public ones would have.
        folder: Records what is spent. Called again with it, `tune` resumes, and repeats no trial.
        trials: How many rates to try, from 2 to 20.
        share: About how much of the budget, in units of rho, goes to all the trials and their scores.
        score: `score(outputs, targets)` of a batch of one record, from 0 to 1, where higher is better. By
            default it is accuracy under `nn.CrossEntropyLoss` or `nn.NLLLoss`, and else `1 / (1 + loss)`.
        options: As in `design`.
        progress: Shows a bar on stderr.
        training: Passed to `make_private`, such as `num_workers=4`.

    Raises:
        NoiseplanError: If an argument is wrong, or the folder holds another tuning. Nothing is then spent.
    """
    check_agreement(recipe, budget, dataset)
    check_options("tune", training)
    if not starting_rate(recipe.optimizer.param_groups[0]):
        raise NoiseplanError("The first parameter group's learning rate is zero. Give it one to start from.")
    journal, task = Journal(Path(folder), dataset), task_of(recipe, score)
    score = score or default_score(recipe.loss)
    with locked(journal.path, journal.kind), meter(progress) as bar:
        bar.stage("designing")
        plans = journal.plans(
            _arguments(recipe, budget, trials, share),
            lambda: designed(recipe, budget, trials, share, options),
        )
        journal.whole_plan(budget)  # Refuses plans that overspend.
        journal.check_task(task)
        for number in range(1, trials + 1):
            bar.stage(f"trial {number} of {trials}", trials)
            if number > journal.started:  # One that was started and not finished stays spent.
                power = rate_search.next_power(_scores(journal), plans.score_deviation)
                plan = replace(plans.trial, learning_rate=_rate(plans.trial, power))
                trial = Trial(recipe, plan, dataset, score, _seeded(training, number))
                journal.start(number, task)
                try:
                    journal.finish(Result(trial=number, power=power, score=trial.run(plans.score)))
                finally:
                    if not trial.has_spent:
                        journal.take_back(number)
            bar.advance(1)
        scores, final = _scores(journal), journal.whole_plan(budget)
    rate = _rate(final, rate_search.best_power(scores, plans.score_deviation))
    outcome = _outcome(rate, scores, trials, plans.score_deviation)
    final = reworded(replace(final, learning_rate=rate), f"{outcome} Before that:")
    journal.keep(final)
    tried = [(_rate(plans.final, power), value) for power, value in scores.items()]
    return Tuning(final, compose([*budget.spent, final], budget.delta), tried)


def _scores(journal: Journal) -> dict[float, float]:
    return {result.power: result.score for result in journal.results()}


def _outcome(rate: float, scores: dict[float, float], trials: int, deviation: float) -> str:
    count = f"{len(scores)} of {trials} trials finished"
    if len(scores) < 2:
        reason = f"Only {len(scores)} of the {trials} trials finished"
    elif rate_search.all_tie(scores, deviation):
        reason = f"{count}, and their scores tie within their noise (check `score` and `share`)"
    else:
        return f"Its learning rate, {rate:g}, was tuned on private data: {count}."
    warnings.warn(outcome := f"{reason}, so the rate is the untuned one, {rate:g}.", stacklevel=4)
    return outcome


def _rate(plan: Plan, power: float) -> float:
    return float(f"{(plan.learning_rate or 0) * rate_search.STRIDE**power:.3g}")


def _seeded(training: dict[str, Any], number: int) -> dict[str, Any]:
    """Trials that shared their noise would give it away."""
    if (seed := training.get("insecure_seed")) is None:
        return training
    return training | {"insecure_seed": int.from_bytes(hashlib.sha256(f"{seed} {number}".encode()).digest())}


def _arguments(recipe: Recipe, budget: Budget, trials: int, share: float) -> dict[str, Any]:
    """What a resumed tuning must agree on, by the name that an error gives it."""
    return {
        "budget": budget_json(budget),
        "number of earlier runs": len(earlier := all_runs(budget.spent)),
        "list of earlier runs": sorted(run.identity for run in earlier) or None,
        "number of trials": trials,
        "share": share,
        "number of steps": recipe.steps,
        "sampling": recipe.sampling.as_json(),
        "clip": recipe.clip,
        "optimizer": type(recipe.optimizer).__name__,
        "model": [parameter.numel() for parameter in trained_by(recipe.optimizer)],
    }
