"""A certified plan: everything that training needs, and no data."""

from __future__ import annotations

import hashlib
import os
import re
import warnings
from contextlib import suppress
from dataclasses import KW_ONLY, asdict, dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field, InstanceOf
from scipy import sparse

from noiseplan.arguments import Must, Positive, UserPath, checked, validated
from noiseplan.errors import NoiseplanError
from noiseplan.files import blame
from noiseplan.privacy import checks, events
from noiseplan.privacy.assumptions import OMITTED_TUNING
from noiseplan.privacy.budget import (
    ROUND_OFF_OF_A_SUM,
    Budget,
    check_budget,
    check_unit,
    implied_selection_rho,
    share_spent,
)
from noiseplan.privacy.calibration import calibrate, own_budget
from noiseplan.privacy.certificate import Certificate, attach_runs, certify_runs, runs_of
from noiseplan.privacy.checks import Floats
from noiseplan.privacy.geometry import Geometry
from noiseplan.privacy.ledger import all_runs, remember
from noiseplan.privacy.notes import DesignNotes, LayerRate
from noiseplan.privacy.runs import PrivacyUnit, Run, checked_run
from noiseplan.privacy.sampling import Sampling, check_sampling
from noiseplan.privacy.storage import marks, planfile
from noiseplan.privacy.strategy import Strategy

if TYPE_CHECKING:
    from dp_accounting import DpEvent

Quantile = Annotated[Positive, Field(lt=1), Must("a number between 0 and 1")]

# Release 90e40fb stored no trials in a plan that it tuned, so only its verdict tells of them.
_TUNED = re.compile(r"Its learning rate, \S+, was tuned on private data: \d+ of (\d+) trials")


