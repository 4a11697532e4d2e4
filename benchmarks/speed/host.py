"""The host's own time for a step: GPT-2's 12 blocks, so narrow that their arithmetic takes next to nothing.

    python -m benchmarks.speed.host

A GPU waits for the host whenever its part of a step is shorter than this. Counting does not show that.
"""

import statistics
import time
import warnings

import torch
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

import noiseplan as npl
from benchmarks.common.results import print_table
from noiseplan.integrations.opacus import make_private

BATCH_SIZE, STEPS, WARM_UP = 4, 45, 5


def milliseconds(is_private: bool, is_compiled: bool) -> float:
    config = GPT2Config(vocab_size=50, n_embd=8, n_head=2, use_cache=False, bos_token_id=0, eos_token_id=0)
    model, tokens = GPT2LMHeadModel(config), torch.randint(50, (STEPS * BATCH_SIZE, 4))
    optimizer, loader = torch.optim.AdamW(model.parameters(), fused=True), DataLoader(tokens, BATCH_SIZE)
    sampling = npl.FixedOrder(batch_size=BATCH_SIZE, records=len(tokens))
    recipe = npl.Recipe(model, None, optimizer, steps=STEPS, clip=1.0, sampling=sampling)
    model = torch.compile(model) if is_compiled else model
    if is_private:
        plan = npl.design(recipe, npl.Budget(rho=1), "uniform")
        model, optimizer, loader = make_private(plan, model, optimizer, tokens)
    ends = []
    for batch in loader:
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        ends.append(time.perf_counter())
    return 1e3 * statistics.median(torch.tensor(ends[WARM_UP:], dtype=torch.float64).diff().tolist())


def main() -> None:
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "This run carries no signal|The noise is so large")
    rows = [
        [name, *(f"{milliseconds(is_private, is_compiled):.0f}" for is_private in (False, True))]
        for name, is_compiled in (("As written", False), ("torch.compile", True))
    ]
    print_table(["Model", "Plain, ms", "Private, ms"], rows)


if __name__ == "__main__":
    main()
