"""A private step's time, memory and waits over a plain step's, beside Opacus and Opake.

    python -m benchmarks.speed.large_models [--rows gpt2 lora] [--arms noiseplan] [--profile]

With CUDA it times real steps. Without, it counts operations and bytes, and estimates. Each arm has a
process of its own, where it must first clip a tiny model as a loop over single records does. A plan with a
geometry measures its inputs early in the run: "noiseplan-early" is such a step, and "noiseplan" a later one.
The targets are for their mean over the run. Results are saved, and taken again when the source changes.
"""

import argparse
import hashlib
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch
import transformers

import noiseplan
from benchmarks.common.results import FOLDER, saved
from benchmarks.speed.large_models import report
from benchmarks.speed.large_models.arms import ARMS, EARLY, OURS, OWN, PLAIN, Setup
from benchmarks.speed.large_models.cell import is_installed, measure
from benchmarks.speed.large_models.rows import ROWS


def in_own_process(arm: str, setup: Setup, counts: bool) -> dict:
    """Peers patch torch and transformers, and a GPU's memory is only surely free once a process ends."""
    print(f"{setup.row}: {arm}", file=sys.stderr)
    with ProcessPoolExecutor(1, get_context("spawn"), transformers.logging.set_verbosity_error) as pool:
        return pool.submit(measure, arm, setup, counts=counts).result()


def source_digest(arm: str) -> str:
    folders = [Path(__file__).parent] + [Path(noiseplan.__file__).parent] * (arm in (OURS, EARLY))
    files = sorted(file for folder in folders for file in folder.rglob("*.py"))
    return hashlib.sha256(b"".join([torch.__version__.encode(), *map(Path.read_bytes, files)])).hexdigest()[
        :10
    ]


def result(key: str, arm: str, arguments: argparse.Namespace) -> dict:
    if not is_installed(arm):
        return {"failure": "is not installed"}
    compiles = arguments.compile and arm in OWN
    setup = Setup(ROWS[key], torch.device("cpu" if arguments.count else "cuda"), compiles=compiles)
    where = "counted" if arguments.count else torch.cuda.get_device_name().replace(" ", "-")
    name = f"large_models/{where}/{key}-{arm}{'-compiled' * compiles}-{source_digest(arm)}"
    if arguments.again:
        (FOLDER / f"{name}.json").unlink(missing_ok=True)
    try:
        return saved(name, partial(in_own_process, arm, setup, arguments.count))
    except Exception as error:
        if arm in OWN:
            raise
        return {"failure": f"fails: {error!r:.120}"}  # Not saved, since the fault may be this machine's.


def row_results(key: str, arguments: argparse.Namespace) -> dict[str, dict]:
    found: dict[str, dict] = {}
    for arm in ARMS:
        is_same = arm == EARLY and OURS in found and not found[OURS].get("early_steps")
        if arm in (PLAIN, arguments.profile, *arguments.arms) and not is_same:
            found[arm] = result(key, arm, arguments)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS), help="plain always runs")
    parser.add_argument(
        "--profile", nargs="?", choices=ARMS, const=OURS, help="list this arm's dearest operations"
    )
    parser.add_argument("--count", action="store_true", help="count, even if there is a GPU")
    parser.add_argument("--compile", action="store_true", help="compile the plain and noiseplan arms")
    parser.add_argument("--again", action="store_true", help="replace saved results")
    arguments = parser.parse_args()
    arguments.count |= not torch.cuda.is_available()
    if arguments.compile and arguments.count:
        parser.error("--compile needs CUDA, since compiled kernels cannot be counted")

    results = {ROWS[key]: row_results(key, arguments) for key in arguments.rows}
    print(report.COUNTED if arguments.count else f"Timed on {torch.cuda.get_device_name()}.", end="\n\n")
    report.print_results(results, counts=arguments.count)
    if arguments.profile:
        report.print_profiles(results, arguments.profile)
    if missed := report.missed(results):
        raise SystemExit("\n  ".join(["Missed:", *missed]))


if __name__ == "__main__":
    main()
