"""The one place where a framework that runs the training loop gets a say in a run.

Lightning calls a run's loader and optimizer as it would any others, and tells them nothing. So they ask
`current` at each point where that matters. Every documented way to start a run installs the adapter in
`integrations/lightning/`. Without that, a fit is refused, so it can never run unguarded.
"""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any, Protocol

from noiseplan.errors import NoiseplanError
from noiseplan.privacy.spent.progress import Progress

_PACKAGES = ("lightning.pytorch.", "pytorch_lightning.")


class Driver(Protocol):
    """A framework's loop over a loader. `steps` are those of an epoch, or None for the loader itself."""

    def length(self, steps: range | None) -> int: ...
    def batches(self, steps: range | None) -> Iterator[Any]: ...


class Host:
    """Stands for no framework."""

    def driver_of(self, loader: Any) -> Driver | None:
        """None if the caller is the user's own loop."""
        if caller_in("loops.fit_loop"):
            raise NoiseplanError("Under Lightning, import make_private from noiseplan.integrations.opacus.")
        return None

    def joins_ranks(self) -> bool:
        """Whether runs that the processes begin now, each alone, will be made one before any batch."""
        return False

    def before_saving(self, progress: Progress) -> None:
        """The optimizer is about to give its `state_dict`."""

    def before_loading(self, progress: Progress) -> None:
        """The optimizer is about to resume from a `state_dict`."""

    def before_pickling(self) -> None:
        """The loader is about to be copied, perhaps to another process."""


current = Host()


def caller_in(*modules: str, through_hooks: bool = False) -> FrameType | None:
    """The nearest frame of one of these modules of Lightning's, unless a hook of the user's is nearer."""
    frame = inspect.currentframe()
    while frame:
        if (name := frame.f_globals.get("__name__") or "").startswith(_PACKAGES):
            if name.endswith(modules):
                return frame
            if name.endswith("trainer.call") and not through_hooks:
                return None
        frame = frame.f_back
    return None
