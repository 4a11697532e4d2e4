"""What test_sharding.py runs in real processes: `python -m tests.training.sharded FOLDER`."""

import io
import sys
import warnings
import weakref
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

from noiseplan import token_loss
from noiseplan.geometry.input_scale import InputScale
from noiseplan.integrations.opacus import make_private
from noiseplan.privacy.sampling import FixedOrder, Poisson
from noiseplan.training import make_private as _make_private
from noiseplan.training.sharding import gathering

from ..support.geometries import geometry_for
from ..support.plans import plan_of
from ..support.processes import fork_ranks, refusal

SAMPLE = Path(__file__).parent / "samples" / "sharded-checkpoint-3.pt"
"""The plan's entry in the state of each of three ranks."""
COUNT, RECORDS, STEPS = 3, 18, 6
POISSON = Poisson(batch_size=3, records=RECORDS)


class Block(nn.Module):
    def __init__(self, is_checkpointed):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(7), nn.Linear(7, 2), nn.Linear(2, 7)
        self.gain, self.is_checkpointed = nn.Parameter(torch.ones(7)), is_checkpointed

    def forward(self, x):
        return checkpoint(self.work, x, use_reentrant=False) if self.is_checkpointed else self.work(x)

    def work(self, x):
        return x + self.gain * self.down(self.up(self.norm(x)).tanh())


class Model(nn.Module):
    """No size divides by three, one layer has fewer rows than ranks, and a record may skip a block."""

    def __init__(self, is_checkpointed=False, is_tied=True, branches=True):
        super().__init__()
        self.words, self.head = nn.Embedding(11, 7, padding_idx=5), nn.Linear(7, 11)
        self.blocks, self.branches = nn.ModuleList(Block(is_checkpointed) for _ in range(3)), branches
        self.blocks[2].down.requires_grad_(False)
        if is_tied:
            self.head.weight = self.words.weight

    def forward(self, tokens):
        x = self.words(tokens)
        for block in self.blocks[1:] if self.branches and tokens[0, 0] < 3 else self.blocks:
            x = block(x)
        return self.head(x)


@dataclass
class Case:
    sampling: Any = POISSON
    model: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    sharding: dict = field(default_factory=dict)
    has_geometry: bool = False
    is_compiled: bool = False
    skips_empty: bool = False
    tolerance: float = 2e-5


BFLOAT16 = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
CASES = {
    "uneven and empty batches": Case(),
    "empty batches skipped": Case(skips_empty=True, options={"max_physical_batch_size": 3}),
    "a fixed order": Case(FixedOrder(batch_size=4, records=RECORDS), options={"clipping": "per-layer"}),
    "checkpointed, with a padding row": Case(model={"is_checkpointed": True, "is_tied": False}),
    "a geometry and an input scale": Case(has_geometry=True),
    "bfloat16": Case(sharding=BFLOAT16, tolerance=2e-3),
    "compiled": Case(FixedOrder(batch_size=9, records=RECORDS), {"branches": False}, is_compiled=True),
}


def sharded(model, **options):
    for block in model.blocks:
        fully_shard(block, **options)
    return fully_shard(model, **options)


def private(case, shard, backend="eager"):
    torch.manual_seed(0)
    data = [torch.randint(11, (4 if case.is_compiled else 2 + i % 3,)) for i in range(RECORDS)]
    model = Model(**case.model)
    geometry = geometry_for(model, (None, 2), shares=(0.3, 0.3)) if case.has_geometry else None
    plan = plan_of(case.sampling, STEPS, 2 if case.is_compiled else 3, sigma=2.0, geometry=geometry)
    model = shard(model, **case.sharding) if shard else model
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.05, momentum=0.5)
    collate = partial(nn.utils.rnn.pad_sequence, batch_first=True)
    wrapped = torch.compile(model, backend=backend) if case.is_compiled and shard else model
    with patch.object(_make_private, "is_advised", lambda *_: case.has_geometry):
        options = {"collate_fn": collate, "insecure_seed": 0} | case.options
        return make_private(plan, wrapped, optimizer, data, **options)


def train(model, optimizer, loader, case, until=STEPS):
    """Returns the sizes of the batches. The inputs' size is learned as if the votes had been clear."""
    sizes, learn = [], InputScale.learn
    votes = 1e3 * torch.eye(29)[20]
    with patch.object(
        InputScale, "learn", lambda self, found, deviation: learn(self, found + votes, deviation)
    ):
        for tokens in loader:
            optimizer.zero_grad()
            if len(tokens) or not case.skips_empty:
                (loss := token_loss(model(tokens), tokens, shift=True)).backward()
            if dist.is_initialized() and not case.skips_empty:
                dist.all_reduce(loss.detach().clone())  # as a loop does for its logs
            optimizer.step()
            sizes.append(len(tokens))
            if optimizer.updated and optimizer.steps_taken == 2 and not case.is_compiled:
                model(torch.full((2, 3), 4))  # an evaluation, by FSDP's own hooks
            if optimizer.steps_taken == until:
                break
    return sizes


def weights(optimizer):
    parameters = optimizer.param_groups[0]["params"]
    return torch.cat([getattr(p, "full_tensor", p.clone)().detach().flatten() for p in parameters])


def trained(case, shard=None, **options):
    model, optimizer, loader = private(case, shard, **options)
    sizes = train(model, optimizer, loader, case)
    return weights(optimizer), sizes


def stored(state):
    torch.save(state, file := io.BytesIO())
    return file.getvalue()


