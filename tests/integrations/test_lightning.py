"""Trainer.fit trains the model that the plain loop does."""

import copy
import json
import os
import pickle
from contextlib import nullcontext

import lightning
import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import (
    EarlyStopping,
    LambdaCallback,
    ModelCheckpoint,
    OnExceptionCheckpoint,
    WeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from lightning.pytorch.tuner import Tuner
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import ExponentialLR
from torch.utils.data import DataLoader

from noiseplan import certify
from noiseplan.errors import NoiseplanError
from noiseplan.integrations.opacus import make_private
from noiseplan.privacy.sampling import Poisson
from noiseplan.training import host
from noiseplan.training.batches.sampler import Sampler, count_parts
from noiseplan.training.loop import program

from ..support import neighbours
from ..support.loops import accuracy_of_example, classifier, flat, named_plan, release, train_step
from ..support.plans import plan_of
from ..support.truth import clipped, everyone, own_gradients, released, without_noise

pytestmark = pytest.mark.filterwarnings(
    "error:Lightning may stop", "error:This loop trains nothing", "error:The last batch had"
)
QUIET = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)


class Task(lightning.LightningModule):
    def __init__(self, model, optimizer, interval=None):
        super().__init__()
        self.model, self.private, self.interval, self.validated = model, optimizer, interval, []

    def training_step(self, batch, _):
        inputs, targets = batch
        loss = cross_entropy(self.model(inputs.view(len(inputs), -1)), targets)
        return loss

    def validation_step(self, batch, _):
        self.model(batch)
        self.validated.append(self.private.steps_taken)

    def configure_optimizers(self):
        schedulers = [{"scheduler": ExponentialLR(self.private, 0.7), "interval": self.interval}]
        return [self.private], schedulers if self.interval else []

    def lr_scheduler_step(self, scheduler, _):
        if self.private.updated:
            scheduler.step()


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        yield from self.loader


def run(plan, physical):
    plan = named_plan(plan) if isinstance(plan, str) else plan
    return classifier(plan, insecure_seed=0, max_physical_batch_size=physical)


def plain(plan, physical, interval=None):
    model, optimizer, loader = run(plan, physical)
    scheduler = ExponentialLR(optimizer, 0.7)
    for epoch in loader.epochs():
        for batch in epoch:
            train_step(model, optimizer, batch)
            if interval == "step" and optimizer.updated:
                scheduler.step()
        if interval == "epoch":
            scheduler.step()
    return flat(model)


def fit(plan, physical, interval=None, wrap=lambda loader: loader, resume=None, **options):
    model, optimizer, loader = run(plan, physical)
    options = {"max_epochs": 3, "enable_checkpointing": "callbacks" in options} | options
    trainer = lightning.Trainer(accelerator="cpu", num_sanity_val_steps=0, **QUIET, **options)
    task, held_out = Task(model, optimizer, interval), DataLoader(torch.ones(1, 5))
    trainer.fit(task, wrap(loader), held_out, ckpt_path=resume)
    return task


@pytest.mark.parametrize(
    ("plan", "physical", "interval", "options", "validated"),
    [
        ("fixed", None, "epoch", {}, [4, 8, 9]),
        ("any", 3, "step", {"max_epochs": 1}, [9]),
        ("poisson-correlated", 3, "epoch", {"max_epochs": -1}, [4, 8, 9]),
        ("poisson", 4, None, {"max_epochs": 2, "wrap": Wrapper}, [5, 9]),
        (plan_of(Poisson(batch_size=1, records=18), 9), None, "step", {}, [9]),
    ],
)
def test_fit_takes_exactly_the_plans_steps(plan, physical, interval, options, validated):
    task = fit(plan, physical, interval, **options)
    assert task.validated == validated
    assert np.array_equal(flat(task), plain(plan, physical, interval))


def test_a_fit_resumes_from_any_checkpoint(tmp_path):
    """Under one seed, steps that are taken again get the same noise."""
    saving = {"save_top_k": -1, "dirpath": tmp_path}
    callbacks = [
        ModelCheckpoint(filename="{step}", every_n_train_steps=1, **saving),
        ModelCheckpoint(filename="{epoch}", **saving),
    ]
    whole = flat(fit("fixed", 2, "epoch", callbacks=callbacks))
    for name in ["step=3", "step=8", "step=12", "step=17", "epoch=0", "epoch=1"]:
        task = fit("fixed", 2, "epoch", resume=tmp_path / f"{name}.ckpt")
        assert np.array_equal(flat(task), whole), name
        assert task.validated[-1] == 9, name


