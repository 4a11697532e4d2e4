"""The time of a default design with no public data, for the runs and models that take longest.

    python -m benchmarks.speed.no_data

A run of 1,024 steps is the longest whose correlation is optimised entry by entry.
"""

import time
import warnings
from functools import partial

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import noiseplan as npl
from benchmarks.common import recipes
from benchmarks.common.results import print_table

BUDGET = npl.Budget(epsilon=2, delta=1e-6)
SIZES = {"batch_size": 1_000, "records": 1_000_000}
MODELS = {"CNN": recipes.cnn, "GPT-2": lambda: GPT2LMHeadModel(GPT2Config())}
OPTIMIZERS = {"SGD": partial(torch.optim.SGD, lr=0.1, momentum=0.9), "AdamW": torch.optim.AdamW}
CASES = [
    ("CNN", "SGD", npl.Poisson, 300),
    ("CNN", "SGD", npl.Poisson, 1_024),
    ("CNN", "SGD", npl.FixedOrder, 1_024),
    ("CNN", "SGD", npl.Poisson, 100_000),
    ("GPT-2", "AdamW", npl.Poisson, 1_024),
    ("GPT-2", "AdamW", npl.Poisson, 100_000),
]


def timed_design(name: str, optimizer_name: str, sampling: type, steps: int) -> tuple[int, str]:
    """The plan's bands, and the seconds that describing the recipe and designing took."""
    model = MODELS[name]()
    optimizer = OPTIMIZERS[optimizer_name](model.parameters())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    start = time.perf_counter()
    recipe = npl.Recipe(
        model,
        torch.nn.CrossEntropyLoss(),
        optimizer,
        scheduler,
        steps=steps,
        clip=1,
        sampling=sampling(**SIZES),
    )
    return npl.design(recipe, BUDGET).bands, f"{time.perf_counter() - start:.1f}"


def main() -> None:
    warnings.filterwarnings("ignore", "The recipe's learning rate|Little or nothing")
    timed_design("CNN", "SGD", npl.Poisson, 10)  # Does the imports.
    rows = [[*case[:2], case[2].__name__, f"{case[3]:,}", *timed_design(*case)] for case in CASES]
    print_table(["Model", "Optimizer", "Sampling", "Steps", "Bands", "Seconds"], rows)


if __name__ == "__main__":
    main()