def resumed(case, saved):
    model, optimizer, loader = private(case, sharded)
    state = torch.load(io.BytesIO(saved))
    optimizer.load_state_dict(state["optimizer"])
    model.load_state_dict(state["model"])
    train(model, optimizer, loader, case)
    return weights(optimizer)


def most_whole_blocks():
    """That are in memory at once, in the forward and the backward passes."""
    alive, most, gathered = [], [0], gathering._gathered

    def noting(unit, group):
        wholes = gathered(unit, group)
        if isinstance(unit.module, Block):
            alive.append([weakref.ref(x.untyped_storage()) for x in wholes])
        most[0] = max(most[0], sum(any(x() is not None for x in block) for block in alive))
        return wholes

    with patch.object(gathering, "_gathered", noting):
        train(*private(case := Case(FixedOrder(batch_size=6, records=RECORDS)), sharded), case, until=1)
    return most[0]


def refusals(rank):
    plain = Case(FixedOrder(batch_size=6, records=RECORDS))

    def step(loss, prepare=lambda model: None, size=6):
        model, optimizer, loader = private(Case(FixedOrder(batch_size=size, records=RECORDS)), sharded)
        prepare(model._module)
        try:
            loss(model, next(iter(loader))).backward()
            optimizer.step()
        finally:
            model.to_standard_module()

    def constrain(layer, _):
        layer.weight.data.clamp_(-0.1, 0.1)

    def gathered(own):
        dist.all_gather(
            found := [torch.empty(own.shape[1:]) for _ in range(dist.get_world_size())], own[0].detach()
        )
        return own + found[0].mean()

    def summed(own):
        dist.all_reduce(total := own.detach().clone())
        return own + total

    def pickled(own):
        dist.all_gather_object(found := [None] * dist.get_world_size(), own.detach())
        return own + found[0].mean()

    def with_exchange(exchange, model, tokens):
        return exchange(model(tokens).mean(1)).square().mean()

    def logging(model, tokens):
        dist.all_reduce((loss := token_loss(outputs := model(tokens), tokens)).detach())
        dist.all_reduce(count := (tokens >= 0).sum())
        gathered(outputs.mean(1))
        return loss + outputs.square().sum() / count

    def broadcasting(model, tokens):
        dist.broadcast(model.offset, 0)

    def evaluating(model, tokens):
        model.disable_hooks()
        model(torch.full((2, 3), 4))
        model.enable_hooks()
        return token_loss(model(tokens), tokens)

    def blocks_only(model):
        for block in model.blocks:
            fully_shard(block)
        return model

    by_columns = partial(sharded, shard_placement_fn=lambda p: Shard(1) if p.shape == (11, 6) else None)
    attempts = {
        "partly sharded": lambda: private(plain, blocks_only),
        "by columns": lambda: private(
            plain, lambda m: setattr(m, "extra", nn.Linear(6, 11)) or by_columns(m)
        ),
        "a penalty": lambda: step(lambda m, x: token_loss(m(x), x) + m.head.bias.square().sum()),
        "a constraint": lambda: step(
            lambda m, x: token_loss(m(x), x), lambda m: m.head.register_forward_pre_hook(constrain)
        ),
        "gathered outputs": lambda: step(partial(with_exchange, gathered)),
        "summed outputs": lambda: step(partial(with_exchange, summed)),
        "gathered objects": lambda: step(partial(with_exchange, pickled)),
        "an exchange in the model": lambda: step(
            lambda m, x: token_loss(m(x), x),
            lambda m: m.head.register_forward_hook(lambda *x: gathered(x[2])),
        ),
        "exchanges for the logs": lambda: (step(logging), step(logging, size=dist.get_world_size())),
        "a broadcast": lambda: step(broadcasting, lambda m: m.register_buffer("offset", torch.zeros(1))),
        "an evaluation in a batch": lambda: step(evaluating),
        "compiled late": lambda: step(evaluating, lambda m: m.blocks[1].compile(backend="eager")),
        "other parts": lambda: trained(
            Case(plain.sampling, options={"max_physical_batch_size": 1 + rank}), sharded
        ),
    }
    return {name: refusal(attempt) for name, attempt in attempts.items()}


def as_rank(folder, rank):
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", (folder / "store").as_uri(), timedelta(seconds=90), COUNT, rank)
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    results = {name: trained(case, sharded, backend=backend) for name, case in CASES.items()}
    results["graphs"], case = len(graphs), CASES["uneven and empty batches"]
    mesh = init_device_mesh("cpu", (COUNT, 1), mesh_dim_names=("replicas", "shards"))
    results["replicated"] = trained(case, partial(sharded, mesh=mesh))[0]

    model, optimizer, loader = private(case, sharded)
    train(model, optimizer, loader, case, until=4)
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    results["history"] = state["optimizer"]["noiseplan"]["noise_history"]
    results["foreign"] = model(torch.full((2, 3), 4)).requires_grad
    dist.all_gather_object(saves := [None] * COUNT, stored(state))
    results["resumed"] = resumed(case, saves[rank])
    state["optimizer"]["noiseplan"] = torch.load(SAMPLE)[rank]
    results["from the sample"] = resumed(case, stored(state))
    results["another's state"] = refusal(lambda: resumed(case, saves[rank - 1]))
    results["whole blocks"] = most_whole_blocks()
    torch.save(results | refusals(rank), folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    fork_ranks(as_rank, Path(sys.argv[1]), COUNT)
