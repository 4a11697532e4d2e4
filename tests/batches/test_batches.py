import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from noiseplan.errors import NoiseplanError
from noiseplan.integrations.batches import BatchIndices
from noiseplan.privacy.sampling import AnyBatches, FixedOrder, Poisson

from ..support.plans import plan_of


def uses(plan, records, **options):
    """How often each record is in each batch: steps by records."""
    return np.array(
        [np.bincount(batch, minlength=records) for batch in BatchIndices(plan, records, **options)]
    )


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(batch_size=st.integers(1, 7), epoch=st.integers(1, 6), remainder=st.integers(0, 6), seed=st.integers())
def test_fixed_order_repeats_one_shuffle(batch_size, epoch, remainder, seed):
    records = batch_size * epoch + remainder % batch_size
    plan = plan_of(FixedOrder(batch_size=batch_size, records=records), 3 * epoch + 1, epoch)
    table = uses(plan, records, insecure_seed=seed)
    assert table.sum(1).tolist() == [batch_size] * plan.steps
    assert table[:epoch].sum(0).max() == 1
    assert np.array_equal(table[epoch:], table[:-epoch])


def test_the_order_is_shuffled_afresh_for_each_run():
    plan = plan_of(FixedOrder(batch_size=50, records=100), 2)
    assert not np.array_equal(uses(plan, 100), uses(plan, 100))


def test_any_batches_hold_no_record_twice():
    table = uses(plan_of(AnyBatches(batch_size=6), 40), 10, insecure_seed=0)
    assert (table.max(), set(table.sum(1))) == (1, {6})
    assert table.sum(0).min() > 10


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize("bands", [1, 3])
def test_poisson_tosses_a_coin_for_each_record_of_the_visited_group(bands, secure):
    # Neither 1 / len(loader) nor the dataset's own length gives this rate.
    plan, records = plan_of(Poisson(batch_size=300, records=1000), 1500, bands, sigma=5.0), 1100
    table, rate = uses(plan, records, secure=secure), 0.3 * bands
    seen = np.array([table[group::bands].any(0) for group in range(bands)])
    assert table.max() == 1
    assert (seen.sum(0) == 1).all()
    for group, members in enumerate(seen):
        coins = table[group::bands][:, members]
        assert stats.binomtest(coins.sum(), coins.size, rate).pvalue > 1e-8
        for axis in (0, 1):  # batch sizes, and each record's count, spread as independent coins do
            spread = coins.sum(axis).var() / (coins.shape[axis] * rate * (1 - rate))
            assert spread == pytest.approx(1, abs=0.5)


def test_records_join_groups_independently():
    plan = plan_of(Poisson(batch_size=4, records=18), 9, 3)
    sizes = [np.sum(BatchIndices(plan, 18, insecure_seed=seed).assignment == 0) for seed in range(1000)]
    assert (np.mean(sizes), np.var(sizes)) == pytest.approx((6, 4), rel=0.15)


def test_poisson_at_full_rate_takes_the_whole_group():
    table = uses(plan_of(Poisson(batch_size=10, records=490), 49, 49, sigma=5.0), 490)
    assert table.sum(0).tolist() == [1] * 490


@pytest.mark.parametrize(
    "sampling", [FixedOrder(batch_size=6, records=18), Poisson(batch_size=6, records=18)]
)
def test_resuming_keeps_the_order_or_groups(sampling):
    plan = plan_of(sampling, 9, 3)
    first = BatchIndices(plan, 18)
    expected = [sorted(batch) for batch in first]
    resumed = BatchIndices(plan, 18, start=4, assignment=first.assignment.tolist())
    assert len(resumed) == 5
    assert [sorted(batch) for batch in resumed] == expected[4:]
    assert list(first) == list(resumed) == []


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"start": 4}, "assignment="),
        ({"start": 10}, "past the end"),
        ({"start": -1}, "start must"),
        ({"assignment": [0] * 18}, "does not fit"),
    ],
)
def test_a_bad_resumption_is_refused(options, match):
    with pytest.raises(NoiseplanError, match=match):
        BatchIndices(plan_of(FixedOrder(batch_size=6, records=18), 9, 3), 18, **options)
