"""Holds TrainingArguments to a plan."""

import math
from copy import copy
from typing import Any

from transformers import TrainingArguments

from noiseplan.errors import NoiseplanError
from noiseplan.integrations.transformers._designing import Order
from noiseplan.privacy.plan import Plan

USE_FULLY_SHARD = (
    "Remove it. To shard the model, call torch's fully_shard on its blocks and then on the whole"
)
_SHARDED = f"adds up the records' gradients before they can be clipped. {USE_FULLY_SHARD}"
_REFUSED = {
    "deepspeed": _SHARDED,
    "fsdp": _SHARDED,
    "parallelism_config": _SHARDED,
    "fp16": "sets its loss scale by the private records' overflows. Use bf16=True",
    "auto_find_batch_size": "starts the run again, which spends the budget again. Set "
    "per_device_train_batch_size to what fits",
    "neftune_noise_alpha": "scales its noise by the length of the batch's longest record, so one record "
    "would change the others' gradients. Remove it",
    "debug": "prints the private records' activations with no noise. Debug on public records, with Trainer",
    "use_liger_kernel": "fuses layers and losses, which hides each record's gradient. Remove it",
    "packing": "joins records into new rows, so one record would change nearly all of them. Remove it",
    "precompute_ref_log_probs": "scores pairs in shared batches, where one changes how the others' scores "
    "are rounded. Remove it",
}
_OWN_LOOP_OPTIMIZERS = ("lomo", "layerwise", "schedule_free")

Outline = Plan | Order
"""A plan, or as much as is known of one before it is designed."""


def check_kind(args: object, kind: type = TrainingArguments) -> None:
    if not isinstance(args, kind):
        raise NoiseplanError(f"args must be {kind.__name__}, not {type(args).__name__}.")


def held_to(plan: Outline, given: TrainingArguments, epoch_steps: int) -> TrainingArguments:
    """A copy that takes the plan's steps. It refuses what cannot be certified."""
    _refuse_uncertified(plan, given)
    args = copy(given)
    args.max_steps, args.gradient_accumulation_steps = plan.steps, 1
    args.num_train_epochs = math.ceil(plan.steps / epoch_steps)
    args.max_grad_norm, args.include_num_input_tokens_seen = 0, "no"
    args.train_sampling_strategy = TrainingArguments.train_sampling_strategy
    return args


def loader_options(args: TrainingArguments) -> dict[str, Any]:
    """As make_private takes them."""
    return {
        "max_physical_batch_size": args.per_device_train_batch_size,
        "num_workers": args.dataloader_num_workers,
        "pin_memory": args.dataloader_pin_memory and args.device.type == "cuda",
        "prefetch_factor": args.dataloader_prefetch_factor,
        "multiprocessing_context": args.dataloader_multiprocessing_context,
    }


def _refuse_uncertified(plan: Outline, args: TrainingArguments) -> None:
    for name, reason in _REFUSED.items():
        if getattr(args, name, None):
            raise NoiseplanError(f"PlanTrainer cannot take {name}: it {reason}.")
    if args.max_steps > 0 and args.max_steps != plan.steps:
        raise NoiseplanError(
            f"max_steps is {args.max_steps:,}, and the plan has {plan.steps:,} steps. Leave max_steps out, "
            "or design a plan with that many."
        )
    if any(word in args.optim for word in _OWN_LOOP_OPTIMIZERS):
        raise NoiseplanError(
            "Layerwise, LOMO and schedule-free optimizers need a training loop of their own. Pass an optim "
            'that takes one whole gradient a step, such as "adamw_torch".'
        )
    if args.push_to_hub and args.hub_strategy in ("checkpoint", "all_checkpoints"):
        raise NoiseplanError(
            "This hub_strategy uploads checkpoints, whose optimizer state is as secret as the data. Use "
            'hub_strategy="every_save" or "end", which upload only the model.'
        )
    if (args.accelerator_config.gradient_accumulation_kwargs or {}).get("num_steps", 1) != 1:
        raise NoiseplanError("The plan sets the batch size. Remove num_steps from accelerator_config.")


def overruled(plan: Plan, args: TrainingArguments, epoch_steps: int) -> list[str]:
    """What the user set, and the plan sets otherwise."""
    found, epochs, size = [], plan.steps / epoch_steps, plan.sampling.batch_size
    if (
        args.num_train_epochs != TrainingArguments.num_train_epochs
        and abs(args.num_train_epochs - epochs) >= 1
    ):
        found.append(
            f"num_train_epochs is ignored: the plan's {plan.steps:,} steps are {epochs:.3g} epochs. For "
            "another length, design with Recipe(epochs=)."
        )
    accumulated = args.gradient_accumulation_steps * args.per_device_train_batch_size * args.world_size
    if args.gradient_accumulation_steps > 1 and accumulated != size:
        found.append(
            f"gradient_accumulation_steps is ignored: each step takes the plan's batch of {size:,}, in parts "
            "of per_device_train_batch_size."
        )
    if args.max_grad_norm not in (None, 0, TrainingArguments.max_grad_norm, plan.clip):
        found.append(f"max_grad_norm is ignored: each record is clipped to the plan's {plan.clip:g}.")
    return found + ignored(args)


def ignored(args: TrainingArguments) -> list[str]:
    """Under any plan, even one that was designed from these arguments."""
    found = []
    if args.train_sampling_strategy != TrainingArguments.train_sampling_strategy:
        found.append("train_sampling_strategy is ignored: the plan's sampling draws the batches.")
    if args.include_num_input_tokens_seen != "no":
        found.append("include_num_input_tokens_seen is ignored: a count of private tokens has no noise.")
    return found
