"""The part of PlanTrainer that takes a model under `fully_shard`, and saves and loads an ordinary one."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from transformers import Trainer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_utils import _is_peft_model

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.operations import is_shard
from noiseplan.integrations.transformers._arguments import USE_FULLY_SHARD
from noiseplan.integrations.transformers._compiling import without_wrappers
from noiseplan.integrations.transformers._ranks import from_all
from noiseplan.training.sharding.shards import first_row, like, local, reshard, units_of


class ShardedModel(Trainer):
    label_smoother: Any

    @property
    def _shard(self) -> tuple[int, int] | None:
        """This rank, and the number of ranks."""
        return (self.args.process_index, self.args.world_size) if units_of(self.model) else None

    def _adopt_shards(self) -> None:
        if getattr(self.model, "is_distributed_loading_by_transformers", False):
            raise NoiseplanError(f"PlanTrainer cannot take a distributed_config. {USE_FULLY_SHARD}.")
        if not self._shard:
            return
        args = self.args
        if args.world_size != dist.get_world_size():
            raise NoiseplanError(
                f"The model is sharded over {dist.get_world_size()} processes, and Trainer sees "
                f"{args.world_size}. Start them with torchrun, and on CPUs pass use_cpu=True."
            )
        if not args.accelerator_config.even_batches:
            raise NoiseplanError(
                "Under fully_shard, all ranks must evaluate the same number of batches. Remove even_batches "
                "from accelerator_config."
            )
        if args.bf16_full_eval or args.fp16_full_eval:
            raise NoiseplanError(
                "bf16_full_eval and fp16_full_eval would cast the shards. Use bf16=True, or give fully_shard "
                "a MixedPrecisionPolicy."
            )
        if _is_peft_model(self.model) and any(x.is_prompt_learning for x in self.model.peft_config.values()):
            raise NoiseplanError(
                "PEFT cannot save a learned prompt that is sharded. Use an adapter such as LoRA, or train "
                "without fully_shard."
            )
        # Trainer then neither wraps nor moves the model, and lets every rank take part in saving it.
        self.is_distributed_loading_by_transformers = True
        # Trainer knows a causal model by the name of its class, which fully_shard changes.
        is_causal = self.model._get_name().removeprefix("FSDP") in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
        if self.label_smoother and is_causal:
            self.label_smoother = partial(self.label_smoother, shift_labels=True)

    def _move_model_to_device(self, model: nn.Module, device: Any) -> None:
        if not units_of(model):
            super()._move_model_to_device(model, device)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().evaluation_loop(*args, **kwargs)
        finally:
            reshard(self.model)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        with _as_ordinary(self.model):
            if self._shard and not _is_peft_model(self.model):  # PEFT gathers its adapter alone.
                state_dict = _whole_state(self.model, self.args.should_save)
            super()._save(output_dir, state_dict)

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with _as_ordinary(self.model):
            super()._load_from_checkpoint(*args, **kwargs)

    def _load_best_model(self) -> None:
        with _as_ordinary(self.model):
            super()._load_best_model()

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        is_loading = self._shard and self.args.load_best_model_at_end
        if is_loading and len(set(from_all(self.args, self.state.best_model_checkpoint))) > 1:
            raise NoiseplanError(
                "The ranks see different best checkpoints, and would load parts of different models. Load "
                "the best one with from_pretrained. For later runs, give all ranks one shared output_dir."
            )
        return super()._finalize_training(*args, **kwargs)


@contextmanager
def _as_ordinary(model: nn.Module) -> Iterator[None]:
    """Trainer then saves and loads an ordinary model's keys, and each rank loads only its own rows."""

    def cut(_: nn.Module, state: dict[str, Any], *__: Any) -> None:
        for key, own in model.state_dict().items():
            whole = state.get(key)
            if whole is not None and is_shard(own) and not is_shard(whole) and whole.shape == own.shape:
                state[key] = like(own, whole.narrow(0, first_row(own), len(local(own))))

    reshard(model)
    with without_wrappers(model), model.register_load_state_dict_pre_hook(cut):
        yield


def _whole_state(model: nn.Module, keeps: bool) -> dict[str, Tensor]:
    """Every rank calls it. One weight at a time is whole on the device, and then on the host that `keeps`."""
    state, wholes = model.state_dict(keep_vars=True), {}
    for value in dict.fromkeys(state.values()):  # A tied weight stays one tensor.
        whole = value.detach().full_tensor() if is_shard(value) else value.detach()
        if keeps:
            wholes[value] = whole.cpu()
    return {key: wholes[value] for key, value in state.items() if keeps}
