"""Trains a PyTorch model under a plan, through Opacus."""

from noiseplan.integrations.lightning import Lightning
from noiseplan.integrations.opacus._pickles import answer_to_released_names
from noiseplan.training import host
from noiseplan.training.batches.units import Units
from noiseplan.training.make_private import make_private

__all__ = ["Units", "make_private"]

host.current = Lightning()
answer_to_released_names()
