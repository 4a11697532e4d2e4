"""The file that makes a round final. It is written before the round's gradient touches the model."""

import os
import pickle
import secrets
import zipfile
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from pydantic import Field, NonNegativeInt
from torch import Tensor

from noiseplan.errors import NoiseplanError
from noiseplan.files import replacing
from noiseplan.training.state.saved_run import SavedRun, damaged

VERSION = 3
LOCK_SECONDS = 600


class Checkpoint(SavedRun):
    version: int = VERSION
    stamp: str = Field(default_factory=lambda: secrets.token_hex(16), pattern="^[0-9a-f]+$")
    """New with each write, so that a server can tell whether the file is still its own."""
    rounds_done: NonNegativeInt
    layout: list[str]
    server: dict[str, Any]
    """The model, optimizer and scheduler before the last round's step."""
    lr_scale: float = Field(default=1.0, gt=0, allow_inf_nan=False)
    """The factor on the saved optimizer's rates. Format 1 has none."""
    gradient: Tensor | None
    """The last round's noisy sum, negated and over the cohort's size, or None before the first round."""
    run: str | None = Field(default=None, pattern="^[0-9a-f]+$")
    """Names the mark of its progress. Formats 1 and 2 have none."""
    assumed: dict[str, list[int]] = Field(default_factory=dict)
    """Rounds that may have been run elsewhere, when a restart found no mark."""
    is_seeded: bool = False
    is_advised: bool = False
    aggregator: dict[str, Any] = Field(default_factory=lambda: {"whiteners": []})
    """The clip and the geometry before the last round's step."""
    measured: Tensor = Field(default_factory=lambda: torch.zeros(0))
    """What else the last round released, from which they learn."""
    sent: dict[str, str] | None = None
    """The model's key for each name that travels."""
    base: str | None = None
    """A digest of the frozen tensors that are too large to be in `server`."""

    # These are secret, and are left empty after the last round.
    clients: list[str] = Field(default_factory=list)
    nodes: dict[int, str] = Field(default_factory=dict)
    assignment: Tensor = Field(default_factory=lambda: torch.zeros(0))
    noise_history: Tensor = Field(default_factory=lambda: torch.zeros(0))


class CheckpointFile:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.realpath(path))
        # Only a loop of links is still a link.
        if os.path.islink(self.path) or os.path.isdir(self.path) or not os.path.isdir(self.path.parent):
            raise NoiseplanError(f"checkpoint must name a file in a folder that exists, not {self.path}.")
        self.name = f"The checkpoint {self.path}"
        self._stamp: str | None = None

    def read(self) -> Checkpoint | None:
        if not os.path.exists(self.path):
            return None
        try:
            with self.path.open("rb") as file:  # opened once, in case another server replaces it
                with zipfile.ZipFile(file) as archive:
                    intact = archive.testzip() is None  # torch writes checksums, and never reads them
                file.seek(0)
                content = torch.load(file, "cpu", weights_only=True) if intact else None
        except OSError as error:
            raise NoiseplanError(f"Cannot read {self.path}: {error.strerror}. Check the file.") from error
        except Exception:  # what torch raises depends on where the file is broken
            content = None
        if not isinstance(content, dict) or not {"version", "stamp"} <= content.keys():
            raise damaged("it is truncated, corrupted or another kind of file", self.name)
        checkpoint = Checkpoint.read(content, VERSION, self.name)
        self._stamp = checkpoint.stamp
        return checkpoint

    def write(self, checkpoint: Checkpoint) -> None:
        """Replaces the file whole and durably, unless another server has written it since we did."""
        try:
            with FileLock(f"{self.path}.lock", timeout=LOCK_SECONDS):
                if self.path.exists() and _stamp_of(self.path) != self._stamp:
                    raise NoiseplanError(
                        f"Another server has written {self.path}, so this one stops before it repeats a "
                        "round. Run one server at a time."
                    )
                self._replace(checkpoint)
        except (OSError, RuntimeError) as error:  # torch reports a full disk as a RuntimeError
            raise NoiseplanError(
                f"Cannot write {self.path} ({error}), so the round was not released. Make the file "
                "writable and start the server again."
            ) from error
        self._stamp = checkpoint.stamp

    def _replace(self, checkpoint: Checkpoint) -> None:
        try:
            with replacing(self.path, secret=True) as file:
                torch.save(dict(checkpoint), file)
                file.flush()
                _stamp_of(Path(file.name))
        except (pickle.PickleError, AttributeError, TypeError) as error:
            raise NoiseplanError(
                "The optimizer or the scheduler holds an object that a checkpoint cannot restore safely. "
                "Keep their state to tensors, numbers and text, and give LambdaLR a plain function."
            ) from error


def _stamp_of(path: Path) -> object:
    """Also proves that the file opens. Mapping it leaves the tensors unread."""
    return torch.load(path, "cpu", weights_only=True, mmap=True)["stamp"]
