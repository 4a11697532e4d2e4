"""What one record adds in training, against double precision, where rounding is at its worst."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from noiseplan.gradients.clipping import Clipped
from noiseplan.gradients.factors import Dense, Lookup, Outer, Tied, cast
from noiseplan.gradients.forms import cheapest

from ..support.loops import TEST_DEVICE

TYPES = [torch.bfloat16, torch.float32]
SLACK = 1 + 2e-5
"""For the rounding of sums in which nothing cancels."""


def randn(*shape):
    return torch.randn(1, 1, *shape).to(TEST_DEVICE)


def added(uses, clip=1.0):
    """With the form that the gradient took."""
    form = cheapest(uses)
    return Clipped({0: form}, clip, smooth=False).take_sum(0, may_be_broken=True).double(), type(form)


def truth(uses):
    return sum(cast(use, torch.float64).dense() for use in uses).flatten()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("positions", "form"), [(1, Outer), (24, Outer), (200, Dense)])
def test_an_ordinary_record_loses_little_of_its_clip_and_none_of_its_direction(positions, form, dtype):
    uses = [Outer(randn(positions, 600).to(dtype), (randn(positions, 400) + 1).to(dtype))]
    (found, taken), expected = added(uses), truth(uses)
    assert taken is form
    assert (0.98 if dtype == torch.bfloat16 else 0.997) < found.norm() < SLACK
    assert found @ expected / (found.norm() * expected.norm()) > 1 - 1e-5
    torch.testing.assert_close(added(uses, clip=1e9)[0], expected, atol=0.01, rtol=2**-7)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    dtype=st.sampled_from(TYPES),
    pairs=st.integers(1, 12),
    gap=st.sampled_from([0, 1e-6, 1e-4, 2**-8, 2**-6, 0.1]),
    size=st.floats(0.5, 1e4),
    widths=st.sampled_from([(200, 300), (300, 200), (5000, 40)]),
    is_swapped=st.booleans(),
)
def test_positions_that_nearly_cancel_stay_within_the_clip(dtype, pairs, gap, size, widths, is_swapped):
    large, shared = size * randn(pairs, widths[0]), randn(pairs, widths[1])
    factors = torch.cat([large, gap * size * randn(pairs, widths[0]) - large], 2), shared.repeat(1, 1, 2, 1)
    uses = [cast(Outer(*factors[:: -1 if is_swapped else 1]), dtype)]
    assert added(uses)[0].norm() < SLACK


def test_a_weighted_factor_that_rounds_apart_stays_within_the_clip():
    """The two positions differ by a few bits, and weighting rounds them up to one bit further apart."""
    shares = []
    for bits in (1, 4, 16):
        values = torch.full((1, 1, 1, 200), 255 / 128, device=TEST_DEVICE)
        first = torch.cat([values, bits / 128 - values], 2)
        uses = [cast(Outer(first, torch.ones(1, 1, 2, 300, device=TEST_DEVICE)), torch.bfloat16)]
        clips = float(truth(uses).norm()) * torch.linspace(0.3, 1, 60)
        shares += [float(added(uses, clip)[0].norm() / clip) for clip in clips.tolist()]
    assert 0.85 < max(shares) < SLACK


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("gap", [0, 1e-4, 1e-2, 1])
@pytest.mark.parametrize("positions", [1, 6])
def test_a_tied_table_keeps_the_clip_where_its_two_uses_cancel(positions, gap, dtype):
    rows = torch.randint(4, (1, 1, positions), device=TEST_DEVICE)
    for _ in range(10):
        large = (1e3 * randn(positions, 80)).to(dtype)
        head = Outer(torch.eye(300, dtype=dtype, device=TEST_DEVICE)[rows], -large)
        found, form = added([Lookup(large + 1e3 * gap * randn(positions, 80), rows, 300), head])
        assert form is Tied
        assert (0.95 if gap == 1 else 0) <= found.norm() < SLACK


def test_a_table_whose_positions_cancel_in_one_row_is_clipped_exactly():
    large, rows = 1e4 * randn(1, 50), torch.tensor([[[7, 3, 7]]], device=TEST_DEVICE)
    found, _ = added([Lookup(torch.cat([large, randn(1, 50), randn(1, 50) - large], 2), rows, 9)])
    assert float(found.norm()) == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("width", [4000, 50_257])
@pytest.mark.parametrize("is_tied", [False, True])
def test_small_entries_beside_a_large_one_count_toward_the_clip(width, is_tied, dtype):
    """Single precision drops their squares from a sum, and the large entry then nearly cancels."""
    backprops, activations = torch.full((1, 1, 1, width), 2e-4, device=TEST_DEVICE), 100 * randn(1, 8)
    backprops[..., 0] = -1
    row = torch.zeros(1, 1, 1, dtype=torch.long, device=TEST_DEVICE)
    opposed = Outer(0.9 * torch.eye(1, width, device=TEST_DEVICE)[row], activations)
    other = Lookup(0.9 * activations, row, width) if is_tied else cast(opposed, dtype)
    found, form = added([cast(Outer(backprops, activations), dtype), other])
    assert form is not Dense
    assert 0.85 < found.norm() < SLACK


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("positions", [1, 2])
@pytest.mark.parametrize("sizes", [(1e-20, 1e20), (1e20, 1e-20), (2e-20, 1e17), (1e-24, 1e17), (1e17, 1e17)])
def test_factors_that_underflow_or_overflow_stay_within_the_clip(sizes, positions, dtype):
    factors = (torch.full((1, 1, positions, 200), size, device=TEST_DEVICE).to(dtype) for size in sizes)
    assert added([Outer(*factors)], clip=1e-6)[0].norm() < 1e-6 * SLACK


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("shares", [None, [0, 1, 0, 3]])
def test_records_are_weighted_as_if_alone_and_broken_ones_add_nothing(shares, dtype):
    def layer(positions, width):
        return Outer(*(torch.randn(1, 4, positions, width).to(TEST_DEVICE, dtype) for _ in range(2)))

    def sums(records):
        parts = [[Outer(x.backprops[:, records], x.activations[:, records])] for x in layers]
        parts[3].append(Lookup(table[:, records], rows[:, records], 200))
        clipped = Clipped(dict(enumerate(map(cheapest, parts))), 1.0, False, shares)
        return torch.cat([clipped.take_sum(index, bool(clipped.broken.any())) for index in range(4)])

    layers = [layer(5, 200), layer(150, 400), layer(5, 9), layer(5, 200)]
    table, rows = torch.randn(1, 4, 5, 200).to(TEST_DEVICE), torch.randint(200, (1, 4, 5)).to(TEST_DEVICE)
    layers[0].activations[0, 1, 0, 0], table[0, 2, 0, 0] = torch.nan, torch.inf
    assert (sums([0, 1, 2, 3]) - sums([0]) - sums([3])).norm() < 1e-4
    assert sums([0]).norm() > 0.97
