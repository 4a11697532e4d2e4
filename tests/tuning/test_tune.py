import pickle
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from dp_accounting.pld import PLDAccountant
from torch import nn
from torch.utils.data import TensorDataset

import noiseplan as npl
from noiseplan.advice.running.folder import locked
from noiseplan.advice.tuning import plans as tuning_plans
from noiseplan.advice.tuning.trials import Trial, default_score
from noiseplan.integrations.opacus import make_private
from noiseplan.privacy.storage import marks
from noiseplan.training.noise.randomness import Randomness

RECORDS, BUDGET = 400, npl.Budget(rho=20)
FIXED = npl.FixedOrder(batch_size=100, records=RECORDS)
INPUTS = torch.randn(RECORDS, 4, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(INPUTS, (INPUTS[:, 0] > 0).long())
SAMPLE = Path(__file__).parent / "samples" / "tuning-1"
pytestmark = pytest.mark.filterwarnings("ignore:The noise is so large", "ignore:.*the untuned one")


@pytest.fixture(autouse=True)
def few_scored_records(monkeypatch):
    monkeypatch.setattr(tuning_plans, "SCORED_RECORDS", 30)


class Unreadable:
    def __len__(self):
        return RECORDS

    def __getitem__(self, index):
        pytest.fail("A private record was read.")


def recipe(sampling=FIXED, loss=None, rate=0.1):
    torch.manual_seed(0)
    model = nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), rate)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, 8)
    loss = loss or nn.CrossEntropyLoss()
    return npl.Recipe(model, loss, optimizer, scheduler, steps=8, clip=1, sampling=sampling)


def test_the_charges_add_up_to_the_budget_and_the_recipe_is_untouched(tmp_path):
    described, earlier = recipe(), npl.certify([1.0], FIXED)
    found = npl.tune(described, replace(BUDGET, spent=[earlier]), DATA, folder=tmp_path, trials=3, share=0.3)
    trial, score = (npl.Plan.load(tmp_path / f"{name}.json") for name in ("trial", "score"))
    assert 3 * (trial.rho + score.rho) == pytest.approx(0.3 * 19.5)
    assert 0.5 + 3 * (trial.rho + score.rho) + npl.Plan.load(tmp_path / "final.json").rho == pytest.approx(20)
    assert 0.5 + found.plan.rho == pytest.approx(20)
    assert found.certificate.rho == pytest.approx(20)
    assert len(found.scores) == 3
    assert torch.equal(described.model.weight, recipe().model.weight)
    assert described.optimizer.param_groups[0]["lr"] == 0.1


def test_a_second_accountant_agrees_under_poisson_sampling(tmp_path):
    budget, sampling = npl.Budget(epsilon=3, delta=1e-5), npl.Poisson(batch_size=100, records=RECORDS)
    found = npl.tune(recipe(sampling), budget, DATA, folder=tmp_path, trials=2, options=npl.Options(bands=1))
    accountant = PLDAccountant(value_discretization_interval=2e-3).compose(
        npl.Plan.load(tmp_path / "final.json").dp_event()
    )
    for name in ("trial", "score"):
        accountant.compose(npl.Plan.load(tmp_path / f"{name}.json").dp_event(), 2)
    assert 2.95 < found.certificate.epsilon <= 3
    assert accountant.get_epsilon(1e-5) == pytest.approx(found.certificate.epsilon, rel=0.01)


class OwnLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(4))  # It is in no layer, so no rate is advised.

    def forward(self, features, labels):
        return {"loss": (features @ self.weight - labels).square().mean()}


def test_it_recovers_from_a_rate_that_is_far_too_low(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "noiseplan.descriptions.advisable.why_not_shallow", lambda *_: "the search is under test"
    )
    model, records = OwnLoss(), [{"features": row, "labels": 5 * row[0]} for row in INPUTS]
    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    described = npl.Recipe(model, None, optimizer, steps=8, clip=1, sampling=FIXED)
    found = npl.tune(described, npl.Budget(rho=2_000), records, folder=tmp_path, insecure_seed=0)
    # Clipped steps cover about half the rate each, and the weights have a distance of 5 to go.
    assert found.scores[0][0] == 0.02
    assert 1 < found.plan.learning_rate < 4


def test_a_killed_trial_stays_spent_and_none_is_repeated(tmp_path):
    runs, run = [], Trial.run

    def dying(trial, *args):
        runs.append(trial)
        if len(runs) == 2:
            trial._train()
            raise KeyboardInterrupt
        return run(trial, *args)

    with patch.object(Trial, "run", dying):
        with pytest.raises(KeyboardInterrupt):
            npl.tune(recipe(), BUDGET, DATA, folder=tmp_path, trials=3)
        resumed = npl.tune(recipe(), BUDGET, DATA, folder=tmp_path, trials=3)
    assert (len(runs), len(resumed.scores)) == (3, 2)
    assert resumed.certificate.rho == pytest.approx(20)
    assert npl.tune(recipe(), BUDGET, DATA, folder=tmp_path, trials=3) == resumed


