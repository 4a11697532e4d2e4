"""Factors against the gradients that they stand for, as a design and as training clip them."""

import pytest
import torch

from noiseplan.gradients.clipping import clipped_sum, guarded_sums
from noiseplan.gradients.factors import Dense, Lookup, Outer, combine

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
    "kinds", [[Dense], [Outer], [Lookup], [Outer, Outer], [Lookup, Lookup], [Lookup, Outer], [Outer, Dense]]
)
def test_any_mix_of_uses_is_clipped_as_its_sum(kinds, positions, paths):
    torch.manual_seed(0)
    uses, truths = zip(*(random_use(kind, paths, positions) for kind in kinds), strict=True)
    whole, norms = combine(uses), sum(truths).norm(dim=2, keepdim=True)
    clip = float(norms.median())
    expected = (sum(truths) / (norms / clip).clamp(min=1)).sum(1)
    assert isinstance(whole, Dense) == (positions == 50 or Dense in kinds or len(set(kinds)) > 1)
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
