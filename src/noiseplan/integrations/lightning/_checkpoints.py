"""Keeps Lightning's checkpoints private to their owner, and puts the run's statement beside each."""

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from noiseplan.files import make_folder
from noiseplan.integrations.lightning._patches import patch, patcher_of
from noiseplan.privacy.spent import statement
from noiseplan.privacy.spent.progress import Progress
from noiseplan.training.state.checkpoint import KEY, save_state


def guard_checkpoints(trainer: Any, progress: Progress) -> None:
    files = patcher_of(trainer.strategy.save_checkpoint)
    if files and files.progress is progress:  # The ranks must agree on this: log_dir waits for them all.
        return
    files = _Files(trainer, progress)
    patch(trainer.strategy, "save_checkpoint", files.save)
    patch(trainer.strategy, "remove_checkpoint", files.remove)
    patch(trainer.fit_loop.epoch_loop.val_loop, "on_run_end", files.compare)
    for saver in trainer.checkpoint_callbacks:
        saves = getattr(saver, "save_top_k", 1) != 0 or getattr(saver, "save_last", False)
        if saves and (folder := local_path(getattr(saver, "dirpath", None))):
            make_folder(folder)
            is_default = folder.name == "checkpoints" and folder.is_relative_to(trainer.log_dir or "")
            if is_default and not getattr(saver, "save_weights_only", False):
                warnings.warn(
                    f"Lightning saves checkpoints with its logs, in {folder}. Until the last step they are "
                    "as secret as the data. Give ModelCheckpoint a dirpath that you guard, or "
                    "save_weights_only=True, or pass enable_checkpointing=False.",
                    stacklevel=1,
                )


@dataclass(frozen=True)
class _Files:
    trainer: Any
    progress: Progress

    def save(
        self, save: Callable[..., None], checkpoint: dict[str, Any], filepath: Any, **options: Any
    ) -> None:
        path = self._written(filepath)
        is_secret = any("records" in state.get(KEY, {}) for state in checkpoint.get("optimizer_states", []))
        plugin = self.trainer.strategy.checkpoint_io
        is_plain = type(getattr(plugin, "checkpoint_io", plugin)).__name__ == "TorchCheckpointIO"
        if path and is_secret and is_plain:
            save_state(checkpoint, path, secret=True)
        else:
            save(checkpoint, filepath, **options)
            if path and is_secret and path.exists():  # Another plugin may write it later, or elsewhere.
                path.chmod(0o700 if path.is_dir() else 0o600)
        if path and is_secret:
            self.progress.travel_with(path.parent)
        if path:
            statement.save(self._statement(), _statement_of(path))

    def remove(self, remove: Callable[..., None], filepath: Any) -> None:
        remove(filepath)
        if path := self._written(filepath):
            _statement_of(path).unlink(missing_ok=True)

    def compare(self, finish: Callable[[], Any]) -> Any:
        result = finish()
        choosers = [saver for saver in self.trainer.checkpoint_callbacks if getattr(saver, "monitor", None)]
        best = [path for saver in choosers for name in saver.best_k_models if (path := self._written(name))]
        spent = self._statement() if best else None  # It runs the accountant.
        for path in best:
            statement.restate(spent, _statement_of(path))
        return result

    def _written(self, path: Any) -> Path | None:
        """Only the first rank writes checkpoints."""
        return local_path(path) if self.trainer.is_global_zero else None

    def _statement(self) -> statement.Statement | None:
        """A later fit may train the weights in some other way."""
        is_ours = any(getattr(each, "progress", None) is self.progress for each in self.trainer.optimizers)
        return statement.statement_of(self.progress) if is_ours else None


def _statement_of(checkpoint: Path) -> Path:
    """Several runs may share a folder, so each checkpoint has its own."""
    return checkpoint.with_name(f"{checkpoint.name}.{statement.NAME}")


def local_path(path: Any) -> Path | None:
    text = os.fspath(path or "").removeprefix("file://")
    return Path(text).expanduser() if text and "://" not in text else None
