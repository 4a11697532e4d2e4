"""What the server and its clients say to each other. Deployed clients rely on it, so it can only grow."""

from flwr.app import ConfigRecord, Message

ASK_NAME = "query.client_name"
NAME = "client-name"
"""The key of a client's name, in its node's configuration and in a message's `RECORD`."""
RECORD = "noiseplan"
SEED = "seed"


def naming(name: str, seed: int | None = None) -> dict[str, ConfigRecord]:
    return {RECORD: ConfigRecord({NAME: name} if seed is None else {NAME: name, SEED: seed})}


def seed_in(message: Message) -> int | None:
    seed = message.content.config_records[RECORD].get(SEED)
    return seed if isinstance(seed, int) else None


def name_in(message: Message) -> str | None:
    if message.has_error():
        return None
    name = message.content.config_records.get(RECORD, ConfigRecord()).get(NAME)
    return name if isinstance(name, str) else None
