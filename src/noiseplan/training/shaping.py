"""Sets up a run's geometry and input scale, and carries what they have learned through a checkpoint."""

import math
import warnings
from typing import Any

from torch import Tensor, nn

from noiseplan.geometry.blocks import blocks_of
from noiseplan.geometry.input_scale import InputScale
from noiseplan.geometry.whitener import Whitener
from noiseplan.geometry.whitening import Whitening
from noiseplan.privacy.plan import Plan
from noiseplan.training.noise.stream import working_dtype
from noiseplan.training.sharding.shards import local
from noiseplan.training.state.saved_run import damaged


def whitening_for(
    plan: Plan, model: nn.Module, parameters: list[Tensor], like: Tensor | None = None
) -> Whitening | None:
    """It keeps its state beside the parameters, or with the type and device of `like`."""
    if plan.geometry is None:
        return None
    if Whitening.fits(plan.geometry, blocks := blocks_of(model, parameters)):
        if like is None:
            like = local(parameters[0]).new_zeros(0, dtype=working_dtype(parameters))
        return Whitening(plan.geometry, blocks, like)
    warnings.warn(
        "The plan's geometry was designed for other layers than this model trains, so the run goes without "
        "it. The certificate holds. To get the gain, design a plan for this model.",
        stacklevel=4,
    )
    return None


def input_scale_for(plan: Plan, model: nn.Module, parameters: list[Tensor]) -> InputScale | None:
    """For the first trained Linear or convolution layer."""
    if not (blocks := blocks_of(model, parameters)):
        return None
    deviation = float(plan.noise_multipliers[0]) / plan.sampling.batch_size
    return InputScale.planned(blocks[0], parameters[blocks[0].weight], deviation)


def saved_whiteners(whitening: Whitening | None) -> list[dict[str, Any]]:
    return [
        {
            name: value.to("cpu", copy=True) if isinstance(value, Tensor) else value
            for name, value in vars(each).items()
        }
        for each in (whitening.whiteners if whitening else [])
    ]


def read_whiteners(whitening: Whitening | None, saved: list[dict[str, Any]]) -> list[Whitener]:
    fresh = whitening.whiteners if whitening else []
    try:
        return [_read(own, entry) for own, entry in zip(fresh, saved, strict=True)]
    except (LookupError, TypeError, ValueError, RuntimeError, AttributeError) as error:
        raise damaged("its geometry does not fit the plan and the model") from error


def _read(own: Whitener, entry: dict[str, Any]) -> Whitener:
    tensors: dict[str, Any] = {
        name: entry[name].to(own.total, copy=True) for name, x in vars(own).items() if isinstance(x, Tensor)
    }
    numbers = [entry[name] for name, x in vars(own).items() if isinstance(x, float)]
    found = Whitener(**entry | tensors)
    if not all(x.isfinite().all() for x in tensors.values()) or not all(0 <= x < math.inf for x in numbers):
        raise ValueError("out of range")
    paths, width, count = *own.directions.shape[:2], found.directions.shape[-1]
    learned = {"directions": (paths, width, count), "shrinks": (paths, 1, count)}
    if (found.probes is None) != (own.probes is None) or any(
        x.shape != learned.get(name, getattr(own, name).shape) for name, x in tensors.items()
    ):
        raise ValueError("another shape")
    return found