def test_a_fit_resumes_with_other_physical_batches(tmp_path):
    saving = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    whole = flat(fit("fixed", 1, "epoch", callbacks=[saving]))
    for step in (7, 16):  # Past the new length of an epoch, and at the end of the old one.
        task = fit("fixed", 4, "epoch", resume=tmp_path / f"step={step}.ckpt")
        assert task.private.steps_taken == 9
        assert np.allclose(flat(task), whole, atol=1e-5)


@pytest.mark.parametrize(("epochs", "interval"), [(3, "epoch"), (1, None)])
def test_a_fit_that_was_stopped_in_mid_epoch_resumes_to_the_end(tmp_path, epochs, interval):
    stop = LambdaCallback(on_train_batch_end=lambda t, *_: setattr(t, "should_stop", t.global_step == 3))
    task = fit("fixed", 2, interval, max_epochs=epochs, callbacks=[stop], enable_checkpointing=False)
    task.trainer.save_checkpoint(path := tmp_path / "stopped.ckpt")
    task = fit("fixed", 2, interval, max_epochs=epochs, resume=path)
    assert np.array_equal(flat(task), plain("fixed", 2, interval))


def test_another_run_inside_a_hook_is_left_alone():
    inner = []
    hook = LambdaCallback(on_train_start=lambda *_: inner.append(plain("fixed", 2)))
    task = fit("fixed", 2, callbacks=[hook], enable_checkpointing=False)
    assert task.validated == [4, 8, 9]
    assert np.array_equal(flat(task), inner[0])


def test_lightnings_counters_do_not_tell_the_size_of_a_batch(monkeypatch):
    plan, counts = plan_of(Poisson(batch_size=4, records=18), 2), []
    for size in (0, 18):
        monkeypatch.setattr(Sampler, "batch", lambda *_, size=size: np.arange(size))
        task = fit(plan, 4)
        counts.append((task.global_step, task.trainer.estimated_stepping_batches, task.private.steps_taken))
    assert counts[0] == counts[1]
    assert counts[0][2] == 2


def test_counted_parts_keep_to_the_limit():
    parts = count_parts(Poisson(batch_size=256, records=50_000), 64, 1)
    largest = np.random.default_rng(0).binomial(62_500, 256 / 50_000, 100_000).max()
    assert largest <= parts * 64 < largest + 128


def test_the_stand_in_of_a_spare_part_moves_no_release(monkeypatch):
    def under_lightning(plan, task, index, record):
        class Neighbour(Task):
            def training_step(self, batch, _):
                return task.loss(self.model, *batch)

            def on_train_batch_end(self, *_):
                seen.extend([release(self.model, plan)] if self.private.updated else [])

        def fitting(*args, **options):
            model, optimizer, loader = make_private(*args, **options)
            trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, enable_checkpointing=False, **QUIET)
            return model, optimizer, iter(lambda: trainer.fit(Neighbour(model, optimizer), loader), None)

        seen = []
        monkeypatch.setattr(neighbours, "make_private", fitting)
        neighbours.releases(plan, task, index, record, max_physical_batch_size=50)
        return np.array(seen)

    plan = neighbours.neighbour_plan("poisson")
    used, unused = neighbours.distances(plan, neighbours.TASKS["model's-token-loss"], under_lightning)
    assert neighbours.holds(plan, used, unused)
    assert used.min() > 0.4


@pytest.mark.parametrize("options", [{"max_steps": 9}, {"limit_train_batches": 4}])
def test_a_fit_that_would_stop_early_says_so(options):
    with pytest.warns(UserWarning, match="18 physical batches"):
        assert fit("fixed", 2, **options).private.steps_taken < 9


def test_secret_checkpoints_among_the_logs_are_warned_of(tmp_path, recwarn):
    for folder, warns in [(tmp_path / "guarded", False), (None, True)]:
        fit("fixed", None, default_root_dir=tmp_path, callbacks=[ModelCheckpoint(folder)])
        assert any("as secret as the data" in str(each.message) for each in recwarn) == warns


