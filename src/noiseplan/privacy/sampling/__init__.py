"""How batches are drawn, and what that costs: one class each. See docs/sampling.md."""

from noiseplan.errors import NoiseplanError
from noiseplan.privacy.sampling.any_batches import AnyBatches
from noiseplan.privacy.sampling.base import Sampling
from noiseplan.privacy.sampling.fixed_order import FixedOrder
from noiseplan.privacy.sampling.poisson import Poisson

# The one list, which plan files, flags and the contract tests read. Old pickles import its names from here.
SAMPLINGS: dict[str, type[Sampling]] = {each.kind: each for each in (Poisson, FixedOrder, AnyBatches)}


def check_sampling(sampling: object) -> None:
    if not isinstance(sampling, tuple(SAMPLINGS.values())):
        *others, last = (f"{each.__name__}(...)" for each in SAMPLINGS.values())
        raise NoiseplanError(f"sampling must be {', '.join(others)} or {last}, not {sampling!r}.")
