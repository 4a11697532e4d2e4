"""How a plan was designed. Nothing here enters the certificate."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class Record(BaseModel):
    """Frozen data that JSON can hold exactly."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Gain(Record):
    """The relative reduction of `measure` against uniform noise (0.05 is 5% lower), with a 95% interval."""

    measure: str
    estimate: float
    low: float
    high: float


class LayerRate(Record):
    """One trained parameter's advised rate, as a `factor` on the plan's `learning_rate`."""

    name: str
    """For people. Training goes by the model's order, so that wrapping a model changes nothing."""
    size: int = Field(ge=0)
    factor: float = Field(gt=0)


class DesignNotes(Record):
    """`method` made the plan; `requested` is what the user asked for, such as "auto"."""

    method: str
    requested: str
    objective: str
    floor: float
    seed: int
    evidence: Literal["exact", "public-data", "optimizer-only", "none"]
    verdict: str
    gain: Gain | None = None


def undesigned(verdict: str) -> DesignNotes:
    """For uniform noise that no design chose."""
    return DesignNotes(
        method="uniform",
        requested="uniform",
        objective="loss",
        floor=0.0,
        seed=0,
        evidence="none",
        verdict=verdict,
    )
