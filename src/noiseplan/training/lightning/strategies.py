"""Knows which of Lightning's strategies can run a plan, and keeps their ranks' records apart."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from noiseplan.errors import NoiseplanError
from noiseplan.training.lightning.callers import caller_in

_DDP_OPTIONS = {
    "broadcast_buffers",
    "bucket_cap_mb",
    "find_unused_parameters",
    "gradient_as_bucket_view",
    "init_sync",
    "static_graph",
}
"""These leave nothing in the model once the wrapper is off."""
_COPIED = (
    "A spawn, fork or notebook strategy trains copies of the run, and this process would never learn what "
    'they spent. Run a script with strategy="ddp", or use one device and no strategy.'
)


def check_strategy(strategy: Any) -> None:
    kind = type(strategy)
    if any(base.__name__ == "SingleDeviceStrategy" for base in kind.__mro__):
        return
    if kind.__name__ != "DDPStrategy":  # DeepSpeed's and XLA's are subclasses.
        raise NoiseplanError(
            f"{kind.__name__} may shard the weights, or handle gradients before they are clipped. Use "
            'strategy="ddp", or one device and no strategy.'
        )
    if strategy._start_method != "popen":
        raise NoiseplanError(_COPIED)
    others = sorted(strategy._ddp_kwargs.keys() - _DDP_OPTIONS)
    if others := others + ["model_averaging_period"] * bool(strategy._model_averaging_period):
        raise NoiseplanError(
            f"The run sums its own clipped gradients, and cannot follow DDPStrategy's {others[0]}. "
            "Leave it out."
        )


def refuse_spawning() -> None:
    """Call it when the run is pickled, which is before any process starts."""
    if caller_in("launchers.multiprocessing"):
        raise NoiseplanError(_COPIED)


def is_under_a_trainer() -> bool:
    """Whether this is one of its hooks, such as `setup`. A fit then joins the ranks before any batch."""
    if frame := caller_in("trainer.trainer", through_hooks=True):
        trainer = frame.f_locals["self"]
        if trainer.state.fn == "fit":
            check_strategy(trainer.strategy)
    return frame is not None


def take_off_ddp(strategy: Any) -> bool:
    """It would wait for gradients that never come, and for passes that only some ranks repeat."""
    if not isinstance(wrapper := strategy.model, DistributedDataParallel):
        return False
    wrapper._remove_autograd_hooks()
    strategy.model = wrapper.module
    return True


def exchange_check(trainer: Any) -> Callable[[], None]:
    """Refuses if the ranks have communicated since this call. What arrives would pass for a record's own."""
    count = dist.group.WORLD._get_sequence_number_for_group if trainer.world_size > 1 else int  # type: ignore[union-attr]
    before = count()

    def check() -> None:
        if count() != before:
            raise NoiseplanError(
                "The ranks communicated between taking a batch and its loss, as all_gather or a "
                "torchmetric's compute() does. Clipping cannot bound a loss that may use another rank's "
                "records. Move that to on_train_batch_end."
            )

    return check
