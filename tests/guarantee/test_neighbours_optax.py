"""The contract of test_neighbours.py for optax. It stands apart so that the others need no jax."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from noiseplan.integrations import optax
from noiseplan.integrations.batches import BatchIndices

from ..support.neighbours import (
    CLIPS_ALLOWED,
    RECORDS,
    SAMPLINGS,
    SEED,
    TASKS,
    distances,
    holds,
    neighbour_plan,
)


def optax_releases(plan, task, index, record, dtype):
    def loss(parameters, x, y):
        return jnp.square(parameters["weight"] * x + parameters["bias"] - y).sum()

    records = np.array([record if i == index and record else task.crowd for i in range(RECORDS)], dtype)
    parameters = {"weight": jnp.zeros(1, dtype), "bias": jnp.zeros(1, dtype)}
    noise = optax.add_noise(plan, insecure_seed=SEED)
    state, seen = noise.init(parameters), []
    for batch in BatchIndices(plan, RECORDS, insecure_seed=SEED):
        padded = np.resize(batch, 100)
        mask = (np.arange(100) < len(batch)) & ((padded != index) | bool(record))
        gradients = jax.vmap(jax.grad(loss), (None, 0, 0))(parameters, *records[padded].swapaxes(0, 1))
        update, state = noise.update(optax.clipped_sum(plan, gradients, mask), state)
        seen.append(np.concatenate(jax.tree.leaves(update)) * plan.sampling.batch_size)
    return np.array(seen)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("smooth_clip", [False, True])
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_optax(sampling, smooth_clip, dtype):
    plan = neighbour_plan(sampling, smooth_clip=smooth_clip)
    used, unused = distances(plan, TASKS["near-overflow"], optax_releases, dtype=dtype)
    assert holds(plan, used, unused)
    assert used == pytest.approx(CLIPS_ALLOWED[plan.sampling.adjacency], abs=0.01)
