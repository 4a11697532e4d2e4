"""Runs small arithmetic on one thread.

A pool's threads wait for each other after every operation. When another process holds a core, each wait
lasts until the scheduler's next turn, which is many times longer than a small operation.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from threadpoolctl import threadpool_limits


@contextmanager
def one_thread(is_wanted: bool = True) -> Iterator[None]:
    """For NumPy, SciPy and, if it is imported, torch. Each gets its own count back."""
    with ExitStack() as stack:
        if is_wanted and (torch := sys.modules.get("torch")):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        if is_wanted:
            stack.enter_context(threadpool_limits(1, "blas"))
        yield
