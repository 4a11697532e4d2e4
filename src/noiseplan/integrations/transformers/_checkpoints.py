"""What a Trainer's checkpoint folders hold of a plan's run."""

import json
import os
import re
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_callback import TrainerState
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from noiseplan.errors import NoiseplanError
from noiseplan.files import blame, make_folder, read_text, write_text
from noiseplan.integrations.transformers._ranks import together
from noiseplan.privacy.plan import Plan
from noiseplan.training.state.checkpoint import save_state
from noiseplan.training.state.saved_run import damaged

FINISHED_NAME = "finished_plan.txt"
"""Holds the plan's fingerprint. After the last step it takes the place of the secret state."""
PROGRESS_NAME = "plan_progress.txt"
"""Holds the plan's fingerprint and the latest step whose model was saved or returned. Trainer may keep no
checkpoint of that step, as when it keeps only the best."""
_SECRETS = "optimizer*.pt*"
"""Matches every rank's file, and the scratch file of one that was killed."""

Shard = tuple[int, int] | None
"""Under `fully_shard`, a rank and the number of ranks."""


def _optimizer_name(shard: Shard) -> str:
    return f"optimizer-{shard[0]}-of-{shard[1]}.pt" if shard else OPTIMIZER_NAME


def save_run(trainer: Any, folder: Path, shard: Shard) -> None:
    """Trainer's own state follows, and makes the checkpoint whole, once every rank's file is written."""
    args, is_last = trainer.args, trainer.state.global_step >= trainer.plan.steps
    with together(args):
        if args.should_save:
            # Another run may have used the folder, and its files must not pass for some of this one's.
            for file in (folder / FINISHED_NAME, *folder.glob(_SECRETS)):
                file.unlink(missing_ok=True)
            if is_last:
                write_text(folder / FINISHED_NAME, trainer.plan.fingerprint)
            else:
                save_state(trainer.lr_scheduler.state_dict(), folder / SCHEDULER_NAME)
    with together(args):
        if not is_last and (shard or args.should_save):
            save_state(trainer.optimizer.state_dict(), folder / _optimizer_name(shard), secret=True)


def load_sharded_run(trainer: Any, folder: Path, shard: Shard) -> None:
    for part, name in (trainer.optimizer, _optimizer_name(shard)), (trainer.lr_scheduler, SCHEDULER_NAME):
        part.load_state_dict(torch.load(folder / name, weights_only=True))


def is_finished(folder: str | Path) -> bool:
    return Path(folder, FINISHED_NAME).is_file()


def note_progress(output_dir: str, plan: Plan, step: int) -> None:
    make_folder(Path(output_dir))
    text = f"{plan.fingerprint} {step}"
    write_text(Path(output_dir, PROGRESS_NAME), f"{text} {zlib.crc32(text.encode()):08x}")


def _progress(output_dir: str | Path) -> tuple[str, int]:
    """The fingerprint of the folder's latest run, and its step."""
    if not (file := Path(output_dir, PROGRESS_NAME)).is_file():
        return "", 0
    with blame(file):
        # Release 90e40fb wrote no checksum.
        found = re.fullmatch(r"(([0-9a-f]{64}) (\d+))(?: ([0-9a-f]{8}))?", read_text(file).strip())
        if not found or found[4] not in (None, f"{zlib.crc32(found[1].encode()):08x}"):
            raise NoiseplanError(
                "It is damaged, and should say how far this folder's run went. Restore it, or delete it: "
                "any steps that are then taken again are charged again."
            )
    return found[2], int(found[3])


def check_not_repeated(folder: str | None, step: int, output_dir: str, plan: Plan, is_designed: bool) -> None:
    """A new start only gets a warning: it may be on other records.

    A plan that `is_designed` by the trainer becomes another with any edit of the script, unknown to its user.
    """
    if folder is None:
        fingerprint, reached = _progress(output_dir)
        if reached and fingerprint == plan.fingerprint:
            warnings.warn(
                f"{output_dir} holds a run of this plan that reached step {reached:,}. On the same records, "
                "a new start spends the budget again. To go on, pass resume_from_checkpoint=True.",
                stacklevel=3,
            )
        elif reached and is_designed:
            warnings.warn(
                f"{output_dir} holds a run with other settings that reached step {reached:,}. On the same "
                "records, the two budgets add up, and this run's statement counts only its own. `compose` "
                "gives the total.",
                stacklevel=3,
            )
        return
    for run in (Path(folder).resolve().parent, output_dir):
        fingerprint, reached = _progress(run)
        if fingerprint == plan.fingerprint and reached > step:
            raise NoiseplanError(
                f"{folder} is at step {step:,}, and its run has reached step {reached:,} of {plan.steps:,}. "
                "Taking those steps again would spend more than the certificate says. Resume from the latest "
                "step, or load this checkpoint's model without training. To take them again at "
                f"that cost, delete {Path(run, PROGRESS_NAME)}."
            )


