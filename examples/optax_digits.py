"""Trains a softmax classifier on scikit-learn's digits with JAX and optax, under a plan.

python examples/optax_digits.py [plan.json]

Without a file, the plan is designed from the optimizer alone. Designing needs torch; training does not.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import noiseplan as npl
from noiseplan.integrations.batches import BatchIndices
from noiseplan.integrations.optax import add_noise, clipped_sum

RECORDS, BATCH_SIZE, STEPS, RATE, MOMENTUM = 1500, 100, 90, 0.3, 0.9
PADDING = 32  # Poisson batches vary in size, and jit compiles once for each padded size


def design() -> npl.Plan:
    import torch

    stand_in = torch.nn.Linear(64, 10)
    recipe = npl.Recipe(
        stand_in,
        torch.nn.CrossEntropyLoss(),
        torch.optim.SGD(stand_in.parameters(), lr=RATE, momentum=MOMENTUM),
        public_data=None,
        steps=STEPS,
        clip=1.0,
        sampling=npl.Poisson(batch_size=BATCH_SIZE, records=RECORDS),
    )
    return npl.design(recipe, npl.Budget(epsilon=4, delta=1e-5), options=npl.Options(geometry=False))


def logits(params, pixels):
    return pixels @ params["weight"] + params["bias"]


def record_loss(params, pixels, label):
    return optax.softmax_cross_entropy_with_integer_labels(logits(params, pixels), label)


def main() -> None:
    plan = npl.Plan.load(sys.argv[1]) if len(sys.argv) > 1 else design()
    pixels, labels = load_digits(return_X_y=True)
    pixels = pixels / 8 - 1  # a fixed scale: statistics of the private records would leak

    optimizer = optax.chain(add_noise(plan), optax.sgd(RATE * plan.lr_scale, MOMENTUM))
    params = {"weight": jnp.zeros((64, 10)), "bias": jnp.zeros(10)}
    state = optimizer.init(params)

    @jax.jit
    def step(params, state, pixels, labels, mask):
        gradients = jax.vmap(jax.grad(record_loss), in_axes=(None, 0, 0))(params, pixels, labels)
        updates, state = optimizer.update(clipped_sum(plan, gradients, mask), state, params)
        return optax.apply_updates(params, updates), state

    for batch in BatchIndices(plan, RECORDS):
        padded = np.pad(batch, (0, -len(batch) % PADDING))
        params, state = step(
            params, state, pixels[padded], labels[padded], np.arange(len(padded)) < len(batch)
        )

    accuracy = np.mean(logits(params, pixels[RECORDS:]).argmax(1) == labels[RECORDS:])
    print(f"{plan.steps} steps, {plan.bands} bands, {plan.budget}")
    print(f"Test accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
