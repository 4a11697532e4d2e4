"""`PrivacyEngine.make_private(noise_multiplier=)`: what it adds, what it reports and what it refuses."""

import math
import re
import warnings
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from dp_accounting import get_epsilon_gaussian
from dp_accounting.pld import privacy_loss_distribution as pld
from opacus.accountants import PRVAccountant
from opacus.schedulers import ExponentialNoise
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import noiseplan as npl
from noiseplan.compat import PrivacyEngine
from noiseplan.privacy.accounting.bounds import seen_batches_epsilon
from noiseplan.privacy.spent import open_ended, statement

pytestmark = pytest.mark.filterwarnings("ignore:make_private.noise_multiplier")
RECORDS = TensorDataset(torch.linspace(-1, 1, 100).view(50, 2))
RATE, MOST_STEPS = 12 / 50, open_ended.MOST_STEPS


@pytest.fixture(autouse=True)
def quick_and_apart(monkeypatch, tmp_path):
    monkeypatch.setattr(open_ended, "MOST_STEPS", 1000)
    monkeypatch.setenv("NOISEPLAN_HOME", str(tmp_path / "home"))


class Script:
    def __init__(self, engine=None, model=None, records=RECORDS, **options):
        self.engine, model = engine or PrivacyEngine(), model or nn.Linear(2, 1)
        usual = {"data_loader": DataLoader(records, 12), "noise_multiplier": 1.3, "max_grad_norm": 0.7}
        self.model, self.optimizer, self.loader = self.engine.make_private(
            module=model, optimizer=torch.optim.SGD(model.parameters(), 0.5), **usual | options
        )

    def train(self, steps, scale=1.0):
        for _ in range(steps):
            for (inputs,) in self.loader:
                self.optimizer.zero_grad()
                (self.model(inputs).sum(1) * scale).mean().backward()
                self.optimizer.step()
                break
        return self

    def saved(self):
        return deepcopy(self.optimizer.state_dict())


def one_step():
    return pld.from_gaussian_mechanism(1.3, sampling_prob=RATE, value_discretization_interval=2e-3)


def assert_costs(script, steps):
    truth = one_step().self_compose(steps).get_epsilon_for_delta(1e-5)
    assert script.engine.get_epsilon(1e-5) == pytest.approx(truth, rel=3e-3)


def test_epsilon_is_that_of_the_steps_taken_at_any_delta():
    script, single, so_far = Script(), one_step(), pld.identity(2e-3)
    assert (script.engine.get_epsilon(1e-5), script.engine.plan) == (0, None)
    assert (script.loader.sample_rate, len(script.loader), script.engine.accountant.history) == (RATE, 4, [])
    for _ in range(6):
        so_far, accountant = so_far.compose(single), script.train(1).engine.accountant
        for delta in (1e-2, 1e-9):
            truth = so_far.get_epsilon_for_delta(delta)
            assert truth * (1 - 1e-4) <= accountant.get_epsilon(delta=delta) <= truth * 1.003
    theirs = PRVAccountant()
    theirs.history = accountant.history
    assert theirs.history == [(1.3, RATE, 6)]
    epsilon, _ = accountant.get_privacy_spent(delta=1e-5)
    assert -0.02 <= epsilon - theirs.get_epsilon(1e-5, eps_error=0.01) <= 0  # Theirs adds its error.


def test_without_poisson_sampling_each_epoch_is_charged_in_full():
    engine = Script(poisson_sampling=False).train(5).engine
    assert engine.get_epsilon(1e-5) == pytest.approx(get_epsilon_gaussian(1.3 / math.sqrt(2), 1e-5))
    assert engine.accountant.history == [(1.3, 1.0, 2)]


@pytest.mark.parametrize(
    ("options", "clip"), [({}, 0.7), ({"clipping": "per_layer", "max_grad_norm": [2.0, 2.0]}, math.sqrt(8))]
)
def test_the_noise_is_as_given_fresh_at_each_step_and_at_the_scripts_rate(options, clip):
    script, moves = Script(model=nn.Linear(2, 20_000), **options), []
    for rate in (0.5, 0.1):
        script.optimizer.param_groups[0]["lr"] = rate
        before = script.model.weight.detach().clone()
        moves.append((script.train(1, scale=0.0).model.weight.detach() - before).flatten() / rate)
        assert moves[-1].std().item() == pytest.approx(1.3 * clip / 12, rel=0.02)
    assert abs(torch.corrcoef(torch.stack(moves))[0, 1]) < 0.03
    assert script.engine.plan.clip == pytest.approx(clip)


def test_per_layer_clipping_bounds_each_tensor_by_itself():
    records = TensorDataset(torch.full((12, 2), 100.0))
    script = Script(records=records, noise_multiplier=1e-3, clipping="per_layer", max_grad_norm=[0.1, 0.1])
    norms = [p.grad.norm().item() for p in script.train(1).model.parameters()]
    assert norms == pytest.approx([0.1, 0.1], rel=0.01)


