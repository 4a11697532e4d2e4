"""Test accuracy at equal certificates: uniform, timed, generic and fitted correlated noise, with no geometry.

    python -m benchmarks.accuracy.plans [TABLE ...]

Every run is saved, so a stopped benchmark resumes. Every method's learning rate comes from the same
search, scored on records that are not the test set.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np

import noiseplan as npl
from benchmarks.accuracy.plot import draw
from benchmarks.common import recipes
from benchmarks.common.recipes import DELTA, PRIVATE_RECORDS
from benchmarks.common.results import FOLDER, interval, print_table, saved
from benchmarks.common.training import accuracy, train_with_opacus, train_with_plan
from noiseplan.allocate.correlated.banded import Bands, optimise_bands
from noiseplan.allocate.correlated.fitting import ITERATIONS, band_choices, predicted_error
from noiseplan.allocate.correlated.toeplitz import fit_coefficients, power_spectrum
from noiseplan.allocate.spending import Spending
from noiseplan.privacy.strategy import Strategy

SEEDS = 8
SAMPLINGS = {
    "poisson": npl.Poisson(batch_size=500, records=PRIVATE_RECORDS),
    "fixed": npl.FixedOrder(batch_size=500, records=PRIVATE_RECORDS),
}
EPSILONS, OPACUS_EPSILONS = (0.5, 2, 8), (0.5, 2, 4, 8)
SETTINGS = [(sampling, epsilon) for sampling in SAMPLINGS for epsilon in EPSILONS]
TIMED_EPSILON = 2
Trial = Callable[[float, int, bool], float]
"""The accuracy for (rate, seed, whether to score on the test set)."""


@dataclass(frozen=True)
class Result:
    rate: float
    accuracies: np.ndarray

    def __str__(self) -> str:
        return interval(self.accuracies)

    def above(self, other: "Result") -> str:
        """Paired by seed, which sets the initial weights."""
        return interval(self.accuracies - other.accuracies, sign="+")


def run(name: str, trial: Trial, rate: float, seed: int, testing: bool) -> float:
    return saved(
        f"accuracy/{name}/{'test' if testing else 'tune'}-{rate:g}-{seed}", lambda: trial(rate, seed, testing)
    )


def tested(name: str, trial: Trial, rate: float) -> Result:
    return Result(rate, np.array([run(name, trial, rate, seed, True) for seed in range(SEEDS)]))


def tuned_rate(name: str, trial: Trial) -> float:
    """Five rates a factor 3 apart, five more around the best, then the top of a parabola through those."""
    coarse = 0.02 * 3.0 ** np.arange(5)
    best = coarse[np.argmax([run(name, trial, rate, 100, False) for rate in coarse])]
    fine = [float(f"{rate:.2g}") for rate in best * 3 ** np.linspace(-0.8, 0.8, 5)]
    scores = [run(name, trial, rate, 101 + index, False) for index, rate in enumerate(fine)]
    grid = np.geomspace(fine[0], fine[-1], 50)
    return float(f"{grid[np.polyval(np.polyfit(np.log(fine), scores, 2), np.log(grid)).argmax()]:.2g}")


def kept_plan(name: str, design: Callable[[], npl.Plan]) -> npl.Plan:
    path = FOLDER / "accuracy" / name / "plan.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        design().save(path)
    return npl.Plan.load(path)


def generic_plan(uniform: npl.Plan) -> npl.Plan:
    """What peers fit: equal multipliers, and the bands and strategy with the least prefix-sum error."""
    factor, best = np.triu(np.ones((uniform.steps, uniform.steps))), (np.inf, None)
    spending = Spending(uniform.sampling, uniform.budget, uniform.steps, 0.0)
    for bands in band_choices(spending, uniform.steps):
        banded = spending.with_bands(bands)
        coefficients = fit_coefficients(power_spectrum(factor), bands)
        start = Bands(np.repeat(coefficients[:, None], uniform.steps, 1), banded.charges(banded.uniform))
        found = optimise_bands(factor @ factor.T, banded, start, ITERATIONS, timed=False)
        noise = replace(banded.uniform, correlation=Strategy.banded(found.diagonals))
        if (error := predicted_error(factor, noise)) > best[0]:
            break
        best = error, noise
    settings = {name: getattr(uniform, name) for name in ("sampling", "budget", "clip", "notes")}
    return npl.Plan(best[1].multipliers, correlation=best[1].correlation, **settings)


def mlp_trial(sampling: str, train: Callable[..., None], rate: float, seed: int, testing: bool) -> float:
    recipe, data = recipes.recipe(recipes.mlp, SAMPLINGS[sampling], rate, seed), recipes.fashion(pooled=True)
    train(recipe, private=data["private"], seed=seed)
    return accuracy(recipe.model, data["test" if testing else "public"])


@cache
def opacus(epsilon: float) -> Result:
    name, trial = (
        f"opacus-{epsilon}",
        partial(mlp_trial, "poisson", partial(train_with_opacus, epsilon=epsilon)),
    )
    return tested(name, trial, tuned_rate(name, trial))


def designed(sampling: str, epsilon: float, method: str) -> npl.Plan:
    """Designs start from the recipe as tuned for uniform noise."""
    if method == "generic":
        return generic_plan(plan_of(sampling, epsilon, "uniform"))
    rate = 1.0 if method == "uniform" else mlp(sampling, epsilon, "uniform").rate
    recipe, budget = (
        recipes.recipe(recipes.mlp, SAMPLINGS[sampling], rate),
        npl.Budget(epsilon=epsilon, delta=DELTA),
    )
    return npl.design(recipe, budget, method, options=recipes.PLAIN)


@cache
def plan_of(sampling: str, epsilon: float, method: str) -> npl.Plan:
    return kept_plan(f"{sampling}-{epsilon}/{method}", partial(designed, sampling, epsilon, method))


def mlp(sampling: str, epsilon: float, method: str, rate: float | None = None) -> Result:
    """At its own best rate, unless one is given."""
    name, plan = f"{sampling}-{epsilon}/{method}", plan_of(sampling, epsilon, method)
    trial = partial(mlp_trial, sampling, partial(train_with_plan, plan=plan))
    return tested(name, trial, rate or tuned_rate(name, trial))


def matching_epsilon(target: float) -> str:
    """Where Opacus's accuracy, interpolated in log epsilon, reaches `target`."""
    means = np.maximum.accumulate([opacus(epsilon).accuracies.mean() for epsilon in OPACUS_EPSILONS])
    if target > means[-1]:
        return f"above {OPACUS_EPSILONS[-1]}"
    return f"{np.exp(np.interp(target, means, np.log(OPACUS_EPSILONS))):.1f}"


