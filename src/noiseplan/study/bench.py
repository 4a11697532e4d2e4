"""One design model, open for measuring plans. Every measurement is a cell."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace

import numpy as np

from noiseplan.allocate.base import SWEEP_RUNS
from noiseplan.allocate.response import Array, Candidate, Noise, Paths, Response, Settings, Use
from noiseplan.allocate.selection.linearity import WINDOWS, PropagationCheck, Window, check_propagation
from noiseplan.allocate.selection.rates import best_rate
from noiseplan.models.problem import problem_of
from noiseplan.options import Options
from noiseplan.privacy.plan import Plan
from noiseplan.progress import Meter
from noiseplan.simulate.objectives.evaluation import evaluate
from noiseplan.simulate.simulation import Simulation
from noiseplan.simulate.team import Team
from noiseplan.study.cells import Cells
from noiseplan.study.identity import digest, identify
from noiseplan.study.variants import Variant

MAX_REPEATS = 1_000
CHECKED_PATHS = 8
RATE_LIMITS = 1 / 64, 64
USUAL_RATE_TRIALS = 6


@dataclass(frozen=True)
class Protocol:
    """What every measurement of a study has in common."""

    objective: str
    seed: int
    repeats: int
    options: Options
    cells: Cells


@dataclass(frozen=True)
class Bench:
    protocol: Protocol
    unsimulated: Response
    simulation: Simulation | None
    identity: str
    is_private: bool

    def name(self, kind: str, *parts: object) -> str:
        """Of the cell that `parts` determine, together with the model and the protocol."""
        protocol = self.protocol
        options = replace(protocol.options, distributed=False)
        key = digest(self.identity, protocol.objective, protocol.seed, options, parts)
        return f"{'outside-certificate-' * self.is_private}{kind}-{key}"

    def rate(self, plan: Plan) -> float:
        if (simulation := self.simulation) is None:
            return 1.0
        paths = Use.TUNING.paths(self.protocol.seed, self._path_count(simulation))
        # All plans start on one ladder of half octaves, so that their advice cannot decide a contest.
        start = np.clip(2 ** (round(2 * np.log2(plan.lr_scale)) / 2), *RATE_LIMITS)
        first = start * np.array([0.5, 1, 2])
        return self.protocol.cells.together(
            self.name("rate", plan.fingerprint, plan.lr_scale),
            lambda: best_rate(simulation, candidate_of(plan), paths, first, RATE_LIMITS, halfway=True),
        )

    def measure(self, arms: Mapping[str, tuple[Plan, float]]) -> dict[str, dict[str, Array]]:
        """For each plan at its rate, every measure as (repeats, folds). All share batches and noise."""
        distinct = {
            (plan.fingerprint, rate): candidate_of(plan).at_rate(rate) for plan, rate in arms.values()
        }
        candidates, keys = list(distinct.values()), list(distinct)
        if self.simulation is None:
            repeats = [{"error": self.unsimulated.errors(candidates, Paths(0, 1)).mean((1, 2))}]
        else:
            alone = replace(self.simulation, team=Team())

            def repeat(index: int) -> dict[str, list[list[float]]]:
                paths = Use.EVALUATING.paths(self.protocol.seed, self._path_count(alone), repeat=index)
                found = evaluate(alone, candidates, paths, alone.data.selection)
                return {measure: values.tolist() for measure, values in found.items()}

            names = [self.name("runs", keys, index) for index in range(self.protocol.repeats)]
            repeats = self.protocol.cells.shared(names, repeat)
        return {
            name: {
                measure: np.array([found[measure][keys.index((plan.fingerprint, rate))] for found in repeats])
                for measure in repeats[0]
            }
            for name, (plan, rate) in arms.items()
        }

    def propagation(self, uniform: Plan) -> tuple[Array, PropagationCheck | None]:
        """How much of each step's noise survives and, for a simulated model, whether real noise agrees."""
        noise = candidate_of(uniform).noise
        if (simulation := self.simulation) is None:
            return self.unsimulated.propagation(noise, Paths(0, 1)).gains.mean(0), None

        def check() -> dict[str, object]:
            paths = Use.CHECKING.paths(self.protocol.seed, max(CHECKED_PATHS, simulation.usual_paths))
            found = check_propagation(simulation, noise, paths)
            assert found is not None
            return asdict(found) | {"gains": found.gains.tolist()}

        saved = self.protocol.cells.together(self.name("propagation", uniform.fingerprint), check)
        gains, windows = np.array(saved["gains"]), tuple(Window(**window) for window in saved["windows"])
        return gains, PropagationCheck(**saved | {"gains": gains, "windows": windows})

    def expect(self, bar: Meter, plans: int, tuned: bool, scenarios: int) -> None:
        if not self.simulation:
            return
        paths, repeats = self._path_count(self.simulation), self.protocol.repeats
        runs = max(CHECKED_PATHS, self.simulation.usual_paths) * (SWEEP_RUNS + WINDOWS + 1)
        runs += plans * (tuned * USUAL_RATE_TRIALS * paths + repeats * (paths + 1))
        runs += scenarios * (plans + 1) * repeats * (paths + 1)
        bar.expect([(runs, self.simulation.seconds_a_run)])

    def _path_count(self, simulation: Simulation) -> int:
        """The loss comes in mirrored pairs, and varies less by path than tracking error does."""
        return simulation.usual_paths if self.protocol.objective == "tracking" else 2


@contextmanager
def opened(
    variant: Variant, protocol: Protocol, bar: Meter | None, is_private: bool = False
) -> Iterator[Bench]:
    problem, team = problem_of(variant), protocol.cells.team
    settings = problem.sampling, problem.steps, problem.clip, problem.smooth_clip
    if problem.simulate is None:
        identity = digest(settings, identify(variant.model, None))
        yield Bench(protocol, problem.unsimulated, None, team.broadcast(identity), is_private)
        return
    on_step = bar.advance if bar else lambda runs: None
    with problem.simulate(protocol.objective, protocol.seed, protocol.options, on_step) as simulation:
        identity = digest(settings, identify(variant.model, simulation))
        yield Bench(protocol, problem.unsimulated, simulation, team.broadcast(identity), is_private)


def candidate_of(plan: Plan) -> Candidate:
    noise = Noise(plan.noise_multipliers, plan.correlation if plan.bands > 1 else None)
    return Candidate(noise, settings=Settings(plan.lr_scale))
