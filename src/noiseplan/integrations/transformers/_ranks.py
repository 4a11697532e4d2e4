"""Keeps a Trainer's processes in step, whether they share a sharded model or each have a copy."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch.distributed as dist
from transformers import Trainer, TrainingArguments
from transformers.trainer_jit_checkpoint import JITCheckpointCallback

from noiseplan.errors import NoiseplanError
from noiseplan.integrations._swapping import swapped
from noiseplan.training.ranks import Ranks

_EXCHANGES = ("gather", "gather_for_metrics", "reduce", "pad_across_processes")


def from_all(args: TrainingArguments, own: object) -> list[Any]:
    return Ranks(count=dist.get_world_size()).gather(own) if args.world_size > 1 else [own]


@contextmanager
def together(args: TrainingArguments) -> Iterator[None]:
    """No rank leaves the block before all have ended it, and what one refuses in it, all refuse."""
    try:
        yield
    except NoiseplanError as error:
        from_all(args, str(error))
        raise
    for refusal in filter(None, from_all(args, None)):
        raise NoiseplanError(refusal)


def alone(accelerator: Any) -> AbstractContextManager[None]:
    """A loss that gathers, as TRL's do for their logs, would wait for ranks that have fewer records."""
    names = _EXCHANGES if accelerator.num_processes > 1 else ()
    return swapped((vars(accelerator), name, lambda own, *_, **__: own) for name in names)


def save_only_between_steps(trainer: Trainer, callback: JITCheckpointCallback) -> None:
    """After a SIGTERM, Trainer would save inside a step and then take it, each rank when its signal comes."""

    def on_step_end(args: TrainingArguments, _: Any, control: Any, **__: Any) -> None:
        if any(from_all(args, callback.jit_manager and callback.jit_manager.is_checkpoint_requested)):
            control.should_save, control.should_training_stop = False, True
            trainer._save_checkpoint(trainer.model, None)

    callback.on_step_begin = callback.on_pre_optimizer_step = lambda *_, **__: None
    if trainer.args.world_size > 1:
        callback.on_step_end, callback.on_epoch_end = on_step_end, callback.on_step_begin
