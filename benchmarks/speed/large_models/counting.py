"""Estimates a step's cost on an H100, with no GPU."""

import gc
import math
from dataclasses import replace
from itertools import islice

from benchmarks.speed.large_models import roofline
from benchmarks.speed.large_models.arms import ARMS, OPAKE, OWN, Setup
from benchmarks.speed.large_models.as_cuda import cuda_operations, declared_kernels
from benchmarks.speed.large_models.hollow import Hollow, Real
from benchmarks.speed.large_models.tally import Tally

STEPS_TAKEN = 3
"""The last is counted. The first makes AdamW's state, and noiseplan looks for a signal at powers of two."""


def count(arm: str, setup: Setup) -> dict:
    rehearsal = Tally(Real())
    last_step(arm, replace(setup, row=setup.row.tiny(), parts=1), rehearsal)
    # Only a peer gets micro-batches. Our own peak is shown, however high.
    tally = Tally(Hollow(rehearsal.runner.answers), math.inf if arm in OWN else roofline.MEMORY)
    with cuda_operations(), declared_kernels(tally, with_opake=arm == OPAKE):
        return last_step(arm, setup, tally)


def last_step(arm: str, setup: Setup, tally: Tally) -> dict:
    data = setup.row.data()
    with tally.watching():
        training = ARMS[arm](setup, setup.row.model(setup.device), data)
        gc.collect()
        for batch in islice(training.batches(setup.device), STEPS_TAKEN):
            for values in batch.values():
                tally.memory.place(values)
            tally.reset()
            training.step(batch)
            found = {
                "seconds": tally.seconds.total(),
                "peak": tally.memory.peak,
                "waits": dict(tally.waits),
                "operations": tally.calls.total(),
                "profile": {name: [seconds, tally.calls[name]] for name, seconds in tally.seconds.items()},
            }
    return found | training.facts
