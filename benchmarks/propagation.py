"""The propagation check on a recipe where the linear model holds, and on one where it fails.

python benchmarks/propagation.py
"""

import recipes
import torch
from results import print_table
from sklearn.datasets import load_diabetes
from torch import nn
from torch.utils.data import TensorDataset

import noiseplan as npl
from noiseplan.allocate.linearity import check_propagation
from noiseplan.allocate.model import Noise, Paths
from noiseplan.dynamics.subject import subject_of

BUDGET = npl.Budget(epsilon=2, delta=recipes.DELTA)


def median_regression() -> npl.Recipe:
    """The absolute loss has a gradient that only jumps, so the derivative sees nothing pull noise back."""
    features, targets = (torch.tensor(values).float() for values in load_diabetes(return_X_y=True))
    torch.manual_seed(0)
    model = nn.Linear(10, 1)
    return npl.Recipe(
        model,
        nn.L1Loss(),
        torch.optim.SGD(model.parameters(), lr=0.3),
        public_data=TensorDataset(
            features / features.std(0), ((targets - targets.mean()) / targets.std())[:, None]
        ),
        steps=200,
        clip=3.0,
        sampling=npl.AnyBatches(batch_size=4_000),
    )


def show(name: str, recipe: npl.Recipe, objective: str, paths: int) -> None:
    uniform = Noise(npl.design(recipe, BUDGET, "uniform").noise_multipliers)
    with subject_of(recipe).simulate(objective, 0, npl.Options(), lambda runs: None) as model:
        check = check_propagation(model, uniform, Paths(1, paths))
    rows = [
        [f"{w.start} to {w.stop - 1}", f"{w.predicted:.2g}", f"{w.measured:.2g} [{w.low:.2g}, {w.high:.2g}]"]
        for w in check.windows
    ]
    print(f"{name}, {objective}: {check.verdict}")
    print_table(["Steps", "Predicted", "Measured"], rows)


def main() -> None:
    sampling = npl.Poisson(batch_size=500, records=recipes.PRIVATE_RECORDS)
    show("MLP", recipes.recipe(recipes.mlp, sampling, 0.4), "loss", 6)
    show("Median regression", median_regression(), "tracking", 32)
    print(npl.design(median_regression(), BUDGET, objective="tracking").notes.verdict)


if __name__ == "__main__":
    main()
