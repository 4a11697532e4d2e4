"""Keeps Lightning's checkpoints private to their owner, and puts the run's statement beside each."""

import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from noiseplan.errors import NoiseplanError
from noiseplan.files import make_folder
from noiseplan.privacy import statement
from noiseplan.privacy.progress import Progress
from noiseplan.training.lightning.callers import caller_in


def refuse_searches() -> None:
    """A search starts by saving a checkpoint, which it leaves behind if it fails."""
    if caller_in("tuner.lr_finder", "tuner.batch_size_scaling"):
        raise NoiseplanError(
            "lr_find and scale_batch_size take real steps, which spend the budget, and choose by a loss that "
            'has no noise. Use scale_lr="advised" or noiseplan.tune, and max_physical_batch_size.'
        )


def folder_being_loaded() -> Path | None:
    frame = caller_in("connectors.checkpoint_connector")
    path = frame and _local(frame.f_locals["self"].trainer.ckpt_path)
    return path.parent if path else None


def guard_checkpoints(trainer: Any, progress: Progress) -> None:
    strategy = trainer.strategy
    if getattr(getattr(strategy.save_checkpoint, "__self__", None), "progress", None) is progress:
        return
    for saver in trainer.checkpoint_callbacks:
        if saver.save_top_k == 0 and not saver.save_last:
            continue
        if folder := _local(saver.dirpath):
            make_folder(folder)
            is_default = folder.name == "checkpoints" and folder.is_relative_to(trainer.log_dir or "")
            if is_default and not saver.save_weights_only:
                warnings.warn(
                    f"Lightning saves checkpoints with its logs, in {folder}. Until the last step they are "
                    "as secret as the data. Give ModelCheckpoint a dirpath that you guard, or "
                    "save_weights_only=True, or pass enable_checkpointing=False.",
                    stacklevel=1,
                )
    files = _Files(strategy, progress)
    strategy.save_checkpoint, strategy.remove_checkpoint = files.save, files.remove


@dataclass(frozen=True)
class _Files:
    strategy: Any
    progress: Progress

    def save(self, checkpoint: dict[str, Any], filepath: Any, **options: Any) -> None:
        type(self.strategy).save_checkpoint(self.strategy, checkpoint, filepath, **options)
        if not (path := _local(filepath)):
            return
        if "optimizer_states" in checkpoint and not self.progress.is_finished:
            if path.exists():  # A plugin may write it later, or elsewhere.
                path.chmod(0o700 if path.is_dir() else 0o600)
            self.progress.travel_with(path.parent)
        statement.save(statement.statement_of(self.progress), _statement_of(path))

    def remove(self, filepath: Any) -> None:
        type(self.strategy).remove_checkpoint(self.strategy, filepath)
        if path := _local(filepath):
            _statement_of(path).unlink(missing_ok=True)


def _statement_of(checkpoint: Path) -> Path:
    """Several runs may share a folder, so each checkpoint has its own."""
    return checkpoint.with_name(f"{checkpoint.name}.{statement.NAME}")


def _local(path: Any) -> Path | None:
    text = os.fspath(path or "").removeprefix("file://")
    return Path(text).expanduser() if text and "://" not in text else None
