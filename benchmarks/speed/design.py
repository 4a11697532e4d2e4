"""The time of a default design over that of one stock Opacus run of the same recipe.

    python -m benchmarks.speed.design mlp|cnn|lora [--steps N] [--no-geometry]

Opacus runs as its tutorials do: a DataLoader, per-record gradients from hooks, Poisson sampling.
"""

import argparse
import time
import warnings
from itertools import chain, islice, repeat
from pathlib import Path

import torch
from opacus import PrivacyEngine
from torch.utils.data import DataLoader, Dataset

import noiseplan as npl
from benchmarks.common import recipes
from benchmarks.common.results import print_table

BUDGET = npl.Budget(epsilon=2, delta=recipes.DELTA)
SAMPLING = npl.Poisson(batch_size=500, records=recipes.PRIVATE_RECORDS)


def setting(name: str, steps: int) -> tuple[npl.Recipe, Dataset]:
    if name == "lora":
        from benchmarks.common import lora

        return lora.setting(steps)
    network, rate = {"mlp": (recipes.mlp, 0.4), "cnn": (recipes.cnn, 0.2)}[name]
    return recipes.recipe(network, SAMPLING, rate, steps=steps), recipes.fashion(name == "mlp")["private"]


def opacus_run(recipe: npl.Recipe, private: Dataset, steps: int) -> None:
    model, optimizer, loader = PrivacyEngine().make_private(
        module=recipe.model.train(),
        optimizer=recipe.optimizer,
        data_loader=DataLoader(private, batch_size=recipe.sampling.batch_size),
        noise_multiplier=1.0,
        max_grad_norm=recipe.clip,
    )
    for inputs, targets in islice(chain.from_iterable(repeat(loader)), steps):
        optimizer.zero_grad()
        recipe.loss(model(**inputs) if isinstance(inputs, dict) else model(inputs), targets).backward()
        optimizer.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("network", choices=["mlp", "cnn", "lora"])
    parser.add_argument("--steps", type=int, help="default: 600, or 8 for lora")
    parser.add_argument("--save", type=Path, help="where to keep the plan")
    parser.add_argument("--no-geometry", action="store_true", help="design with Options(geometry=False)")
    arguments = parser.parse_args()
    steps = arguments.steps or (8 if arguments.network == "lora" else 600)
    warnings.filterwarnings("ignore", "Secure RNG turned off|Full backward hook")

    opacus_run(*setting(arguments.network, steps), 2)
    recipe, private = setting(arguments.network, steps)
    npl.design(recipe, BUDGET, "uniform")  # Both sides start with their imports done.
    start = time.perf_counter()
    plan = npl.design(recipe, BUDGET, options=recipes.PLAIN if arguments.no_geometry else None)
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
