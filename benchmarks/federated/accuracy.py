"""Test accuracy of `auto` against uniform DP-FedAvg: 500 label-skewed clients, 50 a round, epsilon 4.

Run `python -m benchmarks.federated.accuracy`. Finished cells are saved, so a stopped run resumes.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

import noiseplan as npl
from benchmarks.common.results import interval, print_table, saved
from benchmarks.federated.cells import (
    SEEDS,
    as_tuned_for_uniform,
    auto,
    designed,
    key,
    local_setting,
    tuned,
    uniform,
)
from benchmarks.federated.loop import Setting, accuracies, train

Planner = Callable[[Setting, int], npl.Plan | None]


def on_test_records(name: str, setting: Setting, planner: Planner, advised: bool = False) -> np.ndarray:
    def compute(seed: int) -> float:
        plan = planner(setting, seed)
        rate = setting.rate * (plan.lr_scale if advised else 1)
        return accuracies(train(setting, [(plan, rate)], seed), "test")[0]

    cell = f"federated/test/{name}-{key(setting)}"
    return np.array([saved(f"{cell}-{seed}", lambda seed=seed: compute(seed)) for seed in SEEDS])


def linearized(setting: Setting, seed: int) -> npl.Plan:
    return designed((as_tuned_for_uniform(setting),), "linearized", seed)[0]


def main() -> None:
    base = local_setting()
    print(f"Local rate {base.local_rate} and clip {base.clip}, chosen for uniform noise.\n")
    arms: dict[str, tuple[Setting, Planner]] = {
        "uniform": (base, lambda setting, seed: uniform(setting)),
        "auto": (base, auto),
        "linearized": (base, linearized),
        "uniform, server momentum": (replace(base, momentum=0.9), lambda setting, seed: uniform(setting)),
        "auto, server momentum": (replace(base, momentum=0.9), auto),
        "uniform, Poisson": (replace(base, poisson=True), lambda setting, seed: uniform(setting)),
        "no noise": (base, lambda setting, seed: None),
    }
    rows, found = [], {}

    def report(name: str, setting: Setting, rate: str, scores: np.ndarray) -> None:
        found[name] = scores
        gain = "" if name == "uniform" else interval(scores - found["uniform"], sign="+")
        rows.append([name, setting.schedule, rate, interval(scores), gain])
        print(*rows[-1], flush=True)

    for name, (start, planner) in arms.items():
        setting = tuned(name, start, lambda setting, planner=planner: planner(setting, 0))
        report(name, setting, f"{setting.rate:.3g}", on_test_records(name, setting, planner))
        if name == "auto":
            given = as_tuned_for_uniform(setting)
            scales = [auto(given, seed).lr_scale for seed in SEEDS]
            rates = f"{given.rate * min(scales):.3g} to {given.rate * max(scales):.3g}"
            report(
                "auto at its lr_scale", given, rates, on_test_records("advised", given, auto, advised=True)
            )
    print()
    print_table(["noise", "schedule", "server rate", "test accuracy", "above uniform"], rows)


if __name__ == "__main__":
    main()