@pytest.mark.parametrize("poisson_sampling", [True, False])
def test_saved_files_state_the_steps_taken_and_those_taken_again(poisson_sampling, tmp_path):
    first = Script(poisson_sampling=poisson_sampling).train(2)
    state = first.saved()
    first.train(1)
    script = Script(poisson_sampling=poisson_sampling)
    with pytest.warns(UserWarning, match=r"charged again\. Use a later"):
        script.optimizer.load_state_dict(state)
    script.train(1).engine.plan.save(tmp_path / "plan.json")
    script.optimizer.save_statement(tmp_path)
    plan, stated = npl.Plan.load(tmp_path / "plan.json"), statement.load(tmp_path / "privacy.json")
    if poisson_sampling:
        assert_costs(script, 4)
    else:  # One batch was used twice.
        assert plan.epsilon == pytest.approx(get_epsilon_gaussian(1.3 / math.sqrt(2), 1e-5))
    for figure in (plan.epsilon, plan.budget.epsilon, stated.epsilon, script.optimizer.epsilon_spent()):
        assert figure == pytest.approx(script.engine.get_epsilon(1e-5), rel=1e-5)
    assert (stated.steps_taken, stated.steps_repeated, stated.steps_planned) == (4, 1, 3)
    assert plan.certificate.adjacency == stated.adjacency == "zero-out"


def test_a_resume_on_another_machine_asks_how_far_the_run_went(monkeypatch, tmp_path):
    state = Script().train(2).saved()
    monkeypatch.setenv("NOISEPLAN_HOME", str(tmp_path / "other"))
    script = Script()
    with pytest.raises(npl.NoiseplanError, match="no end to assume") as refusal:
        script.optimizer.load_state_dict(state)
    (answer := Path(re.search(r"in (\S+\.txt)", str(refusal.value))[1])).write_text("3")
    with pytest.warns(UserWarning, match="reached step 3"):
        script.optimizer.load_state_dict(state)
    answer.unlink()
    assert_costs(script.train(1), 4)


def test_a_second_call_goes_on_counting_or_is_refused():
    first = Script().train(2)
    second = Script(first.engine, data_loader=first.loader)
    with pytest.raises(npl.NoiseplanError, match="took over"):
        first.train(1)
    assert_costs(second, 2)
    assert_costs(second.train(3), 5)
    for change in ({"noise_multiplier": 2.0}, {"records": TensorDataset(torch.ones(50, 2))}):
        with pytest.raises(npl.NoiseplanError, match="Use a new engine"):
            Script(first.engine, **change)
    assert_costs(second, 5)


def test_a_million_steps_of_little_noise_are_taken_on_with_one_notice(monkeypatch):
    monkeypatch.setattr(open_ended, "MOST_STEPS", MOST_STEPS)
    with warnings.catch_warnings(record=True, action="always") as told:
        script = Script(PrivacyEngine(secure_mode=True), noise_multiplier=0.05).train(2)
    [notice] = told
    assert re.search("gains nothing from a plan.*make_private_with_epsilon", str(notice.message))
    assert notice.filename == __file__
    assert (script.engine.plan.steps, script.optimizer.secure_mode) == (2, True)
    assert script.saved()["noiseplan"]["plan"][:16] == "7e0dc1c0b56b2e85"  # Users' checkpoints hold it.


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"noise_multiplier": 0}, "noise_multiplier=0 cannot be certified"),
        ({"noise_multiplier": math.nan}, "noise_multiplier must"),
        ({"max_grad_norm": [1.0, 1.0]}, "max_grad_norm must"),
        ({"clipping": "per_layer"}, r"\[bound\] \* 2"),
        ({"clipping": "per_layer", "max_grad_norm": [1.0, 2.0]}, "the same bound"),
        ({"clipping": "per_layer", "max_grad_norm": [1.0] * 3}, "the same bound"),
        ({"clipping": "adaptive"}, "adaptive clipping is outside"),
        ({"grad_sample_mode": "no_op"}, "cannot be checked"),
        ({"noise_generator": torch.Generator()}, "noise_generator"),
    ],
)
def test_what_cannot_be_certified_is_refused(options, match):
    with pytest.raises(npl.NoiseplanError, match=match):
        Script(**options)


def test_the_noise_cannot_change_later():
    with pytest.raises(npl.NoiseplanError, match=r"fixes the noise multiplier at 1\.3"):
        ExponentialNoise(Script().optimizer, gamma=0.9).step()


@pytest.mark.parametrize(
    ("sigma", "rate", "steps", "delta"),
    [(1, 0.1, 1, 1e-5), (2, 0.02, 300, 1e-7), (1, 1, 3, 0.01), (9, 1e-3, 2, 0.1)],
)
def test_the_price_of_batches_that_are_no_secret(sigma, rate, steps, delta):
    used = pld.from_gaussian_mechanism(sigma, value_discretization_interval=2e-3)
    truth = used.compute_mixture(pld.identity(2e-3), rate).self_compose(steps).get_epsilon_for_delta(delta)
    assert seen_batches_epsilon(sigma, rate, steps, delta) == pytest.approx(truth, rel=1e-4)
