"""Finds the fastest way to a network's per-record gradients that agrees with plain autograd."""

from dataclasses import dataclass

import torch
from torch import Tensor

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.clipping import clipped_sum
from noiseplan.simulate.batches import Batch, records_in, take
from noiseplan.simulate.network import trials
from noiseplan.simulate.network.functional import Network
from noiseplan.simulate.network.kernels import full_precision
from noiseplan.simulate.network.screening import CouplingSearch
from noiseplan.simulate.training.perceptron import Perceptron
from noiseplan.simulate.training.record_gradients import Looped, Mapped, RecordGradients, Together

INSPECTED_COPIES = 4 * trials.TRIAL_RECORDS
"""About how many vectors of the parameters' size an inspection holds at once."""
COUPLED = (
    "A record's gradient depends on the other records in its batch, so clipping cannot bound its influence. "
    "Usual causes: batch statistics, a contrastive loss, or a mean that divides by class weights or by the "
    "count of labels that are not ignored. Compute a loss for each record, then take the plain mean, as "
    'noiseplan.token_loss(outputs, labels) does; or use reduction="sum".'
)


@dataclass(frozen=True)
class Inspection:
    gradients: RecordGradients
    record_bytes: int
    """What differentiating one step keeps in memory, for each record and path."""
    record_work: int
    """Multiplications in one record's forward pass, roughly."""


@full_precision()
def inspect_network(network: Network, records: Batch) -> Inspection:
    batch = take(records, slice(trials.TRIAL_RECORDS))
    start = network.start()
    # Off the starting point, where zero weights would hide gradients from the checks.
    point = start + 0.01 * torch.randn_like(start)
    with trials.naming_failures():
        has_dropout = trials.draws_randomness(network, point, batch)
        ruled, work = _survey(network, point, batch), trials.record_work(network, take(batch, slice(2)))
        with network.evaluating():
            is_random = trials.draws_randomness(network, point, batch)
            truth = None if is_random else _one_by_one(network, point, batch)
        is_mean = truth[1] if truth else getattr(network.loss, "reduction", "mean") != "sum"
        partner = int(truth[0].norm(dim=1).argmax()) if truth else 0
        perceptron = Perceptron.of(network, is_mean)
        is_apart = perceptron and perceptron.keeps_apart(records)
        if not is_apart and CouplingSearch(network, point, records).finds_coupling(partner, work, is_mean):
            raise NoiseplanError(COUPLED)
    failure: Exception | None = None
    facts = network, is_mean, has_dropout
    fastest_first = [Mapped(*facts, True, ruled), Mapped(*facts, True), Looped(*facts)]
    if truth and len(ruled) == len(network.sizes):  # Only a check can show that its rows are records.
        fastest_first[:0] = [Together(*facts, maps_paths, ruled) for maps_paths in (True, False)]
    for candidate in fastest_first:
        try:
            if truth is None or _agrees(candidate, point, batch, truth[0]):
                return Inspection(candidate, _record_bytes(candidate, point, batch), work)
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            failure = error
    raise NoiseplanError(
        f"The model's per-record gradients cannot be differentiated ({failure}). Replace that operation, "
        "or pass public_data=None to design from the optimizer alone."
    ) from failure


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


def _survey(network: Network, point: Tensor, batch: Batch) -> frozenset[int]:
    """The parameters whose whole gradient the layer rules explain."""
    parameters = [part.clone().requires_grad_() for part in network.split(point)]
    with network.watching(network.rules, point.new_zeros((), requires_grad=True)) as calls:
        loss = network.batch_loss(parameters, take(batch, slice(2)))
    pulled = torch.autograd.grad(loss, [*parameters, *(call.tap for call in calls)], materialize_grads=True)
    expected = [gradient.flatten() for gradient in pulled[: len(parameters)]]
    explained = [torch.zeros_like(gradient) for gradient in expected]
    for call, gradient in zip(calls, pulled[len(parameters) :], strict=True):
        for layer, name, index in network.slots:
            if layer is call.layer and (rule := network.rules.get(layer)):
                use = rule(layer, call.inputs.detach()[None, None], gradient[None, None], name)
                explained[index] += use.dense().flatten()
    # Rounding alone can make up a gradient that is zero in exact arithmetic, like a key's bias in attention.
    slack = 1e-6 * float(torch.cat(expected).norm())
    pairs = enumerate(zip(explained, expected, strict=True))
    return frozenset(index for index, pair in pairs if trials.is_close(*pair, slack))


def _one_by_one(network: Network, point: Tensor, batch: Batch) -> tuple[Tensor, bool]:
    """Each record's gradient by plain autograd, and whether a batch's loss is their mean or their sum."""
    # Each record twice, since a model that squeezes its output fails on a batch of one.
    twice = torch.arange(records_in(batch), device=point.device).unsqueeze(1).expand(-1, 2)
    rows = torch.stack([network.gradient(point, take(batch, pair)) for pair in twice])
    whole = network.gradient(point, batch)
    if trials.is_close(whole, rows.mean(0)):
        return rows, True
    if trials.is_close(whole, rows.sum(0) / 2):
        return rows / 2, False
    raise NoiseplanError(COUPLED)


def _agrees(candidate: RecordGradients, point: Tensor, batch: Batch, truth: Tensor) -> bool:
    norms = truth.norm(dim=1, keepdim=True)
    clip = float(norms.mean()) or 1.0
    expected = (truth / (1 + (norms / clip) ** 2).sqrt()).sum(0)
    with candidate.network.evaluating():
        paths = point.repeat(2 if candidate.maps_paths else 1, 1)
        return trials.is_close(clipped_sum(candidate(paths, batch), clip, smooth=True)[-1], expected)


def _record_bytes(candidate: RecordGradients, point: Tensor, batch: Batch) -> int:
    """Differentiate a step at two batch sizes, which also shows that it can be done."""
    paths = point.repeat(2 if candidate.maps_paths else 1, 1).requires_grad_()

    def kept(count: int) -> int:
        records = take(batch, slice(count))
        return trials.saved_bytes(lambda: clipped_sum(candidate(paths, records), 1.0, smooth=True), paths)

    return max(1, (kept(4) - kept(2)) // (2 * len(paths)))
