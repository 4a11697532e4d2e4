"""A plan's geometry on one model. Training, federated rounds and simulations all take the same step:

1. `prepare` each record's gradient, which measures its moments and whitens it. Then clip and sum.
2. Multiply the gradients' sum, the moments and any votes by their `scales`, which share out one clip.
3. Add noise of one deviation to all three.
4. `restore` the noisy gradient, and `learn` from the noisy moments.

The whitening changes only in the last, so it never depends on the batch that it is applied to.
"""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from noiseplan.geometry.applied import AppliedWhitening
from noiseplan.geometry.blocks import Block, blocks_of
from noiseplan.geometry.input_scale import InputScale
from noiseplan.geometry.moments import least_norms, summed_moments
from noiseplan.geometry.whitener import Whitener
from noiseplan.gradients.bounds import bounds_of
from noiseplan.gradients.factors import Dense, Gradients
from noiseplan.privacy.geometry import Geometry
from noiseplan.privacy.plan import Plan

NO_GEOMETRY = Geometry.model_construct(layers=(), shares=(), refreshes=(), damping=1.0, decay=1.0)
"""It whitens nothing, and gives each step's whole clip to the gradient."""


class Scales(NamedTuple):
    """Under these, a record's clipped gradient, moments and vote have a norm of at most one clip together."""

    gradient: float
    moments: float
    votes: float


