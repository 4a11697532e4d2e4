from types import SimpleNamespace

import numpy as np
import pytest

import noiseplan as npl
from noiseplan.allocate.response import Paths
from noiseplan.allocate.schedules.mirror_descent import descend
from noiseplan.allocate.spending import Spending


@pytest.mark.parametrize("seed", range(10))
def test_float32_round_off_in_the_values_does_not_stall_the_line_search(seed):
    rng, calls = np.random.default_rng(seed), []
    gains = rng.uniform(0.5, 1.5, 60)

    def slopes(noise, paths):
        terms = (gains * noise.multipliers**2)[None]
        calls.append(terms)
        return terms.sum(1) * (1 + 1e-7 * rng.normal()), 2 * terms

    model = SimpleNamespace(steps=60, evidence="public-data", slopes=slopes)
    spending = Spending(npl.AnyBatches(batch_size=1), npl.Budget(rho=1), 60, 1e-5)
    last = descend(model, spending, Paths(0, 1), fresh=False)[-1]
    assert last == pytest.approx(gains**0.5 / (gains**0.5).sum(), rel=2e-4)
    assert len(calls) <= 10
