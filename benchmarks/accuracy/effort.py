"""Whether the default design, which simulates little, trains as good a model as one that simulates more.

    python -m benchmarks.accuracy.effort mlp|cnn [--designs NAME ...] [--seeds N]

Every plan trains at the recipe's rate times its `lr_scale`, with no tuning.
"""

import argparse
from dataclasses import replace
from functools import partial

import numpy as np

import noiseplan as npl
from benchmarks.accuracy.plans import kept_plan
from benchmarks.common import recipes
from benchmarks.common.results import interval, print_table, saved
from benchmarks.common.training import accuracy
from benchmarks.speed.design import BUDGET, STEPS, setting, train_on
from noiseplan.integrations.opacus import make_private

DESIGNS = {
    "default": lambda recipe: npl.design(recipe, BUDGET),
    "two-paths": lambda recipe: npl.design(recipe, BUDGET, options=npl.Options(paths=2)),
    "whole-batches": lambda recipe: npl.design(
        recipe, BUDGET, options=npl.Options(batch_size=recipe.sampling.batch_size)
    ),
    "no-public-data": lambda recipe: npl.design(replace(recipe, public_data=None), BUDGET),
    "uniform": lambda recipe: npl.design(recipe, BUDGET, "uniform"),
}


def trained_score(network: str, plan: npl.Plan, seed: int) -> float:
    """Test accuracy in %."""
    recipe, private = setting(network, plan.steps, seed)
    model, optimizer, loader = make_private(
        plan,
        recipe.model.train(),
        recipe.optimizer,
        private,
        scale_lr=True,
        insecure_seed=seed,
    )
    train_on(loader, model, optimizer, recipe.loss, recipe.scheduler)
    return accuracy(recipe.model, recipes.fashion(pooled=network == "mlp")["test"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("network", choices=["mlp", "cnn"])
    parser.add_argument("--designs", nargs="+", choices=DESIGNS, default=list(DESIGNS))
    parser.add_argument("--seeds", type=int, default=8)
    arguments = parser.parse_args()
    network, rows, scores = arguments.network, [], []
    for name in arguments.designs:
        folder, (recipe, _) = f"effort-{network}/{name}", setting(network, STEPS[network])
        plan = kept_plan(folder, partial(DESIGNS[name], recipe))
        found = [
            saved(f"accuracy/{folder}/{seed}", partial(trained_score, network, plan, seed))
            for seed in range(arguments.seeds)
        ]
        scores.append(np.array(found))
        shape = plan.bands, plan.lr_scale, plan.geometry and plan.geometry.damping
        rows.append([name, *shape, interval(scores[-1]), interval(scores[-1] - scores[0], sign="+")])
    print_table(["Design", "Bands", "lr_scale", "Damping", "Score", "Less the first row's"], rows)


if __name__ == "__main__":
    main()
