"""`tune`: a learning rate chosen on private data, inside the budget."""

import hashlib
import inspect
import os
import warnings
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.validation import starting_rate, trained_by
from noiseplan.models.recipe import Recipe
from noiseplan.options import Options
from noiseplan.privacy import checks
from noiseplan.privacy.budget import ROUND_OFF_OF_A_SUM, Budget, budget_json, check_budget, share_spent
from noiseplan.privacy.certificate import Certificate
from noiseplan.privacy.ledger import all_runs, compose
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.runs import Run
from noiseplan.progress import meter
from noiseplan.training.make_private import make_private
from noiseplan.tuning import search
from noiseplan.tuning.journal import Journal, Result
from noiseplan.tuning.plans import designed
from noiseplan.tuning.rehearsal import Score
from noiseplan.tuning.trials import Trial, default_score

MAX_TRIALS = 20


@dataclass(frozen=True)
class Tuning:
    """What `tune` found."""

    plan: Plan
    """For the final run. Its `learning_rate` is the tuned one."""
    certificate: Certificate
    """For everything: the budget's earlier runs, the trials, their scores, and one run of `plan`."""
    scores: list[tuple[float, float]]
    """Each finished trial's learning rate, restated for the final run, and its noisy score."""


def tune(
    recipe: Recipe,
    budget: Budget,
    dataset: Any,
    *,
    folder: str | os.PathLike[str],
    trials: int = 5,
    share: float = 0.2,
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
        training: Passed to `make_private`, such as `clipping="ghost"`.

    Raises:
        NoiseplanError: If an argument is wrong, or the folder holds another tuning. Nothing is then spent.
    """
    _check(recipe, budget, folder, trials, share, score, training)
    journal = Journal(folder)
    scores: dict[float, float] = {}
    with journal.locked(), meter(progress) as bar:
        bar.stage("designing")
        plans = journal.plans(
            _request(recipe, budget, trials, share),
            lambda: designed(recipe, budget, trials, share, Options() if options is None else options),
        )
        certificate = compose(
            [*budget.spent, *[plans.trial, plans.score] * trials, plans.final], budget.delta
        )
        if not share_spent(budget, certificate) <= 1 + ROUND_OFF_OF_A_SUM:
            raise NoiseplanError(f"The plans in {folder} spend more than {budget}. Restore what tune wrote.")
        for number in range(1, trials + 1):
            bar.stage(f"trial {number} of {trials}", trials)
            if not journal.is_started(number):  # One that was started and not finished stays spent.
                power = search.next_power(scores, plans.score_deviation)
                plan = replace(plans.trial, learning_rate=_rate(plans.trial, power))
                trial = Trial(
                    recipe, plan, dataset, score or default_score(recipe.loss), _seeded(training, number)
                )
                journal.start(number)
                journal.finish(number, Result(power=power, score=trial.run(plans.score)))
            if result := journal.result(number):
                scores[result.power] = result.score
            bar.advance(1)
    if len(scores) < 2:
        warnings.warn(
            f"Only {len(scores)} of the {trials} trials finished, so the rate is the untuned one.",
            stacklevel=2,
        )
    rate = _rate(plans.final, search.best_power(scores, plans.score_deviation))
    outcome = (
        f"Its learning rate, {rate:g}, was tuned on private data: {len(scores)} of {trials} trials finished."
    )
    notes = plans.final.notes.model_copy(
        update={"verdict": f"{outcome} Before that: {plans.final.notes.verdict}"}
    )
    tried = [(_rate(plans.final, power), value) for power, value in scores.items()]
    return Tuning(replace(plans.final, learning_rate=rate, notes=notes), certificate, tried)


def _rate(plan: Plan, power: float) -> float:
    return float(f"{(plan.learning_rate or 0) * search.STRIDE**power:.3g}")


def _seeded(training: dict[str, Any], number: int) -> dict[str, Any]:
    """Trials that shared their noise would give it away."""
    seed = training.get("insecure_seed")
    if isinstance(seed, bool) or not isinstance(seed, Integral):  # make_private refuses all but None.
        return training
    return training | {"insecure_seed": int.from_bytes(hashlib.sha256(f"{seed} {number}".encode()).digest())}


def _request(recipe: Recipe, budget: Budget, trials: int, share: float) -> dict[str, Any]:
    """What a resumed tuning must agree on, by the name that an error gives it."""
    return {
        "budget": budget_json(budget),
        "number of earlier runs": len(earlier := all_runs(budget.spent)),
        "list of earlier runs": sorted(map(_identity, earlier)) or None,
        "number of trials": trials,
        "share": share,
        "number of steps": recipe.steps,
        "sampling": recipe.sampling.as_json(),
        "clip": recipe.clip,
        "optimizer": type(recipe.optimizer).__name__,
        "model": [parameter.numel() for parameter in trained_by(recipe.optimizer)],
    }


def _identity(run: Run) -> str:
    facts = f"{run.sampling} {run.bands} {run.selection_rho} {run.sigmas.tolist()}"
    return hashlib.sha256(facts.encode()).hexdigest()


def _check(
    recipe: Any, budget: Any, folder: Any, trials: Any, share: Any, score: Any, training: dict[str, Any]
) -> None:
    if not isinstance(recipe, Recipe):
        raise NoiseplanError(f"tune takes a Recipe, and this is a {type(recipe).__name__}.")
    check_budget(budget, recipe.sampling)
    if not isinstance(folder, str | os.PathLike):
        raise NoiseplanError(f"folder must be a path, where tune records what it spends, not {folder!r}.")
    if checks.count("trials", trials, least=2) > MAX_TRIALS:
        raise NoiseplanError(f"trials may be up to {MAX_TRIALS}, and is {trials:,}. Each costs budget.")
    if checks.positive("share", share) >= 1:
        raise NoiseplanError(f"share must be below 1, to leave something for the final run, not {share!r}.")
    if score is not None and not callable(score):
        raise NoiseplanError(f"score must be a function of (outputs, targets), or None, not {score!r}.")
    if not starting_rate(recipe.optimizer.param_groups[0]):
        raise NoiseplanError("The first parameter group's learning rate is zero. Give it one to start from.")
    known = inspect.signature(make_private).parameters
    for name in training:
        if name == "scale_lr" or name not in known or known[name].kind is not inspect.Parameter.KEYWORD_ONLY:
            raise NoiseplanError(
                f"tune takes no {name}=. Its other options are make_private's, less scale_lr."
            )
