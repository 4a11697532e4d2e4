"""Which node speaks for which client. The plan samples names, and nodes come and go."""

import time
from collections import Counter
from collections.abc import Iterable

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from noiseplan.errors import NoiseplanError
from noiseplan.integrations.flower._wire import ASK_NAME, NAME, name_in

POLL_SECONDS = 0.25


class Roster:
    def __init__(self, clients: Iterable[str]) -> None:
        names = list(clients) if isinstance(clients, Iterable) and not isinstance(clients, str) else []
        if not names or not all(isinstance(name, str) and name for name in names):
            raise NoiseplanError(
                f"clients must list every client's name as text, the {NAME} in its node's configuration."
            )
        self.names = sorted(map(str, names))
        self._enrolled = set(self.names)
        if len(self._enrolled) < len(names):
            raise NoiseplanError(
                "A name appears twice in clients, which would double that client's turns. List each once."
            )
        self.nodes: dict[int, str] = {}
        """A node keeps the first name it gave, so its data cannot move on to a second place."""
        self._questions: dict[str, int] = {}  # unanswered, by message id
        self._seen: set[int] = set()

    def connected(self, grid: Grid, timeout: float) -> dict[str, int]:
        """The node of each client that has exactly one. Of two claimants, either may hold another's data."""
        online = set(grid.get_node_ids())
        self._ask(grid, online, timeout)
        claims = {node: self.nodes[node] for node in online & self.nodes.keys()}
        claimants = Counter(claims.values())
        return {name: node for node, name in claims.items() if claimants[name] == 1}

    def wait_for(self, grid: Grid, count: int, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while len(self.connected(grid, deadline - time.monotonic())) < count:
            if time.monotonic() >= deadline:
                raise NoiseplanError(
                    f"Fewer than {count:,} of the clients connected in {timeout:g} s, and no round was "
                    f"started. Check that each node runs a NamedClientApp and has its own {NAME} from "
                    "clients, or lower min_clients."
                )
            time.sleep(POLL_SECONDS)

    def _ask(self, grid: Grid, online: set[int], timeout: float) -> None:
        """Asks every nameless node, sampled or not. Only newcomers are waited for: one may never answer."""
        self._questions = {question: node for question, node in self._questions.items() if node in online}
        if nameless := list(online - self.nodes.keys() - set(self._questions.values())):
            questions = grid.push_messages([Message(RecordDict(), node, ASK_NAME) for node in nameless])
            self._questions |= {q: node for q, node in zip(questions, nameless, strict=False) if q}
        newcomers = online - self._seen
        self._seen |= online
        deadline = time.monotonic() + timeout
        while self._questions:
            for reply in grid.pull_messages(list(self._questions)):
                node = self._questions.pop(reply.metadata.reply_to_message_id, None)
                if node is not None and (name := name_in(reply)) and name in self._enrolled:
                    self.nodes[node] = name
            if newcomers.isdisjoint(self._questions.values()) or time.monotonic() >= deadline:
                return
            time.sleep(POLL_SECONDS)
