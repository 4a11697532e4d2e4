"""`compare`: whether plans beat uniform noise on one certificate, and whether that survives a wrong model."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, InstanceOf

from noiseplan.advice.learning_rate import at_tested_rate
from noiseplan.allocate.base import SELECTING
from noiseplan.arguments import Must, NonNegative, UserPath, validated
from noiseplan.descriptions.problem import Extent, Problem, problem_of
from noiseplan.errors import DivergenceError, NoDerivativeError, NoiseplanError, TooLargeError
from noiseplan.options import Options
from noiseplan.planner import design
from noiseplan.privacy.budget import Budget
from noiseplan.privacy.plan import Plan
from noiseplan.progress import Meter, meter
from noiseplan.request import Objective, Request, Seed
from noiseplan.simulate.batches import records_in
from noiseplan.simulate.team import Team, joined
from noiseplan.study import baselines, extents, refusals, verdict
from noiseplan.study.measuring.cache import Cache
from noiseplan.study.measuring.measurer import Bench, Entries, Entry, Measurer
from noiseplan.study.measuring.variants import Variant, for_evaluation, perturbations, scale_rate
from noiseplan.study.report.plans import method_name
from noiseplan.study.result import Study
from noiseplan.study.rows import AS_DESIGNED, PRIVATE, RECOMPUTED, UNIFORM, Arm, Row, tabulate


@validated("budget", "methods")
def compare(
    model: Any,
    budget: Budget,
    methods: Sequence[str] | None = None,
    objective: Objective = "loss",
    floor: NonNegative | None = None,
    seed: Seed = 0,
    *,
    plans: Annotated[Mapping[str, InstanceOf[Plan]], Must("a dict of Plans by name")] | None = None,
    repeats: Annotated[int, Field(ge=2, le=1_000), Must("an integer from 2 to 1,000")] = 8,
    tune_rate: bool = True,
    perturb: bool = True,
    transfer: Annotated[Mapping[str, Any], Must("a dict of models by name")] | None = None,
    private_data: Any = None,
    folder: UserPath | None = None,
    options: Options | None = None,
    progress: bool = False,
) -> Study:
    """Test plans against uniform noise on one certificate, on shared batches and noise that no design saw.

    Each of `study.plans` has the `lr_scale` at which it was tested, so train it with `scale_lr=True`.

    >>> from noiseplan import Linear
    >>> study = compare(Linear([0, 1 / 3]), Budget(rho=1), transfer={"no decay": Linear([0, 1])})
    >>> study.verdict
    'Use auto: it beats uniform noise. With auto, exact error is 20.0% lower.'
    >>> study.warnings
    ('Under "no decay", auto loses to uniform noise: its exact error is 33.3% higher.',)

    Args:
        model: A `Recipe` or `Federated` with public data, or a `Linear`.
        budget, objective, floor, seed, options, progress: As in `design`.
        methods: Those to design with; ["auto"] unless `plans` is given.
        plans: Finished plans by name, for the same budget and clip. One with other steps or another batch
            size runs with those, on a stretched schedule, and beside uniform noise that does too.
        repeats: Paired runs of each plan.
        tune_rate: For the loss objective, gives every plan the same search for a learning rate.
        perturb, transfer: Runs the plans under the standard perturbations, and under these named models.
        private_data: Adds runs on private records, which no certificate covers.
        folder: Keeps finished work, so that a stopped study resumes.

    Raises:
        NoiseplanError: An argument is wrong, or a plan or a transfer model needs another certificate.
    """
    problem, plans = refusals.measurable(model), {} if plans is None else plans
    transfer, options = {} if transfer is None else transfer, Options() if options is None else options
    request, default = Request(budget, "auto", objective, floor, seed, options), () if plans else ["auto"]
    wanted = refusals.check_methods(default if methods is None else methods, problem, options)
    _design(model, request, UNIFORM)  # Checks the budget and the floor.
    refusals.check_plans(plans, wanted, problem, budget, objective)
    refusals.check_transfer(transfer, problem)
    others = dict(transfer)
    if private_data is not None:
        others[PRIVATE] = refusals.on_private(model, private_data)

    with joined() if options.distributed else nullcontext(Team()) as team:
        cache = Cache(None if folder is None else Path(folder).absolute(), team)
        cache.prepare()
        work = _Comparison(model, Bench(request, cache, repeats, tune_rate and objective == "loss"))
        scenarios = work.scenarios(perturb, others)
        entries = work.entries(wanted, plans, progress)
        with meter(progress) as bar:
            study = work.study(entries, scenarios, bar)
    if problem.simulate is None:  # A Linear has no learning rate.
        return study
    rates, own_rate = study.lr_scales, problem.starting_rate
    tested = {name: at_tested_rate(plan, rates[name], own_rate) for name, plan in study.plans.items()}
    return replace(study, plans=tested)


def examine(
    described: Any, plan: Plan, seconds: float, floor: float | None, options: Options, progress: bool
) -> Study:
    """The study of a plan just designed. For a robust plan, its other descriptions are the transfer test."""
    first, *others = described if isinstance(described, list | tuple) else [described]
    if not refusals.is_measurable(problem := problem_of(first)):
        cause = "with this optimizer" if problem.why_unmodelled else "without public data"
        return _unmeasured(problem, plan, seconds, cause)
    name, notes, transfer, warnings = "the designed plan", plan.notes, {}, []
    for number, other in enumerate(others, 2):
        try:
            refusals.check_transfer({f"model {number}": other}, problem)
            transfer[f"model {number}"] = other
        except NoiseplanError as error:
            warnings.append(f"Model {number} is left out of the transfer test. {error}")
    asked = first, plan.budget, (), notes.objective, floor, notes.seed
    try:
        study = compare(*asked, plans={name: plan}, transfer=transfer, options=options, progress=progress)
    except NoDerivativeError:
        return _unmeasured(problem, plan, seconds, "for a study without a second derivative")
    except TooLargeError:
        return _unmeasured(problem, plan, seconds, "for a study within the memory limit")
    rows = tuple(replace(row, design_seconds=seconds) if row.method == name else row for row in study.rows)
    times = {**study.design_seconds, name: seconds}
    if (tested := study.lr_scales[name]) != plan.lr_scale:
        warnings.append(
            f"The saved plan has lr_scale {plan.lr_scale:g}, and was tested at {tested:g}. To save it with "
            "the tested one, run noiseplan compare with --plan and -o."
        )
    plans = {**study.plans, name: plan}  # The report is of the file, which was saved before the study.
    return replace(study, plans=plans, rows=rows, design_seconds=times, warnings=(*study.warnings, *warnings))


def _unmeasured(problem: Problem, plan: Plan, seconds: float, cause: str) -> Study:
    name, origin = method_name(plan), "comes from the optimizer alone, on a flat loss"
    return Study(
        verdict=f"Unresolved: {cause}, no run could be simulated. {plan.notes.verdict}",
        best=name,
        objective=plan.notes.objective,
        plans={name: plan},
        design_seconds={name: seconds},
        lr_scales={},
        survival=problem.unsimulated.sensitivities,
        notes=(
            f"The survival of noise {'is unknown, and drawn flat' if problem.why_unmodelled else origin}.",
        ),
    )


def _design(description: Any, request: Request, method: str, progress: bool = False) -> Plan:
    """Bands are for the methods that can use them."""
    options = request.options if method in SELECTING else replace(request.options, bands=None)
    asked = request.budget, method, request.objective, request.floor, request.seed
    return design(description, *asked, options=options, progress=progress)


@dataclass
class _Comparison:
    """The stages of `compare`, and what they have to tell on the way."""

    model: Any
    bench: Bench
    warnings: list[str] = field(default_factory=list)
    dropped: list[tuple[str, str]] = field(default_factory=list)
    """The plans that ran without their geometry, and under which scenario."""
    rivals: dict[Extent, str] = field(default_factory=dict)
    """The name of uniform noise at each extent but the description's."""

    def scenarios(self, perturb: bool, others: Mapping[str, Any]) -> dict[str, Variant]:
        """Each is opened once now, so that a fault in one shows before the long work."""
        with self.bench.opened(base := for_evaluation(self.model)) as measurer:
            changes = perturbations(measurer.simulation) if perturb and measurer.simulation else {}
        found = {name: base.then(change) for name, change in changes.items()}
        for name, description in others.items():
            if name in found:
                raise refusals.name_is_taken(name, "transfer")
            found[name] = replace(for_evaluation(description), is_private=name == PRIVATE)
            with self._opened(name, found[name]):
                pass
        return found

    def entries(self, methods: Sequence[str], plans: Mapping[str, Plan], progress: bool) -> Entries:
        """Uniform noise first, then its rivals at other extents, the methods' plans, and the user's."""
        # Its own identity: the records that a study reserves are not the ones that a design holds out.
        with self.bench.opened(Variant(self.model, ())) as measurer:
            found = self._rivals_of(plans, extents.extent_of(measurer.problem))
            for method in (UNIFORM, *methods):
                if entry := self._designed(measurer, self.model, method, f"{method} is left out", progress):
                    found[method] = entry
        return {UNIFORM: found[UNIFORM]} | found | {name: Entry(plan) for name, plan in plans.items()}

    def study(self, entries: Entries, scenarios: Mapping[str, Variant], bar: Meter) -> Study:
        objective, plans = self.bench.request.objective, {name: entry.plan for name, entry in entries.items()}
        self.bench.advance = bar.advance
        with self.bench.opened(for_evaluation(self.model)) as measurer:
            measurer.expect(bar, entries, len(scenarios))
            bar.stage("tuning rates")
            rates = measurer.rates(entries)
            entries = {name: entry._replace(lr_scale=rates[name]) for name, entry in entries.items()}
            bar.stage("comparing plans")
            measured = {AS_DESIGNED: self._measured(AS_DESIGNED, measurer, entries)}
            bar.stage("checking propagation")
            survival, check = measurer.propagation(plans[UNIFORM])
            notes = self._notes(measurer, plans, bool(set(scenarios) - {PRIVATE}))
        for index, (name, variant) in enumerate(scenarios.items(), 1):
            bar.stage(f"transfer {index} of {len(scenarios)}")
            measured[name] = self._transferred(name, variant, dict(entries))
        rows = tabulate(measured)
        best, conclusion = verdict.conclude(rows, objective)
        public: tuple[Row, ...] = ()
        if measurer.simulation and objective == "loss":
            bar.stage("training on public data")
            base = measurer.resized(extents.extent_of(plans[best]))
            public = baselines.measure(self.bench, base, best, entries[best], measured[AS_DESIGNED][best])
        warnings = [verdict.OUTSIDE] * (PRIVATE in scenarios) + verdict.losses(rows, objective)
        warnings += verdict.without_geometry(self.dropped)
        if check and not check.holds:
            warnings.append(f"{check.verdict} Trust the measured comparison, not the predicted survival.")
        owed = extents.attribution(best, plans, self.rivals, rows)
        return Study(
            verdict=" ".join([conclusion, *owed, *baselines.advice(public)]),
            best=best,
            warnings=(*warnings, *self.warnings),
            outside_certificate=PRIVATE in scenarios,
            objective=objective,
            plans=plans,
            design_seconds={name: took for name, (_, took, _) in entries.items() if took is not None},
            lr_scales=rates,
            rows=rows,
            baselines=public,
            survival=survival,
            propagation=check,
            notes=(*notes, *(extents.NOTES if self.rivals else ()), *baselines.notes(public)),
        )

    def _rivals_of(self, plans: Mapping[str, Plan], own: Extent) -> dict[str, Entry]:
        """A plan must not get the credit for its length. One of `plans` may be the rival already."""
        found, request = {}, replace(self.bench.request, floor=None)
        for extent in dict.fromkeys(map(extents.extent_of, plans.values())):
            if extent != own:
                uniform = _design(Variant(self.model, (), extent), request, UNIFORM)
                alike = (name for name, plan in plans.items() if plan.fingerprint == uniform.fingerprint)
                name = next(alike, f"{UNIFORM} at {extents.in_words(uniform)}")
                if plans.get(name, uniform).fingerprint != uniform.fingerprint:
                    raise refusals.name_is_taken(name, "plans")
                self.rivals[extent], found[name] = name, Entry(uniform)
        return found

    def _designed(
        self, measurer: Measurer, description: Any, method: str, failure: str, progress: bool = False
    ) -> Entry | None:
        request = self.bench.request
        name = measurer.name("plan", request.budget, method, request.floor)
        try:
            return Entry(
                *self.bench.cache.plan(name, lambda: _design(description, request, method, progress))
            )
        except DivergenceError as error:
            self.warnings.append(f"{failure}. {error}")
            return None

    def _transferred(self, name: str, variant: Variant, entries: dict[str, Entry]) -> dict[str, Arm]:
        if name != PRIVATE:  # No design reads private data.
            rate = entries[UNIFORM].lr_scale
            at_rate = variant.then(partial(scale_rate, rate))
            with self._opened(name, at_rate) as measurer:
                failure = f'Under "{name}", no linearized plan could be recomputed'
                if entry := self._designed(measurer, at_rate, "linearized", failure):
                    entries[RECOMPUTED] = entry._replace(lr_scale=rate)
        with self._opened(name, variant) as measurer:
            return self._measured(name, measurer, entries)

    def _measured(self, scenario: str, measurer: Measurer, entries: Entries) -> dict[str, Arm]:
        self.dropped += [
            (name, scenario) for name, entry in entries.items() if measurer.drops_geometry(entry.plan)
        ]
        return measurer.measure(entries)

    @contextmanager
    def _opened(self, name: str, variant: Variant) -> Iterator[Measurer]:
        where = "private_data, read as public data is" if name == PRIVATE else f"the transfer model {name!r}"
        try:
            with self.bench.opened(variant) as measurer:
                yield measurer
        except NoiseplanError as error:
            raise NoiseplanError(f"In {where}: {error}") from error

    def _notes(self, measurer: Measurer, plans: dict[str, Plan], transferred: bool) -> tuple[str, ...]:
        if measurer.simulation is None:
            return ("The model is linear, so every figure is exact.",)
        data = measurer.simulation.data
        notes = [
            f"Each plan was simulated {self.bench.repeats} times on {records_in(data.training):,} public "
            "records, all plans sharing batches and noise that no design or tuning used. Loss and accuracy "
            f"are on {records_in(data.selection):,} other records, which no plan or rate was fitted to or "
            "chosen on.",
            "Intervals are 95% Student intervals over repeats and held-out records, for these very plans. "
            "An outcome is better or worse only after Holm's correction within its measure.",
            "Every plan, uniform noise too, ran at the learning rate that the same search found for it. "
            "Tracking error is the distance to the noiseless run at that rate, so it grows with the rate."
            if self.bench.tunes_rates
            else "Every plan ran at the recipe's own learning rate, whatever its design advised.",
        ]
        if any(layer.known for plan in plans.values() if plan.geometry for layer in plan.geometry.layers):
            notes.append(
                "A geometry's first directions may have been read from the inputs of the evaluation records, "
                "though never from their targets."
            )
        if transferred:
            notes.append(
                "Under a changed model, plans keep their rates. The recomputed linearized plan is designed "
                "for that model, and runs at uniform noise's rate."
            )
        notes.extend(
            f"{name} was designed with another seed, so its design may have read the evaluation records."
            for name, plan in plans.items()
            if plan.notes.seed != self.bench.request.seed
        )
        return tuple(notes)
