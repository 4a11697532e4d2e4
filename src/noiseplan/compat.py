"""Stand-ins for Opacus's PrivacyEngine and BatchMemoryManager, so that a script ports by its imports."""

import math
import warnings
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NoReturn

from opacus.data_loader import DPDataLoader
from opacus.utils.uniform_sampler import (
    DistributedUniformWithReplacementSampler,
    UniformWithReplacementSampler,
)
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SequentialSampler, default_collate

from noiseplan.arguments import Count, Must, NonNegative, Positive, checked, is_a_list, validated
from noiseplan.descriptions.recipe import Recipe
from noiseplan.errors import NoiseplanError
from noiseplan.gradients.validation import trained_by
from noiseplan.integrations.lightning import feed_fit
from noiseplan.integrations.opacus import make_private
from noiseplan.planner import design
from noiseplan.privacy import checks
from noiseplan.privacy.budget import Budget
from noiseplan.privacy.certificate import runs_of
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.sampling import FixedOrder, Poisson
from noiseplan.privacy.spent.open_ended import longest_plan, plan_so_far
from noiseplan.training.checks.validation import check_optimizer, dataset_length
from noiseplan.training.loader import Absent, PlanLoader
from noiseplan.training.module import PlanModule
from noiseplan.training.optimizer import PlanOptimizer
from noiseplan.training.ranks import unwrap

__all__ = ["BatchMemoryManager", "PrivacyEngine"]

GradSampleMode = Annotated[
    Literal["hooks", "functorch", "ew", "ghost"],
    Must('"hooks", "functorch", "ew" or "ghost" (a grad_sample that the script sets cannot be checked)'),
]
Clipping = Annotated[
    Literal["flat", "per_layer"], Must('"flat" or "per_layer" (adaptive clipping is outside the certificate)')
]
_LOADER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "persistent_workers",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
)
_DEFAULTS_ONLY = {
    "batch_first": True,
    "clipping": "flat",
    "noise_generator": None,
    "rand_on_empty": False,
    "wrap_model": True,
}
_POISSON_SAMPLERS = UniformWithReplacementSampler, DistributedUniformWithReplacementSampler
_NO_GAIN = (
    "make_private(noise_multiplier=) adds the same independent noise at every step, as Opacus does, and "
    "gains nothing from a plan. For that gain, give make_private_with_epsilon your budget and epochs."
)
_SECOND_RUN = (
    "This engine already runs a plan. Use a new engine for each run, and add up their plans with "
    "noiseplan.compose."
)


