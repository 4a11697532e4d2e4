"""Peak memory and step time of GPT-2 (124M, tied head) trained in full, beside each of stock Opacus's modes.

    python -m benchmarks.speed.large_model [--device cuda]

Each arm trains in a process of its own, with Adam, on Princeton WordNet's definitions. Before that it must
clip a tiny GPT-2's gradients as a loop over single records does. A device other than the CPU also takes the
neighbour test and a test of its noise, which need the `dev` extra.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from opacus import PrivacyEngine
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import noiseplan as npl
from benchmarks.common.memory import peak_bytes
from benchmarks.common.pretrained import definitions
from benchmarks.common.results import print_table
from noiseplan.integrations.opacus import make_private

ROOT = Path(__file__).parents[2]
GPT2, BANDS, CLIP, RATE = "openai-community/gpt2", 4, 1.0, 1e-5
OURS = "noiseplan, ghost"
DEVICE_TESTS = [
    "tests/integrations/test_neighbours.py::test_opacus",
    "tests/integrations/test_neighbours.py::test_physical_batches_and_smooth_clipping",
    "tests/integrations/test_neighbours.py::test_ghost_clipping_of_a_tied_head",
    "tests/integrations/test_noise_chunks.py::test_training_on_the_real_device",
]

Private = tuple[nn.Module, torch.optim.Optimizer, Callable[[Tensor, Tensor], Tensor], DataLoader]


class RecordLoss(nn.Module):
    """Each record's mean over its tokens. Opacus's ghost mode switches `reduction` off to get them."""

    reduction = "mean"

    def __init__(self, weight: float) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        by_token = nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        losses = self.weight * by_token.view_as(targets).mean(1)
        return losses if self.reduction == "none" else losses.mean()


def under_plan(model: nn.Module, data: TensorDataset, batch_size: int, loss: RecordLoss) -> Private:
    optimizer, history = torch.optim.Adam(model.parameters(), RATE), history_bytes(model)
    sampling = npl.FixedOrder(batch_size=batch_size, records=len(data))
    recipe = npl.Recipe(model, loss, optimizer, steps=len(data) // batch_size, clip=CLIP, sampling=sampling)
    options = npl.Options(bands=BANDS, noise_memory=history, geometry=False)
    plan = npl.design(recipe, npl.Budget(epsilon=8, delta=1e-5), "correlated", options=options)
    model, optimizer, loader = make_private(
        plan, model, optimizer, data, clipping="ghost", noise_memory=history, insecure_seed=0
    )
    return model, optimizer, loss, loader


def stock(mode: str, model: nn.Module, data: TensorDataset, batch_size: int, loss: RecordLoss) -> Private:
    optimizer = torch.optim.Adam(model.parameters(), RATE)
    if mode == "fast":  # Two backward passes as in ghost mode, but each layer's gradients are written out.
        model = GradSampleModuleFastGradientClipping(model, max_grad_norm=CLIP, use_ghost_clipping=False)
    model, optimizer, *wrapped, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=optimizer,
        criterion=loss,
        data_loader=DataLoader(data, batch_size),
        noise_multiplier=1.0,
        max_grad_norm=CLIP,
        poisson_sampling=False,
        grad_sample_mode="ghost" if mode == "fast" else mode,
    )
    return model, optimizer, wrapped[0] if wrapped else loss, loader


ARMS = {OURS: under_plan} | {
    f"Opacus, {mode}": partial(stock, mode) for mode in ("hooks", "functorch", "fast", "ghost", "ew")
}


def history_bytes(model: nn.Module) -> int:
    return (BANDS - 1) * sum(p.nbytes for p in model.parameters())


def loss_on(model: nn.Module, loss: Callable[[Tensor, Tensor], Tensor], tokens: Tensor) -> Tensor:
    inputs = tokens[:, :-1]
    # Opacus needs a row of positions for each record.
    positions = torch.arange(inputs.shape[1], device=tokens.device).repeat(len(tokens), 1)
    return loss(model(inputs, position_ids=positions, use_cache=False).logits, tokens[:, 1:])


def train(private: Private, device: torch.device) -> Iterator[Tensor]:
    """Yields each batch after its step."""
    model, optimizer, loss, loader = private
    for [tokens] in loader:
        optimizer.zero_grad(set_to_none=True)
        loss_on(model, loss, tokens.to(device)).backward()
        optimizer.step()
        torch.get_device_module(device).synchronize()
        yield tokens


def clipping_error(arm: str, device: torch.device) -> float:
    """Of the first step's clipped sum, relative to a loop's. A run without gradients shows the noise."""

    def tiny() -> nn.Module:
        torch.manual_seed(0)
        sizes = {"vocab_size": 50, "n_embd": 32, "n_layer": 1, "n_head": 2, "initializer_range": 0.2}
        dropouts = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        return GPT2LMHeadModel(GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0)).to(device)

    data, size, releases = TensorDataset(torch.randint(50, (32, 6))), 4, []
    for weight in (1.0, 0.0):
        private = ARMS[arm](model := tiny(), data, size, RecordLoss(weight))
        batch = next(train(private, device))
        releases.append(size * torch.cat([p.grad.flatten() for p in model.parameters()]))
    model, expected = tiny(), torch.zeros_like(releases[0])
    for record in batch.to(device):
        parts = torch.autograd.grad(loss_on(model, RecordLoss(1.0), record[None]), list(model.parameters()))
        gradient = torch.cat([part.flatten() for part in parts])
        expected += gradient / (gradient.norm() / CLIP).clamp(min=1)
    return float((releases[0] - releases[1] - expected).norm() / expected.norm())


def measure(arguments: argparse.Namespace) -> dict:
    device, batch_size = torch.device(arguments.device), arguments.batch_size
    try:
        error = clipping_error(arguments.arm, device)
    except (NotImplementedError, RuntimeError) as refusal:
        if arguments.arm == OURS:
            raise
        return {"failure": f"refuses: {str(refusal).splitlines()[0]}"}
    if not error < 1e-3:
        return {"failure": f"clips wrongly: its sum is off by {error:.1%}"}

    shape = batch_size * max(BANDS, 1 + arguments.steps), arguments.tokens + 1
    text = AutoTokenizer.from_pretrained(GPT2)("\n".join(definitions()[0]), verbose=False).input_ids
    data = TensorDataset(torch.tensor(np.resize(text, shape)))
    model = GPT2LMHeadModel.from_pretrained(GPT2).to(device).train()
    steps, seconds, cpu_seconds = (
        train(ARMS[arguments.arm](model, data, batch_size, RecordLoss(1.0)), device),
        [],
        [],
    )
    for _ in range(1 + arguments.steps):
        start, cpu_start = time.perf_counter(), time.process_time()
        next(steps)
        seconds.append(time.perf_counter() - start)
        cpu_seconds.append(time.process_time() - cpu_start)
    host_peak = peak_bytes()
    return {
        "peak": torch.cuda.max_memory_allocated(device) if device.type == "cuda" else host_peak,
        "history": history_bytes(model),
        "first": seconds[0],
        "step": statistics.median(seconds[1:]),
        "cpu": statistics.median(cpu_seconds[1:]),
    }


def in_own_process(arm: str) -> dict:
    print(f"Running {arm}", file=sys.stderr)
    command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--arm", arm]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        return {"failure": f"stopped with status {done.returncode}"}
    return json.loads(done.stdout.splitlines()[-1])


def passes_neighbour_test(device: str) -> bool:
    environment = os.environ | {"NOISEPLAN_TEST_DEVICE": device}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *DEVICE_TESTS], cwd=ROOT, env=environment, check=False
    )
    return done.returncode == 0


def report(results: dict[str, dict]) -> list[str]:
    """Prints the table, and returns the targets that were missed."""
    rows = [
        [arm, found["failure"], "", "", ""]
        if "failure" in found
        else [arm, f"{found['peak'] / 1e9:.1f}", *(f"{found[key]:.2f}" for key in ("first", "step", "cpu"))]
        for arm, found in results.items()
    ]
    print_table(["Arm", "Peak memory, GB", "First step, s", "Later steps, s", "Their CPU time, s"], rows)
    ours, others = results[OURS], [x for arm, x in results.items() if arm != OURS and "failure" not in x]
    if "failure" in ours or not others:
        return ["nothing to compare"]
    ratio = ours["step"] / min(other["step"] for other in others)
    extra = ours["peak"] - min(other["peak"] for other in others)
    print(f"A step takes {ratio:.2f}x the time of Opacus's fastest mode.")
    print(f"The peak is {extra / 1e9:+.1f} GB from that of its leanest mode.")
    print(f"The noise history is {ours['history'] / 1e9:.1f} GB.")
    return ["time"] * (ratio > 1) + ["memory"] * (extra > ours["history"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=128, help="in each record")
    parser.add_argument("--steps", type=int, default=3, help="how many to time, after the first")
    parser.add_argument("--neighbours", action="store_true", help="take the neighbour test on the CPU too")
    parser.add_argument("--arm", choices=ARMS, help="run only this one, and print its figures as JSON")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    if min(arguments.batch_size, arguments.steps) < 1 or not 0 < arguments.tokens <= 1024:
        parser.error("--batch-size and --steps must be positive, and --tokens from 1 to 1024")
    if arguments.arm:
        warnings.filterwarnings(
            "ignore", "Secure RNG turned off|Full backward hook|In CPU autocast|The noise is so large"
        )
        print(json.dumps(measure(arguments)))
        return

    results = {arm: in_own_process(arm) for arm in ARMS}
    print(f"{arguments.batch_size} records of {arguments.tokens} tokens, {BANDS} bands, {arguments.device}")
    missed = report(results)
    if (arguments.neighbours or arguments.device != "cpu") and not passes_neighbour_test(arguments.device):
        missed.append("the neighbour test")
    if missed:
        raise SystemExit(f"Missed: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
