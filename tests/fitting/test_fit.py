import math
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import r2_score, roc_auc_score
from torch import nn
from torch.utils.data import TensorDataset

import noiseplan as npl
from noiseplan.training.clipping import Clipper

RUN = {"epsilon": 3, "delta": 1e-5, "progress": False, "insecure_seed": 0}
BRIEF = RUN | {"batch_size": 100, "epochs": 1}
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def table(records, seed=0):
    """Raw columns, and the standard normal score that they decide."""
    torch.manual_seed(seed)
    z = torch.randn(records, 4)
    columns = [2000 + 5 * z[:, 0], 1e6 * z[:, 1], 1e-3 * z[:, 2], z[:, 3] > 1, torch.full((records,), 7.0)]
    return torch.stack(columns, 1), z[:, :3].sum(1) / 3**0.5


def small(records=400):
    torch.manual_seed(0)
    inputs = torch.randn(records, 2)
    return nn.Linear(2, 2), TensorDataset(inputs, inputs.argmax(1)), nn.CrossEntropyLoss()


def test_a_regression_takes_a_raw_frame_with_gaps_and_predicts_in_the_targets_units():
    inputs, score = table(3000)
    inputs[::20, 2], prices = math.nan, 3e5 + 5e4 * score
    frame = pd.DataFrame(inputs[:2000].double().numpy()).astype({3: bool, 4: int})
    model = nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 1))
    plan = npl.fit(model, (frame, pd.Series(prices[:2000])), nn.MSELoss(), missing="mean", epochs=4, **RUN)
    assert (2.98 < plan.epsilon <= 3, plan.certificate.adjacency, len(plan.earlier)) == (True, "zero-out", 1)
    assert not model.training
    assert all(parameter.grad is None for parameter in model.parameters())
    with torch.no_grad():
        assert r2_score(prices[2000:], pickle.loads(pickle.dumps(model))(inputs[2000:])) > 0.93
        plain = nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 1))
        plain.load_state_dict(model.state_dict())
        assert plain(inputs[1:20]).equal(model(inputs[1:20]))


def test_a_rare_class_gets_its_true_rate_which_a_clip_of_one_would_hide():
    inputs, score = table(5000)
    labels, found = torch.bernoulli((1.5 * score - 4).sigmoid()).long(), []
    for clip in (None, 1.0):
        torch.manual_seed(0)
        model = nn.Linear(5, 2)
        npl.fit(model, (inputs, labels), nn.CrossEntropyLoss(), clip=clip, batch_size=600, **RUN)
        risks = model(inputs).detach().softmax(1)[:, 1]
        found.append((float(risks.mean() / labels.float().mean()), roc_auc_score(labels, risks)))
    [(ratio, auc), (clipped_ratio, clipped_auc)] = found
    assert clipped_ratio < 0.7 < ratio < 1.3
    assert auc > max(0.8, clipped_auc - 0.005)


def test_images_train_at_the_advised_rate_and_say_so(capsys):
    torch.manual_seed(0)
    images = 255 * torch.rand(600, 1, 4, 4)
    images[:300, :, 0] = 0
    labels, model = (torch.arange(600) >= 300).long(), nn.Sequential(nn.Conv2d(1, 2, 4), nn.Flatten())
    plan = npl.fit(model, (images, labels), nn.CrossEntropyLoss(), epochs=8, **RUN | {"progress": True})
    assert (model(images).argmax(1) == labels).float().mean() > 0.9
    assert not plan.earlier
    assert f"SGD at a rate of {plan.learning_rate:g}" in plan.notes.verdict
    out, err = capsys.readouterr()
    assert (out, f"Training for {plan.steps} steps" in err) == ("", True)


