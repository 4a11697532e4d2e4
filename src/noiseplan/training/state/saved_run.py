"""What every integration checks of a saved run. `name` is how messages refer to it."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from noiseplan.errors import NoiseplanError
from noiseplan.privacy.plan import Plan

NAME = "The checkpoint"
BEFORE_MARKS_WARNING = (
    "This state is from a release that did not record how far a run went. Any steps that followed it are "
    "not counted, so go on only from the latest one."
)


class SavedRun(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True, strict=True, frozen=True, extra="forbid")

    version: int
    plan: str
    """The plan's fingerprint."""

    @classmethod
    def read(cls, content: Mapping[str, Any], newest: int, name: str = NAME) -> Self:
        check_version(content.get("version"), newest, name)
        try:
            return cls.model_validate(dict(content))
        except ValidationError as error:
            first = error.errors()[0]
            raise damaged(f"{first['loc'][0]}: {first['msg']}", name) from None  # the error holds secrets


def check_version(version: object, newest: int, name: str = NAME) -> None:
    if isinstance(version, int) and version > newest:
        raise NoiseplanError(
            f"{name} has format {version}, and this release reads up to {newest}. Upgrade noiseplan."
        )


def check_position(plan: Plan, fingerprint: str, steps_taken: int, name: str = NAME) -> None:
    if fingerprint != plan.fingerprint:
        raise NoiseplanError(
            f"{name} belongs to another plan. Resume with the plan it was made with: load it from its file, "
            "as designing again can give another."
        )
    if not 0 <= steps_taken <= plan.steps:
        raise damaged("its position is before the start or past the end of the plan", name)


def damaged(detail: str, name: str = NAME) -> NoiseplanError:
    return NoiseplanError(
        f"{name} is damaged ({detail}). Restore an intact copy: an older checkpoint, or a new start, can "
        "spend budget again."
    )
