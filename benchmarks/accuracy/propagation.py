"""The propagation check on a recipe where the linear model holds, and on one where it fails.

python -m benchmarks.accuracy.propagation
"""

from dataclasses import replace

from torch import nn

import noiseplan as npl
from benchmarks.common import recipes
from benchmarks.common.results import print_table
from noiseplan.allocate.linearity import check_propagation
from noiseplan.allocate.response import Noise, Paths
from noiseplan.descriptions.problem import problem_of

BUDGET = npl.Budget(epsilon=2, delta=recipes.DELTA)


def logistic(sampling: npl.Poisson) -> npl.Recipe:
    recipe = recipes.recipe(lambda: nn.Linear(196, 10), sampling, 0.2)
    return replace(recipe, public_data=recipes.fashion(pooled=True)["public"])


def show(name: str, recipe: npl.Recipe) -> None:
    uniform = Noise(npl.design(recipe, BUDGET, "uniform").noise_multipliers)
    with problem_of(recipe).simulate("loss", 0, npl.Options(), lambda runs: None) as model:
        check = check_propagation(model, uniform, Paths(1, 6))
    rows = [
        [f"{w.start} to {w.stop - 1}", f"{w.predicted:.2g}", f"{w.measured:.2g} [{w.low:.2g}, {w.high:.2g}]"]
        for w in check.windows
    ]
    print(f"{name}: {check.verdict}")
    print_table(["Steps", "Predicted", "Measured"], rows)


def main() -> None:
    sampling = npl.Poisson(batch_size=500, records=recipes.PRIVATE_RECORDS)
    show("Logistic regression", logistic(sampling))
    show("MLP", recipes.recipe(recipes.mlp, sampling, 0.4))


if __name__ == "__main__":
    main()
