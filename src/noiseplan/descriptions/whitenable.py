"""Runs a model on public inputs, to show a geometry its layers and what each of them reads."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from noiseplan.advice.pretrained.body import pretrained_layers
from noiseplan.descriptions.feeding import Feed
from noiseplan.errors import explained
from noiseplan.geometry.blocks import Block, blocks_of
from noiseplan.geometry.directions import MIXES, samples_of
from noiseplan.geometry.rule import Whitenable
from noiseplan.gradients.factors import Outer
from noiseplan.gradients.rules import Window
from noiseplan.options import Options
from noiseplan.privacy.geometry import Direction
from noiseplan.simulate.batches import MIN_RECORDS, finite_batch, random_rows
from noiseplan.simulate.network.functional import shared_network

MOST_RECORDS, RECORDS_AT_ONCE = 1_024, 16


def whitenable_layers(
    model: nn.Module,
    trained: list[Tensor],
    feed: Callable[[], Feed] | None,
    directions: Callable[[Tensor], tuple[Direction, ...]],
    seed: int,
    options: Options,
) -> list[Whitenable]:
    """`feed` gives the public records, and is called only if they are needed."""
    blocks = blocks_of(model, trained)
    body = pretrained_layers(model, [block.name for block in blocks])
    layers = [Whitenable(block.name, block.width, is_pretrained=block.name in body) for block in blocks]
    if len(body) == len(blocks) or feed is None:
        return layers
    model, loss, records, _ = feed()
    record_bytes = 4 * MIXES * sum(block.width for block in blocks)
    count = min(MOST_RECORDS, max(MIN_RECORDS, options.memory // 4 // record_bytes))
    rows = random_rows(records, seed, options.memory // 4)[:count]
    samples: dict[Block, list[Tensor]] = defaultdict(list)

    def sample(block: Block, layer: nn.Module, arguments: Any, keywords: Any, outputs: Tensor) -> None:
        inputs = arguments[0] if arguments else keywords["input"]
        if not inputs.requires_grad:  # What follows a trained layer changes with its weights.
            samples[block].append(samples_of(block, _patches(layer, inputs, outputs.detach())))

    with shared_network(model, loss, trained, seed) as (network, _):
        by_weight = {block.weight: block for block in blocks}
        for layer, _name, index in network.slots:
            if index in by_weight and _reads_patches(layer):
                layer.register_forward_hook(partial(sample, by_weight[index]), with_kwargs=True)
        for start in range(0, len(rows), RECORDS_AT_ONCE):
            inputs, _ = finite_batch(records, rows[start : start + RECORDS_AT_ONCE], trained[0].device)
            with explained(
                "The model fails on a batch of the public inputs ({}). Each of public_inputs must be what "
                "the model takes for one record, with no target."
            ):
                network.outputs(network.parameters(), inputs)
        known = {block: directions(torch.cat(found)) for block, found in samples.items()}
    return [replace(layer, known=known.get(block, ())) for layer, block in zip(layers, blocks, strict=True)]


def _reads_patches(layer: nn.Module) -> bool:
    """Whether it computes as torch's own does, and all its output units read the same inputs."""
    stock = [kind.forward for kind in (nn.Linear, nn.Conv1d, nn.Conv2d)]
    return getattr(layer.forward, "__func__", None) in stock and getattr(layer, "groups", 1) == 1


def _patches(layer: Any, inputs: Tensor, outputs: Tensor) -> Tensor:
    """What an output unit reads: (records, positions, inputs)."""
    if isinstance(layer, nn.Linear):
        return inputs.reshape(len(inputs), -1, inputs.shape[-1])
    padded = functional.pad(
        inputs, layer._reversed_padding_repeated_twice, layer.padding_mode.replace("zeros", "constant")
    )
    window = Window.of(layer.kernel_size, layer.stride, 0, layer.dilation, 1)
    gradients = window.weight(padded[None, :, None], outputs[None, :, None])
    assert isinstance(gradients, Outer)
    return gradients.activations[0]
