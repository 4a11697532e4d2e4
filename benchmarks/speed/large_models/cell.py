"""One arm on one row."""

import gc
import warnings
from dataclasses import replace
from importlib.util import find_spec

import torch

from benchmarks.speed.large_models.arms import OPAKE, OWN, PLAIN, Setup
from benchmarks.speed.large_models.check import clipping_error
from benchmarks.speed.large_models.counting import count
from benchmarks.speed.large_models.timing import timed

TOLERANCE = 1e-3


def is_installed(arm: str) -> bool:
    return arm != OPAKE or all(map(find_spec, ["opake", "opake.dpsgd", "opake.patches"]))


def measure(arm: str, setup: Setup, *, counts: bool) -> dict:
    """Its figures, or under "failure" why it has none."""
    warnings.filterwarnings(
        "ignore", "Secure RNG turned off|Full backward hook|The noise is so large|There is a performance drop"
    )
    warnings.filterwarnings("ignore", category=FutureWarning)
    is_peer = arm not in OWN
    try:
        error = 0.0 if arm == PLAIN else clipping_error(arm, setup.row, setup.device)
    except NotImplementedError as refusal:
        if not is_peer:
            raise
        return {"failure": f"refuses: {str(refusal).splitlines()[0]}"}
    if not error < TOLERANCE:
        return {"failure": f"clips wrongly: its sum is off by {error:.1%}"}
    while True:
        try:
            return (count if counts else timed)(arm, setup) | {"parts": setup.parts}
        except torch.OutOfMemoryError:
            if not is_peer or setup.parts >= setup.row.batch_size:
                return {"failure": "runs out of memory"}
        setup = replace(setup, parts=2 * setup.parts)
        gc.collect()
        torch.cuda.empty_cache()
