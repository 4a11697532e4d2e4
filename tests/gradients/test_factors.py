"""Factors against the gradients that they stand for, as a design and as training clip them."""

import pytest
import torch

from noiseplan.gradients import forms
from noiseplan.gradients.clipping import Clipped, clipped_sum
from noiseplan.gradients.factors import Dense, Lookup, Outer, Tied, combine
from noiseplan.gradients.forms import cheapest

RECORDS = 5


def guarded_sum(uses, clip):
    return Clipped({0: cheapest(uses)}, clip, smooth=False).take_sum(0, may_be_broken=True)


@pytest.fixture(autouse=True)
def tiny_layers_keep_their_factors(monkeypatch):
    monkeypatch.setattr(forms, "TINY", 0)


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
        torch.testing.assert_close(guarded_sum(uses, clip), expected[0])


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
