"""Trains a JAX model under a plan. Batches come from `noiseplan.integrations.batches`."""

import inspect
import traceback
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import io_callback
from jax.flatten_util import ravel_pytree
from numpy.typing import ArrayLike, NDArray

from noiseplan.arguments import CountOrZero, UserPath, validated
from noiseplan.errors import NoiseplanError
from noiseplan.integrations._jax_runs import VERSION, Place, progress_at, step_from
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.spent import statement
from noiseplan.privacy.strategy import next_noise
from noiseplan.training.checks.arguments import (
    NOISE_MEMORY,
    check_noise_memory,
    check_plan,
    check_unspent,
    warn_of_geometry,
)
from noiseplan.training.noise.randomness import Randomness

__all__ = ["NoiseState", "add_noise", "clipped_sum", "epsilon_spent", "save_statement"]

_OWNER = jax.ShapeDtypeStruct((32,), np.uint8)
_CHAINS = ("chain", "named_chain")
_SAFE_WRAPPERS = (*_CHAINS, "with_extra_args_support", "inject_hyperparams", "flatten", "apply_if_finite")
"""Those of optax's that hand on every sum, whole, and return what comes back."""


class NoiseState(NamedTuple):
    """The run's place in its plan. It holds no key, but until the end `history` is as secret as the data."""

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
    try:
        gradients = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf, "float32")), gradients)
    except (TypeError, ValueError, OverflowError) as error:
        raise NoiseplanError("gradients must be a pytree of arrays, with a row for each record.") from error
    leaves = jax.tree.leaves(gradients)
    lengths = {leaf.shape[:1] for leaf in leaves} | (set() if mask is None else {np.shape(mask)})
    if not leaves or len(lengths) != 1 or () in lengths:
        raise NoiseplanError(
            "Every gradient leaf, and the mask, needs one row for each record. Compute the gradients with "
            "jax.vmap(jax.grad(loss))."
        )
    squares = [jnp.square(leaf / plan.clip).sum(tuple(range(1, leaf.ndim))) for leaf in leaves]
    excess = jnp.stack(squares).sum(0)
    weights = jax.lax.rsqrt(excess + 1 if plan.smooth_clip else jnp.maximum(excess, 1))
    kept = jnp.isfinite(excess) & (True if mask is None else jnp.asarray(mask, bool))

    def total(leaf: jax.Array) -> jax.Array:
        rows = (-1,) + (1,) * (leaf.ndim - 1)
        return jnp.where(kept.reshape(rows), leaf * weights.reshape(rows), 0).sum(0)

    return jax.tree.map(total, gradients)


