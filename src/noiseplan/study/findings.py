"""What a study found, as the data that reports read. `Study` explains the fields, and can save them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from noiseplan.allocate.linearity import PropagationCheck
from noiseplan.allocate.response import Array
from noiseplan.privacy.plan import Plan
from noiseplan.study.rows import Row


@dataclass(frozen=True, kw_only=True, eq=False)
class Findings:
    verdict: str
    best: str
    warnings: tuple[str, ...] = ()
    outside_certificate: bool = False
    objective: str = field(repr=False)
    plans: Mapping[str, Plan] = field(repr=False)
    design_seconds: Mapping[str, float] = field(repr=False)
    lr_scales: Mapping[str, float] = field(repr=False)
    rows: tuple[Row, ...] = field(default=(), repr=False)
    baselines: tuple[Row, ...] = field(default=(), repr=False)
    survival: Array = field(repr=False)
    propagation: PropagationCheck | None = field(default=None, repr=False)
    notes: tuple[str, ...] = field(default=(), repr=False)
