"""Times real steps. On a CPU, which only tests use, it has neither memory nor waits to report."""

import statistics
import time
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
from torch.autograd import DeviceType
from torch.profiler import profile

from benchmarks.speed.large_models.arms import ARMS, Setup

WARM_UP, TIMED = 5, 11


def timed(arm: str, setup: Setup) -> dict:
    device, is_cuda = setup.device, setup.device.type == "cuda"
    training = ARMS[arm](setup, setup.row.model(device), setup.row.data())
    batches = training.batches(device)

    def step() -> None:
        training.step(next(batches))

    def seconds() -> float:
        start = time.perf_counter()
        step()
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - start

    for _ in range(WARM_UP):
        seconds()
    if is_cuda:
        torch.cuda.reset_peak_memory_stats()
    found = {
        "seconds": statistics.median(seconds() for _ in range(TIMED)),
        "peak": torch.cuda.max_memory_allocated() if is_cuda else float("nan"),
        "waits": waits(step) if is_cuda else {},
        "profile": (kernels := profiled(seconds, DeviceType.CUDA if is_cuda else DeviceType.CPU)),
        "operations": sum(calls for _, calls in kernels.values()),
    }
    batches.close()
    return found | training.facts


def waits(step: Callable[[], None]) -> dict[str, int]:
    """By the line that waited."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return Counter(
        f"{Path(w.filename).name}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)
    )


def profiled(step: Callable[[], object], where: DeviceType) -> dict[str, list]:
    """The seconds and calls of each kernel."""
    with profile() as profiler:
        step()
    found: dict[str, list] = {}
    for event in profiler.events():
        if event.device_type == where and not event.is_user_annotation:
            entry = found.setdefault(event.name[:100], [0.0, 0])
            entry[0] += event.time_range.elapsed_us() / 1e6
            entry[1] += 1
    return found
