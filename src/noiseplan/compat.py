"""Stand-ins for Opacus's PrivacyEngine and BatchMemoryManager, so that a script ports by its imports."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Literal, NoReturn

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SequentialSampler, default_collate

from noiseplan.arguments import Count, Positive, checked, validated
from noiseplan.errors import NoiseplanError
from noiseplan.models.recipe import Recipe
from noiseplan.planner import design
from noiseplan.privacy import checks
from noiseplan.privacy.budget import Budget
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.sampling import FixedOrder, Poisson
from noiseplan.training.batches.loader import Absent, PlanLoader
from noiseplan.training.make_private import make_private
from noiseplan.training.optimizer import PlanOptimizer
from noiseplan.training.ranks import unwrap
from noiseplan.training.validation import dataset_length

__all__ = ["BatchMemoryManager", "PrivacyEngine"]

_LOADER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "persistent_workers",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
)
_DEFAULTS_ONLY = {"batch_first": True, "clipping": "flat", "noise_generator": None, "wrap_model": True}


class PrivacyEngine:
    """Designs a plan from the arguments that Opacus takes, and trains under it.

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
        self.plan: Plan | None = None
        """What `make_private_with_epsilon` designed."""
        self._secure = secure_mode
        self._optimizer: PlanOptimizer | None = None

    @validated("optimizer", "data_loader", "scheduler")
    def make_private_with_epsilon(
        self,
        *,
        module: nn.Module,
        optimizer: Optimizer,
        data_loader: DataLoader[Any],
        target_epsilon: Positive,
        target_delta: Positive,
        epochs: Count,
        max_grad_norm: Positive,
        criterion: Callable[..., Any] | None = None,
        loss_reduction: Literal["mean", "sum"] = "mean",
        poisson_sampling: bool = True,
        grad_sample_mode: Literal["hooks", "functorch", "ew", "ghost"] = "hooks",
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
        if self.plan is not None:
            raise NoiseplanError(
                "This engine already runs a plan. Use a new engine for each run, and add up their plans with "
                "noiseplan.compose."
            )
        _check_options(others)
        kind = Poisson if poisson_sampling else FixedOrder
        recipe = Recipe(
            unwrap(module)[0],
            nn.CrossEntropyLoss(reduction=loss_reduction),  # With no public data, it is never called.
            optimizer,
            scheduler,
            scheduler_interval=scheduler_interval,
            epochs=epochs,
            clip=max_grad_norm,
            sampling=kind(batch_size=_batch_size(data_loader), records=len(data_loader.dataset)),  # type: ignore[arg-type]
        )
        plan = design(recipe, Budget(epsilon=target_epsilon, delta=target_delta))
        plan = replace(plan, count_is_public=poisson_sampling)  # A fixed order takes it as public anyway.
        is_ghost = grad_sample_mode == "ghost"
        module, self._optimizer, loader = make_private(
            plan,
            module,
            optimizer,
            data_loader.dataset,
            scale_lr=True,
            secure=self._secure,
            collate_fn=None if data_loader.collate_fn is default_collate else data_loader.collate_fn,
            **{name: getattr(data_loader, name) for name in _LOADER_OPTIONS},
        )
        self.plan, loader.loop_steps = plan, loader.epoch_steps
        if is_ghost:
            return module, self._optimizer, criterion or nn.CrossEntropyLoss(reduction=loss_reduction), loader
        return module, self._optimizer, loader

    def get_epsilon(self, delta: float) -> float:
        """An upper bound on the epsilon of the steps taken so far, under zero-out adjacency."""
        delta = checks.delta(delta)
        return self._optimizer.epsilon_spent(delta) if self._optimizer else 0.0

    @property
    def accountant(self) -> "PrivacyEngine":
        """For scripts that call `engine.accountant.get_epsilon`."""
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise Absent(
            f"noiseplan's PrivacyEngine has no {name}. A plan starts from a budget, so call "
            "make_private_with_epsilon. For a checkpoint, save the model's and the optimizer's state_dict()."
        )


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


def _check_options(others: dict[str, Any]) -> None:
    for name, value in others.items():
        if name not in _DEFAULTS_ONLY or repr(value) != repr(_DEFAULTS_ONLY[name]):
            raise NoiseplanError(
                f"A plan cannot follow {name}={value!r}. Leave it out, or see docs/from-opacus.md for what "
                "takes its place."
            )


def _batch_size(loader: object) -> int:
    """Over all ranks. Opacus drops a sampler without a word, and would train on what it leaves out."""
    if not isinstance(loader, DataLoader):
        raise NoiseplanError(f"data_loader must be a DataLoader, not {type(loader).__name__}.")
    records, sampler = dataset_length(loader.dataset), loader.sampler
    if loader.batch_size and type(sampler) is DistributedSampler:
        return loader.batch_size * sampler.num_replicas
    if loader.batch_size and type(sampler) in (RandomSampler, SequentialSampler) and len(sampler) == records:  # type: ignore[arg-type]
        return loader.batch_size
    raise NoiseplanError(
        "The plan draws its own batches from the whole dataset, so it cannot follow this loader's sampler. "
        "Build the DataLoader with batch_size and no sampler. For some of the records, use a Subset."
    )
