"""`survey` against real training, and `tune` against the advice and against an equal split of the budget.

python -m benchmarks.rates.tuning [survey | tune]
"""

import sys
import tempfile
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from scipy import stats

import noiseplan as npl
from benchmarks.common import training
from benchmarks.common.results import interval, print_table, saved
from benchmarks.rates.learning_rate import advised
from benchmarks.rates.tasks import Setting
from noiseplan.advice.rate_search import STRIDE

# The survey's constant was chosen on the first two.
SURVEYED = [
    Setting("standardised", "relu-32", "momentum", 2, 10_000, 250, 200, decays=True),
    Setting("minilm", "linear", "adam", 1, 10_000, 250, 200),
    Setting("table", "relu-32", "adam", 3, 10_000, 250, 200, decays=True),
    Setting("digits", "relu-100", "sgd", 4, 1_100, 110, 100),
    Setting("fashion", "linear", "momentum", 0.5, 5_000, 250, 200, decays=True),
]
MAX_EPOCHS = 16
POORLY_ADVISED = Setting("dinov2", "linear", "momentum", 2, 10_000, 500, 200, decays=True)
LOGIT_SCALE, TRIALS, SEEDS = 1 / 30, 5, range(5)


def survey() -> None:
    for setting in SURVEYED:
        found = npl.survey(setting.recipe(1.0), setting.budget, max_epochs=MAX_EPOCHS)
        rows = [row for row in found.rows if row.epochs in (1, 4, 16) or row == found.recommended]
        least, table, scores = min(row.noise for row in rows), [], []
        for row in rows:
            run = replace(setting, batch_size=row.batch_size, steps=row.steps)
            scores.append(np.mean([advised(run, seed, "test") for seed in range(2)]))
            mark = "recommended" * (row == found.recommended)
            table.append([row.epochs, row.batch_size, f"{row.noise / least:.2f}", f"{scores[-1]:.1f}", mark])
        agreement = stats.spearmanr([-row.noise for row in rows], scores).statistic
        print(
            f"{setting.name}: rank correlation {agreement:.2f}, from {min(scores):.1f} to {max(scores):.1f}"
        )
        print_table(["Epochs", "Batch", "Noise", "Accuracy", ""], table)


def scaled_recipe(seed: int) -> npl.Recipe:
    """A head whose logits are divided by a temperature, which no design can see."""
    recipe = POORLY_ADVISED.recipe(1.0, seed)
    recipe.model.register_forward_hook(lambda _, inputs, logits: LOGIT_SCALE * logits)
    return recipe


def accuracy_of(plan: npl.Plan, seed: int, split: str = "test") -> float:
    recipe = scaled_recipe(seed)
    recipe.optimizer.param_groups[0].update(lr=plan.learning_rate, initial_lr=plan.learning_rate)
    recipe.scheduler.base_lrs = [plan.learning_rate]
    training.train_with_plan(recipe, plan, POORLY_ADVISED.split("private"), seed)
    return training.accuracy(recipe.model, POORLY_ADVISED.split(split))


@cache
def whole_plan() -> npl.Plan:
    return npl.design(scaled_recipe(0), POORLY_ADVISED.budget)


@cache
def equal_plan() -> npl.Plan:
    """The most that each of TRIALS equal runs may spend, by the ledger."""
    total, epsilon = POORLY_ADVISED.epsilon, POORLY_ADVISED.epsilon / TRIALS**0.5
    for _ in range(3):
        plan = npl.design(scaled_recipe(0), replace(POORLY_ADVISED.budget, epsilon=epsilon))
        epsilon *= total / npl.compose([plan] * TRIALS).epsilon
    return plan


def best_of(plan: npl.Plan, seed: int) -> float:
    """Generous: the grid holds the best rate, and the choice is made for free, on validation records."""
    plans = [
        replace(plan, learning_rate=plan.learning_rate * STRIDE**power) for power in range(-1, TRIALS - 1)
    ]
    return accuracy_of(max(plans, key=lambda each: accuracy_of(each, seed, "validation")), seed)


def tuned(seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        private, budget = POORLY_ADVISED.split("private"), POORLY_ADVISED.budget
        found = npl.tune(scaled_recipe(seed), budget, private, folder=folder, insecure_seed=seed)
    print(f"Seed {seed}: {found.scores}, then {found.plan.learning_rate}", file=sys.stderr)
    return accuracy_of(found.plan, seed)


def tune() -> None:
    ways = {
        "The advice": lambda seed: accuracy_of(whole_plan(), seed),
        "An equal split": lambda seed: best_of(equal_plan(), seed),
        "tune": tuned,
        "Tuning that is not charged": lambda seed: best_of(whole_plan(), seed),
    }
    scores = {
        name: np.array([saved(f"tune/{name.replace(' ', '_')}_{seed}", partial(way, seed)) for seed in SEEDS])
        for name, way in ways.items()
    }
    rows = [
        [name, interval(each, 1), interval(scores["tune"] - each, 1, "+")] for name, each in scores.items()
    ]
    print_table(["The rate is from", "Accuracy", "tune's gain"], rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    parts = {"survey": survey, "tune": tune}
    for part in sys.argv[1:] or parts:
        parts[part]()
