"""The rows of a study, arranged as the terminal and the page both show them."""

from typing import NamedTuple

from noiseplan.study.findings import Findings
from noiseplan.study.rows import ALONE, AS_DESIGNED, FLATTERED, MEASURES, PRIVATE, RECOMPUTED, UNIFORM, Row
from noiseplan.study.verdict import deciding, gain, interval, level


class TransferLine(NamedTuple):
    uniform: Row
    recomputed: Row | None
    accuracy: Row | None


def by_measure(study: Findings, scenario: str) -> dict[str, list[Row]]:
    """Against uniform noise, the deciding measure first."""
    found: dict[str, list[Row]] = {}
    rows = [row for row in study.rows if (row.scenario, row.against) == (scenario, UNIFORM)]
    for row in dict.fromkeys([*deciding(rows, study.objective), *rows]):
        found.setdefault(row.measure, []).append(row)
    return found


def baseline_table(study: Findings) -> list[tuple[str, ...]]:
    """A header, then a line for the recommended plan and one for each way to use the public data itself."""
    rows = list(dict.fromkeys([*deciding(study.baselines, "loss"), *study.baselines]))
    shown = [row for row in rows if row.measure in (rows[0].measure, "accuracy")]
    lines: dict[tuple[str, str], dict[str, str]] = {}
    for row in shown:
        plan = study.best + ", scored on its training records" * (row.scenario == FLATTERED)
        lines.setdefault(("plan", plan), {})[row.measure] = level(row.against_mean, row.measure)
        if row.scenario == AS_DESIGNED:
            name = (
                row.method if row.method == ALONE else f"{row.method}, then {study.best} at x{row.lr_scale:g}"
            )
            spread = f" ({interval(row)})" if interval(row) else ""
            cell = f"{level(row.mean, row.measure)}: {row.outcome} {gain(row)}{spread}"
            lines.setdefault(("public", name), {})[row.measure] = cell
    measures = list(dict.fromkeys(row.measure for row in shown))
    header = ("Training", *(MEASURES[measure].capitalize() for measure in measures))
    return [header, *((name, *map(cells.__getitem__, measures)) for (_, name), cells in lines.items())]


def transfer_lines(study: Findings) -> list[TransferLine]:
    rows = {(row.scenario, row.method, row.against, row.measure): row for row in study.rows}
    return [
        TransferLine(
            row,
            rows.get((row.scenario, row.method, RECOMPUTED, row.measure)),
            rows.get((row.scenario, row.method, UNIFORM, "accuracy")),
        )
        for row in deciding(study.rows, study.objective)
        if row.scenario not in (AS_DESIGNED, PRIVATE) and row.against == UNIFORM and row.method != RECOMPUTED
    ]
