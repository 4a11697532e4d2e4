"""What the rows of a study amount to, in plain words."""

from collections.abc import Sequence

from noiseplan.study.rows import AS_DESIGNED, MEASURES, PRIVATE, RECOMPUTED, UNIFORM, Row

LARGE_LOSS = 0.25
"""Warned of even if unresolved: one run that nearly diverges widens an interval as much as it moves it."""
OUTSIDE = (
    "Outside the certificate: this study read private data with no privacy guarantee. "
    "No certificate covers its results, or any choice made from them."
)


def deciding(rows: Sequence[Row], objective: str) -> list[Row]:
    """In each scenario, the rows of the measure that the plans were designed for."""
    order = ("error", "tracking") if objective == "tracking" else ("error", "scaled_loss", "loss")
    present = {(row.scenario, row.measure) for row in rows}
    return [row for row in rows if row.measure == next(m for m in order if (row.scenario, m) in present)]


def conclude(rows: Sequence[Row], objective: str) -> tuple[str, str]:
    """The plan to use, and why. Only the public runs of the unchanged description count."""
    rows = [row for row in rows if row.scenario == AS_DESIGNED]
    decisive = deciding(rows, objective)
    contest = sorted((row for row in decisive if row.against == UNIFORM), key=_standing)
    if not contest:
        return UNIFORM, "Unresolved: no plan could be designed, so uniform noise is kept."
    lead = contest[0]
    if lead.mean is None and lead.against_mean is None:
        return UNIFORM, "Unresolved: the runs diverge under every plan. Lower the rate, or raise the budget."
    if lead.low == lead.high == 0 and lead.measure != "error":
        return UNIFORM, f"Uniform is as good here: {lead.method} gives the same results as uniform noise."
    findings = [f"With {lead.method}, {finding(lead)}."]
    for row in rows:
        is_beside = (row.method, row.against) == (lead.method, UNIFORM) and row is not lead
        if is_beside and (row.measure == "accuracy" or (row.measure, row.outcome) == ("loss", "worse")):
            findings.append(f"Its {finding(row)}{', which is unresolved' * (row.outcome == 'unresolved')}.")
    if (lead.lr_scale, lead.against_lr_scale) != (1, 1):
        findings.append(
            f"It ran at {lead.lr_scale:g} times the recipe's learning rate and uniform noise at "
            f"{lead.against_lr_scale:g} times, each tuned by the same search."
        )
    if lead.outcome != "better":
        opening = {
            "unresolved": "Unresolved: no plan is shown to beat uniform noise.",
            "as good": "Uniform is as good here.",
        }.get(lead.outcome, "Keep uniform noise: it beats every other plan.")
        return UNIFORM, " ".join([opening, *findings])
    close = [
        row.against if row.method == lead.method else row.method
        for row in decisive
        if row.against != UNIFORM
        and lead.method in (row.method, row.against)
        and row.outcome in ("unresolved", "as good")
    ]
    if close:
        findings.append(f"It is not shown to beat {' or '.join(close)}.")
    return lead.method, " ".join([f"Use {lead.method}: it beats uniform noise.", *findings])


def losses(rows: Sequence[Row], objective: str) -> list[str]:
    """A warning for each plan and changed description under which uniform noise does better, or may."""
    decisive = deciding(rows, objective)
    found: dict[tuple[str, str], str] = {}
    for row in sorted(rows, key=lambda row: (row.outcome == "unresolved", row not in decisive)):
        counts = row in decisive or (row.measure == "accuracy" and objective == "loss")
        if not counts or row.scenario == AS_DESIGNED or row.against != UNIFORM or row.method == RECOMPUTED:
            continue
        if row.outcome == "worse" or (row.outcome == "diverged" and row.against_mean is not None):
            verb = "loses"
        elif row.outcome == "unresolved" and ((row.high or 0) < 0 or (row.gain or 0) < -LARGE_LOSS):
            verb = "may lose"
        else:
            continue
        warning = f"{_where(row.scenario)}, {row.method} {verb} to uniform noise: its {finding(row)}."
        found.setdefault((row.scenario, row.method), warning)
    return list(found.values())


def without_geometry(dropped: Sequence[tuple[str, str]]) -> list[str]:
    """From pairs of a plan and a scenario. What does not fit the description is said once."""
    return [
        f"{_where(scenario)}, {name} ran without its geometry, which was designed for other layers. "
        "Training would do the same, and the certificate holds."
        for name, scenario in dropped
        if scenario == AS_DESIGNED or (name, AS_DESIGNED) not in dropped
    ]


def _where(scenario: str) -> str:
    return {AS_DESIGNED: "In this study", PRIVATE: "On private data"}.get(scenario, f'Under "{scenario}"')


def finding(row: Row) -> str:
    if row.gain is None:
        return "runs diverge" if row.mean is None else f"runs stay finite where {row.against} noise diverges"
    is_accuracy = row.measure == "accuracy"
    size = f"{abs(row.gain) * 100:.1f}{' points' if is_accuracy else '%'}"
    direction = "higher" if (row.gain >= 0) == is_accuracy else "lower"
    spread = f" (95% interval of the gain: {interval(row)})" if interval(row) else ""
    return f"{MEASURES[row.measure]} is {size} {direction}{spread}"


def gain(row: Row) -> str:
    return "" if row.gain is None else _amount(row, row.gain) + " pt" * (row.measure == "accuracy")


def interval(row: Row) -> str:
    if row.low is None or row.high is None or row.low == row.high:
        return ""
    return f"{_amount(row, row.low)} to {_amount(row, row.high)}"


def level(value: float | None, measure: str) -> str:
    if value is None:
        return "diverged"
    return f"{value:.1%}" if measure == "accuracy" else f"{value:.4g}"


def chance(row: Row) -> str:
    if row.p_value is None or row.measure == "error":
        return ""
    return "<0.001" if row.p_value < 0.001 else f"{row.p_value:.3f}"


def _amount(row: Row, value: float) -> str:
    digits = f"{value * 100:+.1f}" if abs(value) < 1e3 else f"{value * 100:+.2g}"
    return digits if row.measure == "accuracy" else f"{digits}%"


def _standing(row: Row) -> tuple[int, float]:
    return ("better", "unresolved", "as good", "worse", "diverged").index(row.outcome), row.mean or 0
