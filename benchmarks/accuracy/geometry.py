"""Test accuracy with no public data: `auto` against tuned stock Opacus, and what each of its parts gives.

    python -m benchmarks.accuracy.geometry [TASK-EPSILON[/METHOD] ...]

Every run is saved, so a stopped benchmark resumes, and parts can run in separate processes. Every method's
rate comes from the same search, scored on records that are not the test set.
"""

import argparse
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

import noiseplan as npl
from benchmarks.accuracy.tasks import TASKS
from benchmarks.common.rates import TUNING_SEED, best_rate, rounded
from benchmarks.common.recipes import DELTA, PLAIN
from benchmarks.common.results import interval, print_table, saved
from benchmarks.common.training import accuracy, train_with_opacus, train_with_plan

DESIGNS = {
    "timing": {"method": "linearized"},
    "plain": {"options": PLAIN},
    "geometry": {"options": npl.Options(bands=1)},
    "auto": {},
}
HEADLINE, BOTH, ABLATION = ("opacus", "auto"), ("opacus", "plain", "auto"), ("opacus", *DESIGNS)
SETTINGS = {
    ("scattering", 3): HEADLINE,
    ("scattering", 1): HEADLINE,
    ("cnn", 1): HEADLINE,
    ("cnn", 3): HEADLINE,
    ("published-cnn", 3): HEADLINE,
    ("relu-sgd", 2): ABLATION,
    ("relu-adam", 2): ABLATION,
    ("dinov2", 1): BOTH,
    ("dinov2", 4): ABLATION,
    ("minilm", 1): BOTH,
    ("minilm", 4): BOTH,
    ("standardised", 2): BOTH,
    ("few-records", 2): BOTH,
    ("few-records", 8): BOTH,
}


@dataclass(frozen=True)
class Arm:
    task: str
    epsilon: float
    method: str

    @cache  # noqa: B019
    def plan(self) -> npl.Plan:
        task, budget = TASKS[self.task], npl.Budget(epsilon=self.epsilon, delta=DELTA)
        plan = npl.design(task.recipe(task.first_rate), budget, **DESIGNS[self.method])
        if self.method == "geometry" and plan.notes.method != "uniform":
            flat = npl.design(task.recipe(task.first_rate), budget, "uniform")
            plan = replace(flat, geometry=plan.geometry)
        return plan

    def score(self, rate: float, seed: int, testing: bool) -> float:
        def train() -> float:
            splits, recipe = TASKS[self.task].splits(), TASKS[self.task].recipe(rate, seed)
            private = splits["private"] if testing else splits.get("tuning", splits["private"])
            if self.method == "opacus":
                train_with_opacus(recipe, self.epsilon, private, seed)
            else:
                train_with_plan(recipe, self.plan(), private, seed)
            return accuracy(recipe.model, splits["test" if testing else "public"])

        run = f"{'test' if testing else 'tune'}-{rate:g}-{seed}"
        return saved(f"geometry/{self.task}-{self.epsilon}/{self.method}/{run}", train)

    def scaled_rate(self, uniform_rate: float) -> float:
        return rounded(uniform_rate * (1 if self.method == "opacus" else self.plan().lr_scale))

    def rate(self) -> float:
        start = self.scaled_rate(TASKS[self.task].first_rate)
        if TASKS[self.task].is_tuned:
            return start
        return best_rate(lambda rate: self.score(rate, TUNING_SEED, testing=False), start)

    def accuracies(self) -> np.ndarray:
        rate = self.rate()
        return np.array([self.score(rate, seed, testing=True) for seed in range(TASKS[self.task].seeds)])


def report(settings: dict[tuple[str, int], tuple[str, ...]]) -> None:
    """Differences are paired by seed, which sets the initial weights."""
    headline, ablation = [], []
    for (task, epsilon), methods in settings.items():
        found = {method: Arm(task, epsilon, method).accuracies() for method in methods}
        stock, auto = Arm(task, epsilon, "opacus"), Arm(task, epsilon, "auto")
        gains = {method: interval(found[method] - found["opacus"], sign="+") for method in methods}
        rates = f"{stock.rate():g}, {auto.rate():g}, {auto.scaled_rate(stock.rate()):g}"
        scores = [interval(found[method]) for method in HEADLINE]
        headline.append([task, epsilon, *scores, gains["auto"], auto.plan().bands, rates])
        if "plain" in found:
            over_plain = interval(found["auto"] - found["plain"], sign="+")
            ablation.append([task, epsilon, *(gains.get(method, "") for method in DESIGNS), over_plain])
    print_table(
        ["Recipe", "Epsilon", "Opacus", "auto", "Gain", "Bands", "Rates: Opacus, best, scaled"], headline
    )
    print_table(["Recipe", "Epsilon", *DESIGNS, "auto over plain"], ablation)


def main() -> None:
    named = {f"{task}-{epsilon}": (task, epsilon) for task, epsilon in SETTINGS}
    arms = {f"{name}/{method}": Arm(*key, method) for name, key in named.items() for method in SETTINGS[key]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"run only these: {', '.join(named)}")
    parts = parser.parse_args().parts or list(named)
    if unknown := set(parts) - {*named, *arms}:
        parser.error(f"unknown parts: {', '.join(unknown)}")
    for part in (part for part in parts if part in arms):
        print(part, arms[part].rate(), interval(arms[part].accuracies()), flush=True)
    if settings := {named[part]: SETTINGS[named[part]] for part in parts if part in named}:
        report(settings)


if __name__ == "__main__":
    main()
