"""Plans and certificates in plain words or as JSON, for the terminal and the report alike."""

from dataclasses import asdict
from decimal import ROUND_CEILING, Context
from typing import Any

from noiseplan.advice.learning_rate import advised_rates
from noiseplan.privacy.budget import budget_json
from noiseplan.privacy.certificate import Certificate
from noiseplan.privacy.geometry import ShapedLayer
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.sampling import Sampling
from noiseplan.privacy.spent.statement import Statement

_CHANGES = {
    "add-remove": "adding or removing one {unit}",
    "zero-out": "replacing one {unit} by one that contributes zero",
    "replace-one": "replacing one {unit} by any other",
}
_BOUNDS = {
    "pld": "the privacy loss distribution, composed numerically and rounded to the safe side",
    "gaussian": "the exact curve of the Gaussian mechanism",
    "renyi": "Renyi divergences: sound, but it may be loose",
    "zcdp": "the sum of the charges that one {unit} can incur",
}
_EVIDENCE = {
    "exact": "from an exact model",
    "public-data": "from runs on public data",
    "optimizer-only": "from the optimizer alone, with no data",
    "none": "by a fixed rule",
}
_LONG_VECTORS: Any = {"layers": {"__all__": {"known"}}}
MAX_LISTED_LAYERS = 8
FALSE_POSITIVE_RATES = (0.0001, 0.001, 0.01, 0.1, 0.5)
ATTACKS_TITLE = "The most members that any test finds, by its false positive rate"


def certificate_json(certificate: Certificate, sampling: Sampling, steps: int, bands: int) -> dict[str, Any]:
    return asdict(certificate) | {"sampling": sampling.as_json(), "steps": steps, "bands": bands}


def attack_json(certificate: Certificate) -> dict[str, Any]:
    rates = {str(rate): certificate.attack_rate(rate) for rate in FALSE_POSITIVE_RATES}
    return {"advantage": certificate.advantage, "attack_rates": rates}


def plan_json(plan: Plan) -> dict[str, Any]:
    return certificate_json(plan.certificate, plan.sampling, plan.steps, plan.bands) | {
        "budget": budget_json(plan.budget),
        "privacy_unit": plan.privacy_unit,
        "clip": plan.clip,
        "clip_quantile": plan.clip_quantile,
        "smooth_clip": plan.smooth_clip,
        "loss_reduction": plan.loss_reduction,
        "lr_scale": plan.lr_scale,
        "learning_rate": plan.learning_rate,
        "layer_rates": [layer.model_dump() for layer in plan.layer_rates],
        "geometry": plan.geometry and plan.geometry.model_dump(mode="json", exclude=_LONG_VECTORS),
        "notes": plan.notes.model_dump(),
        **attack_json(plan.certificate),
        "fingerprint": plan.fingerprint,
        "noise_multipliers": plan.noise_multipliers.tolist(),
    }


def guarantee(certificate: Certificate | Statement) -> str:
    claims = []
    if certificate.epsilon is not None:
        claims.append(f"epsilon {round_up(certificate.epsilon)} at delta {certificate.delta}")
    if certificate.rho is not None:
        claims.append(f"rho {round_up(certificate.rho)} (zCDP)")
    return " and ".join(claims)


def meaning(certificate: Certificate | Statement, unit: str) -> str:
    change = _CHANGES[certificate.adjacency].format(unit=unit)
    words = f"It limits what {change} can change ({certificate.adjacency} adjacency)"
    if certificate.epsilon is not None:
        words += ": no outcome becomes more than exp(epsilon) times as likely, plus delta"
    return f"{words}."


def certificate_rows(certificate: Certificate, steps: int, unit: str) -> list[tuple[str, str]]:
    extent = "its 1 step" if steps == 1 else f"all {steps:,} steps"
    return [
        ("Certificate", f"{guarantee(certificate)}, for {extent}"),
        ("Meaning", meaning(certificate, unit)),
        ("Bound", f"{certificate.bound}: {_BOUNDS[certificate.bound].format(unit=unit)}."),
    ]


