"""Searches the public data for a rare record that changes others' gradients, and so rules out a fast path."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from noiseplan.simulate.batches import Batch, records_in, take
from noiseplan.simulate.network.functional import Network
from noiseplan.simulate.randomness import seeded

TOLERANCE = 2e-3
SCAN_WORK = 10**10
"""Multiplications, roughly, in one pass over the records that are tried beside the unusual ones."""
PIECE = 61
"""A prime, so that two parts of a piece cannot have the same share of ignored labels."""
SUSPECT_PASSES = 8
"""Trying one suspect passes this many records through the model."""
GRADIENT_SUSPECTS = 3
"""Suspects whose gradients are compared."""


@dataclass(frozen=True)
class CouplingSearch:
    """Losses are cheap, so they pick the suspects. Gradients decide."""

    network: Network
    point: Tensor
    records: Batch

    def finds_coupling(self, partner: int, record_work: int, is_mean: bool) -> bool:
        """Whether any record changes the gradient of `partner`. The model's own errors pass through."""
        with self.network.evaluating():
            with torch.no_grad():
                suspects = {*unusual_rows(self.records), *self._least_additive(record_work, is_mean)}
                ranked = sorted(suspects, key=lambda row: self._loss_gap(row, partner), reverse=True)
            return any(self._changes_gradient(row, partner) for row in ranked[:GRADIENT_SUSPECTS])

    def _least_additive(self, record_work: int, is_mean: bool) -> range:
        """The piece of the records whose loss is furthest from that of its parts."""

        def total(rows: range) -> float:
            return float(self._on(self.network.loss_at, list(rows))) * (len(rows) if is_mean else 1)

        def gap(rows: range) -> float:
            return _gap(total(rows), total(rows[: PIECE // 3]) + total(rows[PIECE // 3 :]))

        affordable = SCAN_WORK // record_work
        count, suspects = min(records_in(self.records), affordable), affordable // SUSPECT_PASSES
        if min(count, suspects) < PIECE:
            return range(min(count, suspects))
        starts = (min(start, count - PIECE) for start in range(0, count, PIECE))
        return max((range(start, start + PIECE) for start in starts), key=gap)

    def _loss_gap(self, row: int, partner: int) -> float:
        losses = [float(self._on(self.network.loss_at, pair)) for pair in _pairs(row, partner)]
        return _gap(sum(losses[:2]), sum(losses[2:]))

    def _changes_gradient(self, row: int, partner: int) -> bool:
        found = torch.stack([self._on(self.network.gradient, pair) for pair in _pairs(row, partner)])
        mixed, apart = found[:2].sum(0), found[2:].sum(0)
        # A record that overflows in any company is no matter of coupling. Alone only, it divides by zero.
        is_close = (mixed - apart).norm() <= TOLERANCE * found.norm(dim=1).max()
        return bool(mixed.isfinite().all() and not is_close)

    def _on(self, measure: Callable[[Tensor, Batch], Tensor], rows: list[int]) -> Tensor:
        device = self.point.device
        with seeded(device, 0):  # A model that draws even in eval mode draws the same for each pair.
            return measure(self.point, take(self.records, torch.tensor(rows, device=device)))


def _pairs(row: int, partner: int) -> list[list[int]]:
    """Under a plain mean or sum, the first two batches add up to the last two."""
    return [[row, partner], [partner, row], [row, row], [partner, partner]]


def _gap(first: float, second: float) -> float:
    gap = abs(first - second) / (abs(first) + abs(second) or 1)
    return gap if gap <= 1 else 2  # A mean over no labels is NaN.


def unusual_rows(records: Batch) -> Iterator[int]:
    """Records with an extreme value, the most or least padding, or the rarest label."""
    for leaf in tree_leaves(records):
        if not leaf.numel() or leaf.is_complex():
            continue
        values = leaf.reshape(len(leaf), -1)
        values = values.byte() if values.dtype == torch.bool else values
        blanks = (values <= 0).sum(1, dtype=torch.int32)
        found = [values.amin(1).argmin(), values.amax(1).argmax(), blanks.argmin(), blanks.argmax()]
        if values.dtype in (torch.int32, torch.int64):
            # A label of -1 among ignored ones of -100, and a run of any padding token.
            found.append(values.where(values < 0, values.min()).amax(1).argmax())
            found.append((values[:, 1:] == values[:, :-1]).sum(1).argmax())
            if values.shape[1] == 1:
                _, labels, counts = values.flatten().cpu().unique(return_inverse=True, return_counts=True)
                found.append(counts[labels].argmin())
        yield from map(int, found)
