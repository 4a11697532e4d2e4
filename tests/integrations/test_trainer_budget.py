"""PlanTrainer with `epsilon=`: the plan that it designs, what it says, and how it resumes."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent, calibrate_dp_mechanism
from dp_accounting.dp_event import SelfComposedDpEvent
from dp_accounting.mechanism_calibration import ExplicitBracketInterval
from dp_accounting.pld import PLDAccountant
from transformers import get_cosine_schedule_with_warmup

import noiseplan as npl
from noiseplan.errors import NoiseplanError
from noiseplan.integrations.opacus import Units
from noiseplan.integrations.transformers import _designing
from noiseplan.privacy.notes import LayerRate

from ..support.loops import flat, named_plan
from ..support.plans import plan_of
from ..support.trainers import StopAt, language_model, quick_and_offline, sentences, trainer_for  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore")
SHORT = {"max_steps": 3, "gradient_accumulation_steps": 2}


def budgeted(folder, arguments=SHORT, **options):
    return trainer_for(None, folder, arguments=arguments, **{"epsilon": 3, "delta": 1e-5} | options)


@pytest.fixture
def advice(monkeypatch):
    """Sets what the designed plans say of the rate."""

    def advise(**rates):
        monkeypatch.setattr(_designing, "design", lambda *x, **y: replace(npl.design(*x, **y), **rates))

    return advise


def test_the_plan_is_the_one_for_the_scripts_own_settings(tmp_path):
    arguments = {"num_train_epochs": 2.5, "gradient_accumulation_steps": 2, "weight_decay": 5.0}
    arguments |= {"lr_scheduler_type": "cosine", "warmup_steps": 2, "adam_beta1": 0.5}
    plan = budgeted(tmp_path, arguments, train_dataset=sentences(40)).plan

    model = language_model()
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, 0.01, betas=(0.5, 0.999), weight_decay=5.0)
    scheduler = get_cosine_schedule_with_warmup(optimizer, 2, 15)
    run = {"steps": 15, "clip": 0.1, "sampling": npl.Poisson(batch_size=6, records=40)}
    expected = npl.design(
        npl.Recipe(model, None, optimizer, scheduler, **run), npl.Budget(epsilon=3, delta=1e-5)
    )
    assert plan.fingerprint == expected.fingerprint
    assert np.ptp(plan.noise_multipliers) > 0 or plan.bands > 1
    assert plan.count_is_public


def test_the_design_reads_no_record_and_counts_users(tmp_path):
    class Unreadable(list):
        def __getitem__(self, _):
            pytest.fail("A record was read.")

        __iter__ = __getitem__

    users = Units(Unreadable(sentences(50)), np.arange(50) % 5, max_records=2)
    plan = budgeted(tmp_path, {"gradient_accumulation_steps": 9}, train_dataset=users).plan
    assert (plan.privacy_unit, plan.sampling, plan.steps) == ("user", npl.Poisson(batch_size=5, records=5), 3)


@pytest.mark.parametrize(
    ("rate", "options", "applied", "said"),
    [
        (0.03, {}, 0.06, "learning_rate: replaced by rates by layer, from 0.015 to 0.06"),
        (None, {}, 0.02, "learning_rate: multiplied by 2"),
        (0.03, {"scale_lr": False}, 0.01, None),
    ],
)
def test_the_rate_is_the_one_that_it_announces(rate, options, applied, said, advice, tmp_path, capsys):
    model, rates = language_model(), []
    sizes = [p.numel() for p in model.parameters() if p.requires_grad]
    layers = tuple(LayerRate(name="", size=size, factor=x) for size, x in zip(sizes, [2, 0.5], strict=True))
    advice(learning_rate=rate, lr_scale=2.0, layer_rates=layers if rate else ())
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.01)
    optimizer.register_step_pre_hook(lambda own, *_: rates.append(own.param_groups[0]["lr"]))
    arguments = SHORT | {"max_grad_norm": 0.3, "train_sampling_strategy": "sequential"}
    trainer = budgeted(tmp_path, arguments, model=model, optimizers=(optimizer, None), **options)
    assert trainer.train().metrics["epsilon"] == pytest.approx(3, rel=0.01)
    assert rates == pytest.approx([applied, applied * 2 / 3, applied / 3])
    notice = capsys.readouterr().err
    for words in ("max_grad_norm: replaced", "Poisson batches of about 6 from 18", "train_sampling_strategy"):
        assert notice.count(words) == 1
    assert said in notice if said else "learning_rate" not in notice


def test_a_much_better_batch_is_named_with_its_setting(tmp_path):
    def advice_at(batch_size, bands=1):
        arguments = {"per_device_train_batch_size": batch_size, "max_steps": 640 // batch_size}
        order = budgeted(tmp_path, arguments, train_dataset=[{}] * 640, epsilon=2)._order
        notice = order.notice(plan_of(order.sampling, 9, bands), False, [])
        return re.search(r"need (\S+) times .*gradient_accumulation_steps=(\d+) and max_steps=(\d+)", notice)

    def noise(batch_size):
        def event(sigma):
            return SelfComposedDpEvent(
                PoissonSampledDpEvent(batch_size / 640, GaussianDpEvent(sigma)), 640 // batch_size
            )

        bracket = ExplicitBracketInterval(0.5, 2)
        sigma = calibrate_dp_mechanism(
            lambda: PLDAccountant(value_discretization_interval=0.01), event, 2, 1e-5, bracket, tol=0.01
        )
        return sigma / batch_size**0.5

    ratio, times, steps = map(float, advice_at(2).groups())
    assert times * steps == 320
    assert ratio == pytest.approx(noise(2) / noise(2 * int(times)), abs=0.15)
    assert not advice_at(16)
    assert not advice_at(2, bands=3)


def test_a_run_resumes_under_its_saved_plan_and_no_other(tmp_path, monkeypatch):
    whole = budgeted(tmp_path / "whole")
    whole.train()
    budgeted(tmp_path / "run", callbacks=[StopAt(1)]).train()
    shutil.copytree(tmp_path / "run" / "checkpoint-1", bare := tmp_path / "bare" / "checkpoint-1")
    (bare / "trainer_plan.json").unlink()

    monkeypatch.setattr(_designing, "design", lambda *_, **__: pytest.fail("It designed again."))
    for options, message in [
        ({"epsilon": 4}, "epsilon 3 at delta 1e-05, not epsilon 4"),
        ({"arguments": SHORT | {"max_steps": 4}}, "3 steps, not 4 steps"),
        ({"train_dataset": sentences(19)}, "from 18 records, not .* from 19"),
    ]:
        with pytest.raises(NoiseplanError, match=message):
            budgeted(tmp_path / "run", **options).train(True)
    with pytest.raises(NoiseplanError, match=r"holds no trainer_plan\.json"):
        budgeted(bare.parent).train(True)

    assert budgeted(tmp_path / "run").plan == whole.plan
    (resumed := budgeted(tmp_path / "elsewhere")).train(tmp_path / "run" / "checkpoint-1")
    assert flat(resumed.model) == pytest.approx(flat(whole.model), abs=1e-6)
    resumed.save_model(tmp_path / "model")
    assert npl.Plan.load(tmp_path / "model" / "trainer_plan.json") == resumed.plan == whole.plan


def test_a_plan_of_the_users_in_the_folder_is_kept(tmp_path):
    (own := tmp_path / "plan.json").write_text("an earlier run's plan")
    (trainer := budgeted(tmp_path)).train()
    trainer.save_model()
    assert own.read_text() == "an earlier run's plan"
    assert npl.Plan.load(tmp_path / "trainer_plan.json") == trainer.plan


def test_a_new_start_with_other_settings_is_told_that_the_budgets_add_up(tmp_path, capsys):
    budgeted(tmp_path).train()
    assert capsys.readouterr().err.count("the training loss is left out") == 1
    with pytest.warns(UserWarning, match="the two budgets add up"):
        budgeted(tmp_path, epsilon=4).train()


def test_designing_leaves_the_run_as_it_is_under_that_plan_given(tmp_path):
    arguments = SHORT | {"warmup_steps": 1}
    designed, made, compiled = (
        budgeted(tmp_path / str(number), arguments, scale_lr=True, **model)
        for number, model in enumerate(
            [
                {},
                {"model": None, "model_init": lambda: language_model()},
                {"model": torch.compile(language_model(), backend="eager")},
            ]
        )
    )
    assert designed.plan == made.plan == compiled.plan
    (given := trainer_for(made.plan, tmp_path, arguments=arguments, scale_lr=True)).train()
    assert np.abs(flat(given.model) - flat(language_model())).max() > 1e-3
    for trainer in (designed, made):
        trainer.train()
        assert flat(trainer.model) == pytest.approx(flat(given.model), abs=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs a budget"),
        ({"delta": 1e-5}, "needs a budget"),
        ({"epsilon": 3}, "needs a delta too"),
        ({"epsilon": 3, "delta": 2}, "delta"),
        ({"epsilon": 3, "delta": 1e-5, "plan": named_plan("any")}, "Give plan=, or else"),
        ({"epsilon": 3, "delta": 1e-5, "arguments": {"num_train_epochs": 0}}, "num_train_epochs must be"),
    ],
)
def test_a_wrong_request_is_refused_at_once(options, message, tmp_path):
    with pytest.raises(NoiseplanError, match=message):
        trainer_for(folder=tmp_path, **{"plan": None} | options)
