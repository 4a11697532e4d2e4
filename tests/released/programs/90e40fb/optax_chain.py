"""optax.md: a JAX model whose run stops halfway, and goes on from its files."""

import itertools
import pickle
from pathlib import Path

import jax
import numpy as np
import optax
import torch

import noiseplan as npl
from noiseplan.integrations.batches import BatchIndices
from noiseplan.integrations.optax import add_noise, clipped_sum

stand_in, loss = torch.nn.Linear(20, 3, bias=False), torch.nn.CrossEntropyLoss()
equivalent = torch.optim.SGD(stand_in.parameters(), lr=1.0, momentum=0.9)
sampling = npl.FixedOrder(batch_size=500, records=2000)
recipe = npl.Recipe(stand_in, loss, equivalent, epochs=3, clip=1.0, sampling=sampling)
plan = npl.design(recipe, npl.Budget(epsilon=4, delta=1e-5), options=npl.Options(geometry=False))

inputs = np.random.default_rng().normal(size=(2000, 20))
targets, params = inputs[:, :3].argmax(1), jax.numpy.zeros((20, 3))
optimizer = optax.chain(add_noise(plan), optax.sgd(1.0, momentum=0.9), optax.scale(plan.lr_scale))
state, uses = optimizer.init(params), np.zeros(2000)


def record_loss(params, features, label):
    return optax.softmax_cross_entropy_with_integer_labels(features @ params, label)


@jax.jit
def step(params, state, inputs, targets):
    gradients = jax.vmap(jax.grad(record_loss), in_axes=(None, 0, 0))(params, inputs, targets)
    updates, state = optimizer.update(clipped_sum(plan, gradients), state, params)
    return optax.apply_updates(params, updates), state


batches = BatchIndices(plan, len(inputs))
for batch in itertools.islice(batches, 5):
    params, state = step(params, state, inputs[batch], targets[batch])
    uses[batch] += 1
Path("checkpoint.pickle").write_bytes(pickle.dumps((params, state)))
np.save("assignment.npy", batches.assignment)

params, state = pickle.loads(Path("checkpoint.pickle").read_bytes())
start, assignment = int(state[0].steps_taken), np.load("assignment.npy")
for batch in BatchIndices(plan, len(inputs), start=start, assignment=assignment):
    params, state = step(params, state, inputs[batch], targets[batch])
    uses[batch] += 1

assert (start, int(state[0].steps_taken)) == (5, 12)
assert (uses == 3).all()
assert 3.95 < plan.epsilon <= 4
assert ((inputs @ params).argmax(1) == targets).mean() > 0.7
