"""Designs for 50 clients a round and 3 local steps, and deploys under other cohorts and local steps.

Run `python -m benchmarks.federated.transfer [HEAT_MAP.png]`. Finished cells are saved, so a run resumes.
"""

import sys
import time
import timeit
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

import noiseplan as npl
from benchmarks.common.results import interval, print_table, saved
from benchmarks.federated.cells import (
    SEEDS,
    STEP_SIZES,
    TUNING_SEEDS,
    as_tuned_for_uniform,
    best_rate,
    designed,
    key,
    local_setting,
    tuned,
    uniform,
)
from benchmarks.federated.loop import CLIENTS, Setting, accuracies, train
from benchmarks.federated.plot import draw

COHORTS, LOCAL_STEPS = (25, 50, 100), (1, 3, 6)
CORNERS = ((25, 1), (100, 6))
PORTABLE_BANDS = CLIENTS // max(COHORTS)


def moved(origin: Setting, cohort: int, local_steps: int) -> Setting:
    return as_tuned_for_uniform(replace(origin, cohort=cohort, local_steps=local_steps))


def portable_designs(origin: Setting) -> dict[str, partial]:
    """Each takes a seed, and gives a plan certified for the origin and its design time."""
    several = (origin, *(moved(origin, *corner) for corner in CORNERS))
    return {
        "transferred": partial(designed, (origin,), "auto"),
        "transferred, 5 bands": partial(designed, (origin,), "auto", bands=PORTABLE_BANDS),
        "robust, 5 bands": partial(designed, several, "auto", bands=PORTABLE_BANDS),
    }


def plans_for(origin: Setting, cell: Setting) -> dict[str, npl.Plan]:
    """Without those that the cell's participation refuses."""
    plans = {"uniform": uniform(cell)}
    for name, design in portable_designs(origin).items():
        try:
            plans[name] = design(0)[0].recalibrated(cell.sampling)
        except npl.NoiseplanError as refusal:
            print(f"{name} at {cell.cohort} a round: {refusal}", file=sys.stderr)
    return plans | {
        "linearized": designed((cell,), "linearized")[0],
        "redesigned": designed((cell,), "auto")[0],
    }


def deploy(cell: Setting, plans: dict[str, npl.Plan]) -> dict[str, dict[str, np.ndarray]]:
    """Accuracy at each plan's own best server rate. Tracking at the cell's rate, which all plans share."""
    rates = [
        best_rate(f"moved-{name}", cell, plan, STEP_SIZES, TUNING_SEEDS[:1])[1].rate
        for name, plan in plans.items()
    ]
    shared = [(plan, cell.rate) for plan in (None, *plans.values())]

    def compute(seed: int) -> dict[str, list[float]]:
        weights = train(cell, [*shared, *zip(plans.values(), rates, strict=True)], seed)
        return {
            "tracking": (weights[1 : len(shared)] - weights[0]).square().sum((1, 2)).tolist(),
            "accuracy": accuracies(weights[len(shared) :], "test"),
        }

    runs = [saved(f"federated/transfer/{key(cell)}-{seed}", partial(compute, seed)) for seed in SEEDS]
    return {
        measure: dict(zip(plans, np.transpose([run[measure] for run in runs]), strict=True))
        for measure in ("accuracy", "tracking")
    }


def print_design_times(origin: Setting, cells: list[Setting]) -> None:
    portable = portable_designs(origin)
    again = partial(portable["transferred"](0)[0].recalibrated, cells[0].sampling)
    rows = [["recalibrated", interval(timeit.repeat(again, time.process_time, number=1, repeat=8), 4)]]
    for name, method in (("linearized", "linearized"), ("redesigned", "auto")):
        seconds = [designed((cell,), method)[1] for cell in cells]
        rows.append(
            [f"{name}, over the cells", f"{interval(seconds, 1)} ({min(seconds):.1f} to {max(seconds):.1f})"]
        )
    rows += [[f"{name}, once", f"{design(0)[1]:.1f}"] for name, design in portable.items()]
    print_table(["design", "CPU seconds"], rows)


def main() -> None:
    origin = as_tuned_for_uniform(tuned("uniform", local_setting(), uniform))
    names = [*portable_designs(origin), "linearized", "redesigned"]
    levels, gains, savings, losses = {}, {}, {}, {}
    for place in product(COHORTS, LOCAL_STEPS):
        cell = moved(origin, *place)
        accuracy, tracking = deploy(cell, plans_for(origin, cell)).values()
        levels[place] = accuracy["uniform"], tracking["uniform"]
        gains[place] = {name: values - accuracy["uniform"] for name, values in accuracy.items()}
        savings[place] = {name: 100 * (1 - values / tracking["uniform"]) for name, values in tracking.items()}
        losses[place] = {name: accuracy["redesigned"] - values for name, values in accuracy.items()}

    def table(title: str, found: dict, columns: list[str], digits: int, level: int | None = None) -> None:
        print(f"{title}\n")
        rows = [
            [
                *place,
                *([] if level is None else [interval(levels[place][level])]),
                *(interval(own[name], digits, "+") if name in own else "refused" for name in columns),
            ]
            for place, own in found.items()
        ]
        print_table(["cohort", "local steps", *([] if level is None else ["uniform"]), *columns], rows)

    table("Test accuracy, in points above uniform noise", gains, names, 2, level=0)
    table("Tracking error, in % below uniform noise's", savings, names, 1, level=1)
    table("What redesigning adds, in points of test accuracy", losses, names[:3], 2)
    if sys.argv[1:]:
        panels = {"test accuracy,\npoints above uniform": gains, "tracking error,\n% below uniform": savings}
        draw(panels, names, Path(sys.argv[1]))
    print_design_times(origin, [moved(origin, *place) for place in gains])


if __name__ == "__main__":
    main()
