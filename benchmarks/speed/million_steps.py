"""The time and peak memory of a default design of a million steps, at a constant rate with no public data.

    python -m benchmarks.speed.million_steps

The peak is that of the whole process, over both designs.
"""

import time
import warnings

import torch

import noiseplan as npl
from benchmarks.common import recipes
from benchmarks.common.memory import peak_bytes
from benchmarks.common.results import print_table

BUDGET = npl.Budget(epsilon=2, delta=1e-6)


def timed_design(sampling: type, steps: int) -> tuple[int, str]:
    model = recipes.cnn()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    batches = sampling(batch_size=1_000, records=1_000_000)
    start = time.perf_counter()
    recipe = npl.Recipe(model, torch.nn.CrossEntropyLoss(), optimizer, steps=steps, clip=1, sampling=batches)
    return npl.design(recipe, BUDGET).bands, f"{time.perf_counter() - start:.1f}"


def main() -> None:
    warnings.filterwarnings("ignore", "The recipe's learning rate|Little or nothing")
    timed_design(npl.Poisson, 10)  # Does the imports.
    rows = [[kind.__name__, *timed_design(kind, 1_000_000)] for kind in (npl.FixedOrder, npl.Poisson)]
    print_table(["Sampling", "Bands", "Seconds"], rows)
    print(f"Peak memory: {peak_bytes() / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
