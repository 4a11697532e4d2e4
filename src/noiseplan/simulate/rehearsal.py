"""Runs a copy of the model on a few records, so that a mistake shows before time or budget is spent on it."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.data import default_collate

from noiseplan.errors import MODEL_FAILURES, NoiseplanError, explained
from noiseplan.gradients.validation import check_covered, check_layers
from noiseplan.privacy.budget import Budget
from noiseplan.privacy.notes import undesigned
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.sampling import AnyBatches
from noiseplan.simulate.batch_forms import Split, own_loss, splits
from noiseplan.simulate.batches import Batch, Read, records_in, take
from noiseplan.simulate.network.copying import copy_of, start_training
from noiseplan.simulate.network.functional import Loss, ModelCall, Network, naming_failures
from noiseplan.simulate.randomness import seeded
from noiseplan.training.batches import units

Score = Callable[[Any, Any], Tensor | float]
"""From one record's outputs and targets, as a batch of one, to a number from 0 to 1. Higher is better."""
TRIAL_RECORDS = 7
TOLERANCE = 2e-3
"""The share by which rounding may part a fast path's gradients from the plain ones."""
HOST_MEMORY = 2**31
"""What a physical batch may take, where the device cannot say what is free."""
MEMORY_OF_SAVED = 4
"""A record takes about this many times what its backward pass keeps."""


def on_device(batch: Any, device: torch.device) -> Any:
    return tree_map(lambda part: part.to(device) if hasattr(part, "to") else part, batch)


def split_that_runs(model: nn.Module, loss: Loss, batch: Any, is_blank: bool = False) -> Split:
    """The first on which the model and the loss run, or else the failure of the likeliest.

    A model may fail on a batch that `is_blank` and yet run on records, so that gets the likeliest anyway.
    """
    ways, failures = splits(batch, model, loss is own_loss), []
    if len(ways) == 1 and loss is not own_loss:
        return ways[0]
    model, loss = copy_of((model, loss))
    for split in ways:
        try:
            loss(*_outputs_and_targets(model.eval(), split(batch)))
        except (NoiseplanError, *MODEL_FAILURES) as error:
            failures.append(error)
        else:
            return split
    if is_blank:
        return ways[0]
    raise failures[0]


