"""The heat map of federated plans deployed under other cohorts and local steps."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.common.results import half_width

Grid = dict[tuple[int, int], dict[str, np.ndarray]]
"""For each (cohort, local steps), each plan's gain over uniform noise on every seed."""


def draw(measures: dict[str, Grid], plans: list[str], path: Path) -> None:
    figure = Figure(figsize=(2.15 * len(plans) + 1, 2.3 * len(measures) + 0.4), layout="constrained")
    panels = figure.subplots(len(measures), len(plans), sharex=True, sharey=True, squeeze=False)
    for row, (measure, grid) in zip(panels, measures.items(), strict=True):
        cohorts, steps = (sorted(set(axis)) for axis in zip(*grid, strict=True))
        reach = max(abs(values.mean()) for cell in grid.values() for values in cell.values())
        for axes, plan in zip(row, plans, strict=True):
            means = np.full((len(cohorts), len(steps)), np.nan)
            for (cohort, count), cell in grid.items():
                y, x, text = cohorts.index(cohort), steps.index(count), "refused"
                if plan in cell:
                    means[y, x] = cell[plan].mean()
                    text = f"{means[y, x]:+.1f}\n±{half_width(cell[plan]):.1f}"
                colour = "white" if abs(means[y, x]) > 0.6 * reach else "black"
                axes.text(x, y, text, ha="center", va="center", fontsize=9, color=colour)
            axes.imshow(means, cmap="RdBu", vmin=-reach, vmax=reach)
            axes.set_xticks(range(len(steps)), steps)
            axes.set_yticks(range(len(cohorts)), cohorts)
        row[0].set_ylabel("clients a round")
        row[-1].yaxis.set_label_position("right")
        row[-1].set_ylabel(measure)
    for top, bottom, plan in zip(panels[0], panels[-1], plans, strict=True):
        top.set_title(plan, fontsize=11)
        bottom.set_xlabel("local steps")
    figure.savefig(path, dpi=110)
