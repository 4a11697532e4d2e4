"""What test_trainer_ranks.py runs as two processes: `python -m tests.support.trainer_ranks FOLDER`."""

import gc
import os
import shutil
import sys
import warnings
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from peft import PromptTuningConfig, get_peft_model
from torch.distributed.fsdp import fully_shard
from transformers import TrainerCallback
from transformers.models.gpt2.modeling_gpt2 import GPT2Block

from noiseplan.integrations.transformers import PlanTrainer
from noiseplan.privacy.sampling import Poisson

from .plans import plan_of
from .processes import fork_ranks, refusal
from .trainers import language_model, sentences, trainer_for

PUBLIC = sentences(5, seed=1)
BEST = {
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "save_strategy": "steps",
    "eval_strategy": "steps",
    "save_steps": 2,
    "eval_steps": 2,
    "load_best_model_at_end": True,
    "metric_for_best_model": "nearness",
}
CASES = {
    "in full": BEST | {"label_smoothing_factor": 0.1},
    "adapter": BEST | {"bf16": True, "activation_checkpointing": True},
}


class Gathering(PlanTrainer):
    """Its loss gathers, as TRL's do, and it notes the steps in which this rank had records."""

    def compute_loss(self, model, inputs, **options):
        self.accelerator.gather_for_metrics(torch.ones(1))
        if model.training:
            self.busy_steps.add(self.state.global_step)
        return super().compute_loss(model, inputs, **options)


class Meeting(TrainerCallback):
    def on_pre_optimizer_step(self, *_, **__):
        if dist.is_initialized():
            dist.barrier()


def plan():
    return plan_of(Poisson(batch_size=3, records=18), 6, 3, sigma=2.0)


def sharded(model):
    for block in [x for x in model.modules() if isinstance(x, GPT2Block)]:
        fully_shard(block)
    return fully_shard(model)


def trainer_of(name, folder, prepare=lambda model: model, **changes):
    trainer = trainer_for(
        plan(),
        folder,
        kind=Gathering,
        model=prepare(language_model(lora=name == "adapter")),
        arguments=CASES[name] | changes,
        eval_dataset=PUBLIC,
        compute_metrics=lambda _: {"nearness": -abs(trainer.state.global_step - 4)},
        callbacks=[Meeting()],
    )
    trainer.busy_steps = set()
    return trainer


def weights(model):
    return torch.cat([getattr(p, "full_tensor", p.clone)().detach().flatten() for p in model.parameters()])


def outcome(trainer, *resume):
    metrics, prediction = trainer.train(*resume).metrics, trainer.predict(PUBLIC)
    found = {"weights": weights(trainer.model), "logits": torch.tensor(prediction.predictions)}
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer.save_model()
    found["warned"] = any("as secret as the data" in str(x.message) for x in caught)
    return found | {"epsilon": metrics["epsilon"], "busy steps": trainer.busy_steps}


def interrupted(folder, prepare, rank):
    """Only the second rank gets the signal."""
    trainer = trainer_of("in full", folder, prepare, enable_jit_checkpoint=True)
    [jit] = [each for each in trainer.callback_handler.callbacks if hasattr(each, "jit_manager")]

    class Signal(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            jit.jit_manager.is_checkpoint_requested = (rank, state.global_step) == (1, 2)

    trainer.add_callback(Signal())
    return trainer.train().global_step


def from_a_budget(folder, prepare, rank):
    """The second rank's own design would differ."""
    arguments = {"max_steps": 2, "gradient_accumulation_steps": 2}
    trainer = trainer_for(
        None, folder, model=prepare(language_model()), arguments=arguments, epsilon=3, delta=1e-5
    )
    trainer._order = replace(trainer._order, clip=0.1 * (1 + rank))
    trainer.train()
    return trainer.plan.fingerprint, trainer.plan.sampling.batch_size, weights(trainer.model)


def refusals(folder, rank):
    def resuming(damage, prepare=sharded):
        if not rank:
            shutil.copytree(folder / "in full/checkpoint-3", copy, dirs_exist_ok=True)
            damage(copy / "optimizer-1-of-2.pt")
        dist.barrier()
        return refusal(
            lambda: trainer_of("in full", copy.parent, prepare, metric_for_best_model="loss").train(True)
        )

    def building(prepare=sharded, **changes):
        return refusal(lambda: trainer_of("in full", folder / "unused", prepare, **changes))

    copy = folder / "damaged/checkpoint-3"
    prompt = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return {
        "missing": resuming(Path.unlink),
        "truncated": resuming(lambda file: os.truncate(file, 1000)),
        "another's": resuming(lambda file: shutil.copy(copy / "optimizer-0-of-2.pt", file)),
        "unsharded": resuming(lambda file: None, lambda model: model),
        "of three": resuming(lambda file: file.rename(copy / "optimizer-1-of-3.pt")),
        "uneven": building(accelerator_config={"even_batches": False}),
        "cast": building(bf16_full_eval=True),
        "a prompt": building(lambda model: sharded(get_peft_model(model, prompt))),
        "compiled first": building(lambda model: sharded(torch.compile(model, backend="eager"))),
    }


def as_rank(folder, rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    warnings.simplefilter("ignore")
    gc.collect = lambda *_: 0  # Each train() calls it, which takes longer than these runs do.
    dist.init_process_group("gloo", (folder / "store").as_uri(), timedelta(seconds=90), 2, rank)
    results = {"adapter": outcome(trainer_of("adapter", folder / "adapter", sharded))}
    results["stopped"] = interrupted(folder / "in full", sharded, rank)
    results |= refusals(folder, rank)
    results["in full"] = outcome(trainer_of("in full", folder / "in full", sharded), True)
    interrupted(folder / "copies", lambda model: model, rank)
    results["copies"] = outcome(trainer_of("in full", folder / "copies"), True)
    results["designed"] = [
        from_a_budget(folder / "designed", x, rank) for x in (sharded, lambda model: model)
    ]
    torch.save(results, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    fork_ranks(as_rank, Path(sys.argv[1]), 2)
