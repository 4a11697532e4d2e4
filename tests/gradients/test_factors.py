"""Factors against the gradients that they stand for, as a design and as training clip them."""

import pytest
import torch

from noiseplan.gradients.clipping import clipped_sum, guarded_sums
from noiseplan.gradients.factors import Dense, Lookup, Outer, Tied, combine

RECORDS = 5


def random_use(kind, paths, positions):
    """A use of one 30 by 40 parameter, and its gradients from a loop."""
    backprops = torch.randn(paths, RECORDS, positions, 40 if kind is Lookup else 30, dtype=torch.float64)
    if kind is Lookup:
        rows = torch.randint(30, (1, RECORDS, positions))
        use, left, right = Lookup(backprops, rows, 30), torch.eye(30).double()[rows], backprops
    else:
        use, left = Outer(backprops, right := torch.randn(1, RECORDS, positions, 40).double()), backprops
    truth = sum(left[:, :, t, :, None] * right[:, :, t, None, :] for t in range(positions)).flatten(2)
    return Dense(truth) if kind is Dense else use, truth


@pytest.mark.parametrize("paths", [1, 3])
@pytest.mark.parametrize("positions", [1, 3, 50])
@pytest.mark.parametrize(
    "kinds",
    [
        [Dense],
        [Outer],
        [Lookup],
        [Outer, Outer],
        [Lookup, Lookup],
        [Lookup, Outer],
        [Outer, Dense],
        [Lookup, Outer, Lookup, Outer],
    ],
)
def test_any_mix_of_uses_is_clipped_as_its_sum(kinds, positions, paths):
    torch.manual_seed(0)
    uses, truths = zip(*(random_use(kind, paths, positions) for kind in kinds), strict=True)
    whole, norms = combine(uses), sum(truths).norm(dim=2, keepdim=True)
    clip = float(norms.median())
    expected = (sum(truths) / (norms / clip).clamp(min=1)).sum(1)
    assert isinstance(whole, Dense) == (positions == 50 or Dense in kinds)
    torch.testing.assert_close(clipped_sum([whole], clip, smooth=False), expected)
    if paths == 1:
        torch.testing.assert_close(next(guarded_sums([whole], clip, smooth=False)), expected[0])


@pytest.mark.parametrize("seed", range(5))
def test_the_bound_allows_for_terms_that_cancel(seed):
    torch.manual_seed(seed)
    backprop, activation = 1e3 * torch.randn(2, 1, 200, 1, 64)
    gradients = Outer(torch.cat([backprop, 1e-2 - backprop], 2), torch.cat([activation, activation], 2))
    truth = Outer(gradients.backprops.double(), gradients.activations.double()).dense().square().sum(2)
    assert (gradients.squared_bounds() >= truth).all()
    assert (gradients.squared_norms() < truth).any()


@pytest.mark.parametrize("positions", [1, 2])
def test_a_tied_table_keeps_the_clip_where_its_two_uses_cancel_or_are_broken(positions):
    torch.manual_seed(0)
    rows, large = torch.randint(30, (1, 200, positions)), 1e3 * torch.randn(1, 200, positions, 40)
    tied = combine([Lookup(large, rows, 30), Outer(torch.eye(30)[rows], 0.3 - large)])
    assert isinstance(tied, Tied)
    truth = (torch.eye(30)[rows].double().mT @ (large.double() + tied.head.activations)).flatten(2)[0]
    assert (tied.squared_bounds() >= truth.square().sum(1)).all()
    assert (tied.squared_norms() < truth.square().sum(1)).any()
    tied.table.backprops[0, 0], tied.head.backprops[0, 1] = torch.nan, torch.inf
    expected = torch.nn.functional.normalize(truth[2:]).sum(0).float()
    torch.testing.assert_close(next(guarded_sums([tied], 1.0, smooth=False)), expected, atol=2e-3, rtol=0)


def test_a_tied_transposed_weight_has_the_derivatives_of_its_written_out_sum():
    """Such a weight's first factor is its input, which all paths may share."""
    torch.manual_seed(0)
    table, inputs, backprops = (
        torch.randn(paths, RECORDS, 2, width, dtype=torch.float64, requires_grad=True)
        for paths, width in ((3, 40), (1, 30), (3, 40))
    )
    uses = [Lookup(table, torch.randint(30, (1, RECORDS, 2)), 30), *[Outer(inputs, backprops)] * 2]
    assert isinstance(combine(uses), Tied)
    found, expected = (
        torch.autograd.grad(clipped_sum([whole], 50.0, True).sin().sum(), [table, inputs, backprops])
        for whole in (combine(uses), Dense(sum(use.dense() for use in uses)))
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("width", [768, 50_257])
@pytest.mark.parametrize("is_tied", [False, True])
def test_small_entries_beside_a_large_one_count_toward_the_clip(width, is_tied):
    """Single precision drops their squares from a sum, and the large entry then nearly cancels."""
    torch.manual_seed(0)
    backprops, activations = torch.full((1, 1, 1, width), 2e-4), 100 * torch.randn(1, 1, 1, 8)
    backprops[..., 0] = -1
    row = torch.zeros(1, 1, 1, dtype=torch.long)
    opposed = Lookup(0.9 * activations, row, width)
    other = opposed if is_tied else Outer(0.9 * torch.eye(1, width)[row], activations)
    whole = combine([Outer(backprops, activations), other])
    assert not isinstance(whole, Dense)
    assert 0.999 < next(guarded_sums([whole], 1.0, smooth=False)).double().norm() < 1 + 1e-6


@pytest.mark.parametrize(("backprop", "activation"), [(1e-20, 1e20), (1e20, 1e-20), (2e-20, 1e18)])
def test_padding_does_not_change_what_a_record_with_extreme_factors_adds(backprop, activation):
    alone = Outer(torch.full((1, 1, 1, 3), backprop), torch.full((1, 1, 1, 40), activation))
    padded = Outer(*(torch.cat([factor, 0 * factor], 2) for factor in (alone.backprops, alone.activations)))
    expected = torch.full((120,), 0.01 / 120**0.5)
    for gradients in (alone, padded):
        torch.testing.assert_close(next(guarded_sums([gradients], 0.01, False)), expected, rtol=1e-4, atol=0)