def test_no_two_releases_share_their_noise_under_a_seed(tmp_path):
    streams, normal = [], Randomness.normal

    def drawing(randomness, step, size, dtype, purpose="noise", start=0):
        streams.append(randomness.seed(purpose, step))
        return normal(randomness, step, size, dtype, purpose, start)

    with patch.object(Randomness, "normal", drawing):
        npl.tune(recipe(), BUDGET, DATA, folder=tmp_path, trials=2, insecure_seed=np.int64(0))
    assert len(set(streams)) == len(streams) >= 2 * 9


def scored(plans, score, seed, data=DATA):
    return Trial(recipe(), plans.trial, data, score, {"insecure_seed": seed})._noisy_mean(plans.score)


@pytest.fixture
def few_records(monkeypatch):
    monkeypatch.setattr(tuning_plans, "SCORED_RECORDS", 2)
    return tuning_plans.designed(recipe(), BUDGET, 2, 0.2, npl.Options())


def test_a_score_has_the_certified_noise(few_records):
    values = [scored(few_records, lambda *_: 0.9, seed) for seed in range(50)]
    deviation = 0.5 * few_records.score.noise_multipliers[0] / 2
    assert np.mean(values) == pytest.approx(0.9, abs=4 * deviation / 7)
    assert np.std(values) == pytest.approx(deviation, rel=0.3)


@pytest.mark.parametrize(("wild", "counted"), [(1e9, 1), (-7, 0), (np.nan, 0), (np.inf, 1), (0.25, 0.25)])
def test_one_record_moves_a_score_by_its_bounded_value(few_records, wild, counted):
    values = iter([0, wild, 0.5, 0, 0.5, 0.5])  # each tuning rehearses once
    odd, plain = (scored(few_records, lambda *_: next(values), 0) for _ in range(2))
    assert 2 * (odd - plain) == pytest.approx(counted - 0.5, abs=1e-5)


def test_the_default_scores():
    logits = torch.tensor([[0.0, 1.0]])
    assert [default_score(nn.CrossEntropyLoss())(logits, torch.tensor([k])) for k in (0, 1)] == [0, 1]
    assert default_score(nn.MSELoss())(logits, logits + 1) == 0.5


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"trials": 1}, "trials"),
        ({"trials": 21}, "up to 20"),
        ({"share": 1}, "below 1"),
        ({"share": 0}, "share"),
        ({"score": "accuracy"}, "score must be"),
        ({"folder": None}, "folder must be"),
        ({"scale_lr": True}, "no scale_lr="),
        ({"epochs": 3}, "no epochs="),
        ({"clipping": "none"}, "clipping must be"),
        ({"recipe": npl.Linear([0, 1])}, "recipe must be"),
        ({"budget": 3}, "budget must be"),
        ({"dataset": [0] * 7}, "records"),
    ],
)
def test_bad_input_spends_nothing(arguments, words, tmp_path):
    given = {"recipe": recipe(), "budget": BUDGET, "dataset": Unreadable(), "folder": tmp_path} | arguments
    with pytest.raises(npl.NoiseplanError, match=words):
        npl.tune(**given)
    assert not list(tmp_path.glob("*.started"))


def closing_over_the_model():
    described = recipe()
    return replace(described, loss=lambda outputs, _: (outputs @ described.model.weight).mean())


@pytest.mark.parametrize(
    ("described", "data", "score", "words"),
    [
        (recipe(), DATA, lambda outputs: 1, "Scoring fails"),
        (recipe(), DATA, lambda outputs, targets: outputs, "Scoring fails"),
        (recipe(), TensorDataset(INPUTS[:, :3], DATA.tensors[1]), None, "first record"),
        (closing_over_the_model(), DATA, None, "trains a copy"),
    ],
)
def test_a_mistake_that_needs_a_record_spends_nothing(described, data, score, words, tmp_path):
    with pytest.raises(npl.NoiseplanError, match=words):
        npl.tune(described, BUDGET, data, folder=tmp_path, score=score)
    assert not list(tmp_path.glob("*.started"))


def test_trials_have_the_reduction_that_public_data_showed():
    summing = recipe(loss=lambda outputs, _: outputs.square().sum())
    plans = tuning_plans.designed(replace(summing, public_data=DATA), BUDGET, 2, 0.2, npl.Options(paths=2))
    assert plans.trial.loss_reduction == plans.final.loss_reduction == "sum"


