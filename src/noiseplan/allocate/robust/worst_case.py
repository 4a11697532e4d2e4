"""Several simulated models as one, whose error is the worst ratio to a model's own best plan."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from noiseplan.allocate.response import Array, Noise, Paths, Response


@dataclass
class WorstCase:
    responses: Sequence[Response]
    own: Sequence[Noise]
    confirmed: Array = field(init=False)
    """The mean ratios, as (noises, models), from the last comparison on the records kept aside."""

    @property
    def measure(self) -> str:
        measures = dict.fromkeys(response.measure for response in self.responses)
        return f"the worst ratio of {' or '.join(measures)}"

    def errors(self, noises: Sequence[Noise], paths: Paths, *, selecting: bool = False) -> Array:
        """For each noise, the ratios of the model on which it does worst."""
        tables = [self._ratios(index, noises, paths, selecting) for index in range(len(self.responses))]
        folds = min(table.shape[-1] for table in tables)
        pooled = np.stack([_pooled(table, folds) for table in tables], 1)
        means = pooled.mean((2, 3, 4))
        if selecting:
            self.confirmed = means
        return pooled[np.arange(len(noises)), means.argmax(1)]

    def _ratios(self, index: int, noises: Sequence[Noise], paths: Paths, selecting: bool) -> Array:
        """Against the best of these noises and of the model's own, which runs at the same rates."""
        rates = sorted({noise.lr_scale for noise in noises})
        own = [replace(self.own[index], lr_scale=rate) for rate in rates]
        errors = self.responses[index].errors([*noises, *own], paths, selecting=selecting)
        best, errors = errors[errors.mean((1, 2, 3)).argmin()], errors[: len(noises)]
        if not np.isfinite(best).all():
            return np.full_like(errors, np.inf)
        # Differences on shared randomness leave out how hard each fold and each run is.
        return 1 + (errors - best) / (abs(best.mean()) or 1)


def _pooled(table: Array, folds: int) -> Array:
    """Small public sets have fewer folds than large ones."""
    return np.stack([part.mean(-1) for part in np.array_split(table, folds, -1)], -1)
