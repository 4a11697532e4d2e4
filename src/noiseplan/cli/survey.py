"""A survey as a table, with a bar for each choice's noise."""

from typing import TYPE_CHECKING

from rich.table import Table

from noiseplan.cli.report import console

if TYPE_CHECKING:
    from noiseplan.advice.survey import Survey

_BAR = 24
_LONGEST = 3.0
"""The multiple of the least noise that fills a bar."""


def print_survey(survey: "Survey") -> None:
    terminal, least = console(), min(row.noise for row in survey.rows)
    block = "#" if terminal.options.ascii_only else "█"
    table = Table(box=None, pad_edge=False)
    for name in ("Epochs", "Batch", "Steps", "Bands", "Rate", "Noise"):
        table.add_column(name, justify="right")
    table.add_column(no_wrap=True)
    for row in survey.rows:
        bar = block * round(_BAR * min(row.noise / least / _LONGEST, 1))
        table.add_row(
            *(f"{count:,}" for count in (row.epochs, row.batch_size, row.steps, row.bands)),
            f"{row.learning_rate:g}" if row.learning_rate else "",
            f"{row.noise / least:.2f}",
            bar + " <" * (row == survey.recommended),
        )
    terminal.print(table)
    terminal.print(f"\nNoise is what survives in the model, as a multiple of the least.\n{survey.verdict}")
