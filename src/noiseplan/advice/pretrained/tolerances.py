"""How much drift each trained parameter of a pretrained model bears. docs/learning-rate.md has the rule."""

import math
from dataclasses import dataclass, replace
from statistics import median
from typing import Any, NamedTuple

from torch import Tensor, nn

from noiseplan.advice.optimizer.drift import Drift
from noiseplan.advice.pretrained.body import pretrained_layers
from noiseplan.advice.pretrained.measuring import measure
from noiseplan.allocate.response import Noise
from noiseplan.errors import MODEL_FAILURES
from noiseplan.gradients.operations import is_shard
from noiseplan.privacy.notes import LayerRate

# Chosen on the FITTED tasks of benchmarks/accuracy/fine_tuning/tasks.py.
CHANGE_UNDER_A_HEAD, CHANGE_WITH_NO_HEAD = 0.85, 0.28
"""How far the body's drift may move its features, in roots of `Measured`'s unit. A new head can follow."""
USUAL_SIGNAL, SIGNAL_POWER = 1_500, 0.3
"""Past this ratio of a run's reach to its drift, the body's change falls with this power of the ratio."""
HEAD_DRIFT = 0.055
"""On inputs of size 1."""
LORA_A_DRIFT = 2.0
"""In sizes of its own entries, or in drifts of B if that is less: A's gradient is as small as B is."""
SETTLING_ROUNDS = 20
OUTLYING = 4.0
"""No entry of the body may move the features more than this many times as far as a typical one does."""
LEAST_CLIP = 0.1
"""Below nearly every record's gradient, as the rule assumes, even where only a few adapters train."""
CUT_ERROR = 0.3
"""A head's gradient is its error times its input. Smaller errors are not clipped, and so count for less."""


class Tolerance(NamedTuple):
    name: str
    size: int
    drift: float
    is_body: bool


@dataclass(frozen=True)
class Tolerances:
    layers: list[Tolerance]
    typical: float
    """The body's median drift."""
    clip: float
    """That suits the model, for a caller that chooses the clip too."""

    def rates(self, run: Drift, noise: Noise) -> tuple[float | None, tuple[LayerRate, ...]]:
        """The body's typical rate, and each layer's factor on it."""
        moving = [group for group in run.undecayed.groups if group.starting_rate]
        at_unit_rate = [replace(group, rate=group.rate / group.starting_rate) for group in moving]
        motion = replace(run, groups=at_unit_rate).motion(noise)
        if not (0 < motion.harm < math.inf and motion.reach):
            return None, ()
        # With less noise the gradients carry the body further at any drift, so it needs less.
        caution = min(1.0, (USUAL_SIGNAL * motion.drift / motion.reach) ** SIGNAL_POWER)
        typical = caution * self.typical
        return typical / motion.harm, tuple(
            LayerRate(name=name, size=size, factor=_coarse(drift / (self.typical if is_body else typical)))
            for name, size, drift, is_body in self.layers
        )


def tolerances_of(model: nn.Module, transformer: Any, trained: list[Tensor]) -> Tolerances | str:
    """Or the end of a sentence that starts "No learning rate is advised, since"."""
    if any(is_shard(each) or each.is_meta for each in model.parameters()):
        return "the pretrained weights are sharded or not loaded, and so cannot be measured"
    own = set(trained)
    names: dict[Tensor, str] = {each: name for name, each in model.named_parameters() if each in own}
    linear = {name: x for name, x in model.named_modules() if isinstance(x, nn.Linear) and x.weight in own}
    pretrained = pretrained_layers(model, list(linear))
    fresh: list[nn.Module] = [layer for name, layer in linear.items() if name not in pretrained]
    try:
        measured = measure(model, transformer, trained, fresh)
    except MODEL_FAILURES as error:
        return f"the pretrained model fails on made-up inputs ({type(error).__name__})"
    if measured is None:
        return "the rule for pretrained models was measured on texts and images"
    sizes = {x: size for x, size in measured.input_sizes.items() if x.weight not in measured.sensitivities}
    # Every layer of the head goes by what the first one reads.
    first, size = next(iter(sizes.items()), (None, 0.0))
    head = {each: HEAD_DRIFT / (size or math.nan) for layer in sizes for each in layer.parameters()}
    starts = {
        each: _size(each) for each, name in names.items() if "lora_A" in name or "lora_embedding_B" in name
    }
    body = {each: value for each, value in measured.sensitivities.items() if value and each not in starts}
    if not body or not all(0 < x < math.inf for x in (*body.values(), *head.values(), *starts.values())):
        return "the trained parameters have no finite effect on the pretrained model's features"
    change, start = CHANGE_UNDER_A_HEAD if head else CHANGE_WITH_NO_HEAD, median(starts.values() or [1.0])
    typical = math.inf
    for _ in range(SETTLING_ROUNDS):  # A's drift adds to what B reads, and B's drift limits A's.
        drifts = _body_drifts(body, names, change, LORA_A_DRIFT * min(1, typical / start))
        typical = median(drifts.values())
    others = head | {each: LORA_A_DRIFT * min(size, typical) for each, size in starts.items()}
    drifts |= others
    layers = [
        Tolerance(name, x.numel(), drifts.get(x, typical), x not in others) for x, name in names.items()
    ]
    clip = CUT_ERROR * size * math.sqrt(first.get_parameter("weight").shape[1]) if first else 0.0
    return Tolerances(layers, typical, float(f"{max(LEAST_CLIP, clip):.1g}"))


def _body_drifts(
    sensitivities: dict[Tensor, float], names: dict[Tensor, str], change: float, growth_of_a: float
) -> dict[Tensor, float]:
    """Together they change the features by `change`.

    Only outlying layers follow the square-root rule. Among the rest, the more sensitive have more to learn.
    """
    by_entry = {each: value / each.numel() for each, value in sensitivities.items()}
    typical = median(by_entry.values())
    shares = {each: min(1.0, OUTLYING * math.sqrt(typical / x)) for each, x in by_entry.items()}
    growth = {each: 1 + growth_of_a**2 * ("lora_B" in names[each]) for each in shares}
    total = sum(sensitivities[each] * growth[each] * shares[each] ** 2 for each in shares)
    return {each: change * share / math.sqrt(total) for each, share in shares.items()}


def _size(parameter: Tensor) -> float:
    return float(parameter.detach().float().square().mean().sqrt())


def _coarse(factor: float) -> float:
    """The nearest power of the square root of 2. Each distinct rate costs the optimizer a pass."""
    return float(f"{2 ** (round(2 * math.log2(factor)) / 2):.3g}")