def test_a_model_that_gets_no_advice_is_tuned_within_the_budget():
    class Words(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(2, 2)

        def forward(self, word, labels):
            return {"loss": nn.functional.cross_entropy(self.table(word), labels)}

    records = [{"word": number % 2, "labels": number % 2} for number in range(12)]
    with pytest.warns(UserWarning, match="scores tie"):
        plan = npl.fit(
            Words(),
            records,
            sampling=npl.FixedOrder(batch_size=12, records=12),
            epochs=1,
            **RUN | {"epsilon": 30},
        )
    assert (len(plan.earlier), 29.9 < plan.epsilon <= 30, "Adam" in plan.notes.verdict) == (10, True, True)


def test_what_is_given_is_followed_exactly():
    """Against a hand-written loop with the same seed, on the plan that fit returned."""
    from noiseplan.integrations.opacus import make_private

    def parts():
        model, data, loss = small()
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        return model, data, loss, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    fitted, data, loss, optimizer, scheduler = parts()
    sampling = npl.Poisson(batch_size=100, records=450)
    given = {"optimizer": optimizer, "scheduler": scheduler, "sampling": sampling, "clip": 0.3, "epochs": 2}
    plan = npl.fit(fitted, data, loss, standardise=False, **given, **RUN)
    assert (plan.sampling, plan.clip, plan.steps, plan.certificate.adjacency) == (
        sampling,
        0.3,
        8,
        "add-remove",
    )

    model, _, _, optimizer, scheduler = parts()
    private, optimizer, loader = make_private(plan, model, optimizer, data, scale_lr=True, insecure_seed=0)
    for inputs, targets in loader:
        loss(private(inputs), targets).backward()
        optimizer.step()
        scheduler.step()
    assert torch.allclose(model.weight, fitted.weight, atol=1e-6)

    again, _, _, optimizer, scheduler = parts()
    assert npl.fit(again, data, loss, plan=plan, optimizer=optimizer, scheduler=scheduler, **RUN) == plan
    assert again.weight.equal(fitted.weight)
    with pytest.raises(npl.NoiseplanError, match="over the budget"):
        npl.fit(again, data, loss, plan=plan, optimizer=optimizer, **RUN | {"epsilon": 2})


def test_running_out_of_memory_splits_the_batch_and_changes_no_step(monkeypatch):
    reference, data, loss = small()
    npl.fit(reference, data, loss, **BRIEF)
    clipped_sum, calls = Clipper.clipped_sum, []

    def cramped(clipper, uses, step, scale):
        calls.append(step)
        if len(calls) in (2, 4):  # The second time, a part of the step is summed already.
            raise torch.OutOfMemoryError
        return clipped_sum(clipper, uses, step, scale)

    monkeypatch.setattr(Clipper, "clipped_sum", cramped)
    npl.fit(model := small()[0], data, loss, **BRIEF)
    assert np.bincount(calls).tolist() == [1, 7, 4, 4]
    assert torch.allclose(model.weight, reference.weight, atol=1e-5)

    monkeypatch.setattr(Clipper, "clipped_sum", lambda *_: (_ for _ in ()).throw(torch.OutOfMemoryError))
    with pytest.raises(torch.OutOfMemoryError):
        npl.fit(small()[0], data, loss, **BRIEF)


def test_a_second_fit_goes_on_from_the_first():
    (inputs, score), model = table(2000), nn.Linear(5, 1)
    npl.fit(model, (inputs, 1e4 * score), nn.MSELoss(), epochs=3, **RUN)
    before = model(inputs).detach()
    with pytest.warns(UserWarning, match="looks trained on raw values"):
        npl.fit(
            model, (inputs, 1e4 * score), nn.MSELoss(), learning_rate=1e-9, **BRIEF | {"batch_size": 2000}
        )
    assert r2_score(1e4 * score, before) > 0.95
    assert (model(inputs) - before).abs().max() < 10


def test_a_small_table_of_counts_trains_unstandardised_with_a_warning():
    counts = np.arange(60).reshape(30, 2)
    with pytest.warns(UserWarning, match="too few to standardise"):
        plan = npl.fit(nn.Linear(2, 2), [counts, counts[:, 0] % 2], nn.CrossEntropyLoss(), epochs=1, **RUN)
    assert not plan.earlier


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sampling": npl.Poisson(batch_size=9, records=400)}, "already decides batch_size"),
        ({"sampling": npl.AnyBatches(batch_size=9), "batch_size": None}, "sampling must be"),
        ({"optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters()), "learning_rate": 1}, "already has"),
        ({"lr": 0.1}, "fit takes no lr="),
        ({"model": nn.ReLU()}, "no trainable parameter"),
        ({"model": nn.Linear(3, 2), "standardise": False}, "fail on the dataset's first record"),
        ({"model": nn.Linear(3, 2)}, "fail on the dataset's first record"),
        ({"dataset": (torch.ones(400, 2), 1 + torch.arange(400) % 2)}, "no whole number from 0 to 1"),
        ({"dataset": (torch.ones(400, 2), torch.full((400,), 0.9))}, "no whole number"),
        ({"dataset": pd.DataFrame({"age": [1, 2, 3]})}, "Part the frame"),
        (
            {"dataset": [{"x": torch.tensor([1.0, each]), "y": 0} for each in (0, math.nan) * 200]},
            "'x' has a missing",
        ),
        ({"loss": None}, "must return its loss"),
        ({"loss": lambda out, y: out.round().sum()}, "no gradient"),
        ({"dataset": (torch.full((400, 2), math.inf), torch.zeros(400)), "standardise": False}, "column 0"),
        ({"dataset": (torch.ones(400, 2), torch.full((400,), math.nan))}, "A target is missing"),
    ],
)
def test_a_mistake_is_named_and_leaves_the_model_as_it_was(changes, message):
    arguments = dict(zip(("model", "dataset", "loss"), small(), strict=True)) | BRIEF | changes
    before = [parameter.clone() for parameter in arguments["model"].parameters()]
    with pytest.raises(npl.NoiseplanError, match=message):
        npl.fit(**arguments)
    assert all(map(torch.equal, before, arguments["model"].parameters()))