def test_an_optimizer_that_gets_no_gradients_is_warned_of(monkeypatch):
    monkeypatch.setattr(Task, "configure_optimizers", lambda task: torch.optim.SGD(task.parameters()))
    with pytest.warns(UserWarning, match="trained nothing"):
        assert fit("fixed", None).private.steps_taken == 0


def test_lightnings_own_accumulation_is_refused():
    with pytest.raises(NoiseplanError, match="In place of accumulate_grad_batches"):
        fit("fixed", None, accumulate_grad_batches=2)


STEPS = {
    "statistic": lambda logits, y: cross_entropy(logits - logits.mean(), y).sqrt(),
    "item": lambda logits, y: cross_entropy(logits, y, reduction="sum") / (y + 1).sum().item(),
    "sum": lambda logits, y: cross_entropy(logits, y, reduction="sum") / 3,
}


@pytest.mark.parametrize("name", STEPS)
def test_the_steps_loss_sees_one_record_and_its_metrics_see_each_once(name):
    class Coupled(Task):
        def training_step(self, batch, _):
            loss = STEPS[name](logits := self.model(batch[0]), batch[1])
            self.log("accuracy", self.accuracy(logits, batch[1]))
            self.losses.append(loss.item())
            return {"loss": loss}

    torch.manual_seed(0)
    model, data = torch.nn.Linear(5, 3), list(zip(torch.randn(7, 5), torch.arange(7) % 3, strict=True))
    gradients = own_gradients(model, data, lambda m, record: STEPS[name](m(record[0][None]), record[1][None]))
    plan = everyone(7, clip := float(gradients.norm(dim=1).mean()))
    private, optimizer, loader = make_private(plan, model, torch.optim.SGD(model.parameters(), 0), data)
    task = Coupled(private, optimizer)
    task.accuracy, task.losses = torchmetrics.Accuracy("multiclass", num_classes=3, average="micro"), []
    with without_noise():
        lightning.Trainer(accelerator="cpu", max_epochs=1, enable_checkpointing=False, **QUIET).fit(
            task, loader
        )
    assert released(model, plan) == pytest.approx(clipped(gradients, clip), abs=1e-5)
    assert (len(task.losses), task.accuracy.tp + task.accuracy.fn) == (1, 7)


@pytest.mark.parametrize(
    "statistic", [lambda x: x.mean(0), lambda x: x.max().item()], ids=["tensor", "number"]
)
@pytest.mark.parametrize("in_a_hook", [False, True])
def test_a_statistic_on_the_module_is_the_records_own_or_is_refused(statistic, in_a_hook):
    class Centring(Task):
        centre = None

        def on_train_batch_start(self, batch, _):
            self.centre = statistic(batch[0]) if in_a_hook else None

        def training_step(self, batch, _):
            self.centre = statistic(batch[0]) if self.centre is None else self.centre
            return cross_entropy(self.model(batch[0] - self.centre), batch[1])

    torch.manual_seed(0)
    model, data = torch.nn.Linear(5, 3), list(zip(torch.randn(7, 5), torch.arange(7) % 3, strict=True))
    gradients = own_gradients(model, data, lambda m, r: cross_entropy(m(r[0] - statistic(r[0][None])), r[1]))
    plan = everyone(7, 1.0)
    private, optimizer, loader = make_private(plan, model, torch.optim.SGD(model.parameters(), 0), data)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, enable_checkpointing=False, **QUIET)
    with without_noise(), pytest.raises(NoiseplanError, match="cannot bound") if in_a_hook else nullcontext():
        trainer.fit(Centring(private, optimizer), loader)
        assert released(model, plan) == pytest.approx(clipped(gradients, 1.0), abs=1e-5)


