"""A certified plan: everything that training needs, and no data."""

from __future__ import annotations

import hashlib
import os
from dataclasses import KW_ONLY, asdict, dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from noiseplan.errors import NoiseplanError
from noiseplan.privacy import checks, events, planfile, tiling
from noiseplan.privacy.assumptions import PrivacyUnit
from noiseplan.privacy.budget import (
    ROUND_OFF_OF_A_SUM,
    Budget,
    check_budget,
    check_unit,
    implied_selection_rho,
    share_spent,
)
from noiseplan.privacy.calibration import calibrate, own_budget
from noiseplan.privacy.certificate import Certificate, attach_runs, certify_runs
from noiseplan.privacy.checks import Floats
from noiseplan.privacy.geometry import Geometry
from noiseplan.privacy.ledger import all_runs
from noiseplan.privacy.notes import DesignNotes
from noiseplan.privacy.runs import Run, checked_run
from noiseplan.privacy.sampling import Sampling, check_sampling
from noiseplan.privacy.strategy import Strategy

if TYPE_CHECKING:
    from dp_accounting import DpEvent


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Plan:
    """Noise multipliers, their correlation and the run that they are certified for.

    A plan certifies itself when it is made or loaded, and cannot exist over its budget.
    `learning_rate` is the advised rate of the first parameter group, or None if the verdict says why not.
    `lr_scale` is for those who have a rate that suits uniform noise: the factor to put on it.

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
    learning_rate: float | None = None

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
        learning_rate: float | None = None,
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
            learning_rate=None if learning_rate is None else checks.positive("learning_rate", learning_rate),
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
        total = self.certificate
        if budget.spent:
            check_unit(budget, privacy_unit)
            total = certify_runs(all_runs([*budget.spent, self]), budget.delta)
        if not share_spent(budget, total) <= 1 + ROUND_OFF_OF_A_SUM:
            unit, spent = ("rho", total.rho) if budget.rho else ("epsilon", total.epsilon)
            spender = "with the earlier runs it" if budget.spent else "its noise"
            raise NoiseplanError(
                f"The plan is overspent: {spender} spends {unit} {spent:.9g}, over its budget of {budget}. "
                "Design it again for the budget you mean."
            )
        if budget.spent:  # a plan and its file stand alone
            vars(self).update(budget=own_budget(budget, self.certificate))

    @cached_property
    def certificate(self) -> Certificate:
        return certify_runs([self._run()], self.budget.delta)

    def _run(self) -> Run:
        bands, selection = self.correlation.separation, self.budget.selection_rho
        run = checked_run(self.noise_multipliers, self.sampling, bands, selection, self.privacy_unit)
        tiling.remember(run)
        return run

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

    def dp_event(self, group: int | None = None) -> DpEvent:
        """One record's steps as an event of dp-accounting, for an accountant with its default relation.

        Args:
            group: The record's group, or its batch in a fixed order. By default, the one that loses most.

        Raises:
            NoiseplanError: If the plan has no such group.

        >>> import noiseplan as npl
        >>> from dp_accounting.pld import PLDAccountant
        >>> plan = npl.design(npl.Linear([0, 1 / 3]), npl.Budget(epsilon=1, delta=1e-5))
        >>> round(PLDAccountant().compose(plan.dp_event()).get_epsilon(plan.delta), 3)
        1.0
        """
        return events.dp_event(self._run(), self.delta, group)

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

        What the design found out (its verdict, gain and advised rates) no longer holds, and is dropped.
        It keeps the plan's own budget, which knows of no earlier runs: `compose` gives the new total.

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
        unadvised: dict[str, Any] = {"notes": notes, "lr_scale": 1.0, "learning_rate": None}
        return replace(self, noise_multipliers=sigmas, sampling=sampling, budget=budget, **unadvised)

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
        return self.fingerprint, self.budget, self.notes, self.lr_scale, self.learning_rate

    def __eq__(self, other: object) -> bool:
        return self._content() == other._content() if isinstance(other, Plan) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._content())

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, noise_multipliers=checks.read_only(state["noise_multipliers"]))
        attach_runs(self.certificate, [self._run()])  # the first release pickled only its numbers

    def __repr__(self) -> str:
        spent = (
            f"rho={self.rho:.6g}" if self.budget.rho else f"epsilon={self.epsilon:.6g}, delta={self.delta:g}"
        )
        return (
            f"Plan({self.notes.method!r}, steps={self.steps}, bands={self.bands}, {spent}, {self.sampling})"
        )
