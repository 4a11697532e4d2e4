"""The plan's entry in an optimizer's state_dict: only what torch.load(weights_only=True) accepts."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError
from torch import Tensor

from noiseplan.errors import NoiseplanError
from noiseplan.integrations.opacus._signature import Signature

KEY = "noiseplan"
VERSION = 2


class Checkpoint(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True, strict=True, frozen=True, extra="forbid")

    version: int
    plan: str
    """The plan's fingerprint."""
    steps_taken: NonNegativeInt
    records: int
    sizes: list[int]
    """Of the trained parameters, in the optimizer's order, which is the order of the history's columns."""
    assignment: Tensor
    noise_history: Tensor
    signature: Signature | None = Field(default=None, strict=False)
    """Of the records and their order. Format 1 has none."""

    @classmethod
    def read(cls, state_dict: Mapping[str, Any]) -> "Checkpoint":
        entry = state_dict.get(KEY) if isinstance(state_dict, Mapping) else None
        if not isinstance(entry, Mapping):
            raise NoiseplanError(
                "This state has no position in a plan. Load the state_dict() of an optimizer that "
                "make_private returned."
            )
        if isinstance(version := entry.get("version"), int) and version > VERSION:
            raise NoiseplanError(
                f"The checkpoint has format {version}, and this release reads up to {VERSION}. "
                "Upgrade noiseplan."
            )
        try:
            return cls.model_validate(dict(entry))
        except ValidationError as error:
            first = error.errors()[0]
            raise damaged(f"{first['loc'][0]}: {first['msg']}") from None  # the error would print secrets


def damaged(detail: str) -> NoiseplanError:
    return NoiseplanError(f"The checkpoint is damaged ({detail}). Load an intact copy.")
