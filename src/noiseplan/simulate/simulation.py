"""A recipe with public data as a response: runs its paths within a memory limit, and measures them."""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from noiseplan.advice.optimizer.closed_form import OptimizerAlone
from noiseplan.allocate.response import Array, Candidate, Noise, Paths, Propagation
from noiseplan.errors import DivergenceError
from noiseplan.simulate.adjoint import Run, noised
from noiseplan.simulate.batches import Batch, PublicData
from noiseplan.simulate.descent import Descent
from noiseplan.simulate.objectives.kinds import HeldOutLoss, Objective, Tracking
from noiseplan.simulate.randomness import Path, PlannedNoise, Stream, WhiteNoise, derived_seed, normal
from noiseplan.simulate.resources import Resources
from noiseplan.simulate.team import Team
from noiseplan.simulate.whitened import WhitenedRun

MOST_LOSS_GROWTH = 100
AVERAGED_VALUES = 1024


@dataclass
class Simulation:
    training: Descent
    data: PublicData
    objective: str
    optimizer: OptimizerAlone
    resources: Resources
    team: Team
    on_step: Callable[[float], None]
    is_costly: bool = False
    evidence: Literal["public-data"] = "public-data"
    _noiseless: dict[int, Tensor] = field(default_factory=dict)
    _scores: dict[object, tuple[Noise, Array]] = field(default_factory=dict, init=False)
    """Of each candidate and path run so far. Holding the noise keeps its id from being used again."""

    @property
    def steps(self) -> int:
        return self.training.steps

    @property
    def usual_paths(self) -> int:
        # One path averages over every parameter, so only small models need many.
        return max(2, min(self.resources.cheap_paths, AVERAGED_VALUES // len(self._like)))

    @property
    def measure(self) -> str:
        if self.objective == "tracking":
            return "tracking error"
        scaled = self._loss(self.data.selection).is_classifier()
        return "held-out loss after temperature scaling" if scaled else "held-out loss"

    def rates(self) -> Array:
        return self.optimizer.rates()

    def retention(self) -> Array:
        return self.optimizer.retention()

    def prior(self, width: int) -> Array:
        return self.optimizer.prior(width)

    def assumed_sensitivities(self) -> Array:
        return self.optimizer.sensitivities

    def loss_reduction(self) -> Literal["mean", "sum"]:
        return "mean" if self.training.network.loss_is_mean else "sum"

    def seconds_a_run(self) -> float:
        """A timed guess, with every process at work, for display alone."""
        paths = min(self.usual_paths, self.resources.paths_at_once(sweeping=False, noise_vectors=1))
        noise = WhiteNoise([Path(0, number) for number in range(paths)], self._like)
        state, times = self.training.start(paths), []
        for trial in range(3):
            start = time.perf_counter()
            after = self.training.update(state, noised(self.training.query(state, 0), noise(trial)), 0)
            self.training.parameters(after).cpu()  # Waits for an accelerator.
            times.append(time.perf_counter() - start)
        return min(times) * self.steps / paths / self.team.size

    def check_convergence(self, paths: Paths, noise: Noise | None = None) -> None:
        """Refuse a recipe that blows up even without noise. A sane run under `noise` settles it."""
        loss = self._loss(self.data.objective if noise is None else self.data.selection)
        before = float(loss.values(self._like.unsqueeze(0)))
        if noise is not None and self.errors([Candidate(noise)], paths, selecting=True).mean() < 2 * before:
            return
        after = float(loss.values(self._noiseless_end(_draw(paths, 0))))
        if not after < MOST_LOSS_GROWTH * max(abs(before), 1):
            raise DivergenceError(
                f"The design run diverges even without noise: held-out loss goes from {before:.3g} to "
                f"{after:.3g}. Lower the learning rate, the weight decay or the clip."
            )

    def propagation(self, noise: Noise, paths: Paths, width: int = 0) -> Propagation:
        def measure(run: Run, objective: Objective, chunk: Sequence[Path]) -> Any:
            seeds = [derived_seed(Stream.PROBE, path.draw, path.number) for path in chunk]
            sensitivities = self._like.new_zeros(len(chunk), self.steps)
            factors = self._like.new_zeros(len(chunk), self.steps, min(width, len(self._like)))
            for step, pulled in run.pull_back(lambda end: objective.probe(end, seeds), self._tape(chunk)):
                sensitivities[:, step] = pulled.square().sum(1)
                if width:
                    factors[:, step] = sketch(pulled)
            return zip(_numbers(sensitivities), _numbers(factors), strict=True)

        sketch = _sketcher(self._like, width, derived_seed(Stream.SKETCH, paths.seed))
        found = self._map(measure, [Candidate(noise)], _listed(paths), sweeping=True)
        sensitivities, factors = zip(*found, strict=True)
        return Propagation(_finite(np.stack(sensitivities)), np.stack(factors) if width else None)

    def slopes(self, noise: Noise, paths: Paths) -> tuple[Array, Array]:
        def measure(run: Run, objective: Objective, chunk: Sequence[Path]) -> Any:
            values, slopes = self._like.new_zeros(len(chunk)), self._like.new_zeros(len(chunk), self.steps)

            def direction(end: Tensor) -> Tensor:
                values.copy_(objective.values(end))
                return objective.gradient(end)

            for step, pulled in run.pull_back(direction, self._tape(chunk)):
                slopes[:, step] = (pulled * run.noise(step)).sum(1)
            return zip(_numbers(values), _numbers(slopes), strict=True)

        found = self._map(measure, [Candidate(noise)], self._mirrored(paths), sweeping=True)
        values, slopes = zip(*found, strict=True)
        return _finite(np.array(values)), _finite(np.stack(slopes))

    def errors(self, candidates: Sequence[Candidate], paths: Paths, *, selecting: bool = False) -> Array:
        def measure(run: Run, objective: Objective, chunk: Sequence[Path]) -> Any:
            return _numbers(objective.scores(run.final()))

        def key(candidate: Candidate, path: Path) -> object:
            return id(candidate.noise), candidate.settings, path, selecting

        listed, known = self._mirrored(paths), self._scores
        fresh = [each for each in candidates if any(key(each, path) not in known for path in listed)]
        unrun = [path for path in listed if any(key(each, path) not in known for each in fresh)]
        if fresh:
            found = self._map(measure, fresh, unrun, selecting=selecting)
            for (arm, path), scores in zip(_jobs(len(fresh), unrun), found, strict=True):
                known[key(fresh[arm], path)] = fresh[arm].noise, scores
        values = np.array([[known[key(each, path)][1] for path in listed] for each in candidates])
        values = values.reshape(len(candidates), paths.draws, paths.count, -1)
        return np.where(np.isfinite(values), values, np.inf)

    def evaluate(self, candidates: Sequence[Candidate], paths: Paths, records: Batch) -> dict[str, Array]:
        """Tracking error, loss and accuracy, each a mean over one draw's paths, as (candidates, folds).

        Tracking is against the noiseless run with the same settings. A run that overflows gives NaN.
        """
        listed, settings = self._mirrored(paths), list(dict.fromkeys(each.settings for each in candidates))
        ends, silence = self._ends(candidates, listed), Noise(np.zeros(self.steps))
        noiseless = self._ends([Candidate(silence, settings=each) for each in settings], listed[:1])
        references = noiseless[[settings.index(each.settings) for each in candidates]]
        points = ends.flatten(0, 1)
        found = {"tracking": (ends - references).cpu().double().square().sum(2).reshape(-1, 1)}
        found |= self._loss(records).measures(points, scaling=self.objective == "loss")
        is_finite = points.isfinite().all(1, keepdim=True).cpu()  # Doubles stay on the CPU: MPS has none.
        return {
            name: _numbers(values.cpu().where(is_finite, torch.nan).unflatten(0, ends.shape[:2])).mean(1)
            for name, values in found.items()
        }

    def injected(self, noise: Noise, paths: Paths, windows: Sequence[range]) -> Array:
        """Each path runs again with a window's noise negated, which leaves the run's distribution as is."""
        steps = np.arange(self.steps)
        signs = [np.where((window.start <= steps) & (steps < window.stop), -1, 1) for window in windows]
        arms = [Candidate(noise), *(Candidate(Noise(noise.multipliers * sign)) for sign in signs)]
        found = self._map(lambda run, objective, chunk: run.final().cpu(), arms, _listed(paths))
        rows = []
        for draw, ends in enumerate(torch.stack(found).unflatten(0, (paths.draws, len(arms), -1))):
            objective = self._objective(_draw(paths, draw), selecting=False)
            first, *others = ends.to(self._like.device)
            rows.append(_numbers(torch.stack([objective.squared_distance(first, end) for end in others], 1)))
        return np.nan_to_num(np.concatenate(rows), nan=np.inf, posinf=np.inf, neginf=np.inf)

    def _ends(self, candidates: Sequence[Candidate], paths: list[Path]) -> Tensor:
        """For one draw, as (candidates, paths, size)."""
        ends = self._map(lambda run, objective, chunk: run.final(), candidates, paths)
        return torch.stack(ends).unflatten(0, (len(candidates), len(paths)))

    def _map(
        self,
        measure: Callable[[Run, Objective, Sequence[Path]], Any],
        candidates: Sequence[Candidate],
        paths: list[Path],
        sweeping: bool = False,
        selecting: bool = False,
    ) -> list[Any]:
        """A result for each draw, candidate and path, in that order."""
        if sweeping:
            self.resources.check_sweep()
        most = self.resources.paths_at_once(sweeping, max(each.noise.bands for each in candidates))

        def company(job: tuple[int, Path]) -> tuple[int, int | None]:
            """Equal for jobs that can run together. A geometry serves one candidate's paths alone."""
            return job[1].draw, job[0] if candidates[job[0]].settings.geometry else None

        def work(mine: Sequence[tuple[int, Path]]) -> list[Any]:
            results: list[Any] = []
            for (draw, _), members in itertools.groupby(mine, company):
                together = list(members)
                size = math.ceil(len(together) / math.ceil(len(together) / most))
                objective = self._objective(draw, selecting)
                for chunk in (together[start : start + size] for start in range(0, len(together), size)):
                    run = self._run(candidates, chunk)
                    results.extend(measure(run, objective, [path for _, path in chunk]))
            return results

        return self.team.share(_jobs(len(candidates), paths), work)

    def _run(self, candidates: Sequence[Candidate], jobs: Sequence[tuple[int, Path]]) -> Run:
        arms = itertools.groupby(jobs, lambda job: job[0])
        sources = [
            PlannedNoise(candidates[arm].noise, [path for _, path in members], self._like)
            for arm, members in arms
        ]
        lr_scales = tuple(candidates[arm].settings.lr_scale for arm, _ in jobs)
        run = Run(
            replace(self.training, draw=jobs[0][1].draw, lr_scales=lr_scales),
            len(jobs),
            sources[0] if len(sources) == 1 else lambda step: torch.cat([source(step) for source in sources]),
            lambda effort: self.on_step(effort * len(jobs) * self.team.size / self.steps),
        )
        first = candidates[jobs[0][0]]
        if first.settings.geometry is None:
            return run
        return WhitenedRun(
            **vars(run),
            geometry=first.settings.geometry,
            members=[path for _, path in jobs],
            multipliers=first.noise.multipliers,
            bands=first.noise.bands,
        )

    def _objective(self, draw: int, selecting: bool) -> Objective:
        if self.objective == "tracking":
            return Tracking(lambda: self._noiseless_end(draw))
        return self._loss(self.data.selection if selecting else self.data.objective)

    def _loss(self, records: Any) -> HeldOutLoss:
        return HeldOutLoss(self.training.network, records, self.resources.piece_size)

    def _noiseless_end(self, draw: int) -> Tensor:
        if draw not in self._noiseless:
            self._noiseless[draw] = Run(replace(self.training, draw=draw), 1, lambda step: 0).final()
        return self._noiseless[draw]

    def _mirrored(self, paths: Paths) -> list[Path]:
        """Opposite pairs cancel the part of the loss that is odd in the noise. Tracking has no such part."""
        if self.objective == "tracking":
            return _listed(paths)
        return [Path(path.draw, path.number // 2, 1 - 2 * (path.number % 2)) for path in _listed(paths)]

    def _tape(self, chunk: Sequence[Path]) -> int:
        return self.resources.tape_steps(len(chunk))

    @cached_property
    def _like(self) -> Tensor:
        return self.training.network.start()


def _jobs(arms: int, paths: list[Path]) -> list[tuple[int, Path]]:
    draws = [list(members) for _, members in itertools.groupby(paths, lambda path: path.draw)]
    return [(arm, path) for members in draws for arm in range(arms) for path in members]


def _draw(paths: Paths, index: int) -> int:
    return derived_seed(Stream.BATCHES, paths.seed, index)


def _listed(paths: Paths) -> list[Path]:
    return [Path(_draw(paths, draw), number) for draw in range(paths.draws) for number in range(paths.count)]


def _sketcher(like: Tensor, width: int, seed: int) -> Callable[[Tensor], Tensor]:
    """Folds vectors to `width` entries with random signs, which keeps inner products on average."""
    if not 0 < width < len(like):
        return lambda vectors: vectors
    signs = normal(seed, like.shape, like).sign()
    padding = 0, -len(like) % width
    return lambda vectors: torch.nn.functional.pad(vectors * signs, padding).unflatten(1, (-1, width)).sum(1)


def _numbers(values: Tensor) -> Array:
    return values.detach().cpu().double().numpy()


def _finite(values: Array) -> Array:
    if not np.isfinite(values).all():
        raise DivergenceError(
            "The design run diverges: with this much noise, it or its derivative overflows. "
            'Lower the learning rate, raise the budget, or use method="uniform".'
        )
    return values
