"""The report's charts, as SVG to set in a page."""

import io
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter

from noiseplan.allocate.linearity import PropagationCheck
from noiseplan.allocate.response import Array
from noiseplan.privacy.certificate import Certificate
from noiseplan.study.rows import UNIFORM, Row

MAX_POINTS = 1_000
GREY = "#6b7280"
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#5d3a9b", "#8c510a")
_STYLE = {
    "text.parse_math": False,  # Names are text, even with dollar signs.
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.formatter.useoffset": False,
}


def _chart(draw: Callable[..., None]) -> Callable[..., str]:
    @wraps(draw)
    def svg(key: str, *arguments: Any) -> str:
        """`key` keeps its ids apart from those of the page's other charts."""
        text = io.StringIO()
        with style.context(["default", _STYLE | {"svg.hashsalt": key}]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser's fonts draw the text.
            figure = Figure(figsize=(4.6, 2.2), layout="constrained")
            draw(figure.subplots(), *arguments)
            figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
        markup = text.getvalue()
        return re.sub(r'<g id="[^"]*"', "<g", markup[markup.index("<svg") :])

    return svg


@_chart
def over_time(axes: Axes, curves: Mapping[str, Array], colours: Mapping[str, str], unit: str) -> None:
    """Long runs are drawn as the means of equal spans."""
    for name, values in curves.items():
        edges = np.linspace(0, len(values), min(len(values), MAX_POINTS) + 1).astype(int)
        means = np.add.reduceat(values, edges[:-1]) / np.diff(edges)
        width = 3.6 if name == UNIFORM else 1.6  # It must show from under a plan with the same noise.
        axes.stairs(means, edges, baseline=None, color=colours[name], linewidth=width)
    drawn = np.concatenate(list(curves.values()))
    if 0 < 20 * drawn.min() < drawn.max():
        _logarithmic(axes)
    else:
        axes.set_ylim(0, 1.1 * drawn.max() or 1)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.set_xlabel(unit)


@_chart
def gains(axes: Axes, rows: Sequence[Row], colours: Mapping[str, str]) -> None:
    for place, row in enumerate(rows):
        if row.gain is not None and row.low is not None and row.high is not None:
            axes.plot([100 * row.low, 100 * row.high], [place, place], color=colours[row.method], linewidth=2)
            axes.plot(100 * row.gain, place, "o", color=colours[row.method])
    axes.axvline(0, color=GREY, linewidth=1)
    axes.set_yticks(range(len(rows)), [row.method[:18] + "…" * (len(row.method) > 18) for row in rows])
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_xlabel(f"gain over uniform noise, in {'points' if rows[0].measure == 'accuracy' else '%'}")
    axes.figure.set_figheight(0.7 + 0.25 * len(rows))  # type: ignore[union-attr]


@_chart
def windows(axes: Axes, check: PropagationCheck, unit: str) -> None:
    table = np.array([[part.predicted, part.measured, part.low, part.high] for part in check.windows])
    predicted, measured, low, high = np.where(np.isfinite(table), table, np.nan).T
    places = np.arange(len(table))
    axes.plot(places - 0.1, predicted, "s", color=GREY, label="predicted")
    axes.plot(places + 0.1, measured, "o", color=COLOURS[0], label="measured")
    axes.vlines(places + 0.1, low, high, color=COLOURS[0])
    means = table[:, :2][np.isfinite(table[:, :2])]
    if means.size and 0 < 20 * means.min() < means.max():
        axes.set_ylim(means.min() / 3, means.max() * 3)
        _logarithmic(axes)
    axes.set_xticks(places, [f"{part.start:,} to {part.stop - 1:,}" for part in check.windows])
    axes.set_xlabel(f"{unit}s")
    axes.legend(frameon=False)


@_chart
def attack_rates(axes: Axes, certificate: Certificate, colour: str) -> None:
    rates = np.geomspace(1e-4, 1, 120)
    axes.loglog(100 * rates, 100 * certificate.attack_rate(rates), color=colour, label="at most")
    axes.loglog(100 * rates, 100 * rates, "--", color=GREY, linewidth=1, label="guessing")
    _logarithmic(axes)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set(xlabel="false positive rate, in %", ylabel="true positive rate, in %")
    axes.legend(frameon=False)


def _logarithmic(axes: Axes) -> None:
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:g}")  # The usual labels are mathtext.
    axes.yaxis.set_minor_formatter(NullFormatter())
