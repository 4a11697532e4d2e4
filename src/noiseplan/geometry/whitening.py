"""A plan's geometry on one model, for training and for simulation alike."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from noiseplan.geometry.applied import AppliedWhitening
from noiseplan.geometry.blocks import Block
from noiseplan.geometry.moments import least_norms, summed_moments
from noiseplan.geometry.whitener import Whitener
from noiseplan.gradients.factors import Dense, Gradients, Outer
from noiseplan.privacy.geometry import Geometry


class Whitening:
    """Each step: take any `moments`, `whiten` the gradients, clip and sum, add noise, `restore`, `learn`.

    Gradients and sums are keyed by their parameter's position. The whitening changes only in `learn`, so it
    never depends on the batch that it is applied to.
    """

    def __init__(self, geometry: Geometry, blocks: Sequence[Block], like: Tensor, paths: int = 1) -> None:
        self.geometry = geometry
        self.blocks = [blocks[layer.place] for layer in geometry.layers]
        self.whiteners = [Whitener.start(layer, geometry.damping, paths, like) for layer in geometry.layers]
        self._applied: dict[Block, AppliedWhitening] = {}

    @staticmethod
    def fits(geometry: Geometry, blocks: Sequence[Block]) -> bool:
        return all(
            each.place < len(blocks) and blocks[each.place].width == each.width for each in geometry.layers
        )

    def moments(self, gradients: dict[int, Gradients], squares: Sequence[Tensor], clip: float) -> Tensor:
        """Of a step that measures them: (paths, entries). `squares` are all the gradients' squared norms."""
        least, found = least_norms(squares, clip), []
        for block, whitener in zip(self.blocks, self.whiteners, strict=True):
            if block.weight in gradients and whitener.total.numel():
                moment = summed_moments(_joined(block, gradients), block.width, whitener.probes, least)
                found.append(moment.to(whitener.total).expand_as(whitener.total).flatten(1))
            else:  # The batch did not use the layer, or it is not measured.
                found.append(torch.zeros_like(whitener.total).flatten(1))
        return torch.cat(found, 1)

    def whiten(self, gradients: dict[int, Gradients]) -> dict[int, Gradients]:
        """For a design's paths. A shaped layer's weight and bias are joined, under the weight's key."""
        gradients = dict(gradients)
        for block, whitener in zip(self.blocks, self.whiteners, strict=True):
            if block.weight not in gradients:
                continue
            joined = _joined(block, gradients)
            if block.bias is not None:
                del gradients[block.bias]
            if isinstance(joined, Outer):
                gradients[block.weight] = Outer(joined.backprops, whitener.whitened(joined.activations))
            else:
                rows = joined.values.unflatten(2, (block.outputs, -1))
                gradients[block.weight] = Dense(whitener.whitened(rows).flatten(2))
        return gradients

    def whiten_flat(self, updates: dict[int, Gradients]) -> Tensor:
        """For clients' updates, which are written out: (paths, clients, entries of all the parameters)."""
        whitened = self.part({index: part.dense() for index, part in self.whiten(updates).items()})
        return torch.cat([whitened[index] for index in updates], 2)

    def whiten_apart(self, gradients: dict[int, Gradients]) -> None:
        """The same in place, for training, where a bias keeps its own key."""
        for block, whitener in zip(self.blocks, self.whiteners, strict=True):
            if block.weight in gradients and whitener.directions.shape[2]:
                gradients |= self._applying(block, whitener)(gradients)

    def _applying(self, block: Block, whitener: Whitener) -> AppliedWhitening:
        if getattr(self._applied.get(block), "directions", None) is not whitener.directions:
            self._applied[block] = AppliedWhitening(block, whitener)
        return self._applied[block]

    def follow_input_scale(self, block: Block, size: float) -> None:
        """For a layer that measures nothing, whose known directions would otherwise miss its bias."""
        for index, layer in enumerate(self.geometry.layers):
            if self.blocks[index] == block and block.bias is not None and layer.known and not layer.probes:
                self.whiteners[index] = self.whiteners[index].for_scaled_inputs(
                    layer, self.geometry.damping, size
                )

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
            if len(whitener.gain) > 1:  # a design's several paths
                bias = None if block.bias is None else release[block.bias]
                update = whitener.update(block.matrix(release[block.weight], bias))
                for position, values in block.parted(update).items():
                    release[position].copy_(values)
            elif whitener.directions.shape[2]:
                self._applying(block, whitener).update(release)
        # A step that paid for moments is noisier, and so counts for less, as the square-root rule says.
        # Correlated noise must keep its size, or later noise would no longer cancel it.
        if self.geometry.share(step) and not is_correlated:
            torch._foreach_mul_(list(release), self.geometry.gradient_scale(step))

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


def _joined(block: Block, gradients: dict[int, Gradients]) -> Dense | Outer:
    return block.joined(gradients[block.weight], None if block.bias is None else gradients[block.bias])


def _beside(values: Tensor, whitener: Whitener) -> Whitener:
    """On the device of `values`: a model may span several, or be moved after the run was set up."""
    if whitener.total.device == values.device:
        return whitener
    moved: dict[str, Any] = {
        name: x.to(values.device) for name, x in vars(whitener).items() if isinstance(x, Tensor)
    }
    return replace(whitener, **moved)
