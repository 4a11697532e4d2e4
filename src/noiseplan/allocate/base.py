"""What a design for one description shares with a design for several: paths, measuring and selection."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from noiseplan.allocate.correlated.fitting import Correlator, band_choices, factor_width
from noiseplan.allocate.linearity import PropagationCheck, check_propagation, measured_gains
from noiseplan.allocate.response import Array, Noise, Paths, Propagation, Response, Scorer, Use
from noiseplan.allocate.selection.advice import Adviser
from noiseplan.allocate.selection.brief import choose_briefly
from noiseplan.allocate.selection.choosing import choose_by_simulation
from noiseplan.allocate.selection.proposals import Proposal
from noiseplan.allocate.selection.verdicts import Choice
from noiseplan.allocate.spending import Spending
from noiseplan.errors import DivergenceError, NoDerivativeError, TooLargeError
from noiseplan.geometry.rule import GeometryRule, Whitenable
from noiseplan.options import Options
from noiseplan.privacy.geometry import Geometry

SELECTING = ("auto", "correlated")
"""The methods that choose among several plans, correlated ones included."""
CONFIRMING_DRAWS = 4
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
    def choose(self) -> Choice: ...

    @abstractmethod
    def most_runs(self, response: Response) -> float:
        """An upper estimate of the work on one response, in forward runs of one path."""

    def first_compared(self) -> Paths:
        """The first paths that need a noiseless run, which can then serve the check for divergence too."""
        return self._screening

    def first_noise(self) -> Noise | None:
        """Noise that runs on those paths in any case, if it should spare the check a run of its own."""
        return self.spending.uniform if self._is_brief else None

    @property
    def _is_brief(self) -> bool:
        """Whether to make do with a dozen runs. Whoever sets the number of paths asks for all of them."""
        is_default = self.method in SELECTING and self.objective == "loss" and not self.options.paths
        return is_default and len(self.responses) == 1 and self.responses[0].is_costly

    @property
    def _may_decline(self) -> bool:
        return self.method == "auto"

    def _probing(self, response: Response, least: int = 2) -> Paths:
        return Use.PROBING.paths(self.seed, max(least, self.options.paths or response.usual_paths))

    @property
    def _screening(self) -> Paths:
        count = self.options.paths or min(response.usual_paths for response in self.responses)
        return Use.SCREENING.paths(self.seed, 1 if self._is_brief else count + count % 2)

    @cached_property
    def _correlator(self) -> Correlator | None:
        """None where no correlated plan is wanted, or none can be paid for."""
        bands = [self.options.bands] if self.options.bands else band_choices(self.spending, self.most_bands)
        correlator = Correlator(self.spending, bands)
        is_wanted = self.method in SELECTING and max(bands, default=1) > 1
        return correlator if is_wanted and correlator.affords(bands[0]) else None

    def _prior(self, response: Response) -> Array:
        return response.prior(factor_width(response.steps))

    def _assumed(self, response: Response) -> Propagation:
        """The closed form's gains, in place of measured ones."""
        return Propagation(np.square(self._prior(response)).sum(1)[None])

    def _measure(self, response: Response, name: str) -> tuple[Propagation | None, PropagationCheck | None]:
        """The derivative where real noise bears it out, or else gains from that noise, if it gives any."""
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
        check = check_propagation(response, uniform, probes, measured.gains.mean(0))
        if check is None or check.holds:
            return measured, check
        check = replace(check, verdict=shortfall or check.verdict)
        gains = measured_gains(check, uniform, self._assumed(response).gains[0])
        return None if gains is None else Propagation(gains[None]), check

    def _compare(self, scorer: Scorer, proposals: list[Proposal], blind: Proposal | None = None) -> Choice:
        self.on_stage("comparing plans")
        confirming = Use.CONFIRMING.paths(self.seed, self._screening.count, CONFIRMING_DRAWS)
        contest = scorer, self.spending.uniform, proposals, self._screening, confirming
        if self._is_brief:
            return choose_briefly(
                *contest, advise=self.advise, may_decline=self._may_decline, shape=self._geometry, blind=blind
            )
        advise = self.advise if self.objective == "loss" else None
        return choose_by_simulation(
            *contest, advise=advise, may_decline=self._may_decline, shape=self._geometry, blind=blind
        )

    def _geometry(self, noise: Noise) -> Geometry | None:
        if not self.whitenable:
            return None
        return self.geometry_rule.choose(
            self.whitenable, noise.multipliers, self.spending.sampling.batch_size
        )
