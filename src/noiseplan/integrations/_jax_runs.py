"""Ties an optax state to its run's progress. A state is only arrays, which anyone may copy or use twice."""

import hashlib
import secrets
import warnings
from dataclasses import dataclass

from noiseplan.errors import NoiseplanError
from noiseplan.privacy.attempts import Attempt, repeated_steps
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.progress import Progress
from noiseplan.training.state.saved_run import BEFORE_MARKS_WARNING, check_position, check_version, damaged

VERSION = 2
NAME = "The state"
RUN_BYTES = 10
MOST_ATTEMPTS, REMEMBERED_RUNS = 2**16, 64

_LIVE: dict[str, Progress] = {}
"""This process's latest runs, by name."""


@dataclass(frozen=True)
class Place:
    step: int = 0
    run: str = ""
    attempt: int | None = 0
    """The number of the one that made the state. Format 1 has none."""
    is_seeded: bool = False
    has_repeated: bool = False

    @classmethod
    def new(cls) -> "Place":
        return cls(run=secrets.token_hex(RUN_BYTES))

    def packed(self, plan: Plan) -> bytes:
        """As long as the fingerprint that format 1 held here, so that saved states fit the same template."""
        names = bytes.fromhex(plan.fingerprint[:22] + self.run)
        content = names + (self.attempt or 0).to_bytes(2) + bytes([self.is_seeded + 2 * self.has_repeated])
        return content + _checksum(content, self.step)

    @classmethod
    def unpacked(cls, plan: Plan, version: int, packed: bytes, step: int) -> "Place":
        check_version(version, VERSION, NAME)
        if version == 1:
            check_position(plan, packed.hex(), step, NAME)
            run = hashlib.sha256(packed + step.to_bytes(4)).digest()[:RUN_BYTES].hex()
            return cls(step, run, None) if step else cls.new()
        check_position(plan, packed[:11].hex() + plan.fingerprint[22:], step, NAME)
        if version != VERSION or packed[24:] != _checksum(packed[:24], step):
            raise damaged("its checksum does not match", NAME)
        flags = bool(packed[23] & 1), bool(packed[23] & 2)
        return cls(step, packed[11:21].hex(), int.from_bytes(packed[21:23]), *flags)


def progress_at(plan: Plan, place: Place) -> Progress:
    """What the state's run has spent so far."""
    progress = Progress(plan, "reader", is_seeded=place.is_seeded)
    progress.attempts |= _attempts(progress, place)
    return progress


def step_from(plan: Plan, place: Place, *, is_seeded: bool) -> Place:
    """Counts the step that is about to be released from this state, and returns the place after it."""
    live = _LIVE.get(place.run)
    if not live or live.attempt != str(place.attempt) or live.attempts[live.attempt].end != place.step:
        live = live or Progress(plan, "reader")
        found = _attempts(live, place)
        if (number := sum(map(str.isdecimal, found))) >= MOST_ATTEMPTS:
            raise NoiseplanError(f"This run was resumed {number:,} times, which is the limit.")
        if place.attempt is None:
            warnings.warn(BEFORE_MARKS_WARNING, stacklevel=1)
        live.attempt = str(number)
        live.resume(place.run, found, place.step)
    _LIVE[place.run] = _LIVE.pop(place.run, live)
    if len(_LIVE) > REMEMBERED_RUNS:
        del _LIVE[next(iter(_LIVE))]
    live.reach(place.step + 1)
    has_repeated = len(live.attempts) > 1 and repeated_steps(live.all_attempts()) > 0
    return Place(place.step + 1, place.run, int(live.attempt), place.is_seeded or is_seeded, has_repeated)


def _attempts(progress: Progress, place: Place) -> dict[str, Attempt]:
    """Numbered from 0. A state says only whether steps were repeated, so without a mark all may have been."""
    live, saver, steps = _LIVE.get(place.run), str(place.attempt or 0), progress.plan.steps
    found = progress.found(place.run, live.attempts if live else {}, None)
    if not place.step or (saver in found and found[saver].end >= place.step):
        return found
    if place.has_repeated:
        found = {str(number): Attempt(0, steps) for number in range(int(saver))} | found
    elif place.attempt:  # The earlier attempts led straight here, and are counted as a part of this one.
        found |= {str(number): Attempt(0, 0) for number in range(int(saver))}
    if place.attempt is not None and place.step < steps:
        found |= progress.assumed(place.run, saver, place.step)
    return found | {saver: Attempt(0, place.step)}


def _checksum(content: bytes, step: int) -> bytes:
    return hashlib.sha256(content + step.to_bytes(4)).digest()[:8]
