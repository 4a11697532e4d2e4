"""Opacus's optimizer, held to a plan."""

import math
import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn

import torch
from opacus.optimizers import DPOptimizer
from torch import Tensor
from torch.optim import Optimizer

from noiseplan.arguments import UserPath, validated
from noiseplan.errors import NoiseplanError
from noiseplan.gradients.precision import exact_products
from noiseplan.gradients.validation import trained_by
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.spent import statement
from noiseplan.training import host
from noiseplan.training.batches.cursor import Ticket
from noiseplan.training.checks import soundness
from noiseplan.training.checks.arguments import check_unspent
from noiseplan.training.checks.signal import SignalWatch
from noiseplan.training.loop.watch import lifted
from noiseplan.training.noise.stream import NoiseStream
from noiseplan.training.ranks import Ranks
from noiseplan.training.rates import scaled_rates
from noiseplan.training.recorder import Recorder
from noiseplan.training.sharding.shards import local
from noiseplan.training.state.checkpoint import KEY
from noiseplan.training.state.saving import RunState

_NO_SIGNAL = (
    "a NaN in the inputs, labels that are all ignored, a loss with no gradient (as after round, or "
    "cross-entropy on one logit), or a clip far above the gradients"
)
_HOOKS = [
    f"{event}_{when}" for event in ("step", "state_dict", "load_state_dict") for when in ("pre", "post")
]


