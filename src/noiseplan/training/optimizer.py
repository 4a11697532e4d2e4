"""Opacus's optimizer, held to a plan."""

import warnings
import zlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

import torch
from opacus.optimizers import DPOptimizer
from torch import Tensor
from torch.optim import Optimizer

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.input_scale import VOTES
from noiseplan.gradients.validation import trained_by
from noiseplan.privacy import checks
from noiseplan.privacy.accounting import bounds
from noiseplan.privacy.certificate import certify
from noiseplan.privacy.plan import Plan
from noiseplan.training.arguments import check_unspent
from noiseplan.training.batches.cursor import Cursor, Ticket
from noiseplan.training.batches.sampler import Sampler
from noiseplan.training.clipping import Clipper
from noiseplan.training.loop.watch import lifted
from noiseplan.training.noise.stream import NoiseStream
from noiseplan.training.ranks import Ranks
from noiseplan.training.rates import divided_rate, rate_factor, scaled_rates
from noiseplan.training.recorder import Recorder
from noiseplan.training.shaping import read_whiteners, saved_whiteners
from noiseplan.training.state.checkpoint import KEY, VERSION, Checkpoint
from noiseplan.training.state.saved_run import check_position, damaged
from noiseplan.training.state.signature import Signature


def _set_by_plan(meaning: str, read: Callable[["PlanOptimizer"], object]) -> Any:
    """An attribute that Opacus lets its schedulers, and anyone else, overwrite."""

    def write(optimizer: "PlanOptimizer", value: object) -> None:
        if value != read(optimizer):
            raise NoiseplanError(
                f"The plan fixes the {meaning} at {read(optimizer)}, and its certificate does not cover "
                f"{value}. Remove the assignment or scheduler, or design a plan with that {meaning}."
            )

    return property(read, write)