def attack_row(certificate: Certificate, unit: str) -> tuple[str, str]:
    advantage = certificate.advantage
    return "Attacks", (
        f"A test that wrongly flags 1% of the {unit}s that were not used finds at most "
        f"{percent(certificate.attack_rate(0.01))} of those that were. At even odds, no attacker guesses "
        f"right more than {percent((1 + advantage) / 2)} of the time (an advantage of {percent(advantage)})."
    )


def plan_rows(plan: Plan) -> list[tuple[str, str]]:
    low, high = plan.noise_multipliers.min(), plan.noise_multipliers.max()
    noise = (
        f"multiplier {low:.4g} at every step" if low == high else f"multipliers from {low:.4g} to {high:.4g}"
    )
    noise += f", correlated over {plan.bands:,} bands" if plan.bands > 1 else ", independent between steps"
    clip = f"{'smooth ' if plan.smooth_clip else ''}clip {plan.clip:g}"
    if plan.clip_quantile:
        clip = f"a clip that follows the {plan.clip_quantile:g} quantile of the updates' norms"
    earlier = f", with the {len(plan.earlier):,} other runs that this plan carries" if plan.earlier else ""
    return [
        ("Noise", noise),
        ("Training", f"{plan.sampling.summary(plan.privacy_unit)}; {clip}; {plan.loss_reduction} loss"),
        *geometry_rows(plan),
        ("Budget", f"{plan.budget}{earlier}"),
        *_design_rows(plan),
    ]


def geometry_rows(plan: Plan) -> list[tuple[str, str]]:
    if (geometry := plan.geometry) is None:
        return []
    layers = [_layer(layer) for layer in geometry.layers[:MAX_LISTED_LAYERS]]
    if more := len(geometry.layers) - len(layers):
        layers.append(f"and {more:,} more")
    return [("Geometry", geometry.summary(plan.charges)), ("Layers", "; ".join(layers))]


def _layer(layer: ShapedLayer) -> str:
    facts = [f"width {layer.width:,}"]
    if layer.known:
        facts.append(f"{len(layer.known)} public direction{'s' * (len(layer.known) > 1)}")
    if layer.probes:
        facts.append("measured" if layer.probes == layer.width else f"sketched at rank {layer.probes}")
    named = f"layer {layer.name}" if layer.name else "the model"
    return f"{named} ({', '.join(facts)})"


def method_name(plan: Plan) -> str:
    """Uniform noise in a geometry is not the baseline, so it never goes by that name alone."""
    return plan.notes.method + " with a geometry" * (plan.geometry is not None)


def _design_rows(plan: Plan) -> list[tuple[str, str]]:
    notes = plan.notes
    method = method_name(plan) + f" (chosen by {notes.requested})" * (notes.requested != notes.method)
    shown = f" {plan.geometry.summary(plan.charges)}" if plan.geometry else ""  # It has a row of its own.
    rows = [
        ("Design", f"{method} for the {notes.objective} objective, {_EVIDENCE[notes.evidence]}"),
        ("Verdict", notes.verdict.replace(shown, "")),
    ]
    advice = "keep your learning rate"
    runner = "PlanStrategy" if plan.privacy_unit == "client" else "make_private"
    if plan.lr_scale != 1:
        advice = (
            f"multiply your learning rate by {plan.lr_scale:.3g}, or let {runner}(..., scale_lr=True) do so"
        )
    rows.append(("lr_scale", f"{plan.lr_scale:.3g}: {advice}"))
    if plan.learning_rate:
        by_hand = "give it to the optimizer, or " * (not plan.clip_quantile)
        usage = f'if you have tuned none, {by_hand}use {runner}(..., scale_lr="advised")'
        spread = f" ({advised_rates(plan)})" if plan.layer_rates else ""
        rows.append(("Advised rate", f"{plan.learning_rate:g}{spread}: {usage}"))
    return rows


def round_up(value: float) -> str:
    """Five digits, never showing less than was spent, beyond a sum's round-off."""
    return f"{float(Context(prec=5, rounding=ROUND_CEILING).create_decimal(f'{value:.13g}')):g}"


def percent(share: float) -> str:
    """Three digits, rounded up."""
    return f"{float(Context(prec=3, rounding=ROUND_CEILING).create_decimal(100 * share)):g}%"
