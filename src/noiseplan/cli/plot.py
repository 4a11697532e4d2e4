"""A schedule and a certificate's attack rates, in block characters."""

import numpy as np

from noiseplan.privacy.certificate import Certificate
from noiseplan.privacy.checks import Floats
from noiseplan.study.report.plans import ATTACKS_TITLE, FALSE_POSITIVE_RATES, percent

_HEIGHT, _LABEL = 8, 9


def plot(sigmas: Floats, width: int, ascii_only: bool = False) -> list[str]:
    """Each column is the mean of its steps. The axis starts at zero, or is logarithmic for a wide range."""
    blocks = "    ::::#" if ascii_only else " ▁▂▃▄▅▆▇█"
    columns = max(min(width, 100) - _LABEL - 2, 10)
    logarithmic = sigmas.max() > 20 * sigmas.min()
    heights = np.log(2 * sigmas / sigmas.min()) if logarithmic else sigmas
    if len(sigmas) < columns:
        means = np.repeat(heights, columns // len(sigmas))
    else:
        edges = np.linspace(0, len(sigmas), columns + 1).astype(int)
        means = np.add.reduceat(heights, edges[:-1]) / np.diff(edges)
    eighths = np.maximum(np.rint(means / heights.max() * _HEIGHT * 8), 1).astype(int)
    labels = {_HEIGHT - 1: f"{sigmas.max():.3g}", 0: f"{sigmas.min() / 2:.3g}" if logarithmic else "0"}
    rows = [
        f"{labels.get(row, ''):>{_LABEL}} |" + "".join(blocks[n] for n in np.clip(eighths - 8 * row, 0, 8))
        for row in reversed(range(_HEIGHT))
    ]
    title = "Noise multiplier by step" + (" (log scale)" if logarithmic else "")
    return [title, *rows, " " * (_LABEL + 2) + "0" + f"{len(sigmas) - 1:,}".rjust(len(means) - 1)]


def attack_plot(certificate: Certificate, width: int, ascii_only: bool = False) -> list[str]:
    """A bar for each false positive rate, whose full length is 100%."""
    columns, block = max(min(width, 100) - 2 * _LABEL - 4, 10), "#" if ascii_only else "█"
    lines = [ATTACKS_TITLE]
    for rate in FALSE_POSITIVE_RATES:
        found = certificate.attack_rate(rate)
        bar = block * round(found * columns)
        lines.append(f"{100 * rate:>{_LABEL - 1}g}% |{bar:{columns}}| {percent(found)}")
    return lines
