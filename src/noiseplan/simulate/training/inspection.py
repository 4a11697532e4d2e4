"""Finds the fastest way to a network's per-record gradients that agrees with each record alone."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.clipping import clipped_sums
from noiseplan.gradients.factors import Gradients
from noiseplan.gradients.isolation.state import State
from noiseplan.simulate.batches import Batch, pieces, records_in, take
from noiseplan.simulate.network import trials
from noiseplan.simulate.network.functional import Network
from noiseplan.simulate.network.isolated import Isolated
from noiseplan.simulate.network.kernels import full_precision
from noiseplan.simulate.network.screening import CouplingSearch, unusual_rows
from noiseplan.simulate.training.perceptron import Perceptron
from noiseplan.simulate.training.record_gradients import Alone, RecordGradients, Together

INSPECTED_COPIES = 4 * trials.TRIAL_RECORDS
"""About how many vectors of the parameters' size an inspection holds at once."""


@dataclass(frozen=True)
class Inspection:
    gradients: RecordGradients
    record_bytes: int
    """What differentiating one step keeps in memory, for each record and path."""
    record_work: int
    """Multiplications in one record's forward pass, roughly."""
    missing_derivative: str | None = None
    """torch's reason, if a step cannot be differentiated."""


@full_precision()
def inspect_network(
    network: Network, records: Batch, equivalents: Sequence[Callable[..., Tensor]] = ()
) -> Inspection:
    """The first of `equivalents` that gives each record its own loss becomes the loss of whole batches."""
    start = network.start()
    # Off the starting point, where zero weights would hide gradients from the checks.
    truth = _Truth(Isolated(network), start + 0.01 * torch.randn_like(start), records)
    point, batch = truth.point, truth.batch
    with trials.naming_failures():
        has_dropout = trials.draws_randomness(network, point, batch)
        work = trials.record_work(network, take(batch, slice(2)))
    with network.evaluating() if has_dropout else nullcontext(), trials.naming_failures():
        truth.check_losses(network)
        is_mean = truth.reduction_of(network, equivalents)
        is_apart = is_mean is not None and truth.holds_for_all(network, work, is_mean)
        if is_mean is None:
            is_mean = getattr(network.loss, "reduction", "mean") != "sum"
        ways = [Together(network, is_mean, has_dropout, maps_paths) for maps_paths in (True, False)]
        fast = next(filter(truth.agrees, ways), None) if is_apart and _has_rules(network) else None
    if fast:
        with suppress(*trials.MODEL_FAILURES):  # It has not yet run with its dropout.
            return Inspection(fast, _record_bytes(fast, point.clone().requires_grad_(), batch), work)
    truth.isolated.takes_mean = is_mean
    # Held-out records pass in whole batches where that is the same. Each pass draws a seed, like dropout.
    alone = Alone(network if is_apart else truth.isolated, is_mean, True, False, truth.isolated)
    try:
        return Inspection(alone, _record_bytes(alone, point.clone().requires_grad_(), batch), work)
    except RuntimeError as error:
        return Inspection(alone, _record_bytes(alone, point, batch), work, str(error))


@torch.no_grad()
def keeps_its_size(network: Network, records: Batch) -> bool:
    """Whether the loss is a mean, for a model too large to inspect: a sum doubles with the batch."""
    rows, parameters = torch.arange(2), network.parameters()
    with trials.naming_failures(), network.evaluating():
        once, twice = (
            float(network.batch_loss(parameters, take(records, rows.repeat(times).to(parameters[0].device))))
            for times in (1, 2)
        )
    return not abs(twice) > 1.5 * abs(once)


