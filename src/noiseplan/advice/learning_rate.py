"""The advised learning rate of a plan, and what its verdict says of the rate and the clip."""

import math
import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from noiseplan.advice.optimizer.closed_form import OptimizerAlone
from noiseplan.advice.optimizer.drift import USUAL_WIDTH, Drift
from noiseplan.allocate.response import Noise
from noiseplan.descriptions.problem import Problem
from noiseplan.privacy.notes import LayerRate
from noiseplan.privacy.plan import Plan

# Fitted to tuned runs, on inputs and targets of size 1: see docs/learning-rate.md.
TUNED_HARM, WIDTH_POWER = 0.19, -0.2
"""A tuned run has this `harm` if a unit of its first layer has the usual inputs, and less if it has more."""
REGRESSION_DISTURBANCE = 0.06
"""In place of that harm. Noise and overshooting add to its error, where they seldom change a class."""
FITTED_WIDTHS = 9, 1_000
ROUND_STRIDE_HARM = 0.08
"""In federated rounds on a model with hidden layers. Updates agree more than records' gradients do."""
ROUND_WIDTH, ROUND_WIDTH_POWER = 200, -0.75
"""Past this width a linear model's server rate falls faster, as few clients teach little of each input."""

FAR_FROM_ADVICE = 8.0
MOST_ADVISED_CLIP = 4.0
UNMODELLED = "the rule was not measured on this optimizer"
UNIT_TARGETS = (
    "The advised rate is for targets with a mean near 0 and a size of about 1. If yours are not, "
    "noiseplan.standardise or noiseplan.fit makes them so, privately."
)
WIDE_ROUNDS = (
    "With so many inputs that rate is only a rough guess, which cost up to 3 points in tests. Rehearse on "
    "public data if you can."
)
_SUPERSEDED = re.compile(
    r" ?(Train at \S+ times the learning rate: \S+ scale_lr=True\) does that\."
    r"|Warning: (Model \d+ of the list: )?The recipe's learning rate, .*|A study tested it at .*)"
)
"""What a verdict told the user to do about the rate. The last two come at its end."""
_APART = re.compile(r" It was designed for .*? compose gives the total\.")


class RateAdvice(NamedTuple):
    rate: float | None
    remarks: list[str]
    warning: str | None = None
    layers: tuple[LayerRate, ...] = ()


def fitted_rate(problem: Problem, noise: Noise, drift: Drift | None = None) -> float | None:
    """By the rule, whether or not there is evidence for it on such a recipe. `drift` is of another length."""
    if not ((drift := drift or problem.drift) and problem.starting_rate):
        return None
    if tolerances := problem.grounds().tolerances:
        return tolerances.rates(drift, noise)[0]
    motion, width = drift.undecayed.motion(noise), float(np.clip(problem.input_width(), *FITTED_WIDTHS))
    tuned, harm = TUNED_HARM, motion.harm
    if problem.privacy_unit == "client":
        if problem.grounds().has_hidden_layers:
            harm = math.hypot(motion.drift, ROUND_STRIDE_HARM * motion.stride)
        else:
            harm /= max(1, width / ROUND_WIDTH) ** ROUND_WIDTH_POWER
        rates = OptimizerAlone(drift.groups).rates()
        harm *= float(1 + rates[-1] / rates.max())  # Rounds are few, so a rate that never falls is halved.
    elif problem.is_regression:
        tuned, harm = REGRESSION_DISTURBANCE, motion.disturbance
    tuned *= (width / USUAL_WIDTH) ** WIDTH_POWER
    return tuned / harm * problem.starting_rate if 0 < harm < np.inf else None


