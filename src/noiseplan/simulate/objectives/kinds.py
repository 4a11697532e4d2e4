"""What a design minimises, as functions of final parameters of shape (paths, size)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from noiseplan.simulate.batches import Batch, pieces, records_in, take
from noiseplan.simulate.network.functional import Network
from noiseplan.simulate.objectives.lanczos import root_times
from noiseplan.simulate.objectives.logits import Marking, Sharpened
from noiseplan.simulate.randomness import normal

FOLDS = 10
FISHER_RECORDS = 64
SHARPNESS = [2 ** (eighth / 8) for eighth in range(-16, 9)]


class Objective(Protocol):
    def values(self, points: Tensor) -> Tensor: ...

    def scores(self, points: Tensor) -> Tensor:
        """What plans are compared by, on each equal share of the records: (paths, folds)."""

    def gradient(self, points: Tensor) -> Tensor: ...

    def probe(self, points: Tensor, seeds: Sequence[int]) -> Tensor:
        """Random vectors whose covariance is W, where the objective grows by e^T W e for a small error e."""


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


@dataclass(frozen=True)
class HeldOutLoss:
    """The mean loss on records that the simulated run never trains on, without dropout."""

    network: Network
    records: Batch
    loss_is_mean: bool
    piece_size: int

    def values(self, points: Tensor) -> Tensor:
        with self.network.evaluating():
            return points.new_tensor([self._means(point, self.records, [1.0])[0] for point in points])

    def scores(self, points: Tensor) -> Tensor:
        """For a classifier, the loss at its best temperature.

        Clipped training grows overconfident, so the raw loss would pick about half of the learning rate
        that gives the best accuracy.
        """
        return self._by_fold(points, [self._best_sharpness if self.is_classifier() else _unscaled])[:, :, 0]

    def measures(self, points: Tensor, scaling: bool) -> dict[str, Tensor]:
        """The raw loss and, for a classifier, the accuracy and (if `scaling`) `scores`: (paths, folds)."""
        choices = {"loss": _unscaled, "scaled_loss": self._best_sharpness}
        if not (scaling and self.is_classifier()):
            del choices["scaled_loss"]
        found = dict(zip(choices, self._by_fold(points, list(choices.values())).unbind(2), strict=True))
        shares = self._shares()
        with self.network.evaluating():
            marks = points.new_tensor([[self._marks(point, share) for share in shares] for point in points])
        right, asked = marks.unbind(2)
        if asked.any():  # A fold counts by its number of answers, so the mean is the whole set's accuracy.
            totals = asked.mean(1, keepdim=True)
            overall = right.mean(1, keepdim=True) / totals
            found["accuracy"] = overall + (right - overall * asked) / totals
        return found

    def gradient(self, points: Tensor) -> Tensor:
        parts = self._pieces(self.records)
        with self.network.evaluating():
            rows = [sum(self._gradient(point, piece) for piece in parts) for point in points]
        return torch.stack(rows) / records_in(self.records)  # type: ignore[arg-type]

    def probe(self, points: Tensor, seeds: Sequence[int]) -> Tensor:
        with self.network.evaluating():
            return torch.stack([self._probe(point, seed) for point, seed in zip(points, seeds, strict=True)])

    def divisor(self, batch: Batch) -> int:
        """What the loss divides the sum over a batch's records by."""
        return records_in(batch) if self.loss_is_mean else 1

    def is_classifier(self) -> bool:
        inputs, targets = take(self.records, slice(2))
        with torch.no_grad(), self.network.evaluating():
            outputs = self.network.outputs(self.network.split(self.network.start()), inputs)
            with Sharpened(1.0) as mode:
                self.network.loss(outputs, targets)
        return mode.found_logits

    def _shares(self) -> list[Batch]:
        folds = min(FOLDS, records_in(self.records) // 2)
        return [take(self.records, slice(fold, None, folds)) for fold in range(folds)]

    def _by_fold(self, points: Tensor, choices: Sequence[Callable[[Tensor], float]]) -> Tensor:
        """(paths, folds, choices), where a choice gives a point's factor on the logits."""
        shares, table = self._shares(), []
        with self.network.evaluating():
            for point in points:
                sharpness = [choose(point) for choose in choices]
                table.append([self._means(point, share, sharpness) for share in shares])
        return points.new_tensor(table)

    def _best_sharpness(self, point: Tensor) -> float:
        means = point.new_tensor(self._means(point, self.records, SHARPNESS))
        return SHARPNESS[means.nan_to_num(torch.inf).argmin()]

    @torch.no_grad()
    def _marks(self, point: Tensor, batch: Batch) -> tuple[int, int]:
        parameters = self.network.split(point)
        with Marking() as marking:
            for inputs, targets in self._pieces(batch):
                self.network.loss(self.network.outputs(parameters, inputs), targets)
        return marking.right, marking.asked

    def _pieces(self, batch: Batch) -> list[Batch]:
        return pieces(batch, self.piece_size) if records_in(batch) > self.piece_size else [batch]

    @torch.no_grad()
    def _means(self, point: Tensor, batch: Batch, sharpness: Sequence[float]) -> list[float]:
        """The mean loss with any logits multiplied by each factor."""
        parameters, totals = self.network.split(point), [0.0] * len(sharpness)
        for piece in self._pieces(batch):
            outputs = self.network.outputs(parameters, piece[0])
            for index, factor in enumerate(sharpness):
                with Sharpened(factor):
                    loss = self.network.loss(outputs, piece[1])
                totals[index] += float(loss.sum()) * self.divisor(piece)
        return [total / records_in(batch) for total in totals]

    @torch.enable_grad()
    def _gradient(self, point: Tensor, batch: Batch) -> Tensor:
        point = point.detach().requires_grad_()
        loss = self.network.batch_loss(self.network.split(point), batch).sum() * self.divisor(batch)
        return torch.autograd.grad(loss, point)[0]

    def _probe(self, point: Tensor, seed: int) -> Tensor:
        count, total = records_in(self.records), torch.zeros_like(point)
        for index, piece in enumerate(self._pieces(self.records)):
            total += self._gauss_newton(point, piece, seed + index)
        if not total.any():
            # The loss has no curvature in the outputs (L1, hinge, a model that returns its own loss),
            # so the covariance of the records' gradients stands in for it.
            count = min(count, FISHER_RECORDS)
            for weight, record in zip(normal(seed, (count,), point), pieces(self.records, 1), strict=False):
                total += weight * self._gradient(point, record)
        return total / (2 * count) ** 0.5

    @torch.enable_grad()
    def _gauss_newton(self, point: Tensor, batch: Batch, seed: int) -> Tensor:
        """J^T H^(1/2) z, for the outputs' Jacobian J and the summed loss's Hessian H in the outputs."""
        point = point.detach().requires_grad_()
        leaves, structure = tree_flatten(self.network.outputs(self.network.split(point), batch[0]))
        live = [index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.requires_grad]
        outputs = torch.cat([leaves[index].reshape(-1) for index in live])
        free = outputs.detach().requires_grad_()
        for index, part in zip(live, free.split([leaves[index].numel() for index in live]), strict=True):
            leaves[index] = part.view_as(leaves[index])
        loss = self.network.loss(tree_unflatten(leaves, structure), batch[1]).sum() * self.divisor(batch)
        [slope] = torch.autograd.grad(loss, free, create_graph=True)
        if not slope.requires_grad:
            return torch.zeros_like(point)

        def curvature(vector: Tensor) -> Tensor:
            return torch.autograd.grad(slope, free, vector, retain_graph=True, materialize_grads=True)[0]

        return torch.autograd.grad(outputs, point, root_times(curvature, normal(seed, free.shape, point)))[0]


def _unscaled(point: Tensor) -> float:
    return 1.0
