"""One instance of a task: its Recipe for noiseplan, and the paper's noisy descent, which scores a plan."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

import noiseplan as npl
from benchmarks.paper.networks import Logistic, TwoLayers

FLOOR = 1e-5
"""The least charge of a step."""


class Records(NamedTuple):
    features: Tensor
    labels: Tensor


@dataclass(frozen=True, kw_only=True)
class Task:
    network: Logistic | TwoLayers
    start: Tensor
    rates: list[float]
    batches: Tensor
    """The rows that each step reads: (steps, batch size)."""
    clip: float
    weight_decay: float
    public: Records
    private: Records
    test: Records

    def recipe(self) -> npl.Recipe:
        """It holds no private or test record."""
        model = self.network.module()
        torch.nn.utils.vector_to_parameters(self.start.clone(), model.parameters())
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0, weight_decay=self.weight_decay)
        return npl.Recipe(
            model,
            self.network.loss,
            optimizer,
            torch.optim.lr_scheduler.LambdaLR(optimizer, self.rates.__getitem__),
            public_data=TensorDataset(self.public.features, self.network.targets(self.public.labels)),
            steps=len(self.rates),
            clip=self.clip,
            sampling=npl.AnyBatches(batch_size=self.batches.shape[1]),
            smooth_clip=True,
        )

    def double(self) -> Self:
        parts = {name: getattr(self, name) for name in ("public", "private", "test")}
        parts = {name: Records(features.double(), labels) for name, (features, labels) in parts.items()}
        return replace(self, start=self.start.double(), **parts)

    def white_noise(self, paths: int, seed: int) -> Tensor:
        """(steps, paths, size)"""
        generator = torch.Generator().manual_seed(seed)
        return torch.randn(len(self.rates), paths, len(self.start), generator=generator).to(self.start)

    def deviations(self, charges: Tensor) -> Tensor:
        """Of the noise on each step's mean gradient. Replacing a record moves the sum by twice the clip."""
        return 2 * self.clip / self.batches.shape[1] / (2 * charges).sqrt()

    def trained(self, records: Records, charges: Tensor, white: Tensor) -> Tensor:
        """Where each path ends: (paths, size)."""
        points, deviations = self.start.expand(white.shape[1], -1), self.deviations(charges).to(white)
        for rate, rows, deviation, draw in zip(self.rates, self.batches, deviations, white, strict=True):
            mean = self.network.clipped_mean(points, records.features[rows], records.labels[rows], self.clip)
            points = (points * (1 - rate * self.weight_decay)).sub(mean.addcmul(draw, deviation), alpha=rate)
        return points

    def noiseless(self, records: Records) -> Tensor:
        """(1, size)"""
        return self.trained(records, torch.ones(len(self.rates)), self._silence(1))

    def accuracy(self, points: Tensor) -> float:
        """On the test records, in percent."""
        is_right = self.network.predictions(points, self.test.features) == self.test.labels
        return 100 * is_right.double().mean().item()

    def noiseless_coefficients(self) -> np.ndarray:
        """Small noise causes an error of sum(coefficients / charges) on the public records.

        It runs a path for each parameter, which gives one row of every step's Jacobian.
        """
        white = self._silence(len(self.start)).requires_grad_()
        self.trained(self.public, torch.ones(len(self.rates)), white).trace().backward()
        return white.grad.double().square().sum((1, 2)).numpy()

    def _silence(self, paths: int) -> Tensor:
        return self.start.new_zeros(len(self.rates), paths, len(self.start))