@pytest.mark.parametrize("weight", [None, 0.1])
def test_a_running_total_may_be_kept_but_not_trained_on(weight):
    class Totalling(Task):
        total = 0.0

        def training_step(self, batch, _):
            loss = STEPS["statistic"](self.model(batch[0]), batch[1])
            loss = loss * (1 + weight * self.total) if weight else loss
            self.total += loss.detach()
            return loss

    torch.manual_seed(0)
    model, data = torch.nn.Linear(5, 3), list(zip(torch.randn(7, 5), torch.arange(7) % 3, strict=True))
    gradients = own_gradients(model, data, lambda m, r: STEPS["statistic"](m(r[0][None]), r[1][None]))
    once = STEPS["statistic"](model(torch.stack([x for x, _ in data])), torch.arange(7) % 3).item()
    plan = everyone(7, 1.0, steps=3)
    private, optimizer, loader = make_private(
        plan, model, torch.optim.SGD(model.parameters(), 0), data, insecure_seed=0
    )
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, enable_checkpointing=False, **QUIET)
    with without_noise(), pytest.raises(NoiseplanError, match="without total") if weight else nullcontext():
        trainer.fit(task := Totalling(private, optimizer), loader)
        assert released(model, plan) == pytest.approx(clipped(gradients, 1.0), abs=1e-5)
        assert task.total.item() == pytest.approx(3 * once)


@pytest.mark.filterwarnings("ignore:This state is of step", "error:.*missing or out of date")
def test_a_fit_from_an_older_checkpoint_is_charged_again_on_another_machine_too(tmp_path, monkeypatch):
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    fit(plan := named_plan("poisson"), None, callbacks=[saver], max_epochs=3, limit_val_batches=0)
    true = certify(plan.noise_multipliers[[*range(9), *range(4, 9)]], plan.sampling, 1e-5).epsilon
    task = fit(plan, None, resume=tmp_path / "epoch=0.ckpt")
    assert task.private.epsilon_spent() == pytest.approx(true)
    monkeypatch.setenv("NOISEPLAN_HOME", str(tmp_path / "new home"))
    task = fit(plan, None, resume=tmp_path / "epoch=1.ckpt")
    task.trainer.save_checkpoint(tmp_path / "end.ckpt", weights_only=True)
    assert json.loads((tmp_path / "end.ckpt.privacy.json").read_text())["steps_taken"] == 15


def test_a_statement_goes_when_its_checkpoint_does(tmp_path):
    fit("fixed", None, callbacks=[ModelCheckpoint(tmp_path, "{epoch}")])
    assert sorted(file.name for file in tmp_path.iterdir()) == ["epoch=2.ckpt", "epoch=2.ckpt.privacy.json"]


@pytest.mark.parametrize("watcher", [ModelCheckpoint, EarlyStopping])
def test_monitoring_a_training_loss_is_refused_before_the_first_step(watcher, tmp_path):
    class Logging(Task):
        def training_step(self, *args):
            self.log("loss", loss := super().training_step(*args), on_epoch=True)
            return loss

    model, optimizer, loader = run("fixed", None)
    trainer = lightning.Trainer(default_root_dir=tmp_path, callbacks=[watcher(monitor="loss_epoch")], **QUIET)
    with pytest.raises(NoiseplanError, match="monitors 'loss'"):
        trainer.fit(Logging(model, optimizer), loader)
    assert optimizer.steps_taken == 0


def test_lr_find_is_refused_and_leaves_nothing(tmp_path):
    model, optimizer, loader = run("fixed", None)
    tuner = Tuner(lightning.Trainer(default_root_dir=tmp_path, enable_checkpointing=False, **QUIET))
    with pytest.raises(NoiseplanError, match="lr_find"):
        tuner.lr_find(Task(model, optimizer), loader, update_attr=False)
    assert (optimizer.steps_taken, list(tmp_path.iterdir())) == (0, [])


def test_a_folder_for_checkpoints_that_cannot_be_written_spends_nothing(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NoiseplanError, match="Cannot write in"):
        fit("fixed", None, callbacks=[ModelCheckpoint(tmp_path / "file" / "saved")])


def test_weight_averaging_copies_the_optimizer_without_harm():
    task = fit("fixed", None, callbacks=[WeightAveraging()], enable_checkpointing=False)
    model, optimizer, loader = run("fixed", None)
    path = [train_step(model, optimizer, batch) or flat(model) for batch in loader]
    assert flat(task) == pytest.approx(np.mean(path, axis=0), abs=1e-6)


def test_lightnings_own_clipping_is_not_ignored_in_silence():
    with pytest.warns(UserWarning, match="gradient_clip_val is ignored"):
        fit("fixed", None, gradient_clip_val=0.5)


