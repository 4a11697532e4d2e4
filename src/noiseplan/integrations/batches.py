"""A plan's batches as arrays of record indices, for any framework."""

from collections.abc import Iterator

from numpy.typing import ArrayLike

from noiseplan.arguments import Count, CountOrZero, validated
from noiseplan.errors import NoiseplanError
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.sampling.base import Indices
from noiseplan.training.batches.sampler import Sampler
from noiseplan.training.checks.arguments import check_plan, warn_of_geometry
from noiseplan.training.noise.randomness import Randomness

__all__ = ["BatchIndices"]


class BatchIndices(Iterator[Indices]):
    """Yields the indices of each step's records, once. Poisson batches vary in size and may be empty.

    Args:
        plan: The plan whose sampling is drawn.
        records: The length of the dataset.
        start: To resume, the number of steps already taken.
        assignment: To resume, the `.assignment` of the interrupted run.
        secure: As in `make_private`.
        insecure_seed: Makes experiments repeatable. The certificate fails against anyone who knows it.

    Raises:
        NoiseplanError: If `records`, `start` or `assignment` does not fit the plan.

    >>> import noiseplan as npl
    >>> plan = npl.design(npl.Linear([0, 1]), npl.Budget(rho=1))
    >>> plan = plan.recalibrated(npl.FixedOrder(batch_size=2, records=4))
    >>> sorted(int(index) for batch in BatchIndices(plan, 4) for index in batch)
    [0, 1, 2, 3]
    """

    @validated("plan", "assignment")
    def __init__(
        self,
        plan: Plan,
        records: Count,
        *,
        start: CountOrZero = 0,
        assignment: ArrayLike | None = None,
        secure: bool = False,
        insecure_seed: int | None = None,
    ) -> None:
        check_plan(plan)
        warn_of_geometry(plan)
        if start > plan.steps:
            raise NoiseplanError(f"start is {start}, past the end of the plan's {plan.steps} steps.")
        if start and assignment is None:
            raise NoiseplanError(
                "With start, a resumed run must keep its order or groups. Pass assignment=, saved from the "
                "interrupted run's BatchIndices.assignment."
            )
        randomness = Randomness.create(secure=secure, insecure_seed=insecure_seed)
        self._sampler = Sampler(plan, records, randomness, assignment)
        self._step, self._steps = start, plan.steps

    @property
    def assignment(self) -> Indices:
        """The records' order or groups, to save with a checkpoint. It is secret."""
        return self._sampler.assignment

    def __len__(self) -> int:
        return self._steps - self._step

    def __next__(self) -> Indices:
        if self._step == self._steps:
            raise StopIteration
        self._step += 1
        return self._sampler.batch(self._step - 1)
