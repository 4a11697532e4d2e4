"""`compare`: whether plans beat uniform noise on one certificate, and whether that survives a wrong model."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

from noiseplan.allocate.response import Paths
from noiseplan.errors import DivergenceError, NoiseplanError
from noiseplan.models.problem import problem_of
from noiseplan.options import Options
from noiseplan.planner import design
from noiseplan.privacy.budget import Budget
from noiseplan.privacy.plan import Plan
from noiseplan.progress import Meter, meter
from noiseplan.simulate.batches import records_in
from noiseplan.simulate.team import Team, joined
from noiseplan.study import request, verdict
from noiseplan.study.bench import MAX_REPEATS, Bench, Protocol, candidate_of, opened
from noiseplan.study.cells import Cells
from noiseplan.study.result import Study
from noiseplan.study.rows import AS_DESIGNED, PRIVATE, RECOMPUTED, UNIFORM, Arm, tabulate
from noiseplan.study.variants import Variant, for_evaluation, perturbations, scale_rate


def compare(
    model: Any,
    budget: Budget,
    methods: Sequence[str] | None = None,
    objective: str = "loss",
    floor: float | None = None,
    seed: int = 0,
    *,
    plans: Mapping[str, Plan] | None = None,
    repeats: int = 8,
    tune_rate: bool = True,
    perturb: bool = True,
    transfer: Mapping[str, Any] | None = None,
    private_data: Any = None,
    folder: str | os.PathLike[str] | None = None,
    options: Options | None = None,
    progress: bool = False,
) -> Study:
    """Test `methods` ("auto" by default), and any finished `plans`, against uniform noise.

    Every plan runs `repeats` times on shared batches and noise that no design saw. For the loss objective
    each gets the same search for a learning rate, unless `tune_rate` is off. The plans are then run under
    the standard perturbations, unless `perturb` is off, and under the named models of `transfer`.
    `private_data` adds runs on private records, which no certificate covers. Finished cells are kept in
    `folder`, so that a stopped study resumes.

    >>> from noiseplan import Linear
    >>> study = compare(Linear([0, 1 / 3]), Budget(rho=1), transfer={"no decay": Linear([0, 1])})
    >>> study.verdict
    'Use auto: it beats uniform noise. With auto, exact error is 20.0% lower.'
    >>> study.warnings
    ('Under "no decay", auto loses to uniform noise: its exact error is 33.3% higher.',)
    """
    problem, plans = request.measurable(model), {} if plans is None else plans
    transfer, options = {} if transfer is None else transfer, Options() if options is None else options
    default = () if plans else ["auto"]
    wanted = request.check_methods(default if methods is None else methods, problem, options)
    if not isinstance(repeats, Integral) or not 2 <= repeats <= MAX_REPEATS:
        raise NoiseplanError(f"repeats must be an integer from 2 to {MAX_REPEATS:,}, not {repeats!r}.")
    design(model, budget, UNIFORM, objective, floor, seed, options=_for(UNIFORM, options))  # Checks them.
    request.check_plans(plans, wanted, problem, budget)
    request.check_transfer(transfer, problem)
    others = dict(transfer)
    if private_data is not None:
        others[PRIVATE] = request.on_private(model, private_data)

    with joined() if options.distributed else nullcontext(Team()) as team:
        cells = Cells(None if folder is None else Path(folder).absolute(), team)
        cells.prepare()
        work = _Work(Protocol(objective, int(seed), int(repeats), options, cells), budget, floor)
        base = for_evaluation(model)
        with opened(base, work.protocol, None) as bench:
            scenarios = work.scenarios(bench, base, perturb, others)
        # Its own identity: the records that a study reserves are not the ones that a design holds out.
        with opened(Variant(model, ()), work.protocol, None) as bench:
            for method in (UNIFORM, *wanted):
                if designed := work.designed(bench, model, method, f"{method} is left out", progress):
                    work.plans[method], work.seconds[method] = designed
        work.plans.update(plans)
        with meter(progress) as bar:
            return work.study(base, scenarios, bool(tune_rate) and objective == "loss", bar)


def examine(
    model: Any, plan: Plan, seconds: float, floor: float | None, options: Options, progress: bool
) -> Study:
    """The study of a plan just designed. For a robust plan, its other models are the transfer test."""
    model, *others = model if isinstance(model, list | tuple) else [model]
    if not request.is_measurable(problem := problem_of(model)):
        return _unmeasured(model, plan, seconds)
    name, notes, transfer, skipped = "the designed plan", plan.notes, {}, []
    for number, other in enumerate(others, 2):
        try:
            request.check_transfer({f"model {number}": other}, problem)
            transfer[f"model {number}"] = other
        except NoiseplanError as error:
            skipped.append(f"Model {number} is left out of the transfer test. {error}")
    study = compare(
        *(model, plan.budget, (), notes.objective, floor, notes.seed),
        plans={name: plan},
        transfer=transfer,
        options=options,
        progress=progress,
    )
    rows = tuple(replace(row, design_seconds=seconds) if row.method == name else row for row in study.rows)
    times = {**study.design_seconds, name: seconds}
    return replace(study, rows=rows, design_seconds=times, warnings=(*study.warnings, *skipped))


def _unmeasured(model: Any, plan: Plan, seconds: float) -> Study:
    gains = problem_of(model).unsimulated.propagation(candidate_of(plan).noise, Paths(0, 1)).gains.mean(0)
    name = plan.notes.method
    return Study(
        verdict=f"Unresolved: without public data, no run could be simulated. {plan.notes.verdict}",
        best=name,
        objective=plan.notes.objective,
        plans={name: plan},
        design_seconds={name: seconds},
        lr_scales={},
        survival=gains,
        notes=("The survival of noise comes from the optimizer alone, on a flat loss.",),
    )


def _for(method: str, options: Options) -> Options:
    """Bands are for the methods that can use them."""
    return options if method in ("auto", "correlated") else replace(options, bands=None)


@dataclass
class _Work:
    protocol: Protocol
    budget: Budget
    floor: float | None
    plans: dict[str, Plan] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def scenarios(
        self, bench: Bench, base: Variant, perturb: bool, others: Mapping[str, Any]
    ) -> dict[str, Variant]:
        """Each is opened once now, so that a fault in one shows before the long work."""
        changes = perturbations(bench.simulation) if perturb and bench.simulation else {}
        found = {name: base.then(change) for name, change in changes.items()}
        for name, model in others.items():
            if name in found:
                raise NoiseplanError(f"The name {name!r} in transfer is the study's own. Choose another.")
            found[name] = for_evaluation(model)
            with self._opened(name, found[name], None):
                pass
        return found

    def designed(
        self, bench: Bench, model: Any, method: str, loss: str, progress: bool = False
    ) -> tuple[Plan, float] | None:
        protocol = self.protocol
        settings = self.budget, method, protocol.objective, self.floor, protocol.seed
        make = partial(design, model, *settings, options=_for(method, protocol.options), progress=progress)
        try:
            return protocol.cells.plan(bench.name("plan", settings), make)
        except DivergenceError as error:
            self.warnings.append(f"{loss}. {error}")
            return None

    def study(self, base: Variant, scenarios: Mapping[str, Variant], tuned: bool, bar: Meter) -> Study:
        objective = self.protocol.objective
        with opened(base, self.protocol, bar) as bench:
            bench.expect(bar, len(self.plans), tuned, len(scenarios))
            bar.stage("tuning rates")
            rates = self._rates(bench, tuned)
            bar.stage("comparing plans")
            arms = {name: (plan, rates[name]) for name, plan in self.plans.items()}
            measured = {AS_DESIGNED: self._arms(bench, arms, self.seconds)}
            bar.stage("checking propagation")
            survival, check = bench.propagation(self.plans[UNIFORM])
            notes = self._notes(bench, tuned, bool(set(scenarios) - {PRIVATE}))
        for index, (name, variant) in enumerate(scenarios.items(), 1):
            bar.stage(f"transfer {index} of {len(scenarios)}")
            measured[name] = self._transferred(name, variant, arms, bar)
        rows = tabulate(measured)
        best, conclusion = verdict.conclude(rows, objective)
        warnings = [verdict.OUTSIDE] * (PRIVATE in scenarios) + verdict.losses(rows, objective)
        if check and not check.holds:
            warnings.append(f"{check.verdict} Trust the measured comparison, not the predicted survival.")
        return Study(
            verdict=conclusion,
            best=best,
            warnings=(*warnings, *self.warnings),
            outside_certificate=PRIVATE in scenarios,
            objective=objective,
            plans=self.plans,
            design_seconds=self.seconds,
            lr_scales=rates,
            rows=rows,
            survival=survival,
            propagation=check,
            notes=notes,
        )

    def _rates(self, bench: Bench, tuned: bool) -> dict[str, float]:
        alike = {(plan.fingerprint, plan.lr_scale): plan for plan in self.plans.values()}
        found = {key: bench.rate(plan) if tuned else 1.0 for key, plan in alike.items()}
        return {name: found[plan.fingerprint, plan.lr_scale] for name, plan in self.plans.items()}

    def _transferred(
        self, name: str, variant: Variant, arms: Mapping[str, tuple[Plan, float]], bar: Meter
    ) -> dict[str, Arm]:
        arms, seconds, rate = dict(arms), dict(self.seconds), arms[UNIFORM][1]
        if name != PRIVATE:  # No design reads private data.
            at_rate = variant.then(partial(scale_rate, rate))
            with self._opened(name, at_rate, None) as bench:
                loss = f'Under "{name}", no linearized plan could be recomputed'
                if designed := self.designed(bench, at_rate, "linearized", loss):
                    arms[RECOMPUTED], seconds[RECOMPUTED] = (designed[0], rate), designed[1]
        with self._opened(name, variant, bar) as bench:
            return self._arms(bench, arms, seconds)

    def _arms(
        self, bench: Bench, arms: Mapping[str, tuple[Plan, float]], seconds: Mapping[str, float]
    ) -> dict[str, Arm]:
        return {
            name: Arm(values, arms[name][1], seconds.get(name))
            for name, values in bench.measure(arms).items()
        }

    @contextmanager
    def _opened(self, name: str, variant: Variant, bar: Meter | None) -> Iterator[Bench]:
        try:
            with opened(variant, self.protocol, bar, is_private=name == PRIVATE) as bench:
                yield bench
        except NoiseplanError as error:
            where = (
                "private_data, read as public data is" if name == PRIVATE else f"the transfer model {name!r}"
            )
            raise NoiseplanError(f"In {where}: {error}") from error

    def _notes(self, bench: Bench, tuned: bool, transferred: bool) -> tuple[str, ...]:
        if bench.simulation is None:
            return ("The model is linear, so every figure is exact.",)
        data, protocol = bench.simulation.data, self.protocol
        notes = [
            f"Each plan was simulated {protocol.repeats} times on {records_in(data.training):,} public "
            "records, all plans sharing batches and noise that no design or tuning used. Loss and accuracy "
            f"are on {records_in(data.selection):,} other records, which no plan or rate was fitted to or "
            "chosen on.",
            "Intervals are 95% Student intervals over repeats and held-out records, for these very plans. "
            "An outcome is better or worse only after Holm's correction within its measure.",
            "Every plan, uniform noise too, ran at the learning rate that the same search found for it. "
            "Tracking error is the distance to the noiseless run at that rate, so it grows with the rate."
            if tuned
            else "Every plan ran at the recipe's own learning rate, whatever its lr_scale advises.",
        ]
        if transferred:
            notes.append(
                "Under a changed model, plans keep their rates. The recomputed linearized plan is designed "
                "for that model, and runs at uniform noise's rate."
            )
        notes.extend(
            f"{name} was designed with another seed, so its design may have read the evaluation records."
            for name, plan in self.plans.items()
            if plan.notes.seed != protocol.seed
        )
        return tuple(notes)
