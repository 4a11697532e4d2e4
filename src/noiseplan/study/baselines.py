"""What else labelled public data allows: training on it alone, or starting the private run from that.

A simulated private run has only the public records to learn from, so it can hardly beat training on them
without noise, however much the real run would. Scored on records that it trained on, it is flattered
instead. Public data alone is advised only if it matches even that score.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from noiseplan.study import verdict
from noiseplan.study.measuring.measurer import Bench, Entry
from noiseplan.study.measuring.variants import Variant, as_if_seen, warm_start
from noiseplan.study.rows import (
    ALONE,
    AS_DESIGNED,
    FLATTERED,
    MEASURES,
    UNIFORM,
    WARM,
    Arm,
    Row,
    corrected,
    rows_between,
)

_LEVEL = ("better", "as good")
_UNDERSTATED = " A real run, on more records than the simulation has, may still beat it."


def measure(bench: Bench, base: Variant, name: str, entry: Entry, cold: Arm) -> tuple[Row, ...]:
    """Both beside the plan `name`, whose runs from `base`'s own weights are `cold`."""
    with bench.opened(base) as measurer:
        rate, alone = measurer.public_alone()
        is_short = measurer.has_fewer_records(entry.plan)
    with bench.opened(base.then(partial(warm_start, rate))) as measurer:
        warm = measurer.measure({name: Entry(entry.plan, None, measurer.rates({name: entry})[name])})[name]
    arms = {ALONE: alone, WARM: warm}
    rows = corrected(row for way in arms for row in rows_between(AS_DESIGNED, way, arms[way], name, cold))
    if is_short and verdict.deciding(rows, "loss")[0].outcome not in ("worse", "diverged"):
        with bench.opened(replace(base, changes=(as_if_seen,))) as measurer:
            seen = measurer.measure({name: entry})[name]
        rows += corrected(rows_between(FLATTERED, ALONE, alone, name, seen))
    return tuple(row for row in rows if row.measure != "tracking")


def advice(rows: Sequence[Row]) -> list[str]:
    """For the verdict. Nothing, if the plan beats the one and is not beaten by the other."""
    alone, flattered, warm = (
        [row for row in rows if (row.scenario, row.method) == key]
        for key in ((AS_DESIGNED, ALONE), (FLATTERED, ALONE), (AS_DESIGNED, WARM))
    )
    found = []
    if _wins(flattered or alone, _LEVEL):
        found.append(
            "But if the private records resemble the public ones, the better advice is to train on the "
            f"public data alone, which costs no privacy: {_figures(alone, flattered)}."
        )
    elif _wins(alone, (*_LEVEL, "unresolved")):
        found.append(
            f"{_rival(alone[0]).capitalize()} is not shown to beat training on the public data alone, which "
            f"costs no privacy: {_figures(alone, flattered)}.{_UNDERSTATED if flattered else ''}"
        )
    if _wins(warm, ("better",)):
        found.append(
            "For a private run, the better advice is a warm start: train on the public data first, and "
            f"design again for those weights. That gives {_figures(warm)}."
        )
    return found


def notes(rows: Sequence[Row]) -> tuple[str, ...]:
    if not rows:
        return ()
    return (
        f"Public data alone is one run of Adam at a tuned rate, without clip or noise. The {WARM} trains so "
        f"on half of the records, then runs {rows[0].against} on the other half. Both are scored on the "
        "held-out public records, which favours them if the private records are of another kind.",
        "A simulated private run learns only from the public records, so it understates a real run on more "
        "records. Its score on records that it trained on stands in for the most that those could give.",
    )


def _wins(rows: Sequence[Row], outcomes: tuple[str, ...]) -> bool:
    """In the deciding measure, and without a clear loss of accuracy."""
    is_accurate = all(row.outcome != "worse" for row in rows if row.measure == "accuracy")
    return bool(rows) and is_accurate and verdict.deciding(rows, "loss")[0].outcome in outcomes


def _rival(row: Row) -> str:
    return "uniform noise" if row.against == UNIFORM else "the plan"


def _figures(rows: Sequence[Row], flattered: Sequence[Row] = ()) -> str:
    parts, seen = [], {row.measure: verdict.level(row.against_mean, row.measure) for row in flattered}
    for row in [*verdict.deciding(rows, "loss"), *(row for row in rows if row.measure == "accuracy")]:
        ours, theirs = (verdict.level(mean, row.measure) for mean in (row.mean, row.against_mean))
        aside = f" ({seen[row.measure]} on its training records)" if seen else ""
        parts.append(f"{MEASURES[row.measure]} {ours} against {_rival(row)}'s {theirs}{aside}")
    return ", and ".join(parts)