class Whitening:
    """Gradients are keyed by their parameter's position. The state has the type and the device of `like`.

    `paths` counts a simulation's, and is None for a real run.
    """

    input_scale: InputScale | None = None
    """In a run at the advised rate."""
    _planned_scale: InputScale | None = None

    def __init__(
        self, geometry: Geometry, blocks: Sequence[Block], like: Tensor, bands: int, paths: int | None = None
    ) -> None:
        self.geometry, self._is_correlated, self._is_simulated = geometry, bands > 1, paths is not None
        self.blocks = [blocks[layer.place] for layer in geometry.layers]
        self.whiteners = [Whitener.start(x, geometry.damping, paths or 1, like) for x in geometry.layers]
        self._applied: dict[Block, AppliedWhitening] = {}

    @classmethod
    def of(
        cls, plan: Plan, model: nn.Module, trained: list[Tensor], like: Tensor, scales_inputs: bool
    ) -> Self:
        """For a real run. Any input scale is for its first Linear or convolution layer."""
        geometry, blocks = plan.geometry or NO_GEOMETRY, blocks_of(model, trained)
        if not cls.fits(geometry, blocks):
            geometry = NO_GEOMETRY
            warnings.warn(
                "The plan's geometry was designed for other layers than this model trains, so the run goes "
                "without it. The certificate holds. To get the gain, design a plan for this model.",
                stacklevel=5,
            )
        made = cls(geometry, blocks, like, plan.bands)
        if blocks:
            deviation = float(plan.noise_multipliers[0]) / plan.sampling.batch_size
            made._planned_scale = InputScale.planned(blocks[0], trained[blocks[0].weight], deviation)
            made.input_scale = made._planned_scale if scales_inputs else None
        return made

    @staticmethod
    def fits(geometry: Geometry, blocks: Sequence[Block]) -> bool:
        return all(x.place < len(blocks) and blocks[x.place].width == x.width for x in geometry.layers)

    @property
    def input_size(self) -> float | None:
        return self.input_scale.size if self.input_scale else None

    @property
    def rate_factors(self) -> dict[Tensor, float]:
        """The scaled layer learns as if its inputs had size 1."""
        scale = self.input_scale
        return {scale.weight: 1 / scale.size} if scale and scale.size else {}

    def entries(self, step: int) -> int:
        """Of the step's moments."""
        return self.geometry.entries if self.geometry.share(step) else 0

    def prepare(self, gradients: dict[int, Gradients], clip: float, moments: Tensor) -> None:
        """In place. It adds the records' moments to `moments`, which has the shape (paths, `entries`)."""
        if self.input_scale:
            self.input_scale.rescale(gradients)
        if moments.numel():
            least = least_norms(self._squared_norms(list(gradients.values())), clip)
            for block, whitener, own in zip(self.blocks, self.whiteners, self._split(moments), strict=True):
                if block.weight in gradients and own.numel():
                    found = summed_moments(block.joined(gradients), block.width, whitener.probes, least)
                    own += found.to(own)
        for block, whitener in zip(self.blocks, self.whiteners, strict=True):
            if block.weight in gradients and whitener.directions.shape[2]:
                gradients |= self._applying(block, whitener).whitened(gradients)

    def prepared(self, updates: Tensor, sizes: Sequence[int], clip: float, moments: Tensor) -> Tensor:
        """`prepare` for clients' updates, of shape (paths, clients, entries of parameters of these sizes)."""
        parts: dict[int, Gradients] = dict(enumerate(map(Dense, updates.split(list(sizes), 2))))
        self.prepare(parts, clip, moments)
        return torch.cat([part.dense() for part in parts.values()], 2)

    def scales(self, step: int, voting_share: float = 0.0) -> Scales:
        """The votes take their share of the squared clip first, and the plan divides the rest."""
        left, geometry = math.sqrt(1 - voting_share), self.geometry
        gradient, moments = geometry.gradient_scale(step), geometry.moment_scale(step)
        return Scales(left * gradient, left * moments, math.sqrt(voting_share))

    def restore(self, release: Sequence[Tensor], step: int) -> None:
        """Turns each parameter's release, of shape (paths, entries), into its update, in place."""
        # A model may be moved after the run was set up.
        self.whiteners = [whitener.on(release[0].device) for whitener in self.whiteners]
        for block, whitener in zip(self.blocks, self.whiteners, strict=True):
            if whitener.directions.shape[2]:
                self._applying(block, whitener).restore(release)
        # A step that paid for moments is noisier, and so counts for less, as the square-root rule says.
        # Correlated noise must keep its size, or later noise would no longer cancel it.
        if self.geometry.share(step) and not self._is_correlated:
            torch._foreach_mul_(list(release), self.geometry.gradient_scale(step))

    def learn(self, step: int, moments: Tensor, deviation: float, voting_share: float = 0.0) -> None:
        """From the moments' release over the batch size, in clips, and the deviation of its noise."""
        if scale := self.scales(step, voting_share).moments:
            self.whiteners = [
                whitener.told(moment, deviation / scale, self.geometry.decay)
                for whitener, moment in zip(self.whiteners, self._split(moments / scale), strict=True)
            ]
        if step + 1 in self.geometry.refreshes:
            self.whiteners = [whitener.refreshed(self.geometry.damping) for whitener in self.whiteners]

    def follow_input_scale(self) -> None:
        """For a layer that measures nothing, whose known directions would otherwise miss its bias."""
        scale, damping = self.input_scale, self.geometry.damping
        for index, (layer, block) in enumerate(zip(self.geometry.layers, self.blocks, strict=True)):
            is_unmeasured = layer.known and not layer.probes
            if scale and scale.size and block == scale.block and block.bias is not None and is_unmeasured:
                self.whiteners[index] = self.whiteners[index].for_scaled_inputs(layer, damping, scale.size)

    def saved(self) -> list[dict[str, Any]]:
        """What each layer has learned. It comes from releases alone, so it is no secret."""
        return [whitener.saved() for whitener in self.whiteners]

    def read(self, saved: list[dict[str, Any]]) -> list[Whitener]:
        """For `resume`. It raises ValueError unless they fit this plan and model."""
        try:
            return [own.read(entry) for own, entry in zip(self.whiteners, saved, strict=True)]
        except (LookupError, TypeError, RuntimeError, AttributeError) as error:
            raise ValueError("not a whitener") from error

    def resume(self, whiteners: list[Whitener], input_size: float | None) -> None:
        """A run that began without the geometry, or with an input scale, goes on so."""
        self.whiteners = whiteners
        if not whiteners:
            self.geometry, self.blocks = NO_GEOMETRY, []
        if input_size:
            self.input_scale = self._planned_scale
        if self.input_scale:
            self.input_scale.size = input_size

    def _squared_norms(self, gradients: list[Gradients]) -> list[Tensor]:
        if self._is_simulated:
            return [each.squared_norms() for each in gradients]
        return [bound.square[None] for bound in bounds_of(gradients)]

    def _split(self, moments: Tensor) -> list[Tensor]:
        """A view for each layer, of shape (paths, width, probes)."""
        layers = self.geometry.layers
        parts = moments.split([layer.width * layer.probes for layer in layers], 1)
        return [part.unflatten(1, (x.width, x.probes)) for part, x in zip(parts, layers, strict=True)]

    def _applying(self, block: Block, whitener: Whitener) -> AppliedWhitening:
        """Made again only after a refresh, since making it has the host wait for the device."""
        if block not in self._applied or self._applied[block].directions is not whitener.directions:
            self._applied[block] = AppliedWhitening(block, whitener, is_simulated=self._is_simulated)
        return self._applied[block]