@validated("noise_multipliers", "sampling", "budget", "correlation")
@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """Noise multipliers, their correlation and the run that they are certified for.

    A plan certifies itself when it is made or loaded, and cannot exist over its budget.
    `learning_rate` is the advised rate of the first parameter group, or None if the verdict says why not.
    For a pretrained model it is the body's, and `layer_rates` has each trained parameter's factor on it.
    `lr_scale` is for those who have a rate that suits uniform noise: the factor to put on it.

    >>> import noiseplan as npl
    >>> plan = npl.design(npl.Linear([0, 1 / 3]), npl.Budget(rho=1))
    >>> plan.steps, plan.charges.round(6).tolist(), round(plan.rho, 6)
    (2, [0.25, 0.75], 1.0)
    """

    noise_multipliers: Floats | Any
    """Any list of numbers will do, and is replaced by a read-only array."""
    _: KW_ONLY
    sampling: Sampling
    budget: Budget
    clip: Positive
    notes: DesignNotes
    correlation: Strategy | Any = None
    """None stands for independent noise, and is replaced by that strategy."""
    smooth_clip: bool = False
    loss_reduction: Literal["mean", "sum"] = "mean"
    lr_scale: Positive = 1.0
    privacy_unit: PrivacyUnit = "record"
    geometry: Geometry | None = None
    learning_rate: Positive | None = None
    earlier: Annotated[tuple[InstanceOf[Run], ...], Must("a tuple of runs")] = ()
    """The runs that read private data to choose its settings. Its budget and certificate include them."""
    count_is_public: bool = False
    layer_rates: Annotated[tuple[InstanceOf[LayerRate], ...], Must("a tuple of layer rates")] = ()
    clip_quantile: Quantile | None = None
    """If set, federated rounds clip at this quantile of the updates' norms, and then rescale to `clip`."""

    def __post_init__(self) -> None:
        sigmas = checks.multipliers(self.noise_multipliers)
        check_budget(self.budget, self.sampling)
        correlation = checked("correlation", self.correlation, Strategy | None)
        if correlation is None:
            correlation = Strategy.identity(len(sigmas))
        if correlation.steps != len(sigmas):
            raise NoiseplanError(
                f"correlation must be a Strategy of {len(sigmas):,} steps, not {correlation!r}."
            )
        if self.clip_quantile and self.privacy_unit != "client":
            raise NoiseplanError('Only federated rounds follow a clip_quantile: set privacy_unit="client".')
        vars(self).update(noise_multipliers=sigmas, correlation=correlation)
        self._refuse_overspending()
        if self.budget.spent:  # A plan and its file stand alone.
            vars(self).update(budget=own_budget(self.budget, self.certificate))

    def _refuse_overspending(self) -> None:
        budget, total = self.budget, self.certificate
        if budget.spent:
            check_unit(budget, self.privacy_unit)
            total = certify_runs(all_runs([*budget.spent, self]), budget.delta)
        if not share_spent(budget, total) <= 1 + ROUND_OFF_OF_A_SUM:
            unit, spent = ("rho", total.rho) if budget.rho else ("epsilon", total.epsilon)
            spender = "with the earlier runs it" if budget.spent else "its noise"
            raise NoiseplanError(
                f"The plan is overspent: {spender} spends {unit} {spent:.9g}, over its budget of {budget}. "
                "Design it again for the budget you mean."
            )

    @cached_property
    def certificate(self) -> Certificate:
        return certify_runs([*self.earlier, self._run()], self.budget.delta)

    def _run(self) -> Run:
        selection = self.budget.selection_rho
        run = checked_run(self.noise_multipliers, self.sampling, self.bands, selection, self.privacy_unit)
        tuned = None if self.earlier else _TUNED.match(self.notes.verdict)
        omitted = 2 * int(tuned[1]) if tuned else 0  # Each trial had a score.
        run = replace(run, count_is_public=self.count_is_public, omitted_runs=omitted)
        remember(run)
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
        return events.dp_event(runs_of(self.certificate), self.delta, group)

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
        if self.clip_quantile:
            settings += f"quantile {self.clip_quantile.hex()}\n"
        numbers = np.concatenate([self.noise_multipliers, self.correlation.values.ravel()]) + 0.0  # no -0.0
        return hashlib.sha256(settings.encode() + numbers.astype("<f8").tobytes()).hexdigest()

    def recalibrated(self, sampling: Sampling, *, selection_rho: float | None = None) -> Plan:
        """A plan to run instead of this one: the same schedule and correlation, scaled for `sampling`.

        What the design found out (its verdict, gain and advised rates) no longer holds, and is dropped.
        It keeps the plan's own budget, and the runs that the plan carries.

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
            left = replace(budget, spent=[certify_runs(self.earlier, self.delta)] if self.earlier else [])
            sigmas = calibrate(self.charges, sampling, left, bands=self.bands)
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
        unadvised: dict[str, Any] = {"lr_scale": 1.0, "learning_rate": None, "layer_rates": ()}
        return replace(
            self, noise_multipliers=sigmas, sampling=sampling, budget=budget, notes=notes, **unadvised
        )

    @validated()
    def save(self, path: UserPath) -> None:
        """Write the plan as JSON, or raise NoiseplanError and leave any file at `path` as it was.

        Another plan there is kept beside it, if the checkpoints of an unfinished run may need it.
        """
        other = plan_at(Path(path)) or self
        if other.fingerprint != self.fingerprint and marks.has_unfinished_run(other.fingerprint, other.steps):
            warnings.warn(
                f"{path} held another plan, without which an unfinished run cannot resume. That one is kept "
                f"as {save_beside(other, Path(path))}.",
                stacklevel=3,
            )
        planfile.write(
            path, self.certificate, **{each.name: getattr(self, each.name) for each in fields(self)}
        )

    @classmethod
    @validated()
    def load(cls, path: UserPath) -> Plan:
        """Read a plan and certify it again: the file's own certificate is checked, never trusted.

        Raises:
            NoiseplanError: If the file is unreadable, damaged, edited, overspent or from a later release.
        """
        with blame(path):
            document = planfile.read(path)
            plan = cls(**document.arguments())
            document.check_claims(plan.certificate)
        if runs_of(plan.certificate)[-1].omitted_runs:
            warnings.warn(f"{path} is certified for its final run alone. {OMITTED_TUNING}", stacklevel=3)
        return plan

    def _content(self) -> tuple[object, ...]:
        earlier = tuple((run.label, run.identity) for run in self.earlier)
        advice = self.notes, self.lr_scale, self.learning_rate, self.layer_rates
        return self.fingerprint, self.budget, earlier, self.count_is_public, *advice

    def __eq__(self, other: object) -> bool:
        return self._content() == other._content() if isinstance(other, Plan) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._content())

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, noise_multipliers=checks.read_only(state["noise_multipliers"]))
        if (run := self._run()).omitted_runs:  # Its pickled certificate says that nothing was tuned.
            vars(self).pop("certificate", None)
        attach_runs(self.certificate, [*self.earlier, run])  # the first release pickled only its numbers

    def __repr__(self) -> str:
        spent = (
            f"rho={self.rho:.6g}" if self.budget.rho else f"epsilon={self.epsilon:.6g}, delta={self.delta:g}"
        )
        return (
            f"Plan({self.notes.method!r}, steps={self.steps}, bands={self.bands}, {spent}, {self.sampling})"
        )


def plan_at(path: Path) -> Plan | None:
    """The plan that a file holds, if it holds one."""
    with suppress(NoiseplanError), warnings.catch_warnings(action="ignore"):
        return Plan.load(path) if os.path.isfile(path) else None
    return None


def save_beside(plan: Plan, path: Path) -> Path:
    plan.save(kept := path.with_stem(f"{path.stem}-{plan.fingerprint[:8]}"))
    return kept
