"""Measures plans under one description. Every measurement is a cell of the cache."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from noiseplan.advice.rate_search import USUAL_TRIALS, best_factor
from noiseplan.allocate.base import SWEEP_RUNS
from noiseplan.allocate.linearity import WINDOWS, PropagationCheck, Window, check_propagation
from noiseplan.allocate.response import Array, Candidate, Noise, Paths, Settings, Use, mean_errors
from noiseplan.allocate.selection.advice import rounded
from noiseplan.descriptions.problem import Extent, Problem, problem_of
from noiseplan.geometry.whitening import Whitening
from noiseplan.privacy.plan import Plan
from noiseplan.progress import Meter
from noiseplan.request import Request
from noiseplan.simulate.batches import records_in
from noiseplan.simulate.rounds.dynamics import Rounds
from noiseplan.simulate.simulation import Simulation
from noiseplan.simulate.team import Team
from noiseplan.study.extents import extent_of
from noiseplan.study.measuring.cache import Cache
from noiseplan.study.measuring.identity import digest, identify
from noiseplan.study.measuring.pretraining import best_fit
from noiseplan.study.measuring.variants import Variant
from noiseplan.study.rows import Arm
from noiseplan.threads import one_thread

CHECKED_PATHS = 8
RATE_LIMITS = 1 / 64, 64


class Entry(NamedTuple):
    """A plan as it takes part in a study."""

    plan: Plan
    design_seconds: float | None = None
    lr_scale: float = 1.0


Entries = Mapping[str, Entry]


@dataclass
class Bench:
    """What all the measurements of one study share."""

    request: Request
    cache: Cache
    repeats: int
    tunes_rates: bool
    advance: Callable[[float], None] = lambda runs: None
    """Hears of each simulated run."""

    @contextmanager
    def opened(self, variant: Variant) -> Iterator["Measurer"]:
        problem, request = problem_of(variant), self.request
        asked = request.objective, request.seed, request.options, self.advance
        with ExitStack() as stack:
            with one_thread(problem.is_small):
                simulation = stack.enter_context(problem.simulate(*asked)) if problem.simulate else None
            if simulation:
                simulation.resources.check_sweep()
                stack.enter_context(one_thread(simulation.resources.is_small))
            run = problem.sampling, problem.steps, problem.clip, problem.smooth_clip
            identity = digest(run, identify(variant.description, simulation, request.seed))
            yield Measurer(self, variant, problem, simulation, self.cache.team.broadcast(identity))


@dataclass(frozen=True)
class Measurer:
    bench: Bench
    variant: Variant
    problem: Problem
    simulation: Simulation | None
    identity: str

    def resized(self, extent: Extent) -> Variant:
        """With the same share of each batch simulated as here, so that a larger batch keeps its advantage."""
        if extent == extent_of(self.problem) or self.simulation is None:
            return self.variant
        training: Any = self.simulation.training
        simulated = training.design_cohort if isinstance(training, Rounds) else training.design_batch
        wanted = round(simulated * extent.sampling.batch_size / training.batch_size)
        return replace(self.variant, extent=extent, design_batch=max(1, wanted))

    def name(self, kind: str, *parts: object) -> str:
        """Of the cell that `parts` determine, together with the description and the request."""
        request = self.bench.request
        options = replace(request.options, distributed=False)
        key = digest(self.identity, request.objective, request.seed, options, parts)
        return f"{'outside-certificate-' * self.variant.is_private}{kind}-{key}"

    def rates(self, entries: Entries) -> dict[str, float]:
        """The best `lr_scale` of each plan, or 1 where none is tuned."""
        if not (self.bench.tunes_rates and self.simulation):
            return dict.fromkeys(entries, 1.0)
        return self._by_extent(Measurer._rates, entries)

    def measure(self, entries: Entries) -> dict[str, Arm]:
        """Each plan at its rate. All of one extent share batches and noise."""
        return self._by_extent(Measurer._arms, entries)

    def _by_extent(self, work: Callable[["Measurer", Entries], dict], entries: Entries) -> dict[str, Any]:
        """Does `work` on each entry at its plan's own steps and batches."""
        found: dict[str, Any] = {}
        for extent in dict.fromkeys(extent_of(entry.plan) for entry in entries.values()):
            variant = self.resized(extent)
            alike = {name: entry for name, entry in entries.items() if extent_of(entry.plan) == extent}
            with nullcontext(self) if variant is self.variant else self.bench.opened(variant) as measurer:
                found |= work(measurer, alike)
        return {name: found[name] for name in entries}

    def _rates(self, entries: Entries) -> dict[str, float]:
        """Equal plans share a search."""
        alike = {(plan.fingerprint, plan.lr_scale): plan for plan, _, _ in entries.values()}
        found = {key: self._rate(plan) for key, plan in alike.items()}
        return {name: found[plan.fingerprint, plan.lr_scale] for name, (plan, _, _) in entries.items()}

    def _rate(self, plan: Plan) -> float:
        simulation = self.simulation
        assert simulation is not None
        candidate, paths = self._candidate(plan), self._paths(Use.TUNING, simulation)

        def errors(rates: Array) -> Array:
            return mean_errors(simulation, [candidate.at_rate(rate) for rate in rates], paths)

        return self.bench.cache.together(
            self.name("rate", plan.fingerprint, plan.lr_scale),
            lambda: rounded(best_factor(errors, plan.lr_scale, RATE_LIMITS)),
        )

    def _arms(self, entries: Entries) -> dict[str, Arm]:
        distinct = {
            (plan.fingerprint, rate): self._candidate(plan).at_rate(rate)
            for plan, _, rate in entries.values()
        }
        candidates, keys = list(distinct.values()), list(distinct)
        if self.simulation is None:
            found = [{"error": self.problem.unsimulated.errors(candidates, Paths(0, 1)).mean((1, 2))}]
        else:
            alone = replace(self.simulation, team=Team())

            def repeat(index: int) -> dict[str, Any]:
                paths = self._paths(Use.EVALUATING, alone, index)
                measures = alone.evaluate(candidates, paths, alone.data.selection)
                return {measure: values.tolist() for measure, values in measures.items()}

            names = [self.name("runs", keys, index) for index in range(self.bench.repeats)]
            found = self.bench.cache.shared(names, repeat)
        arms = {}
        for name, (plan, seconds, rate) in entries.items():
            place = keys.index((plan.fingerprint, rate))
            values = {measure: np.array([each[measure][place] for each in found]) for measure in found[0]}
            arms[name] = Arm(values, rate, seconds)
        return arms

    def public_alone(self) -> tuple[float, Arm]:
        """Adam's best rate for training with no privacy, and how that scores."""
        simulation = self.simulation
        assert simulation is not None

        def train() -> dict[str, Any]:
            rate, point = best_fit(simulation)
            found = simulation._loss(simulation.data.selection).measures(point[None], scaling=True)
            return {"rate": rate, "measures": {name: values.tolist() for name, values in found.items()}}

        saved = self.bench.cache.together(self.name("public"), train)
        values = {measure: np.array(each) for measure, each in saved["measures"].items()}
        return saved["rate"], Arm(values, 1.0, None)

    def has_fewer_records(self, plan: Plan) -> bool:
        """Whether simulated runs may have fewer records, or clients, than the private run."""
        assert self.simulation is not None
        training, records = self.simulation.training, self.simulation.data.training
        ours = len(training.clients.sizes) if isinstance(training, Rounds) else records_in(records)
        return bool(ours < getattr(plan.sampling, "records", np.inf))

    def propagation(self, uniform: Plan) -> tuple[Array, PropagationCheck | None]:
        """How much of each step's noise survives and, in a simulation, whether real noise agrees."""
        if (simulation := self.simulation) is None:
            return self.problem.unsimulated.sensitivities, None

        def check() -> dict[str, object]:
            paths = Use.CHECKING.paths(self.bench.request.seed, max(CHECKED_PATHS, simulation.usual_paths))
            found = check_propagation(simulation, self._candidate(uniform).noise, paths)
            assert found is not None
            return asdict(found) | {"gains": found.gains.tolist()}

        saved = self.bench.cache.together(self.name("propagation", uniform.fingerprint), check)
        sensitivities, windows = (
            np.array(saved["gains"]),
            tuple(Window(**window) for window in saved["windows"]),
        )
        return sensitivities, PropagationCheck(**saved | {"gains": sensitivities, "windows": windows})

    def expect(self, bar: Meter, entries: Entries, scenarios: int) -> None:
        """Tells the bar how many runs the study will take."""
        plans = sum(entry.plan.steps for entry in entries.values()) / self.problem.steps
        if simulation := self.simulation:
            paths = self._paths(Use.EVALUATING, simulation).count
            runs: float = max(CHECKED_PATHS, simulation.usual_paths) * (SWEEP_RUNS + WINDOWS + 1)
            warm = self.bench.request.objective == "loss"  # The warm start is tuned and run like a plan.
            runs += (plans + warm) * self.bench.tunes_rates * USUAL_TRIALS * paths
            runs += (plans + 2 * warm + scenarios * (plans + 1)) * self.bench.repeats * (paths + 1)
            bar.expect([(runs, simulation.seconds_a_run)])

    def drops_geometry(self, plan: Plan) -> bool:
        """As in training, a geometry for other layers is left out, and the noise stays as it is."""
        blocks = getattr(self.simulation and self.simulation.training, "blocks", ())
        return plan.geometry is not None and not Whitening.fits(plan.geometry, blocks)

    def _candidate(self, plan: Plan) -> Candidate:
        noise = Noise(plan.noise_multipliers, plan.correlation if plan.bands > 1 else None)
        geometry = None if self.drops_geometry(plan) else plan.geometry
        return Candidate(noise, settings=Settings(plan.lr_scale, geometry))

    def _paths(self, use: Use, simulation: Simulation, repeat: int = 0) -> Paths:
        """The loss comes in mirrored pairs, and varies less by path than tracking error does."""
        count = simulation.usual_paths if self.bench.request.objective == "tracking" else 2
        return use.paths(self.bench.request.seed, count, repeat=repeat)
