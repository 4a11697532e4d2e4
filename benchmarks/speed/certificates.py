"""Times `certify` against Opacus's PRV accountant, checks its tightness, and times a 100,000-step plan.

python -m benchmarks.speed.certificates           # the peers take minutes
python -m benchmarks.speed.certificates --small   # only checks that the benchmark runs
"""

import argparse
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent
from dp_accounting.pld import PLDAccountant
from opacus.accountants import PRVAccountant

import noiseplan as npl
from noiseplan.privacy.calibration import calibrate

SAMPLING = npl.Poisson(batch_size=500, records=50_000)
DELTA = 1e-5


def timed(work: Callable[..., Any], *arguments: Any, repeats: int = 1, **keywords: Any) -> tuple[Any, float]:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work(*arguments, **keywords)
        seconds.append(time.perf_counter() - start)
    return result, statistics.median(seconds)


def opacus_epsilon(sigmas: np.ndarray) -> float:
    accountant = PRVAccountant()
    for sigma in sigmas:
        accountant.step(noise_multiplier=float(sigma), sample_rate=SAMPLING.rate)
    return accountant.get_epsilon(DELTA)


def fine_grid_epsilon(sigmas: np.ndarray) -> float:
    accountant = PLDAccountant(value_discretization_interval=4e-4)
    for sigma in sigmas:
        accountant.compose(PoissonSampledDpEvent(SAMPLING.rate, GaussianDpEvent(float(sigma))))
    return accountant.get_epsilon(DELTA)


def compare(sizes: list[int]) -> None:
    print(f"Distinct multipliers from 0.8 to 2.5, rate {SAMPLING.rate}, delta {DELTA}.")
    print("The truth is dp-accounting on a grid of 4e-4. Our time is the median of 5; the peers run once.\n")
    print("| Steps | Epsilon | Truth | Above truth | Opacus PRV | Ours | Opacus | dp-accounting | Speed-up |")
    print("|---|---|---|---|---|---|---|---|---|")
    opacus_epsilon(np.array([2.0, 3.0]))  # neither side pays for its imports
    npl.certify([2.0, 3.0], SAMPLING, DELTA)
    for steps in sizes:
        sigmas = np.linspace(0.8, 2.5, steps)
        ours, our_time = timed(npl.certify, sigmas, SAMPLING, DELTA, repeats=5)
        peer, peer_time = timed(opacus_epsilon, sigmas)
        truth, truth_time = timed(fine_grid_epsilon, sigmas)
        print(
            f"| {steps:,} | {ours.epsilon:.5f} | {truth:.5f} | {ours.epsilon / truth - 1:+.3%} | {peer:.5f} "
            f"| {our_time:.3f} s | {peer_time:.1f} s | {truth_time:.1f} s | {peer_time / our_time:.0f}x |",
            flush=True,
        )


def long_plan(steps: int) -> None:
    model = torch.nn.Linear(196, 10)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    sampling, budget = npl.Poisson(batch_size=1000, records=1_000_000), npl.Budget(epsilon=2, delta=1e-6)
    recipe = npl.Recipe(
        model, torch.nn.CrossEntropyLoss(), optimizer, scheduler, steps=steps, clip=1.0, sampling=sampling
    )
    plan = npl.design(recipe, budget)
    _, calibrate_time = timed(calibrate, np.linspace(1, 4, steps), sampling, budget, bands=plan.bands)
    with tempfile.TemporaryDirectory() as folder:
        _, save_time = timed(plan.save, Path(folder, "plan.json"))
        _, load_time = timed(npl.Plan.load, Path(folder, "plan.json"))
    many, many_time = timed(npl.certify, np.linspace(0.8, 2.5, 10 * steps), sampling, budget.delta)
    print(f"\nFrom the optimizer alone: {plan}\n\n| Task | Time |\n|---|---|")
    print(f"| Calibrate {steps:,} distinct values | {calibrate_time:.1f} s |")
    print(f"| Save | {save_time:.1f} s |\n| Load and certify again | {load_time:.1f} s |")
    print(f"| Certify {10 * steps:,} distinct values (epsilon {many.epsilon:.3f}) | {many_time:.1f} s |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--small", action="store_true", help="10 multipliers and 1,000 steps")
    small = parser.parse_args().small
    warnings.filterwarnings("ignore", module="opacus")
    compare([10] if small else [300, 1000])
    long_plan(1000 if small else 100_000)


if __name__ == "__main__":
    main()
