"""The fused pass: on a GPU, in Triton's interpreter and compiler, and what takes its place when it fails."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

from noiseplan.training.noise import fused, stream, trials
from noiseplan.training.noise.device_normal import chacha_words
from noiseplan.training.noise.host_normal import host_normal
from noiseplan.training.noise.randomness import Randomness

from ..support.accelerator import DEVICE, HOST, Accelerator
from ..support.fused import CHECKS, SPANS, added, check_an_interrupted_launch_counts_once, stream_of
from ..support.loops import TEST_DEVICE, named_plan

pytestmark = pytest.mark.filterwarnings("error:Noise for")  # A fallback would pass most of these.
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
needs_cuda = pytest.mark.skipif(TEST_DEVICE.type != "cuda", reason="needs NOISEPLAN_TEST_DEVICE=cuda")


@needs_cuda
@pytest.mark.parametrize("check", CHECKS)
def test_the_kernel_on_the_real_device(check):
    check(torch.empty(0, device=TEST_DEVICE).device)


@needs_cuda
def test_the_real_device_is_not_waited_for_and_compiles_nothing_more(monkeypatch):
    from noiseplan.training.noise.kernel import add_noise

    total = torch.zeros(sum(map(len, SPANS)), device=TEST_DEVICE)
    made = stream_of(total.device, SPANS)
    monkeypatch.setattr(add_noise, "compile", None, raising=False)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for step in range(4):
            made.add(step, total, 1.0)
            made.independent(step, total)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_triton
def test_the_kernel_in_the_interpreter():
    command, env = [sys.executable, "-m", "support.fused"], os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run(command, cwd=Path(__file__).parents[1], env=env, check=True)


@needs_triton
@pytest.mark.parametrize(("architecture", "width"), [(80, 4), (90, 1)])
def test_the_kernel_compiles_to_wide_accesses_and_accurate_functions(
    architecture, width, tmp_path, monkeypatch
):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    triton = pytest.importorskip("triton", minversion="3.3")  # Its way to state alignment changed then.
    from noiseplan.training.noise.kernel import add_noise

    types = dict(
        zip(add_noise.arg_names, ["*fp32", "*fp32", "*i64", "*fp32"] + 2 * ["constexpr"], strict=True)
    )
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(4)}
    source = triton.compiler.ASTSource(add_noise, types, {"BLOCKS": fused.BLOCKS, "WIDTH": width}, aligned)
    target = triton.backends.compiler.GPUTarget("cuda", architecture, 32)
    ptx = triton.compile(source, target, fused.OPTIONS).asm["ptx"]
    assert ("ld.global.v4" in ptx) == ("st.global.v4" in ptx) == (width == 4)
    assert not re.search(r"(sin|cos|lg2|sqrt)\.approx", ptx)
    assert 128 <= ptx.count("shf.l.wrap") < 256  # A block's rotations: no thread computes a second one.


class StandIn:
    """What the stream expects of `FusedPass`, for where there is no Triton."""

    def __init__(self, *order):
        self.order, self.runs = order, 0

    def run(self, total, scale):
        key, spans, history, slot, (weights, diagonal) = self.order
        white = np.concatenate([host_normal(key, span, np.float32) for span in spans])
        history[slot] = torch.from_numpy((white - weights @ history.numpy()) / diagonal)
        if total is not None:
            total += scale * history[slot]
        self.runs += 1

    def has_run(self):
        return self.runs > 0


def test_an_interrupted_launch_counts_once(monkeypatch):
    monkeypatch.setattr(stream, "FusedPass", StandIn)
    check_an_interrupted_launch_counts_once(HOST)


@pytest.mark.parametrize(
    ("name", "broken", "cause"),
    [
        ("fused_words", lambda *_: __import__("absent"), "ModuleNotFoundError: No module named 'absent'"),
        ("fused_words", lambda *args: chacha_words(*args) ^ 1, "integers differ"),
        ("FusedPass", lambda *order: StandIn(*order[:3], 0, order[4]), "more than rounding"),
        ("FusedPass", type("Silent", (StandIn,), {"has_run": lambda _: False}), "no receipt"),
    ],
)
def test_a_kernel_that_fails_its_trial_is_not_used_and_the_cause_is_named(name, broken, cause, monkeypatch):
    monkeypatch.setattr(trials, "fused_words", chacha_words)
    monkeypatch.setattr(trials, "FusedPass", StandIn)
    assert trials._passes(trials._try_kernel, HOST, "otherwise")
    monkeypatch.setattr(trials, name, broken)
    with pytest.warns(UserWarning, match=cause):
        assert not trials._passes(trials._try_kernel, HOST, "otherwise")


@pytest.mark.parametrize(
    ("dtype", "secure", "free", "expected"),
    [
        (torch.float32, False, np.inf, (1, 1)),
        (torch.float64, False, np.inf, (1, 0)),
        (torch.float32, False, 0, (1, 0)),
        (torch.float32, True, np.inf, (0, 0)),
    ],
)
def test_the_kernel_is_for_float32_with_the_history_at_hand(dtype, secure, free, expected, monkeypatch):
    monkeypatch.setattr(stream, "kernel_works_on", lambda _: True)
    monkeypatch.setattr(stream, "_free_bytes", lambda _: free)
    plan, parameters = named_plan("fixed-correlated"), [torch.zeros(5, dtype=dtype)]
    made = stream.NoiseStream(plan, parameters, Randomness(bytes(32), secure), 2**30)
    with Accelerator():
        made.prepare(0, DEVICE)
        assert made.drawing(DEVICE) == expected


def test_a_sum_that_the_kernel_would_misread_is_noised_by_chunks(monkeypatch):
    monkeypatch.setattr(stream, "FusedPass", None)
    expected = added(stream_of(None, [range(20)]), 0, HOST)
    for total in (torch.ones(20, 2)[:, 0], torch.ones(20, dtype=torch.float64)):
        stream_of(HOST, [range(20)]).add(0, total, 0.5)
        torch.testing.assert_close(total.float(), expected)
