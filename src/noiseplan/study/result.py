"""A finished study, and its JSON and CSV."""

import csv
import io
import json
import os
from dataclasses import asdict, astuple, dataclass, fields
from pathlib import Path
from typing import Any

from noiseplan.arguments import UserPath, validated
from noiseplan.errors import NoiseplanError
from noiseplan.files import write_text
from noiseplan.study.findings import Findings
from noiseplan.study.report.plans import plan_json
from noiseplan.study.rows import Row

FORMAT, VERSION = "noiseplan-study", 1
SUFFIXES = (".html", ".json", ".csv")


@validated()
@dataclass(frozen=True, kw_only=True, eq=False)
class Study(Findings):
    """The result of `compare`. docs/compare.md explains the fields of a row, and the reports.

    >>> import noiseplan as npl
    >>> study = npl.compare(npl.Linear([0, 1 / 3]), npl.Budget(rho=1))
    >>> study.best, study.rows[0].outcome, round(study.rows[0].gain, 2)
    ('auto', 'better', 0.2)

    Args:
        verdict, best: The conclusion, and the name of the plan that it recommends, which may be "uniform".
        warnings, notes: What to beware of, and how it was measured.
        objective, outside_certificate: What plans were judged by, and whether private data was read.
        plans, design_seconds, lr_scales: By name. A plan's `lr_scale` is the one at which it was tested.
        rows: One for each scenario, pair of plans and measure.
        baselines: Like rows, for training on the public data alone and for a warm start, beside `best`.
        survival: The predicted error at the end of the run from unit noise at each step.
        propagation: Whether real noise bears that out; None where nothing was simulated.
    """

    @validated()
    def save(self, path: UserPath) -> None:
        """Write a .html, .json or .csv report. An existing file is replaced whole or not at all.

        Raises:
            NoiseplanError: The name has another ending, or the file cannot be written.
        """
        suffix = report_suffix(path)
        if suffix == ".html":
            from noiseplan.study.report.page import page  # Matplotlib is slow to import.

            text = page(self)
        else:
            text = as_csv(self) if suffix == ".csv" else json.dumps(as_json(self), allow_nan=False) + "\n"
        write_text(path, text)


def report_suffix(path: str | os.PathLike[str]) -> str:
    if (suffix := Path(path).suffix.lower()) not in SUFFIXES:
        raise NoiseplanError(f"Cannot write {path}: a report's path ends in {', '.join(SUFFIXES)}.")
    return suffix


def as_json(study: Study) -> dict[str, Any]:
    plain = ("outside_certificate", "verdict", "best", "warnings", "objective", "notes")
    check = study.propagation
    content = (
        {"format": FORMAT, "version": VERSION}
        | {name: getattr(study, name) for name in plain}
        | {
            "design_seconds": dict(study.design_seconds),
            "lr_scales": dict(study.lr_scales),
            "rows": [asdict(row) for row in study.rows],
            "baselines": [asdict(row) for row in study.baselines],
            "propagation": check
            and {"holds": check.holds, "verdict": check.verdict, "windows": [*map(asdict, check.windows)]},
            "survival": study.survival.tolist(),
            "plans": {name: plan_json(plan) for name, plan in study.plans.items()},
        }
    )
    return json.loads(json.dumps(content), parse_constant=lambda _: None)  # JSON has no infinity or NaN.


def as_csv(study: Study) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(column.name for column in fields(Row))
    writer.writerows(map(_inert, astuple(row)) for row in study.rows)
    return text.getvalue()


def _inert(cell: object) -> object:
    """A spreadsheet runs text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell
