"""The advised learning rate: its fit, unseen settings against tuned Opacus, the clip and pretrained weights.

python -m benchmarks.rates.learning_rate [fit | regression | unseen | geometry | clip | pretrained]
"""

import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from scipy.interpolate import CubicSpline

import noiseplan as npl
from benchmarks.common import recipes, training
from benchmarks.common.rates import TUNING_SEED, best_rate
from benchmarks.common.results import interval, print_table, saved
from benchmarks.rates.tasks import FAINT, FITTED, REGRESSIONS, UNSEEN, Setting
from noiseplan.advice.learning_rate import fitted_rate
from noiseplan.advice.optimizer.drift import STRIDE_HARM, USUAL_WIDTH, Motion
from noiseplan.allocate.response import Noise
from noiseplan.descriptions.problem import problem_of

SEEDS = range(8)
warnings.filterwarnings("ignore", "The recipe's learning rate|The noise is so large")


@cache
def plan_of(setting: Setting) -> npl.Plan:
    return npl.design(setting.recipe(1.0), setting.budget)


def harm_at_rate_one(recipe: npl.Recipe, plan: npl.Plan) -> float:
    problem = problem_of(recipe)
    motion: Motion = problem.drift.undecayed.motion(Noise(plan.noise_multipliers, plan.correlation))
    return motion.harm / problem.starting_rate


def planned(setting: Setting, rate: float, seed: int, split: str) -> float:
    """As if `rate` were the advised one, so that the run measures its inputs."""
    recipe = setting.recipe(rate, seed)
    training.train_with_plan(
        recipe, replace(plan_of(setting), learning_rate=rate), setting.split("private"), seed
    )
    return setting.score(recipe.model, split)


def stock(setting: Setting, rate: float, seed: int, split: str) -> float:
    def run() -> float:
        recipe = setting.recipe(rate, seed)
        training.train_with_opacus(recipe, setting.epsilon, setting.split("private"), seed)
        return setting.score(recipe.model, split)

    return saved(f"rate/{setting.name}/opacus_{rate:.3g}_{seed}_{split}", run)


def advised(setting: Setting, seed: int, split: str) -> float:
    return saved(
        f"rate/{setting.name}/advised_{seed}_{split}",
        lambda: planned(setting, plan_of(setting).learning_rate, seed, split),
    )


def curve(name: str, score: Callable[[float, int], float]) -> CubicSpline:
    """The mean score of two seeds against log2(harm / 0.2), at whole powers either side of the best."""
    scores, best = {}, 0
    while True:
        for power in (best - 1, best, best + 1):
            cells = [
                saved(f"rate/{name}/{power}_{seed}", partial(score, 0.2 * 2.0**power, seed))
                for seed in (0, 1)
            ]
            scores[power] = np.mean(cells)
        if best == (best := max(scores, key=scores.get)):
            return CubicSpline(sorted(scores), [scores[power] for power in sorted(scores)])


def top(spline: CubicSpline) -> tuple[float, float]:
    """The best harm, and its score."""
    powers = np.linspace(spline.x[0], spline.x[-1], 200)
    return 0.2 * 2 ** powers[spline(powers).argmax()], float(spline(powers).max())


def fit() -> None:
    def at_harm(setting: Setting, harm: float, seed: int) -> float:
        return planned(
            setting, harm / harm_at_rate_one(setting.recipe(1.0), plan_of(setting)), seed, "validation"
        )

    curves = [curve(setting.name, partial(at_harm, setting)) for setting in FITTED]
    widths = [problem_of(setting.recipe(1.0)).input_width() / USUAL_WIDTH for setting in FITTED]
    harms, rows = (0.15, 0.17, 0.19, 0.21), []
    for power in (0, -0.1, -0.2, -0.3):
        losses = [
            [
                top(each)[1] - each(np.log2(harm * width**power / 0.2))
                for each, width in zip(curves, widths, strict=True)
            ]
            for harm in harms
        ]
        rows.append([power, *(f"{np.mean(lost):.2f}, {np.max(lost):.2f}" for lost in losses)])
    best = [top(each)[0] for each in curves]
    print(
        f"The best harm is from {min(best):.2f} to {max(best):.2f}, with a stride's weight of {STRIDE_HARM}."
    )
    print_table(["Points lost (mean, worst), by the width's power and the harm", *map(str, harms)], rows)


def regression() -> None:
    """What a multiple of the advised rate, or a classifier's rate, loses against the best of them."""
    factors, rows = (0.25, 0.5, 1, 2), []
    for setting in REGRESSIONS:
        plan, recipe = plan_of(setting), replace(setting.recipe(1.0), loss=torch.nn.CrossEntropyLoss())
        classifier = fitted_rate(problem_of(recipe), Noise(plan.noise_multipliers, plan.correlation))
        rates = [*(factor * plan.learning_rate for factor in factors), classifier]
        rows.append([np.mean([validated(setting, rate, seed) for seed in (0, 1)]) for rate in rates])
    lost = np.max(rows, 1, keepdims=True) - rows
    print_table(
        ["Points lost", *(f"Advised x {each}" for each in factors), "A classifier's"],
        [["Mean", *lost.mean(0).round(1)], ["Worst", *lost.max(0).round(1)]],
    )


