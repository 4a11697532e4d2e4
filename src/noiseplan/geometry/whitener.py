"""One layer's whitening, learned from its noisy moments. All of this is post-processing of releases."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from noiseplan.privacy.geometry import ShapedLayer

LEAST_DEVIATION = 1e-9
"""Keeps a release's weight finite where there is next to no noise."""
MOST_GROWTH = 4.0
"""Of the damping, when inputs are rescaled."""
_SAVED_AS = {"boost": "gain"}


@dataclass(frozen=True)
class Whitener:
    """P = boost (I + directions diag(shrinks - 1) directions^T). Tensors start with an axis of paths."""

    probes: Tensor | None
    """Orthonormal columns for a sketch, or None if the whole moment is released."""
    total: Tensor
    weight: float
    variance: float
    """The releases' weighted sum, the sum of their weights, and the variance of an entry of `total`."""
    directions: Tensor
    shrinks: Tensor
    boost: Tensor
    """Keeps the mean squared norm of the layer's gradients, and so its part of the clip."""

    @classmethod
    def start(cls, layer: ShapedLayer, damping: float, paths: int, like: Tensor) -> "Whitener":
        """From the directions that the plan knows, or else the identity."""
        known = like.new_tensor([each.vector for each in layer.known]).reshape(-1, layer.width).T
        probes = None
        if layer.probes < layer.width:
            generator = torch.Generator("cpu").manual_seed(layer.place)  # They need not be secret.
            drawn = torch.randn(layer.width, layer.probes, generator=generator, device="cpu").to(like.dtype)
            guesses = torch.cat([known.cpu(), drawn], 1)[:, : layer.probes]
            probes = torch.linalg.qr(guesses).Q.to(like.device).expand(paths, -1, -1)
        strengths = like.new_tensor([each.strength for each in layer.known])
        whitening = _whitening(known.expand(paths, -1, -1), strengths.expand(paths, -1), damping)
        return cls(probes, like.new_zeros(paths, layer.width, layer.probes), 0.0, 0.0, **whitening)

    def for_scaled_inputs(self, layer: ShapedLayer, damping: float, size: float) -> "Whitener":
        """From the known directions, once all inputs but the bias's are divided by `size`."""
        scales = self.boost.new_full((layer.width,), 1 / size)
        scales[-1] = 1
        known = self.boost.new_tensor([each.vector for each in layer.known]).T
        strengths = self.boost.new_tensor([each.strength for each in layer.known])
        vectors, roots, _ = torch.linalg.svd(scales[:, None] * known * strengths.sqrt(), full_matrices=False)
        # Each unknown direction has the same part of the trace, before the scaling.
        weak = (1 - strengths.sum()).clamp(min=0) / max(1, layer.width - len(strengths))
        rest = weak * (scales.square() * (1 - known.square().sum(1)).clamp(min=0)).sum()
        scaled = roots.square() / (roots.square().sum() + rest)
        # The damping was set by what the strongest direction leaves, which among small inputs is the bias.
        growth = float(((1 - scaled.max()) / (1 - strengths.max())).nan_to_num(1).clamp(1, MOST_GROWTH))
        return replace(self, **_whitening(vectors[None], scaled[None], damping * growth))

    def spread(self) -> Tensor:
        """The root mean square of P's singular values."""
        return (
            self.boost
            * (1 + (self.shrinks.square() - 1).sum(2, keepdim=True) / self.directions.shape[1]).sqrt()
        )

    def told(self, moment: Tensor, deviation: float, decay: float) -> "Whitener":
        """After a release of the mean moment, whose entries have noise of this standard deviation."""
        weight = max(deviation, LEAST_DEVIATION) ** -2
        return replace(
            self,
            total=decay * self.total + weight * moment,
            weight=decay * self.weight + weight,
            variance=decay**2 * self.variance + weight,
        )

    def refreshed(self, damping: float) -> "Whitener":
        if not self.weight or not self.total.numel():
            return self
        mean, deviation = (self.total / self.weight).cpu(), self.variance**0.5 / self.weight
        spectrum = _whole_spectrum if self.probes is None else _sketched_spectrum
        vectors, values = (part.to(self.total.device) for part in spectrum(mean, deviation))
        if not (count := int((values > 0).sum(1).max())):
            return self  # Nothing stands out yet, so what was known still holds.
        learned = replace(self, **_whitening(vectors[..., :count], values[:, :count], damping))
        if self.probes is None:
            return learned
        # A step of the power iteration: the next releases probe the directions that these showed.
        return replace(learned, probes=vectors, total=torch.zeros_like(self.total), weight=0.0, variance=0.0)

    def on(self, device: torch.device) -> "Whitener":
        if self.total.device == device:
            return self
        return replace(self, **{name: x.to(device) for name, x in self._tensors().items()})

    def saved(self) -> dict[str, Any]:
        state = vars(self) | {name: x.to("cpu", copy=True) for name, x in self._tensors().items()}
        return {_SAVED_AS.get(name, name): value for name, value in state.items()}

    def read(self, saved: dict[str, Any]) -> "Whitener":
        """A later state of this one, from what it `saved`."""
        state = {name: saved[_SAVED_AS.get(name, name)] for name in vars(self)}
        tensors = {name: state[name].to(self.total, copy=True) for name in self._tensors()}
        found = Whitener(**state | tensors)
        is_finite = all(x.isfinite().all() for x in tensors.values())
        if not (is_finite and 0 <= found.weight < math.inf and 0 <= found.variance < math.inf):
            raise ValueError("out of range")
        paths, width, count = *self.directions.shape[:2], found.directions.shape[-1]
        shapes = {name: x.shape for name, x in self._tensors().items()}
        shapes |= {"directions": (paths, width, count), "shrinks": (paths, 1, count)}
        if len(saved) > len(state) or {name: x.shape for name, x in found._tensors().items()} != shapes:
            raise ValueError("another shape")
        return found

    def _tensors(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if isinstance(x, Tensor)}


