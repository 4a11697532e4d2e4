"""Saves a PyTorch run's place in its plan, and goes on from it."""

import warnings
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from noiseplan.errors import NoiseplanError
from noiseplan.privacy.attempts import Attempt
from noiseplan.privacy.certificate import runs_of
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.spent.progress import BEFORE_MARKS, SIZES_SHOWN, Progress
from noiseplan.training.batches.cursor import Cursor
from noiseplan.training.batches.sampler import Sampler
from noiseplan.training.batches.signature import Signature
from noiseplan.training.clipping import Clipper
from noiseplan.training.noise.stream import NoiseStream
from noiseplan.training.rates import RateFactor
from noiseplan.training.state.checkpoint import VERSION, Checkpoint
from noiseplan.training.state.saved_run import BEFORE_MARKS_WARNING, check_position, damaged


@dataclass
class RunState:
    """All that a run holds, beside the model and the user's optimizer."""

    progress: Progress
    cursor: Cursor
    clipper: Clipper
    noise: NoiseStream
    factor: RateFactor
    signature: Callable[[], Signature]
    resumed_from: int = 0
    """Equal on ranks that loaded the same checkpoint."""

    @property
    def _shard(self) -> list[int] | None:
        return self.clipper.shards.place if self.clipper.shards else None

    def save(self) -> dict[str, Any]:
        progress, sampler = self.progress, self.cursor.sampler
        progress.start_marking()
        if self.cursor.step == progress.plan.steps:
            taken = sorted(span for span in progress.all_attempts() if span.end > span.start)
            attempts = {str(number): span for number, span in enumerate(taken)}
            for name in {BEFORE_MARKS, SIZES_SHOWN} & progress.attempts.keys():
                attempts[name] = Attempt(0, 0)  # Any steps of its own are among the others.
            rest: dict[str, Any] = {"attempts": attempts}
        else:
            rest = {
                "attempts": progress.attempts,
                "run": progress.run,
                "saver": progress.attempt,
                "records": sampler.records,
                "assignment": torch.tensor(sampler.assignment, device="cpu"),
                "noise_history": self.noise.history_after(self.cursor.step).to("cpu", copy=True),
                "signature": self.signature(),
            }
        return Checkpoint(
            version=VERSION,
            plan=progress.plan.fingerprint,
            steps_taken=self.cursor.step,
            sizes=self.clipper.sizes,
            shard=self._shard,
            geometry=self.clipper.whitening.saved(),
            input_size=self.clipper.whitening.input_size,
            lr_scale=self.factor.fixed,
            advised_factor=self.factor.advised,
            layer_factors=self.factor.by_layer or [],
            is_seeded=progress.is_seeded,
            earlier_runs=_earlier_runs(progress.plan),
            **rest,
        ).sealed()

    def load(self, entry: Mapping[str, Any], load_optimizer: Callable[[], None]) -> None:
        """Changes nothing if the checkpoint is refused."""
        saved, plan, sampler = Checkpoint.opened(entry), self.progress.plan, self.cursor.sampler
        check_position(plan, saved.plan, saved.steps_taken)
        if saved.earlier_runs > _earlier_runs(plan):
            raise NoiseplanError(
                "The checkpoint is from a tuned plan, and this plan leaves out the trials. Resume with the "
                "plan that tune returned, which is tuned.json in its folder."
            )
        if saved.records not in (None, sampler.records) or saved.sizes != self.clipper.sizes:
            raise NoiseplanError(
                "The checkpoint was made with another dataset length or other trained parameters. Resume "
                "with the same records, in the same order, and the same model."
            )
        if saved.shard != self._shard:
            raise NoiseplanError(
                f"The checkpoint is of {_named(saved.shard)}, and this process holds {_named(self._shard)}. "
                "Under fully_shard, each rank saves and loads its own state_dict(), on as many ranks."
            )
        if self.cursor.step not in (0, saved.steps_taken):
            raise NoiseplanError(
                f"This optimizer is at step {self.cursor.step}, and moving it to step {saved.steps_taken} "
                "would spend more than the certificate says. Load checkpoints straight after make_private."
            )
        if is_unfinished := saved.steps_taken < plan.steps:
            sampler, history = self._secrets_of(saved)
        try:
            whiteners = self.clipper.whitening.read(saved.geometry)
        except ValueError as error:
            raise damaged("its geometry does not fit the plan and the model") from error
        found = self.progress.found(saved.run or self.progress.run, saved.attempts, saved.saver)
        load_optimizer()
        if not self.cursor.step:
            self.progress.resume(saved.run or self.progress.run, found, saved.steps_taken)
        if saved.version < 3 and is_unfinished:
            warnings.warn(BEFORE_MARKS_WARNING, stacklevel=3)
        self.progress.is_seeded |= saved.is_seeded
        if is_unfinished:
            self.noise.restore(history, saved.steps_taken)
            origin = str(saved.saver).encode() if saved.shard else history[:1].cpu().numpy().tobytes()
            self.resumed_from = zlib.crc32(origin + sampler.assignment.tobytes())
        self.cursor.restore(sampler, saved.steps_taken)
        self.clipper.whitening.resume(whiteners, saved.input_size)
        if saved.version > 2 or saved.advised_factor:  # The factor belongs with the saved rates.
            self.factor.fixed, self.factor.advised = saved.lr_scale, saved.advised_factor
        if saved.steps_taken:
            self.factor.by_layer = saved.layer_factors

    def _secrets_of(self, saved: Checkpoint) -> tuple[Sampler, torch.Tensor]:
        history, own = saved.noise_history, self.noise.history_after(self.cursor.step)
        if history is None or saved.assignment is None or saved.records is None:
            raise damaged("it lacks its records, their assignment or its noise history")
        if saved.signature and not saved.signature.agrees_with(self.signature()):
            raise NoiseplanError(
                "The checkpoint was made with other records, or the same ones in another order, so a record "
                "could be used more often than the plan certifies. Build the dataset as the interrupted run "
                "did: give random_split a seeded generator, and sort any list of files."
            )
        if history.shape != own.shape or not history.isfinite().all():
            raise damaged("its noise history does not fit the plan")
        if history.dtype not in (torch.float32, torch.float64):
            raise damaged(f"its noise history was rounded to {history.dtype}")
        if self.cursor.step and not (saved.run == self.progress.run and torch.equal(history.to(own), own)):
            raise NoiseplanError(
                "The checkpoint is from another run of this plan, with other batches or noise than the steps "
                "already taken here. Load checkpoints straight after make_private."
            )
        assignment = saved.assignment.cpu().numpy()
        return Sampler(self.progress.plan, saved.records, self.noise.randomness, assignment), history


def _named(shard: list[int] | None) -> str:
    return f"shard {shard[0] + 1} of {shard[-1]}" if shard else "the whole model"


def _earlier_runs(plan: Plan) -> int:
    return len(plan.earlier) + runs_of(plan.certificate)[-1].omitted_runs