class Copy(Optimizer):
    """A copied or pickled private optimizer. It has the settings and state, but no secret and no run."""

    def step(self, closure: object = None) -> NoReturn:
        raise NoiseplanError(
            "This is a copy of a private optimizer, and a second run would spend the budget again. Step the "
            "one that make_private returned. To resume, load its state_dict() after make_private."
        )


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
    _is_taken_over = False

    noise_multiplier = _set_by_plan(
        "noise multiplier", lambda o: float(o._plan.noise_multipliers[min(o.steps_taken, o._plan.steps - 1)])
    )
    max_grad_norm = _set_by_plan("clip", lambda o: o._plan.clip)
    expected_batch_size = _set_by_plan("batch size", lambda o: o._plan.sampling.batch_size)
    loss_reduction = _set_by_plan("loss reduction", lambda o: o._plan.loss_reduction)
    secure_mode = _set_by_plan("secure mode", lambda o: o._noise.randomness.secure)

    # GradScaler then leaves unscaling to step(), and never skips it because of what a batch holds.
    _step_supports_amp_scaling = True

    def __init__(self, optimizer: Optimizer, recorder: Recorder, ranks: Ranks, run: RunState) -> None:
        self._run, self._recorder, self._ranks, self.progress = run, recorder, ranks, run.progress
        self._plan, self._cursor = run.progress.plan, run.cursor
        self._clipper, self._noise = run.clipper, run.noise
        self._rate_check = soundness.RateCheck(is_an_experiment=run.progress.is_seeded)
        self._signal = SignalWatch(self._plan, _NO_SIGNAL)
        self._look: Tensor | None = None
        self._has_room: bool | None = None
        self._is_rehearsed = False
        for name in _HOOKS:  # Opacus leaves these out.
            setattr(self, f"_optimizer_{name}_hooks", OrderedDict())
        self._sums_before: dict[int, Tensor] = {}
        """Of the step's earlier parts, by the part that is due. So a part that comes again counts once."""
        self._failed_steps = 0
        self._rates: list[Any] = []
        self._first_loss_scale: float | None = None
        self._updated = False
        super().__init__(
            optimizer,
            noise_multiplier=self.noise_multiplier,
            max_grad_norm=self.max_grad_norm,
            expected_batch_size=self.expected_batch_size,
            loss_reduction=self.loss_reduction,
            secure_mode=self.secure_mode,
        )

    def __reduce_ex__(self, protocol: object) -> Any:
        return Copy, ([{"params": []}], {}), Optimizer.__getstate__(self)

    @property
    def steps_taken(self) -> int:
        """How many of the plan's steps have been released."""
        return self._cursor.step

    @property
    def updated(self) -> bool:
        """Whether the latest step() updated the model, as only the last physical batch of a step does."""
        return self._updated

    def epsilon_spent(self, delta: float | None = None) -> float:
        """An upper bound on the epsilon of all that the plan has spent so far, at its own delta by default.

        That is the steps taken, repeated ones too, and any selection or tuning that came before.
        """
        return self.progress.epsilon(delta)

    @validated()
    def save_statement(self, folder: UserPath) -> None:
        """Writes the guarantee of the weights as they are now to `privacy.json`, for `noiseplan show`."""
        statement.save_in(folder, self.progress)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._recorder.zero_grad(partial(self.original_optimizer.zero_grad, set_to_none))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        try:
            if self.pre_step():
                self._update()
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
        if self._is_taken_over:
            raise NoiseplanError(
                "A later make_private took over this run. Step the optimizer that it returned."
            )
        check_unspent(self._plan, self.steps_taken)
        ticket = self._cursor.check_due(self._recorder.ticket)
        self._recorder.join()
        self._check_parameters()
        self._check_rates()
        self._check_worthwhile(ticket)
        uses = self._recorder.uses_for(ticket)
        with torch.no_grad(), exact_products(self._clipper.parameters[0].device), lifted():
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
        if self._has_room is None and self._ranks.count > 1:
            self._has_room = all(self._ranks.gather(self._noise.has_room_on(clipped_sum.device)))
        self._noise.prepare(ticket.step, clipped_sum.device, self._has_room)
        drawing = self._noise.drawing(clipped_sum.device)
        state = ticket.step, self._failed_steps, self._run.resumed_from, *drawing
        self.progress.reach(ticket.step + 1)
        release, measured = clipped_sum.tensor_split([sum(self._clipper.own_sizes)])
        self._ranks.add_up(measured if self._clipper.shards else clipped_sum, state)
        multiplier = self.noise_multiplier
        # The step is counted before its noise is drawn or anyone can see it, whatever fails afterwards.
        self._failed_steps += 1  # Until it ends. A rank that alone misses an update must not go on.
        self._cursor.advance(ticket)
        self._sums_before.clear()
        self._recorder.is_finished = self.steps_taken == self._plan.steps
        deviation = multiplier / self.expected_batch_size
        self._noise.add(ticket.step, release, self.max_grad_norm * deviation)
        self._noise.add_independent(ticket.step, measured, self.max_grad_norm * deviation)
        self._look = self._signal.add(ticket.step, release, self.expected_batch_size)
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None  # a frozen one may hold an old, unclipped gradient
        self._clipper.receive(ticket.step, release, measured, deviation)
        self._failed_steps -= 1

    def _update(self) -> None:
        """Hooks run here, once for each step of the plan, and see the noisy gradient."""
        for hook in list(self._optimizer_step_pre_hooks.values()):
            hook(self, (self,), {})
        own = self.original_optimizer
        factors = self._clipper.whitening.rate_factors or self._run.factor.of_layers(own)
        with scaled_rates(own, self._run.factor.value(self._plan, own), factors):
            own.step()
        for hook in list(self._optimizer_step_post_hooks.values()):
            hook(self, (self,), {})
        self._is_rehearsed = False  # If the weights are lost, the next step must be refused too.
        self._review()
        self._is_rehearsed = True

    @torch.no_grad()
    def _review(self) -> None:
        """Reads the weights' norm and any look at the signal together, so that the host waits once."""
        shards, weights = self._clipper.shards, map(local, self._clipper.parameters)
        values = torch.nn.utils.get_total_norm(weights).to(self._noise.dtype).square()[None]
        if self._look is not None:
            values = torch.cat([values, self._look])
        found, *look = (shards.total(values) if shards else values).tolist()
        soundness.check_still_finite(math.isfinite(found), self.steps_taken, self._plan.steps)
        if look:
            self._signal.judge(self.steps_taken, sum(self._clipper.sizes), *look)

    def _check_worthwhile(self, ticket: Ticket) -> None:
        own = self.original_optimizer
        self._rate_check.check(own, ticket.step)
        if not self._is_rehearsed:
            with lifted():
                soundness.check_starting_weights(self._recorder.model, self._clipper.parameters)
                noise = self.max_grad_norm * self.noise_multiplier / self.expected_batch_size
                soundness.rehearse_update(own, self._run.factor.value(self._plan, own), noise)
            self._is_rehearsed = True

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
        """The optimizer's state and the run's. Until the last step, it is as secret as the data."""
        host.current.before_saving(self.progress)
        for hook in list(self._optimizer_state_dict_pre_hooks.values()):
            hook(self)
        state = {**self.original_optimizer.state_dict(), KEY: self._run.save()}
        for rewrite in list(self._optimizer_state_dict_post_hooks.values()):
            state = rewrite(self, state) or state
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resumes a run. The loader follows, and the steps to come draw fresh noise."""
        for rewrite in list(self._optimizer_load_state_dict_pre_hooks.values()):
            state_dict = rewrite(self, dict(state_dict)) or state_dict
        if not isinstance(state_dict, Mapping) or not isinstance(state_dict.get(KEY), Mapping):
            raise NoiseplanError(
                "This state has no position in a plan. Load the state_dict() of an optimizer that "
                "make_private returned."
            )
        host.current.before_loading(self.progress)
        self._run.load(state_dict[KEY], partial(self._load_own, state_dict))
        self._sums_before, self._failed_steps, self._updated, self._is_rehearsed = {}, 0, False, False
        for hook in list(self._optimizer_load_state_dict_post_hooks.values()):
            hook(self)

    def _load_own(self, state_dict: Mapping[str, Any]) -> None:
        try:
            self.original_optimizer.load_state_dict({k: v for k, v in state_dict.items() if k != KEY})
        except (KeyError, ValueError) as error:
            raise NoiseplanError(
                f"The checkpoint does not fit this optimizer ({error}). Build it as the interrupted run did."
            ) from error
