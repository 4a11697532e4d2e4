"""The memory that a benchmark's process has used."""

import resource
import sys


def peak_bytes() -> int:
    """macOS counts in bytes, and Linux in KiB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
