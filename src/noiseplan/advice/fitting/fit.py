"""`fit`: a private model in one call."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from noiseplan.advice.fitting.checkpoints import checkpoints, with_repeats
from noiseplan.advice.fitting.given import Given
from noiseplan.advice.fitting.settings import Settings
from noiseplan.advice.running.checks import check_one_process, check_options
from noiseplan.advice.running.folder import PLAN, Folder, run_folder
from noiseplan.arguments import Count, Positive, UserPath, validated
from noiseplan.descriptions.length import Steps
from noiseplan.options import Options
from noiseplan.privacy.budget import Budget
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.sampling import FixedOrder, Poisson
from noiseplan.progress import Meter, meter
from noiseplan.tables.columns import Missing
from noiseplan.tables.records import as_dataset
from noiseplan.training.checks.validation import dataset_length
from noiseplan.training.optimizer import PlanOptimizer


@validated("dataset")
def fit(
    model: nn.Module,
    dataset: Any,
    loss: Callable[..., Tensor] | None = None,
    *,
    epsilon: Positive,
    delta: Positive,
    standardise: bool | None = None,
    missing: Missing = "refuse",
    sampling: Poisson | FixedOrder | None = None,
    batch_size: Count | None = None,
    epochs: Steps | None = None,
    clip: Positive | None = None,
    optimizer: Optimizer | None = None,
    scheduler: LRScheduler | None = None,
    learning_rate: Positive | Literal["advised"] | None = None,
    plan: Plan | None = None,
    folder: UserPath | None = None,
    options: Options | None = None,
    progress: bool = True,
    **training: Any,
) -> Plan:
    """Trains `model` privately, in place, and returns the plan. Its certificate covers every reading.

    It chooses whatever is not given, and `plan.notes.verdict` says what it chose. The model is left in eval
    mode. `len(dataset)` is taken as public, unless `sampling` or `plan` states a count in its place.

    >>> ages, model = torch.linspace(20, 80, 2_000)[:, None], nn.Linear(1, 1)
    >>> plan = fit(model, (ages, 1_000 * ages), nn.MSELoss(), epsilon=3, delta=1e-5, epochs=8, progress=False)
    >>> plan.epsilon <= 3, round(model(torch.tensor([60.0])).item(), -4)
    (True, 60000.0)

    Args:
        dataset: The private records, `Units` of them, or (inputs, targets) as two arrays or data frames.
        loss: `loss(outputs, targets)`. None means that the model returns its loss.
        epsilon, delta: The whole budget.
        standardise: Whether to standardise a table's columns and a regression's targets, privately. By
            default, wherever that can be done. Either way, the trained model takes and gives raw values.
        missing: What to do about a table's NaN or infinite input: "refuse" it, or use its column's "mean".
        sampling: `Poisson` or `FixedOrder`, in place of `batch_size`.
        clip: The bound on a record's gradient. A clip that is given may bias a table's probabilities.
        optimizer: At the rate that suits uniform noise. A `scheduler` of it is stepped after each update.
        learning_rate: A rate that suits uniform noise, for the default optimizer. Or "advised", to replace
            the rate of your own. If none can be advised, `tune` finds one within the budget.
        plan: To train as it is, with the `optimizer` that it was designed for.
        folder: Keeps the run. Called again with it, `fit` goes on from where it stopped. Until the run
            ends, the folder is as secret as the data.
        options: As in `design`.
        progress: Shows the settings and a bar on stderr.
        training: Passed to `make_private`, such as `collate_fn` or `num_workers`.

    Raises:
        NoiseplanError: If arguments are wrong or contradict each other, or the folder holds another run.
    """
    check_options("fit", training)
    check_one_process("fit")
    given = Given(
        model=model,
        loss=loss,
        budget=Budget(epsilon=epsilon, delta=delta),
        standardise=standardise,
        missing=missing,
        sampling=sampling,
        batch_size=batch_size,
        epochs=epochs,
        clip=clip,
        optimizer=optimizer,
        scheduler=scheduler,
        learning_rate=learning_rate,
        plan=plan,
        options=options,
        training=training,
    )
    dataset_length(dataset := as_dataset(dataset))
    with run_folder(folder, dataset) as kept, meter(progress) as bar, torch.enable_grad():
        bar.stage("planning")
        settings = Settings(given, dataset, kept)
        private = _trained(settings, kept, bar)
        trained = with_repeats(settings.plan, private, settings.chosen.name)
        if kept.path:
            trained.save(kept.path / PLAN)
    return trained


def _trained(settings: Settings, folder: Folder, bar: Meter) -> PlanOptimizer:
    """However it ends, the model is left plain, and takes raw values."""
    columns, loop = settings.columns, None
    restore = columns and columns.ends.snapshot()
    try:
        settings.spend()
        surprise, loop = settings.surprise(), settings.loop()
        with checkpoints(folder, settings.recipe, loop.optimizer) as save_if_due:
            bar.say(settings.summary(settings.plan).replace("It trains", "Training", 1))
            if taken := loop.optimizer.steps_taken:
                bar.say(f"{folder.path} holds {taken:,} of these steps, and its weights are loaded.")
            bar.stage("training", settings.plan.steps - taken)
            for _ in surprise.steps(loop) if surprise else loop.steps():
                save_if_due()
                bar.advance(1)
        return loop.optimizer
    finally:
        if loop:
            loop.model.to_standard_module().eval().zero_grad()
        if columns and loop and loop.optimizer.steps_taken:
            columns.fold()
        elif restore:
            restore()
