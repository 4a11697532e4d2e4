"""Runs a layer that has no rule again, on each record alone."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_unflatten

from noiseplan.errors import NoiseplanError
from noiseplan.integrations.opacus._calls import Call, Layer, has_rows
from noiseplan.integrations.opacus._watch import graph_of


def replayed_gradients(call: Call, rows: int) -> dict[Tensor, Tensor]:
    values = {name: p.detach() for name, p in call.layer.parameters.items()}

    def pairing(values: dict[str, Tensor], record: dict[int, Tensor], backprops: dict[int, Tensor]) -> Tensor:
        with _TrackedAlready():
            outputs = run_layer(call, values, {i: x[None] for i, x in record.items()})
        return torch.stack(
            [(outputs[i].reshape_as(backprop) * backprop).sum() for i, backprop in backprops.items()]
        ).sum()

    backprops = {i: backprop.reshape(rows, -1) for i, backprop in call.backprops.items()}
    # A layer may draw random numbers for its other outputs. A shared one was seen not to depend on them.
    each = vmap(grad(pairing), in_dims=(None, 0, 0), randomness="same" if call.is_shared else "error")
    with _blaming(call.layer), _same_draws(call.layer):
        samples = each(values, call.batched(rows), backprops)
    return {call.layer.parameters[name]: sample for name, sample in samples.items()}


def run_with_copies(
    call: Call, copies: dict[str, Tensor], outputs: dict[int, Tensor], rows: int
) -> dict[int, Tensor]:
    """The outputs again, with each record's own random draws and its own row of the parameters' copies."""

    def alone(values: dict[str, Tensor], record: dict[int, Tensor]) -> dict[int, Tensor]:
        found = run_layer(call, values, {i: x[None] for i, x in record.items()})
        return {i: found[i] for i in outputs}

    with _blaming(call.layer):
        again = vmap(alone, randomness="different")(copies, call.batched(rows))
        # An output that each record gets whole is as long as the batch by chance.
        by_record = {i: old for i, old in outputs.items() if rows == 1 or again[i].shape[1:] != old.shape}
        return {i: again[i].reshape(old.shape).to(old.dtype) for i, old in by_record.items()}


@torch.no_grad()
def repeatable_places(call: Call, outputs: dict[int, Tensor]) -> set[int]:
    """The outputs that other random draws leave as they are."""
    with _blaming(call.layer), _same_draws(call.layer):
        again = run_layer(call, {}, {})
    return {i for i, output in outputs.items() if torch.equal(output, again[i])}


@torch.no_grad()
def check_replay(
    call: Call, outputs: dict[int, Tensor], rows: int, *, random: bool, unsure: set[int]
) -> None:
    """A record must get the same output without the other records. It may get an `unsure` one whole."""
    batched = call.batched(rows)
    with _blaming(call.layer):
        if random:
            with _same_draws(call.layer):
                outputs = {i: x for i, x in enumerate(run_layer(call, {}, {})) if i in outputs}
        for row in (0, rows - 1):
            # The same random draws need a batch of the same size, so there the record is repeated.
            picked = [row] * (rows if random else 1)
            with _same_draws(call.layer):
                again = run_layer(call, {}, {i: x[picked] for i, x in batched.items()})
            for i, whole in outputs.items():
                if not has_rows(whole, rows) or (i in unsure and agree(whole, again[i])):
                    continue
                if not agree(whole[row], again[i][row] if random else again[i]):
                    raise ValueError("its output is random, or depends on the other records")


def check_reads_parameters(call: Call) -> None:
    """A replay swaps the layer's attributes, so a closure over a parameter would get no gradient."""
    values = {name: p.detach() for name, p in call.layer.parameters.items()}
    detached = {i: x.detach() for i, x in enumerate(call.inputs) if isinstance(x, Tensor)}
    with _blaming(call.layer), _same_draws(call.layer):
        outputs = [x for x in run_layer(call, values, detached) if isinstance(x, Tensor)]
    reached = {id(getattr(node, "variable", None)) for node in graph_of(outputs)}
    for name, parameter in call.layer.parameters.items():
        if id(parameter) in reached:
            raise NoiseplanError(
                f"{call.layer.title} keeps its own reference to parameter '{name}', where its gradient "
                f"cannot be split by record. Read it from the layer at each call, as layer.{name}."
            )


def random_state(layer: Layer) -> Tensor:
    """Changes when the layer draws from torch's generators, as dropout does."""
    if (device := layer.device).type == "cpu":
        return torch.get_rng_state()
    return torch.cat([torch.get_rng_state(), torch.get_device_module(device).get_rng_state(device)])


class _TrackedAlready(TorchFunctionMode):
    """torch.func forbids `requires_grad_()`, which transformers calls on embeddings to checkpoint them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_tracking = func is Tensor.requires_grad_ and all((*args[1:], *kwargs.values()))
        return args[0] if is_tracking else func(*args, **kwargs)


def _same_draws(layer: Layer) -> AbstractContextManager[None]:
    if (device := layer.device).type == "cpu":
        return torch.random.fork_rng([])
    return torch.random.fork_rng([device], device_type=device.type)


def run_layer(call: Call, values: dict[str, Tensor], replaced: dict[int, Tensor]) -> list[Any]:
    leaves = [replaced.get(i, leaf) for i, leaf in enumerate(call.inputs)]
    return tree_leaves(functional_call(call.layer.module, values, *tree_unflatten(leaves, call.structure)))


def agree(expected: Tensor, found: Tensor) -> bool:
    # Loose enough for half precision: mixing changes an output by about its own size.
    expected, found = (tensor.flatten().float().nan_to_num(0, 0, 0) for tensor in (expected, found))
    return expected.shape == found.shape and bool((expected - found).norm() <= 0.05 * expected.norm() + 1e-4)


@contextmanager
def _blaming(layer: Layer) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AssertionError, ValueError, IndexError) as error:
        remedy = "Move those parameters into a small module that takes and returns the batch first."
        if isinstance(layer.module, nn.MultiheadAttention):
            remedy = "Build it with batch_first=True, or use opacus.layers.DPMultiheadAttention."
        raise NoiseplanError(
            f"{layer.title} holds parameters and cannot be run one record at a time ({error}). {remedy}"
        ) from error