def _whitening(directions: Tensor, strengths: Tensor, damping: float) -> dict[str, Any]:
    """P is (moment / its mean eigenvalue + damping)^(-1/2), up to a factor. A strength of 0 is unknown."""
    strong, width = strengths.unsqueeze(1), directions.shape[1]
    # The trace is 1, and the unknown directions share what the strong ones leave of it.
    rest = (1 - strong.sum(2, keepdim=True)).clamp(min=0)
    weak = rest / (width - (strong > 0).sum(2, keepdim=True)).clamp(min=1)
    shrinks = ((weak * width + damping) / (strong * width + damping)).sqrt().where(strong > 0, 1)
    before, after = ((strong * scale).sum(2, keepdim=True) + rest for scale in (1, shrinks.square()))
    return {"directions": directions, "shrinks": shrinks, "boost": (before / after).sqrt()}


def _whole_spectrum(mean: Tensor, deviation: float) -> tuple[Tensor, Tensor]:
    """Eigenvectors and eigenvalues, strongest first, and zero where noise alone could have made one.

    Symmetrised noise has eigenvalues up to an edge, and lifts a true one v above it to v + edge^2 / 4v.
    """
    seen, vectors = torch.linalg.eigh((mean + mean.mT) / 2)
    edge = deviation * (2 * mean.shape[1]) ** 0.5
    values = (seen + (seen.square() - edge**2).sqrt()) / 2
    return vectors.flip(2), values.where(seen > edge, 0).flip(1)


def _sketched_spectrum(mean: Tensor, deviation: float) -> tuple[Tensor, Tensor]:
    """The same from singular values, where noise lifts v^2 to (v^2 + tall)(v^2 + wide) / v^2."""
    vectors, seen, _ = torch.linalg.svd(mean, full_matrices=False)
    tall, wide = (deviation**2 * size for size in mean.shape[1:])
    excess = seen.square() - tall - wide
    values = ((excess + (excess.square() - 4 * tall * wide).clamp(min=0).sqrt()) / 2).sqrt()
    return vectors, values.where(seen > tall**0.5 + wide**0.5, 0)