class PrivacyEngine:
    """Trains under a plan, from the arguments that Opacus takes.

    Args:
        accountant: Ignored: the plan's certificate does the accounting.
        secure_mode: As `secure` in `make_private`.

    >>> import torch
    >>> model, records = nn.Linear(5, 1), DataLoader(torch.randn(1000, 5), batch_size=500)
    >>> model, optimizer, loader = PrivacyEngine().make_private_with_epsilon(
    ...     module=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), data_loader=records,
    ...     target_epsilon=3, target_delta=1e-5, epochs=1, max_grad_norm=1.0, poisson_sampling=False)
    >>> len(loader)
    2
    """

    @validated()
    def __init__(
        self, *, accountant: Literal["prv", "rdp", "gdp"] = "prv", secure_mode: bool = False
    ) -> None:
        self._secure = secure_mode
        self._designed: Plan | None = None
        self._optimizer: PlanOptimizer | None = None

    @property
    def plan(self) -> Plan | None:
        """What `make_private_with_epsilon` designed. After `make_private`, the steps taken so far, if any."""
        if self._designed or not self._optimizer:
            return self._designed
        return plan_so_far(self._optimizer.progress)

    @validated("optimizer", "data_loader", "noise_multiplier", "max_grad_norm")
    def make_private(
        self,
        *,
        module: nn.Module,
        optimizer: Optimizer,
        data_loader: DataLoader[Any] | PlanLoader,
        noise_multiplier: float,
        max_grad_norm: float | Iterable[float],
        criterion: Callable[..., Any] | None = None,
        loss_reduction: Literal["mean", "sum"] = "mean",
        poisson_sampling: bool = True,
        clipping: Clipping = "flat",
        grad_sample_mode: GradSampleMode = "hooks",
        **others: Any,
    ) -> tuple[Any, ...]:
        """As `make_private_with_epsilon`, with this noise at every step, for up to a million steps.

        Nothing is designed, and no budget stops the run: `get_epsilon` says what it has spent. A second call
        with the same noise, clip, batch size and records goes on with the same count.

        Args:
            max_grad_norm: With `clipping="per_layer"`, a list of the same bound for each trained tensor.

        Raises:
            NoiseplanError: For no noise, a second call with other settings, or as the other call does.
        """
        _check_options(others)
        data_loader = _source_of(data_loader)
        plan = longest_plan(
            _checked_multiplier(noise_multiplier),
            _sampling_of(data_loader, poisson_sampling),
            _whole_clip(max_grad_norm, clipping, optimizer),
            loss_reduction,
        )
        earlier = self._optimizer
        if earlier and earlier.progress.plan != plan:
            raise NoiseplanError(_SECOND_RUN)
        model, private, loader = self._start(
            plan, module, optimizer, data_loader, clipping=clipping.replace("_", "-")
        )
        private.progress.is_open_ended = True
        if earlier:
            _take_over(earlier, private, model)
        else:
            warnings.warn(_NO_GAIN, stacklevel=3)
        return self._hand_back(model, private, loader, criterion, grad_sample_mode)

    @validated("optimizer", "data_loader", "scheduler")
    def make_private_with_epsilon(
        self,
        *,
        module: nn.Module,
        optimizer: Optimizer,
        data_loader: DataLoader[Any] | PlanLoader,
        target_epsilon: Positive,
        target_delta: Positive,
        epochs: Count,
        max_grad_norm: Positive,
        criterion: Callable[..., Any] | None = None,
        loss_reduction: Literal["mean", "sum"] = "mean",
        poisson_sampling: bool = True,
        grad_sample_mode: GradSampleMode = "hooks",
        scheduler: LRScheduler | None = None,
        scheduler_interval: Literal["step", "epoch"] = "step",
        **others: Any,
    ) -> tuple[Any, ...]:
        """The model, the optimizer and a loader that runs one epoch in each loop, as in Opacus.

        The design reads no record. It takes the dataset's length as public, so the certificate is for
        zero-out adjacency: it hides what a record holds, and not how many there are.

        Args:
            criterion: Handed back before the loader when `grad_sample_mode` is "ghost".
            poisson_sampling: With False, the batches are `FixedOrder`.
            scheduler, scheduler_interval: As in `Recipe`. Without them, the design expects a constant rate.

        Raises:
            NoiseplanError: For a second call, a sampler that picks the records, an option of Opacus that a
                plan cannot follow, or whatever `design` or `make_private` refuses.
        """
        if self._optimizer:
            raise NoiseplanError(_SECOND_RUN)
        _check_options(others)
        data_loader = _source_of(data_loader)
        sampling = _sampling_of(data_loader, poisson_sampling)
        recipe = Recipe(
            unwrap(module)[0],
            nn.CrossEntropyLoss(reduction=loss_reduction),  # With no public data, it is never called.
            optimizer,
            scheduler,
            scheduler_interval=scheduler_interval,
            epochs=epochs,
            clip=max_grad_norm,
            sampling=sampling,
        )
        plan = design(recipe, Budget(epsilon=target_epsilon, delta=target_delta))
        # A fixed order takes the count as public anyway.
        plan = replace(plan, count_is_public=isinstance(sampling, Poisson))
        module, private, loader = self._start(plan, module, optimizer, data_loader, scale_lr=True)
        self._designed = plan
        return self._hand_back(module, private, loader, criterion, grad_sample_mode)

    def get_epsilon(self, delta: float) -> float:
        """An upper bound on the epsilon of the steps taken so far, under zero-out adjacency."""
        delta = checks.delta(delta)
        return self._optimizer.epsilon_spent(delta) if self._optimizer else 0.0

    @property
    def accountant(self) -> "_Accountant":
        """Has Opacus's `get_epsilon`, `get_privacy_spent` and `history`."""
        return _Accountant(self)

    def __getattr__(self, name: str) -> NoReturn:
        raise Absent(
            f"noiseplan's PrivacyEngine has no {name}. For a checkpoint, save the model's and the "
            "optimizer's state_dict(), which holds the count of steps."
        )

    def _start(
        self, plan: Plan, module: nn.Module, optimizer: Optimizer, source: DataLoader[Any], **options: Any
    ) -> tuple[PlanModule, PlanOptimizer, PlanLoader]:
        options |= _reading_options(source)
        model, private, loader = make_private(
            plan, module, optimizer, source.dataset, secure=self._secure, **options
        )
        loader.loop_steps, loader.source = loader.epoch_steps, source
        return model, private, loader

    def _hand_back(
        self, module: nn.Module, optimizer: PlanOptimizer, loader: PlanLoader, criterion: Any, mode: str
    ) -> tuple[Any, ...]:
        self._optimizer = optimizer
        feed_fit(loader)
        if mode != "ghost":
            return module, optimizer, loader
        return module, optimizer, criterion or nn.CrossEntropyLoss(reduction=optimizer.loss_reduction), loader