@dataclass(frozen=True)
class _Truth:
    """What a few records give alone, which anything faster must match."""

    isolated: Isolated
    point: Tensor
    records: Batch

    @cached_property
    def batch(self) -> Batch:
        return take(self.records, slice(trials.TRIAL_RECORDS))

    def check_losses(self, network: Network) -> None:
        losses = torch.cat([own for _, own in self._losses])
        if not losses.isfinite().all():
            raise NoiseplanError(
                "The loss is not finite for a public record alone, before any training. If it divides by a "
                "count that can be zero, clamp that count; or remove the record."
            )
        if not losses.any() and network.loss_at(self.point, self.batch):
            raise NoiseplanError(
                "The loss is zero for each record alone and not for a batch, so it compares records, as a "
                "contrastive loss with in-batch negatives does. Clipping cannot bound that. Give each record "
                "its own negatives."
            )

    def reduction_of(self, network: Network, equivalents: Sequence[Callable[..., Tensor]]) -> bool | None:
        """True if a batch's loss is the mean of its records' own, False if their sum, and otherwise None.

        The network keeps the first loss that is either, or else its own.
        """
        for loss in (*equivalents, network.loss):
            network.loss = loss
            with suppress(NoiseplanError, *trials.MODEL_FAILURES):  # It may not suit this model's outputs.
                whole, count = network.gradient(self.point, self.batch), records_in(self.batch)
                for is_mean in (True, False):
                    if trials.is_close(whole * (count if is_mean else 1), self._total):
                        return is_mean
        return None

    def holds_for_all(self, network: Network, record_work: int, is_mean: bool) -> bool:
        """Whether no rare record, such as one with an ignored label, gives a whole batch another loss."""
        perceptron = Perceptron.of(network, is_mean)
        if perceptron and perceptron.keeps_apart(self.records):
            return True
        with torch.no_grad():
            for piece, own in self._losses:
                whole = network.loss_at(self.point, piece)
                if not trials.is_close(whole, own.mean() if is_mean else own.sum(), 1e-6):
                    return False
        partner = int(self._squares[0].argmax()) if len(self._squares) == 1 else 0
        return not CouplingSearch(network, self.point, self.records).finds_coupling(
            partner, record_work, is_mean
        )

    def agrees(self, candidate: RecordGradients) -> bool:
        clip = float(torch.cat(self._squares).sqrt().mean().nan_to_num()) or 1.0
        expected = sum(torch.cat(clipped_sums(cohort, clip, smooth=True), 1) for cohort in self._cohorts)
        state = State(candidate.network.module)
        try:
            [cohort] = candidate(self.point.repeat(2 if candidate.maps_paths else 1, 1), self.batch)
            found = clipped_sums(cohort, clip, smooth=True)
        except trials.MODEL_FAILURES:
            state.restore()  # A forward pass that stops halfway may leave the model rewired, as peft's does.
            return False
        # Rounding can make up a gradient that is zero in exact arithmetic, like a key's bias in attention.
        slack = 1e-6 * float(torch.linalg.vector_norm(expected))
        pairs = zip(found, expected[0].split(self.isolated.sizes), strict=True)  # type: ignore[index]
        return all(
            own[-1].shape == true.shape and trials.is_close(own[-1], true, slack) for own, true in pairs
        )

    @cached_property
    @torch.no_grad()
    def _losses(self) -> list[tuple[Batch, Tensor]]:
        """Of the first records and the unusual ones, a few at a time."""
        rows = sorted({*range(records_in(self.batch)), *unusual_rows(self.records)})
        if len(rows) % trials.TRIAL_RECORDS == 1:  # A model that squeezes its output fails on a batch of one.
            rows.append(0)
        parts = pieces(take(self.records, torch.tensor(rows, device=self.point.device)), trials.TRIAL_RECORDS)
        return [(part, self.isolated.record_losses(self.isolated.split(self.point), part)) for part in parts]

    @cached_property
    def _cohorts(self) -> list[list[Gradients]]:
        return self.isolated.record_gradients(self.point, self.batch)

    @cached_property
    def _squares(self) -> list[Tensor]:
        return [torch.stack([part.squared_norms()[0] for part in cohort]).sum(0) for cohort in self._cohorts]

    @cached_property
    def _total(self) -> Tensor:
        sums = (torch.cat(clipped_sums(cohort, torch.inf, smooth=False), 1) for cohort in self._cohorts)
        return torch.cat(list(sums)).sum(0)


def _has_rules(network: Network) -> bool:
    is_ruled = (layer in network.rules and name in ("weight", "bias") for layer, name, _ in network.slots)
    return not network.masks and all(is_ruled)


def _record_bytes(way: RecordGradients, point: Tensor, batch: Batch) -> int:
    """From a step at two batch sizes. If `point` is tracked, this shows that it can be differentiated."""
    paths = point.repeat(2 if way.maps_paths else 1, 1)

    def kept(count: int) -> int:
        # One record repeated, since records that differ may be split into groups, each with its own overhead.
        records = take(batch, torch.zeros(count, dtype=torch.long, device=point.device))
        leaf = paths if paths.requires_grad else paths.detach().requires_grad_()
        return trials.saved_bytes(lambda: RecordGradients.clipped_sum(way, paths, records, 1.0, True), leaf)

    return max(1, (kept(4) - kept(2)) // (2 * len(paths)))
