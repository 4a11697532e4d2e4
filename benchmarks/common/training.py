"""Real private training runs, under a plan or under stock Opacus."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from opacus import PrivacyEngine
from opacus.accountants.utils import get_noise_multiplier
from opacus.utils.batch_memory_manager import BatchMemoryManager
from opacus.utils.uniform_sampler import UniformWithReplacementSampler
from torch.utils.data import DataLoader, TensorDataset

import noiseplan as npl
from benchmarks.common.recipes import DELTA
from noiseplan.errors import DivergenceError
from noiseplan.integrations.opacus import make_private

PHYSICAL_BATCH = 1_024
warnings.filterwarnings("ignore", "Secure RNG turned off|Full backward hook|Optimal order|Detected call of")


class Indexed(TensorDataset):
    """Fetches a batch in one call, which only makes stock Opacus's loader faster."""

    def __getitems__(self, rows: list[int]) -> tuple[torch.Tensor, ...]:
        return self[torch.tensor(rows, dtype=torch.long)]


def accuracy(model: torch.nn.Module, data: TensorDataset) -> float:
    with torch.no_grad():
        right = sum(
            (model(x).argmax(1) == y).sum()
            for x, y in zip(*(t.split(1_000) for t in data.tensors), strict=True)
        )
    return 100 * float(right) / len(data)


def train_with_plan(recipe: npl.Recipe, plan: npl.Plan, private: TensorDataset, seed: int) -> None:
    model, optimizer, loader = make_private(
        plan,
        recipe.model,
        recipe.optimizer,
        private,
        max_physical_batch_size=PHYSICAL_BATCH,
        insecure_seed=seed,
    )
    with suppress(DivergenceError):  # A rate that is too high is scored like any other.
        _loop(recipe, model, optimizer, recipe.loss, loader, lambda: optimizer.updated)


@cache
def opacus_multiplier(epsilon: float, rate: float, steps: int) -> float:
    return get_noise_multiplier(
        target_epsilon=epsilon,
        target_delta=DELTA,
        sample_rate=rate,
        steps=steps,
        accountant="prv",
        epsilon_tolerance=1e-3 * epsilon,
    )


def train_with_opacus(recipe: npl.Recipe, epsilon: float, private: TensorDataset, seed: int) -> None:
    """Opacus's sampler, clipping, noise and PRV calibration, at the recipe's exact sampling rate."""
    torch.manual_seed(seed)
    sampling = recipe.sampling
    # The two modes give the same sums. Ghost clipping is the faster, except for convolutions. It mixes up
    # the records of a loss that has a column for each target.
    is_ghost = not any(isinstance(layer, torch.nn.Conv2d) for layer in recipe.model.modules())
    is_ghost &= isinstance(recipe.loss, torch.nn.CrossEntropyLoss)
    model, optimizer, *wrapped, _ = PrivacyEngine().make_private(
        module=recipe.model,
        optimizer=recipe.optimizer,
        criterion=recipe.loss,
        data_loader=DataLoader(private, batch_size=sampling.batch_size),
        noise_multiplier=opacus_multiplier(epsilon, sampling.rate, recipe.steps),
        max_grad_norm=recipe.clip,
        grad_sample_mode="ghost" if is_ghost else "hooks",
    )
    loss = wrapped[0] if is_ghost else recipe.loss
    # make_private rounds the rate to 1 / len(loader), which is not the recipe's where batches do not divide.
    optimizer.expected_batch_size = sampling.batch_size
    sampler = UniformWithReplacementSampler(
        num_samples=len(private), sample_rate=sampling.rate, steps=recipe.steps
    )
    loader = DataLoader(Indexed(*private.tensors), batch_sampler=sampler, collate_fn=tuple)
    with BatchMemoryManager(
        data_loader=loader, max_physical_batch_size=PHYSICAL_BATCH, optimizer=optimizer
    ) as parts:
        _loop(recipe, model, optimizer, loss, parts, lambda: not optimizer._is_last_step_skipped)


def _loop(
    recipe: npl.Recipe,
    model: Any,
    optimizer: Any,
    loss: Any,
    loader: Iterable[Any],
    updated: Callable[[], bool],
) -> None:
    for inputs, targets in loader:
        optimizer.zero_grad()
        loss(model(inputs), targets).backward()
        optimizer.step()
        if recipe.scheduler and updated():
            recipe.scheduler.step()
