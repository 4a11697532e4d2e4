"""Runs that tests start as real processes: `python -m support.processes NAME FOLDER`."""

import multiprocessing
import os
import subprocess
import sys
from contextlib import nullcontext, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import random_split

from noiseplan.errors import NoiseplanError
from noiseplan.privacy.sampling import Poisson
from noiseplan.training.noise.stream import Drawing, NoiseStream

from . import neighbours
from .geometries import learning_plan
from .loops import SAMPLINGS, classifier, flat, named_plan, noise_only, numbered, observe, train_step
from .plans import plan_of

TESTS = Path(__file__).parents[1]
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}
SHAPED = ["any", "poisson-correlated"]
KILLED = ["poisson", "fixed-correlated", "poisson-correlated"]


def until_killed(folder):
    for name in KILLED:
        plan = named_plan(name)
        model, optimizer, loader = noise_only(plan)
        noises, batches = observe(plan, model, optimizer, loader, until=4)
        saved = {
            "optimizer": optimizer.state_dict(),
            "noises": torch.tensor(np.array(noises)),
            "batches": batches,
        }
        torch.save(saved, folder / f"{name}.pt")
        observe(plan, model, optimizer, loader, until=2)  # lost with the process
    print("ready", flush=True)
    sys.stdin.read()


def long_plan():
    return plan_of(Poisson(batch_size=4, records=18), 150, sigma=5.0)


def run_script(module, folder, **variables):
    """A module of the tests, which forks its ranks."""
    command = [sys.executable, "-m", f"tests.{module}", folder]
    subprocess.run(
        command, cwd=TESTS.parent, env=os.environ | ENVIRONMENT | variables, check=True, timeout=300
    )


def fork_ranks(as_rank, folder, count):
    """After the imports, which take most of the time."""
    fork = multiprocessing.get_context("fork")
    others = [fork.Process(target=as_rank, args=(folder, rank), daemon=True) for rank in range(1, count)]
    for other in others:
        other.start()
    as_rank(folder, 0)
    for other in others:
        other.join()
    sys.exit(any(other.exitcode for other in others))


def refusal(attempt):
    try:
        attempt()
    except NoiseplanError as error:
        return str(error)
    return ""


def as_rank(folder):
    rank, results, store = int(os.environ["RANK"]), {}, (folder / "store").as_uri()
    _, _, early = noise_only(named_plan("poisson"), width=1)
    dist.init_process_group("gloo", store, timedelta(seconds=60), world_size=2, rank=rank)
    wrap = DistributedDataParallel

    for name in SAMPLINGS:
        torch.manual_seed(0)
        plan = named_plan(name)
        model, optimizer, loader = noise_only(plan, wrap=wrap)
        noises, batches = observe(plan, model, optimizer, loader, until=4)
        results["noise", name] = noises, batches, optimizer.state_dict()
        more_noises, more_batches = observe(plan, model, optimizer, loader)
        results["whole", name] = noises + more_noises, batches + more_batches

        options = {"insecure_seed": 0, "max_physical_batch_size": 1 + rank, "clipping": "ghost"}
        model, optimizer, loader = classifier(plan, wrap=wrap, **options)
        for batch in loader:
            train_step(model, optimizer, batch)
        results["weights", name] = flat(model)

    for name in neighbours.SAMPLINGS:
        plan, task = neighbours.neighbour_plan(name), neighbours.TASKS["model's-token-loss"]
        results["neighbours", name] = neighbours.distances(plan, task, wrap=wrap)

    task = neighbours.UNEVEN_TASKS["cancelling"]
    plan = neighbours.shaped_plan("poisson-correlated", task)
    results["shaped neighbours"] = neighbours.distances(plan, task, neighbours.shaped_releases, wrap=wrap)
    for name in SHAPED:
        options = {"insecure_seed": 0, "max_physical_batch_size": 1 + rank}
        model, optimizer, loader = classifier(learning_plan(name), wrap=wrap, **options)
        for batch in loader:
            train_step(model, optimizer, batch)
        results["shaped weights", name] = flat(model)

    torch.manual_seed(0)
    results["long"] = observe(long_plan(), *noise_only(long_plan(), width=5, wrap=wrap))[1]

    plan = named_plan("poisson-correlated")
    results["unwrapped"] = refusal(lambda: noise_only(plan))
    results["made private too early"] = refusal(lambda: next(iter(early)))
    results["other plans"] = refusal(lambda: noise_only(named_plan("poisson", clip=1.0 + rank), wrap=wrap))
    for case, seed in [("same split", 0), ("other splits", rank)]:
        split, _ = random_split(numbered(24), [18, 6], torch.Generator().manual_seed(seed))
        results[case] = refusal(partial(noise_only, plan, dataset=split, wrap=wrap))
    with patch.object(NoiseStream, "drawing", lambda *_: Drawing(is_on_device=bool(rank), is_fused=False)):
        results["one on a GPU"] = refusal(lambda: observe(plan, *noise_only(plan, wrap=wrap)))
    with (
        patch.object(NoiseStream, "has_room_on", lambda *_: bool(rank)),
        patch.object(NoiseStream, "prepare", autospec=True, side_effect=NoiseStream.prepare) as prepare,
    ):
        observe(plan, *noise_only(plan, wrap=wrap), until=1)
    results["has room"] = prepare.call_args_list[0].args[-1]
    run = noise_only(plan, wrap=wrap)
    failing = patch.object(NoiseStream, "add", side_effect=torch.OutOfMemoryError)
    with failing if rank else nullcontext(), suppress(torch.OutOfMemoryError):
        observe(plan, *run, until=1)
    results["one failed"] = refusal(lambda: observe(plan, *run))
    model, optimizer, loader = noise_only(plan, wrap=wrap)
    if rank == 0:
        optimizer.load_state_dict(results["noise", "poisson-correlated"][2])
    results["one resumed"] = refusal(lambda: observe(plan, model, optimizer, loader))
    model, optimizer, loader = noise_only(plan, wrap=wrap)
    optimizer.load_state_dict(results["noise", "poisson-correlated"][2])
    results["both resumed"] = observe(plan, model, optimizer, loader)[0]

    torch.save(results, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    {"until_killed": until_killed, "as_rank": as_rank}[sys.argv[1]](Path(sys.argv[2]))
