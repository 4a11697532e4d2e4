"""Times a training step under a plan against stock Opacus, on the tanh CNN at batch 500.

python -m benchmarks.speed.step --auto
python -m benchmarks.speed.step --bands 10
python -m benchmarks.speed.step plan.json
"""

import argparse
import statistics
import time
import warnings
from collections.abc import Iterator

import numpy as np
import torch
from opacus import PrivacyEngine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.accuracy.geometry import Arm
from benchmarks.common import recipes
from noiseplan.errors import NoiseplanError
from noiseplan.integrations.opacus import make_private
from noiseplan.privacy.budget import Budget
from noiseplan.privacy.calibration import calibrate
from noiseplan.privacy.notes import DesignNotes
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.sampling import Poisson
from noiseplan.privacy.strategy import Strategy

RECORDS, BATCH_SIZE, WARM_UP, TARGET = 50_000, 500, 5, 1.3


def plan_with(bands: int) -> Plan:
    """The cost of a step depends on the number of bands, not on their values."""
    sampling, budget = Poisson(batch_size=BATCH_SIZE, records=RECORDS), Budget(epsilon=2, delta=1e-5)
    notes = DesignNotes(
        method="correlated",
        requested="correlated",
        objective="loss",
        floor=0.0,
        seed=0,
        evidence="none",
        verdict="For timing only.",
    )
    multipliers = calibrate(np.ones(600), sampling, budget, bands=bands)
    correlation = Strategy.toeplitz(np.arange(1, bands + 1) ** -0.5, 600)
    return Plan(multipliers, sampling=sampling, budget=budget, clip=1.0, notes=notes, correlation=correlation)


def step_times(model: nn.Module, optimizer: torch.optim.Optimizer, loader) -> Iterator[float]:
    """Seconds for each step, without loading, where stock Opacus is slower for unrelated reasons."""
    while True:
        for inputs, targets in loader:
            start = time.perf_counter()
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
            yield time.perf_counter() - start


def contenders(plan: Plan, with_loop: bool) -> dict[str, Iterator[float]]:
    warnings.filterwarnings("ignore", "This run carries no signal")  # The labels are random.
    records = getattr(plan.sampling, "records", RECORDS)
    dataset = TensorDataset(torch.randn(records, 1, 28, 28), torch.randint(10, (records,)))

    def fresh() -> tuple[nn.Module, torch.optim.Optimizer]:
        model = recipes.cnn()
        return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    model, optimizer = fresh()
    stock = PrivacyEngine().make_private(
        module=model,
        optimizer=optimizer,
        data_loader=DataLoader(dataset, batch_size=plan.sampling.batch_size),
        noise_multiplier=1.0,
        max_grad_norm=plan.clip,
        poisson_sampling=isinstance(plan.sampling, Poisson),
    )
    runs = {
        "stock Opacus": step_times(*stock),
        "noiseplan": step_times(*make_private(plan, *fresh(), dataset)),
        "noiseplan, secure": step_times(*make_private(plan, *fresh(), dataset, secure=True)),
    }
    if with_loop:
        model, optimizer = fresh()
        # torch.vmap cannot map NumPy.
        model.register_forward_pre_hook(lambda _, inputs: torch.from_numpy(inputs[0].numpy()))
        runs["noiseplan, looped"] = step_times(*make_private(plan, model, optimizer, dataset))
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("plan", nargs="?", help="a plan file")
    source.add_argument("--bands", type=int, help="time a Poisson plan with this many bands")
    source.add_argument("--auto", action="store_true", help="time a whole run of auto's plan at epsilon 3")
    parser.add_argument("--steps", type=int, default=60, help="how many steps to time")
    arguments = parser.parse_args()
    try:
        if arguments.auto:
            plan = Arm("cnn", 3, "auto").plan()
        else:
            plan = Plan.load(arguments.plan) if arguments.plan else plan_with(arguments.bands)
    except NoiseplanError as error:
        parser.error(str(error))
    if not 0 < arguments.steps <= plan.steps - WARM_UP:
        parser.error(f"--steps must be from 1 to {plan.steps - WARM_UP} for this plan")

    warnings.filterwarnings("ignore", "Secure RNG turned off|Full backward hook|The model runs one record")
    runs = contenders(plan, with_loop=not arguments.auto)
    # In turns, so that a change in the machine's load falls on all of them.
    steps = plan.steps if arguments.auto else WARM_UP + arguments.steps
    rounds = [[next(run) for run in runs.values()] for _ in range(steps)][WARM_UP:]
    # A geometry's steps differ in cost, and a median would hide the dear ones.
    average = statistics.mean if plan.geometry else statistics.median
    seconds = [average(times) for times in zip(*rounds, strict=True)]
    print(f"{plan.bands} bands, batch {plan.sampling.batch_size}, {torch.get_num_threads()} thread(s)")
    for name, taken in zip(runs, seconds, strict=True):
        print(f"{name:18} {1000 * taken:7.1f} ms a step  {taken / seconds[0]:.2f}x")
    if seconds[1] > TARGET * seconds[0]:
        raise SystemExit(f"A step costs more than {TARGET}x stock Opacus's.")


if __name__ == "__main__":
    main()
