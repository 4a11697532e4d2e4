"""The rows of a study, arranged as the terminal and the page both show them."""

from typing import NamedTuple

from noiseplan.study.findings import Findings
from noiseplan.study.rows import AS_DESIGNED, PRIVATE, RECOMPUTED, UNIFORM, Row
from noiseplan.study.verdict import deciding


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
