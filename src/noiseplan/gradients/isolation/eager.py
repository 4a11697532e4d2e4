"""Holds torch.compile back where it would hide operations that must be seen, and tells who asked for it.

torch's own switch, `set_stance`, acts on the whole process. So the helper that reads it is wrapped, and
answers differently only in a thread that is under a `Seeing` mode.
"""

import sys
import threading
from collections.abc import Callable
from inspect import getclosurevars
from typing import Any

from torch._dynamo import eval_frame
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

Backend = Callable[..., Any]
"""As `torch.compile` takes one, with the user's options."""

_callback_for = eval_frame._callback_from_stance
_thread = threading.local()


class Seeing(TorchFunctionMode):
    """Under such a mode, compiled functions run as they were written."""


def requested_backend() -> Backend | None:
    """Of the innermost compiled function that is running uncompiled."""
    frame: Any = sys._getframe(1) if getattr(_thread, "has_held_back", False) else None
    while frame:
        if frame.f_globals is vars(eval_frame) and (callback := frame.f_locals.get("callback")):
            return _backend_of(callback)
        frame = frame.f_back
    return None


def backend_of(compiled: Callable[..., Any]) -> Backend | None:
    """Of a function that `torch.compile` returned."""
    callback = getclosurevars(compiled).nonlocals.get("callback")
    return _backend_of(callback) if callback else None


def _backend_of(callback: Any) -> Backend:
    for name in ("_torchdynamo_orig_backend", "_torchdynamo_orig_callable"):  # The second is torch 2.6's.
        while hasattr(callback, name):
            callback = getattr(callback, name)
    return callback


def _callback_in_this_thread(callback: Any) -> Any:
    if not callback or not any(map(Seeing.__instancecheck__, _get_current_function_mode_stack())):
        return _callback_for(callback)
    _thread.has_held_back = True
    # Under fullgraph=True, newer versions of torch raise unless they have counted a compiled frame.
    if (count := getattr(eval_frame, "set_fullgraph_compiled_frame_count", None)) and count(-1) >= 0:
        count(1)
    return None


eval_frame.skip_code(_callback_in_this_thread.__code__)  # Older versions of torch would try to compile it.
eval_frame._callback_from_stance = _callback_in_this_thread
