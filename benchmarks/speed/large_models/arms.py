"""The ways to take a step: plainly, with noiseplan, and with each peer."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from opacus import PrivacyEngine
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

import noiseplan as npl
from benchmarks.speed.large_models.rows import Batch, Row
from noiseplan.integrations.opacus import make_private
from noiseplan.privacy.geometry import Direction, Geometry

PLAIN, OURS, EARLY, OPAKE = "plain", "noiseplan", "noiseplan-early", "opake"
OWN = PLAIN, OURS, EARLY
CLIP = 1.0
DIRECTIONS = 8
"""That a geometry is taken to have learned in each layer. Their number has little effect on the cost."""


@dataclass(frozen=True)
class Setup:
    row: Row
    device: torch.device
    parts: int = 1
    """How many micro-batches a peer makes of a batch."""
    compiles: bool = False
    check_weight: float | None = None
    """For the clipping check, which runs in float32 under a fixed seed: the factor on the loss."""

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.check_weight is None)

    def weighted(self, loss: Tensor) -> Tensor:
        return loss if self.check_weight is None else self.check_weight * loss


@dataclass(frozen=True)
class Training:
    loader: Iterable[Batch]
    step: Callable[[Batch], None]
    """Leaves the gradient that it applied in `.grad`."""
    facts: dict = field(default_factory=dict)

    def batches(self, device: torch.device) -> Iterator[Batch]:
        for batch in self.loader:
            yield {name: values.to(device) for name, values in batch.items()}


def adamw(model: nn.Module) -> torch.optim.AdamW:
    """In the form that is the default on a GPU."""
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5, foreach=True)


def usual_step(setup: Setup, model: nn.Module, optimizer: torch.optim.Optimizer, batch: Batch) -> None:
    optimizer.zero_grad()
    with setup.autocast():
        loss = setup.weighted(model(**batch).loss)
    loss.backward()
    optimizer.step()


def plain(setup: Setup, model: nn.Module, data: Dataset) -> Training:
    model = torch.compile(model) if setup.compiles else model
    return Training(DataLoader(data, setup.row.batch_size), partial(usual_step, setup, model, adamw(model)))


def under_way(geometry: Geometry, is_early: bool) -> Geometry:
    """As it stands in mid-run, since random tokens would teach it nothing, and its steps would be too cheap.

    Early steps also measure the inputs' moments. The few that then refresh the directions are left out.
    """

    def directions(width: int) -> tuple[Direction, ...]:
        axes = np.eye(min(DIRECTIONS, width - 1), width).tolist()
        return tuple(Direction(strength=0.5 / DIRECTIONS, vector=axis) for axis in axes)

    layers = tuple(layer.model_copy(update={"known": directions(layer.width)}) for layer in geometry.layers)
    shares = geometry.shares if is_early else ()
    return geometry.model_copy(update={"layers": layers, "shares": shares, "refreshes": ()})


def noiseplan(setup: Setup, model: nn.Module, data: Dataset, *, is_early: bool = False) -> Training:
    optimizer, sampling = adamw(model), npl.FixedOrder(batch_size=setup.row.batch_size, records=len(data))
    recipe = npl.Recipe(model, None, optimizer, steps=setup.row.steps, clip=CLIP, sampling=sampling)
    budget = npl.Budget(epsilon=8, delta=1e-5)
    if setup.check_weight is None:
        plan, options = npl.design(recipe, budget), {}
    else:  # The loop that it is checked against knows no geometry.
        plan, options = npl.design(recipe, budget, "uniform"), {"insecure_seed": 0}
    note, early_steps = f"bands: {plan.bands}, no geometry", 0
    if geometry := plan.geometry:
        plan, early_steps = replace(plan, geometry=under_way(geometry, is_early)), len(geometry.shares)
        steps = f"steps 1 to {early_steps}" if is_early else f"steps {early_steps + 1} to {plan.steps}"
        note = f"bands: {plan.bands}, a geometry on {len(geometry.layers)} layers, {steps}"
    history = plan.correlation.memory * sum(p.nbytes for p in model.parameters() if p.requires_grad)
    model = torch.compile(model) if setup.compiles else model
    model, optimizer, loader = make_private(plan, model, optimizer, data, **options)
    facts = {"history": history, "note": note, "early_steps": early_steps}
    return Training(loader, partial(usual_step, setup, model, optimizer), facts)


class RecordLoss(nn.Module):
    """The model's own loss, for each record. Opacus's ghost mode switches `reduction` off to get them."""

    reduction = "mean"

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.setup = setup

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        counted = 1
        if self.setup.row.is_causal:  # Shifting the labels saves a copy of the logits.
            labels, counted = functional.pad(labels[:, 1:], (0, 1), value=-100), labels.shape[1] - 1
        each = functional.cross_entropy(logits.float().flatten(0, -2), labels.flatten(), reduction="none")
        losses = self.setup.weighted(each.view(len(labels), -1).sum(1) / counted)
        return losses if self.reduction == "none" else losses.mean()


def opacus(mode: str, setup: Setup, model: nn.Module, data: Dataset) -> Training:
    optimizer, loss = adamw(model), RecordLoss(setup)
    if mode == "fast":  # Two backward passes as in ghost mode, but each layer's gradients are written out.
        model = GradSampleModuleFastGradientClipping(model, max_grad_norm=CLIP, use_ghost_clipping=False)
    model, optimizer, *wrapped, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=optimizer,
        criterion=loss,
        data_loader=DataLoader(data, setup.row.batch_size),
        noise_multiplier=1.0,
        max_grad_norm=CLIP,
        poisson_sampling=False,
        grad_sample_mode="ghost" if mode == "fast" else mode,
    )
    criterion = wrapped[0] if wrapped else loss

    def step(batch: Batch) -> None:
        parts = zip(batch["input_ids"].chunk(setup.parts), batch["labels"].chunk(setup.parts), strict=True)
        for number, (tokens, labels) in enumerate(parts, 1):
            optimizer.zero_grad(set_to_none=True)
            # A table of positions needs a row for each record. Llama has no such table.
            positions = torch.arange(tokens.shape[1], device=tokens.device).repeat(len(tokens), 1)
            given = {} if model._module.config.model_type == "llama" else {"position_ids": positions}
            with setup.autocast():
                value = criterion(model(input_ids=tokens, **given).logits, labels)
            value.backward()
            del value  # Ghost mode keeps the graph in it.
            optimizer.signal_skip_step(number < setup.parts)
            optimizer.step()

    return Training(loader, step)


def opake(setup: Setup, model: nn.Module, data: Dataset) -> Training:
    from opake.dpsgd.clipping import clipped_grad
    from opake.dpsgd.noise import gaussian_noise
    from opake.functional import make_functional
    from opake.patches import apply_model_patches, apply_runtime_patches
    from opake.random import key

    # Its patches bring its kernels and switch dropout off, which it cannot map. It has none for BERT.
    if model.config.model_type == "bert":
        apply_runtime_patches()
        model.eval()
    else:
        apply_model_patches(model)
    optimizer, size = adamw(model), setup.row.batch_size
    call, trained, frozen = make_functional(model, disable_autograd_tracking=True, partition_trainable=True)
    # This allows its fused loss. Without CUDA it would select a slower one that no GPU runs.
    options = (
        {"loss_only": True} if setup.device.type == "cuda" and model.config.model_type == "llama" else {}
    )

    def loss(trained: Batch, tokens: Tensor, labels: Tensor) -> Tensor:
        outputs = call(trained | frozen, input_ids=tokens[None], labels=labels[None], **options)
        return setup.weighted(outputs.loss)

    part = size // setup.parts if setup.parts > 1 else None
    clipped, clip_state = clipped_grad(
        loss, clipping_norm=CLIP, batch_argnums=(1, 2), normalize_by=size, microbatch_size=part
    )
    noised, noise_state = gaussian_noise(noise_multiplier=1.0, key=key(0))

    def step(batch: Batch) -> None:
        nonlocal clip_state, noise_state
        optimizer.zero_grad()
        with setup.autocast():
            total, clip_state = clipped(trained, batch["input_ids"], batch["labels"], state=clip_state)
        total, noise_state = noised(total, noise_state)
        for name, gradient in total.pytree.items():
            model.get_parameter(name).grad = gradient
        optimizer.step()

    return Training(DataLoader(data, size), step, {"note": "no dropout"})


ARMS: dict[str, Callable[[Setup, nn.Module, Dataset], Training]] = {
    PLAIN: plain,
    OURS: noiseplan,
    EARLY: partial(noiseplan, is_early=True),
    **{f"opacus-{mode}": partial(opacus, mode) for mode in ("ghost", "fast", "hooks")},
    OPAKE: opake,
}
