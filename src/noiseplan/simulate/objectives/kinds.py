"""What a design minimises, as functions of final parameters of shape (paths, size)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from noiseplan.gradients.trees import flattened
from noiseplan.simulate.batches import Batch, pieces, records_in, take
from noiseplan.simulate.network.functional import Measure, Network
from noiseplan.simulate.network.isolated import Isolated
from noiseplan.simulate.objectives.lanczos import root_times
from noiseplan.simulate.objectives.logits import Marking, Sharpened
from noiseplan.simulate.randomness import normal

FOLDS = 10
FISHER_RECORDS = 64
LOGIT_FACTORS = [2 ** (eighth / 8) for eighth in range(-16, 9)]
ROUND_OFF = 100
"""A difference of losses within this many units in the last place is no difference."""


class Objective(Protocol):
    def values(self, points: Tensor) -> Tensor: ...

    def scores(self, points: Tensor) -> Tensor:
        """What plans are compared by, on each equal share of the records: (paths, folds)."""

    def gradient(self, points: Tensor) -> Tensor: ...

    def probe(self, points: Tensor, seeds: Sequence[int]) -> Tensor:
        """Random vectors whose covariance is W, where the objective grows by e^T W e for a small error e."""

    def squared_distance(self, first: Tensor, second: Tensor) -> Tensor:
        """e^T W e for each path, where the two ends are x + e and x - e."""


@dataclass(frozen=True)
class Tracking:
    """The squared distance to the end of the noiseless run."""

    noiseless: Callable[[], Tensor]

    def values(self, points: Tensor) -> Tensor:
        return (points - self.noiseless()).square().sum(1)

    def scores(self, points: Tensor) -> Tensor:
        return self.values(points).unsqueeze(1)

    def gradient(self, points: Tensor) -> Tensor:
        return 2 * (points - self.noiseless())

    def probe(self, points: Tensor, seeds: Sequence[int]) -> Tensor:
        return torch.stack([normal(seed, points.shape[1:], points).sign() for seed in seeds])

    def squared_distance(self, first: Tensor, second: Tensor) -> Tensor:
        return ((first - second) / 2).square().sum(1)


@dataclass(frozen=True)
class HeldOutLoss:
    """The mean loss on records that the simulated run never trains on, without dropout."""

    network: Network
    records: Batch
    piece_size: int

    def values(self, points: Tensor) -> Tensor:
        return torch.cat([self._losses(point, [1.0], folds=1)[0] for point in points])

    def scores(self, points: Tensor) -> Tensor:
        """For a classifier, the loss at its best temperature.

        Clipped training grows overconfident, so the raw loss would pick about half of the learning rate
        that gives the best accuracy.
        """
        return torch.stack([self._at_best_temperature(point) for point in points])

    def measures(self, points: Tensor, scaling: bool) -> dict[str, Tensor]:
        """The raw loss and, for a classifier, the accuracy and (if `scaling`) `scores`: (paths, folds)."""
        found = {"loss": torch.stack([self._losses(point, [1.0], self._folds)[:, 0] for point in points])}
        if scaling and self.is_classifier():
            found["scaled_loss"] = self.scores(points)
        marks = [self._totals(self._marks, point, self._folds) for point in points]
        right, asked = torch.stack(marks).unbind(2)
        if asked.any():  # A fold counts by its number of answers, so the mean is the whole set's accuracy.
            totals = asked.mean(1, keepdim=True)
            overall = right.mean(1, keepdim=True) / totals
            found["accuracy"] = overall + (right - overall * asked) / totals
        return found

    def gradient(self, points: Tensor) -> Tensor:
        parts = pieces(self.records, self.piece_size)
        with self.network.evaluating():
            rows = [sum(self.network.gradient(point, piece) for piece in parts) for point in points]
        return torch.stack(rows) / records_in(self.records)  # type: ignore[arg-type]

    def probe(self, points: Tensor, seeds: Sequence[int]) -> Tensor:
        with self.network.evaluating():
            return torch.stack([self._probe(point, seed) for point, seed in zip(points, seeds, strict=True)])

    def squared_distance(self, first: Tensor, second: Tensor) -> Tensor:
        return torch.stack([self._excess_loss(*ends) for ends in zip(first, second, strict=True)])

    def is_classifier(self) -> bool:
        batch = take(self.records, slice(2))
        with torch.no_grad(), self.network.evaluating():
            outputs = self.network.outputs(self.network.split(self.network.start()), batch[0])
            with Sharpened(1.0) as mode:
                self.network.total_loss(outputs, batch)
        return mode.found_logits

    @property
    def _folds(self) -> int:
        return min(FOLDS, records_in(self.records) // 2)

    def _at_best_temperature(self, point: Tensor) -> Tensor:
        """For each fold. A loss that takes no logits is the same at every temperature."""
        is_apart = isinstance(self.network, Isolated)  # Its folds cost no further passes.
        table = self._losses(point, LOGIT_FACTORS, self._folds if is_apart else 1)
        best = table.mean(0).nan_to_num(torch.inf).argmin()
        return table[:, best] if is_apart else self._losses(point, [LOGIT_FACTORS[best]], self._folds)[:, 0]

    def _losses(self, point: Tensor, factors: Sequence[float], folds: int) -> Tensor:
        """The mean loss with any logits multiplied by each factor: (folds, factors)."""

        def losses(batch: Batch) -> Tensor:
            outputs, found = self.network.call(batch[0]), []
            for factor in factors:
                with Sharpened(factor):
                    found.append(self.network.loss(outputs, batch[1]).sum())
            return torch.stack(found) * self.network.divisor(batch)

        sizes = [[len(range(fold, records_in(self.records), folds))] for fold in range(folds)]
        return self._totals(losses, point, folds) / point.new_tensor(sizes)

    def _marks(self, batch: Batch) -> Tensor:
        with Marking() as marking:
            loss = self.network.loss(self.network.call(batch[0]), batch[1])
        return marking.counts(loss.device)

    @torch.no_grad()
    def _totals(self, measure: Measure, point: Tensor, folds: int) -> Tensor:
        """Over the records of each fold, which are every so many."""

        def rows(records: Batch) -> Tensor:
            parameters, parts = self.network.split(point), pieces(records, self.piece_size)
            return torch.cat([self.network.measured(measure, parameters, part) for part in parts]).to(point)

        shares = [slice(fold, None, folds) for fold in range(folds)]
        with self.network.evaluating():
            if isinstance(self.network, Isolated):  # It gives each record's own, so one pass serves all.
                own = rows(self.records)
                return torch.stack([own[share].sum(0) for share in shares])
            return torch.stack([rows(take(self.records, share)).sum(0) for share in shares])

    @torch.no_grad()
    def _excess_loss(self, first: Tensor, second: Tensor) -> Tensor:
        """The two models' mean loss, less the loss of their mean output.

        Outputs are averaged, not weights: two runs can reach one function with different weights.
        """
        network, losses = self.network, first.new_zeros(3)
        for piece in pieces(self.records, self.piece_size):
            with network.evaluating():
                ends = [network.outputs(network.split(point), piece[0]) for point in (first, second)]
            losses += torch.stack([network.total_loss(outputs, piece) for outputs in (*ends, _middle(*ends))])
        excess = losses[:2].mean() - losses[2]
        is_round_off = excess.abs() < ROUND_OFF * torch.finfo(excess.dtype).eps * losses[2].abs()
        return excess.masked_fill(is_round_off, 0) / records_in(self.records)

    def _probe(self, point: Tensor, seed: int) -> Tensor:
        count, total = records_in(self.records), torch.zeros_like(point)
        for index, piece in enumerate(pieces(self.records, self.piece_size)):
            total += self._gauss_newton(point, piece, seed + index)
        if not total.any():
            # The loss has no curvature in the outputs (L1, hinge, a model that returns its own loss),
            # so the covariance of the records' gradients stands in for it.
            count = min(count, FISHER_RECORDS)
            for weight, record in zip(normal(seed, (count,), point), pieces(self.records, 1), strict=False):
                total += weight * self.network.gradient(point, record)
        return total / (2 * count) ** 0.5

    @torch.enable_grad()
    def _gauss_newton(self, point: Tensor, batch: Batch, seed: int) -> Tensor:
        """J^T H^(1/2) z, for the outputs' Jacobian J and the summed loss's Hessian H in the outputs."""
        point = point.detach().requires_grad_()
        found, rebuilt = flattened(self.network.outputs(self.network.split(point), batch[0]))
        leaves = list(found)
        live = [index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.requires_grad]
        outputs = torch.cat([leaves[index].reshape(-1) for index in live])
        free = outputs.detach().requires_grad_()
        for index, part in zip(live, free.split([leaves[index].numel() for index in live]), strict=True):
            leaves[index] = part.view_as(leaves[index])
        loss = self.network.total_loss(rebuilt(leaves), batch)
        [slope] = torch.autograd.grad(loss, free, create_graph=True)
        if not slope.requires_grad:
            return torch.zeros_like(point)

        def curvature(vector: Tensor) -> Tensor:
            return torch.autograd.grad(slope, free, vector, retain_graph=True, materialize_grads=True)[0]

        return torch.autograd.grad(outputs, point, root_times(curvature, normal(seed, free.shape, point)))[0]


def _middle(first: object, second: object) -> object:
    leaves, rebuilt = flattened(first)
    pairs = zip(leaves, flattened(second).branches, strict=True)
    return rebuilt([(x + y) / 2 if isinstance(x, Tensor) and x.is_floating_point() else x for x, y in pairs])
