"""The user's own PyTorch training, described for a design."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cache, partial
from typing import Any, Literal

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from noiseplan.advice.optimizer.closed_form import OptimizerAlone
from noiseplan.advice.optimizer.hyperparameters import Group
from noiseplan.advice.optimizer.updates import moment_names
from noiseplan.arguments import Positive, validated
from noiseplan.descriptions.advisable import grounds_for_advice
from noiseplan.descriptions.feeding import Feed, check_inputs, feed_of, is_plain, reader_of, unlabelled
from noiseplan.descriptions.length import Length, Steps, length_of, scheduler_period
from noiseplan.descriptions.parts import Parts
from noiseplan.descriptions.problem import Extent, Problem
from noiseplan.descriptions.whitenable import whitenable_layers
from noiseplan.errors import NoiseplanError
from noiseplan.geometry.blocks import blocks_of
from noiseplan.geometry.directions import for_training
from noiseplan.gradients.validation import check_layers, is_scripted, keeps_statistics, mixes_records
from noiseplan.options import Options
from noiseplan.privacy.sampling import Sampling, check_sampling
from noiseplan.simulate.batch_forms import own_loss
from noiseplan.simulate.batches import PublicData, check_dataset, collate, random_rows, records_in, take
from noiseplan.simulate.network.functional import hook_masks, shared_network
from noiseplan.simulate.network.isolated import Isolated
from noiseplan.simulate.rehearsal import TRIAL_RECORDS, is_mean, training_refusal
from noiseplan.simulate.resources import RUN_WORK, Resources, design_batch_size
from noiseplan.simulate.simulation import Simulation
from noiseplan.simulate.training.dynamics import Training
from noiseplan.simulate.training.preparing import prepare
from noiseplan.training.batches.units import Units

TRIED_COPIES = 4 * TRIAL_RECORDS
"""About how many vectors of the parameters' size a trial holds at once."""


@validated("loss", "optimizer", "steps", "sampling")
@dataclass(frozen=True, eq=False)
class Recipe:
    """A model, its loss, optimizer and scheduler, and how it will be trained privately.

    Designing reads these objects as they are then, and changes none of them.

    Args:
        loss: `loss(outputs, targets)`, a mean or a sum over a batch. None means that the model returns its
            loss. A record's gradient is what the model and the loss give on a batch of that record alone.
        optimizer: At the rate that suits uniform noise. Any but SGD, Adam, AdamW or RMSprop keeps that noise.
        scheduler: Stepped as `scheduler_interval` says.
        public_data: Records to simulate on: `(inputs, target)` pairs, dicts, or whatever `collate_fn` takes.
            With None, plans come from the optimizer.
        collate_fn: Makes a batch of a list of records, as in training.
        steps, epochs: The run's length: give one. An epoch is `records // batch_size` updates, and `steps`
            is then filled in.
        scheduler_interval: Whether your loop steps the scheduler after each "step" or each "epoch".
        clip: The bound on the norm of each record's gradient.
        sampling: How the private batches will be drawn.
        smooth_clip: Shrinks every gradient smoothly, in place of cutting the long ones.
        privacy_unit: With "user", `sampling` counts users, the clip bounds each user's gradient, and training
            takes `Units`. Each public record then stands in for one user.
        public_inputs: Inputs with no targets, which can show a geometry their dominant direction.

    Raises:
        NoiseplanError: If a part is unsupported, or would keep statistics of the records.

    >>> import noiseplan as npl, torch
    >>> model, sampling = nn.Linear(5, 2), npl.Poisson(batch_size=100, records=10_000)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> Recipe(model, nn.CrossEntropyLoss(), optimizer, epochs=2, clip=1.0, sampling=sampling).steps
    200
    """

    model: nn.Module
    loss: Callable[..., Tensor] | None
    optimizer: Optimizer
    scheduler: LRScheduler | None = None
    _: KW_ONLY
    public_data: Any = None
    steps: int = None  # type: ignore[assignment]
    epochs: Steps | None = None
    clip: Positive
    sampling: Sampling
    smooth_clip: bool = False
    public_inputs: Any = None
    scheduler_interval: Literal["step", "epoch"] = "step"
    collate_fn: Callable[[list[Any]], Any] | None = None
    privacy_unit: Literal["record", "user"] = "record"
    _length: Length | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        check_sampling(self.sampling)
        length = length_of(self.steps, self.epochs, self.sampling, self._length)
        vars(self).update(length._asdict(), _length=length)
        _checked_parts(self)

    def _problem(self, extent: Extent | None = None) -> Problem:
        run = replace(self, epochs=None, **extent._asdict()) if extent else self
        parts = _checked_parts(self)
        feed = partial(feed_of, parts, self.public_data, self.collate_fn)
        reader = partial(reader_of, parts, self.public_data, self.collate_fn) if parts.is_simulated else None
        inputs = feed if parts.is_simulated else None
        if self.public_inputs is not None:
            inputs = partial(unlabelled, self.model, self.public_inputs, self.collate_fn)
        return parts.problem(
            run.steps,
            partial(_simulated, run, feed),
            partial(_loss_is_mean, parts.trained, feed),
            resized=self._problem,
            sampling=run.sampling,
            clip=self.clip,
            privacy_unit=self.privacy_unit,
            smooth_clip=bool(self.smooth_clip),
            training_refusal=partial(training_refusal, self.model, parts.loss, parts.trained, reader),
            whitenable=partial(whitenable_layers, self.model, parts.trained, inputs, for_training),
            grounds=cache(partial(grounds_for_advice, self.model, parts.loss, self.optimizer)),
            scheduler_interval=self.scheduler_interval,
        )


