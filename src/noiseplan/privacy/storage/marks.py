"""The file that says how far a run has gone. It outlasts the process, and no checkpoint can turn it back."""

import os
from pathlib import Path
from typing import Literal

from platformdirs import user_state_path

from noiseplan.errors import NoiseplanError
from noiseplan.privacy.attempts import Attempt
from noiseplan.privacy.notes import Record
from noiseplan.privacy.storage import sealed

HOME = "NOISEPLAN_HOME"


class Mark(Record):
    version: Literal[1] = 1
    attempts: dict[str, Attempt]
    """By a random name for each."""


def home() -> Path:
    return Path(os.environ.get(HOME) or user_state_path("noiseplan")).expanduser().absolute()


def folder_of(fingerprint: str) -> Path:
    """Holds a mark for each run of that plan that was ever saved."""
    return home() / "runs" / fingerprint[:16]


def has_unfinished_run(fingerprint: str, steps: int) -> bool:
    def is_unfinished(path: Path) -> bool:
        try:
            return 0 < max(end for _, end in sealed.read(Mark, path).attempts.values()) < steps
        except NoiseplanError:
            return True

    return any(map(is_unfinished, folder_of(fingerprint).glob("*.json")))
