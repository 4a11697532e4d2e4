"""The client's side: a name that outlasts its connection, and a reply that the server can use."""

import logging
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, Context, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import adaptiveclipping_mod, fixedclipping_mod
from flwr.common.constant import ErrorCode

from noiseplan.errors import NoiseplanError
from noiseplan.integrations.flower import _wire as wire

PARTITION = "partition-id"
NO_UPDATE = "This client has no update. Its own log says why."
_MODS = "Remove Flower's clipping mods from the client: the server clips, and sends them no clipping norm."
_ONLY_TRAINED = (
    " Frozen weights do not travel. Build the server's base model here and load with strict=False, or give "
    "the server's start() the whole state_dict as initial_arrays."
)
_log = logging.getLogger("noiseplan.client")


class NamedClientApp(ClientApp):
    """A ClientApp that trains only in its own place: its node's `client-name`, or else its `partition-id`.

    Its `@app.train()` function replies with one ArrayRecord, the weights after local training. Only the
    trained ones leave the client, and in the first rounds at the advised rate, the size of its inputs.

    Raises:
        NoiseplanError: On a message, if the node has no name or another's, or the reply would count as zero.

    >>> app = NamedClientApp()
    >>> @app.train()
    ... def train(message, context):  # a real one trains these arrays first
    ...     return Message(RecordDict({"arrays": message.content["arrays"]}), reply_to=message)
    """

    def __call__(self, message: Message, context: Context) -> Message:
        kind = message.metadata.message_type
        if kind not in (wire.ASK_NAME, MessageType.TRAIN):
            return super().__call__(message, context)
        name = _name_of(context)
        if fixedclipping_mod in self._mods or adaptiveclipping_mod in self._mods:
            _log.error(_MODS)
            raise NoiseplanError(_MODS)  # Already when asked for its name, so before any round is spent.
        if kind == wire.ASK_NAME:
            return Message(RecordDict({**wire.naming(name)}), reply_to=message)
        if wire.name_in(message) != name:
            raise NoiseplanError(
                f"This node is {name!r}, and the server did not address it so. Run PlanStrategy on the "
                f"server, and keep a node's {wire.NAME} for the whole run."
            )
        try:
            return self._train(message, context, name)
        except Exception as error:  # Flower sends an error's text to the server, and it may tell of the data.
            remedy = _ONLY_TRAINED if "Missing key(s) in state_dict" in str(error) else ""
            _log.exception("This client's reply counts as zero: %s%s", error, remedy)
        raise NoiseplanError(NO_UPDATE)

    def _train(self, message: Message, context: Context, name: str) -> Message:
        sent = message.content.array_records["arrays"]
        shapes = {key: tuple(array.shape) for key, array in sent.items()}
        floats = [key for key, array in sent.items() if array.dtype.startswith("float")]
        trained = wire.read(message, wire.TRAINED, list) or floats  # A server of release 90e40fb names none.
        aliases = dict(zip(trained, wire.read(message, wire.ALIASES, list) or trained, strict=True))
        if (seed := wire.read(message, wire.SEED, int)) is not None:
            _seed_generators(seed)
        with input_sizes(wire.read(message, wire.FIRST_LAYER, list)) as sizes:
            reply = super().__call__(message, context)
        given = _arrays_of(reply)
        arrays = ArrayRecord({key: _usable(given, key, aliases[key], shapes[key]) for key in trained})
        reply.content = RecordDict(
            {"arrays": arrays, **wire.naming(name, {wire.INPUT_SIZE: sizes[0]} if sizes else None)}
        )
        return reply


def _name_of(context: Context) -> str:
    name = context.node_config.get(wire.NAME)
    if name is None and PARTITION in context.node_config:
        return str(context.node_config[PARTITION])
    if not isinstance(name, str) or not name:
        raise NoiseplanError(
            f"This node's {wire.NAME} is {name!r}. Give it a {PARTITION}, or the client's name as quoted "
            f"text: flower-supernode --node-config '{wire.NAME}=\"clinic-7\"'."
        )
    return name


def _arrays_of(reply: Message) -> ArrayRecord:
    if reply.has_error():
        remedy = _MODS if reply.error.code == ErrorCode.MOD_FAILED_PRECONDITION else ""
        raise NoiseplanError(f"The reply is an error ({reply.error.reason}). {remedy}".strip())
    records = list(reply.content.array_records.values())
    if len(records) != 1:
        raise NoiseplanError(
            f"The train function replied with {len(records)} ArrayRecords. Reply with one, such as "
            "ArrayRecord(model.state_dict())."
        )
    return records[0]


def _usable(given: ArrayRecord, key: str, alias: str, shape: tuple[int, ...]) -> Array:
    """The server checks the same, and must keep silent."""
    if (array := given.get(key, given.get(alias))) is None:
        raise NoiseplanError(
            f"The reply has no array {key!r}, and its names start with {list(given)[:3]}. Reply with the "
            "names that were received. To exchange PEFT's adapter state, pass it as initial_arrays."
        )
    values = array.numpy()
    if values.shape != shape or values.dtype.kind != "f":
        raise NoiseplanError(
            f"The array {key!r} has the shape {values.shape} and the type {values.dtype}. Reply with "
            f"floating-point values of the shape {shape}."
        )
    if not np.isfinite(values).all():
        raise NoiseplanError(
            f"The array {key!r} holds NaN or infinity. Lower the local learning rate, and check this "
            "client's records."
        )
    return array


def _seed_generators(seed: int) -> None:
    """Simulated clients share a process, where how much one draws would shift the next one's draws."""
    seeds = np.random.SeedSequence(seed).generate_state(3).tolist()  # equal seeds would give equal draws
    random.seed(seeds[0])
    np.random.seed(seeds[1])  # noqa: NPY002
    if torch := sys.modules.get("torch"):  # a client that does without torch should not import it
        torch.manual_seed(seeds[2])


@contextmanager
def input_sizes(shape: list[int] | None) -> Iterator[list[float]]:
    """Collects the root mean square of the first training batch at the layer whose weight has this shape."""
    found: list[float] = []
    if not (shape and (torch := sys.modules.get("torch"))):
        yield found
        return
    thread = threading.get_ident()  # The hook is global, and simulated clients may share a process.

    def look(layer: Any, inputs: tuple[Any, ...]) -> None:
        if found or threading.get_ident() != thread or not (inputs and torch.is_grad_enabled()):
            return
        is_plain = isinstance(layer, torch.nn.Linear | torch.nn.modules.conv._ConvNd)
        with suppress(RuntimeError):  # Under torch.func the values cannot be read.
            if is_plain and layer.weight.requires_grad and list(layer.weight.shape) == shape:
                found.extend(filter(None, [float(inputs[0].detach().float().square().mean().sqrt())]))

    with torch.nn.modules.module.register_module_forward_pre_hook(look):
        yield found
