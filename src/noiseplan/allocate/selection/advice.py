"""The learning rate that a plan needs, as far as the optimizer alone can tell."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from noiseplan.allocate.response import Candidate, Noise

CLOSED_FORM_GAIN = 0.1
"""The least predicted saving that is acted on without a simulation."""
MOST_ADDED_DECAY = 0.5
"""Decoupled weight decay that a higher rate may add, as `rate * weight_decay` summed over the run."""
TOLERATED_SLOWDOWN = 1.25
"""How much slower than under uniform noise a model may learn, at a rate that it shares with others."""


@dataclass(frozen=True)
class Advice:
    """A plan's noise against uniform noise. The defaults say that the two are alike."""

    lr_scale: float = 1.0
    slowdown: float = 1.0
    """The part of `lr_scale` that only restores the speed of learning: Adam and RMSprop divide by noise."""
    is_futile: bool = False
    """At the same speed of learning, the run is disturbed about as much as by uniform noise, or more."""
    added_decay: float = 0.0
    """AdamW multiplies its decay by the rate, so making up for the slowdown adds this much over the run."""

    @property
    def obstacle(self) -> str | None:
        """Why no rate lets the plan show its gain, with the remedy."""
        if self.is_futile:
            return (
                "That saving is unlikely to raise accuracy: the plan's noise is larger in single steps, and "
                "this optimizer would be disturbed no less. Momentum or public data may find a gain."
            )
        if self.added_decay > MOST_ADDED_DECAY:
            return (
                f"The plan needs {self.lr_scale:g} times the learning rate, which strengthens decoupled "
                f"weight decay enough to cost accuracy, unless you divide weight_decay by "
                f"{rounded(self.slowdown):g}."
            )
        if self.slowdown > TOLERATED_SLOWDOWN * max(1, self.lr_scale):
            return (
                f"One model needs at least {rounded(self.slowdown):g} times its learning rate and another "
                f"only {self.lr_scale:g} times, so design a plan for each."
            )
        return None


Adviser = Callable[[Noise], Advice]


def advised(choice: Candidate, advice: Advice) -> Candidate:
    """The choice at the advised rate, with a word on any obstacle."""
    verdict = f"{choice.verdict} {advice.obstacle}" if advice.obstacle else choice.verdict
    return replace(choice.at_rate(advice.lr_scale), verdict=verdict)


def shared_advice(advices: Sequence[Advice]) -> Advice:
    """For one plan on several models: the lowest rate, since too high a rate costs more than too low."""
    if not advices:
        return Advice()
    return Advice(
        min(advice.lr_scale for advice in advices),
        max(advice.slowdown for advice in advices),
        any(advice.is_futile for advice in advices),
        max(advice.added_decay for advice in advices),
    )


def rounded(scale: float) -> float:
    return float(f"{scale:.2g}")
