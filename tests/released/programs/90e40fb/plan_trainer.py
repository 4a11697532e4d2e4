"""trainer.md: a tiny GPT-2 learns to count, with checkpoints and a public evaluation."""

import math

import torch
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

import noiseplan as npl
from noiseplan.integrations.transformers import PlanTrainer


def counting(records):
    rows = (torch.randint(10, (records, 1)) + torch.arange(6)) % 10
    return [{"input_ids": tokens, "labels": tokens} for tokens in rows]


config = GPT2Config(vocab_size=10, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
model, private, public = GPT2LMHeadModel(config), counting(400), counting(16)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
sampling = npl.Poisson(batch_size=100, records=400)
recipe = npl.Recipe(model, npl.token_loss, optimizer, epochs=4, clip=1.0, sampling=sampling)
plan = npl.design(recipe, npl.Budget(epsilon=8, delta=1e-5))

args = TrainingArguments(
    "run", learning_rate=0.02, lr_scheduler_type="constant", per_device_train_batch_size=128, save_steps=8
)
trainer = PlanTrainer(
    plan=plan, model=model, args=args, train_dataset=private, eval_dataset=public, scale_lr=True
)
assert math.isnan(trainer.train().training_loss)
assert trainer.state.global_step == plan.steps == 16
assert 7.9 < trainer.state.log_history[-1]["epsilon"] <= 8
assert torch.load("run/checkpoint-8/optimizer.pt")["noiseplan"]["steps_taken"] == 8
assert trainer.evaluate()["eval_loss"] < 2  # Guessing gives 2.3.

trainer.save_model("trained")
assert all(map(torch.equal, GPT2LMHeadModel.from_pretrained("trained").parameters(), model.parameters()))
