"""A task's run through PlanStrategy and ordinary torch clients, behind a Grid in this process."""

import copy
import itertools
import logging
from collections.abc import Iterable

import torch
from flwr.app import ArrayRecord, Context, Message, RecordDict
from flwr.supercore.task_identity import TaskIdentity
from torch import nn

from benchmarks.federated.tasks import Task, splits
from noiseplan.integrations.flower import NamedClientApp, PlanStrategy


class LocalGrid:
    """Its nodes have a partition id alone, as in Flower's simulation. Each replies as it is sent to."""

    def __init__(self, app: NamedClientApp, nodes: int) -> None:
        self._app, self._nodes, self._ids, self._replies = app, nodes, itertools.count(), {}

    def get_node_ids(self) -> range:
        return range(self._nodes)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        (message,), key = messages, str(next(self._ids))
        node, message.metadata.__dict__["_message_id"] = message.metadata.dst_node_id, key
        self._replies[key] = self._app(message, Context(1, node, {"partition-id": node}, RecordDict(), {}))
        return [key]

    def pull_messages(self, keys: Iterable[str]) -> list[Message]:
        return [self._replies.pop(key) for key in keys]


def deploy(task: Task, rate: float | None, seed: int) -> nn.Module:
    """With no rate, at the advised one. Runs of one seed share their cohorts, batches and white noise."""
    TaskIdentity._task_id = TaskIdentity._run_id = TaskIdentity._node_id = 1  # as Flower's runtime does
    logging.getLogger("flwr").setLevel(logging.WARNING)
    run, members, app = (
        task.federated(rate or 1.0, seed),
        torch.from_numpy(task.members(seed)),
        NamedClientApp(),
    )
    local = copy.deepcopy(run.model)

    @app.train()
    def train(message: Message, context: Context) -> Message:
        local.load_state_dict(message.content["arrays"].to_torch_state_dict())
        optimizer = torch.optim.SGD(local.parameters(), task.local_rate)
        rows = members[context.node_config["partition-id"], torch.randperm(members.shape[1])]
        for batch in (torch.arange(task.local_steps * task.local_batch) % len(rows)).split(task.local_batch):
            inputs, labels = splits(task.data)["private"][rows[batch]]
            optimizer.zero_grad()
            nn.functional.cross_entropy(local(inputs), labels).backward()
            optimizer.step()
        return Message(RecordDict({"arrays": ArrayRecord(local.state_dict())}), reply_to=message)

    settings = {"checkpoint": None, "scale_lr": False if rate else "advised", "insecure_seed": seed}
    strategy = PlanStrategy(
        task.plan, run.model, run.server_optimizer, run.scheduler, clients=range(task.clients), **settings
    )
    strategy.start(LocalGrid(app, task.clients))
    return run.model
