"""The time of a default design over that of one stock Opacus run of the same recipe.

    python -m benchmarks.speed.design mlp|cnn|lora [--steps N] [--no-geometry]

Opacus runs as its tutorials do: a DataLoader, per-record gradients from hooks, Poisson sampling.
"""

import argparse
import time
import warnings
from collections.abc import Callable, Iterable
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import torch
from opacus import PrivacyEngine
from torch.utils.data import DataLoader, Dataset

import noiseplan as npl
from benchmarks.common import recipes
from benchmarks.common.results import print_table

BUDGET = npl.Budget(epsilon=2, delta=recipes.DELTA)
SAMPLING = npl.Poisson(batch_size=500, records=recipes.PRIVATE_RECORDS)
STEPS = {"mlp": 600, "cnn": 600, "lora": 8}


def setting(name: str, steps: int, seed: int = 0) -> tuple[npl.Recipe, Dataset]:
    if name == "lora":
        from benchmarks.common import lora

        return lora.setting(steps, seed)
    network, rate = {"mlp": (recipes.mlp, 0.4), "cnn": (recipes.cnn, 0.2)}[name]
    return recipes.recipe(network, SAMPLING, rate, seed, steps), recipes.fashion(name == "mlp")["private"]


def train_on(
    batches: Iterable[Any], model: Any, optimizer: Any, loss: Callable, scheduler: Any = None
) -> None:
    for inputs, targets in batches:
        optimizer.zero_grad()
        loss(model(**inputs) if isinstance(inputs, dict) else model(inputs), targets).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


def opacus_run(recipe: npl.Recipe, private: Dataset, steps: int) -> None:
    model, optimizer, loader = PrivacyEngine().make_private(
        module=recipe.model.train(),
        optimizer=recipe.optimizer,
        data_loader=DataLoader(private, batch_size=recipe.sampling.batch_size),
        noise_multiplier=1.0,
        max_grad_norm=recipe.clip,
    )
    train_on(islice(chain.from_iterable(repeat(loader)), steps), model, optimizer, recipe.loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("network", choices=STEPS)
    parser.add_argument("--steps", type=int, help="default: 600, or 8 for lora")
    parser.add_argument("--save", type=Path, help="where to keep the plan")
    parser.add_argument("--no-geometry", action="store_true", help="design with Options(geometry=False)")
    arguments = parser.parse_args()
    steps = arguments.steps or STEPS[arguments.network]
    warnings.filterwarnings("ignore", "Secure RNG turned off|Full backward hook")

    opacus_run(*setting(arguments.network, steps), 2)
    recipe, private = setting(arguments.network, steps)
    npl.design(recipe, BUDGET, "uniform")  # Both sides start with their imports done.
    options = recipes.PLAIN if arguments.no_geometry else None
    start = time.perf_counter()
    plan = npl.design(recipe, BUDGET, options=options)
    middle = time.perf_counter()
    opacus_run(recipe, private, steps)
    design, training = middle - start, time.perf_counter() - middle
    row = [
        arguments.network,
        steps,
        torch.get_num_threads(),
        f"{design:.1f}",
        f"{training:.1f}",
        f"{design / training:.2f}x",
    ]
    print_table(["Recipe", "Steps", "Threads", "Design, s", "Opacus run, s", "Ratio"], [row])
    print(plan.notes.verdict)
    if arguments.save:
        plan.save(arguments.save)


if __name__ == "__main__":
    main()
