"""The experiments of Biccari and Song (arXiv:2610.39954), with plans from noiseplan's public API.

    python -m benchmarks.paper.tables path/to/paper_tasks.py [--full]

An independent NumPy implementation of the tasks trains on the private records. Every cell is saved.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import stats

from benchmarks.common.results import half_width, print_table
from benchmarks.paper.cells import NOISELESS, PERTURBED, Effort, Problem
from benchmarks.paper.recipes import load_reference
from noiseplan.allocate.selection.intervals import LEVEL
from noiseplan.study.rows import holm

TABULAR, CONSTANT, RESTART, HEAD = "tabular", "fashion-constant", "fashion-restart", "nonlinear-head"
EFFORTS = {
    TABULAR: Effort(64, 256),
    CONSTANT: Effort(2, 16),
    RESTART: Effort(2, 16),
    HEAD: Effort(32, 64, 48),
}
FULL_EFFORTS = {TABULAR: Effort(256, 512), CONSTANT: Effort(8, 256), RESTART: Effort(8, 256)}
FULL_EFFORTS[HEAD] = Effort(128, 512)
RHOS = (0.25, 0.5, 1.0)
SOLVERS = ("pb-amd", "nonlinear")
HEAD_BASELINES = ("learning-rate", "decay", "geometric", NOISELESS, "linearized")

Problems = dict[str, list[Problem]]


def scores(problems: list[Problem], method: str, rho: float, measure: str = "tracking") -> np.ndarray:
    return np.array([problem.score(method, rho)[measure] for problem in problems])


def reduction(problems: list[Problem], rho: float, method: str, baseline: str) -> np.ndarray:
    """Of private tracking error in percent, for each seed."""
    return 100 * (1 - scores(problems, method, rho) / scores(problems, baseline, rho))


def bounds(values: np.ndarray) -> str:
    mean, half = values.mean(), half_width(values)
    return f"{mean:.2f} [{mean - half:.2f}, {mean + half:.2f}]"


def against_uniform(problems: Problems, cases: Sequence[tuple[str, float]]) -> None:
    methods = ("learning-rate", "linearized", *SOLVERS)
    rows = [
        [f"{name}, rho {rho:g}", *(bounds(reduction(problems[name], rho, one, "uniform")) for one in methods)]
        for name, rho in cases
    ]
    print_table(["Reduction against uniform, %", *methods], rows)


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


def head(problems: list[Problem], rhos: Sequence[float]) -> None:
    """One family of two-sided tests: every row of the table."""
    pairs = [(solver, baseline) for solver in SOLVERS for baseline in HEAD_BASELINES]
    cases = [(rho, *pair) for rho in rhos for pair in (*pairs, ("nonlinear", "pb-amd"))]
    found = [reduction(problems, *case) for case in cases]
    adjusted = holm([stats.ttest_1samp(values, 0).pvalue if values.any() else 1 for values in found])
    rows = [
        [*case, bounds(values), f"{(values > 0).sum()} of {len(values)}", f"{p:.2g}", _verdict(values, p)]
        for case, values, p in zip(cases, found, adjusted, strict=True)
    ]
    print_table(["Head, rho", "Method", "Baseline", "Reduction, %", "Lower in", "Holm's p", "Finding"], rows)


def _verdict(reductions: np.ndarray, p_value: float) -> str:
    return "unresolved" if not p_value < LEVEL else "better" if reductions.mean() > 0 else "worse"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", type=Path)
    parser.add_argument("--seeds", type=int, default=10, help="problem seeds, at least 2")
    parser.add_argument("--full", action="store_true", help="every task at every rho, with the paper's paths")
    parser.add_argument("--head-paths", type=int, help="design paths on the head, for pb-amd and geometric")
    arguments = parser.parse_args()
    if arguments.seeds < 2:
        parser.error("an interval needs at least 2 seeds")
    reference, full = load_reference(arguments.reference), arguments.full
    efforts = dict(FULL_EFFORTS if full else EFFORTS)
    if arguments.head_paths:
        efforts[HEAD] = replace(efforts[HEAD], design_paths=arguments.head_paths)
    problems = {
        name: [Problem(reference, name, seed, effort) for seed in range(arguments.seeds)]
        for name, effort in efforts.items()
    }
    against_uniform(problems, [(name, rho) for name in problems for rho in (RHOS if full else [0.5])])
    restart(problems[RESTART], RHOS if full else [0.25])
    head(problems[HEAD], RHOS if full else [0.5, 0.25])


if __name__ == "__main__":
    main()
