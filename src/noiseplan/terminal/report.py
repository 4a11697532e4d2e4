"""Plans, certificates and the demo's result, in plain words or as JSON."""

import json
import statistics
from dataclasses import asdict
from decimal import ROUND_CEILING, Context
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from noiseplan.privacy.certificate import Certificate
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.planfile import sampling_kind
from noiseplan.privacy.sampling import AnyBatches, Poisson, Sampling
from noiseplan.terminal.plot import plot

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


def print_json(content: dict[str, Any]) -> None:
    print(json.dumps(content, allow_nan=False))


def certificate_json(certificate: Certificate, sampling: Sampling, steps: int, bands: int) -> dict[str, Any]:
    described = {"kind": sampling_kind(sampling), **asdict(sampling)}
    return asdict(certificate) | {"sampling": described, "steps": steps, "bands": bands}


def plan_json(plan: Plan) -> dict[str, Any]:
    return certificate_json(plan.certificate, plan.sampling, plan.steps, plan.bands) | {
        "budget": asdict(plan.budget),
        "privacy_unit": plan.privacy_unit,
        "clip": plan.clip,
        "smooth_clip": plan.smooth_clip,
        "loss_reduction": plan.loss_reduction,
        "lr_scale": plan.lr_scale,
        "notes": plan.notes.model_dump(),
        "fingerprint": plan.fingerprint,
        "noise_multipliers": plan.noise_multipliers.tolist(),
    }


def demo_json(result: Any) -> dict[str, Any]:
    plain = ("accuracy", "uniform_accuracy", "learning_rate", "uniform_learning_rate", "records")
    return {name: getattr(result, name) for name in plain} | {
        "epsilon": result.plan.epsilon,
        "delta": result.plan.delta,
        "plan": plan_json(result.plan),
        "uniform_plan": plan_json(result.uniform_plan),
    }


def print_certificate(certificate: Certificate, steps: int, unit: str) -> None:
    claims = []
    if certificate.epsilon is not None:
        claims.append(f"epsilon {_round_up(certificate.epsilon)} at delta {certificate.delta}")
    if certificate.rho is not None:
        claims.append(f"rho {_round_up(certificate.rho)} (zCDP)")
    change = _CHANGES[certificate.adjacency].format(unit=unit)
    meaning = f"It limits what {change} can change ({certificate.adjacency} adjacency)"
    if certificate.epsilon is not None:
        meaning += ": no outcome becomes more than exp(epsilon) times as likely, plus delta"
    _print_rows(
        (
            "Certificate",
            f"{' and '.join(claims)}, for {'its 1 step' if steps == 1 else f'all {steps:,} steps'}",
        ),
        ("Meaning", f"{meaning}."),
        ("Bound", f"{certificate.bound}: {_BOUNDS[certificate.bound].format(unit=unit)}."),
        *(("" if i else "Assumes", f"- {text}") for i, text in enumerate(certificate.assumptions)),
    )


def print_plan(plan: Plan) -> None:
    console = _console()
    for line in plot(plan.noise_multipliers, console.width, console.options.ascii_only):
        console.print(line.rstrip(), no_wrap=True)
    low, high = plan.noise_multipliers.min(), plan.noise_multipliers.max()
    noise = (
        f"multiplier {low:.4g} at every step" if low == high else f"multipliers from {low:.4g} to {high:.4g}"
    )
    noise += f", correlated over {plan.bands:,} bands" if plan.bands > 1 else ", independent between steps"
    clip = f"{'smooth ' if plan.smooth_clip else ''}clip {plan.clip:g}"
    console.print()
    _print_rows(
        ("Noise", noise),
        ("Training", f"{_describe(plan.sampling, plan.privacy_unit)}; {clip}; {plan.loss_reduction} loss"),
        ("Budget", str(plan.budget)),
        *_design_rows(plan),
    )
    console.print()
    print_certificate(plan.certificate, plan.steps, plan.privacy_unit)


def print_demo(result: Any) -> None:
    print_plan(result.plan)
    sizes = ", ".join(f"{count:,} {name}" for name, count in result.records.items())
    table = Table(
        "Noise", "Test accuracy", "Range", "Runs", "Learning rate", "Epsilon", box=None, pad_edge=False
    )
    for name, plan, accuracy, rate in (
        ("uniform", result.uniform_plan, result.uniform_accuracy, result.uniform_learning_rate),
        ("designed plan", result.plan, result.accuracy, result.learning_rate),
    ):
        spread = f"{min(accuracy):.1%} to {max(accuracy):.1%}"
        mean = f"{statistics.fmean(accuracy):.1%}"
        table.add_row(name, mean, spread, str(len(accuracy)), f"{rate:.3g}", _round_up(plan.epsilon))
    _console().print(f"\nHandwritten digits: {sizes} records. Epsilon is for one run.", table, sep="\n")


def _design_rows(plan: Plan) -> list[tuple[str, str]]:
    notes = plan.notes
    method = (
        notes.method if notes.requested == notes.method else f"{notes.method} (chosen by {notes.requested})"
    )
    rows = [
        ("Design", f"{method} for the {notes.objective} objective, {_EVIDENCE[notes.evidence]}"),
        ("Verdict", notes.verdict),
    ]
    advice = "keep your learning rate"
    if plan.lr_scale != 1:
        advice = f"multiply your learning rate by {plan.lr_scale:.3g}; training does not do it for you"
    return [*rows, ("lr_scale", f"{plan.lr_scale:.3g}: {advice}")]


def _describe(sampling: Sampling, unit: str) -> str:
    if isinstance(sampling, AnyBatches):
        return f"any batches of {sampling.batch_size:,}"
    kind = "Poisson batches of about" if isinstance(sampling, Poisson) else "fixed-order batches of"
    return f"{kind} {sampling.batch_size:,} from {sampling.records:,} {unit}s"


def _round_up(value: float) -> str:
    """Five digits, never showing less than was spent, beyond a sum's round-off."""
    return f"{float(Context(prec=5, rounding=ROUND_CEILING).create_decimal(f'{value:.13g}')):g}"


def _console() -> Console:
    return Console(markup=False, highlight=False, emoji=False)


def _print_rows(*rows: tuple[str, str]) -> None:
    grid = Table.grid(padding=(0, 1))
    grid.add_column(style="bold", min_width=12)
    grid.add_column(overflow="fold")
    for label, text in rows:
        # Notes come from a file, and must not be able to send escape codes to the terminal.
        grid.add_row(label, Text("".join(c if c.isprintable() else " " for c in text)))
    _console().print(grid)
