"""The nonlinear method against PB-AMD, on the paper's four tasks at rho 0.5.

    python -m benchmarks.paper.solver [path/to/reference.py]             # times, over three seeds
    python -m benchmarks.paper.solver [path/to/reference.py] --errors    # tracking errors, over ten

PB-AMD has the paper's paths and batches, and nonlinear has its default options. Times are never saved: both
sides run in this process, warm, with the same threads. The errors' cells are, and the tables share them.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.common.results import interval, print_table, saved
from benchmarks.paper.cells import BY_DEFAULT, Problem
from benchmarks.paper.reference import Reference
from benchmarks.paper.tasks import PATHS

RHO = 0.5
NONLINEAR = "nonlinear" + BY_DEFAULT


def pb_amd(problem: Problem, reference: Reference | None) -> Callable[[], np.ndarray]:
    """With the task already built, so that a call times the solver alone."""
    if reference:
        return partial(reference.pb_amd, problem.name, reference.twin(problem.task), RHO, problem.seed)
    return lambda: problem.design("pb-amd", RHO).charges


def errors(names: list[str], seeds: int, reference: Reference | None) -> None:
    def excess(problem: Problem) -> float:
        cell = f"paper/{problem.name}-{problem.seed}-{RHO:g}-{'reference' if reference else 'pb-amd'}"
        plans = problem.charges(NONLINEAR, RHO), saved(cell, lambda: pb_amd(problem, reference)().tolist())
        ours, theirs = (problem.score(np.array(charges))["tracking"] for charges in plans)
        return 100 * (ours / theirs - 1)

    rows = []
    for name in names:
        found = np.array([excess(Problem(name, seed)) for seed in range(seeds)])
        rows.append([name, interval(found, 3, "+"), f"{found.max():+.3f}", f"{(found < 0).sum()} of {seeds}"])
    print_table(["Task", "Private tracking error above PB-AMD's, %", "Worst seed", "Lower in"], rows)


def times(names: list[str], seeds: int, reference: Reference | None, clock: Callable[[], float]) -> None:
    def seconds(solve: Callable[[], object]) -> float:
        start = clock()
        solve()
        return clock() - start

    rows, ratios = [], []
    for name in names:
        Problem(name, seeds).design(NONLINEAR, RHO)  # Warms our kernels, as its check did the reference's.
        found = []
        for problem in (Problem(name, seed) for seed in range(seeds)):
            problem.task  # noqa: B018 - built before the clock starts
            solvers = pb_amd(problem, reference), partial(problem.design, NONLINEAR, RHO)
            found.append([seconds(solve) for solve in solvers])
        theirs, ours = np.mean(found, 0)
        ratios.append(theirs / ours)
        rows.append([name, f"{theirs:.2f}", f"{ours:.2f}", f"{ratios[-1]:.1f}x"])
    rows.append(["geometric mean", "", "", f"{np.exp(np.log(ratios).mean()):.1f}x"])
    print_table(["Task", "PB-AMD, s", "nonlinear, s", "Ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", type=Reference, nargs="?", help="an outside PB-AMD, in place of ours")
    parser.add_argument("--errors", action="store_true", help="compare tracking errors, and not times")
    parser.add_argument("--seeds", type=int, help="problem seeds: 3 for times, 10 for errors")
    parser.add_argument("--tasks", nargs="+", choices=PATHS, default=list(PATHS))
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    arguments = parser.parse_args()
    names, reference = arguments.tasks, arguments.reference
    if arguments.seeds is not None and arguments.seeds < 1:
        parser.error("--seeds must be at least 1")
    for name in names if reference else ():
        reference.check(name, Problem(name, 0).task)
    whose = "the outside reference's" if reference else "noiseplan's own pb-amd, as no reference was given"
    print(f"PB-AMD is {whose}.\n", flush=True)
    if arguments.errors:
        errors(names, arguments.seeds or 10, reference)
    else:
        times(
            names,
            arguments.seeds or 3,
            reference,
            time.process_time if arguments.cpu_time else time.perf_counter,
        )


if __name__ == "__main__":
    main()
