"""Readies a network for simulated training, and finds what one record costs it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn

from noiseplan.errors import NoiseplanError
from noiseplan.simulate.batches import Batch, take
from noiseplan.simulate.network.functional import Loss, Network
from noiseplan.simulate.network.isolated import Isolated
from noiseplan.simulate.network.kernels import full_precision
from noiseplan.simulate.rehearsal import Trial, record_bytes, try_network
from noiseplan.simulate.training.perceptron import Perceptron
from noiseplan.simulate.training.tracing import Traced

MOST_TRACED = 1_000_000
"""Parameters, frozen ones included. A larger model is slow to trace, and gains little by it."""
FEWEST_TRACED_STEPS = 20
"""Tracing costs as much as a hundred steps, which a dozen shorter runs would not win back."""
SAME_LOSS = 1e-4
"""The share by which rounding may part two ways to write one loss."""


class Prepared(NamedTuple):
    network: Network
    """For held-out records. It runs whole batches only where their form shows that this is the same."""
    gradients: Isolated | Traced | Perceptron
    record_bytes: int
    """What differentiating one step keeps in memory, for each record and path."""
    record_work: int
    """Multiplications in one record's forward pass, roughly."""
    missing_derivative: str | None = None
    """torch's reason, if a step cannot be differentiated."""


def prepare(network: Network, records: Batch, equivalents: Sequence[Loss] = (), steps: int = 0) -> Prepared:
    """For runs of so many `steps`.

    The first of `equivalents` that gives each record its own loss takes the place of the network's.
    """
    perceptron = Perceptron.of(network, records)  # First, while fx still knows the weights for parameters.
    trial = try_network(network, records)
    if not (perceptron and perceptron.keeps_apart(records)):
        network = isolated = Isolated(network)
        _check_alone(isolated, trial, records, equivalents)
    if perceptron:
        perceptron.network = network
        return Prepared(network, perceptron, perceptron.record_bytes, len(trial.point))
    work = _record_work(network, trial.point, take(records, slice(2)))

    def measured(points: Tensor) -> int:
        def step(count: int) -> Tensor:
            # One record repeated, since records that differ may be parted, each group with its own overhead.
            return isolated.clipped_sum(points, take(records, trial.rows[0, :1].repeat(count)), 1.0, True)

        return record_bytes(step, points if points.requires_grad else points.detach().requires_grad_())

    try:
        size = measured(trial.point[None].clone().requires_grad_())
    except RuntimeError as error:
        return Prepared(network, isolated, measured(trial.point[None]), work, str(error))
    entries = sum(each.numel() for each in network.module.parameters())
    pays = entries <= MOST_TRACED and steps >= FEWEST_TRACED_STEPS
    traced = Traced.of(isolated, trial.point, take(records, trial.rows[0])) if pays else None
    return Prepared(network, traced or isolated, size, work)


@torch.no_grad()
def _check_alone(network: Isolated, trial: Trial, records: Batch, equivalents: Sequence[Loss]) -> None:
    def losses() -> Tensor:
        with network.evaluating(), full_precision(trial.point.device):
            return torch.cat([network.record_losses(trial.point, take(records, each)) for each in trial.rows])

    own, given = losses(), network.loss
    if not own.isfinite().all():
        raise NoiseplanError(
            "The loss is not finite for a public record alone, before any training. If it divides by a "
            "count that can be zero, clamp that count; or remove the record."
        )
    if not own.any() and network.batch_loss(network.split(trial.point), take(records, trial.rows[0])):
        raise NoiseplanError(
            "The loss is zero for each record alone and not for a batch, so it compares records, as a "
            "contrastive loss with in-batch negatives does. Clipping cannot bound that. Give each record "
            "its own negatives."
        )
    for equivalent in equivalents:
        network.loss = equivalent
        with suppress(NoiseplanError):  # It may not suit this model's outputs.
            if losses().to(own).allclose(own, SAME_LOSS):
                return
    network.loss = given


@torch.no_grad()
def _record_work(network: Network, point: Tensor, pair: Batch) -> int:
    work = []

    def count(layer: nn.Module, _: object, output: object) -> None:
        if isinstance(weight := getattr(layer, "weight", None), Tensor) and isinstance(output, Tensor):
            is_product = weight.dim() > 1 and not hasattr(layer, "num_embeddings")
            work.append(output.numel() * (weight[0].numel() if is_product else 1))

    # A layer that wraps another, as LoRA's do, may show that one's weight as its own.
    layers = [layer for layer in network.module.modules() if list(layer.parameters(recurse=False))]
    hooks = [layer.register_forward_hook(count) for layer in layers]
    with network.evaluating():
        network.batch_loss(network.split(point), pair)
    for hook in hooks:
        hook.remove()
    return max(sum(work) // 2, len(point))
