"""federated.md and flower.md: a server that pauses and restarts, with its clients in this process."""

from unittest.mock import Mock, patch

import torch
from flwr.app import ArrayRecord, Context, Message, RecordDict
from flwr.serverapp import Grid
from flwr.supercore.task_identity import TaskIdentity

import noiseplan as npl
from noiseplan.integrations.flower import NamedClientApp, PlanStrategy

client_app, names, turns, replies = NamedClientApp(), [f"clinic-{number}" for number in range(100)], [], {}
loss, sampling = torch.nn.CrossEntropyLoss(), npl.FixedOrder(batch_size=20, records=100)


@client_app.train()
def train(message, context):
    turns.append(context.node_config["client-name"])
    features, model = torch.randn(25, 20), torch.nn.Linear(20, 3)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    loss(model(features), features[:, :3].argmax(1)).backward()
    torch.optim.SGD(model.parameters(), lr=0.45).step()
    return Message(RecordDict({"arrays": ArrayRecord(model.state_dict())}), reply_to=message)


def push(messages):
    for message in messages:
        node = message.metadata.dst_node_id
        message.metadata.__dict__["_message_id"] = key = str(len(replies))
        replies[key] = client_app(message, Context(1, node, {"client-name": names[node]}, RecordDict(), {}))
    return [message.metadata.message_id for message in messages]


grid = Mock(Grid, get_node_ids=lambda: range(100), push_messages=push)
grid.pull_messages = lambda keys: [replies[key] for key in keys]
model = torch.nn.Linear(20, 3)
server, local = (torch.optim.SGD(model.parameters(), lr=rate) for rate in (5.0, 0.45))
locally = {"local_optimizer": local, "local_steps": 1, "local_batch_size": 25}
task = npl.Federated(
    model, loss, server, public_clients=None, rounds=10, clip=0.1, sampling=sampling, **locally
)
npl.design(task, npl.Budget(epsilon=8, delta=1e-5)).save("plan.json")

for pause in (4, 10):
    plan, model = npl.Plan.load("plan.json"), torch.nn.Linear(20, 3)
    server = torch.optim.SGD(model.parameters(), lr=5.0)
    strategy = PlanStrategy(plan, model, server, clients=names, checkpoint="checkpoint.pt", scale_lr=True)
    with patch.multiple(TaskIdentity, _task_id=1, _run_id=1, _node_id=1):  # as Flower's runtime does
        strategy.start(grid, num_rounds=pause, timeout=60)
    assert (strategy.rounds_done, len(turns)) == (pause, 20 * pause)

assert sorted(turns) == sorted(2 * names)
assert (plan.privacy_unit, round(plan.epsilon, 1)) == ("client", 8)
features = torch.randn(1000, 20)
assert (model(features).argmax(1) == features[:, :3].argmax(1)).float().mean() > 0.6
