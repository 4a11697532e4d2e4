"""Tracking error, held-out loss and accuracy, all from the same simulated runs."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from noiseplan.allocate.response import Array, Candidate, Noise, Paths
from noiseplan.simulate.batches import Batch
from noiseplan.simulate.randomness import Path
from noiseplan.simulate.simulation import Simulation


def evaluate(
    simulation: Simulation, candidates: Sequence[Candidate], paths: Paths, records: Batch
) -> dict[str, Array]:
    """Each measure's mean over one draw's shared paths, as (candidates, folds of `records`).

    Tracking is against the noiseless run with the same settings. A run that overflows gives NaN.
    """
    listed = simulation._mirrored(paths)
    ends = _ends(simulation, candidates, listed)
    settings, silence = list(dict.fromkeys(each.settings for each in candidates)), np.zeros(simulation.steps)
    noiseless = _ends(simulation, [Candidate(Noise(silence), settings=each) for each in settings], listed[:1])
    references = noiseless[[settings.index(each.settings) for each in candidates]]
    points = ends.flatten(0, 1)
    found = {"tracking": (ends - references).cpu().double().square().sum(2).reshape(-1, 1)}
    found |= simulation._loss(records).measures(points, scaling=simulation.objective == "loss")
    is_finite = points.isfinite().all(1, keepdim=True).cpu()  # Doubles stay on the CPU: MPS has none.
    return {
        name: values.cpu().where(is_finite, torch.nan).double().unflatten(0, ends.shape[:2]).mean(1).numpy()
        for name, values in found.items()
    }


def _ends(simulation: Simulation, candidates: Sequence[Candidate], paths: list[Path]) -> Tensor:
    """(candidates, paths, size)"""
    ends = simulation._map(lambda run, objective, chunk: run.final(), candidates, paths)
    return torch.stack(ends).unflatten(0, (len(candidates), len(paths)))
