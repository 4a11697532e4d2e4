"""Ties an optax state to its run's progress. A state is only arrays, which anyone may copy or use twice."""

import hashlib
import secrets
from dataclasses import dataclass

from noiseplan.errors import NoiseplanError
from noiseplan.privacy.attempts import Attempt
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.progress import Progress
from noiseplan.training.state.saved_run import check_position, check_version, damaged

VERSION = 2
NAME = "The state"
UNSTARTED = "00" * 10
MOST_ATTEMPTS, REMEMBERED_RUNS = 2**16, 64

_LIVE: dict[str, Progress] = {}
"""This process's latest runs, by name."""


@dataclass(frozen=True)
class Place:
    step: int = 0
    run: str = UNSTARTED
    attempt: int | None = 0
    """The number of the one that made the state. Format 1 has none."""
    is_seeded: bool = False

    def packed(self, plan: Plan) -> bytes:
        """As long as the fingerprint that format 1 held here, so that saved states fit the same template."""
        names = bytes.fromhex(plan.fingerprint[:22] + self.run)
        content = names + (self.attempt or 0).to_bytes(2) + bytes([self.is_seeded])
        return content + _checksum(content, self.step)

    @classmethod
    def unpacked(cls, plan: Plan, version: int, packed: bytes, step: int) -> "Place":
        check_version(version, VERSION, NAME)
        if version == 1:
            check_position(plan, packed.hex(), step, NAME)
            run = hashlib.sha256(packed + step.to_bytes(4)).hexdigest()[: len(UNSTARTED)]
            return cls(step, run if step else UNSTARTED, None)
        check_position(plan, packed[:11].hex() + plan.fingerprint[22:], step, NAME)
        if version != VERSION or packed[24:] != _checksum(packed[:24], step):
            raise damaged("its checksum does not match", NAME)
        return cls(step, packed[11:21].hex(), int.from_bytes(packed[21:23]), bool(packed[23]))


def progress_at(plan: Plan, place: Place) -> Progress:
    """What the state's run has spent so far."""
    progress = Progress(plan, "reader", is_seeded=place.is_seeded)
    progress.attempts = _attempts(progress, place)
    return progress


def step_from(plan: Plan, place: Place, *, is_seeded: bool) -> Place:
    """Counts the step that is about to be released from this state, and returns the place after it."""
    run, live = place.run, _LIVE.get(place.run)
    if run == UNSTARTED:
        live = Progress(plan, "0")
        live.run = run = secrets.token_hex(len(UNSTARTED) // 2)
        live.start_marking()
    elif not live or live.attempt != str(place.attempt) or live.attempts[live.attempt].end != place.step:
        live = live or Progress(plan, "reader")
        found = _attempts(live, place)
        if len(found) >= MOST_ATTEMPTS:
            raise NoiseplanError(f"This run was resumed {len(found):,} times, which is the limit.")
        live.attempt = str(len(found))
        live.resume(run, found, place.step)
    _LIVE.pop(run, None)
    _LIVE[run] = live
    if len(_LIVE) > REMEMBERED_RUNS:
        del _LIVE[next(iter(_LIVE))]
    live.reach(place.step + 1)
    return Place(place.step + 1, run, int(live.attempt), place.is_seeded or is_seeded)


def _attempts(progress: Progress, place: Place) -> dict[str, Attempt]:
    """Numbered from 0. A state does not say where an attempt began, so an unmarked one counts from step 0."""
    if place.run == UNSTARTED:
        return {"0": Attempt(0, 0)}
    live, saver = _LIVE.get(place.run), str(place.attempt or 0)
    found = progress.found(place.run, live.attempts if live else {}, None)
    if saver not in found or found[saver].end < place.step:
        is_known = place.attempt is None or place.step == progress.plan.steps
        found[saver] = Attempt(0, place.step if is_known else progress.assumed_end(place.run, place.step))
    return {str(number): Attempt(0, progress.plan.steps) for number in range(int(saver))} | found


def _checksum(content: bytes, step: int) -> bytes:
    return hashlib.sha256(content + step.to_bytes(4)).digest()[:8]
