"""Plans, certificates, a survey and the demo's result, in plain words or as JSON."""

import json
import statistics
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from noiseplan.cli.plot import attack_plot, plot
from noiseplan.privacy.certificate import Certificate
from noiseplan.privacy.plan import Plan
from noiseplan.study.report.plans import attack_row, certificate_rows, plan_json, plan_rows, round_up

if TYPE_CHECKING:  # They import torch.
    from noiseplan.advice.survey import Survey
    from noiseplan.demo import DemoResult

_BAR, _LONGEST = 24, 3.0
"""The width of a survey's bars, and the multiple of the least noise that fills one."""


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Shows a warning without its source line where that line is ours, and so tells the user nothing."""
    usual, package = warnings.formatwarning, Path(__file__).parents[1]

    def plain(message: Any, category: type[Warning], filename: str, lineno: int, line: Any = None) -> str:
        if category is UserWarning and Path(filename).is_relative_to(package):
            return f"Warning: {message}\n"
        return usual(message, category, filename, lineno, line)

    warnings.formatwarning = plain
    try:
        yield
    finally:
        warnings.formatwarning = usual


def print_json(content: dict[str, Any]) -> None:
    print(json.dumps(content, allow_nan=False))


def demo_json(result: "DemoResult") -> dict[str, Any]:
    plain = ("accuracy", "uniform_accuracy", "learning_rate", "uniform_learning_rate", "records")
    return {name: getattr(result, name) for name in plain} | {
        "gain": {"estimate": result.gain.mean, "low": result.gain.low, "high": result.gain.high},
        "epsilon": result.plan.epsilon,
        "delta": result.plan.delta,
        "plan": plan_json(result.plan),
        "uniform_plan": plan_json(result.uniform_plan),
    }


def print_certificate(certificate: Certificate, steps: int, unit: str, *more: tuple[str, str]) -> None:
    print_rows(
        *certificate_rows(certificate, steps, unit),
        *more,
        *listed("Assumes", certificate.assumptions),
    )


def listed(label: str, items: Sequence[str]) -> list[tuple[str, str]]:
    return [("" if index else label, f"- {text}") for index, text in enumerate(items)]


def print_plan(plan: Plan) -> None:
    terminal = console()
    for line in plot(plan.noise_multipliers, terminal.width, terminal.options.ascii_only):
        terminal.print(line.rstrip(), no_wrap=True)
    terminal.print()
    print_rows(*plan_rows(plan))
    terminal.print()
    certificate, unit = plan.certificate, plan.privacy_unit
    print_certificate(certificate, plan.steps, unit, attack_row(certificate, unit))


def print_attacks(certificate: Certificate) -> None:
    terminal = console()
    terminal.print()
    for line in attack_plot(certificate, terminal.width, terminal.options.ascii_only):
        terminal.print(line, no_wrap=True)


def print_demo(result: "DemoResult") -> None:
    print_plan(result.plan)
    sizes = ", ".join(f"{count:,} {name}" for name, count in result.records.items() if count)
    table = Table(
        "Training", "Test accuracy", "Range", "Runs", "Learning rate", "Epsilon", box=None, pad_edge=False
    )
    for name, plan, accuracy, rate in (
        ("tuned Opacus", result.uniform_plan, result.uniform_accuracy, result.uniform_learning_rate),
        ("one fit call", result.plan, result.accuracy, result.learning_rate),
    ):
        spread = f"{min(accuracy):.1%} to {max(accuracy):.1%}"
        mean = f"{statistics.fmean(accuracy):.1%}"
        table.add_row(name, mean, spread, str(len(accuracy)), f"{rate:.3g}", round_up(plan.epsilon or 0))
    gain, low, high = (f"{100 * value:+.1f}" for value in result.gain[:3])
    console().print(
        f"\nA small MLP on handwritten digits, tested by cross-validation: {sizes} records. fit got the "
        "model, the records, the loss and the budget. Opacus also got a search for its rate and clip on the "
        "validation records, which is not charged to its epsilon.\n",
        table,
        f"\nThe gain in accuracy: {gain} points. Its 95% interval, over runs and test records, is "
        f"{low} to {high}.",
        sep="\n",
    )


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


def console() -> Console:
    return Console(markup=False, highlight=False, emoji=False)


def print_rows(*rows: tuple[str, str]) -> None:
    grid = Table.grid(padding=(0, 1))
    grid.add_column(style="bold", min_width=12)
    grid.add_column(overflow="fold")
    for label, text in rows:
        # Notes come from a file, and must not be able to send escape codes to the terminal.
        grid.add_row(label, Text("".join(each if each.isprintable() else " " for each in text)))
    console().print(grid)
