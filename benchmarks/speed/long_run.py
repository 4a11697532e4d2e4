"""Peak memory and time of a linearized design with a million parameters, at 200 and at 2,000 steps.

python -m benchmarks.speed.long_run
"""

import time

import torch
from torch import nn
from torch.utils.data import TensorDataset

import noiseplan as npl
from benchmarks.common import recipes
from benchmarks.common.memory import peak_bytes
from benchmarks.common.results import print_table


def design_seconds(steps: int) -> float:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(784, 1_260), nn.Tanh(), nn.Linear(1_260, 10))  # 1,001,710 parameters.
    pixels, labels = recipes.images("t10k")
    recipe = npl.Recipe(
        model,
        nn.CrossEntropyLoss(),
        torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9),
        public_data=TensorDataset(pixels.flatten(1), labels),
        steps=steps,
        clip=1.0,
        sampling=npl.FixedOrder(batch_size=500, records=50_000),
    )
    start = time.perf_counter()
    npl.design(recipe, npl.Budget(rho=2), "linearized", options=npl.Options(paths=1))
    return time.perf_counter() - start


def main() -> None:
    design_seconds(10)
    rows, times = [], []
    for steps in (200, 2_000):
        times.append(design_seconds(steps))
        peak = peak_bytes()
        rows.append([steps, f"{times[-1]:.1f}", f"{times[-1] / times[0]:.1f}x", f"{peak / 1e9:.2f}"])
    print_table(["Steps", "Time, s", "Ratio", "Peak memory of the process, GB"], rows)


if __name__ == "__main__":
    main()
