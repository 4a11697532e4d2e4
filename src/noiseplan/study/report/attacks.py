"""What a certificate means for a membership test, in plain words or as JSON."""

from decimal import ROUND_CEILING, Context
from typing import Any

from noiseplan.privacy.certificate import Certificate

FALSE_POSITIVE_RATES = (0.0001, 0.001, 0.01, 0.1, 0.5)
TITLE = "The most members that any test finds, by its false positive rate"


def attack_json(certificate: Certificate) -> dict[str, Any]:
    rates = {str(rate): certificate.attack_rate(rate) for rate in FALSE_POSITIVE_RATES}
    return {"advantage": certificate.advantage, "attack_rates": rates}


def attack_row(certificate: Certificate, unit: str) -> tuple[str, str]:
    advantage = certificate.advantage
    return "Attacks", (
        f"A test that wrongly flags 1% of the {unit}s that were not used finds at most "
        f"{percent(certificate.attack_rate(0.01))} of those that were. At even odds, no attacker guesses "
        f"right more than {percent((1 + advantage) / 2)} of the time (an advantage of {percent(advantage)})."
    )


def percent(share: float) -> str:
    """Three digits, rounded up."""
    return f"{float(Context(prec=3, rounding=ROUND_CEILING).create_decimal(100 * share)):g}%"
