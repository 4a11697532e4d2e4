"""Sums of clipped per-record gradients. Each parameter's gradients come as `factors.py` holds them."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from noiseplan.gradients.factors import Gradients, loosely_bounded, one_record, without


def clipped_sum(gradients: Sequence[Gradients], clip: float, smooth: bool) -> Tensor:
    """For a design: differentiable, of shape (paths, entries of all the parameters)."""
    return torch.cat(clipped_sums(gradients, clip, smooth), 1)


def clipped_sums(gradients: Sequence[Gradients], clip: float, smooth: bool) -> list[Tensor]:
    first, *rest = (part.squared_norms() for part in gradients)
    weights = _weights(sum(rest, first) / clip**2, smooth)
    return [part.weighted_sum(weights) for part in gradients]


def guarded_sums(
    gradients: Sequence[Gradients], clip: float, smooth: bool, shares: int | None = None
) -> Iterator[Tensor]:
    """For training: each parameter's sum, to which no record adds more than `clip`, whatever it holds.

    With `shares`, each parameter is clipped by itself, to one of that many shares of the squared clip.
    """
    bounds = [part.squared_bounds() for part in gradients]
    # The batch's padding decides whether gradients come as factors, so a loose bound would let one record
    # change another's weight. Those records are written out, one at a time to save memory.
    loose = [loosely_bounded(part, bound) for part, bound in zip(gradients, bounds, strict=True)]
    for part, bound, records in zip(gradients, bounds, loose, strict=True):
        for record in records:
            bound[:, record] = one_record(part, record).squared_bounds()[:, 0]
    squares = torch.stack([bound.to(bounds[0].device) for bound in bounds]) / clip**2
    whole = squares.sum(0)
    weights = _weights(squares * shares if shares else whole, smooth)
    if (broken := ~whole.isfinite()).any():
        gradients, weights = [without(part, broken) for part in gradients], weights.masked_fill(broken, 0)
    for part, weight, bound, records in zip(
        gradients, weights.expand_as(squares), bounds, loose, strict=True
    ):
        yield _weighted_sum(part, weight.to(bound.device), records)[0]


def _weighted_sum(gradients: Gradients, weights: Tensor, written: list[int]) -> Tensor:
    if not written:
        return gradients.weighted_sum(weights)
    total = gradients.weighted_sum(weights.index_fill(1, torch.tensor(written, device=weights.device), 0))
    for record in written:
        total += one_record(gradients, record).weighted_sum(weights[:, record, None])
    return total


def _weights(excess: Tensor, smooth: bool) -> Tensor:
    """From squared norms, in units of the squared clip."""
    return (excess + 1 if smooth else excess.clamp(min=1)).rsqrt()
