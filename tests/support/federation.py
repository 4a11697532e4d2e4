"""Real ClientApps behind a Grid in this process. test_flower_example.py covers Flower's own transport."""

import itertools
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid import HttpGrid
from torch import nn

from noiseplan.integrations.flower import NamedClientApp, PlanStrategy

from .plans import plan_of

CLIP = 0.7
TIMEOUT = 0.05


@pytest.fixture(autouse=True)
def as_server_app(monkeypatch):
    """Flower's runtime sets these before it calls a ServerApp, and a Message needs them."""
    for name in ("_task_id", "_run_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)


def client_plan(sampling, rounds, bands=1, **options):
    return plan_of(sampling, rounds, bands, clip=CLIP, privacy_unit="client", **options)


def names(count):
    return [f"client-{index:03}" for index in range(count)]


def index_of(name):
    return int(name.removeprefix("client-"))


def vector_model(size, dtype=torch.float64):
    return nn.ParameterDict({"w": nn.Parameter(torch.zeros(size, dtype=dtype))})


def strategy_of(plan, model, optimizer=None, scheduler=None, **options):
    defaults = {"checkpoint": None, "min_clients": 0, "clients": names(getattr(plan.sampling, "records", 8))}
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 1.0)
    return PlanStrategy(plan, model, optimizer, scheduler, **defaults | options)


def pushing_own_axis(name, weights, number):
    """Far past the clip, so that coordinate i of the clipped sum counts the contributions of client i."""
    weights["w"][index_of(name)] += 1e6
    return weights


def unchanged(name, weights, number):
    return weights


class Federation(Grid):
    """`train(name, weights, round)` returns a client's weights, raises to fail, or returns None to hang.

    As on a SuperLink, a reply is handed out once, and a pull ends only when all of its replies have come
    through `transfer(name, message)`, which may block or raise. A client trains for `delays[name]` seconds.
    """

    def __init__(self, clients, train=pushing_own_axis):
        self.nodes, self.trained, self.sent, self.mute = {}, [], [], set()
        self.tamper = lambda replies: replies
        self.transfer = lambda name, message: None
        self.delays, self._due, self._lock = {}, {}, threading.Lock()
        self._ids, self._inbox, self._train = itertools.count(100), {}, train
        for name in clients:
            self.join(name)

    def join(self, name):
        self.nodes[node := next(self._ids)] = name
        return node

    def leave(self, name):
        self.nodes = {node: other for node, other in self.nodes.items() if other != name}

    def node_of(self, name):
        return next(node for node, other in self.nodes.items() if other == name)

    def rounds_of(self, name):
        return [number for number, other in self.trained if other == name]

    def get_node_ids(self):
        return list(self.nodes)

    def push_messages(self, messages):
        for message in messages:
            message.metadata.__dict__["_message_id"] = f"message-{next(self._ids)}"
            self._inbox[message.metadata.message_id] = message
            delay = self.delays.get(self.nodes.get(message.metadata.dst_node_id), 0)
            self._due[message] = time.monotonic() + (delay if is_training(message) else 0)
        self.sent += messages
        return [message.metadata.message_id for message in messages]

    def pull_messages(self, message_ids):
        replies = {}
        with self._lock:
            for key in message_ids:
                message = self._inbox[key]
                if message is not None and self.is_ready(message):
                    self._inbox[key] = None
                    if (reply := self._answer(message)) is not None:
                        replies[message] = reply
                        del self._inbox[key]
        for message in replies:
            self.transfer(self.nodes[message.metadata.dst_node_id], message)
        return self.tamper([*replies.values()]) if any(map(is_training, replies)) else [*replies.values()]

    def is_ready(self, message):
        return message.metadata.dst_node_id not in self.mute and time.monotonic() >= self._due[message]

    send_and_receive = HttpGrid.send_and_receive

    def _answer(self, message):
        node, app, hung = message.metadata.dst_node_id, NamedClientApp(), []

        @app.train()
        def train(message, context):
            name, number = context.node_config["client-name"], message.content["config"]["server-round"]
            self.trained.append((number, name))
            received = {key: array.numpy() for key, array in message.content["arrays"].items()}
            if (weights := self._train(name, received, number)) is None:
                hung.append(name)
                raise TimeoutError
            metrics = MetricRecord({"num-examples": 10 ** (index_of(name) % 7), "loss": 0.31415})
            return Message(RecordDict({"local": record(weights), "metrics": metrics}), reply_to=message)

        try:
            return app(message, Context(1, node, {"client-name": self.nodes[node]}, RecordDict(), {}))
        except Exception as error:  # as a SuperNode does
            return None if hung else Message(Error(2, repr(error)), reply_to=message)

    def set_run(self, run):
        raise NotImplementedError

    run = property(set_run)
    create_message = set_run


class AppGrid(Federation):
    """Runs any ClientApp, on nodes with these configurations. `errors` is what reaches the server."""

    def __init__(self, app, configs):
        super().__init__([])
        self.app, self.errors, self.replies = app, [], []
        self.configs = {self.join(str(config)): config for config in configs}

    def _answer(self, message):
        node = message.metadata.dst_node_id
        try:
            self.replies.append(self.app(message, Context(1, node, self.configs[node], RecordDict(), {})))
        except Exception as error:
            # A simulation may send the whole traceback.
            self.errors.append(f"{error}{error.__context__ or ''}")
            return Message(Error(2, str(error)), reply_to=message)
        return self.replies[-1]


def partitions(count):
    """As Flower's simulation configures its nodes."""
    return [{"partition-id": index, "num-partitions": count} for index in range(count)]


def app_of(train, kind=NamedClientApp, train_mods=None, **options):
    """`train(state, partition)` returns the state to reply with."""
    app = kind(**options)

    @app.train(mods=train_mods)
    def _(message, context):
        state = train(message.content["arrays"].to_torch_state_dict(), context.node_config["partition-id"])
        return Message(RecordDict({"arrays": ArrayRecord(state)}), reply_to=message)

    return app


def is_training(message):
    return message.metadata.message_type == "train"


def use_flowers_exchange(monkeypatch):
    """Rounds go through Flower's `send_and_receive`, with its pauses shortened."""

    def exchange(grid, messages, timeout, crowd):
        return grid.send_and_receive(messages, timeout=timeout)

    monkeypatch.setattr("noiseplan.integrations.flower._strategy.exchange", exchange)
    clock = SimpleNamespace(time=time.time, sleep=lambda seconds: time.sleep(seconds / 1000))
    monkeypatch.setattr("flwr.superlink.grid.http_grid.time", clock)


def record(weights):
    return ArrayRecord({key: Array(np.asarray(value)) for key, value in weights.items()})


def releases(strategy, grid, plan, between=lambda done: None, **options):
    """Each round's sum with its noise, for a `vector_model` under SGD at rate 1. A row for each round."""
    path = []

    def watch(done, arrays):
        path.append(arrays["w"].numpy().astype(float))
        between(done)

    strategy.start(grid, evaluate_fn=watch, **{"timeout": TIMEOUT} | options)
    return np.diff(path, axis=0) * plan.sampling.batch_size


def sums(plan, grid, size=None, between=lambda done: None, **options):
    """Each round's clipped sum in clips: the run, less a run without clients under the same seed."""
    size = size or plan.sampling.records
    runs = [
        releases(strategy_of(plan, vector_model(size), insecure_seed=0), where, plan, hook, **options)
        for where, hook in [(grid, between), (Federation([]), lambda done: None)]
    ]
    return (runs[0] - runs[1]) / plan.clip
