"""Ordinary training on public records, with no clip and no noise."""

import math

import numpy as np
import torch
from torch import Tensor

from noiseplan.simulate.batches import Batch, pieces, records_in, take
from noiseplan.simulate.randomness import seeded
from noiseplan.simulate.simulation import Simulation

PASSES, MOST_STEPS = 30, 600
BATCH_SIZES = 64, 256
"""The least and the most. Between them, a batch is as large as the passes need."""
FIRST_RATES = (1e-4, 1e-3, 1e-2, 1e-1)


def best_fit(simulation: Simulation) -> tuple[float, Tensor]:
    """The rate that does best on the records that plans' rates are tuned on, and the parameters it gives."""
    objective, fits = simulation._loss(simulation.data.objective), {}

    def best_with(*rates: float) -> float:
        for rate in rates:
            point = fitted(simulation, simulation.data.training, rate)
            score = float(objective.scores(point[None]).mean())
            fits[rate] = score if math.isfinite(score) else math.inf, point.cpu()
        return min(fits, key=lambda rate: fits[rate][0])

    coarse = best_with(*FIRST_RATES)
    best = best_with(coarse / 3, coarse * 3)
    return best, fits[best][1].to(simulation.training.network.start())


def fitted(simulation: Simulation, records: Batch, rate: float) -> Tensor:
    """By Adam, with a rate that falls to zero. The recipe's optimizer is set for clipped, noisy gradients."""
    network, loss = simulation.training.network, simulation._loss(records)
    point, count = network.start(), records_in(records)
    moving = 1 if simulation.training.moving is None else simulation.training.moving
    batches = math.ceil(count / np.clip(count * PASSES / MOST_STEPS, *BATCH_SIZES))
    steps, optimizer = min(MOST_STEPS, PASSES * batches), torch.optim.Adam([point])
    with seeded(point.device, 0):  # For dropout.
        for step in range(steps):
            epoch, position = divmod(step, batches)
            if position == 0:
                order = torch.from_numpy(np.random.default_rng(epoch).permutation(count)).to(point.device)
            batch = take(records, order[position::batches])
            gradient = torch.zeros_like(point)
            for piece in pieces(batch, loss.piece_size):
                gradient += network.gradient(point, piece)
            point.grad = gradient * moving / records_in(batch)
            optimizer.param_groups[0]["lr"] = rate * (1 - step / steps)
            optimizer.step()
    return point
