"""Runs a model on public inputs, to show a geometry its layers and what each of them reads."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from noiseplan.advice.pretrained.body import pretrained_layers
from noiseplan.errors import MODEL_FAILURES, NoiseplanError
from noiseplan.geometry.blocks import Block, blocks_of
from noiseplan.geometry.directions import MIXES, for_rounds, for_training, samples_of
from noiseplan.geometry.rule import Whitenable
from noiseplan.gradients.factors import Outer
from noiseplan.options import Options
from noiseplan.privacy.geometry import Direction
from noiseplan.simulate.batch_forms import own_loss
from noiseplan.simulate.batches import MIN_RECORDS, collate, first_non_finite, random_rows
from noiseplan.simulate.network.functional import Call, Network
from noiseplan.simulate.network.opening import shared_network

MOST_RECORDS, RECORDS_AT_ONCE = 1_024, 16

Source = Callable[[], tuple[nn.Module, Callable[..., Tensor], Any]]
"""Gives a model, its loss and public records, as a simulation takes them. It is called only if needed."""


def layers_for_training(
    model: nn.Module, trained: list[Tensor], source: Source | None, seed: int, options: Options
) -> list[Whitenable]:
    return _layers(model, trained, source, for_training, seed, options)


def layers_for_rounds(
    model: nn.Module, trained: list[Tensor], inputs: Any, seed: int, options: Options
) -> list[Whitenable]:
    """`inputs` are records whose targets nothing reads, or None."""
    source = None if inputs is None else lambda: (model, own_loss, inputs)
    return _layers(model, trained, source, lambda x: for_rounds(x, len(inputs)), seed, options)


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
    """None for a grouped convolution, whose output units read different inputs."""
    inputs, outputs = (values[None, :, None] for values in (call.inputs, call.tap))
    gradients = network.rules[call.layer](call.layer, inputs, outputs, "weight")
    return [samples_of(block, gradients.activations[0])] if isinstance(gradients, Outer) else []
