"""Several simulations as one scorer, whose error is the worst ratio to a simulation's own best plan."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from noiseplan.allocate.response import Array, Candidate, Noise, Paths, Response


@dataclass
class WorstCase:
    responses: Sequence[Response]
    own: Sequence[Noise]
    confirmed: Array = field(init=False)
    """The mean ratios, as (candidates, responses), from the last comparison on the records kept aside."""

    @property
    def measure(self) -> str:
        measures = dict.fromkeys(response.measure for response in self.responses)
        return f"the worst ratio of {' or '.join(measures)}"

    def errors(self, candidates: Sequence[Candidate], paths: Paths, *, selecting: bool = False) -> Array:
        """For each candidate, the ratios of the response on which it does worst."""
        tables = [self._ratios(index, candidates, paths, selecting) for index in range(len(self.responses))]
        folds = min(table.shape[-1] for table in tables)
        pooled = np.stack([_pooled(table, folds) for table in tables], 1)
        means = pooled.mean((2, 3, 4))
        if selecting:
            self.confirmed = means
        return pooled[np.arange(len(candidates)), means.argmax(1)]

    def _ratios(self, index: int, candidates: Sequence[Candidate], paths: Paths, selecting: bool) -> Array:
        """Against the best of these candidates and of the response's own noise, under the same settings."""
        settings = dict.fromkeys(candidate.settings for candidate in candidates)
        own = [Candidate(self.own[index], settings=each) for each in settings]
        errors = self.responses[index].errors([*candidates, *own], paths, selecting=selecting)
        best, errors = errors[errors.mean((1, 2, 3)).argmin()], errors[: len(candidates)]
        if not np.isfinite(best).all():
            return np.full_like(errors, np.inf)
        # Differences on shared randomness leave out how hard each fold and each run is.
        return 1 + (errors - best) / (abs(best.mean()) or 1)


def _pooled(table: Array, folds: int) -> Array:
    """Small public sets have fewer folds than large ones."""
    return np.stack([part.mean(-1) for part in np.array_split(table, folds, -1)], -1)
