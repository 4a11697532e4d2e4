"""Runs the neighbour tests and the noise tests on a GPU.

    python -m benchmarks.speed.on_device [--device cpu]

It needs pytest and transformers.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import torch

DEVICE_TESTS = [
    "tests/guarantee/test_neighbours.py::test_opacus",
    "tests/guarantee/test_neighbours.py::test_physical_batches_and_smooth_clipping",
    "tests/guarantee/test_neighbours.py::test_a_tied_head",
    "tests/gradients/test_bounds.py",
    "tests/training/test_compile.py::test_autocast_and_dropout",
    "tests/noise/test_noise_kernel.py::test_the_kernel_on_the_real_device",
    "tests/noise/test_noise_kernel.py::test_the_real_device_is_not_waited_for_and_compiles_nothing_more",
    "tests/noise/test_noise_chunks.py::test_training_on_the_real_device",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="cpu is for a dry run")
    device = parser.parse_args().device
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    command = [sys.executable, "-m", "pytest", "-q", *DEVICE_TESTS]
    environment = os.environ | {"NOISEPLAN_TEST_DEVICE": device}
    raise SystemExit(subprocess.call(command, cwd=Path(__file__).parents[2], env=environment))


if __name__ == "__main__":
    main()
