"""The user's own PyTorch training, as a design model."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.validation import (
    check_layers,
    check_owned,
    keeps_statistics,
    mixes_records,
    trained_by,
)
from noiseplan.models.problem import Problem
from noiseplan.models.rehearsal import training_refusal
from noiseplan.optimizer.closed_form import OptimizerAlone, optimizer_alone
from noiseplan.optimizer.hyperparameters import Group, check_optimizer, read_groups
from noiseplan.optimizer.updates import first_moments
from noiseplan.options import Options
from noiseplan.privacy import checks
from noiseplan.privacy.sampling import Sampling, check_sampling
from noiseplan.simulate.batches import PublicData, check_dataset, collate, random_rows, records_in
from noiseplan.simulate.network.functional import Network, hook_masks
from noiseplan.simulate.randomness import seeded
from noiseplan.simulate.resources import Resources, design_batch_size
from noiseplan.simulate.simulation import Simulation
from noiseplan.simulate.team import Team, joined
from noiseplan.simulate.training.dynamics import Training
from noiseplan.simulate.training.inspection import TRIAL_RECORDS, inspect_network

MAX_STEPS = 1_000_000


@dataclass(frozen=True, eq=False)
class Recipe:
    """A model, its loss, optimizer and scheduler, and how it will be trained privately.

    `loss(outputs, targets)` is the mean (or the sum) of a loss for each record. The scheduler is stepped
    once an update. `public_data` holds `(inputs, target)` records; with None, plans come from the
    optimizer alone. Designing reads these objects as they are then, and changes none of them.
    """

    model: nn.Module
    loss: Callable[..., Tensor]
    optimizer: Optimizer
    scheduler: LRScheduler | None = None
    _: KW_ONLY
    public_data: Any = None
    steps: int
    clip: float
    sampling: Sampling
    smooth_clip: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "steps", checks.count("steps", self.steps))
        object.__setattr__(self, "clip", checks.positive("clip", self.clip))
        if self.steps > MAX_STEPS:
            raise NoiseplanError(f"A recipe may have up to {MAX_STEPS:,} steps, and this has {self.steps:,}.")
        check_sampling(self.sampling)
        _check_parts(self)

    def _problem(self) -> Problem:
        _check_parts(self)  # They may have changed since the recipe was made.
        check_materialized(self.model, trained_by(self.optimizer), simulated=self.public_data is not None)
        groups = read_groups(self.optimizer, self.scheduler, self.steps)
        return Problem(
            sampling=self.sampling,
            steps=self.steps,
            unsimulated=optimizer_alone(groups),
            simulate=None if self.public_data is None else partial(_simulated, self, groups),
            clip=self.clip,
            smooth_clip=bool(self.smooth_clip),
            trained_bytes=noise_bytes(trained_by(self.optimizer)),
            loss_reduction=partial(_loss_reduction, self),
            training_refusal=partial(training_refusal, self),
        )


def _loss_reduction(recipe: Recipe) -> Literal["mean", "sum"]:
    """Whether the loss is a "mean" or a "sum" over records: tried on public records, if there are any."""
    if recipe.public_data is None:
        return "sum" if getattr(recipe.loss, "reduction", None) == "sum" else "mean"
    trained = trained_by(recipe.optimizer)
    rows = [*range(TRIAL_RECORDS), *random_rows(recipe.public_data, 0, Options().memory // 4)]
    records = collate(recipe.public_data, rows, trained[0].device)
    with _torch_settings(trained[0].device, 0):
        found = inspect_network(Network(recipe.model, recipe.loss, trained), records)
    return "mean" if found.gradients.loss_is_mean else "sum"


@contextmanager
def _simulated(
    recipe: Recipe,
    groups: list[Group],
    objective: str,
    seed: int,
    options: Options,
    on_step: Callable[[float], None],
) -> Iterator[Simulation]:
    """The recipe as a design model. `on_step` hears of the work done, in forward runs."""
    trained = [parameter for group in groups for parameter in group.parameters]
    with shared_network(recipe.model, recipe.loss, trained, seed, options.distributed) as (network, team):
        data = PublicData.read(recipe.public_data, seed, trained[0].device, options.memory // 4)
        network.masks = hook_masks(trained)
        found = inspect_network(network, data.whole())
        wanted = options.batch_size or design_batch_size(recipe.sampling.batch_size, found.record_work)
        design_batch = min(wanted, records_in(data.training))
        point_bytes = network.start().nbytes
        copies = 1 + max(len(first_moments(group)) for group in groups)
        resources = Resources(
            options.memory * 3 // 4,
            recipe.steps,
            design_batch,
            found.record_bytes,
            point_bytes,
            copies * point_bytes,
            found.gradients.maps_paths,
        )
        training = Training(
            found.gradients,
            groups,
            recipe.clip,
            recipe.sampling.batch_size,
            data.training,
            recipe.smooth_clip,
            design_batch,
            resources.piece_size,
            moving=network.moving_entries(),
        )
        yield Simulation(training, data, objective, OptimizerAlone(groups), resources, team, on_step)


@contextmanager
def shared_network(
    model: nn.Module, loss: Callable[..., Tensor], trained: list[Tensor], seed: int, distributed: bool
) -> Iterator[tuple[Network, Team]]:
    """A copy of the model to simulate, the same in every process."""
    with joined() if distributed else nullcontext(Team()) as team, _torch_settings(trained[0].device, seed):
        network = Network(model, loss, trained)
        if team.size > 1:  # Unseeded processes build different weights; as in DDP, the first one's count.
            weights = {name: values.cpu() for name, values in network.module.state_dict().items()}
            network.module.load_state_dict(team.broadcast(weights))
        yield network, team


@contextmanager
def _torch_settings(device: torch.device, seed: int) -> Iterator[None]:
    """On exit, torch's global state is as it was. Fused attention is off, having no second derivative."""
    with seeded(device, seed), torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        yield