def _loss_is_mean(trained: list[Tensor], feed: Callable[[], Feed]) -> bool:
    model, loss, public, equivalents = feed()
    rows = [*range(TRIAL_RECORDS), *random_rows(public, 0, Options().memory // 4)]
    records = collate(public, rows, trained[0].device)
    with shared_network(model, loss, trained) as (network, _):
        if TRIED_COPIES * sum(parameter.nbytes for parameter in trained) > Options.memory:
            return is_mean(network, network.parameters(), take(records, slice(2)))
        return prepare(network, records, equivalents).network.loss_is_mean


@contextmanager
def _simulated(
    recipe: Recipe,
    feed: Callable[[], Feed],
    groups: list[Group],
    objective: str,
    seed: int,
    options: Options,
    on_step: Callable[[float], None],
) -> Iterator[Simulation]:
    """`on_step` hears of the work done, in forward runs."""
    trained = [parameter for group in groups for parameter in group.parameters]
    point_bytes = sum(parameter.nbytes for parameter in trained)
    copies = 1 + max(len(moment_names(group)) for group in groups)
    # For a record of no size, so that too large a model is refused before it is copied and tried.
    least = Resources(options.memory * 3 // 4, recipe.steps, 1, 0, point_bytes, copies * point_bytes, False)
    model, loss, public, equivalents = feed()
    with shared_network(model, loss, trained, seed, options.distributed) as (network, team):
        data = PublicData.read(public, seed, trained[0].device, options.memory // 4)
        network.masks = hook_masks(trained)
        found = prepare(network, data.whole(), equivalents, recipe.steps)
        wanted = options.batch_size or design_batch_size(recipe.sampling.batch_size, found.record_work)
        design_batch = min(wanted, records_in(data.training))
        resources = replace(
            least,
            design_batch=design_batch,
            record_bytes=found.record_bytes,
            maps_paths=not isinstance(found.gradients, Isolated),
            missing_derivative=found.missing_derivative,
        )
        training = Training(
            found.network,
            groups,
            recipe.clip,
            recipe.sampling.batch_size,
            found.gradients,
            data.training,
            recipe.smooth_clip,
            design_batch,
            resources.piece_size,
            blocks=blocks_of(recipe.model, trained),
            moving=network.moving_entries(),
        )
        is_costly = recipe.steps * design_batch * found.record_work > RUN_WORK
        yield Simulation(
            training, data, objective, OptimizerAlone(groups), resources, team, on_step, is_costly
        )


def _checked_parts(recipe: Recipe) -> Parts:
    if isinstance(recipe.optimizer, list | tuple):
        raise NoiseplanError(
            "A Recipe takes one optimizer. Describe the run with one that holds every trained parameter, "
            'design with method="uniform" if their rules differ, and give make_private the list.'
        )
    loss, is_simulated = own_loss if recipe.loss is None else recipe.loss, recipe.public_data is not None
    period = scheduler_period(recipe.scheduler_interval, recipe.sampling)
    parts = Parts(recipe.model, loss, recipe.optimizer, recipe.scheduler, is_simulated, recipe.steps, period)
    check_layers(recipe.model, [mixes_records, keeps_statistics, is_scripted])
    if isinstance(recipe.public_data, Units):
        raise NoiseplanError(
            "A design simulates one record for each unit. Pass the plain records as public_data, and Units "
            "to make_private."
        )
    if parts.is_simulated:
        check_dataset(recipe.public_data)
        if is_plain(loss, recipe.public_data, recipe.collate_fn):
            collate(recipe.public_data, [0])
    if recipe.public_inputs is not None:
        check_inputs(recipe.model, recipe.public_inputs, recipe.collate_fn)
    return parts
