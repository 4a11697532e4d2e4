"""What the server and its clients say to each other. Deployed clients rely on it, so it can only grow."""

from typing import Any, TypeVar

from flwr.app import ConfigRecord, Message

ASK_NAME = "query.client_name"
RECORD = "noiseplan"
"""The ConfigRecord that holds all of the keys below."""
NAME = "client-name"
"""Also the key of a client's name in its node's configuration."""
SEED = "seed"
TRAINED, ALIASES = "trained", "aliases"
"""The arrays that a reply must hold, and for each a second name that the train function may use."""
FIRST_LAYER, INPUT_SIZE = "first-layer", "input-size"
"""The server gives a weight's shape to ask for the size of that layer's inputs."""

_Value = TypeVar("_Value")


def naming(name: str, more: dict[str, Any] | None = None) -> dict[str, ConfigRecord]:
    return {RECORD: ConfigRecord({NAME: name, **(more or {})})}


def read(message: Message, key: str, kind: type[_Value]) -> _Value | None:
    if message.has_error():
        return None
    value = message.content.config_records.get(RECORD, ConfigRecord()).get(key)
    return value if isinstance(value, kind) else None


def name_in(message: Message) -> str | None:
    return read(message, NAME, str)
