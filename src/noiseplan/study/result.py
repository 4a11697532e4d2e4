"""What a study found, and its JSON and CSV."""

import csv
import io
import json
import math
import os
from collections.abc import Mapping
from dataclasses import asdict, astuple, dataclass, field, fields
from pathlib import Path
from typing import Any

from noiseplan.allocate.response import Array
from noiseplan.allocate.selection.linearity import PropagationCheck
from noiseplan.errors import NoiseplanError
from noiseplan.files import write_text
from noiseplan.privacy.plan import Plan
from noiseplan.study.report.description import plan_json
from noiseplan.study.rows import Row

FORMAT, VERSION = "noiseplan-study", 1
SUFFIXES = (".html", ".json", ".csv")


@dataclass(frozen=True, kw_only=True, eq=False)
class Study:
    """The result of `compare`. `best` names the plan that the verdict recommends, which may be "uniform"."""

    verdict: str
    best: str
    warnings: tuple[str, ...] = ()
    outside_certificate: bool = False
    """Whether private data was read."""
    objective: str = field(repr=False)
    plans: Mapping[str, Plan] = field(repr=False)
    design_seconds: Mapping[str, float] = field(repr=False)
    lr_scales: Mapping[str, float] = field(repr=False)
    """The factor on the recipe's learning rate that each plan ran at."""
    rows: tuple[Row, ...] = field(default=(), repr=False)
    survival: Array = field(repr=False)
    """The predicted error at the end of the run from unit noise at each step."""
    propagation: PropagationCheck | None = field(default=None, repr=False)
    notes: tuple[str, ...] = field(default=(), repr=False)
    """How it was measured."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .html, .json or .csv report. An existing file is replaced whole or not at all."""
        suffix = report_suffix(path)
        if suffix == ".html":
            from noiseplan.study.report.page import page  # Matplotlib is slow to import.

            text = page(self)
        else:
            text = as_csv(self) if suffix == ".csv" else json.dumps(as_json(self), allow_nan=False) + "\n"
        write_text(path, text)


def report_suffix(path: str | os.PathLike[str]) -> str:
    if (suffix := Path(path).suffix.lower()) not in SUFFIXES:
        raise NoiseplanError(f"Cannot write {path}: a report's name ends in {', '.join(SUFFIXES)}.")
    return suffix


def as_json(study: Study) -> dict[str, Any]:
    plain = ("outside_certificate", "verdict", "best", "warnings", "objective", "notes")
    check = study.propagation
    return _finite(
        {"format": FORMAT, "version": VERSION}
        | {name: getattr(study, name) for name in plain}
        | {
            "design_seconds": dict(study.design_seconds),
            "lr_scales": dict(study.lr_scales),
            "rows": [asdict(row) for row in study.rows],
            "propagation": check
            and {"holds": check.holds, "verdict": check.verdict, "windows": [*map(asdict, check.windows)]},
            "survival": study.survival.tolist(),
            "plans": {name: plan_json(plan) for name, plan in study.plans.items()},
        }
    )


def as_csv(study: Study) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(column.name for column in fields(Row))
    writer.writerows(map(_inert, astuple(row)) for row in study.rows)
    return text.getvalue()


def _inert(cell: object) -> object:
    """A spreadsheet runs text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell


def _finite(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
