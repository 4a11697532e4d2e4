"""The plan's entry in an optimizer's state_dict: only what torch.load(weights_only=True) accepts."""

import hashlib
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor

from noiseplan.files import make_folder, replacing
from noiseplan.privacy.attempts import Attempt
from noiseplan.privacy.spent.progress import BEFORE_MARKS
from noiseplan.training.batches.signature import Signature
from noiseplan.training.state.saved_run import SavedRun, check_version, damaged

KEY = "noiseplan"
VERSION = 3
_ADDED_IN_3 = {"checksum", "shard", "attempts", "run", "saver", "lr_scale", "is_seeded", "earlier_runs"}


class Checkpoint(SavedRun):
    steps_taken: NonNegativeInt
    sizes: list[int]
    """Of the trained parameters, in the optimizer's order, which is the order of the history's columns."""
    shard: list[int] | None = None
    """Under `fully_shard`: which part of the parameters this state is for, and of how many."""
    geometry: list[dict[str, Tensor | float | None]] = Field(default_factory=list)
    """What each whitened layer has learned. It comes from releases alone."""
    input_size: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """What the first step measured, in a run at the advised rate."""
    lr_scale: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """What each update multiplies the saved rates by, or None at the advised rate."""
    advised_factor: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """What `scale_lr="advised"` multiplies them by."""
    layer_factors: list[Annotated[float, Field(gt=0, allow_inf_nan=False)]] = Field(default_factory=list)
    """A further factor for each trained parameter, in a run at a plan's rates by layer."""
    is_seeded: bool = False
    earlier_runs: NonNegativeInt = 0
    """That chose the plan's settings. The fingerprint does not cover them."""
    attempts: dict[str, Attempt] = Field(default_factory=dict)

    # A finished run has none of the rest. The last four are secret.
    run: str | None = Field(default=None, pattern="^[0-9a-f]+$")
    saver: str | None = None
    """The attempt that saved it."""
    records: int | None = None
    assignment: Tensor | None = None
    noise_history: Tensor | None = None
    signature: Signature | None = Field(default=None, strict=False)
    """Of the records and their order. Format 1 has none."""

    def sealed(self) -> dict[str, Any]:
        content = self.model_dump(exclude_unset=True)
        content["attempts"] = {name: list(span) for name, span in self.attempts.items()}
        return content | {"checksum": checksum(content)}

    @classmethod
    def opened(cls, entry: Mapping[str, Any]) -> Self:
        """Gives an earlier format the one attempt that it knows of, and a name that is the same each time."""
        content = {key: value for key, value in entry.items() if key != "checksum"}
        is_earlier = content.get("version") in (1, 2) and not _ADDED_IN_3 & entry.keys()
        if is_earlier:
            saved = cls.read(content, VERSION)
            known = {
                "attempts": {BEFORE_MARKS: Attempt(0, saved.steps_taken)},
                "run": checksum(content)[:24],
            }
            return saved.model_copy(update=known)
        check_version(content.get("version"), VERSION)
        if entry.get("checksum") != checksum(content):
            raise damaged("its checksum does not match")
        spans = {name: Attempt(*span) for name, span in content["attempts"].items()}
        return cls.read(content | {"attempts": spans}, VERSION)


def save_state(state: Mapping[str, Any], file: Path, *, secret: bool = False) -> None:
    make_folder(file.parent)
    with replacing(file, secret=secret) as stream:
        torch.save(state, stream)


def checksum(content: Mapping[str, Any]) -> str:
    def summary(value: object) -> object:
        if not isinstance(value, Tensor):
            return repr(value)
        data: Any = (
            value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy() if value.numel() else b""
        )
        return str(value.dtype), list(value.shape), zlib.crc32(data)

    return hashlib.sha256(json.dumps(content, default=summary, sort_keys=True).encode()).hexdigest()