def noise_bytes(trained: list[Tensor]) -> int:
    return sum(max(4, tensor.element_size()) * tensor.numel() for tensor in trained)


def _check_parts(recipe: Recipe) -> None:
    check_model(recipe.model, recipe.loss)
    _check_divisor(recipe.loss)
    check_layers(recipe.model, [mixes_records, keeps_statistics])
    check_optimizer(recipe.optimizer, recipe.scheduler)
    check_trained(recipe.model, trained_by(recipe.optimizer), simulated=recipe.public_data is not None)
    if recipe.public_data is not None:
        check_dataset(recipe.public_data)


def check_model(model: nn.Module, loss: Any) -> None:
    if not isinstance(model, nn.Module):
        raise NoiseplanError(f"model is a {type(model).__name__}. Pass a torch.nn.Module.")
    if not callable(loss) or isinstance(loss, type):
        raise NoiseplanError("loss must be a function of (outputs, targets), such as nn.CrossEntropyLoss().")


def _check_divisor(loss: Any) -> None:
    divides_by_weights = isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) and loss.weight is not None
    if divides_by_weights and loss.reduction == "mean":
        raise NoiseplanError(
            "A loss with class weights divides by the weights in its batch, so one record changes the "
            'gradients of the others. Build it with reduction="sum".'
        )


def check_materialized(model: nn.Module, trained: list[Tensor], simulated: bool) -> None:
    needed = set(map(id, trained))
    for name, values in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(values) and (simulated or id(values) in needed):
            raise NoiseplanError(
                f"{name!r} belongs to a lazy layer, and has no shape yet. Call the model once on a public or "
                "made-up batch before designing."
            )
        if simulated and values.is_meta:
            raise NoiseplanError(f"{name!r} is on the meta device, and has no values. Load the weights.")


def check_trained(model: nn.Module, trained: list[Tensor], simulated: bool) -> None:
    check_owned(model, trained)
    kinds = {(tensor.dtype, tensor.device) for tensor in trained}
    if simulated and (len(kinds) > 1 or trained[0].dtype not in (torch.float32, torch.float64)):
        raise NoiseplanError(
            "A design simulates float32 or float64 parameters of one type on one device, and these are "
            f"{', '.join(sorted(f'{dtype} on {device}' for dtype, device in kinds))}. Design on a float32 "
            "copy; the plan holds for any precision."
        )
