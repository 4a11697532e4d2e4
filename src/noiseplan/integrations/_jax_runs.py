"""Ties an optax state to its run's progress. A state is only arrays, which anyone may copy or use twice."""

import hashlib
import secrets
import struct
import warnings
from dataclasses import dataclass, replace

from noiseplan.errors import NoiseplanError
from noiseplan.privacy.attempts import Attempt, repeated_steps
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.spent.progress import BEFORE_MARKS, Progress
from noiseplan.training.state.saved_run import BEFORE_MARKS_WARNING, check_position, check_version, damaged

VERSION = 2
NAME = "The state"
REMEMBERED_RUNS = 64
_LAYOUT = struct.Struct(">7s7s4sIHBB")
"""The plan's fingerprint and then a Place's fields. A checksum fills it up to format 1's 32 bytes, so that
saved states fit the same template."""
_CHECKSUM_BYTES, _MOST_ATTEMPTS = 6, 2**16

_LIVE: dict[str, Progress] = {}
"""This process's latest runs, by name."""


@dataclass(frozen=True)
class Place:
    step: int
    run: str
    attempt: str = "00000000"
    """That made the state."""
    start: int = 0
    """Where that attempt began."""
    earlier: int = 0
    """How many attempts came before it."""
    is_seeded: bool = False
    has_repeated: bool = False

    @classmethod
    def new(cls) -> "Place":
        return cls(0, secrets.token_hex(7))

    def packed(self, plan: Plan) -> bytes:
        names = map(bytes.fromhex, (plan.fingerprint, self.run, self.attempt))
        content = _LAYOUT.pack(*names, self.start, self.earlier, self.is_seeded, self.has_repeated)
        return content + _checksum(content, self.step)

    @classmethod
    def unpacked(cls, plan: Plan, version: int, packed: bytes, step: int) -> "Place":
        check_version(version, VERSION, NAME)
        if version == 1:
            check_position(plan, packed.hex(), step, NAME)
            run = hashlib.sha256(packed + step.to_bytes(4)).hexdigest()[:14]
            return cls(step, run, BEFORE_MARKS) if step else cls.new()
        check_position(plan, packed[:7].hex() + plan.fingerprint[14:], step, NAME)
        content, checksum = packed[: _LAYOUT.size], packed[_LAYOUT.size :]
        if version != VERSION or checksum != _checksum(content, step):
            raise damaged("its checksum does not match", NAME)
        _, name, attempt, start, earlier, is_seeded, has_repeated = _LAYOUT.unpack(content)
        return cls(step, name.hex(), attempt.hex(), start, earlier, bool(is_seeded), bool(has_repeated))


def progress_at(plan: Plan, place: Place) -> Progress:
    """What the state's run has spent so far."""
    progress = Progress(plan, "reader", is_seeded=place.is_seeded)
    progress.attempts |= _attempts(progress, place)
    return progress


def step_from(plan: Plan, place: Place, *, is_seeded: bool) -> Place:
    """Counts the step that is about to be released from this state, and returns the place after it."""
    live = _LIVE.get(place.run)
    if not live or live.attempt != place.attempt or live.attempts[live.attempt].end != place.step:
        live = live or Progress(plan, "reader")
        if len(found := _attempts(live, place)) >= _MOST_ATTEMPTS:
            raise NoiseplanError(f"This run was resumed {len(found):,} times, which is the limit.")
        if place.attempt == BEFORE_MARKS:
            warnings.warn(BEFORE_MARKS_WARNING, stacklevel=1)
        live.attempt = secrets.token_hex(4)
        live.resume(place.run, found, place.step)
        place = replace(place, attempt=live.attempt, start=place.step, earlier=len(found))
    _LIVE[place.run] = _LIVE.pop(place.run, live)
    if len(_LIVE) > REMEMBERED_RUNS:
        del _LIVE[next(iter(_LIVE))]
    live.reach(place.step + 1)
    has_repeated = len(live.attempts) > 1 and repeated_steps(live.all_attempts()) > 0
    return replace(
        place, step=place.step + 1, is_seeded=place.is_seeded or is_seeded, has_repeated=has_repeated
    )


def _attempts(progress: Progress, place: Place) -> dict[str, Attempt]:
    """Of earlier attempts a state says only whether any repeated a step. Unmarked, each may then be whole."""
    live, saver, steps = _LIVE.get(place.run), place.attempt, progress.plan.steps
    found = progress.found(place.run, live.attempts if live else {}, None)
    others = [span for name, span in found.items() if name != saver]
    if not place.step or (saver in found and found[saver].end >= place.step):
        return found
    if place.has_repeated:
        found |= {f"before {saver} {n}": Attempt(0, steps) for n in range(place.earlier - len(others))}
    elif (reached := max((end for _, end in others), default=0)) < place.start:
        found[f"before {saver}"] = Attempt(reached, place.start)
    if saver != BEFORE_MARKS and place.step < steps:
        found |= progress.assumed(place.run, saver, place.step)
    return found | {saver: Attempt(place.start, place.step)}


def _checksum(content: bytes, step: int) -> bytes:
    return hashlib.sha256(content + step.to_bytes(4)).digest()[:_CHECKSUM_BYTES]
