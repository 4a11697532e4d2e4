"""Finds each column's mean and spread from the releases. It sees no record, and so can only cost accuracy.

Each histogram shows a column's distances from its centre so far. While they are all alike, as with a year,
the centre moves there and the next histogram looks closer. Once they differ, the column is settled, and only
its outliers vote again, which leaves more of each record's vote for the other columns.
"""

import math
from dataclasses import dataclass, field

import numpy as np
from scipy import ndimage, stats

from noiseplan.tables.releases import BINS, HISTOGRAMS, Releases

FALSE_ALARM = 1e-3
"""About the chance that noise passes for a value, anywhere in one release."""
ALIKE = 0.75
"""If three bins hold this much of a histogram, the distances may all be the same."""
FILLED, LIKELY, CERTAIN = 1.5, 3.3, 7.5
"""In deviations of the noise."""
FAR = 8.0
"""Times the size that is known."""
OUTLIER = 3.0
"""In spreads."""
LONGEST_TAIL = 2.0
"""A tail is taken to go on as far again as it is seen to go, but no more than this many times."""
TAIL_CAUTION = 5.0
"""The deviations of the noise that are added to the variance of an input with a tail."""
TOLERATED_NOISE = 0.15
"""In a mean square. What the budget can do better than this, it partly spends on seeing longer tails."""
_ONE = int(np.flatnonzero(BINS == 1)[0])


@dataclass
class _Column:
    centre: float = 0.0
    spread: float | None = None
    """None until some of its values are seen."""
    is_settled: bool = False
    has_tail: bool = False
    looks: list[np.ndarray] = field(default_factory=list)
    """Its histograms since it last changed, in deviations of their noise."""

    @property
    def beyond(self) -> float:
        return OUTLIER * (self.spread or 0) * self.is_settled

    def learn(self, histogram: np.ndarray, threshold: float) -> None:
        self.looks.append(histogram)
        evidence = np.sum(self.looks, 0) / math.sqrt(len(self.looks))
        votes = np.where(_convincing(evidence, self._thresholds(evidence, threshold)), evidence, 0)
        filled = np.flatnonzero(votes)
        is_one_hot = evidence[_ONE] > LIKELY and abs(filled - _ONE).max(initial=0) <= 1
        if self.spread is None and is_one_hot:
            self.centre, self.spread, self.is_settled = 0.5, 0.5, True
        elif not len(filled):
            return
        elif self.is_settled:
            # The few values that make up most of a long tail's variance are too few to be seen.
            outlying = math.sqrt(np.average(BINS**2, weights=votes))
            length = min(outlying / self.beyond, LONGEST_TAIL)
            self.spread, self.has_tail = max(self.spread or 0, length * outlying / OUTLIER), True
        else:
            self._locate(votes, is_one_run=bool(np.ptp(filled) < len(filled)))
        self.looks = []

    def _thresholds(self, evidence: np.ndarray, usual: float) -> np.ndarray:
        """Less convinces at the start of a tail. Far out, noise taken for a value would ruin the column."""
        sizes = abs(BINS)
        known = self.beyond or min(sizes[evidence.argmax()], FAR * (self.spread or math.inf))
        is_near = (sizes > self.beyond / 2) & (sizes < 2 * self.beyond)
        return np.select([is_near, sizes > FAR * known], [LIKELY, CERTAIN], usual)

    def _locate(self, votes: np.ndarray, *, is_one_run: bool) -> None:
        fullest = np.convolve(votes, np.ones(3), "same").argmax()
        alike = np.where(abs(np.arange(len(BINS)) - fullest) <= 1, votes, 0)
        self.is_settled = not (is_one_run and alike.sum() > ALIKE * votes.sum())
        shift = float(np.average(BINS, weights=votes if self.is_settled else alike))
        self.centre += shift
        # Only a spread that was seen may replace the size: the rest of a column could lie far away.
        seen = math.sqrt(np.average((BINS - shift) ** 2, weights=votes))
        self.spread = seen if self.is_settled else self.spread or abs(shift)


def _convincing(evidence: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """The runs of filled bins in which one bin, or all together, are more than noise could be."""
    is_filled = evidence > FILLED
    runs, _ = ndimage.label(is_filled)
    together = np.bincount(runs, evidence) / np.sqrt(np.bincount(runs))
    is_strong = is_filled & (np.maximum(evidence, together[runs]) > thresholds)
    return np.isin(runs, runs[is_strong])


def measured(releases: Releases, inputs: int, targets: int, records: int) -> tuple[np.ndarray, np.ndarray]:
    """The means and the spreads of a table whose input columns come before its target columns."""
    columns = [_Column() for _ in range(inputs + targets)]
    threshold = stats.norm.isf(FALSE_ALARM / (len(columns) * len(BINS)))
    for _ in range(HISTOGRAMS):
        centres, beyond = np.array([(each.centre, each.beyond) for each in columns]).T.copy()
        histograms, deviation = releases.histograms(centres, beyond)
        for column, histogram in zip(columns, histograms, strict=True):
            column.learn(histogram / deviation, threshold)
    # A column that was not seen is mostly zero. Taking it for large can only mute it.
    largest = max((math.hypot(each.centre, each.spread) for each in columns if each.spread), default=1.0)
    centres, spreads = np.array([(each.centre, each.spread or largest) for each in columns]).T.copy()

    usual = 1.3 * np.sqrt(len(columns) * np.array([1.0, 3.0]))  # of normal values, and of their squares
    radii = usual * max(1, TOLERATED_NOISE * records / (deviation * usual[1])) ** 0.5
    (means, squares), noise = releases.moments(centres, spreads, radii)
    variances = squares - means**2
    # The noise is added, so that a column that hardly varies is not magnified by chance. An input's outliers
    # would magnify the noise in its weights, so a column with a tail gets more.
    has_tail = np.array([each.has_tail for each in columns]) & (np.arange(len(columns)) < inputs)
    cautious = np.maximum(variances, 0) + noise[1] * np.where(has_tail, TAIL_CAUTION, 1)
    if inputs:  # The rate is for inputs whose mean square is 1.
        cautious[:inputs] *= np.clip(np.mean(variances[:inputs] / cautious[:inputs]), 0.5, 1)
    return centres + spreads * means / (1 + 4 * noise[0] ** 2), spreads * np.sqrt(cautious)
