"""What a study found, as the data that reports read. `Study` explains the fields, and can save them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pydantic import InstanceOf

from noiseplan.allocate.linearity import PropagationCheck
from noiseplan.allocate.response import Array
from noiseplan.arguments import NonNegative, Positive
from noiseplan.privacy.plan import Plan
from noiseplan.request import Objective
from noiseplan.study.rows import Row


@dataclass(frozen=True, kw_only=True, eq=False)
class Findings:
    verdict: str
    best: str
    warnings: Sequence[str] = ()
    outside_certificate: bool = False
    objective: Objective = field(repr=False)
    plans: Mapping[str, InstanceOf[Plan]] = field(repr=False)
    design_seconds: Mapping[str, NonNegative] = field(repr=False)
    lr_scales: Mapping[str, Positive] = field(repr=False)
    rows: Sequence[InstanceOf[Row]] = field(default=(), repr=False)
    baselines: Sequence[InstanceOf[Row]] = field(default=(), repr=False)
    survival: Array = field(repr=False)
    propagation: PropagationCheck | None = field(default=None, repr=False)
    notes: Sequence[str] = field(default=(), repr=False)
