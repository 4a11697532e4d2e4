"""Puts a model, an optimizer and a dataset under one plan."""

import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from multiprocessing.context import BaseContext
from typing import Annotated, Any, Literal

from pydantic import Field
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import Dataset

from noiseplan.arguments import Count, CountOrZero, Must, NonNegative, validated
from noiseplan.gradients.validation import check_layers
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.spent.progress import Progress
from noiseplan.training.batches.cursor import Cursor
from noiseplan.training.batches.reading import Reader
from noiseplan.training.batches.sampler import Sampler
from noiseplan.training.batches.signature import Signature
from noiseplan.training.batches.units import Units, unit_of, units_within
from noiseplan.training.checks.arguments import NOISE_MEMORY, check_plan, check_unit
from noiseplan.training.checks.soundness import check_starting_weights
from noiseplan.training.checks.validation import dataset_length, trained_parameters
from noiseplan.training.clipping import Clipper, Clipping
from noiseplan.training.loader import PlanLoader
from noiseplan.training.loop.sizes import SizeWatch
from noiseplan.training.module import PlanModule
from noiseplan.training.noise.randomness import Randomness
from noiseplan.training.noise.stream import NoiseStream
from noiseplan.training.optimizer import PlanOptimizer
from noiseplan.training.ranks import Ranks, unwrap
from noiseplan.training.rates import RateFactor, ScaleLr, is_advised, layer_factors, rate_factor
from noiseplan.training.recorder import Recorder
from noiseplan.training.several import Optimizers
from noiseplan.training.state.saving import RunState

Workers = Annotated[int, Field(ge=0, le=4096), Must("an integer from 0 to 4,096")]


@validated("plan", "optimizer", "dataset")
def make_private(
    plan: Plan,
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    dataset: Dataset[Any] | Units,
    *,
    scale_lr: ScaleLr = False,
    clipping: Clipping = "flat",
    max_physical_batch_size: Count | None = None,
    noise_memory: CountOrZero = NOISE_MEMORY,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    num_workers: Workers = 0,
    pin_memory: bool = False,
    persistent_workers: bool = False,
    prefetch_factor: Count | None = None,
    timeout: NonNegative = 0,
    worker_init_fn: Callable[[int], None] | None = None,
    multiprocessing_context: Literal["fork", "forkserver", "spawn"] | BaseContext | None = None,
    secure: bool = False,
    insecure_seed: int | None = None,
) -> tuple[PlanModule, PlanOptimizer, PlanLoader]:
    """Returns the model, optimizer and loader that train with exactly the plan's clipping, noise and batches.

    For each batch of the loader, call `backward()` on its loss and then `optimizer.step()`. Whatever would
    depart from the certificate raises NoiseplanError before any update.

    Args:
        plan: From `design` or `Plan.load`.
        model: Trained in place. For several processes, wrap it in DistributedDataParallel or apply
            `fully_shard` first, unless Lightning runs them.
        optimizer: A torch optimizer over all the model's trainable parameters, or a list of several that
            share them out. One optimizer is returned, which steps them all.
        dataset: The private records, with a length and indices, or `Units` of them. Every process passes all.
        scale_lr: Multiplies the learning rate by `plan.lr_scale` inside each update, whatever scheduler sets
            it. Give the optimizer the rate that suits uniform noise. With "advised", the run is at
            `plan.learning_rate` and any `plan.layer_rates`, whatever rate the optimizer has.
        clipping: "flat" and "ghost" are the same, and bound each record's whole gradient. "per-layer" gives
            each of K parameter tensors the bound clip / sqrt(K).
        max_physical_batch_size: Splits each batch into a number of parts that the plan alone decides. The
            loader yields them, and the last part's `step()` updates the model.
        noise_memory: The most bytes that a correlated plan's noise history may take in one process.
        collate_fn: As in DataLoader. It is also run on each record alone, and the model gets those rows.
        num_workers, pin_memory, persistent_workers, prefetch_factor, timeout, worker_init_fn,
            multiprocessing_context: As in DataLoader.
        secure: Hardens the generator, which is cryptographic anyway, at some cost in time.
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
    check_unit(plan.privacy_unit, unit_of(dataset)[0])
    part_units = max_physical_batch_size and units_within(max_physical_batch_size, dataset)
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
    factor = rate_factor(plan, optimizer, scale_lr)
    applied = RateFactor(None if scale_lr == "advised" else factor)
    is_at_advice = is_advised(plan, optimizer, factor)
    if plan.layer_rates and (scale_lr == "advised" or is_at_advice):
        applied.planned = layer_factors(plan, model, optimizer)
    signature = cache(partial(Signature.of, dataset))  # read only for several ranks or a checkpoint

    def agree(ranks: Ranks) -> None:
        ranks.agree(randomness, plan, records, parameters, signature, bool(applied.planned))

    agree(ranks)
    cursor = Cursor(Sampler(plan, records, randomness))
    clipper = Clipper(plan, clipping, model, parameters, scales_inputs=is_at_advice and not plan.layer_rates)
    spans = clipper.shards.spans if clipper.shards else None
    noise = NoiseStream(plan, parameters, randomness, noise_memory, spans)
    usual_records = min(-(-plan.sampling.batch_size // ranks.count), part_units or sys.maxsize)
    recorder = Recorder(model, clipper, plan, randomness, ranks.rank, int(usual_records))
    recorder.progress = progress = Progress(plan, randomness.attempt, is_seeded=randomness.is_seeded)
    if plan.sampling.size_is_secret:
        recorder.size_watch = SizeWatch(progress, model)
    run = RunState(progress, cursor, clipper, noise, applied, signature)
    check_starting_weights(model, parameters)
    # Only now, when nothing is left to refuse, is the user's model changed.
    return (
        PlanModule(model, plan.loss_reduction, recorder),
        PlanOptimizer(optimizer, recorder, ranks, run),
        PlanLoader(reader, run, recorder, ranks, part_units, agree),
    )
