import math

import numpy as np
import pytest

from noiseplan import AnyBatches, Budget, FixedOrder, NoiseplanError, Poisson


@pytest.mark.parametrize("bad", [math.nan, math.inf, 0, -1, "2", True])
@pytest.mark.parametrize("name", ["epsilon", "delta", "rho"])
def test_a_budget_is_a_positive_number(name, bad):
    others = {} if name == "rho" else {"epsilon": 1, "delta": 1e-5}
    with pytest.raises(NoiseplanError, match=f"{name} must be"):
        Budget(**others | {name: bad})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "exactly one"),
        ({"epsilon": 1, "delta": 1e-5, "rho": 1}, "exactly one"),
        ({"epsilon": 1}, "needs a delta"),
        ({"epsilon": 1, "delta": 1}, "below 1"),
        ({"rho": 1, "selection_rho": 1}, "leaves nothing"),
        ({"rho": 1, "selection_rho": -0.1}, "selection_rho must be"),
    ],
)
def test_inconsistent_budgets(arguments, message):
    with pytest.raises(NoiseplanError, match=message):
        Budget(**arguments)


@pytest.mark.parametrize("kind", [FixedOrder, Poisson])
@pytest.mark.parametrize(
    ("batch_size", "records"), [(0, 5), (6, 5), (2.5, 5), (1, math.nan), (True, 5), (1, 10**16)]
)
def test_bad_sizes(kind, batch_size, records):
    with pytest.raises(NoiseplanError, match=r"batch_size|records"):
        kind(batch_size=batch_size, records=records)


def test_periods():
    assert AnyBatches(batch_size=3).period(1) == 1
    assert FixedOrder(batch_size=10, records=109).period(3) == 10
    assert Poisson(batch_size=10, records=109).period(3) == 3
    with pytest.raises(NoiseplanError, match="up to 10,000 bands"):
        Poisson(batch_size=1, records=10**6).period(10_001)


def test_numpy_numbers_become_plain_ones_that_json_can_hold():
    assert type(Poisson(batch_size=np.int64(2), records=np.int32(4)).records) is int
    assert type(Budget(rho=np.float32(0.5)).rho) is float
