"""From measured runs to the rows of a study: gains, their intervals and their outcomes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Literal

import numpy as np

from noiseplan.allocate.response import Array
from noiseplan.allocate.selection.intervals import LEVEL, student
from noiseplan.allocate.selection.verdicts import CLEAR_GAIN

UNIFORM, RECOMPUTED = "uniform", "recomputed linearized"
AS_DESIGNED, PRIVATE = "as designed", "private data"
ALONE, WARM, FLATTERED = "public data alone", "warm start", "plan scored on its training records"
MEASURES = {
    "error": "exact error",
    "scaled_loss": "held-out loss after temperature scaling",
    "loss": "held-out loss",
    "accuracy": "accuracy",
    "tracking": "tracking error",
}
MARGINS = defaultdict(lambda: CLEAR_GAIN, accuracy=0.002, error=1e-9)
"""A whole interval this close to zero means that two plans are as good as each other."""
OVERFLOW = 1e100
"""Beyond this a run has diverged, and a variance would not fit in a float."""

Outcome = Literal["better", "worse", "as good", "unresolved", "diverged"]
_Figure = float | None


@dataclass(frozen=True)
class Arm:
    """One plan's runs in one scenario. Each measure is (repeats, folds of records)."""

    values: Mapping[str, Array]
    lr_scale: float
    design_seconds: float | None


@dataclass(frozen=True)
class Row:
    """One measure of `method` beside `against`. A number is None where runs diverged.

    A positive `gain` favours `method`: a difference for accuracy, and otherwise a share of `against_mean`.
    `low` to `high` is its 95% interval, and `p_value` has Holm's correction.
    """

    scenario: str
    method: str
    against: str
    measure: str
    outcome: Outcome
    mean: float | None
    against_mean: float | None
    gain: float | None
    low: float | None
    high: float | None
    p_value: float | None
    lr_scale: float
    against_lr_scale: float
    design_seconds: float | None
    outside_certificate: bool


def tabulate(scenarios: Mapping[str, Mapping[str, Arm]]) -> tuple[Row, ...]:
    return corrected(
        row
        for scenario, arms in scenarios.items()
        for method, against in _pairs(scenario, arms)
        for row in rows_between(scenario, method, arms[method], against, arms[against])
    )


def rows_between(scenario: str, method: str, ours: Arm, against: str, theirs: Arm) -> Iterator[Row]:
    """One for each measure that both have. They await Holm's correction."""
    settings = ours.lr_scale, theirs.lr_scale, ours.design_seconds, scenario == PRIVATE
    for measure in MEASURES:
        if measure in ours.values and measure in theirs.values:
            found = _compared(ours.values[measure], theirs.values[measure], measure)
            yield Row(scenario, method, against, measure, *found, *settings)


def corrected(uncorrected: Iterable[Row]) -> tuple[Row, ...]:
    # A family asks one question of one measure: all plans against uniform noise, say, in every transfer.
    rows, families = list(uncorrected), defaultdict(list)
    for index, row in enumerate(rows):
        if row.p_value is not None and not row.low == row.high == 0:
            setting = row.scenario if row.scenario in (AS_DESIGNED, PRIVATE) else None
            families[setting, row.measure, row.against == UNIFORM].append((index, row.p_value))
    for family in families.values():
        for (index, _), p_value in zip(family, holm([p_value for _, p_value in family]), strict=True):
            row = rows[index] = replace(rows[index], p_value=p_value)
            if row.outcome == "unresolved" and p_value < LEVEL:
                rows[index] = replace(row, outcome="better" if (row.gain or 0) > 0 else "worse")
    return tuple(rows)


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted so that the chance of any false finding in the family is at most the level."""
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1)[np.argsort(order)].tolist()


def _pairs(scenario: str, arms: Mapping[str, Arm]) -> Iterable[tuple[str, str]]:
    plans = [name for name in arms if name not in (UNIFORM, RECOMPUTED)]
    yield from ((name, UNIFORM) for name in arms if name != UNIFORM)
    if RECOMPUTED in arms:
        yield from ((name, RECOMPUTED) for name in plans)
    if scenario in (AS_DESIGNED, PRIVATE):
        yield from ((later, earlier) for earlier, later in combinations(plans, 2))


def _compared(
    ours: Array, theirs: Array, measure: str
) -> tuple[Outcome, _Figure, _Figure, _Figure, _Figure, _Figure, _Figure]:
    mean, level = (float(part.mean()) if (abs(part) < OVERFLOW).all() else None for part in (ours, theirs))
    outcome: Outcome
    gain = low = high = p_value = None
    if mean is None or level is None:
        outcome = "diverged" if mean is None else "better"
    else:
        scale = -1 if measure == "accuracy" else abs(level) or abs(mean) or 1
        gain, low, high, p_value = student((theirs - ours) / scale + 0.0)
        outcome = "as good" if max(-low, high) <= MARGINS[measure] else "unresolved"
    return outcome, mean, level, gain, low, high, p_value
