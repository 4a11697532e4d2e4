"""A study as tables in the terminal."""

from collections.abc import Sequence

from rich.table import Table
from rich.text import Text

from noiseplan.cli.report import console, listed, print_rows
from noiseplan.study import extents, verdict
from noiseplan.study.report.plans import guarantee, shaped_layers
from noiseplan.study.report.tables import baseline_table, by_measure, transfer_lines
from noiseplan.study.result import Study
from noiseplan.study.rows import AS_DESIGNED, MEASURES, PRIVATE, UNIFORM, Row


def print_study(study: Study) -> None:
    """The verdict comes last, where it stays on the screen."""
    _print_table(
        "Plans",
        ("Plan", "Spends", "Length", "Bands", "Geometry", "lr_scale", "Design time"),
        [
            (
                name,
                guarantee(plan.certificate),
                extents.in_words(plan) * extents.differ(study.plans),
                str(plan.bands),
                shaped_layers(plan),
                f"x{plan.lr_scale:g}",
                f"{study.design_seconds[name]:.1f} s" if name in study.design_seconds else "",
            )
            for name, plan in study.plans.items()
        ],
    )
    _print_measures(study, AS_DESIGNED, "")
    if study.baselines:
        header, *body = baseline_table(study)
        _print_table(f"Using the public data itself: gains over {study.best}", header, body)
    if lines := transfer_lines(study):
        measures = " or ".join(dict.fromkeys(MEASURES[line.uniform.measure] for line in lines))
        _print_table(
            f"Transfer: gains in {measures}",
            ("Model", "Plan", "Against uniform", "Against recomputed linearized", "Accuracy against uniform"),
            [(line.uniform.scenario, line.uniform.method, *map(_brief, line)) for line in lines],
        )
    if check := study.propagation:
        _print_table(
            f"Propagation check. {check.verdict}",
            ("Steps", "Predicted", "Measured", "95% interval"),
            [
                (
                    f"{part.start:,} to {part.stop - 1:,}",
                    f"{part.predicted:.3g}",
                    f"{part.measured:.3g}",
                    f"{part.low:.3g} to {part.high:.3g}",
                )
                for part in check.windows
            ],
        )
    _print_measures(study, PRIVATE, ", on private data (outside the certificate)")
    print_rows(*listed("Notes", study.notes))
    console().print()
    print_verdict(study)


def print_verdict(study: Study) -> None:
    print_rows(*(("Warning", warning) for warning in study.warnings), ("Verdict", study.verdict))


def _print_measures(study: Study, scenario: str, suffix: str) -> None:
    for measure, rows in by_measure(study, scenario).items():
        lines = [(UNIFORM, verdict.level(rows[0].against_mean, measure), "", "", "", "")]
        lines += [
            (
                row.method,
                verdict.level(row.mean, measure),
                verdict.gain(row),
                verdict.interval(row),
                verdict.chance(row),
                row.outcome,
            )
            for row in rows
        ]
        header = ("Plan", "Mean", "Gain", "95% interval", "Holm p", "Outcome")
        _print_table(MEASURES[measure].capitalize() + suffix, header, lines)


def _brief(row: Row | None) -> str:
    if row is None:
        return ""
    return "\n".join(filter(None, [f"{row.outcome} {verdict.gain(row)}", verdict.interval(row)]))


def _print_table(title: str, header: tuple[str, ...], lines: Sequence[tuple[str, ...]]) -> None:
    """Empty columns are left out."""
    used = [index for index in range(len(header)) if any(line[index] for line in lines)]
    table = Table(box=None, pad_edge=False, header_style="italic")
    for index in used:
        table.add_column(header[index], overflow="fold")
    for line in lines:
        table.add_row(*(Text(line[index]) for index in used))
    console().print(Text(title, "bold"), table, "", sep="\n")
