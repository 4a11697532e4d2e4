"""Puts a model, an optimizer and a dataset under one plan."""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import Dataset

from noiseplan.gradients.validation import check_layers
from noiseplan.integrations._arguments import NOISE_MEMORY, check_plan, check_unit
from noiseplan.integrations._noise import NoiseStream
from noiseplan.integrations._randomness import Randomness
from noiseplan.integrations._rates import ScaleLr, is_advised, rate_factor
from noiseplan.integrations._sampler import Sampler
from noiseplan.integrations._units import Units, unit_of, units_within
from noiseplan.integrations.opacus._clipping import Clipper, Clipping
from noiseplan.integrations.opacus._cursor import Cursor
from noiseplan.integrations.opacus._loader import PlanLoader
from noiseplan.integrations.opacus._masks import Masks
from noiseplan.integrations.opacus._module import PlanModule
from noiseplan.integrations.opacus._optimizer import PlanOptimizer
from noiseplan.integrations.opacus._ranks import unwrap
from noiseplan.integrations.opacus._reading import Reader
from noiseplan.integrations.opacus._scope import Scope
from noiseplan.integrations.opacus._shaping import input_scale_for, shaper_for
from noiseplan.integrations.opacus._signature import Signature
from noiseplan.integrations.opacus._validation import dataset_length, trained_parameters
from noiseplan.privacy import checks
from noiseplan.privacy.plan import Plan


def make_private(
    plan: Plan,
    model: nn.Module,
    optimizer: Optimizer,
    dataset: Dataset[Any] | Units,
    *,
    scale_lr: ScaleLr = False,
    clipping: Clipping = "flat",
    max_physical_batch_size: int | None = None,
    noise_memory: int = NOISE_MEMORY,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    num_workers: int = 0,
    pin_memory: bool = False,
    persistent_workers: bool = False,
    prefetch_factor: int | None = None,
    timeout: float = 0,
    worker_init_fn: Callable[[int], None] | None = None,
    multiprocessing_context: Any = None,
    secure: bool = False,
    insecure_seed: int | None = None,
) -> tuple[PlanModule, PlanOptimizer, PlanLoader]:
    """Returns the model, optimizer and loader that train with exactly the plan's clipping, noise and batches.

    For each batch of the loader, call `backward()` on its loss and then `optimizer.step()`. Whatever would
    depart from the certificate raises NoiseplanError before any update.

    Args:
        plan: From `design` or `Plan.load`.
        model: Trained in place. For several processes, wrap it in DistributedDataParallel first.
        optimizer: A torch optimizer over all the model's trainable parameters.
        dataset: The private records, with a length and indices, or `Units` of them. Every process passes all.
        scale_lr: Multiplies the learning rate by `plan.lr_scale` inside each update, whatever scheduler sets
            it. Give the optimizer the rate that suits uniform noise. With "advised", the run is at
            `plan.learning_rate`, whatever rate the optimizer has.
        clipping: "flat" bounds each record's whole gradient. "ghost" gives the same result without building
            per-record gradients for Linear, Conv and Embedding layers. "per-layer" gives each of K parameter
            tensors the bound clip / sqrt(K).
        max_physical_batch_size: Splits larger batches. The loader yields the parts, and the last part's
            `step()` updates the model.
        noise_memory: The most bytes that a correlated plan's noise history may take.
        collate_fn: As in DataLoader. It must give one row for each record.
        num_workers, pin_memory, persistent_workers, prefetch_factor, timeout, worker_init_fn,
            multiprocessing_context: As in DataLoader.
        secure: Draw noise and batches from a cryptographic generator.
        insecure_seed: Makes experiments repeatable. The certificate fails against anyone who knows it.

    Raises:
        NoiseplanError: If the model, optimizer or dataset is one that the certificate cannot cover.

    >>> import noiseplan as npl, torch
    >>> model, data = nn.Linear(5, 1), [(torch.randn(5), torch.ones(1))] * 1000
    >>> optimizer, sampling = torch.optim.SGD(model.parameters(), 0.1), npl.AnyBatches(batch_size=500)
    >>> recipe = npl.Recipe(model, nn.MSELoss(), optimizer, steps=3, clip=1.0, sampling=sampling)
    >>> model, optimizer, loader = make_private(npl.design(recipe, npl.Budget(rho=1)), model, optimizer, data)
    >>> for inputs, targets in loader:
    ...     recipe.loss(model(inputs), targets).backward()
    ...     optimizer.step()
    >>> optimizer.steps_taken
    3
    """
    check_plan(plan)
    unit, unit_rows = unit_of(dataset)
    check_unit(plan, unit)
    part_units = None
    if max_physical_batch_size is not None:
        part_units = units_within(checks.count("max_physical_batch_size", max_physical_batch_size), dataset)
    randomness = Randomness.create(secure=secure, insecure_seed=insecure_seed)
    records = dataset_length(dataset)
    reader = Reader(
        dataset,
        collate_fn,
        randomness,
        num_workers=num_workers,
        pin_memory=pin_memory,
        persistent_workers=persistent_workers,
        prefetch_factor=prefetch_factor,
        timeout=timeout,
        worker_init_fn=worker_init_fn,
        multiprocessing_context=multiprocessing_context,
    )
    model, ranks = unwrap(model)
    check_layers(model)
    parameters = trained_parameters(model, optimizer)
    signature = cache(partial(Signature.of, dataset))  # read only for several ranks or a checkpoint
    randomness = ranks.agree(randomness, plan, records, parameters, signature)

    cursor = Cursor(Sampler(plan, records, randomness))
    clipper = Clipper(plan, clipping, parameters, Masks(model), shaper_for(plan, model, parameters))
    factor = rate_factor(plan, optimizer, scale_lr)
    if is_advised(plan, optimizer, factor):
        clipper.input_scale = input_scale_for(plan, model, parameters)
    noise = NoiseStream(plan, parameters, randomness, noise_memory)
    usual_rows = unit_rows * min(-(-plan.sampling.batch_size // ranks.count), part_units or sys.maxsize)
    scope = Scope(plan, randomness, ranks.rank, int(usual_rows), parameters)
    # Only now, when nothing is left to refuse, is the user's model changed.
    module = PlanModule(model, plan.loss_reduction, scope)
    return (
        module,
        PlanOptimizer(
            optimizer,
            plan,
            module.recorder,
            cursor,
            clipper,
            noise,
            ranks,
            signature,
            None if scale_lr == "advised" else factor,
        ),
        PlanLoader(reader, plan, cursor, module.recorder, ranks, part_units),
    )