@validated("plan")
def add_noise(
    plan: Plan,
    *,
    noise_memory: CountOrZero = NOISE_MEMORY,
    secure: bool = False,
    insecure_seed: int | None = None,
) -> optax.GradientTransformation:
    """Adds the plan's noise to a clipped sum and divides by the plan's batch size. Put it first in a chain.

    Args:
        plan: From `design` or `Plan.load`.
        noise_memory: The most bytes that a correlated plan's noise history may take.
        secure: As in `make_private`.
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

    def new_owner() -> NDArray[np.uint8]:
        return _as_bytes(plan, Place.new())

    def init(params: Any) -> NoiseState:
        _check_wrappers()
        leaves = jax.tree.leaves(params)
        size, dtype = sum(leaf.size for leaf in leaves), jnp.result_type("float32", *leaves)
        check_noise_memory(plan, size * dtype.itemsize, noise_memory)
        history = jnp.zeros((plan.correlation.memory, size), dtype)
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)  # Each call is a new run.
        owner = io_callback(new_owner, _OWNER) if is_traced else new_owner()
        return NoiseState(jnp.int32(VERSION), jnp.asarray(owner), jnp.int32(0), history)

    def update(updates: Any, state: NoiseState, params: Any = None) -> tuple[Any, NoiseState]:
        _check_sum(updates, state, plan)
        total, unravel = ravel_pytree(updates)
        total, history = _neither_mapped_nor_differentiated((total, jnp.asarray(state.history)))
        (slots, size), dtype = state.history.shape, state.history.dtype

        def draw(version: Any, owner: Any, step: Any) -> tuple[NDArray[Any], ...]:
            place = _place(plan, version, owner, step)
            check_unspent(plan, place.step)
            # A key for each call: JAX states get reused, and noise that repeats can be subtracted.
            randomness = Randomness.create(secure=secure, insecure_seed=insecure_seed)
            after, step = step_from(plan, place, is_seeded=randomness.is_seeded), place.step
            normal = randomness.normal(step, size, dtype)
            parts = normal, *plan.correlation.recurrence(step), plan.clip * plan.noise_multipliers[step]
            return _as_bytes(plan, after), *(np.asarray(part, dtype) for part in parts)

        position = state.version, state.plan, state.steps_taken
        if any(isinstance(part, jax.core.Tracer) for part in (*position, total)):
            shapes = [jax.ShapeDtypeStruct(shape, dtype) for shape in [(size,), (slots,), (), ()]]
            drawn = io_callback(draw, (_OWNER, *shapes), *position)
        else:
            drawn = draw(*position)
        owner, normal, weights, diagonal, scale = drawn
        with jax.default_matmul_precision("highest"):  # an accelerator's default is reduced precision
            noise = next_noise(normal, history, weights, diagonal)
        steps_taken = state.steps_taken + 1
        if slots:
            history = history.at[plan.correlation.slot(state.steps_taken)].set(noise)
            history = jnp.where(steps_taken < plan.steps, history, 0)  # A finished state keeps no secret.
        release = (total + scale * noise) / plan.sampling.batch_size
        after = NoiseState(jnp.int32(VERSION), jnp.asarray(owner), steps_taken, history)
        return unravel(release.astype(total.dtype)), after

    return optax.GradientTransformation(init, update)


def epsilon_spent(plan: Plan, state: Any, delta: float | None = None) -> float:
    """An upper bound on all that the state's run has spent, with any steps taken again from an older state.

    `state` is that of `add_noise`, or of a chain that holds it.
    """
    return progress_at(plan, _place_in(plan, state)).epsilon(delta)


@validated("plan")
def save_statement(plan: Plan, state: Any, folder: UserPath) -> None:
    """Writes the guarantee of the parameters that go with `state` to `privacy.json`, for `noiseplan show`."""
    statement.save_in(folder, progress_at(plan, _place_in(plan, state)))


def _place_in(plan: Plan, state: Any) -> Place:
    check_plan(plan)
    parts = jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, NoiseState))
    if len(found := [part for part in parts if isinstance(part, NoiseState)]) != 1:
        raise NoiseplanError("state must be that of add_noise, or of a chain that holds it once.")
    return _place(plan, *found[0][:3])


def _place(plan: Plan, version: Any, owner: Any, step: Any) -> Place:
    return Place.unpacked(plan, int(version), np.asarray(owner, np.uint8).tobytes(), int(step))


def _as_bytes(plan: Plan, place: Place) -> NDArray[np.uint8]:
    return np.frombuffer(place.packed(plan), np.uint8)


@jax.custom_jvp
@jax.custom_batching.custom_vmap
def _neither_mapped_nor_differentiated(arrays: Any) -> Any:
    """JAX calls the rules below whenever it transforms a step, even one that was compiled before."""
    return arrays


@_neither_mapped_nor_differentiated.fun.def_vmap  # type: ignore[attr-defined]
def _refuse_mapping(*_: Any) -> NoReturn:
    raise NoiseplanError(
        "Under jax.vmap every member would get the same noise, so that their differences would have none. "
        "Each member of a sweep spends the budget again: run them one by one, and compose their plans."
    )


@_neither_mapped_nor_differentiated.defjvp
def _refuse_differentiating(*_: Any) -> NoReturn:
    raise NoiseplanError("A derivative through add_noise has no noise. Call update outside jax.grad.")


def _check_wrappers() -> None:
    """A transformation is not told what holds it, so this looks among its callers."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith("optax.") or module.startswith("optax.tree_utils"):
            continue
        if (wrapper := frame.f_code.co_qualname.partition(".")[0]) not in _SAFE_WRAPPERS:
            raise NoiseplanError(
                f"Inside optax's {wrapper}, some leaves or steps could go out with no noise, or several sums "
                "under one. Put add_noise first, outside it: optax.chain(add_noise(plan), ...)."
            )
        if wrapper in _CHAINS and frame.f_locals.get("new_state"):
            raise NoiseplanError(
                "Another transformation comes before add_noise, and could stretch the clipped sum. Put "
                "add_noise first in the chain."
            )


def _check_sum(updates: Any, state: NoiseState, plan: Plan) -> None:
    _check_wrappers()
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
