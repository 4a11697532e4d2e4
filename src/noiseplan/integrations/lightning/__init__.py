"""Guards a run that Lightning's `Trainer` drives. It has no public names, and never imports Lightning."""

from collections.abc import Callable, Sized
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from noiseplan.errors import NoiseplanError
from noiseplan.integrations.lightning._checkpoints import guard_checkpoints, local_path
from noiseplan.integrations.lightning._fit import Fit, refuse_searches
from noiseplan.integrations.lightning._patches import patch
from noiseplan.integrations.lightning._ranks import COPIED, check_strategy
from noiseplan.privacy.spent.progress import Progress
from noiseplan.training.batches.signature import Signature
from noiseplan.training.host import Host, caller_in


class Lightning(Host):
    def driver_of(self, loader: Any) -> Fit | None:
        """None in the user's own hooks too, which may design a plan or loop over another loader."""
        frame = caller_in("loops.fit_loop")
        return Fit(frame.f_locals["self"].trainer, loader) if frame else None

    def joins_ranks(self) -> bool:
        """True in any of a trainer's hooks, such as `setup`."""
        if frame := caller_in("trainer.trainer", through_hooks=True):
            trainer = frame.f_locals["self"]
            if trainer.state.fn == "fit":
                check_strategy(trainer.strategy)
        return frame is not None

    def before_saving(self, progress: Progress) -> None:
        """Lightning may save before it has touched the loader, as when an exception comes first."""
        refuse_searches()
        if frame := caller_in("connectors.checkpoint_connector"):
            guard_checkpoints(frame.f_locals["self"].trainer, progress)

    def before_loading(self, progress: Progress) -> None:
        if frame := caller_in("connectors.checkpoint_connector"):
            guard_checkpoints(trainer := frame.f_locals["self"].trainer, progress)
            if path := local_path(trainer.ckpt_path):
                progress.travel_with(path.parent)

    def before_pickling(self) -> None:
        """A strategy that spawns does this before any process starts."""
        if caller_in("launchers.multiprocessing"):
            raise NoiseplanError(COPIED)


def feed_fit(loader: Any) -> None:
    """Gives a fit the loader that `configure_optimizers` has made and cannot return. Elsewhere, nothing."""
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
