"""Tries a network on a few public records, before training or rounds are simulated with it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from noiseplan.errors import MODEL_FAILURES, NoiseplanError
from noiseplan.gradients.rules import rule_for
from noiseplan.simulate.batches import Batch
from noiseplan.simulate.network.functional import Network
from noiseplan.simulate.network.screening import TOLERANCE
from noiseplan.simulate.randomness import global_states

TRIAL_RECORDS = 7


@contextmanager
def naming_failures() -> Iterator[None]:
    try:
        yield
    except MODEL_FAILURES as error:
        hint = " (is a label or a token out of range?)" if isinstance(error, IndexError) else ""
        raise NoiseplanError(
            f"loss(model(inputs), targets) fails on a batch of public records{hint}: {error}"
        ) from error


def draws_randomness(network: Network, point: Tensor, batch: Batch) -> bool:
    before = global_states(point.device)
    loss = network.loss_at(point, batch)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise NoiseplanError("The loss must return one number for a batch: the mean or the sum over records.")
    if not loss.isfinite():
        raise NoiseplanError(f"The loss is {loss.item()} on public records before any training.")
    return before != global_states(point.device)


def record_work(network: Network, pair: Batch) -> int:
    """Multiplications in one record's forward pass, roughly, from a batch of two."""
    work = [0]

    def count(layer: torch.nn.Module, _: object, output: Tensor) -> None:
        weight = getattr(layer, "weight", None)
        is_product = isinstance(weight, Tensor) and weight.dim() > 1 and not hasattr(layer, "num_embeddings")
        work[0] += output.numel() * (weight[0].numel() if is_product else 1)  # type: ignore[index]

    layers = (layer for layer in network.module.modules() if layer in network.rules or rule_for(layer))
    hooks = [layer.register_forward_hook(count) for layer in layers]
    start = network.start()
    with torch.no_grad(), network.evaluating():
        network.outputs(network.split(start), pair[0])
    for hook in hooks:
        hook.remove()
    return max(work[0] // 2, len(start))


def saved_bytes(compute: Callable[[], Tensor], point: Tensor) -> int:
    """What autograd keeps. Also differentiates the result in `point`, which shows that it can be done."""
    storages = {}  # Held, since a freed address is reused at random and the count must repeat.

    def note(saved: Tensor) -> Tensor:
        storages[saved.untyped_storage().data_ptr()] = saved.untyped_storage()
        return saved.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
        result = compute()
    torch.autograd.grad(point.sum() + result.sum(), point)
    return sum(storage.nbytes() for storage in storages.values())


def is_close(found: Tensor, expected: Tensor, slack: float = 0.0) -> bool:
    return bool((found - expected).norm() <= TOLERANCE * expected.norm() + slack)
