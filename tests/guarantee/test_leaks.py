"""Runs neighbouring datasets through each framework, and compares all that we call safe to share.

The releases are made equal, by dropping the clipped sum. What follows from them is then equal too, so any
difference that is left has bypassed the noise.
"""

import io
import logging
import re
import shutil
import stat
from pathlib import Path

import jax
import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, TensorDataset
from transformers import Trainer

import noiseplan as npl
from noiseplan.integrations import optax as private_optax
from noiseplan.integrations.opacus import make_private
from noiseplan.integrations.transformers import PlanTrainer
from noiseplan.training.noise.stream import NoiseStream

from ..support.federation import Federation, as_server_app, client_plan, names, strategy_of, vector_model  # noqa: F401
from ..support.plans import plan_of
from ..support.trainers import quick_and_offline, sentences, trainer_for  # noqa: F401

SAMPLING = npl.Poisson(batch_size=6, records=18)
PLAN = plan_of(SAMPLING, 6, 3)
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def equal_releases(monkeypatch):
    def add(_, step, total, scale):
        own(_, step, total.zero_(), scale)

    own = NoiseStream.add
    monkeypatch.setattr(NoiseStream, "add", add)


def table(records):
    features = torch.randn(22, 5, generator=torch.Generator().manual_seed(1))[:records]
    return TensorDataset(features, features[:, :3].argmax(1))


def private(records, **options):
    torch.manual_seed(0)
    optimizer = torch.optim.SGD((model := nn.Linear(5, 3)).parameters(), 0.1, momentum=0.5)
    return make_private(
        PLAN, model, optimizer, table(records), max_physical_batch_size=3, insecure_seed=0, **options
    )


def own_loop(records, folder):
    model, optimizer, loader = private(records)
    average = AveragedModel(model)
    for count, (inputs, labels) in enumerate(loader):
        cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        average.update_parameters(model)
        print(count, len(loader), optimizer.updated, optimizer.steps_taken)
    print(optimizer.epsilon_spent())
    torch.save([average.state_dict(), optimizer.state_dict()], folder / "end.pt")
    optimizer.save_statement(folder)


class Chatty(lightning.LightningModule):
    def __init__(self, model, optimizer):
        super().__init__()
        self.model, self.private, self.latest = model, optimizer, 0.0

    def training_step(self, batch, _):
        loss = cross_entropy(self.model(batch[0]), batch[1])
        self.log("train_loss", loss, prog_bar=True, on_epoch=True)
        self.log_dict({"val_loss_so_far": loss, "rows": float(len(batch[0]))})
        self.latest = loss.item()
        return loss

    def on_train_batch_end(self, *_):
        self.logger.log_metrics({"direct": self.latest, "accuracy": self.latest}, self.global_step)

    def validation_step(self, batch, _):
        self.log("accuracy", self.model(batch).mean())
        self.log("train_latest", self.latest)

    def on_validation_epoch_end(self):
        self.log("latest", self.latest)

    def configure_optimizers(self):
        return self.private


def under_lightning(records, folder):
    model, optimizer, loader = private(records)
    callbacks = [
        LearningRateMonitor(),
        ModelCheckpoint(folder / "saved"),
        ModelCheckpoint(folder / "best", monitor="accuracy", save_weights_only=True),
    ]
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        logger=CSVLogger(folder),
        log_every_n_steps=1,
        callbacks=callbacks,
        enable_progress_bar=False,
    )
    trainer.fit(Chatty(model, optimizer), loader, DataLoader(torch.ones(1, 5)))
    print(trainer.callback_metrics, trainer.logged_metrics, trainer.progress_bar_metrics, trainer.global_step)
    assert {"accuracy", "lr-PlanOptimizer"} < set(
        next(folder.rglob("metrics.csv")).read_text().split()[0].split(",")
    )


class Counting(Trainer):
    """As TRL's trainers do, it keeps a count of private tokens, and logs it in evaluations too."""

    tokens = 0

    def compute_loss(self, model, inputs, *args, **kwargs):
        type(self).tokens += inputs["input_ids"].numel() * model.training
        if model.training:
            self.log({"seen": 1})
        return super().compute_loss(model, inputs, *args, **kwargs)

    def log(self, logs, *args):
        logs["num_tokens" if self.model.training else "eval_num_tokens"] = self.tokens
        super().log(logs, *args)
        self.state.log_history.append({"by_hand": self.tokens})


