"""Fits that a test runs on two devices: `python -m support.lightning_ranks FOLDER`."""

import os
import sys
import warnings
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest.mock import patch

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from noiseplan.training.batches.cursor import Ticket
from noiseplan.training.recorder import Recorder

from .loops import classifier, flat, named_plan, train_step
from .processes import fork_ranks, refusal

PLAN = "poisson-correlated"


def run(plan=PLAN, **options):
    return classifier(named_plan(plan), **{"insecure_seed": 0, "max_physical_batch_size": 3} | options)


class Task(lightning.LightningModule):
    """`private` is a run, or a function that the hook named `when` calls to make one."""

    def __init__(self, private, when=None):
        super().__init__()
        self.make, self.when, self.rows = private if when else lambda: private, when, []
        self.register_buffer("fixed", torch.ones(1))  # DDP would broadcast it in each pass.
        self.spare = torch.nn.Parameter(torch.ones(1))  # DDP refuses a module with nothing to train.
        self.setup(None, None)

    def setup(self, stage, hook="setup"):
        if hook == self.when:
            self.model, self.private, self.loader = self.make()

    def configure_optimizers(self):
        self.setup(None, "configure_optimizers")
        return self.private

    def train_dataloader(self):
        return self.loader

    def on_train_batch_start(self, *_):
        self.rows.append(self.model.recorder.ticket.rows)

    def training_step(self, batch, _):
        loss = cross_entropy(self.model(batch[0]), batch[1], reduction="none")
        self.log("loss", loss.mean(), sync_dist=True)
        self.log("lr", 0.1, sync_dist=True)
        return loss.mean().square().sqrt()  # The same for one record, but several must be run again.

    def validation_step(self, batch, _):
        self.model(batch)
        self.log("val_rank", float(self.global_rank), sync_dist=True)


class Manual(Task):
    automatic_optimization = False

    def training_step(self, batch, _):
        self.manual_backward(cross_entropy(self.model(batch[0]), batch[1]))
        self.optimizers().step()


class Gathering(Task):
    def on_train_batch_start(self, batch, _):
        self.all_gather(batch[0].mean())


class ManualGathering(Gathering, Manual):
    pass


class Sharded(Task):
    def configure_model(self):
        pass


def fit(task, devices=2, resume=None, **options):
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    options |= {"enable_checkpointing": "callbacks" in options, "devices": devices}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, **quiet, **options)
    trainer.fit(task, val_dataloaders=DataLoader(torch.ones(2, 5)), ckpt_path=resume)
    progress, sampler = task.private.progress, task.loader._cursor.sampler
    return {
        "weights": flat(task.model),
        "rows": task.rows,
        "logs": {name: float(value) for name, value in trainer.callback_metrics.items()},
        "run": (progress.run, progress.attempts, task.private._noise.randomness.key, [*sampler.assignment]),
        "seed": task.model.recorder.seed("records", Ticket(0, 0, True, 1, 0)),
    }


def saver(folder):
    return ModelCheckpoint(folder, "{step}", every_n_train_steps=4, save_top_k=-1)


def as_rank(folder, rank):
    os.environ["LOCAL_RANK"], results = str(rank), {}  # Lightning then starts no process.

    def unlike():
        model, optimizer, loader = run("fixed-correlated", insecure_seed=None)
        model._module[0].bias.data += rank
        return model, optimizer, loader

    first, manual, begun, unused = run(), run(), run(), run()
    other_parts, resumed = run(max_physical_batch_size=3 + rank), run(insecure_seed=None)
    train_step(*begun[:2], next(iter(begun[2])))

    # A file store, because torch's TCP store listens on every interface.
    start = partial(
        dist.init_process_group, "gloo", (folder / "store").as_uri(), timedelta(seconds=60), 2, rank
    )
    with (
        patch.object(dist, "init_process_group", lambda *_, **__: start()),
        patch.object(Recorder, "afresh", autospec=True, side_effect=Recorder.afresh) as afresh,
        warnings.catch_warnings(record=True),
    ):
        results["before fit"] = fit(Task(first), callbacks=[saver(folder / "two")])
        results["repeats"] = afresh.call_count
        results["in setup"] = fit(Task(run, "setup"))
        results["manual"] = fit(Manual(manual), strategy=DDPStrategy(static_graph=True))
        results["unlike"] = fit(Task(unlike, "configure_optimizers"))
        with patch("torch.save", side_effect=torch.save) as save:
            options = {
                "callbacks": [saver(folder / "again/checkpoints")],
                "resume": folder / "two/step=4.ckpt",
            }
            results["resumed unseeded"] = fit(Task(resumed), **options)
        results["saves"] = save.call_count
        results["resumed"] = fit(Task(run, "setup"), resume=folder / "one/step=12.ckpt")

        for case, task, options in [
            ("begun", Task(begun), {}),
            ("other parts", Task(other_parts), {}),
            ("other plans", Task(partial(run, ["any", "fixed"][rank]), "setup"), {}),
            ("gathering", Gathering(run, "setup"), {}),
            ("manual gathering", ManualGathering(run, "setup"), {}),
            ("sharded", Sharded(unused), {"strategy": ModelParallelStrategy()}),
            ("mixed precision", Task(run, "setup"), {"strategy": DDPStrategy(mixed_precision=None)}),
            ("each alone", Task(run, "setup"), {"devices": 1}),
        ]:
            words = refusal(partial(fit, task, **options))
            results[case] = words, task.private.steps_taken if hasattr(task, "private") else 0
    torch.save(results, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    fit(Task(run()), devices=1, callbacks=[saver(folder / "one")])
    fork_ranks(as_rank, folder, 2)