class PlanOptimizer(DPOptimizer):
    """Clips, adds entry k of the plan's noise to release k, and lets the user's optimizer apply it."""

    _plan: Plan
    _noise: NoiseStream

    noise_multiplier = _set_by_plan(
        "noise multiplier", lambda o: float(o._plan.noise_multipliers[min(o.steps_taken, o._plan.steps - 1)])
    )
    max_grad_norm = _set_by_plan("clip", lambda o: o._plan.clip)
    expected_batch_size = _set_by_plan("batch size", lambda o: o._plan.sampling.batch_size)
    loss_reduction = _set_by_plan("loss reduction", lambda o: o._plan.loss_reduction)
    secure_mode = _set_by_plan("secure mode", lambda o: o._noise.randomness.secure)

    # GradScaler then leaves unscaling to step(), and never skips it because of what a batch holds.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        optimizer: Optimizer,
        plan: Plan,
        recorder: Recorder,
        cursor: Cursor,
        clipper: Clipper,
        noise: NoiseStream,
        ranks: Ranks,
        signature: Callable[[], Signature],
        lr_scale: float | None,
    ) -> None:
        """With an `lr_scale` of None, the run is at the advised rate."""
        self._signature, self._lr_scale = signature, lr_scale
        self._advised_factor: float | None = None
        self._plan, self._recorder, self._cursor = plan, recorder, cursor
        self._clipper, self._noise, self._ranks = clipper, noise, ranks
        self._sums_before: dict[int, Tensor] = {}
        """Of the step's earlier parts, by the part that is due. So a part that comes again counts once."""
        self._failed_steps = 0
        self._rates: list[Any] = []
        self._first_loss_scale: float | None = None
        self._updated = False
        self._resumed_from = 0
        super().__init__(
            optimizer,
            noise_multiplier=self.noise_multiplier,
            max_grad_norm=self.max_grad_norm,
            expected_batch_size=self.expected_batch_size,
            loss_reduction=self.loss_reduction,
            secure_mode=self.secure_mode,
        )

    @property
    def steps_taken(self) -> int:
        """How many of the plan's steps have been released."""
        return self._cursor.step

    @property
    def updated(self) -> bool:
        """Whether the latest step() updated the model, as only the last physical batch of a step does."""
        return self._updated

    def epsilon_spent(self, delta: float | None = None) -> float:
        """An upper bound on the epsilon of the steps taken and any selection charge, at the plan's delta."""
        plan = self._plan
        delta = plan.delta if delta is None else delta
        if delta is None:
            raise NoiseplanError("This plan's budget is in rho and has no delta. Call epsilon_spent(delta).")
        multipliers, selection = plan.noise_multipliers[: self.steps_taken], plan.budget.selection_rho
        if not self.steps_taken:
            delta = checks.delta(delta)
            return bounds.zcdp_epsilon(selection, delta) if selection else 0.0
        spent = certify(multipliers, plan.sampling, delta, bands=plan.bands, selection_rho=selection).epsilon
        # Both are upper bounds, and a numerical one for part of the run can be the looser.
        known = [spent, plan.epsilon if delta == plan.delta else None]
        return min(bound for bound in known if bound is not None)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._recorder.zero_grad(partial(self.original_optimizer.zero_grad, set_to_none))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        try:
            if self.pre_step():
                scale = self._clipper.input_scale
                with ExitStack() as stack:
                    stack.enter_context(scaled_rates(self.original_optimizer, self._rate_factor()))
                    if scale and scale.size:
                        stack.enter_context(divided_rate(self.original_optimizer, scale.weight, scale.size))
                    self.original_optimizer.step()
        except BaseException:
            # GradScaler would leave these behind, and multiply the next step's scale by this one.
            self.__dict__.pop("grad_scale", None)
            self.__dict__.pop("found_inf", None)
            raise
        return loss

    def pre_step(self, closure: object = None) -> bool:
        """Takes in a physical batch. After a step's last, puts the release in `.grad` and returns True."""
        self._updated = False
        self._recorder.pause()
        check_unspent(self._plan, self.steps_taken)
        ticket = self._cursor.check_due(self._recorder.ticket)
        self._check_parameters()
        self._check_rates()
        uses = self._recorder.uses_for(ticket)
        device_type = self._clipper.parameters[0].device.type
        with torch.no_grad(), torch.autocast(device_type, enabled=False), lifted():
            total = self._clipper.clipped_sum(uses, ticket.step, self._loss_scale())
            if ticket.part:
                total += self._sums_before[ticket.part]
            if ticket.is_last:
                self._release(total, ticket)
            else:
                self._sums_before[ticket.part + 1] = total
                self._cursor.advance(ticket)
                self._sums_before.pop(ticket.part, None)
        self._recorder.expect(None)
        self._recorder.clear()
        self._updated = ticket.is_last
        if self._updated and self.step_hook:
            self.step_hook(self)
        return self._updated

    def signal_skip_step(self, do_skip: bool = True) -> NoReturn:
        raise NoiseplanError(
            "Merging batches would release them at the price of one. To split a batch instead, pass "
            "max_physical_batch_size to make_private."
        )

    def _release(self, clipped_sum: Tensor, ticket: Ticket) -> None:
        # Ranks that drew in different ways would release one sum under two noises.
        self._noise.prepare(ticket.step, clipped_sum.device)
        state = ticket.step, self._failed_steps, self._resumed_from, *self._noise.drawing(clipped_sum.device)
        total = self._ranks.total(clipped_sum, state)
        multiplier = self.noise_multiplier
        # The step is counted before its noise is drawn or anyone can see it, whatever fails afterwards.
        self._failed_steps += 1  # Until it ends. A rank that alone misses an update must not go on.
        self._cursor.advance(ticket)
        self._sums_before.clear()
        self._recorder.is_finished = self.steps_taken == self._plan.steps
        release, moments = total.tensor_split([sum(self._clipper.sizes)])
        self._noise.add(ticket.step, release, self.max_grad_norm * multiplier)
        if len(moments):
            moments.add_(self._noise.independent(ticket.step, moments), alpha=self.max_grad_norm * multiplier)
        total /= self.expected_batch_size
        shaper, deviation = self._clipper.shaper, multiplier / self.expected_batch_size
        if shaper:
            shaper.restore(release[None].split(self._clipper.sizes, 1), ticket.step, self._plan.bands > 1)
        if voting := self._clipper.voting(ticket.step):
            # This step's moments are of inputs that were not yet rescaled, so they go unused.
            voting.learn(moments[-VOTES:] / self.max_grad_norm, deviation)
        elif shaper:
            shaper.learn(ticket.step, moments[None] / self.max_grad_norm, deviation)
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None  # a frozen one may hold an old, unclipped gradient
        for parameter, part in zip(self._clipper.parameters, release.split(self._clipper.sizes), strict=True):
            self._clipper.masks.set_gradient(parameter, part)
        self._failed_steps -= 1

    def _rate_factor(self) -> float:
        """The advised one is fixed at the first update, when any scheduler has been built."""
        if self._lr_scale is not None:
            return self._lr_scale
        self._advised_factor = self._advised_factor or rate_factor(
            self._plan, self.original_optimizer, "advised"
        )
        return self._advised_factor

    def _check_parameters(self) -> None:
        if list(map(id, trained_by(self))) != list(map(id, self._clipper.parameters)):
            raise NoiseplanError(
                "The set of trained parameters changed after make_private. Freeze, unfreeze and add "
                "parameters before it; to hold some still for a while, give their group a zero learning rate."
            )

    def _check_rates(self) -> None:
        """A scheduler stepped for each physical batch runs ahead, at a pace that reveals batch sizes."""
        if not self._cursor.part:
            self._rates = [group.get("lr") for group in self.param_groups]
        for group, rate in zip(self.param_groups, self._rates, strict=True):
            # Most torch schedulers write a new object even while the rate is flat, which shows them early.
            if group.get("lr") is not rate and ("initial_lr" in group or group.get("lr") != rate):
                raise NoiseplanError(
                    "The learning rate was set between the physical batches of one step. Step the scheduler "
                    "once an update: `if optimizer.updated: scheduler.step()`."
                )

    def _loss_scale(self) -> float:
        if not hasattr(self, "found_inf"):  # GradScaler.step sets this and grad_scale
            return 1.0
        if self.grad_scale is None:
            raise NoiseplanError(
                "GradScaler.unscale_ cannot reach per-record gradients. Remove that call: step() unscales "
                "and clips them."
            )
        scale = float(self.grad_scale)
        self._first_loss_scale = self._first_loss_scale or scale
        if scale > self._first_loss_scale:
            warnings.warn(
                "The loss scale grew, and will never back off, because overflows are private. Records that "
                "overflow contribute nothing. Build GradScaler with growth_interval=2**31 - 1.",
                stacklevel=2,
            )
        return scale

    def state_dict(self) -> dict[str, Any]:
        """The optimizer's state and the run's, as of the latest update. It is as secret as the data."""
        checkpoint = Checkpoint(
            version=VERSION,
            plan=self._plan.fingerprint,
            steps_taken=self.steps_taken,
            records=self._cursor.sampler.records,
            sizes=self._clipper.sizes,
            assignment=torch.tensor(self._cursor.sampler.assignment, device="cpu"),
            noise_history=self._noise.history_after(self.steps_taken).to("cpu", copy=True),
            signature=self._signature(),
            geometry=saved_whiteners(self._clipper.shaper),
            advised_factor=self._advised_factor,
            input_size=self._clipper.input_scale.size if self._clipper.input_scale else None,
        )
        return {**self.original_optimizer.state_dict(), KEY: checkpoint.model_dump()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resumes a run. The loader follows, and the steps to come draw fresh noise."""
        if not isinstance(state_dict, Mapping) or not isinstance(state_dict.get(KEY), Mapping):
            raise NoiseplanError(
                "This state has no position in a plan. Load the state_dict() of an optimizer that "
                "make_private returned."
            )
        saved = Checkpoint.read(state_dict[KEY], VERSION)
        self._check_resumable(saved)
        whiteners = read_whiteners(self._clipper.shaper, saved.geometry)
        sampler = Sampler(self._plan, saved.records, self._noise.randomness, saved.assignment.cpu().numpy())
        try:
            self.original_optimizer.load_state_dict({k: v for k, v in state_dict.items() if k != KEY})
        except (KeyError, ValueError) as error:
            raise NoiseplanError(
                f"The checkpoint does not fit this optimizer ({error}). Build it as the interrupted run did."
            ) from error
        self._noise.restore(saved.noise_history, saved.steps_taken)
        if self._clipper.shaper:
            self._clipper.shaper.whiteners = whiteners
        self._advised_factor = saved.advised_factor  # It belongs with the saved rates.
        if self._clipper.input_scale:
            self._clipper.input_scale.size = saved.input_size
        self._cursor.restore(sampler, saved.steps_taken)
        self._sums_before, self._failed_steps, self._updated = {}, 0, False
        self._resumed_from = zlib.crc32(
            saved.noise_history[:1].cpu().numpy().tobytes() + sampler.assignment.tobytes()
        )

    def _check_resumable(self, saved: Checkpoint) -> None:
        check_position(self._plan, saved.plan, saved.steps_taken)
        if saved.records != self._cursor.sampler.records or saved.sizes != self._clipper.sizes:
            raise NoiseplanError(
                "The checkpoint was made with another dataset length or other trained parameters. Resume "
                "with the same records, in the same order, and the same model."
            )
        if saved.signature and not saved.signature.agrees_with(self._signature()):
            raise NoiseplanError(
                "The checkpoint was made with other records, or the same ones in another order, so a record "
                "could be used more often than the plan certifies. Build the dataset as the interrupted run "
                "did: give random_split a seeded generator, and sort any list of files."
            )
        if saved.input_size and not self._clipper.input_scale:
            raise NoiseplanError(
                "The checkpoint is from a run at plan.learning_rate, which rescales the first layer, and "
                "this optimizer has another rate. Build it and call make_private as the interrupted run did."
            )
        history, own = saved.noise_history, self._noise.history_after(self.steps_taken)
        if history.shape != own.shape or not history.isfinite().all():
            raise damaged("its noise history does not fit the plan")
        if history.dtype not in (torch.float32, torch.float64):
            raise damaged(f"its noise history was rounded to {history.dtype}")
        if self.steps_taken not in (0, saved.steps_taken):
            raise NoiseplanError(
                f"This optimizer is at step {self.steps_taken}, and moving it to step {saved.steps_taken} "
                "would spend more than the certificate says. Load checkpoints straight after make_private."
            )
        if self.steps_taken and not (
            saved.assignment.tolist() == self._cursor.sampler.assignment.tolist()
            and torch.equal(history.to(own), own)
        ):
            raise NoiseplanError(
                "The checkpoint is from another run of this plan, with other batches or noise than the steps "
                "already taken here. Load checkpoints straight after make_private."
            )