class Scoring(Task):
    """One metric serves training and validation, and each validation is worse than the last."""

    def __init__(self, *args):
        super().__init__(*args)
        self.seen, self.validations = torchmetrics.SumMetric(), torchmetrics.SumMetric()

    def on_train_start(self):
        self.log("records", 18.0)

    def training_step(self, batch, _):
        self.seen.update(100)
        return super().training_step(batch, _)

    def validation_step(self, batch, _):
        self.seen.update(1)

    def on_validation_epoch_end(self):
        self.log("avg_val_seen", self.seen.compute())
        self.validations.update(1)
        self.log("val_constraints", self.validations.compute())
        self.log("score", float(self.private.steps_taken))


def scored(folder, held_out=None, **options):
    model, optimizer, loader = run("fixed", None)
    trainer = lightning.Trainer(logger=CSVLogger(folder), enable_progress_bar=False, **options)
    trainer.fit(
        Scoring(model, optimizer), loader, DataLoader(loader.dataset if held_out else torch.ones(2, 5))
    )
    return trainer


def test_a_shared_metric_counts_no_private_record_and_the_best_checkpoint_states_every_step(tmp_path):
    trainer = scored(
        tmp_path,
        callbacks=[ModelCheckpoint(tmp_path, "{epoch}", monitor="score")],
        plugins=[AsyncCheckpointIO()],
    )
    assert trainer.callback_metrics["avg_val_seen"] == 2
    assert trainer.callback_metrics["val_constraints"] == 4  # The sanity check, and three epochs.
    assert "records" not in trainer.callback_metrics
    assert (tmp_path / "epoch=0.ckpt").stat().st_mode & 0o777 == 0o600
    assert json.loads((tmp_path / "epoch=0.ckpt.privacy.json").read_text())["steps_taken"] == 9

    assert b"noiseplan" not in pickle.dumps(trainer.logger).replace(os.fsencode(tmp_path), b"")
    trainer.logger.log_metrics({"final": 1.0})
    assert trainer.logger.experiment.metrics[-1]["final"] == 1


@pytest.mark.filterwarnings("ignore:.*is not logged")
def test_validating_on_the_private_records_is_not_logged_and_chooses_nothing(tmp_path):
    with pytest.warns(UserWarning, match="private training records"):
        assert not scored(tmp_path, "private", enable_checkpointing=False).callback_metrics
    with (
        pytest.warns(UserWarning, match="private training"),
        pytest.raises(NoiseplanError, match="would choose"),
    ):
        scored(tmp_path, "private", callbacks=[EarlyStopping("score")])
    late = {"check_val_every_n_epoch": 2, "num_sanity_val_steps": 0, "enable_checkpointing": False}
    with pytest.warns(UserWarning, match="private training records"):
        trainer = scored(tmp_path, "private", **late)
    assert not trainer.callback_metrics
    assert copy.deepcopy(trainer).global_step == 9


def test_a_callback_that_is_used_again_lowers_no_statement(tmp_path):
    scored(tmp_path, callbacks=[saver := ModelCheckpoint(tmp_path, "{epoch}", monitor="score")])
    with pytest.warns(UserWarning, match="Lightning may stop"):
        scored(tmp_path, callbacks=[saver], max_steps=4)
    assert json.loads((tmp_path / "epoch=0.ckpt.privacy.json").read_text())["steps_taken"] == 9


def test_a_checkpoint_saved_before_the_first_batch_is_guarded_too(tmp_path):
    failing = LambdaCallback(on_sanity_check_start=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        scored(tmp_path, callbacks=[failing, OnExceptionCheckpoint(tmp_path, "lost")])
    assert (tmp_path / "lost.ckpt").stat().st_mode & 0o777 == 0o600


def test_the_example_learns(monkeypatch, capsys):
    assert accuracy_of_example("lightning_digits.py", monkeypatch, capsys) > 60


def test_the_adapters_variables_are_not_taken_for_the_programs_settings(monkeypatch):
    step, found = Task.training_step, set()

    def searching(task, *args):
        found.update(x[0] for x in program.reachable_numbers(0) if type(x) is tuple)
        return step(task, *args)

    monkeypatch.setattr(Task, "training_step", searching)
    fit("fixed", None)
    assert "batch_idx" in found
    assert "may_repeat" not in found


def test_a_fit_is_refused_if_its_guards_were_never_installed(monkeypatch):
    monkeypatch.setattr(host, "current", host.Host())
    with pytest.raises(NoiseplanError, match="import make_private from"):
        fit("fixed", None)
