"""A plan's geometry on one model, for training and for simulation alike."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from noiseplan.gradients.factors import Dense, Gradients, Outer
from noiseplan.gradients.geometry.blocks import Block
from noiseplan.gradients.geometry.moments import least_norms, summed_moments
from noiseplan.gradients.geometry.whitener import Whitener
from noiseplan.privacy.geometry import Geometry

Squares = Callable[[Sequence[Gradients]], list[Tensor]]
"""Each part's squared norms, of shape (paths, records)."""


def _squared_norms(parts: Sequence[Gradients]) -> list[Tensor]:
    return [part.squared_norms() for part in parts]


class Shaper:
    """Each step: `whiten` the gradients, clip and sum them, `part` the sums, add noise, `restore`, `learn`.

    Gradients and sums are keyed by their parameter's position. The whitening changes only in `learn`, so it
    never depends on the batch that it is applied to.
    """

    def __init__(self, geometry: Geometry, blocks: Sequence[Block], like: Tensor, paths: int = 1) -> None:
        self.geometry = geometry
        self.blocks = [blocks[layer.place] for layer in geometry.layers]
        self.whiteners = [Whitener.start(layer, geometry.damping, paths, like) for layer in geometry.layers]

    @staticmethod
    def fits(geometry: Geometry, blocks: Sequence[Block]) -> bool:
        return all(
            each.place < len(blocks) and blocks[each.place].width == each.width for each in geometry.layers
        )

    def whiten(
        self, gradients: dict[int, Gradients], step: int, clip: float, squares: Squares = _squared_norms
    ) -> tuple[dict[int, Gradients], list[Tensor]]:
        """The gradients to clip, a shaped layer's under its weight's key, and the step's flat moments."""
        given = list(gradients.values())
        least = cache(lambda: least_norms(squares(given), clip))
        gradients, moments = dict(gradients), []
        for block, whitener in zip(self.blocks, self.whiteners, strict=True):
            is_measured = bool(self.geometry.share(step) and whitener.total.numel())
            if is_measured:
                moments.append(torch.zeros_like(whitener.total).flatten(1))
            if block.weight not in gradients:  # The batch did not use the layer.
                continue
            bias = None if block.bias is None else gradients.pop(block.bias)
            joined = block.joined(gradients[block.weight], bias)
            if isinstance(joined, Outer):
                whitener = _beside(joined.activations, whitener)
                gradients[block.weight] = Outer(joined.backprops, whitener.whitened(joined.activations))
            else:
                whitener = _beside(rows := joined.values.unflatten(2, (block.outputs, -1)), whitener)
                gradients[block.weight] = Dense(whitener.whitened(rows).flatten(2))
            if is_measured:
                moment = summed_moments(joined, block.width, whitener.probes, least())
                moments[-1] += moment.flatten(1).to(moments[-1].device)
        return gradients, moments

    def part(self, sums: dict[int, Tensor]) -> dict[int, Tensor]:
        """Gives each shaped layer's bias its own key again."""
        for block in self.blocks:
            if block.weight in sums:
                sums = sums | block.parted(sums[block.weight].unflatten(-1, (block.outputs, -1)))
        return sums

    def restore(self, release: Sequence[Tensor], step: int, is_correlated: bool) -> None:
        """Turns each parameter's release, of shape (paths, size), into its update, in place."""
        self.whiteners = [_beside(release[0], whitener) for whitener in self.whiteners]
        for block, whitener in zip(self.blocks, self.whiteners, strict=True):
            matrix = block.matrix(release[block.weight], None if block.bias is None else release[block.bias])
            for position, values in block.parted(whitener.update(matrix)).items():
                release[position].copy_(values)
        # A step that paid for moments is noisier, and so counts for less, as the square-root rule says.
        # Correlated noise must keep its size, or later noise would no longer cancel it.
        if self.geometry.share(step) and not is_correlated:
            for values in release:
                values.mul_(self.geometry.gradient_scale(step))

    def learn(self, step: int, moments: Tensor, deviation: float) -> None:
        """From the moments' release over the batch size, (paths, entries) in clips, and its noise's scale."""
        if scale := self.geometry.moment_scale(step):
            parts = (moments / scale).split([layer.width * layer.probes for layer in self.geometry.layers], 1)
            self.whiteners = [
                whitener.told(part.reshape_as(whitener.total), deviation / scale, self.geometry.decay)
                for whitener, part in zip(self.whiteners, parts, strict=True)
            ]
        if step + 1 in self.geometry.refreshes:
            self.whiteners = [whitener.refreshed(self.geometry.damping) for whitener in self.whiteners]


def _beside(values: Tensor, whitener: Whitener) -> Whitener:
    """On the device of `values`: a model may span several, or be moved after the run was set up."""
    if whitener.total.device == values.device:
        return whitener
    moved: dict[str, Any] = {
        name: x.to(values.device) for name, x in vars(whitener).items() if isinstance(x, Tensor)
    }
    return replace(whitener, **moved)
