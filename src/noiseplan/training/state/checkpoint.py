"""The plan's entry in an optimizer's state_dict: only what torch.load(weights_only=True) accepts."""

from pydantic import Field, NonNegativeInt
from torch import Tensor

from noiseplan.training.state.saved_run import SavedRun
from noiseplan.training.state.signature import Signature

KEY = "noiseplan"
VERSION = 2


class Checkpoint(SavedRun):
    steps_taken: NonNegativeInt
    records: int
    sizes: list[int]
    """Of the trained parameters, in the optimizer's order, which is the order of the history's columns."""
    assignment: Tensor
    noise_history: Tensor
    signature: Signature | None = Field(default=None, strict=False)
    """Of the records and their order. Format 1 has none."""
    geometry: list[dict[str, Tensor | float | None]] = Field(default_factory=list)
    """What each shaped layer has learned. It comes from releases alone."""
    input_size: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """What the first step measured, in a run at the advised rate."""
    advised_factor: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """What `scale_lr="advised"` multiplies the saved rates by."""
