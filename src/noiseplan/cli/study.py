"""A study as tables in the terminal."""

from rich.table import Table
from rich.text import Text

from noiseplan.cli.report import console, listed, print_rows
from noiseplan.study import verdict
from noiseplan.study.report import tables
from noiseplan.study.result import Study
from noiseplan.study.rows import AS_DESIGNED, MEASURES, PRIVATE


def print_study(study: Study) -> None:
    """The verdict comes last, where it stays on the screen."""
    _print_table("Plans", tables.plan_table(study, "x"))
    _print_measures(study, AS_DESIGNED, "")
    if study.baselines:
        _print_table(f"Using the public data itself: gains over {study.best}", tables.baseline_table(study))
    deciding, transfer = tables.transfer_table(study)
    if transfer.lines:
        _print_table(f"Transfer: gains in {deciding}", transfer)
    if check := study.propagation:
        _print_table(f"Propagation check. {check.verdict}", tables.window_table(check, "step"))
    _print_measures(study, PRIVATE, ", on private data (outside the certificate)")
    print_rows(*listed("Notes", study.notes))
    console().print()
    print_verdict(study)


def print_verdict(study: Study) -> None:
    print_rows(*(("Warning", warning) for warning in study.warnings), ("Verdict", study.verdict))


def _print_measures(study: Study, scenario: str, suffix: str) -> None:
    for measure, rows in tables.by_measure(study, scenario).items():
        _print_table(MEASURES[measure].capitalize() + suffix, tables.measure_table(rows))


def _print_table(title: str, content: tables.Table) -> None:
    table = Table(box=None, pad_edge=False, header_style="italic")
    for name in content.header:
        table.add_column(name, overflow="fold")
    for line in content.lines:
        table.add_row(*map(_text, line))
    console().print(Text(title, "bold"), table, "", sep="\n")


def _text(cell: tables.Cell) -> Text:
    if isinstance(cell, str):
        return Text(cell)
    return Text(f"{cell.outcome} {verdict.gain(cell)}\n{verdict.interval(cell)}".rstrip("\n"))