def validated(setting: Setting, rate: float, seed: int) -> float:
    return saved(
        f"rate/{setting.name}/{rate:.3g}_{seed}", partial(planned, setting, rate, seed, "validation")
    )


def geometry() -> None:
    """What measuring gains where the noise hides all but the strongest directions."""

    def score(setting: Setting, is_shaped: bool, seed: int) -> float:
        plan = plan_of(setting)
        recipe, plan = (
            setting.recipe(plan.learning_rate, seed),
            plan if is_shaped else replace(plan, geometry=None),
        )
        training.train_with_plan(recipe, plan, setting.split("private"), seed)
        return setting.score(recipe.model, "validation")

    rows = []
    for setting in FAINT:
        plain, shaped = (
            np.array([saved(f"rate/{setting.name}/{x}_{k}", partial(score, setting, x, k)) for k in SEEDS])
            for x in (False, True)
        )
        rows.append([setting.data, setting.network, f"{plain.mean():.1f}", interval(shaped - plain, 1, "+")])
    print_table(["Data", "Network", "With no geometry", "Gain"], rows)


def tuned_stock_rate(setting: Setting) -> float:
    """A wide grid first, so that the search cannot stop on a plateau."""
    grid = [float(f"{plan_of(setting).learning_rate:.1g}") * 4.0**power for power in range(-4, 4)]
    start = max(grid, key=lambda rate: stock(setting, rate, TUNING_SEED, "validation"))
    return best_rate(
        lambda rate: np.mean([stock(setting, rate, TUNING_SEED + k, "validation") for k in range(3)]), start
    )


def unseen() -> None:
    rows = []
    for setting in UNSEEN:
        rate = tuned_stock_rate(setting)
        theirs = np.array([stock(setting, rate, seed, "test") for seed in SEEDS])
        ours = np.array([advised(setting, seed, "test") for seed in SEEDS])
        data = setting.data + f" × {setting.scale:g}" * (setting.scale != 1)  # noqa: RUF001
        network = setting.network + ", no bias" * (not setting.bias)
        described = (
            data,
            network + f", {setting.loss}" * (setting.loss != "cross-entropy"),
            setting.optimizer,
            setting.epsilon,
        )
        rows.append(
            [*described, f"{theirs.mean():.1f}", f"{ours.mean():.1f}", interval(ours - theirs, 1, "+")]
        )
    print_table(["Data", "Network", "Optimizer", "Epsilon", "Tuned Opacus", "One run of auto", "Gain"], rows)


def clip() -> None:
    clips, rows = (0.1, 1, 4, 16), []
    for setting in (FITTED[0], FITTED[4], FITTED[7], FITTED[24]):
        scores = [
            np.mean([advised(replace(setting, clip=c), seed, "validation") for seed in range(3)])
            for c in clips
        ]
        rows.append([setting.data, setting.network, setting.optimizer, *(f"{each:.1f}" for each in scores)])
    print_table(["Data", "Network", "Optimizer", *(f"Clip {each}" for each in clips)], rows)


def warm_start(records: int, rate: float, seed: int) -> npl.Recipe:
    """An MLP, first trained without privacy on other records."""
    setting = FITTED[4]
    recipe, other = setting.recipe(rate, seed), replace(setting, records=40_000).split("private")
    optimizer = torch.optim.Adam(recipe.model.parameters(), 3e-3)
    for _ in range(1_000):
        inputs, labels = other[-1 - torch.randint(records, (64,))]
        optimizer.zero_grad()
        recipe.loss(recipe.model(inputs), labels).backward()
        optimizer.step()
    optimizer.zero_grad()
    return recipe


def pretrained_weights() -> None:
    images = [FITTED[4].split(name) for name in ("private", "validation")]
    cases = {
        "An MLP that learned from 200 records": (partial(warm_start, 200), *images),
        "An MLP that learned from 30,000 records": (partial(warm_start, 30_000), *images),
    }
    rows = []
    for name, (build, private, validation) in cases.items():
        plan = npl.design(recipe := build(1.0, 0), npl.Budget(epsilon=2, delta=recipes.DELTA))
        unit = harm_at_rate_one(recipe, plan)

        def score(harm: float, seed: int, run=(build, private, validation, plan, unit)) -> float:
            build, private, validation, plan, unit = run
            training.train_with_plan(recipe := build(harm / unit, seed), plan, private, seed)
            return training.accuracy(recipe.model, validation)

        spline = curve(name.replace(" ", "_"), score)
        rows.append([name, "{:.3f} | {:.1f}".format(*top(spline)), f"{spline(0):.1f}", plan.learning_rate])
    print_table(["Start", "Best harm", "Accuracy there", "At a harm of 0.2", "Advised rate"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (fit, regression, unseen, geometry, clip)}
    parts["pretrained"] = pretrained_weights
    for part in sys.argv[1:] or parts:
        parts[part]()
