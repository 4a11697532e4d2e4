"""Puts a model, an optimizer and a dataset under one plan."""

import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import Dataset

from noiseplan.gradients.validation import check_layers
from noiseplan.privacy import checks
from noiseplan.privacy.plan import Plan
from noiseplan.training.arguments import NOISE_MEMORY, check_plan, check_unit
from noiseplan.training.batches.cursor import Cursor
from noiseplan.training.batches.loader import PlanLoader
from noiseplan.training.batches.reading import Reader
from noiseplan.training.batches.sampler import Sampler
from noiseplan.training.batches.units import Units, unit_of, units_within
from noiseplan.training.clipping import Clipper, Clipping
from noiseplan.training.masks import Masks
from noiseplan.training.module import PlanModule
from noiseplan.training.noise.randomness import Randomness
from noiseplan.training.noise.stream import NoiseStream
from noiseplan.training.optimizer import PlanOptimizer
from noiseplan.training.ranks import unwrap
from noiseplan.training.rates import ScaleLr, is_advised, rate_factor
from noiseplan.training.recorder import Recorder
from noiseplan.training.several import Optimizers
from noiseplan.training.shaping import input_scale_for, shaper_for
from noiseplan.training.state.signature import Signature
from noiseplan.training.validation import dataset_length, trained_parameters


def make_private(
    plan: Plan,
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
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
        optimizer: A torch optimizer over all the model's trainable parameters, or a list of several that
            share them out. One optimizer is returned, which steps them all.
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
        collate_fn: As in DataLoader. It is also run on each record alone, and the model gets those rows.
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
    check_unit(plan, unit_of(dataset)[0])
    part_units = None
    if max_physical_batch_size is not None:
        part_units = units_within(checks.count("max_physical_batch_size", max_physical_batch_size), dataset)
    randomness = Randomness.create(secure=secure, insecure_seed=insecure_seed)
    records = dataset_length(dataset)
    model, ranks = unwrap(model)
    reader = Reader(
        dataset,
        collate_fn,
        model,
        randomness,
        num_workers=num_workers,
        pin_memory=pin_memory,
        persistent_workers=persistent_workers,
        prefetch_factor=prefetch_factor,
        timeout=timeout,
        worker_init_fn=worker_init_fn,
        multiprocessing_context=multiprocessing_context,
    )
    check_layers(model)
    if isinstance(optimizer, Sequence):
        optimizer = Optimizers(optimizer)
    parameters = trained_parameters(model, optimizer)
    signature = cache(partial(Signature.of, dataset))  # read only for several ranks or a checkpoint
    randomness = ranks.agree(randomness, plan, records, parameters, signature)

    cursor = Cursor(Sampler(plan, records, randomness))
    clipper = Clipper(plan, clipping, parameters, Masks(model), shaper_for(plan, model, parameters))
    factor = rate_factor(plan, optimizer, scale_lr)
    if is_advised(plan, optimizer, factor):
        clipper.input_scale = input_scale_for(plan, model, parameters)
    noise = NoiseStream(plan, parameters, randomness, noise_memory)
    usual_records = min(-(-plan.sampling.batch_size // ranks.count), part_units or sys.maxsize)
    recorder = Recorder(model, parameters, plan, randomness, ranks.rank, int(usual_records))
    # Only now, when nothing is left to refuse, is the user's model changed.
    module = PlanModule(model, plan.loss_reduction, recorder)
    return (
        module,
        PlanOptimizer(
            optimizer,
            plan,
            recorder,
            cursor,
            clipper,
            noise,
            ranks,
            signature,
            None if scale_lr == "advised" else factor,
        ),
        PlanLoader(reader, plan, cursor, recorder, ranks, part_units),
    )
