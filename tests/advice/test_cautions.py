import warnings
from functools import partial

import pytest
from torch import nn
from torch.optim import lr_scheduler as schedulers

import noiseplan as npl

BUDGET = npl.Budget(rho=1)
AMPLE = {"public_data": None, "steps": 100, "sampling": npl.FixedOrder(batch_size=100, records=1_000)}
PER_EPOCH = partial(schedulers.StepLR, step_size=1, gamma=0.7)


def quiet_design(*arguments):
    with warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", "The recipe's learning rate")
        plan = npl.design(*arguments)
    assert "Warning" not in plan.notes.verdict.replace("Warning: The recipe's learning rate", "")


@pytest.mark.parametrize("method", ["auto", "uniform", "learning-rate"])
@pytest.mark.parametrize(
    ("scheduler", "last"), [(PER_EPOCH, 13), (partial(schedulers.MultiStepLR, milestones=[5, 8]), 8)]
)
def test_a_scheduler_for_epochs_is_warned_of(make_recipe, scheduler, last, method):
    with pytest.warns(UserWarning, match=f"collapses: after step {last} of 100") as caught:
        plan = npl.design(make_recipe(scheduler=scheduler, **AMPLE), BUDGET, method)
    assert [warning.filename for warning in caught] == [__file__]
    assert plan.notes.verdict.endswith(f"Warning: {caught[0].message}")


def test_the_warning_comes_before_any_simulation_and_names_the_model(make_recipe):
    class Untouchable(nn.Linear):
        def forward(self, inputs):
            raise SystemExit

    models = [make_recipe(Untouchable(5, 3), scheduler=each, steps=100) for each in (None, PER_EPOCH)]
    with pytest.raises(UserWarning, match="Model 2 of the list: The learning rate collapses"):
        quiet_design(models, BUDGET)


@pytest.mark.parametrize(
    "scheduler",
    [
        None,
        partial(schedulers.StepLR, step_size=10, gamma=0.7),
        partial(schedulers.MultiStepLR, milestones=[30, 60]),
        partial(schedulers.CosineAnnealingLR, T_max=100),
        partial(schedulers.CosineAnnealingWarmRestarts, T_0=10),
        partial(schedulers.OneCycleLR, max_lr=0.2, total_steps=100),
        partial(schedulers.LambdaLR, lr_lambda=lambda step: (step + 1) ** -0.5),
        partial(schedulers.LambdaLR, lr_lambda=lambda step: float(step > 60)),
    ],
)
def test_usual_schedules_pass(make_recipe, scheduler):
    quiet_design(make_recipe(scheduler=scheduler, **AMPLE), BUDGET)


@pytest.mark.parametrize(("features", "limit"), [(3, 2), (99, 10), (9_999, 30)])
def test_hopeless_noise_is_warned_of(make_recipe, features, limit):
    """One step moves a parameter by `batch` clips at most, and by sigma = sqrt(2 / rho) clips of noise."""
    recipe = make_recipe(nn.Linear(features, 1), public_data=None, steps=1)
    batch = recipe.sampling.batch_size
    below, above = (npl.Budget(rho=2 * (share * limit / batch) ** 2) for share in (0.45, 1.1))
    with pytest.warns(UserWarning, match="little or nothing will be learned") as caught:
        plan = npl.design(recipe, below)
    assert plan.notes.verdict.endswith(f"Warning: {caught[0].message}")
    quiet_design(recipe, above)


def test_a_linear_model_has_no_rate_to_warn_of():
    quiet_design(npl.Linear([0.5] * 50), npl.Budget(rho=1e-9))