@dataclass(frozen=True)
class _Accountant:
    _engine: PrivacyEngine

    def get_epsilon(self, delta: float) -> float:
        return self._engine.get_epsilon(delta)

    def get_privacy_spent(self, *, delta: float) -> tuple[float, float]:
        """Opacus's second number is a Renyi order, and this bound has none."""
        return self.get_epsilon(delta), math.nan

    @property
    def history(self) -> list[tuple[float, float, int]]:
        """The multiplier, the rate and the steps that the most used record is charged for."""
        optimizer = self._engine._optimizer
        if not optimizer:
            return []
        if not optimizer.progress.is_open_ended or optimizer.progress.shows_sizes:
            raise NoiseplanError("No history in Opacus's form gives this run's price. Call get_epsilon.")
        return [
            (optimizer.noise_multiplier, run.rate, int((run.grouped(1 / run.sigmas) > 0).sum(1).max()))
            for run in runs_of(optimizer.progress.certificate())
        ]

    def __getattr__(self, name: str) -> NoReturn:
        raise Absent(f"noiseplan's accountant has no {name}. The optimizer's state_dict() holds its count.")


class BatchMemoryManager(AbstractContextManager[PlanLoader]):
    """Sets the loader's `max_physical_batch_size`, and gives that loader to the `with` block.

    Raises:
        NoiseplanError: If the loader is not a plan's, or is between the physical batches of a step.
    """

    @validated("data_loader", "optimizer")
    def __init__(self, *, data_loader: PlanLoader, max_physical_batch_size: Count, optimizer: object) -> None:
        if not isinstance(data_loader, PlanLoader):
            raise NoiseplanError("Pass the loader that make_private_with_epsilon returned as data_loader.")
        checked("optimizer", optimizer, Optimizer)
        self._loader = data_loader
        self._max_rows = max_physical_batch_size

    def __enter__(self) -> PlanLoader:
        self._loader.split_above(self._max_rows)
        return self._loader

    def __exit__(self, *_: object) -> None:
        """The limit stays, since the block may end between the physical batches of a step."""


def _source_of(loader: Any) -> Any:
    """A script that trains several times may pass on the loader that an earlier call returned."""
    return loader.source if isinstance(loader, PlanLoader) and loader.source is not None else loader


