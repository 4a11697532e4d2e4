import random

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import noiseplan as npl

BUDGET = npl.Budget(rho=1)


class NeedsLoss(lr_scheduler.StepLR):
    def _initial_step(self):
        pass

    def step(self, loss):
        pass


def features(count=40, width=5):
    return torch.randn(count, width, dtype=torch.float64)


def with_nan():
    values = features()
    values[17, 2] = torch.nan
    return TensorDataset(values, torch.zeros(40).long())


REFUSED = {
    "BatchNorm": {"model": nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3).requires_grad_(False))},
    "running statistics": {"model": nn.Sequential(nn.Linear(5, 3), nn.InstanceNorm1d(3, track_running_stats=True))},
    "float16": {"model": nn.Linear(5, 3).half()},
    "lazy layer": {"model": nn.LazyLinear(3)},
    "'1.weight' belongs to a lazy": {"model": nn.Sequential(nn.Linear(5, 3), nn.LazyConv1d(3, 1)), "public_data": None},
    "meta device": {"model": nn.Linear(5, 3, device="meta")},
    "frozen": {"model": nn.Linear(5, 3).requires_grad_(False)},
    "LBFGS": {"optimizer": lambda model: optim.LBFGS(model.parameters())},
    "SparseAdam": {"optimizer": lambda model: optim.SparseAdam(model.parameters())},
    "not the model's": {"optimizer": lambda model: optim.SGD(nn.Linear(1, 1).parameters(), 0.1)},
    "zero at every step": {"optimizer": lambda model: optim.SGD(model.parameters(), 0.0)},
    "ReduceLROnPlateau depends on the data": {"scheduler": lr_scheduler.ReduceLROnPlateau},
    "NeedsLoss depends on the data": {"scheduler": lambda o: NeedsLoss(o, 1)},
    "another optimizer": {"scheduler": lambda o: lr_scheduler.StepLR(optim.SGD(nn.Linear(1, 1).parameters(), 0.1), 1)},
    "other rates each time": {"scheduler": lambda o: lr_scheduler.LambdaLR(o, lambda step: random.random())},
    "whole run": {"scheduler": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=5)},
    "learning rate is -0.2 at step 6": {"scheduler": lambda o: lr_scheduler.LambdaLR(o, lambda step: 5 - step)},
    "loss must be a function": {"loss": nn.CrossEntropyLoss},
    "steps must": {"steps": 0},
    "steps .* 1 to 1,000,000": {"steps": 10**9},
    "clip": {"clip": float("nan")},
    "sampling": {"sampling": "poisson"},
    "DataLoader": {"public_data": DataLoader(with_nan())},
    "at least 20": {"records": 19},
    "pair": {"public_data": TensorDataset(features())},
    "tokenise": {"public_data": [("text", 1)] * 30},
    "cannot be stacked": {"public_data": [(features(1, 5 + row % 2)[0], 1) for row in range(30)]},
    "record 17 holds NaN": {"public_data": with_nan()},
    "diverges even without noise": {"optimizer": lambda model: optim.SGD(model.parameters(), 1e6)},
    "diverges": {"optimizer": lambda model: optim.SGD(model.parameters(), 1e100, weight_decay=1e100)},
}  # fmt: skip


@pytest.mark.parametrize("cause", REFUSED)
def test_bad_recipes_are_refused_with_the_cause(cause, make_recipe):
    with pytest.raises(npl.NoiseplanError, match=cause):
        npl.design(make_recipe(**REFUSED[cause]), BUDGET)


def test_design_leaves_the_users_objects_and_generator_untouched(make_recipe):
    model = nn.Sequential(nn.Linear(5, 4), nn.Dropout(), nn.Linear(4, 3)).double().eval()
    recipe = make_recipe(
        model, lambda model: optim.Adam(model.parameters()), lambda o: lr_scheduler.StepLR(o, 3)
    )

    def everything():
        marks = [
            (layer.training, len(layer._forward_hooks), sorted(vars(layer))) for layer in model.modules()
        ]
        tensors = [(value.tolist(), value.grad, value.requires_grad) for value in model.parameters()]
        states = recipe.optimizer.state_dict(), recipe.scheduler.state_dict()
        return repr((marks, tensors, states, torch.get_rng_state().tolist()))

    before = everything()
    npl.design(recipe, BUDGET)
    assert everything() == before


def test_a_lazy_layer_may_get_its_shape_after_the_recipe_is_made(make_recipe):
    recipe = make_recipe(nn.LazyLinear(3, dtype=torch.float64))
    recipe.model(features())
    plain = make_recipe(nn.Linear(5, 3).double())
    plain.model.load_state_dict(recipe.model.state_dict())
    assert npl.design(recipe, BUDGET, "linearized") == npl.design(plain, BUDGET, "linearized")


def test_public_parts_are_disjoint_and_complete(make_recipe, simulate):
    recipe = make_recipe()
    with simulate(recipe) as simulation:
        data = simulation.data
    parts = [part[0][:, 0].tolist() for part in (data.training, data.objective, data.selection)]
    assert [len(part) for part in parts] == [84, 18, 18]
    assert sorted(np.concatenate(parts)) == sorted(recipe.public_data.tensors[0][:, 0].tolist())


def test_any_dataset_gives_the_plan_of_a_tensor_dataset(make_recipe):
    recipe = make_recipe()
    listed = make_recipe(
        public_data=[({"input": row.numpy()}, int(label)) for row, label in recipe.public_data]
    )
    assert npl.design(listed, BUDGET, "linearized") == npl.design(recipe, BUDGET, "linearized")


@pytest.mark.parametrize("method", ["uniform", "linearized"])
def test_the_plan_carries_the_clipping_and_the_reduction(method, make_recipe):
    def summed(outputs, targets):
        return nn.functional.cross_entropy(outputs, targets, reduction="sum")

    with torch.no_grad():
        plan = npl.design(make_recipe(loss=summed, smooth_clip=True), BUDGET, method)
    assert (plan.clip, plan.smooth_clip, plan.loss_reduction) == (0.7, True, "sum")
