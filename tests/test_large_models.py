"""The speed benchmark counts what a real step does, and its timing runs."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.nn import functional

pytest.importorskip("peft")
sys.path.insert(0, str(Path(__file__).parents[1]))  # The benchmarks are not installed.

from benchmarks.speed.large_models import arms, cell, check, hollow, report, roofline
from benchmarks.speed.large_models.arms import OURS, PLAIN, Setup
from benchmarks.speed.large_models.as_cuda import cuda_operations
from benchmarks.speed.large_models.counting import count, last_step
from benchmarks.speed.large_models.hollow import Hollow, Real
from benchmarks.speed.large_models.rows import ROWS
from benchmarks.speed.large_models.tally import Tally

CPU, N = torch.device("cpu"), 2**12
SQUARE = 4 * N * N


def tiny(key):
    return Setup(ROWS[key].tiny(), CPU)


def counted(work):
    with (tally := Tally(Hollow({}))).watching(), cuda_operations():
        x, rows = torch.ones(N, N), torch.arange(8)
        half = x.bfloat16()
        tally.reset()
        work(x, half, rows)
    return tally


@pytest.mark.parametrize(
    ("work", "moved"),
    [
        (lambda x, *_: x.T[1:], 0),
        (lambda x, *_: x * x, 2 * SQUARE),
        (lambda x, *_: x.mul_(2), 2 * SQUARE),
        (lambda x, *_: x.zero_(), SQUARE),
        (lambda x, *_: torch._foreach_mul_([x], 2), 2 * SQUARE),
        (lambda x, *_: torch.neg(x, out=torch.empty_like(x)), 2 * SQUARE),
        (lambda x, *_: x[:1].expand(N, N).neg(), SQUARE + 4 * N),
        (lambda x, _, rows: x[rows], 64 + 2 * 32 * N),
        (lambda x, _, rows: x.index_add_(0, rows, x[:8]), 64 + 3 * 32 * N),
        (lambda x, *_: functional.dropout(x), 2.25 * SQUARE),
    ],
)
def test_bytes(work, moved):
    assert counted(work).seconds.total() * roofline.BYTES == pytest.approx(moved)


def test_a_product_has_the_rate_of_its_operands():
    wide = counted(lambda _, half, __: torch.mm(half, half, out_dtype=torch.float32))
    assert wide.seconds == {"mm bfloat16 to float32": pytest.approx(2 * N**3 / roofline.HALF_FLOPS)}
    assert counted(lambda x, *_: x @ x).seconds.total() == pytest.approx(2 * N**3 / roofline.FULL_FLOPS)


def test_the_real_run_has_cudas_products():
    with Tally(Real()):
        half = torch.ones(1, 257, dtype=torch.bfloat16)
        assert torch.mm(half, half.T, out_dtype=torch.float32) == 257
        assert torch.bmm(half[None], half.T[None], out_dtype=torch.float32) == 257


def test_waits():
    def work(x, *_):
        x.sum().item(), x[0].tolist(), x[0].cpu().sum().item(), x + torch.tensor([1.0]), x.new_tensor([1])
        torch.tensor(1.0).add_(1).item()  # as AdamW counts steps, on the host

    assert counted(work).waits.total() == 5


def test_attention_and_autocast_are_cudas():
    profile = count(PLAIN, tiny("gpt2"))["profile"]
    assert {"_scaled_dot_product_flash_attention_backward bfloat16", "pow float32"} <= profile.keys()


@pytest.mark.parametrize(("key", "arm"), [("gpt2", OURS), ("lora", PLAIN)])
def test_skipping_the_arithmetic_changes_no_count(key, arm, monkeypatch):
    expected = last_step(arm, tiny(key), real := Tally(Real()))
    monkeypatch.setattr(hollow, "LARGE", 100)
    found = last_step(arm, tiny(key), Tally(Hollow(real.runner.answers)))
    assert found["seconds"] == pytest.approx(expected["seconds"])
    assert found["peak"] == pytest.approx(expected["peak"])
    assert found["waits"] == expected["waits"]


@pytest.mark.parametrize("key", ["bert", "lora"])
def test_timing(key):
    found = cell.measure(OURS, tiny(key), counts=False)
    assert found["seconds"] > 0
    assert found["operations"] > 0


def test_wrong_clipping_is_reported(monkeypatch):
    monkeypatch.setattr(arms, "CLIP", 1.1)
    assert "clips wrongly" in cell.measure("opacus-hooks", tiny("gpt2"), counts=True)["failure"]


@pytest.mark.parametrize("arm", ["opacus-hooks", "opacus-ghost", "opacus-fast"])
def test_micro_batches_clip_alike(arm, monkeypatch):
    monkeypatch.setattr(check, "Setup", lambda *args, **kwargs: Setup(*args, parts=2, **kwargs))
    assert check.clipping_error(arm, ROWS["bert"], CPU) < cell.TOLERANCE


def test_a_peer_that_runs_out_of_memory_gets_micro_batches(monkeypatch):
    setup = Setup(replace(ROWS["gpt2"].tiny(), batch_size=8), CPU)
    monkeypatch.setattr(roofline, "MEMORY", 0.9 * count("opacus-hooks", setup)["peak"])
    assert cell.measure("opacus-hooks", setup, counts=True)["parts"] == 2


def test_misses_are_named(capsys):
    plain = {
        "seconds": 1,
        "peak": 10,
        "waits": {"a": 1},
        "operations": 1,
        "parts": 1,
        "profile": {"mm": [1, 1]},
    }
    ours = plain | {"seconds": 1.2, "peak": 20, "history": 5, "waits": {"a": 3}}
    results = {(row := ROWS["gpt2"]): {PLAIN: plain, OURS: ours, "opake": {"failure": "is not installed"}}}
    report.print_results(results, counts=True)
    report.print_profiles(results, OURS)
    assert "is not installed" in capsys.readouterr().out
    assert not report.missed(results)
    dear_start = {OURS: ours | {"early_steps": row.steps // 4}, arms.EARLY: ours | {"seconds": 2}}
    assert report.missed({row: results[row] | dear_start}) == [f"{row.name}: time 1.4 > 1.3"]
    results[row] |= {OURS: ours | {"seconds": 2, "history": 0, "waits": {"a": 4}}, "opacus-hooks": ours}
    assert [miss.split(": ")[1].split()[0] for miss in report.missed(results)] == [
        "time",
        "memory",
        "waits",
        "behind",
    ]