def advise_rate(problems: list[Problem], noise: Noise, lr_scale: float) -> RateAdvice:
    """For several models, the lowest of their rates, since too high a rate costs more than too low."""
    if not any(problem.drift or problem.why_unmodelled for problem in problems):  # A Linear has no optimizer.
        return RateAdvice(None, [])
    reasons = (UNMODELLED if each.why_unmodelled else each.grounds().refusal for each in problems)
    reason = next(filter(None, reasons), None)
    if not reason and problems[1:] and any(each.grounds().tolerances for each in problems):
        reason = "rates by layer suit one pretrained model, and not a list"
    rates = [] if reason else [fitted_rate(problem, noise) or 0 for problem in problems]
    if not min(rates, default=0):
        reason = reason or "the optimizer's steps have no finite size"
        remedy = " noiseplan.tune finds one within the budget." * (problems[0].privacy_unit != "client")
        return RateAdvice(None, [f"No learning rate is advised, since {reason}.{remedy}"])
    rate, first = float(f"{min(rates):.3g}"), problems[0]
    remarks = [UNIT_TARGETS] if any(problem.is_regression for problem in problems) else []
    layers: tuple[LayerRate, ...] = ()
    if (tolerances := first.grounds().tolerances) and first.drift:
        layers = tolerances.rates(first.drift, noise)[1]
        remarks.append(
            'For this pretrained model, scale_lr="advised" gives each layer its own rate. No rate was tried: '
            "they come from how far each layer's noise moves the features of made-up inputs."
            + f" They suit a clip of {tolerances.clip:g}."
            * (first.clip != tolerances.clip)
        )
    if first.clip > MOST_ADVISED_CLIP and not tolerances:
        remarks.append(
            f"The advised rate assumes that most gradients are clipped, which a clip of {first.clip:g} may "
            "not do. Unless you tuned it, use a clip of 1."
        )
    if first.clip_quantile:  # Another rate is in the updates' own units, so the two cannot be compared.
        remarks.append(f'With no tuned server rate, run PlanStrategy(..., scale_lr="advised"), at {rate:g}.')
        return RateAdvice(rate, remarks + [WIDE_ROUNDS] * (first.input_width() > ROUND_WIDTH))
    ratio = first.starting_rate * lr_scale / rate
    if 1 / FAR_FROM_ADVICE < ratio < FAR_FROM_ADVICE or first.starting_rate == rate:
        return RateAdvice(rate, remarks, None, layers)
    warning = (
        f"The recipe's learning rate, {first.starting_rate:g}{f' times {lr_scale:g}' * (lr_scale != 1)}, is "
        f"{max(ratio, 1 / ratio):,.0f} times {'higher' if ratio > 1 else 'lower'} than the advised {rate:g}. "
        'Unless you tuned it for this budget, train with make_private(..., scale_lr="advised")'
        f"{' in place of scale_lr=True' * (lr_scale != 1)}."
    )
    return RateAdvice(rate, remarks, warning, layers)


def advised_rates(plan: Plan) -> str:
    """In a few words, for a plan that has a `learning_rate`."""
    rate, factors = plan.learning_rate or 0, [layer.factor for layer in plan.layer_rates]
    if not factors:
        return f"a rate of {rate:g}"
    return f"rates by layer, from {rate * min(factors):.2g} to {rate * max(factors):.2g}"


def scale_instruction(lr_scale: float, privacy_unit: str) -> str:
    runner = "PlanStrategy" if privacy_unit == "client" else "make_private"
    return f"Train at {lr_scale:g} times the learning rate: {runner}(..., scale_lr=True) does that."


def reworded(plan: Plan, opening: str, *outdated: str, rate_is_set: bool = False) -> Plan:
    """For a plan that now carries what it was designed to follow. `outdated` sentences leave its verdict."""
    verdict = _APART.sub("", _SUPERSEDED.sub("", plan.notes.verdict) if rate_is_set else plan.notes.verdict)
    for sentence in outdated:
        verdict = verdict.replace(f" {sentence}", "")
    return replace(plan, notes=plan.notes.model_copy(update={"verdict": f"{opening} {verdict}"}))


def at_tested_rate(plan: Plan, lr_scale: float, recipe_rate: float) -> Plan:
    """The same run, with the factor on `recipe_rate` at which a study ran it.

    That rate never becomes `learning_rate`: training there rescales the first layer, and the study did not.
    """
    advised, remarks = plan.learning_rate, [f"A study tested it at {lr_scale:g} times the recipe's rate."]
    if lr_scale != 1:
        remarks.append(scale_instruction(lr_scale, plan.privacy_unit))
    if advised and lr_scale != 1 and math.isclose(advised, recipe_rate, rel_tol=1e-6):
        remarks.append(f"This takes the place of the advised rate, {advised:g}.")
        advised = None
    elif lr_scale == plan.lr_scale:
        return plan
    verdict = " ".join([_SUPERSEDED.sub("", plan.notes.verdict), *remarks]).lstrip()
    notes = plan.notes.model_copy(update={"verdict": verdict})
    layers = plan.layer_rates if advised else ()
    return replace(plan, lr_scale=lr_scale, learning_rate=advised, layer_rates=layers, notes=notes)
