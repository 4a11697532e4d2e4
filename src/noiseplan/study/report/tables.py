"""The rows of a study, arranged as the terminal and the page both show them."""

from collections.abc import Sequence
from typing import NamedTuple

from noiseplan.allocate.linearity import PropagationCheck
from noiseplan.study import extents
from noiseplan.study.findings import Findings
from noiseplan.study.report.plans import guarantee
from noiseplan.study.rows import ALONE, AS_DESIGNED, FLATTERED, MEASURES, PRIVATE, RECOMPUTED, UNIFORM, Row
from noiseplan.study.verdict import chance, deciding, gain, interval, level

Cell = str | Row
"""A row stands for its outcome, its gain and its interval."""


class Table(NamedTuple):
    header: Sequence[str]
    lines: Sequence[Sequence[Cell]]


def plan_table(study: Findings, times: str) -> Table:
    """`times` is the sign to put before a factor."""
    lines, lengths_differ = [], len(set(map(extents.extent_of, study.plans.values()))) > 1
    for name, plan in study.plans.items():
        length = extents.in_words(plan) if lengths_differ else ""
        count = len(plan.geometry.layers) if plan.geometry else 0
        layers = f"{count} layer{'s' * (count > 1)}" if count else ""
        factor = f"{times}{plan.lr_scale:g}"
        if (tested := study.lr_scales.get(name, plan.lr_scale)) != plan.lr_scale:
            factor += f", tested at {times}{tested:g}"
        seconds = f"{study.design_seconds[name]:.1f} s" if name in study.design_seconds else ""
        lines.append((name, guarantee(plan.certificate), length, str(plan.bands), layers, factor, seconds))
    return _table(("Plan", "Spends", "Length", "Bands", "Geometry", "lr_scale", "Design time"), lines)


def by_measure(study: Findings, scenario: str) -> dict[str, list[Row]]:
    """Against uniform noise, the deciding measure first."""
    found: dict[str, list[Row]] = {}
    rows = [row for row in study.rows if (row.scenario, row.against) == (scenario, UNIFORM)]
    for row in dict.fromkeys([*deciding(rows, study.objective), *rows]):
        found.setdefault(row.measure, []).append(row)
    return found


def measure_table(rows: Sequence[Row]) -> Table:
    """Of one entry of `by_measure`."""
    measure = rows[0].measure
    lines = [(UNIFORM, level(rows[0].against_mean, measure), "", "", "", "")]
    for row in rows:
        lines.append(
            (row.method, level(row.mean, measure), gain(row), interval(row), chance(row), row.outcome)
        )
    return _table(("Plan", "Mean", "Gain", "95% interval", "Holm p", "Outcome"), lines)


def baseline_table(study: Findings) -> Table:
    """A line for the recommended plan and one for each way to use the public data itself."""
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
    return Table(header, [(name, *map(cells.__getitem__, measures)) for (_, name), cells in lines.items()])


def transfer_table(study: Findings) -> tuple[str, Table]:
    """The measures that decide, in words, and a line for each plan under each changed description."""
    rows = {(row.scenario, row.method, row.against, row.measure): row for row in study.rows}
    lines: list[tuple[Cell, ...]] = []
    measures = []
    for row in deciding(study.rows, study.objective):
        if row.scenario not in (AS_DESIGNED, PRIVATE) and row.against == UNIFORM and row.method != RECOMPUTED:
            recomputed = rows.get((row.scenario, row.method, RECOMPUTED, row.measure), "")
            accuracy = rows.get((row.scenario, row.method, UNIFORM, "accuracy"), "")
            lines.append((row.scenario, row.method, row, recomputed, accuracy))
            measures.append(MEASURES[row.measure])
    header = "Model", "Plan", "Against uniform", "Against recomputed linearized", "Accuracy against uniform"
    return " or ".join(dict.fromkeys(measures)), _table(header, lines)


def window_table(check: PropagationCheck, unit: str) -> Table:
    lines = []
    for part in check.windows:
        steps, spread = f"{part.start:,} to {part.stop - 1:,}", f"{part.low:.3g} to {part.high:.3g}"
        lines.append((steps, f"{part.predicted:.3g}", f"{part.measured:.3g}", spread))
    return Table((f"{unit.capitalize()}s", "Predicted", "Measured", "95% interval"), lines)


def _table(header: Sequence[str], lines: Sequence[Sequence[Cell]]) -> Table:
    """Empty columns are left out."""
    used = [index for index in range(len(header)) if any(line[index] for line in lines)]
    return Table([header[index] for index in used], [[line[index] for index in used] for line in lines])
