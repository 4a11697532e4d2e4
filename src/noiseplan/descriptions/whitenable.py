"""The layers that a geometry can whiten, and the strong directions of their public inputs."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from noiseplan.advice.pretrained.body import pretrained_layers
from noiseplan.errors import MODEL_FAILURES, NoiseplanError
from noiseplan.geometry.blocks import Block, blocks_of
from noiseplan.geometry.rule import Whitenable
from noiseplan.gradients.factors import Dense, Outer
from noiseplan.options import Options
from noiseplan.privacy.geometry import Direction
from noiseplan.simulate.batch_forms import own_loss
from noiseplan.simulate.batches import (
    MIN_RECORDS,
    collate,
    first_non_finite,
    random_rows,
)
from noiseplan.simulate.network.functional import Call, Network
from noiseplan.simulate.network.opening import shared_network

MOST_RECORDS, RECORDS_AT_ONCE = 1_024, 16
DOMINANT = 0.5
"""Of the moment's trace. Damping weaker directions exactly slows learning along them, and can cost points."""
MOST_DIRECTIONS, INPUTS_A_DIRECTION = 32, 16
"""For federated rounds, which gain from the weaker directions too."""
WIDEST_KNOWN = 256
"""Among more inputs, those directions hold nearly all the signal: damping them cost 8 points on MNIST."""
WEAKEST = 0.1
"""Of the mean eigenvalue. A fainter direction is as good as absent, and is not worth storing."""
MIXES = 4
"""Random sums of a record's positions, which stand in for all of them."""
DIGITS = 5

Source = Callable[[], tuple[nn.Module, Callable[..., Tensor], Any]]
"""Gives a model, its loss and public records, as a simulation takes them. It is called only if needed."""


def layers_for_training(
    model: nn.Module, trained: list[Tensor], source: Source | None, seed: int, options: Options
) -> list[Whitenable]:
    return _layers(model, trained, source, _dominant, seed, options)


def layers_for_rounds(
    model: nn.Module, trained: list[Tensor], inputs: Any, seed: int, options: Options
) -> list[Whitenable]:
    """`inputs` are records whose targets nothing reads, or None."""

    def strongest(samples: Tensor) -> tuple[Direction, ...]:
        count = min(MOST_DIRECTIONS, len(inputs) // INPUTS_A_DIRECTION)
        return _strongest(samples, count) if samples.shape[1] <= WIDEST_KNOWN + 1 else ()

    source = None if inputs is None else lambda: (model, own_loss, inputs)
    return _layers(model, trained, source, strongest, seed, options)


def _layers(
    model: nn.Module,
    trained: list[Tensor],
    source: Source | None,
    directions: Callable[[Tensor], tuple[Direction, ...]],
    seed: int,
    options: Options,
) -> list[Whitenable]:
    blocks = blocks_of(model, trained)
    body = pretrained_layers(model, [block.name for block in blocks])
    layers = [Whitenable(block.name, block.width, is_pretrained=block.name in body) for block in blocks]
    if len(body) == len(blocks) or source is None:
        return layers
    model, loss, records = source()
    record_bytes = 4 * MIXES * sum(block.width for block in blocks)
    count = min(MOST_RECORDS, max(MIN_RECORDS, options.memory // 4 // record_bytes))
    rows = random_rows(records, seed, options.memory // 4)[:count]
    samples: dict[Block, list[Tensor]] = defaultdict(list)
    with shared_network(model, loss, trained, seed, distributed=False) as (network, _):
        watched = {
            slot.layer: block for slot in network.slots for block in blocks if slot.parameter == block.weight
        }
        for start in range(0, len(rows), RECORDS_AT_ONCE):
            for call in _calls(network, records, rows[start : start + RECORDS_AT_ONCE], watched):
                if not call.inputs.requires_grad:  # What follows a trained layer changes with its weights.
                    samples[watched[call.layer]] += _samples(network, watched[call.layer], call)
        known = {block: directions(torch.cat(found)) for block, found in samples.items() if found}
    return [replace(layer, known=known.get(block, ())) for layer, block in zip(layers, blocks, strict=True)]


def _calls(network: Network, records: Any, rows: list[int], layers: Any) -> list[Call]:
    parameters = network.parameters()
    inputs, _ = batch = collate(records, rows, parameters[0].device)
    if (bad := first_non_finite(batch)) is not None:
        raise NoiseplanError(f"Public record {rows[bad]} holds NaN or infinity. Remove or repair it.")
    try:
        with network.watching(layers, parameters[0].new_zeros(())) as calls:
            network.outputs(parameters, inputs)
    except MODEL_FAILURES as error:
        raise NoiseplanError(
            f"The model fails on a batch of the public inputs ({error}). Each of public_inputs must be what "
            "the model takes for one record, with no target."
        ) from error
    return calls


@torch.no_grad()
def _samples(network: Network, block: Block, call: Call) -> list[Tensor]:
    """Rows r, such that the mean of r^T r is about the mean of the moments that training would release."""
    inputs, outputs = (values[None, :, None] for values in (call.inputs, call.tap))
    gradients = network.rules[call.layer](call.layer, inputs, outputs, "weight")
    if not isinstance(gradients, Outer):  # a grouped convolution
        return []
    joined = block.joined(gradients, None if block.bias is None else Dense(outputs))
    assert isinstance(joined, Outer)
    patches = joined.activations[0].cpu().float()
    signs = torch.randn(len(patches), MIXES, patches.shape[1], device="cpu").sign()
    return [
        (signs @ patches / torch.linalg.matrix_norm(patches, keepdim=True)).flatten(0, 1).nan_to_num(0, 0, 0)
    ]


def _dominant(samples: Tensor) -> tuple[Direction, ...]:
    """The one direction, if any, that is stronger than all the others together."""
    return tuple(each for each in _strongest(samples, 1) if each.strength > DOMINANT)


def _strongest(samples: Tensor, count: int) -> tuple[Direction, ...]:
    """Up to so many, strongest first."""
    _, sizes, vectors = torch.svd_lowrank(samples, min(max(8, 2 * count), *samples.shape))
    strengths = (sizes[:count].square() / samples.square().sum()).clamp(max=1).tolist()
    rows = vectors.T[:count].double().round(decimals=DIGITS).tolist()
    return tuple(
        Direction(strength=strength, vector=tuple(vector))
        for strength, vector in zip(strengths, rows, strict=True)
        if strength > WEAKEST / len(vectors)
    )
