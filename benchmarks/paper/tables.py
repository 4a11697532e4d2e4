"""The experiments of Biccari and Song (arXiv:2610.39954), with plans from noiseplan's public API.

    python -m benchmarks.paper.tables [path/to/reference.py] [--full]

Every method gets the paper's path counts and whole batches. Every cell is saved, so a stopped run resumes.
"""

import argparse
from collections.abc import Sequence

import numpy as np

from benchmarks.common.results import half_width, print_table
from benchmarks.paper.cells import NOISELESS, PERTURBED, Problem
from benchmarks.paper.paired import LEVEL, signed_rank
from benchmarks.paper.reference import Reference
from benchmarks.paper.tasks import HEAD, PATHS, RESTART
from noiseplan.study.rows import holm

RHOS = (0.25, 0.5, 1.0)
SOLVERS = ("pb-amd", "nonlinear")
MAIN_PAIRS = [("nonlinear", "linearized"), ("nonlinear", NOISELESS)]
"""Does nonlinear design beat linearized? These tests are a family of their own."""
OTHER_PAIRS = [
    *((solver, baseline) for solver in SOLVERS for baseline in ("learning-rate", "decay", "geometric")),
    *(("pb-amd", "linearized"), ("pb-amd", NOISELESS), ("nonlinear", "pb-amd")),
]

Problems = dict[str, list[Problem]]


def scores(problems: list[Problem], method: str, rho: float, measure: str = "tracking") -> np.ndarray:
    return np.array([problem.score(problem.charges(method, rho))[measure] for problem in problems])


def reduction(problems: list[Problem], rho: float, method: str, baseline: str) -> np.ndarray:
    """Of private tracking error in percent, for each seed."""
    return 100 * (1 - scores(problems, method, rho) / scores(problems, baseline, rho))


def bounds(values: np.ndarray) -> str:
    mean, half = values.mean(), half_width(values)
    return f"{mean:.2f} [{mean - half:.2f}, {mean + half:.2f}]"


def against_uniform(problems: Problems, rhos: Sequence[float]) -> None:
    methods = (*SOLVERS, "linearized", "learning-rate")
    rows = [
        [name, rho, *(bounds(reduction(seeds, rho, method, "uniform")) for method in methods)]
        for name, seeds in problems.items()
        for rho in rhos
    ]
    print_table(["Reduction against uniform, %", "rho", *methods], rows)


def restart(problems: list[Problem], rhos: Sequence[float]) -> None:
    rows = []
    for rho in rhos:
        uniform = scores(problems, "uniform", rho, "accuracy")
        for method in SOLVERS:
            found = scores(problems, method, rho, "accuracy")
            rows.append(
                [rho, method, f"{uniform.mean():.2f}", f"{found.mean():.2f}", bounds(found - uniform)]
            )
    print_table(["Restart, rho", "Method", "Accuracy with uniform, %", "With the plan, %", "Points"], rows)
    rows = [
        [method, *(bounds(reduction(problems, 0.5, method + data, "uniform")) for data in ("", PERTURBED))]
        for method in SOLVERS
    ]
    print_table(["Restart at rho 0.5, reduction, %", "Designed on clean data", "On perturbed data"], rows)


def head(problems: list[Problem], rhos: Sequence[float], pairs: Sequence[tuple[str, str]]) -> None:
    """One family of tests: every row of the table."""
    cases = [(rho, *pair) for rho in rhos for pair in pairs]
    tests = [signed_rank(*(scores(problems, method, rho) for method in pair)) for rho, *pair in cases]
    rows = []
    for case, test, p_value in zip(cases, tests, holm([test.p_value for test in tests]), strict=True):
        values = reduction(problems, *case)
        finding = "unresolved" if p_value >= LEVEL else "better" if test.estimate > 0 else "worse"
        typical = f"{test.estimate:.2f} [{test.low:.2f}, {test.high:.2f}]"
        lower = f"{(values > 0).sum()} of {len(values)}"
        rows.append([*case, bounds(values), typical, lower, f"{p_value:.2g}", finding])
    header = ["Head, rho", "Method", "Baseline", "Mean, %", "Typical, %", "Lower in", "Holm's p", "Finding"]
    print_table(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", type=Reference, nargs="?", help="an outside implementation to check by")
    parser.add_argument("--seeds", type=int, default=10, help="problem seeds, at least 2")
    parser.add_argument("--tasks", nargs="+", choices=PATHS, default=list(PATHS))
    parser.add_argument("--full", action="store_true", help="every table at rho 0.25, 0.5 and 1")
    arguments = parser.parse_args()
    if arguments.seeds < 2:
        parser.error("an interval needs at least 2 seeds")
    problems = {name: [Problem(name, seed) for seed in range(arguments.seeds)] for name in arguments.tasks}
    if arguments.reference:
        for name, (first, *_) in problems.items():
            arguments.reference.check(name, first.task)
    if others := {name: seeds for name, seeds in problems.items() if name != HEAD}:
        against_uniform(others, RHOS if arguments.full else [0.5])
    if RESTART in problems:
        restart(problems[RESTART], RHOS if arguments.full else [0.25])
    if HEAD in problems:
        for pairs in MAIN_PAIRS, OTHER_PAIRS:
            head(problems[HEAD], RHOS if arguments.full else [0.5, 0.25], pairs)


if __name__ == "__main__":
    main()
