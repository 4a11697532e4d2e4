"""Small scripts in the shapes of Opacus's six examples."""

import math
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from opacus.data_loader import DPDataLoader
from opacus.layers import DPGRU, DPLSTM, DPRNN
from opacus.lightning import DPLightningDataModule
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import noiseplan as npl
from noiseplan import compat
from noiseplan.compat import PrivacyEngine
from noiseplan.privacy.accounting.bounds import seen_batches_epsilon
from noiseplan.privacy.spent import open_ended, statement

pytestmark = pytest.mark.filterwarnings("ignore")
LABELS = torch.arange(36) % 2
PICTURES = TensorDataset(
    torch.linspace(0, 1, 576).view(36, 1, 4, 4) + 4 * LABELS.view(-1, 1, 1, 1) - 2, LABELS
)
TEXTS = [(torch.full([2 + place % 2], 1 + label), label) for place, label in enumerate(LABELS.sort().values)]
POISSON, FIXED = npl.Poisson(batch_size=12, records=36), npl.FixedOrder(batch_size=12, records=36)


@pytest.fixture(autouse=True)
def quick_and_repeatable(monkeypatch, tmp_path):
    monkeypatch.setattr(open_ended, "MOST_STEPS", 1000)
    monkeypatch.setattr(compat, "make_private", partial(compat.make_private, insecure_seed=0))
    monkeypatch.setenv("NOISEPLAN_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def price(steps, sampling=POISSON):
    return pytest.approx(npl.certify([0.6] * steps, sampling, 1e-5).epsilon)


def port(engine, model, optimizer, loader, **options):
    options = {"noise_multiplier": 0.6, "max_grad_norm": 1.0} | options
    return engine.make_private(module=model, optimizer=optimizer, data_loader=loader, **options)


def convnet(outputs=2):
    return nn.Sequential(nn.Conv2d(1, 3, 3), nn.Tanh(), nn.Flatten(), nn.Linear(12, outputs))


def one_epoch(model, optimizer, loader):
    """The mean accuracy, read before the backward pass."""
    losses, accuracies = [], []
    for inputs, labels in loader:
        scores = model(inputs.to("cpu"))
        loss = nn.CrossEntropyLoss()(scores, labels)
        accuracies.append(np.mean(scores.detach().numpy().argmax(1) == labels.numpy()))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert len(losses) == len(loader) == 3
    return np.mean(accuracies)


def test_several_runs_that_hand_on_one_loader():
    loader = DataLoader(PICTURES, 12)
    for _ in range(2):
        engine, model = PrivacyEngine(secure_mode=False), convnet()
        model, optimizer, loader = port(engine, model, torch.optim.SGD(model.parameters(), 0.5), loader)
        for epoch in (1, 2):
            accuracy = one_epoch(model, optimizer, loader)
            assert engine.accountant.get_epsilon(delta=1e-5) == price(3 * epoch)
        assert accuracy > 0.9
        assert len(loader.dataset) == 36


def test_bounds_for_each_layer_a_rate_set_by_hand_and_checkpoints(tmp_path):
    for epoch in (1, 2):
        engine, model = PrivacyEngine(), convnet()
        optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.9)
        options = {"clipping": "per_layer", "max_grad_norm": [1 / np.sqrt(4)] * 4}
        model, optimizer, loader = port(engine, model, optimizer, DataLoader(PICTURES, 12), **options)
        if epoch > 1:
            for part, state in zip((model, optimizer), torch.load(tmp_path / "saved.tar"), strict=True):
                part.load_state_dict(state)
        optimizer.param_groups[0]["lr"] = 0.5 * math.cos(epoch / 2)
        accuracy = one_epoch(model, optimizer, loader)
        torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "saved.tar")
        assert engine.get_epsilon(1e-5) == price(3 * epoch)
    assert accuracy > 0.9


class Reader(nn.Module):
    """With no recurrent layer it pools, and its squeeze drops the batch of a lone record."""

    def __init__(self, kind):
        super().__init__()
        self.table, self.head = nn.Embedding(3, 4), nn.Linear(4, 2)
        self.recurrent = kind and kind(4, 4, batch_first=True)

    def forward(self, tokens):
        vectors = self.table(tokens)
        if self.recurrent:
            return self.head(self.recurrent(vectors, None)[0][:, -1])
        return self.head(functional.adaptive_avg_pool1d(vectors.mT, 1).squeeze())


@pytest.mark.parametrize(
    ("kind", "sampling"), [(None, FIXED), *((x, POISSON) for x in (DPLSTM, DPGRU, DPRNN))]
)
def test_padded_texts(kind, sampling):
    def collate(records):
        texts, labels = zip(*records, strict=True)
        return pad_sequence(texts, batch_first=True), torch.stack(labels)

    engine, model = PrivacyEngine(), Reader(kind)
    optimizer, loader = (
        torch.optim.Adam(model.parameters(), 0.1),
        DataLoader(TEXTS, 12, True, collate_fn=collate),
    )
    parts = port(engine, model, optimizer, loader, poisson_sampling=sampling is POISSON)
    assert [one_epoch(*parts) for _ in range(3)][-1] > 0.9
    assert engine.get_epsilon(1e-5) == price(9, sampling)


