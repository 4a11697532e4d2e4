"""Which node speaks for which client. The plan samples names, and nodes come and go."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping, Set
from numbers import Integral

from flwr.app import Message, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from noiseplan.arguments import is_a_list
from noiseplan.errors import NoiseplanError
from noiseplan.integrations.flower._exchange import Question
from noiseplan.integrations.flower._wire import ASK_NAME, NAME, name_in

POLL_SECONDS = 0.25
PATIENCE_SECONDS = 2.0
"""For other nodes to connect, while none that has can take part."""
_PLAIN_APP = (
    "The clients do not know the question for their name. Build them on NamedClientApp, not ClientApp."
)
_UNKNOWN_QUESTION = "No query function registered", "Invalid message type"
"""Flower's words for it, with a train function and with a `client_fn`."""


class Roster:
    def __init__(self, clients: Iterable[str | int]) -> None:
        names = list(clients) if is_a_list(clients) or isinstance(clients, Set | Mapping) else []
        if not names or not all(isinstance(name, str | Integral) and str(name) for name in names):
            raise NoiseplanError(
                f"clients must list every client's name: the {NAME} or partition-id of its node."
            )
        self.names = sorted(map(str, names))
        self._enrolled = set(self.names)
        if len(self._enrolled) < len(names):
            raise NoiseplanError(
                "A name appears twice in clients, which would double that client's turns. List each once."
            )
        self.nodes: dict[int, str] = {}
        """A node keeps the first name it gave, so its data cannot move on to a second place."""
        self._questions: dict[int, Question] = {}  # unanswered, by node
        self._seen: set[int] = set()
        self._unfit: dict[int, str] = {}  # why its last answer gave no name from `clients`, by node

    def connected(self, grid: Grid, timeout: float) -> dict[str, int]:
        """The node of each client, once each newcomer has given its name or had `timeout` to do so."""
        online = self._ask(grid, timeout)
        for question in self._questions.values():
            question.wait()
        return self._named(online)

    def wait_for(self, grid: Grid, count: int, timeout: float) -> None:
        deadline = (last_hope := time.monotonic()) + timeout
        while count and len(self._named(online := self._ask(grid, timeout))) < count:
            if not (reason := self._why_hopeless(online, count)):
                last_hope = time.monotonic()
            elif time.monotonic() >= min(last_hope + PATIENCE_SECONDS, deadline):
                raise NoiseplanError(f"No connected node can take part, and no round was started. {reason}")
            if time.monotonic() >= deadline:
                raise NoiseplanError(
                    f"Fewer than {count:,} of the clients connected in {timeout:g} s, and no round was "
                    f"started. Check that each node runs a NamedClientApp and has its own {NAME} from "
                    "clients, or lower min_clients."
                )
            time.sleep(POLL_SECONDS)

    def _why_hopeless(self, online: set[int], count: int) -> str | None:
        """If no node can take part. All run one ClientApp, so plain ones need not number `count`."""
        if self.nodes or not online or not online <= self._unfit.keys():
            return None
        reasons = [self._unfit[node] for node in sorted(online)]
        return reasons[0] if len(online) >= count or set(reasons) == {_PLAIN_APP} else None

    def _ask(self, grid: Grid, timeout: float) -> set[int]:
        """Asks every nameless node, sampled or not, and returns the nodes that are online.

        Only newcomers get `timeout`, as a node may never answer. The others' answers are looked for once.
        """
        online = set(grid.get_node_ids())
        self._questions = {node: question for node, question in self._questions.items() if node in online}
        nameless = online - self.nodes.keys()
        for node in sorted(nameless):
            if node not in self._questions:
                self._questions[node] = Question(grid, Message(RecordDict(), node, ASK_NAME))
            self._questions[node].listen(0 if node in self._seen else timeout, len(nameless))
        self._seen |= online
        return online

    def _named(self, online: set[int]) -> dict[str, int]:
        """The node of each client that has exactly one. Of two claimants, either may hold another's data."""
        for node in [node for node, question in self._questions.items() if question.is_settled]:
            reply = self._questions.pop(node).reply
            if reply is not None and (name := name_in(reply)) and name in self._enrolled:
                self.nodes[node] = name
            elif reply is not None and (reason := _why_unfit(reply)):
                self._unfit[node] = reason
        claims = {node: self.nodes[node] for node in online & self.nodes.keys()}
        claimants = Counter(claims.values())
        return {name: node for node, name in claims.items() if claimants[name] == 1}


def _why_unfit(reply: Message) -> str | None:
    """In fixed words, so that no node's own text reaches the server's log. None if it may be passing."""
    if not reply.has_error():
        return f"Their names are not in clients. A name is a node's {NAME}, or else its partition-id."
    if any(words in str(reply.error.reason) for words in _UNKNOWN_QUESTION):
        return _PLAIN_APP
    if reply.error.code in (ErrorCode.CLIENT_APP_RAISED_EXCEPTION, ErrorCode.LOAD_CLIENT_APP_EXCEPTION):
        return "Their ClientApp fails when it is asked for its name, and their own logs say why."
    return None