def record_bytes(compute: Callable[[int], Tensor], point: Tensor, records: int = 2) -> int:
    """What autograd keeps for each further record, from `compute` of so many records and of twice as many.

    It also differentiates the results in `point`, which shows that this can be done.
    """

    def kept(count: int) -> int:
        storages = {}  # Held, since a freed address is reused at random and the count must repeat.

        def note(saved: Tensor) -> Tensor:
            storages[saved.untyped_storage().data_ptr()] = saved.untyped_storage()
            return saved.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
            result = compute(count)
        torch.autograd.grad(point.sum() + result.sum(), point)
        return sum(storage.nbytes() for storage in storages.values())

    return max(1, (kept(2 * records) - kept(records)) // records)


class Trial(NamedTuple):
    """A few public records, on which a fast path must agree with the plain one."""

    point: Tensor
    """Off the starting point, where zero weights would hide differences."""
    rows: Tensor
    """(batches, TRIAL_RECORDS): the first records, and then the unusual ones."""


@torch.no_grad()
def try_network(network: Network, records: Batch) -> Trial:
    """Names any failure of the model or the loss on whole batches, and finds whether the loss is a mean."""
    start = network.start()
    point = start + 0.01 * torch.randn_like(start)
    rows = sorted({*range(min(TRIAL_RECORDS, records_in(records))), *_unusual_rows(records)})
    rows += [0] * (-len(rows) % TRIAL_RECORDS)
    trial = Trial(point, torch.tensor(rows, device=point.device).view(-1, TRIAL_RECORDS))
    with naming_failures():
        loss, *_ = [network.batch_loss(network.split(point), take(records, each)) for each in trial.rows]
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise NoiseplanError("The loss must return one number for a batch: the mean or the sum over records.")
    if not loss.isfinite():
        raise NoiseplanError(f"The loss is {loss.item()} on public records before any training.")
    network.loss_is_mean = is_mean(network, network.split(point), take(records, trial.rows[0]))
    return trial


@torch.no_grad()
def is_mean(network: Network, parameters: list[Tensor], batch: Batch) -> bool:
    """A mean stays as it is when every record is repeated, and a sum doubles."""
    doubled = tree_map(lambda values: torch.cat([values, values]), batch)
    with naming_failures(), network.evaluating():
        once, twice = (float(network.batch_loss(parameters, each)) for each in (batch, doubled))
    return not abs(twice - 2 * once) < abs(twice - once)


def is_close(found: Tensor, expected: Tensor) -> bool:
    """In each row."""
    return bool(((found - expected).norm(dim=1) <= TOLERANCE * expected.norm(dim=1)).all())


def _unusual_rows(records: Batch) -> Iterator[int]:
    """Records with an extreme value, the most or least padding, or the rarest label."""
    for leaf in tree_leaves(records):
        if not leaf.numel() or leaf.is_complex():
            continue
        values = leaf.reshape(len(leaf), -1)
        values = values.byte() if values.dtype == torch.bool else values
        blanks = (values <= 0).sum(1, dtype=torch.int32)
        found = [values.amin(1).argmin(), values.amax(1).argmax(), blanks.argmin(), blanks.argmax()]
        if values.dtype in (torch.int32, torch.int64):
            # A label of -1 among ignored ones of -100, and a run of any padding token.
            found.append(values.where(values < 0, values.min()).amax(1).argmax())
            found.append((values[:, 1:] == values[:, :-1]).sum(1).argmax())
            if values.shape[1] == 1:
                _, labels, counts = values.flatten().cpu().unique(return_inverse=True, return_counts=True)
                found.append(counts[labels].argmin())
        yield from map(int, found)


class Rehearsal(NamedTuple):
    """What one private record showed. Nothing of it may outlast the checks before a run."""

    split: Split
    """How a batch parts into inputs and targets. It is chosen on zeros, so no private value decides it."""
    fitting_rows: int
    """A guess at the physical batch that fits, of records like this one."""
    outputs: Any
    targets: Any


def rehearse(
    model: nn.Module, loss: Loss, dataset: Any, collate_fn: Any, score: Score | None = None
) -> Rehearsal:
    """On the dataset's first record. `score` is for a tuning's trial, which trains a copy of the model."""
    originals = [parameter for parameter in model.parameters() if parameter.requires_grad]
    (model, loss), device = copy_of((model, loss)), originals[0].device

    def batch(count: int) -> Any:
        return on_device((collate_fn or default_collate)([units.records_in(dataset)[0]] * count), device)

    def run(count: int) -> tuple[Any, Any]:
        return _outputs_and_targets(model.eval(), split(batch(count)))

    hint = " With no loss given, the model gets all of it, and must return its loss." * (loss is own_loss)
    with explained("The model and its loss fail on the dataset's first record: {}." + hint):
        split = split_that_runs(model, loss, tree_map_only(Tensor, torch.zeros_like, batch(2)), is_blank=True)
        size = record_bytes(
            lambda count: loss(*run(count)), torch.zeros((), device=device).requires_grad_(), 1
        )
        outputs, targets = run(1)
        if score:
            _check_unused(originals, loss(*run(2)))
    if score:
        with explained(
            "Scoring fails: {}. The model must take a batch of one record, and score(outputs, targets) must "
            "give one number for it."
        ):
            torch.as_tensor(score(outputs, targets)).item()
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else HOST_MEMORY
    blank = tree_map_only(Tensor, torch.zeros_like, (outputs, targets))
    return Rehearsal(split, max(1, free // (MEMORY_OF_SAVED * size)), *blank)


def _check_unused(originals: list[nn.Parameter], loss: Tensor) -> None:
    """A trial would leave unclipped gradients in the user's own model."""
    gradients = torch.autograd.grad(loss, originals, allow_unused=True) if loss.requires_grad else ()
    if any(gradient is not None for gradient in gradients):
        raise NoiseplanError(
            "The loss or a hook refers to the recipe's own model, and a trial trains a copy. Move what uses "
            "the parameters into the model's forward."
        )


def training_refusal(
    model: nn.Module, loss: Loss, trained: list[Tensor], reader: Callable[[], Read] | None
) -> str | None:
    """Asks training itself why it would refuse, so that a design and a run cannot disagree.

    Without a `reader` of public records, only the model's structure can tell.
    """
    try:
        check_layers(model)
        check_covered(model, trained)
    except NoiseplanError as error:
        return f"make_private will refuse this recipe. {error}"
    # A replaced forward may close over the user's own layers, which a copy would then train.
    if reader is None or any("forward" in vars(layer) for layer in model.modules()):
        return None
    read = reader()
    try:
        # The design's own checks name a model that fails on these records.
        with seeded(trained[0].device, 0), suppress(*MODEL_FAILURES):
            _take_one_step(copy_of(model), loss, read)
    except NoiseplanError as error:
        return (
            f"make_private will refuse this recipe in a hand-written loop. {error} If the cause is in the "
            "loss, PlanTrainer, Lightning and tune still train it: they give the loss one record at a time."
        )
    return None


def _take_one_step(model: nn.Module, loss: Loss, read: Read) -> None:
    from noiseplan.training.make_private import make_private  # Opacus is slow to import.
    from noiseplan.training.ranks import Rehearsed

    sampling = AnyBatches(batch_size=TRIAL_RECORDS)
    plan = Plan([2.0], sampling=sampling, budget=Budget(rho=1), clip=1.0, notes=undesigned(""))
    with warnings.catch_warnings(action="ignore"), torch.enable_grad():
        start_training(model)
        optimizer = torch.optim.SGD(model.parameters())
        rows: Any = range(TRIAL_RECORDS)
        _, private, loader = make_private(
            plan, Rehearsed(model), optimizer, rows, collate_fn=read, insecure_seed=0
        )
        for batch in loader:
            loss(*_outputs_and_targets(model, batch)).backward()
            private.step()


def _outputs_and_targets(model: nn.Module, batch: Batch) -> tuple[Any, Any]:
    inputs, targets = batch
    return ModelCall(model)(inputs), targets
