"""How much drift each trained parameter of a pretrained model bears. docs/learning-rate.md has the rule."""

import math
from dataclasses import dataclass
from statistics import median
from typing import Any

from torch import Tensor, nn

from noiseplan.gradients.operations import is_shard
from noiseplan.models.pretrained.body import pretrained_layers
from noiseplan.models.pretrained.measuring import Measured, measure
from noiseplan.privacy.notes import LayerRate
from noiseplan.simulate.network.trials import MODEL_FAILURES

# Chosen on the fitted tasks of benchmarks/accuracy/fine_tuning.
CHANGE_UNDER_A_HEAD, CHANGE_WITH_NO_HEAD = 0.6, 0.3
"""What the body's drift may do to its features, as a part of their spread. A new head can follow them."""
HEAD_DRIFT = 0.04
"""On inputs of size 1."""
LORA_A_DRIFT = 1.0
"""In sizes of its own entries."""
SENSITIVITY_POWER = 0.5
MOST_FACTOR = 4.0
"""Made-up inputs may miss what real ones stir, so no layer gets more than this times the typical drift."""
FINE_TUNING_CLIP = 0.1
"""Below nearly every record's gradient, as the rule assumes, even where only a few adapters train."""


@dataclass(frozen=True)
class Tolerances:
    drift: float
    """Of a typical parameter of the body."""
    layers: tuple[LayerRate, ...]


def tolerances_of(model: nn.Module, transformer: Any, trained: list[Tensor]) -> Tolerances | str:
    """Or the end of a sentence that starts "No learning rate is advised, since"."""
    if any(is_shard(each) or each.is_meta for each in model.parameters()):
        return "the pretrained weights are sharded or not loaded, and so cannot be measured"
    own = set(trained)
    names = {parameter: name for name, parameter in model.named_parameters() if parameter in own}
    linear = {name: x for name, x in model.named_modules() if isinstance(x, nn.Linear) and x.weight in own}
    pretrained = pretrained_layers(model, list(linear))
    fresh: list[nn.Module] = [layer for name, layer in linear.items() if name not in pretrained]
    try:
        measured = measure(model, transformer, trained, fresh)
    except MODEL_FAILURES as error:
        return f"the pretrained model fails on made-up inputs ({type(error).__name__})"
    if measured is None:
        return "the rule for pretrained models was measured on texts and images"
    head = _head_drifts(measured)
    starts = {
        each: _size(each) for each, name in names.items() if "lora_A" in name or "lora_embedding_B" in name
    }
    body = {each: value for each, value in measured.sensitivities.items() if value and each not in starts}
    if not body or not all(0 < x < math.inf for x in (*body.values(), *head.values(), *starts.values())):
        return "the trained parameters have no finite effect on the pretrained model's features"
    drifts = _body_drifts(body, names, CHANGE_UNDER_A_HEAD if head else CHANGE_WITH_NO_HEAD)
    typical = median(drifts.values())
    drifts |= head | {each: LORA_A_DRIFT * size for each, size in starts.items()}
    layers = (
        LayerRate(name=name, size=each.numel(), factor=_coarse(drifts.get(each, typical) / typical))
        for each, name in names.items()
    )
    return Tolerances(typical, tuple(layers))


def _head_drifts(measured: Measured) -> dict[Tensor, float]:
    """Every layer of the head goes by what the first one reads."""
    sizes = {x: size for x, size in measured.input_sizes.items() if x.weight not in measured.sensitivities}
    drift = HEAD_DRIFT / (next(iter(sizes.values()), 0) or math.nan)
    return {parameter: drift for layer in sizes for parameter in layer.parameters()}


def _body_drifts(
    sensitivities: dict[Tensor, float], names: dict[Tensor, str], change: float
) -> dict[Tensor, float]:
    """The square-root rule, scaled so that all the layers together change the features by `change`."""
    by_entry = {each: value / each.numel() for each, value in sensitivities.items()}
    typical = median(by_entry.values())
    shape = {each: min(MOST_FACTOR, (typical / x) ** SENSITIVITY_POWER) for each, x in by_entry.items()}
    # A's drift adds to what each B reads.
    growth = {each: 1 + LORA_A_DRIFT**2 * ("lora_B" in names[each]) for each in shape}
    total = sum(sensitivities[each] * growth[each] * shape[each] ** 2 for each in shape)
    return {each: change * factor / math.sqrt(total) for each, factor in shape.items()}


def _size(parameter: Tensor) -> float:
    return float(parameter.detach().float().square().mean().sqrt())


def _coarse(factor: float) -> float:
    """The nearest power of the square root of 2. Each distinct rate costs the optimizer a pass."""
    return float(f"{2 ** (round(2 * math.log2(factor)) / 2):.3g}")
