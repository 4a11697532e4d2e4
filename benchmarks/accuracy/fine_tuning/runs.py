"""One private fine-tune: by stock Opacus at given settings, or by PlanTrainer at none."""

import tempfile
import warnings

import torch
from opacus import PrivacyEngine
from opacus.utils.uniform_sampler import UniformWithReplacementSampler
from torch import nn
from torch.utils.data import DataLoader, StackDataset
from transformers import PrinterCallback, TrainingArguments, get_linear_schedule_with_warmup

from benchmarks.accuracy.fine_tuning.tasks import DEVICE, Task, mixed_precision, record_losses
from benchmarks.common.recipes import DELTA
from benchmarks.common.training import opacus_multiplier
from noiseplan.integrations.transformers import PlanTrainer

ROWS_AT_ONCE = 256 if DEVICE.type == "cuda" else 32


def with_opacus(task: Task, seed: int, clip: float, rate: float, head_rate: float) -> nn.Module:
    """Under Trainer's default optimizer and schedule."""
    model = task.build(seed)
    trained = {name: values for name, values in model.named_parameters() if values.requires_grad}
    groups = [
        {
            "params": [values for name, values in trained.items() if ("classifier" in name) == is_head],
            "lr": lr,
        }
        for is_head, lr in [(False, rate), (True, head_rate)]
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=0)
    scheduler = get_linear_schedule_with_warmup(optimizer, 0, task.steps)
    private, share = task.data("private"), task.batch_size / task.records
    wrapped, optimizer, _ = PrivacyEngine().make_private(
        module=model,
        optimizer=optimizer,
        data_loader=DataLoader(private, task.batch_size),
        noise_multiplier=opacus_multiplier(task.epsilon, share, task.steps),
        max_grad_norm=clip,
        poisson_sampling=False,  # Its own sampler follows, at the exact rate.
    )
    optimizer.expected_batch_size = task.batch_size
    for rows in UniformWithReplacementSampler(num_samples=task.records, sample_rate=share, steps=task.steps):
        parts = torch.tensor(rows).tensor_split(round(len(rows) / ROWS_AT_ONCE) or 1)
        for part in parts:
            batch = task.batch(*(values.to(DEVICE) for values in private[part]))
            labels = batch.pop("labels")
            optimizer.zero_grad()
            with mixed_precision():
                logits = wrapped(**batch).logits
            record_losses(logits, labels).mean().backward()
            optimizer.signal_skip_step(part is not parts[-1])
            optimizer.step()
        scheduler.step()
    return model


def with_noiseplan(task: Task, seed: int) -> nn.Module:
    model, private = task.build(seed), StackDataset(**task.batch(*task.data("private").tensors))
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        args = TrainingArguments(
            folder,
            per_device_train_batch_size=task.batch_size,
            num_train_epochs=task.epochs,
            bf16=True,
            use_cpu=DEVICE.type == "cpu",
            save_strategy="no",
            disable_tqdm=True,
        )
        budget = {"epsilon": task.epsilon, "delta": DELTA}
        trainer = PlanTrainer(model, args, train_dataset=private, insecure_seed=seed, **budget)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return model
