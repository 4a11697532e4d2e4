"""The one search for a learning rate, for designs and for studies."""

import numpy as np

from noiseplan.allocate.response import Array, Candidate, Paths, Scorer, mean_errors
from noiseplan.allocate.selection.advice import rounded

RATE_SPACING = 2.0


def best_rate(
    scorer: Scorer,
    candidate: Candidate,
    paths: Paths,
    first: Array,
    limits: tuple[float, float],
    halfway: bool = False,
) -> float:
    """Try the `first` values of `lr_scale`, and go on downhill for as long as an end wins, within `limits`.

    Between the best and its neighbours, either simulate the rates `halfway`, or trust a parabola for free.
    """
    scores: dict[float, float] = {}

    def around_best(*rates: float) -> tuple[list[float], float, list[float]]:
        """The best rate so far, between its neighbours if it has any. Where all diverge, the lowest."""
        if fresh := sorted(set(np.clip(rates, *limits)) - set(scores)):
            errors = mean_errors(scorer, [candidate.at_rate(rate) for rate in fresh], paths)
            scores.update(zip(fresh, errors, strict=True))
        tried = sorted(scores)
        place = tried.index(min(tried, key=scores.__getitem__))
        return tried[:place][-1:], tried[place], tried[place + 1 :][:1]

    below, best, above = around_best(*first)
    while (falling := not below and best > limits[0]) or (not above and best < limits[1]):
        below, best, above = around_best(best / RATE_SPACING if falling else best * RATE_SPACING)
    if halfway:
        return rounded(around_best(*np.sqrt(best * np.array(below + above)))[1])
    rates = [*below, best, *above]
    errors = [scores[rate] for rate in rates]
    if len(rates) < 3 or not np.isfinite(errors).all():
        return rounded(best)
    curvature, slope, _ = np.polyfit(np.log(rates), errors, 2)
    return rounded(np.exp(-slope / (2 * curvature)))
