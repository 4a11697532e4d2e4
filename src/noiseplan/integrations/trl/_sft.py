"""TRL's SFTTrainer, held to a plan."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import nn
from trl import SFTConfig, SFTTrainer

from noiseplan.integrations.trl._base import UNSCORED, TRLTrainer, log_probs


class PlanSFTTrainer(TRLTrainer, SFTTrainer):
    """TRL's `SFTTrainer`, which protects each example.

    It takes that trainer's arguments, and as keywords `epsilon` and `delta`, or `plan`, and the other options
    of `PlanTrainer`. Packing is turned off. An example's loss is the mean over its own scored tokens.

    Raises:
        NoiseplanError: If a setting is not known to keep examples apart, or as in `PlanTrainer`.
    """

    _trl, _config = SFTTrainer, SFTConfig
    _fields: ClassVar = {"input_ids", "attention_mask", "labels"}

    def compute_loss(
        self, model: nn.Module, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        has_own_loss = self.compute_loss_func or self.label_smoother
        if return_outputs or has_own_loss or not self._is_usual(inputs):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        scores = log_probs(model, inputs, inputs["labels"])
        if self.args.loss_type == "dft":
            scores = scores * scores.exp().detach()
        return -scores.sum() / (inputs["labels"][:, 1:] != UNSCORED).sum().clamp(min=1)

    def _prepared_privately(self, prepare: Callable[[Any], Any], args: Any) -> Any:
        most, keeps_end = args.max_length, args.truncation_mode == "keep_end"
        kept = slice(-most, None) if most and keeps_end else slice(most)
        dataset = super()._prepared_privately(prepare, args)
        return dataset.map(_truncated, fn_kwargs={"kept": kept}, num_proc=args.dataset_num_proc)


def _truncated(example: dict[str, Any], kept: slice) -> dict[str, Any]:
    """A model cannot take an example with no tokens, so that gets one which is not scored."""
    if not len(example["input_ids"]):
        return {"input_ids": [0], "labels": [UNSCORED]}
    return {"input_ids": example["input_ids"][kept], "labels": example["labels"][kept]}
