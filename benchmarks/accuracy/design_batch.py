"""Whether a plan designed on smaller batches trains as good a model as one designed on whole batches.

python -m benchmarks.accuracy.design_batch mlp|cnn [--steps N]
"""

import argparse

import numpy as np

import noiseplan as npl
from benchmarks.accuracy.plans import SAMPLINGS, Result, kept_plan, tested
from benchmarks.common import recipes
from benchmarks.common.results import print_table
from benchmarks.common.training import accuracy, train_with_plan

NETWORKS = {"mlp": (recipes.mlp, 0.4), "cnn": (recipes.cnn, 0.2)}
BUDGET = npl.Budget(epsilon=2, delta=recipes.DELTA)


def measure(network_name: str, steps: int, batch_size: int | None) -> tuple[npl.Plan, Result]:
    (network, rate), name = NETWORKS[network_name], f"batch-{network_name}-{steps}/{batch_size}"
    data, sampling = recipes.fashion(pooled=network is recipes.mlp), SAMPLINGS["poisson"]
    options = npl.Options(batch_size=batch_size, geometry=False)
    plan = kept_plan(
        name,
        lambda: npl.design(recipes.recipe(network, sampling, rate, steps=steps), BUDGET, options=options),
    )

    def trial(rate: float, seed: int, testing: bool) -> float:
        recipe = recipes.recipe(network, sampling, rate, seed, steps)
        train_with_plan(recipe, plan, data["private"], seed)
        return accuracy(recipe.model, data["test"])

    return plan, tested(name, trial, float(np.round(rate * plan.lr_scale, 4)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("network", choices=NETWORKS)
    parser.add_argument("--steps", type=int, default=600)
    arguments = parser.parse_args()
    found = {
        label: measure(arguments.network, arguments.steps, size)
        for label, size in (("default", None), ("whole", 500))
    }
    rows = [
        [label, plan.bands, plan.lr_scale, result, result.above(found["whole"][1])]
        for label, (plan, result) in found.items()
    ]
    print_table(
        ["Design batch", "Bands", "lr_scale", "Test accuracy at lr_scale", "Over whole batches"], rows
    )


if __name__ == "__main__":
    main()