def located(wanted: str | os.PathLike[str] | bool, output_dir: str) -> tuple[Path, int]:
    """The checkpoint's folder and step."""
    if wanted is True:
        wanted = os.path.isdir(output_dir) and get_last_checkpoint(output_dir)
        if not wanted:
            raise NoiseplanError(f"{output_dir} holds no checkpoint. To start a run, call train() alone.")
    folder = Path(str(wanted))
    try:
        return folder, TrainerState.load_from_json(str(folder / TRAINER_STATE_NAME)).global_step
    except (OSError, TypeError, ValueError) as error:
        raise NoiseplanError(
            f"{folder} is not a whole checkpoint: its {TRAINER_STATE_NAME} is missing or damaged. Resume "
            f"from a {PREFIX_CHECKPOINT_DIR}-N folder that was written to its end."
        ) from error


def check_resumable(folder: Path, step: int, plan: Plan, shard: Shard) -> None:
    """Trainer itself would go on without the optimizer's state.

    Each rank reads only its own optimizer's file, so all must hear of one's refusal.
    """
    if is_finished(folder):
        if ((folder / FINISHED_NAME).read_text(errors="replace"), step) != (plan.fingerprint, plan.steps):
            raise NoiseplanError(
                f"{folder} is the end of another plan's run. To train its model further, load the model and "
                "call train() alone. `compose` gives the total of both runs."
            )
    else:
        _check_has_state(folder, shard)
    others = set(folder.glob(_SECRETS)) - {folder / _optimizer_name(shard)}
    for file in filter(_is_broken, sorted(set(folder.iterdir()) - others)):
        raise damaged(f"{file.name} is truncated or corrupted", f"The checkpoint {folder}")


def _check_has_state(folder: Path, shard: Shard) -> None:
    own, count = _optimizer_name(shard), shard and shard[1]
    for file in folder.iterdir():
        found = re.fullmatch(r"optimizer(?:-\d+-of-(\d+))?\.pt", file.name)
        if found and (saved := int(found[1]) if found[1] else None) != count:
            raise NoiseplanError(
                f"{folder} is of a model {_layout(saved)}, and this one is {_layout(count)}. Each rank has "
                "its own part of the noise history, so resume as the run was started. Nothing is spent."
            )
    if not all((folder / name).is_file() for name in (own, SCHEDULER_NAME)):
        raise NoiseplanError(
            f"{folder} lacks {own} or {SCHEDULER_NAME}, so the run's place in its plan is lost. "
            "Resume from a checkpoint that has both, saved without save_only_model."
        )


def _layout(count: int | None) -> str:
    return f"under fully_shard with a world size of {count}" if count else "without fully_shard"


def _is_broken(file: Path) -> bool:
    """Trainer's own error would name no file, and torch never reads the checksums that it writes."""
    try:
        if file.suffix in (".pt", ".pth", ".bin"):
            with zipfile.ZipFile(file) as archive:
                return archive.testzip() is not None
        if file.suffix == ".safetensors":
            safe_open(file, "pt")
        if file.suffix == ".json":
            json.loads(file.read_bytes())
    except (OSError, ValueError, EOFError, RuntimeError, zlib.error, zipfile.BadZipFile, SafetensorError):
        return True
    return False


def warn_of_secrets(folder: str) -> None:
    """A model is saved to be shared, and its folder may be shared whole."""
    if any(Path(folder).glob(f"{PREFIX_CHECKPOINT_DIR}-*/{_SECRETS}")):
        warnings.warn(
            f"{folder} also holds checkpoints, which are as secret as the data. Before sharing the folder, "
            f"delete its {PREFIX_CHECKPOINT_DIR}-N folders, or save the model elsewhere.",
            stacklevel=3,
        )
