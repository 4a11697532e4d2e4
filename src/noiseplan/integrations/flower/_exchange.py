"""Messages and their replies, each on its own clock, so that no node's timing decides another's.

Flower's `send_and_receive` cannot be used. It pulls all replies in one call, which blocks on any unfinished
upload and loses them all if one is broken, and it does not look again at its deadline.
"""

import math
import threading
import time
from collections.abc import Sequence

from flwr.app import Message
from flwr.serverapp import Grid

GRACE_SECONDS = 5.0  # the least time that a transfer gets to finish, if it is under way at the deadline
LONGEST_PAUSE = 3.0  # Flower's own
PULLS_PER_SECOND = 100  # by all waiting questions together
MOST_FAILURES = 3  # the SuperLink hands a reply out once, so a broken one does not come again


class Question:
    """One message, which is pushed at once. A thread of its own pulls the reply."""

    def __init__(self, grid: Grid, message: Message) -> None:
        self._grid, self._node = grid, message.metadata.dst_node_id
        self._thread: threading.Thread | None = None
        self._deadline = self._cutoff = self._ended = math.inf
        self._failures = 0
        self._reply: Message | None = None
        self._interruption: BaseException | None = None
        self.push_error: Exception | None = None
        try:
            self._id = next(iter(grid.push_messages([message])), "")
        except Exception as error:
            self._id, self.push_error = "", error
        if not self._id:
            self._ended = -math.inf

    @property
    def is_settled(self) -> bool:
        """Whether it was answered or failed within its own time, however long others were waited for."""
        return self._ended < self._cutoff

    @property
    def reply(self) -> Message | None:
        return self._reply if self.is_settled else None

    def listen(self, seconds: float, crowd: int) -> None:
        """Looks for the reply now, and until `seconds` have passed, as one of `crowd` questions."""
        if self._thread and self._thread.is_alive():
            return
        self._deadline = time.monotonic() + seconds
        self._cutoff = self._deadline + max(seconds, GRACE_SECONDS)
        if not self.is_settled:
            # A daemon, because nothing can end a pull that waits for an upload.
            self._thread = threading.Thread(target=self._poll, args=[crowd / PULLS_PER_SECOND], daemon=True)
            self._thread.start()

    def wait(self) -> None:
        if self._thread:
            self._thread.join(min(max(self._cutoff - time.monotonic(), 0), threading.TIMEOUT_MAX))
        if self._interruption:
            raise self._interruption

    def cancel(self) -> None:
        self._deadline = -math.inf

    def _poll(self, least_pause: float) -> None:
        start = time.monotonic()
        while True:
            is_last = time.monotonic() >= self._deadline
            if self._pull():
                self._ended = time.monotonic()
                return
            if is_last:
                return
            now = time.monotonic()
            pause = max(min((now - start) / 4, LONGEST_PAUSE), least_pause)
            time.sleep(max(min(pause, self._deadline - now), 0))

    def _pull(self) -> bool:
        """Whether that settled the question."""
        try:
            replies = list(self._grid.pull_messages([self._id]))
        except Exception:  # Flower parses a client's bytes here, and no reply may stop or mark the run
            self._failures += 1
            return self._failures >= MOST_FAILURES
        except BaseException as interruption:
            self._interruption = interruption
            return True
        replies = [reply for reply in replies if reply.metadata.reply_to_message_id == self._id]
        # The client writes this metadata, and must not be able to answer in another's place.
        self._reply = next((reply for reply in replies if reply.metadata.src_node_id == self._node), None)
        return bool(replies)


def exchange(grid: Grid, messages: Sequence[Message], timeout: float, crowd: int) -> list[Message]:
    """The replies that began to arrive within `timeout` of their own message's push, in the given order.

    `crowd` is the planned number of messages: the actual one would let a client set the others' pace.
    """
    questions = []
    try:
        for message in messages:
            questions.append(question := Question(grid, message))
            question.listen(timeout, crowd)
        for question in questions:
            question.wait()
    finally:
        for question in questions:
            question.cancel()
    # A fault of the server or its SuperLink must raise, and not pass for a round of silent clients.
    errors = [question.push_error for question in questions if question.push_error]
    if errors and len(errors) == len(questions):
        raise errors[0]
    grid.get_node_ids()
    return [question.reply for question in questions if question.reply is not None]
