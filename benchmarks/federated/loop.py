"""Federated Fashion-MNIST for the benchmarks: its design model, and a plain DP-FedAvg loop to deploy in.

The loop shares no code with the design's simulator. The model is logistic, so its gradient is written out.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from scipy import linalg
from torch import nn

import noiseplan as npl
from benchmarks.common.recipes import DELTA, fashion, flat_then_linear

CLIENTS, PUBLIC_CLIENTS, RECORDS, LOCAL_BATCH, ROUNDS = 500, 100, 100, 25, 60
BUDGET = npl.Budget(epsilon=4, delta=DELTA)


def schedules(rounds: int) -> dict[str, Callable[[int], float]]:
    return {
        "constant": lambda step: 1.0,
        "flat, then linear": flat_then_linear(rounds),
        "linear": lambda step: 1 - step / rounds,
    }


SCHEDULES = schedules(ROUNDS)


@dataclass(frozen=True)
class Setting:
    cohort: int = 50
    local_steps: int = 3
    local_rate: float = 0.1
    clip: float = 0.3
    rate: float = 1.0
    schedule: str = "constant"
    momentum: float = 0.0
    poisson: bool = False

    @property
    def sampling(self) -> npl.Poisson | npl.FixedOrder:
        return (npl.Poisson if self.poisson else npl.FixedOrder)(batch_size=self.cohort, records=CLIENTS)


def design_model(setting: Setting, seed: int) -> npl.Federated:
    model = nn.Linear(196, 10)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    server = torch.optim.SGD(model.parameters(), setting.rate, momentum=setting.momentum)
    return npl.Federated(
        model,
        nn.CrossEntropyLoss(),
        server,
        torch.optim.lr_scheduler.LambdaLR(server, SCHEDULES[setting.schedule]),
        public_clients=npl.split_by_label(fashion(pooled=True)["public"], PUBLIC_CLIENTS, seed=seed),
        rounds=ROUNDS,
        clip=setting.clip,
        sampling=setting.sampling,
        local_optimizer=torch.optim.SGD(model.parameters(), setting.local_rate),
        local_steps=setting.local_steps,
        local_batch_size=LOCAL_BATCH,
    )


@lru_cache
def records(part: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Pixels with a column of ones for the bias, and one-hot labels."""
    pixels, labels = fashion(pooled=True)[part].tensors
    return nn.functional.pad(pixels, (0, 1), value=1.0), nn.functional.one_hot(labels).float()


@lru_cache
def private_clients(seed: int) -> np.ndarray:
    shares = npl.split_by_label(fashion(pooled=True)["private"], CLIENTS, seed=seed)
    return np.array([share.indices for share in shares])


def train(setting: Setting, arms: Sequence[tuple[npl.Plan | None, float]], seed: int) -> torch.Tensor:
    """The final weights for each (plan, server rate). All share clients, cohorts, batches and white noise."""
    (pixels, labels), clients = records("private"), private_clients(seed)
    sampler, noise_source = np.random.default_rng(seed).spawn(2)
    white = noise_source.standard_normal((ROUNDS, 10 * 197))
    noises = {plan: planned_noise(plan, setting, white) for plan, _ in arms}
    noise = torch.stack([noises[plan] for plan, _ in arms], 1)
    rates = torch.tensor([rate for _, rate in arms]).view(-1, 1, 1)
    weights, velocity = torch.zeros(2, len(arms), 10, 197)
    turns = sampler.permutation(CLIENTS).reshape(-1, setting.cohort)
    for step in range(ROUNDS):
        cohort = turns[step % len(turns)]
        if setting.poisson:
            cohort = np.flatnonzero(sampler.random(CLIENTS) < setting.cohort / CLIENTS)
        local = weights.flatten(0, 1).repeat(len(cohort), 1, 1)
        for local_step in range(setting.local_steps):
            if (first := local_step * LOCAL_BATCH % RECORDS) == 0:
                shuffled = sampler.permuted(clients[cohort], axis=1)
            rows = torch.from_numpy(shuffled[:, first : first + LOCAL_BATCH].flatten())
            inputs, targets = (
                part.index_select(0, rows).unflatten(0, (-1, LOCAL_BATCH)) for part in (pixels, labels)
            )
            residuals = (local @ inputs.mT).unflatten(1, (-1, 10)).softmax(2) - targets.mT.unsqueeze(1)
            # Flushing vanishing probabilities keeps subnormal floats, which are slow, out of the product.
            residuals = nn.functional.hardshrink(residuals, 1e-20).flatten(1, 2)
            local.baddbmm_(residuals, inputs, alpha=-setting.local_rate / LOCAL_BATCH)
        deltas = local.unflatten(1, (-1, 10)).sub_(weights)
        shrink = (setting.clip / deltas.flatten(2).norm(dim=2)).clamp(max=1)
        release = deltas.mul_(shrink[..., None, None]).sum(0) + noise[step]
        velocity = setting.momentum * velocity + release / setting.cohort
        weights = weights + rates * SCHEDULES[setting.schedule](step) * velocity
    return weights


def planned_noise(plan: npl.Plan | None, setting: Setting, white: np.ndarray) -> torch.Tensor:
    if plan is None:
        return torch.zeros(ROUNDS, 10, 197)
    is_certified = (plan.sampling, plan.clip, plan.budget) == (setting.sampling, setting.clip, BUDGET)
    if not is_certified or (setting.poisson and plan.bands > 1):
        raise ValueError(f"{plan} is not certified for this loop under {setting}.")
    correlated = linalg.solve_triangular(plan.strategy().toarray(), white, lower=True)
    noise = plan.clip * plan.noise_multipliers[:, None] * correlated
    return torch.from_numpy(noise).float().view(ROUNDS, 10, 197)


def accuracies(weights: torch.Tensor, part: str) -> list[float]:
    pixels, labels = records(part)
    return [100 * ((pixels @ own.T).argmax(1) == labels.argmax(1)).double().mean().item() for own in weights]
