from dataclasses import replace
from functools import partial

import pytest
from torch.optim import lr_scheduler as schedulers

import noiseplan as npl
from noiseplan.descriptions.problem import problem_of

SAMPLING = npl.FixedOrder(batch_size=100, records=1_050)
IN_EPOCHS = {"public_data": None, "steps": None, "epochs": 3, "sampling": SAMPLING}
HALVED = npl.Poisson(batch_size=50, records=1_050)


@pytest.mark.parametrize(
    ("changes", "length"),
    [
        ({}, (30, 3)),
        ({"clip": 2.0}, (30, 3)),
        ({"epochs": 5}, (50, 5)),
        ({"sampling": HALVED}, (63, 3)),
        ({"sampling": HALVED, "epochs": None}, (30, None)),
        ({"steps": 7}, (7, None)),
    ],
)
def test_steps_follow_epochs_through_replace(make_recipe, changes, length):
    recipe = replace(replace(make_recipe(**IN_EPOCHS), **changes))
    assert (recipe.steps, recipe.epochs) == length


def test_epochs_can_replace_steps(make_recipe):
    assert replace(make_recipe(sampling=SAMPLING), epochs=4).steps == 40


@pytest.mark.parametrize(
    ("cause", "settings"),
    [
        ("not both", {"steps": 30}),
        ("steps= or as epochs=.$", {"epochs": None}),
        ("epochs must", {"epochs": 1.5}),
        ("steps .* 1 to 1,000,000", {"epochs": 10**6}),
        ("AnyBatches has no count", {"sampling": npl.AnyBatches(batch_size=5)}),
        ("scheduler_interval must", {"scheduler_interval": "batch"}),
    ],
)
def test_a_bad_length_is_refused(make_recipe, cause, settings):
    with pytest.raises(npl.NoiseplanError, match=cause):
        make_recipe(**IN_EPOCHS | settings)


@pytest.mark.parametrize("length", [{}, {"epochs": None, "steps": 25}])
@pytest.mark.parametrize(
    "scheduler",
    [partial(schedulers.CosineAnnealingLR, T_max=3), partial(schedulers.OneCycleLR, max_lr=1, total_steps=3)],
)
def test_a_scheduler_for_epochs_is_read_as_a_loop_steps_it(make_recipe, scheduler, length):
    recipe = make_recipe(scheduler=scheduler, scheduler_interval="epoch", **IN_EPOCHS | length)
    [group], seen = problem_of(recipe).unsimulated.groups, []
    [settings] = recipe.optimizer.param_groups
    for _ in range(3):
        for _ in range(10):
            seen.append((settings["lr"], settings["momentum"]))
            recipe.optimizer.step()
        recipe.scheduler.step()
    assert list(zip(group.rate, group.momentum, strict=True)) == seen[: recipe.steps]


def test_the_remedy_for_a_collapsed_rate_works(make_recipe):
    recipe = make_recipe(scheduler=partial(schedulers.StepLR, step_size=1, gamma=0.5), **IN_EPOCHS)
    with pytest.warns(UserWarning, match='scheduler_interval="epoch"'):
        npl.design(recipe, npl.Budget(rho=1), "uniform")
    plan = npl.design(replace(recipe, scheduler_interval="epoch"), npl.Budget(rho=1), "uniform")
    assert plan.steps == 30
    assert "collapses" not in plan.notes.verdict
