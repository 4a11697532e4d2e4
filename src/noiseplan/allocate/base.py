"""What a design for one description shares with a design for several: paths, measuring and selection."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from noiseplan.advice.rate_search import USUAL_TRIALS
from noiseplan.allocate.correlated.fitting import Correlator, band_choices, factor_width
from noiseplan.allocate.linearity import WINDOWS, PropagationCheck, check_propagation, measured_sensitivities
from noiseplan.allocate.response import Array, Candidate, Noise, Paths, Propagation, Response, Scorer, Use
from noiseplan.allocate.selection.advice import Adviser
from noiseplan.allocate.selection.comparison import Comparison
from noiseplan.allocate.spending import Spending
from noiseplan.errors import DivergenceError, NoDerivativeError, TooLargeError
from noiseplan.geometry.rule import GeometryRule, Whitenable
from noiseplan.options import Options
from noiseplan.privacy.geometry import Geometry

SELECTING = ("auto", "correlated")
"""The methods that choose among several plans, correlated ones included."""
CONFIRMING_DRAWS, SCREENING_RUNS = 4, 6
SWEEP_RUNS = 4
"""A forward run and its pull-back cost about this many forward runs."""


@dataclass(frozen=True)
class BaseDesigner(ABC):
    responses: Sequence[Response]
    spending: Spending
    method: str
    objective: str
    seed: int
    options: Options
    most_bands: int
    on_stage: Callable[[str], None]
    advise: Adviser
    whitenable: Sequence[Whitenable] = ()
    """Empty where no geometry is wanted."""
    geometry_rule: GeometryRule = GeometryRule()  # noqa: RUF009

    @abstractmethod
    def choose(self) -> Candidate: ...

    @abstractmethod
    def most_runs(self, response: Response) -> float:
        """An upper estimate of the work on one response, in forward runs of one path."""

    def first_compared(self) -> tuple[Paths, Noise | None]:
        """Paths for the check for divergence, with any noise whose run on them can stand in for its own."""
        if self._is_frugal:
            return replace(self._confirming, draws=1), self.spending.uniform
        return self._screening, None

    @property
    def _is_frugal(self) -> bool:
        """Whether to compare on single paths. Whoever sets the number of paths asks for all of them."""
        is_default = self.method in SELECTING and self.objective == "loss" and not self.options.paths
        return is_default and any(response.is_costly for response in self.responses)

    def _takes_derivative(self, response: Response) -> bool:
        """Beside bands, a plan fitted to the derivative trains no better model than the closed form's."""
        return response.evidence == "public-data" and (self.objective == "tracking" or not self._correlator)

    @property
    def _may_decline(self) -> bool:
        return self.method == "auto"

    def _probing(self, response: Response, least: int = 2) -> Paths:
        return Use.PROBING.paths(self.seed, max(least, self.options.paths or response.usual_paths))

    @property
    def _screening(self) -> Paths:
        count = self.options.paths or min(response.usual_paths for response in self.responses)
        return Use.SCREENING.paths(self.seed, 1 if self._is_frugal else count + count % 2)

    @property
    def _confirming(self) -> Paths:
        return Use.CONFIRMING.paths(self.seed, self._screening.count, CONFIRMING_DRAWS)

    @cached_property
    def _correlator(self) -> Correlator | None:
        """None where no correlated plan is wanted, or none can be paid for."""
        bands = [self.options.bands] if self.options.bands else band_choices(self.spending, self.most_bands)
        correlator = Correlator(self.spending, bands)
        is_wanted = self.method in SELECTING and max(bands, default=1) > 1
        return correlator if is_wanted and correlator.affords(bands[0]) else None

    def _prior(self, response: Response) -> Array:
        return response.prior(factor_width(response.steps))

    def _measure(self, response: Response, name: str) -> tuple[Propagation | None, PropagationCheck | None]:
        """Sensitivities from the derivative if real noise bears it out, or else from that noise, if any."""
        if not self._takes_derivative(response):
            return Propagation(response.assumed_sensitivities()[None]), None
        uniform, probes = self.spending.uniform, self._probing(response)
        width = factor_width(response.steps) if self._correlator else 0
        self.on_stage(f"measuring {name}")
        measured = Propagation(np.full((1, response.steps), np.inf))
        shortfall = None
        try:
            measured = response.propagation(uniform, probes, width)
        except DivergenceError:  # The check then fails.
            pass
        except NoDerivativeError as error:
            shortfall = str(error)
        except TooLargeError:
            shortfall = "The run's derivative does not fit in Options(memory=), and was not measured."
        self.on_stage(f"checking {name}")
        check = check_propagation(response, uniform, probes, measured.sensitivities.mean(0))
        if check is None or check.holds:
            return measured, check
        check = replace(check, verdict=shortfall or check.verdict)
        sensitivities = measured_sensitivities(check, uniform, np.square(self._prior(response)).sum(1))
        return None if sensitivities is None else Propagation(sensitivities[None]), check

    def _selecting_runs(self, response: Response) -> float:
        """The most runs that measuring and comparing usually take."""
        measuring = (SWEEP_RUNS + WINDOWS + 1) * self._probing(response).count
        screening = SCREENING_RUNS + (0 if self._is_frugal else 2 * USUAL_TRIALS)
        comparing = (screening + 3 * CONFIRMING_DRAWS) * self._screening.count
        return measuring * self._takes_derivative(response) + comparing

    def _compare(
        self, scorer: Scorer, candidates: list[Candidate], blind: Candidate | None = None
    ) -> Candidate:
        self.on_stage("comparing plans")
        return Comparison(
            scorer,
            self.spending.uniform,
            self._screening,
            self._confirming,
            self._may_decline,
            self.advise if self.objective == "loss" else None,
            self._geometry,
            self._is_frugal,
        ).choose(candidates, blind)

    def _geometry(self, noise: Noise) -> Geometry | None:
        if not self.whitenable:
            return None
        return self.geometry_rule.choose(
            self.whitenable, noise.multipliers, self.spending.sampling.batch_size
        )
