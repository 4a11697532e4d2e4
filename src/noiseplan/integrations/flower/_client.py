"""The client's side: a name that outlasts its connection."""

import random
import sys

import numpy as np
from flwr.app import Context, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp

from noiseplan.errors import NoiseplanError
from noiseplan.integrations.flower._wire import ASK_NAME, NAME, name_in, naming, seed_in


class NamedClientApp(ClientApp):
    """A ClientApp that trains only in the place of the name in its node's `client-name` setting.

    Its `@app.train()` function replies with one ArrayRecord, the weights after local training. Nothing else
    of that reply leaves the client.

    Raises:
        NoiseplanError: On a message, if the node has no name or another's, or the reply has other arrays.

    >>> app = NamedClientApp()
    >>> @app.train()
    ... def train(message, context):  # a real one trains these arrays first
    ...     return Message(RecordDict({"arrays": message.content["arrays"]}), reply_to=message)
    """

    def __call__(self, message: Message, context: Context) -> Message:
        kind = message.metadata.message_type
        if kind not in (ASK_NAME, MessageType.TRAIN):
            return super().__call__(message, context)
        name = context.node_config.get(NAME)
        if not isinstance(name, str) or not name:
            raise NoiseplanError(
                f"This node's {NAME} is {name!r}. Give it the client's name as quoted text: "
                f"flower-supernode --node-config '{NAME}=\"clinic-7\"'."
            )
        if kind == ASK_NAME:
            return Message(RecordDict({**naming(name)}), reply_to=message)
        if name_in(message) != name:
            raise NoiseplanError(
                f"This node is {name!r}, and the server did not address it so. Run PlanStrategy on the "
                f"server, and keep a node's {NAME} for the whole run."
            )
        # The server says nothing of a bad reply, so a mistake has to show here.
        shapes = {key: tuple(array.shape) for key, array in message.content.array_records["arrays"].items()}
        if (seed := seed_in(message)) is not None:
            _seed_generators(seed)
        reply = super().__call__(message, context)
        if reply.has_error():
            return reply
        records = list(reply.content.array_records.values())
        if len(records) != 1:
            raise NoiseplanError(
                f"The train function replied with {len(records)} ArrayRecords. Reply with one, such as "
                "ArrayRecord(model.state_dict())."
            )
        for key, array in records[0].items():
            if shapes.get(key) != tuple(array.shape):
                raise NoiseplanError(
                    f"The server's model has no array {key!r} of shape {tuple(array.shape)}. Reply with the "
                    "names and shapes that were received."
                )
        reply.content = RecordDict({"arrays": records[0], **naming(name)})
        return reply


def _seed_generators(seed: int) -> None:
    """Simulated clients share a process, where how much one draws would shift the next one's draws."""
    seeds = np.random.SeedSequence(seed).generate_state(3).tolist()  # equal seeds would give equal draws
    random.seed(seeds[0])
    np.random.seed(seeds[1])  # noqa: NPY002
    if torch := sys.modules.get("torch"):  # a client that does without torch should not import it
        torch.manual_seed(seeds[2])