def under_trainer(records, folder, bases=(PlanTrainer, Counting)):
    often = {"save_strategy": "steps", "save_steps": 3, "logging_steps": 1, "eval_strategy": "steps"}
    trainer = trainer_for(
        PLAN,
        folder,
        arguments=often | {"save_total_limit": 1},
        kind=type("Mixed", bases, {}),
        train_dataset=sentences(records),
        eval_dataset=sentences(3, 7),
    )
    print(trainer.train())
    trainer.save_model(folder / "model")
    trainer.save_state()
    assert "eval_loss" in (folder / "trainer_state.json").read_text()


def under_a_subclass_of_ours(records, folder):
    class Telling(PlanTrainer):
        def log(self, logs, *args):
            Trainer.log(self, logs | {"eval_count": len(self.train_dataset)}, *args)

    under_trainer(records, folder, (Telling,))


def under_flower(records, folder):
    strategy = strategy_of(
        client_plan(SAMPLING, 6, 3),
        vector_model(22),
        clients=names(records),
        checkpoint=folder / "end.pt",
        insecure_seed=0,
    )
    print(strategy.start(Federation(names(records))), strategy.epsilon_spent())
    strategy.save_statement(folder)
    saved = torch.load(folder / "end.pt")
    torch.save(saved | {"stamp": None, "run": None}, folder / "end.pt")  # Both are random names.


def shared_by(run, records, folder, capfd):
    """Clock times are left out. In a fit or an evaluation they are a matter for its owner's terminal."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    logging.getLogger("flwr").addHandler(handler := logging.StreamHandler(log := io.StringIO()))
    run(records, folder)
    logging.getLogger("flwr").removeHandler(handler)
    found = {"output": capfd.readouterr().out + log.getvalue()}
    for file in filter(Path.is_file, folder.rglob("*")):
        is_torchs = file.suffix in (".pt", ".ckpt")
        with torch._tensor_str.printoptions(precision=9, threshold=10**6):
            text = repr(torch.load(file, weights_only=False)) if is_torchs else file.read_text("latin-1")
        found[str(file.relative_to(folder))] = text
    timed = r"(runtime|per_second|preparation_time)\W+[\d.e+-]+"
    return {name: re.sub(timed, "", text) for name, text in found.items()}


@pytest.mark.parametrize(
    "run", [own_loop, under_lightning, under_trainer, under_a_subclass_of_ours, under_flower]
)
def test_nothing_that_we_call_safe_tells_neighbours_apart(run, tmp_path, capfd):
    one, *others = (shared_by(run, records, tmp_path / "run", capfd) for records in (18, 19, 17))
    assert any(name.endswith("privacy.json") for name in one)
    for other in others:
        assert one == other


def test_the_comparison_sees_a_leak(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr("noiseplan.integrations.lightning._fit.guard_logs", lambda *_: None)
    one, other = (shared_by(under_lightning, records, tmp_path / "run", capfd) for records in (18, 19))
    assert {Path(name).name for name in one if one[name] != other[name]} == {"output", "metrics.csv"}


def test_optaxs_last_state_holds_no_noise():
    state = (noise := private_optax.add_noise(PLAN)).init(total := np.zeros(4, np.float32))
    for step in range(PLAN.steps):
        assert bool(state.history.any()) == (step > 0)
        _, state = jax.jit(noise.update)(total, state)
    assert not state.history.any()


def test_lightnings_checkpoints_are_for_their_owner_alone_until_the_last_step(tmp_path):
    model, optimizer, loader = private(18)
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        logger=CSVLogger(tmp_path),
        callbacks=[saver],
        enable_progress_bar=False,
    )
    trainer.fit(Chatty(model, optimizer), loader)
    assert stat.S_IMODE((tmp_path / "epoch=0.ckpt").stat().st_mode) == 0o600
    [early], [last] = (torch.load(tmp_path / f"epoch={n}.ckpt")["optimizer_states"] for n in (0, 1))
    assert early["noiseplan"].keys() - last["noiseplan"].keys() >= {
        "records",
        "assignment",
        "noise_history",
        "signature",
    }
