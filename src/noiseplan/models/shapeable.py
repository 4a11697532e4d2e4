"""A recipe's layers that a geometry can whiten, and any direction that dominates their public inputs."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from noiseplan.allocate.geometry import Shapeable
from noiseplan.errors import NoiseplanError
from noiseplan.gradients.factors import Dense, Outer
from noiseplan.gradients.geometry.blocks import Block, blocks_of
from noiseplan.gradients.validation import trained_by
from noiseplan.models.batch_forms import own_loss
from noiseplan.models.feeding import Feed, Reader, feed_of
from noiseplan.models.pretrained.body import pretrained_layers
from noiseplan.options import Options
from noiseplan.privacy.geometry import Direction
from noiseplan.simulate.batches import (
    MIN_RECORDS,
    Collated,
    collate,
    first_non_finite,
    is_indexable,
    random_rows,
)
from noiseplan.simulate.network.functional import Call, Network
from noiseplan.simulate.network.opening import shared_network
from noiseplan.simulate.network.trials import MODEL_FAILURES

if TYPE_CHECKING:
    from noiseplan.models.recipe import Recipe

MOST_RECORDS, RECORDS_AT_ONCE = 1_024, 16
DOMINANT = 0.5
"""Of the moment's trace. Damping weaker directions exactly slows learning along them, and can cost points."""
MIXES = 4
"""Random sums of a record's positions, which stand in for all of them."""
DIGITS = 5


class _Unlabelled:
    """Inputs as records, with a target that nothing reads."""

    def __init__(self, inputs: Any) -> None:
        self._inputs = inputs

    def __len__(self) -> int:
        return len(self._inputs)

    def __getitem__(self, row: int) -> tuple[Any, int]:
        return self._inputs[row], 0


def _unlabelled(recipe: "Recipe") -> Any:
    """A `collate_fn` for dict records can pad them without their labels too."""
    inputs = recipe.public_inputs
    if not isinstance(inputs[0], Mapping):
        return _Unlabelled(inputs)
    read = Reader(inputs.__getitem__, recipe.collate_fn, torch.device("cpu"), lambda batch: (batch, ()))
    return Collated(len(inputs), read, read.record_bytes)


def check_inputs(recipe: "Recipe") -> None:
    inputs = recipe.public_inputs
    if not is_indexable(inputs) or isinstance(inputs, dict) or len(inputs) < MIN_RECORDS:
        raise NoiseplanError(
            f"public_inputs must be a tensor, list or Dataset of at least {MIN_RECORDS} inputs of the model."
        )
    collate(_unlabelled(recipe), [0])


def shapeable_layers(recipe: "Recipe", seed: int, options: Options) -> list[Shapeable]:
    trained = trained_by(recipe.optimizer)
    blocks = blocks_of(recipe.model, trained)
    body = pretrained_layers(recipe.model, [block.name for block in blocks])
    layers = [Shapeable(block.name, block.width, is_pretrained=block.name in body) for block in blocks]
    if len(body) == len(blocks) or (recipe.public_data is None and recipe.public_inputs is None):
        return layers
    is_labelled = recipe.public_inputs is None
    model, loss, records, _ = (
        feed_of(recipe) if is_labelled else Feed(recipe.model, own_loss, _unlabelled(recipe))
    )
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
        known = {block: _dominant(torch.cat(found)) for block, found in samples.items() if found}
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
    _, sizes, vectors = torch.svd_lowrank(samples, min(8, *samples.shape))
    strength = float((sizes[0].square() / samples.square().sum()).clamp(max=1))
    vector = tuple(vectors[:, 0].double().round(decimals=DIGITS).tolist())
    return (Direction(strength=strength, vector=vector),) if strength > DOMINANT else ()
