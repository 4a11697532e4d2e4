"""What keeping one copy of a run's mark adds to a step.

    python -m benchmarks.speed.mark

The mark is written in a temporary folder. To time another disk, set TMPDIR.
"""

import os
import tempfile
import time

import torch

import noiseplan as npl
from noiseplan.privacy.spent.progress import Progress
from noiseplan.privacy.storage import marks

STEPS = 1_000


def main() -> None:
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    sampling = npl.Poisson(batch_size=1_000, records=1_000_000)
    recipe = npl.Recipe(model, torch.nn.MSELoss(), optimizer, steps=STEPS, clip=1, sampling=sampling)
    plan = npl.design(recipe, npl.Budget(epsilon=2, delta=1e-6), method="uniform")
    with tempfile.TemporaryDirectory() as folder:
        os.environ[marks.HOME] = folder
        progress = Progress(plan, "timed")
        progress.start_marking()
        start = time.perf_counter()
        for step in range(1, STEPS + 1):
            progress.reach(step)
        print(f"{1000 * (time.perf_counter() - start) / STEPS:.2f} ms a step")


if __name__ == "__main__":
    main()
