"""What the advised server rate costs against the best one, on the tasks that its rule was fitted to.

Run `python -m benchmarks.federated.rate`. It scores on the public records alone, and resumes if stopped.
"""

from functools import partial

import numpy as np
import torch

from benchmarks.common.results import print_table, saved
from benchmarks.federated.tasks import FITTED, Task, train

SEEDS = range(100, 102)


def curve(task: Task) -> tuple[np.ndarray, np.ndarray]:
    """Rates in half octaves around the advised one, and their accuracies."""

    def score(rate: float) -> float:
        return np.mean([task.accuracy(train(task, rate, seed, is_advised=True), "public") for seed in SEEDS])

    rates = 2 ** ((round(2 * np.log2(task.plan.learning_rate)) + np.arange(-5, 4)) / 2)
    return rates, np.array([saved(f"federated/rate/{task.name}-{x:.3g}", partial(score, x)) for x in rates])


def main() -> None:
    torch.set_flush_denormal(True)
    rows = []
    for task in FITTED:
        (rates, scores), advised = curve(task), task.plan.learning_rate
        cost = scores.max() - np.interp(np.log(advised), np.log(rates), scores)
        best = f"{rates[scores.argmax()]:.3g}", f"{scores.max():.2f}"
        rows.append([task.data, task.network, task.optimizer, advised, *best, f"{cost:.2f}"])
    print_table(["inputs", "network", "server", "advised", "best rate", "its accuracy", "cost"], rows)
    costs = [float(row[-1]) for row in rows]
    print(f"The median cost is {np.median(costs):.2f} points, and the largest {max(costs):.2f}.")


if __name__ == "__main__":
    main()
