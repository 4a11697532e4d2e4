"""Hand-made plans, and the measure of their noise. No framework is imported here."""

from functools import cache

import numpy as np

from noiseplan.privacy.budget import Budget
from noiseplan.privacy.geometry import Geometry, ShapedLayer
from noiseplan.privacy.notes import undesigned
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.strategy import Strategy

NOTES = undesigned("Test.")
GEOMETRY = Geometry(
    layers=[ShapedLayer(place=0, name="layer", width=2, probes=2)],
    shares=[0.5],
    refreshes=[1],
    damping=1,
    decay=1,
)


@cache
def plan_of(sampling, steps, bands=1, *, sigma=None, clip=0.7, budget=None, **options):
    """Unless sigma is given, every step has its own multiplier. Every column has its own correlation."""
    stream = np.random.default_rng(steps)
    multipliers = stream.permutation(np.linspace(2, 5, steps)) if sigma is None else np.full(steps, sigma)
    diagonals = stream.uniform(0.6, 1, (bands, steps)) * 0.8 ** np.arange(bands)[:, None]
    return Plan(
        multipliers,
        sampling=sampling,
        budget=budget or Budget(epsilon=500, delta=1e-5),
        clip=clip,
        notes=NOTES,
        correlation=Strategy.banded(diagonals),
        **options,
    )


def covariance_error(plan, noises):
    """How far the noise (steps by coordinates) is from N(0, S S^T), S = clip diag(sigma) C^-1.

    Whitened, its second moments should be the identity: returns the worst entry, in standard errors.
    """
    noises = np.asarray(noises, dtype=float)
    assert len(noises) == plan.steps
    white = plan.strategy().toarray() @ (noises / (plan.clip * plan.noise_multipliers[:, None]))
    identity, samples = np.eye(plan.steps), white.shape[1]
    return np.abs((white @ white.T / samples - identity) / np.sqrt((1 + identity) / samples)).max()


# A right stream exceeds this about once in ten million tests.
TOLERATED = 6