def train_gan(fixed_fakes=None, state=None, **options):
    """The engine, the critic's optimizer and the epsilon after each step."""
    engine, critic = PrivacyEngine(), nn.Sequential(convnet(1), nn.Flatten(0), nn.Sigmoid())
    painter = nn.Sequential(nn.ConvTranspose2d(2, 1, 4), nn.Tanh())
    optimizer, other = torch.optim.Adam(critic.parameters()), torch.optim.Adam(painter.parameters())
    critic, optimizer, loader = port(engine, critic, optimizer, DataLoader(PICTURES, 12), **options)
    if state:
        optimizer.load_state_dict(state)
    loss, epsilons, before = nn.BCELoss(), [engine.get_epsilon(1e-5)], painter[0].weight.clone()
    for real, _ in loader:
        optimizer.zero_grad()
        rows = real.size(0)
        verdicts = critic(real)
        on_real = loss(verdicts, torch.full((rows,), 1.0))
        verdicts.mean().item()
        fakes = painter(torch.randn(rows, 2, 1, 1))
        (on_real + loss(critic(fakes.detach()), torch.full((rows,), 0.0))).backward()
        optimizer.step()
        other.zero_grad()
        if fixed_fakes:
            fakes = painter(torch.randn(fixed_fakes, 2, 1, 1))
        loss(critic(fakes), torch.ones(len(fakes))).backward()
        other.step()
        epsilons.append(engine.get_epsilon(1e-5))
    assert not torch.equal(before, painter[0].weight)
    return engine, optimizer, epsilons


def test_a_generator_with_a_fake_for_each_record_loses_the_credit_for_secret_batches(tmp_path):
    with pytest.warns(UserWarning, match="Give the generator's step a fixed number"):
        engine, optimizer, epsilons = train_gan()
    assert epsilons == [0, *(seen_batches_epsilon(0.6, 1 / 3, steps, 1e-5) for steps in (1, 2, 3))]
    optimizer.save_statement(tmp_path)
    stated = statement.load(tmp_path / "privacy.json")
    assert stated.epsilon == epsilons[-1] > npl.certify([0.6] * 3, POISSON, 1e-5).epsilon
    assert "not in secret" in stated.assumptions[0]
    for read in (lambda: engine.plan, lambda: engine.accountant.history):
        with pytest.raises(npl.NoiseplanError, match=r"save_statement|get_epsilon"):
            read()
    *_, resumed = train_gan(fixed_fakes=5, state=optimizer.state_dict())
    assert (resumed[0], resumed[-1]) == (epsilons[-1], seen_batches_epsilon(0.6, 1 / 3, 6, 1e-5))


@pytest.mark.parametrize(
    ("options", "sampling"), [({"fixed_fakes": 12}, POISSON), ({"poisson_sampling": False}, FIXED)]
)
def test_a_generator_with_a_fixed_number_of_fakes_costs_nothing(options, sampling):
    assert train_gan(**options)[2][-1] == price(3, sampling)


class Pictures(pl.LightningDataModule):
    def __init__(self, shift=0):
        super().__init__()
        self.shift = shift

    def train_dataloader(self):
        return DataLoader(TensorDataset(PICTURES.tensors[0] + self.shift, LABELS), 12, shuffle=True)


class Task(pl.LightningModule):
    def __init__(self, find_loader=lambda trainer: trainer.datamodule.train_dataloader()):
        super().__init__()
        self.net, self.engine, self.find_loader, self.private = convnet(), PrivacyEngine(), find_loader, []

    def forward(self, inputs):
        return self.net(inputs)

    def configure_optimizers(self):
        loader, optimizer = self.find_loader(self.trainer), torch.optim.SGD(self.parameters(), 0.5)
        if self.private:
            self.private.pop().remove_hooks()
        is_poisson = isinstance(loader, DPDataLoader)
        model, optimizer, _ = port(self.engine, self, optimizer, loader, poisson_sampling=is_poisson)
        self.private.append(model)
        return optimizer

    def training_step(self, batch, _):
        self.log("train_loss", loss := functional.cross_entropy(self(batch[0]), batch[1]))
        return loss

    def on_train_epoch_end(self):
        self.log("epsilon", self.engine.get_epsilon(1e-5))


def trainer_of(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return pl.Trainer(accelerator="cpu", devices=1, **quiet, **options)


def set_up_loader(trainer):
    trainer.fit_loop.setup_data()
    return trainer.train_dataloader


@pytest.mark.parametrize("sampling", [POISSON, FIXED])
def test_lightning_with_the_call_in_configure_optimizers_and_a_second_fit(sampling, recwarn):
    task, data = (
        (Task(), DPLightningDataModule(Pictures()))
        if sampling is POISSON
        else (Task(set_up_loader), Pictures())
    )
    trainer = trainer_of(max_epochs=1, max_steps=50)
    for epochs in (1, 2):
        trainer.fit_loop.max_epochs = epochs
        trainer.fit(task, data)
        assert trainer.callback_metrics["epsilon"].item() == price(3 * epochs, sampling)
    stated = statement.load(Path(f"{trainer.checkpoint_callback.best_model_path}.privacy.json"))
    assert (stated.epsilon, stated.steps_planned) == (price(6, sampling), 6)
    assert (task(PICTURES.tensors[0]).argmax(1) == LABELS).float().mean() > 0.9
    assert not [each for each in recwarn if "end of the plan" in str(each.message)]


def test_lightning_keeps_a_loader_of_other_records_and_the_step_refuses_it():
    with pytest.raises(npl.NoiseplanError, match="needs a new batch from the loader"):
        trainer_of(max_epochs=1).fit(Task(lambda _: DataLoader(PICTURES, 12)), Pictures(shift=1))