def gains() -> None:
    rows = []
    for setting in SETTINGS:
        uniform, auto, peer = mlp(*setting, "uniform"), mlp(*setting, "auto"), opacus(setting[1])
        rows.append([*setting, peer, uniform, auto, auto.above(uniform), auto.above(peer)])
    print_table(
        ["Sampling", "Epsilon", "Opacus (Poisson)", "Uniform", "auto", "Over uniform", "Over Opacus"], rows
    )
    print_table(
        ["Epsilon", "Opacus", "Rate"],
        [[epsilon, opacus(epsilon), opacus(epsilon).rate] for epsilon in OPACUS_EPSILONS],
    )
    matched = matching_epsilon(mlp("poisson", 2, "auto").accuracies.mean())
    print(f"Opacus matches auto (Poisson, epsilon 2) at epsilon {matched}\n")


def rates() -> None:
    rows = []
    for setting in SETTINGS:
        uniform, plan = mlp(*setting, "uniform"), plan_of(*setting, "auto")
        advised = mlp(*setting, "auto", float(f"{uniform.rate * plan.lr_scale:.2g}"))
        best = uniform.rate, mlp(*setting, "auto").rate
        rows.append([*setting, *best, plan.bands, plan.lr_scale, advised.above(uniform)])
    header = ["Uniform's rate", "auto's rate", "Bands", "lr_scale", "Over uniform at lr_scale"]
    print_table(["Sampling", "Epsilon", *header], rows)


def ablation() -> None:
    rows = []
    for setting in SETTINGS:
        uniform, generic, fitted = (mlp(*setting, method) for method in ("uniform", "generic", "auto"))
        timed = mlp(*setting, "nonlinear").above(uniform) if setting[1] == TIMED_EPSILON else ""
        bands = f"{plan_of(*setting, 'generic').bands}, {plan_of(*setting, 'auto').bands}"
        rows.append(
            [*setting, timed, generic.above(uniform), fitted.above(uniform), fitted.above(generic), bands]
        )
    print_table(["Sampling", "Epsilon", "Timing", "Generic", "auto", "auto over generic", "Bands"], rows)


def plot(path: Path) -> None:
    curves = {"Opacus, Poisson": {epsilon: opacus(epsilon).accuracies for epsilon in OPACUS_EPSILONS}}
    for label, sampling, method in (
        ("noiseplan, Poisson", "poisson", "auto"),
        ("uniform, fixed order", "fixed", "uniform"),
        ("noiseplan, fixed order", "fixed", "auto"),
    ):
        curves[label] = {epsilon: mlp(sampling, epsilon, method).accuracies for epsilon in EPSILONS}
    draw(curves, path)


def main() -> None:
    tables = {table.__name__: table for table in (gains, rates, ablation)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"only these: {', '.join(tables)}")
    parser.add_argument("--plot", type=Path, help="where to draw accuracy against epsilon")
    arguments = parser.parse_args()
    if unknown := set(arguments.tables) - set(tables):
        parser.error(f"unknown tables: {', '.join(unknown)}")
    for name in arguments.tables or tables:
        tables[name]()
    if arguments.plot:
        plot(arguments.plot)


if __name__ == "__main__":
    main()
