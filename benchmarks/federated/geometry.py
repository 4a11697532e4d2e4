"""What a geometry gains in federated rounds, and what one untuned run with no clip given loses.

Run `python -m benchmarks.federated.geometry [DATA ...]`. Finished cells are saved, so a stopped run resumes.
Tuning scores on the public records. Each tested run goes through `PlanStrategy` and `NamedClientApp`.
"""

import sys
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from benchmarks.common.results import interval, print_table, saved
from benchmarks.federated.cells import SEEDS, TUNING_SEEDS
from benchmarks.federated.deployed import deploy
from benchmarks.federated.loop import SCHEDULES
from benchmarks.federated.tasks import Task, train

TASKS = [
    Task("raw"),
    Task("standardised"),
    Task("raw", optimizer="momentum", local_rate=0.6),
    Task("standardised", optimizer="momentum"),
    # Not among the rate's fitted tasks, though each of these two showed a fault that was then mended.
    Task("minilm", epsilon=8, rounds=40, local_batch=10, local_rate=4.8),
    Task("mnist", "relu-100", "adam", 8, clients=300, cohort=60, rounds=30, local_batch=5),
    # Nothing was chosen on this one.
    Task("digits", "gelu-80-40", "momentum", 8, clients=220, cohort=55, rounds=32, local_batch=5),
]
GEOMETRIES = {"none": "no geometry", "private": "no public data", "public": "public inputs"}
FIRST_CLIP = 0.05
FINALISTS, FINAL_SEEDS = 8, range(103, 111)


def score(task: Task, rate: float, seed: int) -> float:
    name = f"federated/geometry/{task.name}-{rate:.4g}-public-{seed}"
    return saved(name, lambda: task.accuracy(train(task, rate, seed), "public"))


def tuned(task: Task) -> tuple[Task, float]:
    """Climbs to a fixed clip, local rate, schedule and server rate that no single change improves.

    The best of many close trials is mostly the luckiest, so the leaders then meet on fresh seeds.
    """
    tried: dict[tuple[Task, float], float] = {}

    def at_best_rate(task: Task, power: int) -> tuple[float, Task, int]:
        def mean(power: int) -> float:
            trial = task, rate_at(task, power)
            return tried.setdefault(trial, np.mean([score(*trial, seed) for seed in TUNING_SEEDS]))

        while (better := max((power, power - 1, power + 1), key=mean)) != power:
            power = better
        return mean(power), task, power

    def rate_at(task: Task, power: int) -> float:
        return (
            2 ** (power / 2)
            * {"sgd": 1 / task.clip, "momentum": 0.25 / task.clip, "adam": 0.1}[task.optimizer]
        )

    best = at_best_rate(replace(task, clip=FIRST_CLIP), 2)
    while True:
        _, task, power = best
        near = [
            *(replace(task, local_rate=task.local_rate * factor) for factor in (0.5, 2)),
            *(replace(task, clip=task.clip * factor) for factor in (0.25, 4)),
            *(replace(task, schedule=name) for name in SCHEDULES if name != task.schedule),
        ]
        rival = max((at_best_rate(each, power) for each in near), key=lambda found: found[0])
        if rival[0] <= best[0] + 0.01:
            break
        best = rival
    # Clips that cut every update give equal runs, of which one will do.
    distinct = {round(mean, 2): trial for trial, mean in reversed(tried.items())}
    leaders = [distinct[mean] for mean in sorted(distinct)[-FINALISTS:]]
    return max(leaders, key=lambda trial: np.mean([score(*trial, seed) for seed in FINAL_SEEDS]))


def tested(task: Task, rate: float | None) -> np.ndarray:
    def accuracy(seed: int) -> float:
        return task.accuracy(deploy(task, rate, seed), "test")

    return np.array(
        [saved(f"federated/deployed/{task.name}-{rate}-{x}", partial(accuracy, x)) for x in SEEDS]
    )


def main() -> None:
    torch.set_flush_denormal(True)
    rows = []
    for start in (task for task in TASKS if task.data in sys.argv[1:] or not sys.argv[1:]):
        found = {}
        for geometry, label in GEOMETRIES.items():
            if geometry == "public" and replace(start, geometry=geometry).plan == start.plan:
                continue  # Its inputs are too wide for public directions.
            task, rate = tuned(replace(start, geometry=geometry))
            found[geometry] = scores = tested(task, rate)
            gain = interval(scores - found["none"], sign="+")
            row = [task.data, task.optimizer, label, interval(scores), gain, "", ""]
            if geometry != "none":
                advised = tested(replace(task, clip=None), None)
                row[-2:] = interval(advised), interval(advised - scores, sign="+")
            rows.append(row)
            print(
                *row, f"local rate {task.local_rate:g}, clip {task.clip:g}, {task.schedule}, rate {rate:.3g}"
            )
    print_table(["inputs", "server", "plan", "tuned", "above no geometry", "untuned", "against tuned"], rows)


if __name__ == "__main__":
    main()
