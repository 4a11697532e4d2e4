"""Shares simulated paths among the processes that torchrun started."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import distributed

from noiseplan.errors import NoiseplanError

Job = TypeVar("Job")
Result = TypeVar("Result")
_meetings = itertools.count()
_last_group: list[Any] = []
"""Kept until the next one ends: torch 2.6 deadlocks if a group is freed while its threads are still busy."""


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1
    group: Any = None

    def share(self, jobs: Sequence[Job], work: Callable[[Sequence[Job]], list[Result]]) -> list[Result]:
        """Each process works on its slice of the jobs, and all get every result, in order."""
        if self.size == 1:
            return work(jobs)
        mine: list[Result] | NoiseplanError
        try:
            mine = work(jobs[self.rank * len(jobs) // self.size : (self.rank + 1) * len(jobs) // self.size])
        except NoiseplanError as error:  # Raised in every process, or the others would wait for ever.
            mine = error
        parts: list[Any] = [None] * self.size
        distributed.all_gather_object(parts, mine, self.group)
        for part in parts:
            if isinstance(part, NoiseplanError):
                raise part
        return [result for part in parts for result in part]

    def broadcast(self, value: Result) -> Result:
        """The value that the first process holds."""
        box = [value]
        if self.size > 1:
            distributed.broadcast_object_list(box, 0, self.group)
        return box[0]


@contextmanager
def joined() -> Iterator[Team]:
    """The processes of this job, leaving torch.distributed as it was found."""
    running = distributed.is_available() and distributed.is_initialized()
    if not running and (int(os.environ.get("WORLD_SIZE", "1")) == 1 or "MASTER_ADDR" not in os.environ):
        yield Team()
        return
    group = None
    if running:
        group = distributed.new_group(backend="gloo")
    else:
        # Keys of our own, so that the user's later init_process_group meets no stale addresses.
        store, rank, size = next(distributed.rendezvous("env://"))
        store = distributed.PrefixStore(f"noiseplan-{next(_meetings)}", store)
        distributed.init_process_group("gloo", store=store, rank=rank, world_size=size)
    try:
        yield Team(distributed.get_rank(), distributed.get_world_size(), group)
    finally:
        _last_group[:] = [group or distributed.group.WORLD]
        distributed.destroy_process_group(group)
