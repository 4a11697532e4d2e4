"""Gives a fit the plan's loader, when `configure_optimizers` has made one and has no way to return it."""

from collections.abc import Callable, Sized
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from noiseplan.integrations.lightning._patches import patch
from noiseplan.training.host import caller_in
from noiseplan.training.state.signature import Signature


def feed_fit(loader: Any) -> None:
    """Does nothing outside `configure_optimizers`."""
    frame = caller_in("core.optimizer", through_hooks=True)
    if frame and (task := frame.f_locals.get("model")) is not None:
        loop = task.trainer.fit_loop
        patch(loop._data_source, "dataloader", partial(_in_place_of, loader, task))
        loop._combined_loader = None  # The script may have had it set up, to get at its own loader.


def _in_place_of(loader: Any, task: Any, fetch: Callable[[], Any]) -> Any:
    """Only a loader of the same records is replaced. The step refuses the batches of any other."""
    own = fetch()
    is_plain = isinstance(own, DataLoader) and task.trainer.lightning_module is task
    if is_plain and loader._recorder.enabled and _are_alike(own.dataset, loader.dataset):
        return loader
    return own


def _are_alike(one: Any, other: Any) -> bool:
    if one is other or not isinstance(one, Sized):
        return one is other
    return len(one) == len(other) and Signature.of(one).agrees_with(Signature.of(other))
