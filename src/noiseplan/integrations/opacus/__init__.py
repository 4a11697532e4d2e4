"""Trains a PyTorch model under a plan, through Opacus."""

from noiseplan.integrations._units import Units
from noiseplan.integrations.opacus._make_private import make_private

__all__ = ["Units", "make_private"]