def test_two_tunings_cannot_share_a_folder_at_once(tmp_path):
    with locked(tmp_path, "tuning"), pytest.raises(npl.NoiseplanError, match="Another tuning"):
        npl.tune(recipe(), BUDGET, Unreadable(), folder=tmp_path)


def test_a_folder_that_cannot_be_locked_is_named(tmp_path):
    (tmp_path / ".lock").mkdir()
    with pytest.raises(npl.NoiseplanError, match=r"Cannot lock .*Choose another folder"):
        npl.tune(recipe(), BUDGET, Unreadable(), folder=tmp_path)


@pytest.fixture
def saved(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "tuning")


def test_a_folder_of_format_2_and_its_plan_still_open(tmp_path):
    folder = shutil.copytree(SAMPLE.with_name("tuning-2"), tmp_path / "tuning")
    saved = npl.Plan.load(folder / "tuned.json")
    assert npl.tune(recipe(), BUDGET, Unreadable(), folder=folder, trials=2).plan == saved
    plan = npl.Plan.load(SAMPLE.parents[2] / "privacy" / "samples" / "format3-tuned.json")
    assert (plan.rho, len(plan.earlier), plan.count_is_public) == (pytest.approx(20), 4, True)


def test_a_folder_of_format_1_resumes(saved):
    found = npl.tune(recipe(), BUDGET, DATA, folder=saved, trials=3)
    assert found.scores[0] == (
        npl.Plan.load(saved / "final.json").learning_rate,
        pytest.approx(1.0302, abs=1e-3),
    )
    assert len(found.scores) == 2


@pytest.mark.parametrize(
    ("damage", "trials", "words"),
    [
        (lambda folder: None, 4, "another number of trials"),
        (lambda folder: (folder / "tuning.json").unlink(), 3, "no tuning.json"),
        (lambda folder: (folder / "trial-1.json").write_text("{"), 3, "damaged"),
        (lambda folder: shutil.copy(folder / "final.json", folder / "trial.json"), 3, "was replaced"),
    ],
)
def test_a_folder_that_does_not_fit_is_refused(saved, damage, trials, words):
    damage(saved)
    with pytest.raises(npl.NoiseplanError, match=words):
        npl.tune(recipe(), BUDGET, Unreadable(), folder=saved, trials=trials)


@pytest.mark.parametrize("sampling", [FIXED, npl.Poisson(batch_size=100, records=RECORDS)], ids=repr)
def test_every_way_to_ask_gives_one_total(sampling, tmp_path):
    found = npl.tune(
        recipe(sampling), npl.Budget(epsilon=3, delta=1e-5), DATA, folder=tmp_path / "a", trials=2
    )
    found.plan.save(tmp_path / "plan.json")
    plan, total = npl.Plan.load(tmp_path / "plan.json"), found.certificate.epsilon
    assert plan == found.plan == pickle.loads(pickle.dumps(plan))
    assert 2.98 < plan.epsilon == npl.compose([plan]).epsilon == total <= 3
    assert "No earlier choice" not in " ".join(plan.certificate.assumptions)
    assert "compose" not in plan.notes.verdict
    peer = PLDAccountant(value_discretization_interval=2e-3).compose(plan.dp_event())
    assert peer.get_epsilon(1e-5) == pytest.approx(total, rel=0.01)

    trial, score, final = (npl.Plan.load(tmp_path / "a" / f"{x}.json") for x in ("trial", "score", "final"))
    described = recipe(sampling)
    model, optimizer, loader = make_private(plan, described.model, described.optimizer, DATA)
    assert optimizer.epsilon_spent() == pytest.approx(npl.compose([trial, score] * 2).epsilon, rel=0.01)
    assert npl.Plan.load(tmp_path / "a" / "tuned.json") == plan
    other = recipe(sampling)
    with pytest.raises(npl.NoiseplanError, match="leaves out the trials"):
        make_private(final, other.model, other.optimizer, DATA)[1].load_state_dict(optimizer.state_dict())
    for inputs, labels in loader:
        described.loss(model(inputs), labels).backward()
        optimizer.step()
    assert optimizer.epsilon_spent() == total

    later = npl.design(recipe(sampling), npl.Budget(epsilon=4, delta=1e-5, spent=[plan]), "uniform")
    assert 3.97 < npl.compose([*[trial, score] * 2, final, later]).epsilon <= 4
    assert npl.compose([plan, plan]).epsilon == npl.compose([*[trial, score] * 2, final, final]).epsilon
    moved = plan.recalibrated(replace(sampling, batch_size=50))
    assert (moved.epsilon, len(moved.earlier)) == (pytest.approx(3, rel=0.01), 4)


