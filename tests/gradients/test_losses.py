from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import cross_entropy

from noiseplan import NoiseplanError, token_loss


@pytest.mark.parametrize("shift", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_each_record_gets_the_loss_that_it_would_alone(seed, shift):
    torch.manual_seed(seed)
    logits, labels = torch.randn(4, 7, 3), torch.randint(-1, 3, (4, 7))
    labels[0], labels[1:, -1] = -1, 0
    alone = [
        cross_entropy(x[: 7 - shift], y[shift:], ignore_index=-1)
        for x, y in zip(logits[1:], labels[1:], strict=True)
    ]
    expected = torch.stack([torch.zeros(()), *alone])
    for reduction, value in [("none", expected), ("mean", expected.mean()), ("sum", expected.sum())]:
        found = token_loss(
            SimpleNamespace(logits=logits), labels, shift=shift, ignore_index=-1, reduction=reduction
        )
        torch.testing.assert_close(found, value)


def test_an_empty_batch_sums_to_zero():
    assert token_loss(torch.zeros(0, 7, 3), torch.zeros(0, 7).long(), reduction="sum") == 0


@pytest.mark.parametrize(
    ("logits", "options", "match"),
    [
        (torch.zeros(4, 3, 7), {}, "Do not flatten or transpose"),
        ([0.0], {}, "takes logits"),
        (torch.zeros(4, 7, 3), {"reduction": "batchmean"}, "reduction"),
    ],
)
def test_bad_arguments(logits, options, match):
    with pytest.raises(NoiseplanError, match=match):
        token_loss(logits, torch.zeros(4, 7).long(), **options)
