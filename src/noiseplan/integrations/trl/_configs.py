"""What a plan makes of each setting that TRL adds to TrainingArguments. One that is not listed is refused."""

from copy import copy
from dataclasses import fields
from typing import Any

from transformers import TrainingArguments
from trl import DPOConfig, SFTConfig

from noiseplan.errors import NoiseplanError

SAFE = {
    # They load the model or the tokenizer.
    *("model_init_kwargs", "trust_remote_code", "chat_template_path", "eos_token", "pad_token"),
    "disable_dropout",
    # They prepare each record alone.
    *("dataset_text_field", "dataset_kwargs", "dataset_num_proc", "max_length", "truncation_mode"),
    *("pad_to_multiple_of", "completion_only_loss", "assistant_only_loss"),
    # They set one record's loss. A mixture of experts balances its load within each record.
    *("loss_type", "loss_weights", "beta", "label_smoothing", "ld_alpha", "use_weighting", "discopop_tau"),
    *("f_divergence_type", "f_alpha_divergence_coef", "router_aux_loss_coef"),
    # The reference then follows weights that already have their noise.
    *("sync_ref_model", "ref_model_mixup_alpha", "ref_model_sync_steps"),
    # They are read only with a setting that is turned off.
    *("packing_strategy", "precompute_ref_batch_size"),
}
UNDONE = {
    "packing": "each example is a row of its own, cut at max_length, so that it can be clipped alone",
    "eval_packing": "evaluation takes rows as training does",
    "padding_free": "each record is padded to a length that depends on it alone",
    "shuffle_dataset": "the plan's sampling draws the batches",
    "activation_offloading": "the private passes keep their activations on the device",
    "precompute_ref_log_probs": "the reference scores each pair alone, in the step that uses it",
}
SAFE_LOSSES = {
    *("nll", "dft", "sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair"),
    *("sppo_hard", "apo_zero", "apo_down", "discopop", "sft", "udpo"),
}
"""Each is a mean of the records' own losses."""


def own_fields(args: TrainingArguments) -> list[str]:
    """Those that TRL defines. It never reads the ones that a user's subclass adds."""
    kinds = [kind for kind in (SFTConfig, DPOConfig) if isinstance(args, kind)]
    inherited = {field.name for field in fields(TrainingArguments)}
    return [field.name for kind in kinds for field in fields(kind) if field.name not in inherited]


def undone(given: Any) -> tuple[Any, list[str]]:
    """A copy without the settings that a plan does without, and a sentence on each that was on."""
    args, changes = copy(given), []
    for name in own_fields(given):
        if name in UNDONE and getattr(given, name):
            setattr(args, name, False)
            changes.append(f"{name} is turned off: {UNDONE[name]}.")
        elif name not in {*SAFE, *UNDONE} and getattr(given, name) not in (None, False):
            raise NoiseplanError(
                f"TRL's {name} is not known to keep records apart. Turn it off, or install the release of "
                'TRL that pip install "noiseplan[trl]" picks.'
            )
    losses = getattr(given, "loss_type", [])
    for loss in [losses] if isinstance(losses, str) else losses:
        if loss not in SAFE_LOSSES:
            raise NoiseplanError(
                f"loss_type {loss!r} is not known to score each record alone: the AOT losses, for one, sort "
                "the pairs of a batch. Use another, such as the default."
            )
    if (given.gradient_checkpointing_kwargs or {}).get("selective"):
        raise NoiseplanError(
            "Selective checkpointing replays saved operations, which the private passes cannot follow. "
            "Remove selective from gradient_checkpointing_kwargs."
        )
    return args, changes
