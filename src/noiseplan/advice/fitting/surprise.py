"""Keeps a table's gradients within the clip, so that clipping does not bias the predictions.

A rare class has the long gradients. Cutting them makes it seem rarer still, and a fixed clip that would spare
them depends on the model, whose gradients grow as it trains. So the loss is divided by the length of a
surprising record's gradient. That is measured on made-up inputs and released weights, and costs no privacy.
"""

import warnings
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from noiseplan.advice.fitting.defaults import surprising_error
from noiseplan.advice.running.loop import Loop
from noiseplan.advice.running.losses import forgiving
from noiseplan.descriptions.recipe import Recipe
from noiseplan.errors import NoiseplanError
from noiseplan.simulate.network.copying import copy_of
from noiseplan.tables.columns import Columns

MADE_UP_ROWS = 16
STEPS_BETWEEN = 8
AMONG_SEVERAL = 1.5
"""The clips that a surprise may take among several classes, where few records are as wrong as the worst."""


class Surprise:
    """For a model that reads standardised columns. Only the shapes and types of a record are used."""

    def __init__(self, recipe: Recipe, row: Tensor, target: Tensor, columns: Columns) -> None:
        self._model, self._copy = recipe.model, copy_of(recipe.model).eval()
        self._loss, self._error = forgiving(recipe.loss), surprising_error(columns.noise)
        self._trained = [parameter for parameter in self._copy.parameters() if parameter.requires_grad]
        random = torch.Generator("cpu").manual_seed(0)
        self._inputs = torch.randn(MADE_UP_ROWS, 1, len(row), generator=random, device="cpu").to(
            self._trained[0]
        )
        self._zero = torch.zeros(1, *target.shape, dtype=target.dtype, device=self._inputs.device)
        self._is_regression = columns.is_regression
        with torch.no_grad():
            classes = tree_leaves(self._copy(self._inputs[0]))[0].numel()
        self._clips = AMONG_SEVERAL if classes > 2 and target.numel() == 1 else 1.0
        if not any(self._length(inputs) for inputs in self._inputs):
            raise NoiseplanError("The loss has no gradient, as after round, so nothing would be learned.")

    def steps(self, loop: Loop) -> Iterator[int]:
        """The loop's, with its loss divided as the weights call for."""
        loop.loss_factor = self._loss_factor()
        with warnings.catch_warnings():  # Most gradients are now far within the clip, on purpose.
            warnings.filterwarnings("ignore", "This run carries no signal")
            for taken in loop.steps():
                if taken % STEPS_BETWEEN == 0:
                    loop.loss_factor = self._loss_factor()
                yield taken

    def _loss_factor(self) -> float:
        """For a clip of 1, at the model's present weights."""
        with torch.no_grad():
            for own, trained in zip(self._copy.parameters(), self._model.parameters(), strict=True):
                own.copy_(trained)
        length = float(torch.stack([self._length(inputs) for inputs in self._inputs]).mean())
        return self._clips / length if 0 < length < torch.inf else 1.0

    def _length(self, inputs: Tensor) -> Tensor:
        outputs = self._copy(inputs)
        unlikely = self._unlikely(tree_leaves(outputs)[0].detach())
        loss = torch.stack([self._loss(outputs, each).sum() for each in unlikely]).max()
        gradients = torch.autograd.grad(loss, self._trained, materialize_grads=True)
        return nn.utils.get_total_norm(gradients)

    def _unlikely(self, outputs: Tensor) -> list[Tensor]:
        """Targets, of which the one with the largest loss is the surprise."""
        zero, least = self._zero, outputs.argmin()
        if self._is_regression:
            return [(outputs + self._error).view(zero.shape)]
        if outputs.numel() == 1:
            return [zero, zero + 1]
        if outputs.numel() == zero.numel():
            return [functional.one_hot(least, zero.numel()).to(zero).view(zero.shape)]
        return [zero + least]