def test_two_tunings_with_the_same_plans_are_both_counted(tmp_path):
    plans = [npl.tune(recipe(), BUDGET, DATA, folder=tmp_path / name, trials=2).plan for name in "ab"]
    assert plans[0].fingerprint == plans[1].fingerprint
    assert npl.compose(plans).rho == pytest.approx(40)


def test_a_plan_that_an_earlier_release_tuned_claims_no_more_than_it_knows():
    with pytest.warns(UserWarning, match="final run alone"):
        loaded = npl.Plan.load(SAMPLE.parent / "tuned-90e40fb.json")
    for plan in (loaded, pickle.loads((SAMPLE.parent / "tuned-90e40fb.pickle").read_bytes())):
        for certificate in (plan.certificate, npl.compose([plan, plan])):
            assert "does not say what the trials cost" in certificate.assumptions[-1]
        with pytest.raises(npl.NoiseplanError, match="leaves out its trials"):
            npl.Budget(rho=400, spent=[plan, *[npl.certify([9.0], FIXED)] * 9])


def test_no_lost_or_changed_file_runs_a_trial_again(tmp_path):
    npl.tune(recipe(), BUDGET, DATA, folder=tmp_path, trials=3)
    shutil.copy(tmp_path / "trial-1.json", tmp_path / "trial-2.json")
    with pytest.raises(npl.NoiseplanError, match="another trial's score"):
        npl.tune(recipe(), BUDGET, DATA, folder=tmp_path, trials=3)
    for file in tmp_path.glob("trial-[23].*"):
        file.unlink()
    assert len(npl.tune(recipe(), BUDGET, DATA, folder=tmp_path, trials=3).scores) == 1
    (setup := tmp_path / "tuning.json").write_text(setup.read_text().replace('"started": 3', '"started": 1'))
    with pytest.raises(npl.NoiseplanError, match="checksum"):
        npl.tune(recipe(), BUDGET, DATA, folder=tmp_path, trials=3)


def test_a_resume_on_another_task_is_refused(tmp_path):
    npl.tune(recipe(), BUDGET, DATA, folder=tmp_path, trials=2)
    heavy = recipe()
    heavy.optimizer.param_groups[0]["momentum"] = 0.9
    for described, data, part in [
        (recipe(), TensorDataset(2 * INPUTS, DATA.tensors[1]), "dataset"),
        (recipe(loss=nn.CrossEntropyLoss(label_smoothing=0.1)), DATA, "loss"),
        (heavy, DATA, "optimizer"),
    ]:
        with pytest.raises(npl.NoiseplanError, match=f"another {part}"):
            npl.tune(described, BUDGET, data, folder=tmp_path, trials=2)


def test_a_damaged_signature_is_refused_with_a_remedy_that_spends_nothing(tmp_path):
    scores = npl.tune(recipe(), BUDGET, DATA, folder=tmp_path, trials=2).scores
    [file] = (marks.home() / "tunings").glob("*.json")
    file.write_text("{")
    with pytest.raises(npl.NoiseplanError, match=f"{file.name}.* Delete it to resume"):
        npl.tune(recipe(), BUDGET, DATA, folder=tmp_path, trials=2)
    file.unlink()
    assert npl.tune(recipe(), BUDGET, Unreadable(), folder=tmp_path, trials=2).scores == scores


def test_a_loss_that_training_refuses_costs_no_trial(tmp_path):
    def penalised(outputs, targets):
        return torch.autograd.grad(outputs.sum(), outputs, create_graph=True)[0].sum().detach()

    for _ in range(2):
        with pytest.raises((npl.NoiseplanError, RuntimeError)):
            npl.tune(recipe(loss=penalised), BUDGET, DATA, folder=tmp_path, trials=2)
    assert len(npl.tune(recipe(), BUDGET, DATA, folder=tmp_path, trials=2).scores) == 2


@pytest.mark.parametrize("options", [{"score": lambda *_: -1.0}, {"share": 1e-9}])
def test_scores_that_tell_nothing_are_not_called_a_tuning(options, tmp_path):
    with pytest.warns(UserWarning, match="tie within their noise"):
        found = npl.tune(recipe(), BUDGET, DATA, folder=tmp_path, trials=2, insecure_seed=1, **options)
    assert "was tuned" not in found.plan.notes.verdict
    assert found.plan.rho == pytest.approx(20)


def test_a_users_own_file_is_kept_and_a_tilde_means_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "final.json").write_text("mine")
    with pytest.raises(npl.NoiseplanError, match=r"holds final\.json"):
        npl.tune(recipe(), BUDGET, Unreadable(), folder="~")
    assert (tmp_path / "final.json").read_text() == "mine"
