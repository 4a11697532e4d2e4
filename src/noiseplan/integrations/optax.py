"""Trains a JAX model under a plan. Batches come from `noiseplan.integrations.batches`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import io_callback
from jax.flatten_util import ravel_pytree
from numpy.typing import ArrayLike, NDArray

from noiseplan.errors import NoiseplanError
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.strategy import next_noise
from noiseplan.training.arguments import (
    NOISE_MEMORY,
    check_noise_memory,
    check_plan,
    check_unspent,
    warn_of_geometry,
)
from noiseplan.training.noise.randomness import Randomness
from noiseplan.training.state.saved_run import check_position, check_version

__all__ = ["NoiseState", "add_noise", "clipped_sum"]

_VERSION = 1


class NoiseState(NamedTuple):
    """The run's place in its plan. It holds no key, but `history` is as secret as the data."""

    version: jax.Array
    plan: jax.Array
    steps_taken: jax.Array
    history: jax.Array


def clipped_sum(plan: Plan, gradients: Any, mask: ArrayLike | None = None) -> Any:
    """Clips each record's gradient as the plan says, and sums them in at least single precision.

    Args:
        plan: Gives the clip, hard or smooth.
        gradients: A pytree whose leaves have a row for each record, as `jax.vmap(jax.grad(loss))` returns.
        mask: False for rows that only pad the batch. They contribute zero, as non-finite gradients do.

    Raises:
        NoiseplanError: If the leaves and the mask differ in their number of rows.

    >>> import noiseplan as npl
    >>> plan = npl.design(npl.Linear([0, 1]), npl.Budget(rho=1))  # its clip is 1
    >>> clipped_sum(plan, jnp.array([[4.0, 0.0], [0.0, 0.5]])).tolist()
    [1.0, 0.5]
    """
    check_plan(plan)
    gradients = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf, "float32")), gradients)
    leaves = jax.tree.leaves(gradients)
    lengths = {leaf.shape[:1] for leaf in leaves} | (set() if mask is None else {np.shape(mask)})
    if not leaves or len(lengths) != 1 or () in lengths:
        raise NoiseplanError(
            "Every gradient leaf, and the mask, needs one row for each record. Compute the gradients with "
            "jax.vmap(jax.grad(loss))."
        )
    excess = jnp.stack([jnp.square(leaf / plan.clip).sum(tuple(range(1, leaf.ndim))) for leaf in leaves]).sum(
        0
    )
    weights = jax.lax.rsqrt(excess + 1 if plan.smooth_clip else jnp.maximum(excess, 1))
    kept = jnp.isfinite(excess) & (True if mask is None else jnp.asarray(mask, bool))

    def total(leaf: jax.Array) -> jax.Array:
        rows = (-1,) + (1,) * (leaf.ndim - 1)
        return jnp.where(kept.reshape(rows), leaf * weights.reshape(rows), 0).sum(0)

    return jax.tree.map(total, gradients)


def add_noise(
    plan: Plan, *, noise_memory: int = NOISE_MEMORY, secure: bool = False, insecure_seed: int | None = None
) -> optax.GradientTransformation:
    """Adds the plan's noise to a clipped sum and divides by the plan's batch size. Put it first in a chain.

    Args:
        plan: From `design` or `Plan.load`.
        noise_memory: The most bytes that a correlated plan's noise history may take.
        secure: Draw the noise from a cryptographic generator.
        insecure_seed: Makes experiments repeatable. The certificate fails against anyone who knows it.

    Raises:
        NoiseplanError: From `init`, if the history exceeds `noise_memory`. From `update`, past the plan's end
            or with another plan's state; under `jit`, JAX reports that as a runtime error.

    >>> import noiseplan as npl
    >>> plan = npl.design(npl.Linear([0, 1]), npl.Budget(rho=1))
    >>> optimizer, params = optax.chain(add_noise(plan), optax.sgd(0.1)), jnp.zeros(3)
    >>> updates, state = optimizer.update(clipped_sum(plan, jnp.ones((1, 3))), optimizer.init(params))
    >>> int(state[0].steps_taken)
    1
    """
    check_plan(plan)
    warn_of_geometry(plan)
    Randomness.create(secure=secure, insecure_seed=insecure_seed)  # refuses bad options now
    identity = np.frombuffer(bytes.fromhex(plan.fingerprint), np.uint8)

    def init(params: Any) -> NoiseState:
        leaves = jax.tree.leaves(params)
        size, dtype = sum(leaf.size for leaf in leaves), jnp.result_type("float32", *leaves)
        check_noise_memory(plan, size * dtype.itemsize, noise_memory)
        history = jnp.zeros((plan.correlation.memory, size), dtype)
        return NoiseState(jnp.int32(_VERSION), jnp.asarray(identity), jnp.int32(0), history)

    def update(updates: Any, state: NoiseState, params: Any = None) -> tuple[Any, NoiseState]:
        _check_sum(updates, state, plan)
        total, unravel = ravel_pytree(updates)
        (slots, size), dtype = state.history.shape, state.history.dtype

        def draw(version: Any, owner: Any, step: Any) -> tuple[NDArray[Any], ...]:
            step = int(step)
            check_version(int(version), _VERSION, "The state")
            check_position(plan, np.asarray(owner, np.uint8).tobytes().hex(), step, "The state")
            check_unspent(plan, step)
            # A key for each call: JAX states get reused, and noise that repeats can be subtracted.
            normal = Randomness.create(secure=secure, insecure_seed=insecure_seed).normal(step, size, dtype)
            parts = normal, *plan.correlation.recurrence(step), plan.clip * plan.noise_multipliers[step]
            return tuple(np.asarray(part, dtype) for part in parts)

        position = state.version, state.plan, state.steps_taken
        if isinstance(state.steps_taken, jax.core.Tracer) or isinstance(total, jax.core.Tracer):
            shapes = tuple(jax.ShapeDtypeStruct(shape, dtype) for shape in [(size,), (slots,), (), ()])
            normal, weights, diagonal, scale = io_callback(draw, shapes, *position)
        else:
            normal, weights, diagonal, scale = draw(*position)
        history = jnp.asarray(state.history)
        with jax.default_matmul_precision("highest"):  # an accelerator's default is reduced precision
            noise = next_noise(normal, history, weights, diagonal)
        if slots:
            history = history.at[plan.correlation.slot(state.steps_taken)].set(noise)
        release = (total + scale * noise) / plan.sampling.batch_size
        return unravel(release.astype(total.dtype)), state._replace(
            steps_taken=state.steps_taken + 1, history=history
        )

    return optax.GradientTransformation(init, update)


def _check_sum(updates: Any, state: NoiseState, plan: Plan) -> None:
    leaves = jax.tree.leaves(updates)
    if jax.sharding.get_abstract_mesh().manual_axes:
        raise NoiseplanError(
            "Under pmap or shard_map each device would make a release of its own. Sum over the devices "
            "first, and call update outside the map."
        )
    if any(array.dtype not in (jnp.float32, jnp.float64) for array in [*leaves, state.history]):
        raise NoiseplanError(
            "The clipped sum and the noise history must be float32 or float64: rounding before the noise "
            "breaks the sensitivity bound. Pass the result of clipped_sum as it is."
        )
    if state.history.shape != (plan.correlation.memory, sum(leaf.size for leaf in leaves)):
        raise NoiseplanError(
            "The state belongs to another plan or to other parameters. Pass the clipped sum, shaped like the "
            "parameters given to init, and not per-record gradients."
        )
