"""A client takes a few gradient steps on its own records. NumPy will do: only the server needs torch."""

import numpy as np
from flwr.app import Array, ArrayRecord, Context, Message, RecordDict
from scipy.special import softmax

from noiseplan.integrations.flower import NamedClientApp

app = NamedClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    with np.load(context.node_config["records"]) as records:
        features, labels = records["features"], records["labels"]
    weight, config = message.content["arrays"]["weight"].numpy(), message.content["config"]
    for _ in range(config["local-steps"]):
        errors = softmax(features @ weight.T, axis=1) - np.eye(len(weight))[labels]
        weight = weight - config["local-rate"] * errors.T @ features / len(labels)
    return Message(RecordDict({"arrays": ArrayRecord({"weight": Array(weight)})}), reply_to=message)
