"""Several rows of a batch that are protected as one."""

from collections.abc import Iterable, Mapping, Sized
from typing import Any

import numpy as np

from noiseplan.arguments import Count, is_a_list, is_one_value, validated
from noiseplan.errors import NoiseplanError
from noiseplan.privacy.sampling.base import Indices
from noiseplan.training.noise.randomness import Randomness


@validated("ids")
class Units:
    """A dataset for `make_private` or `PlanTrainer`, in which several rows share one clip.

    A step draws whole units, and clips the mean of each unit's gradients. `len()` counts units, as the
    plan's sampling must, and `units[i]` lists a unit's first `max_records` records.

    Args:
        dataset: The records, with a length and indices.
        ids: The user of each record, as an integer or a string. The plan needs `privacy_unit="user"`.
            Without ids, each record is a unit.
        max_records: The most records of one user that a step reads, drawn afresh each time. Needs `ids`.
        copies: How many times a step reads each record, for a dataset or collator that augments at random.

    Raises:
        NoiseplanError: If `ids` does not name one user for each record, or a count is not positive.

    >>> users = Units(["a", "b", "c", "d"], ids=[7, 3, 7, 7], max_records=2)
    >>> len(users), users[0], users[1]
    (2, ['b'], ['a', 'c'])
    """

    def __init__(
        self,
        dataset: Any,
        ids: Iterable[Any] | None = None,
        *,
        max_records: Count | None = None,
        copies: Count = 1,
    ) -> None:
        is_indexed = isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
        if isinstance(dataset, Units | Mapping) or is_one_value(dataset) or not is_indexed:
            raise NoiseplanError(
                f"Units takes a dataset with a length and indices, not a {type(dataset).__name__}. Pass one "
                "map-style Dataset. For users and augmentations together, give both ids and copies."
            )
        if (ids is None) != (max_records is None):
            raise NoiseplanError(
                "ids and max_records go together: the user of each record, and the most records of one user "
                "that a step reads."
            )
        self._dataset: Any = dataset
        self._privacy_unit = "record" if ids is None else "user"
        self._max_records = max_records or 1
        self._copies = copies
        self._most_rows = self._max_records * self._copies
        owners = np.arange(len(dataset)) if ids is None else _numbered(ids, len(dataset))
        self._records = np.argsort(owners, kind="stable")
        self._starts = np.concatenate([[0], np.cumsum(np.bincount(owners))])

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, unit: int) -> list[Any]:
        own = self._records_of(range(len(self))[unit])
        return [self._dataset[record] for record in own[: self._max_records].tolist()]

    def _records_of(self, unit: int) -> Indices:
        return self._records[self._starts[unit] : self._starts[unit + 1]]

    def _first_records(self) -> Indices:
        return self._records[self._starts[:-1]]

    def _rows(self, units: Indices, randomness: Randomness, step: int) -> tuple[Indices, tuple[int, ...]]:
        """The records that a step reads of these units, one unit after another, and each unit's count."""
        rows = []
        for unit in units.tolist():
            if len(own := self._records_of(unit)) > self._max_records:
                # A stream of its own, so that no other unit decides what is read of this one.
                stream = randomness.stream(f"records of unit {unit}", step)
                own = stream.choice(own, self._max_records, replace=False)
            rows.append(own.repeat(self._copies))
        return np.concatenate([units[:0], *rows]), tuple(map(len, rows))


def records_in(dataset: Any) -> Any:
    return dataset._dataset if isinstance(dataset, Units) else dataset


def unit_of(dataset: Any) -> tuple[str, int]:
    """What the dataset's items are, and the most rows that one gives a batch."""
    return (dataset._privacy_unit, dataset._most_rows) if isinstance(dataset, Units) else ("record", 1)


def units_within(max_rows: int, dataset: Any) -> int:
    """For one physical batch. A unit is clipped whole, so it is never split."""
    return max(1, max_rows // unit_of(dataset)[1])


def _numbered(ids: Iterable[Any], records: int) -> Indices:
    """Each record's user, numbered in the order of the ids."""
    if not is_a_list(ids := _plain(ids)):
        raise NoiseplanError(
            f'ids is a {type(ids).__name__}. List the user of each record, as in ids=dataset["user_id"].'
        )
    # Tensors are told apart by identity, which would make each record a user.
    listed = [_plain(each) for each in ids]
    if len(listed) != records:
        raise NoiseplanError("ids and the dataset differ in length. Give one id for each record.")
    kinds = {type(each) for each in listed}
    if kinds not in ({int}, {str}) or "" in listed:
        found = " and ".join(sorted(kind.__name__ for kind in kinds)) if kinds != {str} else "an empty string"
        raise NoiseplanError(
            f"ids must be all integers or all strings, and these hold {found or 'nothing'}. Convert them to "
            "one kind, and drop the records whose user is unknown."
        )
    numbers = {user: number for number, user in enumerate(sorted(set(listed)))}
    return np.array([numbers[user] for user in listed])


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
