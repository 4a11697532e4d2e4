"""TRL's DPOTrainer, held to a plan."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.trainer_utils import _is_peft_model
from trl import DPOConfig, DPOTrainer
from trl.trainer.callbacks import SyncRefModelCallback
from trl.trainer.dpo_trainer import DataCollatorForPreference

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.isolation.state import State
from noiseplan.integrations.transformers._arguments import check_kind
from noiseplan.integrations.transformers._compiling import unwrapped
from noiseplan.integrations.transformers._ranks import together
from noiseplan.integrations.trl._base import UNSCORED, TRLTrainer, log_probs, untie
from noiseplan.training.batches.collation import Collator
from noiseplan.training.sharding.shards import units_of
from noiseplan.training.state.checkpoint import save_state

REFERENCE_NAME = "reference.pt"
"""Under `sync_ref_model` the reference moves, and TRL would resume with the one that it started with."""


class PlanDPOTrainer(TRLTrainer, DPOTrainer):
    """TRL's `DPOTrainer`, which protects each preference pair: its prompt and both answers.

    It takes that trainer's arguments, and as keywords `epsilon` and `delta`, or `plan`, and the other options
    of `PlanTrainer`. The certificate takes the reference model as public, as it does the starting weights.

    Raises:
        NoiseplanError: If a setting is not known to keep pairs apart, or as in `PlanTrainer`.
    """

    _trl, _config = DPOTrainer, DPOConfig
    _fields: ClassVar = {"input_ids", "attention_mask", "completion_mask"}

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        settings = self.loss_types, self.f_divergence_type, self.ld_alpha, self.use_weighting
        if (
            return_outputs
            or settings != (["sigmoid"], "reverse_kl", None, False)
            or not self._is_usual(inputs)
        ):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        labels = inputs["input_ids"].masked_fill(inputs["completion_mask"] == 0, UNSCORED)
        scorer = _as_it_started(self.model) if self.ref_model is None else nullcontext(self.ref_model)
        with torch.no_grad(), scorer as reference:
            before = log_probs(reference, inputs, labels).sum(1)
        chosen, rejected = (log_probs(model, inputs, labels).sum(1) - before).chunk(2)
        return -self.loss_weights[0] * functional.logsigmoid(self.beta * (chosen - rejected)).mean()

    def _completed(self, given: dict[str, Any]) -> dict[str, Any]:
        check_kind(given["args"], DPOConfig)
        model = unwrapped(given["model"])[0]
        has_reference = given.get("ref_model") or given.get("peft_config") or _is_peft_model(model)
        if has_reference or isinstance(model, str):
            return given
        # TRL loads the reference by the model's name. To precompute, it would have used the model as it is.
        if getattr(model, "name_or_path", None) and not given["args"].precompute_ref_log_probs:
            return given
        if units_of(model):
            raise NoiseplanError(
                "A sharded model cannot be copied to serve as the reference. Pass ref_model=."
            )
        untie(reference := deepcopy(model))
        return given | {"ref_model": reference}

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        # The reference must move before any callback saves it, as that of enable_jit_checkpoint does.
        self.callback_handler.callbacks.sort(key=lambda each: not isinstance(each, SyncRefModelCallback))
        return super()._prepare_for_training(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        with together(self.args):
            if self._synced is not None and self.args.should_save:
                save_state(self._synced.state_dict(), Path(output_dir, REFERENCE_NAME))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint and self._synced is not None:
            if not (file := Path(checkpoint, REFERENCE_NAME)).is_file():
                raise NoiseplanError(
                    f"{checkpoint} lacks {REFERENCE_NAME}, which sync_ref_model needs. Restore that file, or "
                    "resume without sync_ref_model if the run started without it."
                )
            self._synced.load_state_dict(torch.load(file, map_location="cpu", weights_only=True))
        super()._load_optimizer_and_scheduler(checkpoint)

    @property
    def _synced(self) -> nn.Module | None:
        return self.ref_model if getattr(self.args, "sync_ref_model", False) else None

    def _get_collator_with_removed_columns(self, data_collator: Any, description: str | None = None) -> Any:
        if description == "training" and type(data_collator) is DataCollatorForPreference:
            data_collator = partial(_in_bucket, data_collator, Collator.of(data_collator, self.model).bucket)
        return super()._get_collator_with_removed_columns(data_collator, description)

    def _loss(self, batch: Any) -> Any:
        if self.ref_model is None:
            return super()._loss(batch)
        # The engine guards only the trained model. A cache of positions, say, would reach the next pair.
        state = State(self.ref_model.eval())
        check = state.guard()
        try:
            return super()._loss(batch)
        finally:
            state.restore()
            check()


@contextmanager
def _as_it_started(model: Any) -> Iterator[nn.Module]:
    """A PEFT model with TRL's copy of its first adapter, or else with none.

    PEFT's own switches also set `requires_grad`, which cannot be done under the map.
    """
    from peft.tuners.tuners_utils import BaseTunerLayer  # TRL does not need PEFT.
    from peft.utils.other import AuxiliaryTrainingWrapper

    name, value = ("_active_adapter", ["ref"]) if "ref" in model.peft_config else ("_disable_adapters", True)
    layers = [
        layer for layer in model.modules() if isinstance(layer, BaseTunerLayer | AuxiliaryTrainingWrapper)
    ]
    before = {layer: getattr(layer, name) for layer in layers}
    try:
        for layer in before:
            setattr(layer, name, value)
        yield model
    finally:
        for layer, own in before.items():
            setattr(layer, name, own)


def _in_bucket(collator: Any, bucket: Callable[[int], int], pairs: list[Any]) -> dict[str, Tensor]:
    """Each pair is collated alone, so its bucket is its own. Pairs of one bucket share a pass."""
    length = collator(pairs)["input_ids"].shape[1]
    return dict(replace(collator, pad_to_multiple_of=bucket(length))(pairs))
