"""Saved designs and tuning that the federated benchmarks share. Tuning scores on public records only."""

import time
from collections.abc import Callable, Sequence
from dataclasses import astuple, replace
from functools import cache
from itertools import product

import numpy as np

import noiseplan as npl
from benchmarks.common.results import FOLDER, saved
from benchmarks.federated.loop import BUDGET, SCHEDULES, Setting, accuracies, design_model, train

SEEDS, TUNING_SEEDS = range(8), range(100, 103)
STEP_SIZES = 2 ** np.arange(-2.5, 2.1, 0.5)
"""The server rate times the clip: how far a cohort that agrees would move the model."""
ROBUST_COHORT = 16
"""Public clients in a simulated round of a robust design, which simulates several models."""
LOCAL_RATES, CLIPS = (0.05, 0.15, 0.5), (0.1, 0.5, 2.5)


def key(setting: Setting) -> str:
    return "-".join(f"{value:.4g}" if isinstance(value, float) else str(value) for value in astuple(setting))


@cache
def designed(
    settings: tuple[Setting, ...], method: str, seed: int = 0, bands: int | None = None
) -> tuple[npl.Plan, float]:
    """A plan for one setting, or a robust plan for several, and the CPU seconds that it took."""
    name = f"federated/plans/{'+'.join(map(key, settings))}-{method}-{seed}-{bands}"
    (FOLDER / name).parent.mkdir(parents=True, exist_ok=True)

    def compute() -> float:
        models = [design_model(setting, seed) for setting in settings]
        options = npl.Options(bands=bands, batch_size=ROBUST_COHORT if models[1:] else None, geometry=False)
        start = time.process_time()
        plan = npl.design(models if models[1:] else models[0], BUDGET, method, seed=seed, options=options)
        seconds = time.process_time() - start
        plan.save(FOLDER / f"{name}.plan")
        return seconds

    seconds = saved(name, compute)
    return npl.Plan.load(FOLDER / f"{name}.plan"), seconds


def uniform(setting: Setting) -> npl.Plan:
    return designed((replace(setting, rate=1.0),), "uniform")[0]


def best_rate(
    name: str,
    setting: Setting,
    plan: npl.Plan | None,
    sizes: Sequence[float] = STEP_SIZES,
    seeds: Sequence[int] = TUNING_SEEDS,
) -> tuple[float, Setting]:
    """The best mean accuracy on the public records, and the setting with the server rate that gave it."""
    rates = [float(size) * (1 - setting.momentum) / setting.clip for size in sizes]

    def compute() -> list[list[float]]:
        return [
            accuracies(train(setting, [(plan, rate) for rate in rates], seed), "public") for seed in seeds
        ]

    scores = np.mean(saved(f"federated/tuning/{name}-{key(setting)}", compute), 0)
    return scores.max(), replace(setting, rate=rates[scores.argmax()])


def best(trials: Sequence[tuple[float, Setting]]) -> Setting:
    return max(trials, key=lambda trial: trial[0])[1]


@cache
def local_setting() -> Setting:
    """The local rate and the clip that suit uniform noise best. Every method then uses them."""
    settings = [
        Setting(local_rate=rate, clip=clip, schedule="linear") for rate, clip in product(LOCAL_RATES, CLIPS)
    ]
    trials = [best_rate("local", one, uniform(one), STEP_SIZES[1:6:2], TUNING_SEEDS[:2]) for one in settings]
    return replace(best(trials), rate=1.0)


def tuned(name: str, setting: Setting, plan_for: Callable[[Setting], npl.Plan | None]) -> Setting:
    """The best schedule and server rate, on the same grid for every method."""
    settings = [replace(setting, schedule=schedule) for schedule in SCHEDULES]
    return best([best_rate(name, one, plan_for(one)) for one in settings])


def as_tuned_for_uniform(setting: Setting) -> Setting:
    """What a design is given: the setting at uniform noise's best rate."""
    setting = replace(setting, rate=1.0)
    return best_rate("uniform", setting, uniform(setting))[1]


def auto(setting: Setting, seed: int = 0) -> npl.Plan:
    return designed((as_tuned_for_uniform(setting),), "auto", seed)[0]
