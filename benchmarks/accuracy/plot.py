"""The README's plot of accuracy against epsilon."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.common.results import half_width


def draw(curves: dict[str, dict[float, np.ndarray]], path: Path) -> None:
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for label, points in curves.items():
        axes.errorbar(
            list(points),
            [values.mean() for values in points.values()],
            [half_width(values) for values in points.values()],
            label=label,
            color="#0b62a4" if label.startswith("noiseplan") else "#7a7a7a",
            linestyle="-" if "Poisson" in label else "--",
            marker="o" if "Poisson" in label else "s",
            markersize=4,
            capsize=2,
        )
    ticks = sorted({epsilon for points in curves.values() for epsilon in points})
    axes.set(
        xscale="log", xlabel="epsilon (delta 1e-5)", ylabel="test accuracy, %", title="Fashion-MNIST, MLP"
    )
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=130)
