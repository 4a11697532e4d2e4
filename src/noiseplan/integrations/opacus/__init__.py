"""Trains a PyTorch model under a plan, through Opacus."""

from noiseplan.integrations.opacus._pickles import answer_to_released_names
from noiseplan.training.batches.units import Units
from noiseplan.training.make_private import make_private

__all__ = ["Units", "make_private"]

answer_to_released_names()
