"""Guards a run that Lightning's `Trainer` drives. It has no public names, and never imports Lightning."""

from typing import Any

from noiseplan.errors import NoiseplanError
from noiseplan.integrations.lightning._checkpoints import guard_checkpoints, local_path
from noiseplan.integrations.lightning._fit import Fit, refuse_searches
from noiseplan.integrations.lightning._ranks import COPIED, check_strategy
from noiseplan.privacy.spent.progress import Progress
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
