"""The tasks' two kinds of model: as torch modules for a design, and written out by hand for scoring.

The written-out forms share no code with noiseplan. They take many points at once, as (paths, size), in the
order of the module's parameters, and keep records on the last axis, where CPU kernels are fastest.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True)
class Logistic:
    """No intercept. Labels are 0 and 1."""

    inputs: int

    loss = nn.BCEWithLogitsLoss()

    def module(self) -> nn.Module:
        return nn.Linear(self.inputs, 1, bias=False)

    def targets(self, labels: Tensor) -> Tensor:
        """As the loss takes them."""
        return labels.unsqueeze(1).float()

    def predictions(self, points: Tensor, features: Tensor) -> Tensor:
        return (points @ features.T > 0).long()

    def clipped_mean(self, points: Tensor, features: Tensor, labels: Tensor, clip: float) -> Tensor:
        residuals = (points @ features.T).sigmoid() - labels
        weights = _smooth_clip(residuals.square() * features.square().sum(1), clip)
        return (weights * residuals) @ features / len(labels)


@dataclass(frozen=True)
class TwoLayers:
    """Linear, Softplus, Linear, under cross-entropy."""

    inputs: int
    width: int
    classes: int = 10

    loss = nn.CrossEntropyLoss()

    def module(self) -> nn.Module:
        layers = nn.Linear(self.inputs, self.width), nn.Softplus(), nn.Linear(self.width, self.classes)
        return nn.Sequential(*layers)

    def targets(self, labels: Tensor) -> Tensor:
        return labels

    def random_point(self, generator: torch.Generator) -> Tensor:
        """Weights have variance 1 / fan-in, and biases are zero."""
        parts = []
        for fan_in, fan_out in (self.inputs, self.width), (self.width, self.classes):
            parts += torch.randn(fan_in * fan_out, generator=generator) / fan_in**0.5, torch.zeros(fan_out)
        return torch.cat(parts)

    def hidden(self, points: Tensor, features: Tensor) -> Tensor:
        """(paths, width, records)"""
        return self._forward(points, features)[1]

    def predictions(self, points: Tensor, features: Tensor) -> Tensor:
        return self._forward(points, features)[2].max(1).indices

    def clipped_mean(self, points: Tensor, features: Tensor, labels: Tensor, clip: float) -> Tensor:
        sums, hidden, logits = self._forward(points, features)
        at_logits = logits.softmax(1) - functional.one_hot(labels, self.classes).T.to(points).contiguous()
        at_sums = (self._split(points)[2].mT @ at_logits) * sums.sigmoid()
        # A layer's gradient is an outer product, so its norm is a product of norms. The 1 is the bias's.
        squared_norms = at_sums.square().sum(1) * (features.square().sum(1) + 1)
        squared_norms = squared_norms + at_logits.square().sum(1) * (hidden.square().sum(1) + 1)
        weights = _smooth_clip(squared_norms, clip).unsqueeze(1) / len(labels)
        at_sums, at_logits = weights * at_sums, weights * at_logits
        parts = at_sums @ features, at_sums.sum(2), at_logits @ hidden.mT, at_logits.sum(2)
        return torch.cat([part.flatten(1) for part in parts], 1)

    def _forward(self, points: Tensor, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        first, first_bias, second, second_bias = self._split(points)
        sums = (first.flatten(0, 1) @ features.T).unflatten(0, (-1, self.width)) + first_bias
        hidden = functional.softplus(sums)
        return sums, hidden, second @ hidden + second_bias

    def _split(self, points: Tensor) -> list[Tensor]:
        shapes = (self.width, self.inputs), (self.width, 1), (self.classes, self.width), (self.classes, 1)
        parts = points.split([rows * columns for rows, columns in shapes], 1)
        return [part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True)]


def _smooth_clip(squared_norms: Tensor, clip: float) -> Tensor:
    return (1 + squared_norms / clip**2).rsqrt()