def _take_over(earlier: PlanOptimizer, later: PlanOptimizer, model: PlanModule) -> None:
    """Resumes the run, and leaves the user's new optimizer as it is. Lightning makes one for each fit."""
    try:
        later._run.load(earlier._run.save(), lambda: None)
    except NoiseplanError as error:
        model.remove_hooks()
        raise NoiseplanError(_SECOND_RUN) from error
    later.progress.start_marking()
    earlier._is_taken_over = True


def _check_options(others: dict[str, Any]) -> None:
    for name, value in others.items():
        if name not in _DEFAULTS_ONLY or repr(value) != repr(_DEFAULTS_ONLY[name]):
            raise NoiseplanError(
                f"A plan cannot follow {name}={value!r}. Leave it out, or see docs/from-opacus.md for what "
                "takes its place."
            )


def _checked_multiplier(given: object) -> float:
    multiplier = checked("noise_multiplier", given, NonNegative)
    least, most = checks.MIN_MULTIPLIER, checks.MAX_MULTIPLIER
    if not least <= multiplier <= most:
        raise NoiseplanError(
            f"noise_multiplier={multiplier:g} cannot be certified: it must be from {least:g} to "
            f"{most:g}. To train without noise, and so without privacy, leave out make_private."
        )
    return multiplier


def _whole_clip(max_grad_norm: Any, clipping: str, optimizer: Optimizer) -> float:
    """The bound on a record's whole gradient, which is what Opacus scales its noise by."""
    if clipping == "flat":
        return checked("max_grad_norm", max_grad_norm, Positive)
    check_optimizer(optimizer)
    tensors = len(trained_by(optimizer))
    given = max_grad_norm if is_a_list(max_grad_norm) else []
    bounds = [checked("Each of max_grad_norm", bound, Positive) for bound in given]
    if len(bounds) != tensors or len(set(bounds)) != 1:
        raise NoiseplanError(
            f'clipping="per_layer" gives each of the {tensors} trained tensors the same bound. Pass '
            f'max_grad_norm=[bound] * {tensors}, or one number with clipping="flat".'
        )
    return bounds[0] * math.sqrt(tensors)


def _sampling_of(loader: object, is_poisson: bool) -> Poisson | FixedOrder:
    if not isinstance(loader, DataLoader):
        raise NoiseplanError(f"data_loader must be a DataLoader, not {type(loader).__name__}.")
    records = dataset_length(loader.dataset)
    if isinstance(loader, DPDataLoader) and type(loader.batch_sampler) in _POISSON_SAMPLERS:
        return Poisson(batch_size=max(1, round(loader.sample_rate * records)), records=records)
    kind = Poisson if is_poisson else FixedOrder
    return kind(batch_size=_batch_size(loader, records), records=records)


def _reading_options(loader: DataLoader[Any]) -> dict[str, Any]:
    """For noiseplan's own `make_private`."""
    collate = loader.collate_fn
    if isinstance(loader, DPDataLoader):  # Its wrapper keeps a copy of the first batch.
        collate = getattr(collate, "wrapped_collator_fn", collate)
    options = {name: getattr(loader, name) for name in _LOADER_OPTIONS}
    return options | {"collate_fn": None if collate is default_collate else collate}


def _batch_size(loader: DataLoader[Any], records: int) -> int:
    """Over all ranks. Opacus drops a sampler without a word, and would train on what it leaves out."""
    sampler = loader.sampler
    if loader.batch_size and type(sampler) is DistributedSampler:
        return loader.batch_size * sampler.num_replicas
    if loader.batch_size and type(sampler) in (RandomSampler, SequentialSampler) and len(sampler) == records:  # type: ignore[arg-type]
        return loader.batch_size
    raise NoiseplanError(
        "The plan draws its own batches from the whole dataset, so it cannot follow this loader's sampler. "
        "Build the DataLoader with batch_size and no sampler. For some of the records, use a Subset."
    )
