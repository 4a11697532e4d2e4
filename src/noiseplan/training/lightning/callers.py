"""Lightning tells a loader and an optimizer nothing, so they look for it among their callers."""

import inspect
from types import FrameType

_PACKAGES = ("lightning.pytorch.", "pytorch_lightning.")


def caller_in(*modules: str) -> FrameType | None:
    """The nearest frame of one of these modules of Lightning's, unless a hook of the user's is nearer."""
    frame = inspect.currentframe()
    while frame:
        if (name := frame.f_globals.get("__name__") or "").startswith(_PACKAGES):
            if name.endswith(modules):
                return frame
            if name.endswith("trainer.call"):
                return None
        frame = frame.f_back
    return None
