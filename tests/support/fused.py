"""Checks of the fused pass. They run on a GPU, or as a script on the CPU under Triton's interpreter."""

from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch

from noiseplan.errors import NoiseplanError
from noiseplan.privacy.sampling import FixedOrder
from noiseplan.training.noise import fused, stream, trials
from noiseplan.training.noise.randomness import Randomness
from noiseplan.training.noise.stream import Drawing, NoiseStream

from .plans import plan_of

SPANS = [range(3, 9), range(0), range(2**35 - 5, 2**35 + 30), range(9, 10)]
ALIGNED = [range(2**33 + 4, 2**33 + 40)]


def stream_of(device, spans, bands=3):
    """On the CPU, which would never choose it, the fused pass is imposed."""
    plan = plan_of(FixedOrder(batch_size=4, records=18), 4, bands)
    made = NoiseStream(plan, [], Randomness(bytes(32), secure=False), 2**30, spans)
    if device:
        if device.type == "cpu":
            made.drawing = lambda _: Drawing(is_on_device=True, is_fused=True)
        made.prepare(0, device)
        assert made.drawing(device).is_fused
    return made


def added(made, step, device):
    made.add(step, total := torch.ones(made.history_after(0).shape[1], device=device), 0.5)
    return total.cpu()


def check_the_noise_is_the_hosts(device):
    for spans, bands in [(SPANS, 3), (ALIGNED, 1)]:
        found = []
        for place, chunks in [(None, nullcontext()), (device, patch.object(NoiseStream, "_normal", None))]:
            with chunks:
                made = stream_of(place, spans, bands)
                sums = [added(made, step, place) for step in (1, 2)]  # The first is made up for.
                moments = made.independent(0, torch.empty(11, device=place))
            found.append([*sums, moments.cpu(), made.history_after(3).cpu()])
        torch.testing.assert_close(*found, rtol=0, atol=1e-5)


def check_shards_get_exactly_the_wholes_noise(device):
    whole, part = stream_of(device, [range(40)]), stream_of(device, [range(21, 38), range(1, 6)])
    for step in range(2):
        assert torch.equal(
            added(part, step, device), added(whole, step, device)[[*range(21, 38), *range(1, 6)]]
        )


def check_an_interrupted_launch_counts_once(device):
    unbroken, run = stream_of(device, [range(20)]), stream.FusedPass.run
    expected = [added(unbroken, step, device) for step in range(4)]
    for is_launched in (False, True):

        def interrupted(*args, is_launched=is_launched):
            if is_launched:
                run(*args)
            raise KeyboardInterrupt

        made, total = stream_of(device, [range(20)]), torch.zeros(20, device=device)
        added(made, 1, device)
        with patch.object(stream.FusedPass, "run", interrupted), pytest.raises(KeyboardInterrupt):
            made.add(2, total, 1.0)
        with patch.object(stream.FusedPass, "has_run", side_effect=RuntimeError), pytest.raises(RuntimeError):
            made.add(3, total, 1.0)  # A device that cannot say stops the run.
        if is_launched:
            with pytest.raises(NoiseplanError, match="only once"):
                made.add(2, total, 1.0)
        assert torch.equal(added(made, 3, device), expected[3])


CHECKS = [
    check_the_noise_is_the_hosts,
    check_shards_get_exactly_the_wholes_noise,
    check_an_interrupted_launch_counts_once,
]

if __name__ == "__main__":
    fused.OPTIONS.clear()  # They are the compiler's.
    for check in [trials._try_kernel, check_the_noise_is_the_hosts]:
        check(torch.device("cpu"))
