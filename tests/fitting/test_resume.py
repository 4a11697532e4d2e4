import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import noiseplan as npl
from noiseplan.advice.fitting import checkpoints
from noiseplan.privacy.attempts import Attempt, run_beyond, run_of
from noiseplan.privacy.certificate import certify_runs
from noiseplan.privacy.runs import checked_run
from noiseplan.privacy.spent import statement
from noiseplan.privacy.storage import marks

SAMPLES = Path(__file__).parent / "samples"
YEARS = 2000 + 5 * torch.linspace(-2, 2, 600)[:, None]
RUN = {"epsilon": 8, "delta": 1e-5, "batch_size": 100, "epochs": 3, "progress": False, "insecure_seed": 0}


def fit(folder, model=None, years=YEARS, **changes):
    torch.manual_seed(0)
    model = model or nn.Linear(1, 1)
    return model, npl.fit(model, (years, 30 * years - 5e4), nn.MSELoss(), folder=folder, **RUN | changes)


def interrupt(folder, monkeypatch, step, model=None):
    def stop(saver):
        if saver._optimizer.steps_taken == step:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(checkpoints._Saver, "save_if_due", stop)
        fit(folder, model)


def test_an_interrupted_run_ends_as_an_unbroken_one_and_a_finished_one_spends_nothing(tmp_path, monkeypatch):
    whole, plan = fit(None)
    torch.manual_seed(0)
    interrupt(tmp_path, monkeypatch, 8, model := nn.Linear(1, 1))
    assert not (tmp_path / "privacy.json").exists()
    assert (tmp_path / "state.pt").stat().st_mode & 0o077 == 0
    for given in (model, None, model):  # The same object, whose weights were folded, or a new one.
        resumed, same = fit(tmp_path, given)
        assert torch.allclose(resumed(YEARS), whole(YEARS))
        assert (same.fingerprint, same.epsilon) == (plan.fingerprint, plan.epsilon)
    stated = statement.load(tmp_path / "privacy.json")
    assert (stated.epsilon, stated.steps_taken, stated.earlier_runs) == (plan.epsilon, 18, 1)
    assert (whole(YEARS) - (30 * YEARS - 5e4)).abs().max() < 60  # The targets' spread is 170.


@pytest.mark.filterwarnings("ignore:This state is of step")
def test_steps_that_a_crash_repeats_are_in_the_returned_plan(tmp_path, monkeypatch):
    interrupt(tmp_path, monkeypatch, 4)
    saved = (tmp_path / "state.pt").read_bytes()
    interrupt(tmp_path, monkeypatch, 10)
    (tmp_path / "state.pt").write_bytes(saved)
    with pytest.warns(UserWarning, match="6 steps were repeated"):
        _, plan = fit(tmp_path)
    assert npl.Plan.load(tmp_path / "plan.json") == plan
    stated = statement.load(tmp_path / "privacy.json").epsilon
    assert 8.5 < stated * (1 - 1e-3) < plan.epsilon < 1.2 * stated


@pytest.mark.parametrize("bands", [1, 3])
@pytest.mark.parametrize("kind", [npl.Poisson, npl.FixedOrder])
def test_the_plan_and_the_run_beyond_it_bound_all_attempts(kind, bands):
    random = np.random.default_rng(bands)
    planned = checked_run(random.uniform(2, 4, 20), kind(batch_size=10, records=50), bands, 0, "record")
    attempts = [Attempt(0, 9), Attempt(7, 13), Attempt(7, 8), Attempt(12, 20)]
    together = certify_runs([run_of(planned, attempts)], 1e-5).epsilon
    apart = certify_runs([planned, run_beyond(planned, attempts)], 1e-5).epsilon
    assert certify_runs([planned], 1e-5).epsilon < together * (1 - 1e-3) < apart < 1.5 * together


def test_a_folder_refuses_another_run_or_a_lost_state(tmp_path, monkeypatch):
    interrupt(tmp_path, monkeypatch, 4)
    for changes, message in [
        ({"epsilon": 9}, "another budget"),
        ({"epochs": 4}, "another epochs"),
        ({"model": nn.Sequential(nn.Linear(1, 2), nn.Linear(2, 1))}, "another model"),
        ({"years": YEARS.flip(0)}, "another dataset"),
        ({"insecure_seed": None}, "another insecure_seed"),
    ]:
        with pytest.raises(npl.NoiseplanError, match=message):
            fit(tmp_path, **changes)
    state = torch.load(file := tmp_path / "state.pt")
    state["weights"][0] += 1
    for damage in (lambda: torch.save(state, file), lambda: file.write_bytes(b"PK")):
        damage()
        with pytest.raises(npl.NoiseplanError, match="is damaged"):
            fit(tmp_path)


def test_a_damaged_signature_is_refused_with_a_remedy_that_spends_nothing(tmp_path):
    _, plan = fit(tmp_path)
    [file] = (marks.home() / "tunings").glob("*.json")
    file.write_text("{")
    with pytest.raises(npl.NoiseplanError, match=f"{file.name}.* Delete it to resume"):
        fit(tmp_path)
    file.unlink()
    assert fit(tmp_path)[1] == plan


def test_no_lost_file_makes_a_finished_run_spend_again(tmp_path):
    fit(tmp_path)
    with pytest.raises(npl.NoiseplanError, match="another dataset"):
        fit(tmp_path, years=YEARS + 1)
    for name in ("state.pt", "design.json", "columns.json", "fit.json"):
        (tmp_path / ".started").unlink(missing_ok=True)
        (tmp_path / name).unlink()
        with pytest.raises(npl.NoiseplanError, match=f"and no {name}"):
            fit(tmp_path)


def test_a_mistake_that_spent_nothing_can_be_mended_and_frozen_weights_must_stay(tmp_path, monkeypatch):
    def model(frozen):
        return nn.Sequential(nn.Linear(1, 1), nn.PReLU(init=frozen).requires_grad_(False), nn.Linear(1, 1))

    with pytest.raises(npl.NoiseplanError, match="missing"):
        fit(tmp_path, years=YEARS * torch.nan, epochs=9)
    interrupt(tmp_path, monkeypatch, 1, model(0.1))
    with pytest.raises(npl.NoiseplanError, match="another set of frozen weights"):
        fit(tmp_path, model(0.2))


@pytest.mark.filterwarnings("error")
def test_a_folder_of_format_1_resumes(tmp_path):
    model, plan = fit(shutil.copytree(SAMPLES / "fit-1", tmp_path / "run"))
    assert statement.load(tmp_path / "run" / "privacy.json").epsilon == plan.epsilon <= 8
    assert (model(YEARS) - (30 * YEARS - 5e4)).abs().max() < 60


def test_a_pickled_model_still_fills_missing_values():
    model = torch.load(SAMPLES / "fills-missing.pt", weights_only=False)
    assert model(torch.tensor([torch.nan])).item() == pytest.approx(1e4, abs=30)
