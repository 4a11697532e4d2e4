"""Test accuracy at equal certificates: uniform, timed, generic and fitted correlated noise, with no geometry.

    python -m benchmarks.accuracy.plans [PART ...]

Every run is saved, so a stopped benchmark resumes, and parts can run in separate processes. Every
method's learning rate comes from the same search, scored on records that are not the test set.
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


@cache
def mlp(sampling: str, epsilon: float) -> tuple[dict[str, Result], dict[str, npl.Plan]]:
    results, plans, budget = {}, {}, npl.Budget(epsilon=epsilon, delta=DELTA)

    def add(method: str, design: Callable[[], npl.Plan]) -> tuple[str, Trial]:
        name = f"{sampling}-{epsilon}/{method}"
        plans[method] = kept_plan(name, design)
        trial = partial(mlp_trial, sampling, partial(train_with_plan, plan=plans[method]))
        results[method] = tested(name, trial, tuned_rate(name, trial))
        return name, trial

    def designed(method: str, rate: float) -> Callable[[], npl.Plan]:
        recipe = recipes.recipe(recipes.mlp, SAMPLINGS[sampling], rate)
        return lambda: npl.design(recipe, budget, method, options=recipes.PLAIN)

    add("uniform", designed("uniform", 1.0))
    rate = results["uniform"].rate  # Designs start from the recipe as tuned for uniform noise.
    name, trial = add("auto", designed("auto", rate))
    results["advised"] = tested(name, trial, float(f"{rate * plans['auto'].lr_scale:.2g}"))
    if plans["auto"].bands > 1:
        results["fitted"], plans["fitted"] = results["auto"], plans["auto"]
    else:
        add("fitted", designed("correlated", rate))
    add("generic", lambda: generic_plan(plans["uniform"]))
    if epsilon == TIMED_EPSILON:
        add("timed", designed("nonlinear", rate))
    return results, plans


def matching_epsilon(target: float) -> str:
    """Where Opacus's accuracy, interpolated in log epsilon, reaches `target`."""
    means = np.maximum.accumulate([opacus(epsilon).accuracies.mean() for epsilon in OPACUS_EPSILONS])
    if target > means[-1]:
        return f"above {OPACUS_EPSILONS[-1]}"
    return f"{np.exp(np.interp(target, means, np.log(OPACUS_EPSILONS))):.1f}"


def report(plot: Path | None) -> None:
    headline, ablation, rates = [], [], []
    for sampling in SAMPLINGS:
        for epsilon in EPSILONS:
            found, plans = mlp(sampling, epsilon)
            setting, uniform, auto = [sampling, epsilon], found["uniform"], found["auto"]
            headline.append(
                [*setting, opacus(epsilon), uniform, auto, auto.above(uniform), auto.above(opacus(epsilon))]
            )
            parts = [
                found[method].above(uniform) if method in found else ""
                for method in ("timed", "generic", "fitted")
            ]
            bands = f"{plans['generic'].bands}, {plans['fitted'].bands}"
            ablation.append([*setting, *parts, found["fitted"].above(found["generic"]), bands])
            chosen = plans["auto"].notes.method, plans["auto"].lr_scale
            rates.append([*setting, uniform.rate, auto.rate, *chosen, found["advised"].above(uniform)])
    print_table(
        ["Sampling", "Epsilon", "Opacus (Poisson)", "Uniform", "auto", "Over uniform", "Over Opacus"],
        headline,
    )
    print_table(
        ["Sampling", "Epsilon", "Timing", "Generic", "Fitted", "Fitted over generic", "Bands"], ablation
    )
    print_table(
        [
            "Sampling",
            "Epsilon",
            "Uniform's rate",
            "auto's rate",
            "Choice",
            "lr_scale",
            "Over uniform at lr_scale",
        ],
        rates,
    )
    print_table(
        ["Epsilon", "Opacus", "Rate"],
        [[epsilon, opacus(epsilon), opacus(epsilon).rate] for epsilon in OPACUS_EPSILONS],
    )
    print(
        "Opacus matches auto (Poisson, epsilon 2) at epsilon",
        matching_epsilon(mlp("poisson", 2)[0]["auto"].accuracies.mean()),
        "\n",
    )
    if plot:
        curves = {"Opacus, Poisson": {epsilon: opacus(epsilon).accuracies for epsilon in OPACUS_EPSILONS}}
        for label, sampling, method in (
            ("noiseplan, Poisson", "poisson", "auto"),
            ("uniform, fixed order", "fixed", "uniform"),
            ("noiseplan, fixed order", "fixed", "auto"),
        ):
            curves[label] = {epsilon: mlp(sampling, epsilon)[0][method].accuracies for epsilon in EPSILONS}
        draw(curves, plot)


def main() -> None:
    parts = {
        f"{sampling}-{epsilon}": partial(mlp, sampling, epsilon)
        for sampling in SAMPLINGS
        for epsilon in EPSILONS
    }
    parts |= {f"opacus-{epsilon}": partial(opacus, epsilon) for epsilon in OPACUS_EPSILONS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"run only these, and print no tables: {', '.join(parts)}"
    )
    parser.add_argument("--plot", type=Path, help="where to draw accuracy against epsilon")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"unknown parts: {', '.join(unknown)}")
    for name in arguments.parts:
        parts[name]()
        print("finished", name, flush=True)
    if not arguments.parts:
        report(arguments.plot)


if __name__ == "__main__":
    main()
