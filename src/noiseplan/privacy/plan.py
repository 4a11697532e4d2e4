"""A certified plan: everything that training needs, and no data."""

from __future__ import annotations

import hashlib
import os
from dataclasses import KW_ONLY, asdict, dataclass, fields, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from noiseplan.errors import NoiseplanError
from noiseplan.privacy import checks, planfile
from noiseplan.privacy.assumptions import PrivacyUnit
from noiseplan.privacy.budget import Budget, check_budget, implied_selection_rho
from noiseplan.privacy.calibration import calibrate
from noiseplan.privacy.certificate import Certificate, certify
from noiseplan.privacy.checks import Floats
from noiseplan.privacy.geometry import Geometry
from noiseplan.privacy.notes import DesignNotes
from noiseplan.privacy.sampling import Sampling, check_sampling
from noiseplan.privacy.strategy import Strategy


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Plan:
    """Noise multipliers, their correlation and the run that they are certified for.

    A plan certifies itself when it is made or loaded, and cannot exist over its budget.
    `lr_scale` is advice on the learning rate, which training applies only when given `scale_lr=True`.

    >>> import noiseplan as npl
    >>> plan = npl.design(npl.Linear([0, 1 / 3]), npl.Budget(rho=1))
    >>> plan.steps, plan.charges.round(6).tolist(), round(plan.rho, 6)
    (2, [0.25, 0.75], 1.0)
    """

    noise_multipliers: Floats
    _: KW_ONLY
    sampling: Sampling
    budget: Budget
    clip: float
    notes: DesignNotes
    correlation: Strategy
    smooth_clip: bool
    loss_reduction: Literal["mean", "sum"]
    lr_scale: float
    privacy_unit: PrivacyUnit
    geometry: Geometry | None = None

    def __init__(
        self,
        noise_multipliers: ArrayLike,
        *,
        sampling: Sampling,
        budget: Budget,
        clip: float,
        notes: DesignNotes,
        correlation: Strategy | None = None,
        smooth_clip: bool = False,
        loss_reduction: Literal["mean", "sum"] = "mean",
        lr_scale: float = 1.0,
        privacy_unit: PrivacyUnit = "record",
        geometry: Geometry | None = None,
    ) -> None:
        sigmas = checks.multipliers(noise_multipliers)
        check_budget(budget, sampling)
        if correlation is None:
            correlation = Strategy.identity(len(sigmas))
        if not isinstance(correlation, Strategy) or correlation.steps != len(sigmas):
            raise NoiseplanError(
                f"correlation must be a Strategy of {len(sigmas):,} steps, not {correlation!r}."
            )
        if loss_reduction not in ("mean", "sum"):
            raise NoiseplanError(f'loss_reduction must be "mean" or "sum", not {loss_reduction!r}.')
        if not isinstance(notes, DesignNotes):
            raise NoiseplanError(f"notes must be DesignNotes, not {notes!r}.")
        if geometry is not None and not isinstance(geometry, Geometry):
            raise NoiseplanError(f"geometry must be another plan's geometry, or None, not {geometry!r}.")
        vars(self).update(
            geometry=geometry,
            noise_multipliers=checks.read_only(sigmas),
            sampling=sampling,
            budget=budget,
            clip=checks.positive("clip", clip),
            notes=notes,
            correlation=correlation,
            smooth_clip=bool(smooth_clip),
            loss_reduction=loss_reduction,
            lr_scale=checks.positive("lr_scale", lr_scale),
            privacy_unit=privacy_unit,
        )
        unit, spent, allowed = (
            ("rho", self.rho, budget.rho) if budget.rho else ("epsilon", self.epsilon, budget.epsilon)
        )
        if spent is None or allowed is None or not spent <= allowed * (1 + 1e-13):  # a sum's round-off
            raise NoiseplanError(
                f"The plan is overspent: its noise spends {unit} {spent:.9g}, over its budget of {budget}. "
                "Design it again for the budget you mean."
            )

    @cached_property
    def certificate(self) -> Certificate:
        return certify(
            self.noise_multipliers,
            self.sampling,
            self.budget.delta,
            bands=self.correlation.separation,
            selection_rho=self.budget.selection_rho,
            privacy_unit=self.privacy_unit,
        )

    @property
    def epsilon(self) -> float | None:
        return self.certificate.epsilon

    @property
    def delta(self) -> float | None:
        return self.certificate.delta

    @property
    def rho(self) -> float | None:
        return self.certificate.rho

    @property
    def steps(self) -> int:
        return len(self.noise_multipliers)

    @property
    def bands(self) -> int:
        return self.correlation.bands

    @property
    def charges(self) -> Floats:
        """The zCDP charge of each step to a record in its batch."""
        return checks.read_only(self.sampling.unit_charge / self.noise_multipliers**2)

    def strategy(self) -> sparse.csr_array:
        """C, where the noise is clip * diag(noise_multipliers) @ inv(C) @ z."""
        return self.correlation.sparse()

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the training run. Checkpoints store it, so what it covers can never change."""
        sizes = {"batch_size": 0, "records": 0} | asdict(self.sampling)
        settings = (
            f"{self.sampling.kind} {' '.join(map(str, sizes.values()))} "
            f"{self.clip.hex()} {self.smooth_clip:d} {self.loss_reduction} {self.steps} {self.bands}\n"
        )
        if self.privacy_unit != "record":
            settings += f"{self.privacy_unit}\n"
        if self.geometry:
            settings += self.geometry.identity()
        numbers = np.concatenate([self.noise_multipliers, self.correlation.values.ravel()]) + 0.0  # no -0.0
        return hashlib.sha256(settings.encode() + numbers.astype("<f8").tobytes()).hexdigest()

    def recalibrated(self, sampling: Sampling, *, selection_rho: float | None = None) -> Plan:
        """A plan to run instead of this one: the same shape and correlation, scaled for `sampling`.

        What the design found out (the verdict, the gain and `lr_scale`) no longer holds, and is dropped.

        Args:
            sampling: The new sampling.
            selection_rho: The selection's charge under its adjacency. By default, what the old one implies.

        Raises:
            NoiseplanError: If `sampling` cannot separate the bands, or be certified within the budget.

        >>> import noiseplan as npl
        >>> plan = npl.design(npl.Linear([0, 1 / 3]), npl.Budget(rho=1))
        >>> plan.recalibrated(npl.FixedOrder(batch_size=5, records=10)).charges.round(2).tolist()
        [0.33, 1.0]
        """
        check_sampling(sampling)
        if selection_rho is None:
            selection_rho = implied_selection_rho(self.budget.selection_rho, self.sampling, sampling)
        try:
            budget = replace(self.budget, selection_rho=selection_rho)
            sigmas = calibrate(self.charges, sampling, budget, bands=self.correlation.separation)
        except NoiseplanError as error:
            if selection_rho == self.budget.selection_rho:
                raise
            raise NoiseplanError(
                f"Under {sampling.adjacency} adjacency the selection is charged {selection_rho!r}, not "
                f"{self.budget.selection_rho:g}. {error}"
            ) from error
        growth = float(sampling.unit_charge / sigmas.max() ** 2 / self.charges.min())
        findings = {
            "floor": self.notes.floor * growth,
            "evidence": "none",
            "verdict": f"Recalibrated from {self.sampling}. Whether it helps here has not been tested.",
            "gain": None,
        }
        notes = self.notes.model_copy(update=findings)
        return replace(
            self, noise_multipliers=sigmas, sampling=sampling, budget=budget, notes=notes, lr_scale=1.0
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON, or raise NoiseplanError and leave any file at `path` as it was."""
        planfile.write(path, self.certificate, **self._arguments())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Plan:
        """Read a plan and certify it again: the file's own certificate is checked, never trusted.

        Raises:
            NoiseplanError: If the file is unreadable, damaged, edited, overspent or from a later release.
        """
        with planfile.blame(path):
            document = planfile.read(path)
            plan = cls(**document.arguments())
            document.check_claims(plan.certificate)
        return plan

    def _arguments(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def _content(self) -> tuple[object, ...]:
        return self.fingerprint, self.budget, self.notes, self.lr_scale

    def __eq__(self, other: object) -> bool:
        return self._content() == other._content() if isinstance(other, Plan) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._content())

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, noise_multipliers=checks.read_only(state["noise_multipliers"]))

    def __repr__(self) -> str:
        spent = (
            f"rho={self.rho:.6g}" if self.budget.rho else f"epsilon={self.epsilon:.6g}, delta={self.delta:g}"
        )
        return (
            f"Plan({self.notes.method!r}, steps={self.steps}, bands={self.bands}, {spent}, {self.sampling})"
        )
