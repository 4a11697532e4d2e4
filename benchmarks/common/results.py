"""Saved cells, so that a stopped benchmark resumes, and the statistics that benchmarks print."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

FOLDER = Path(os.environ.get("NOISEPLAN_RESULTS", Path(__file__).parents[1] / "results"))


def saved(name: str, compute: Callable[[], Any]) -> Any:
    """The value stored under `name`, computed and stored first if it is missing."""
    path = FOLDER / f"{name}.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps(compute()))
        draft.replace(path)
    return json.loads(path.read_text())


def half_width(values: Sequence[float]) -> float:
    """Of the 95% Student interval of the mean."""
    return stats.t.ppf(0.975, len(values) - 1) * stats.sem(values) if len(values) > 1 else np.nan


def interval(values: Sequence[float], digits: int = 2, sign: str = "") -> str:
    return f"{np.mean(values):{sign}.{digits}f} ± {half_width(values):.{digits}f}"


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
