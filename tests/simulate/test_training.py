"""The simulated noiseless run against real torch.optim, with gradients clipped one record at a time."""

import types

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import noiseplan as npl
from noiseplan.allocate.response import Candidate, Noise, Paths
from noiseplan.privacy.strategy import Strategy
from noiseplan.simulate.adjoint import Run
from noiseplan.simulate.randomness import Path, PlannedNoise


def plain(kind, **settings):
    return lambda model: kind(model.parameters(), **settings)


def grouped(kind, **settings):
    return lambda model: kind(
        [
            {"params": model[2].parameters(), "lr": 0.01, "weight_decay": 0.3},
            {"params": model[0].parameters()},
        ],
        **settings,
    )


OPTIMIZERS = {
    "sgd": plain(optim.SGD, lr=0.3),
    "momentum": plain(optim.SGD, lr=0.1, momentum=0.9, dampening=0.3, weight_decay=0.05),
    "nesterov": plain(optim.SGD, lr=0.1, momentum=0.8, nesterov=True, maximize=True),
    "adam": plain(optim.Adam, lr=0.05, betas=(0.8, 0.9), weight_decay=0.1),
    "amsgrad": plain(optim.Adam, lr=0.05, betas=(0.5, 0.5), amsgrad=True),
    "adamw": plain(optim.AdamW, lr=0.05, weight_decay=0.5),
    "rmsprop": plain(optim.RMSprop, lr=0.01, weight_decay=0.1),
    "centered rmsprop": plain(optim.RMSprop, lr=0.01, alpha=0.9, momentum=0.5, centered=True),
    "sgd groups": grouped(optim.SGD, lr=0.2, momentum=0.5),
    "adamw groups": grouped(optim.AdamW, lr=0.05),
}
SCHEDULERS = {
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 12),
    "one cycle, which moves momentum too": lambda o: lr_scheduler.OneCycleLR(o, 0.3, total_steps=12),
    "warm-up from zero": lambda o: lr_scheduler.LambdaLR(o, lambda step: min(1, step / 4)),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)], [4]
    ),
}


def train_for_real(recipe, batches):
    trained = [
        value for group in recipe.optimizer.param_groups for value in group["params"] if value.requires_grad
    ]
    for inputs, targets in batches:
        totals = [torch.zeros_like(value) for value in trained]
        for record, target in zip(inputs, targets, strict=True):
            gradients = torch.autograd.grad(recipe.loss(recipe.model(record[None]), target[None]), trained)
            ratio = sum(gradient.square().sum() for gradient in gradients).sqrt() / recipe.clip
            for total, gradient in zip(totals, gradients, strict=True):
                total += gradient / ((1 + ratio**2).sqrt() if recipe.smooth_clip else max(1, ratio))
        for value, total in zip(trained, totals, strict=True):
            value.grad = total / len(inputs)
        recipe.optimizer.step()
        if recipe.scheduler:
            recipe.scheduler.step()
    return nn.utils.parameters_to_vector(trained).detach()


def check_against_torch(recipe, simulate, **options):
    with simulate(recipe, **options) as simulation:
        training = simulation.training
        paths = 1 + simulation.resources.maps_paths
        start, end = training.parameters(training.start(1))[0], Run(training, paths, lambda step: 0).final()
    expected = train_for_real(recipe, [training.batch(step) for step in range(recipe.steps)])
    assert (expected - start).norm() > 0.01
    torch.testing.assert_close(end, expected.expand(paths, -1), rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_fresh_and_with_earlier_state(name, make_recipe, simulate):
    recipe = make_recipe(optimizer=OPTIMIZERS[name], steps=6, smooth_clip=name == "adam")
    check_against_torch(recipe, simulate)
    check_against_torch(recipe, simulate)


def bound(model):
    model[0].forward = types.MethodType(lambda self, x: 2 * nn.Linear.forward(self, x.sin()), model[0])


def closed_over(model):
    forward = model[0].forward
    model[0].forward = lambda x: 2 * forward(x.sin())


def whole_model(model):
    model.forward = lambda x: model[2](model[0](x).sin())


def masked(model):
    mask = torch.rand(4, 5) < 0.5
    model[0].weight.register_hook(lambda gradient: gradient * mask)
    model[2].bias.register_hook(lambda gradient: None)


@pytest.mark.parametrize("patch", [bound, closed_over, whole_model, masked])
def test_a_patched_model_is_simulated_as_it_runs(patch, make_recipe, simulate):
    recipe = make_recipe(steps=6)
    patch(recipe.model)
    check_against_torch(recipe, simulate)


class Tokens(nn.Module):
    def __init__(self, tied):
        super().__init__()
        self.table, self.head = nn.Embedding(3, 4, padding_idx=1), nn.Linear(4, 3)
        if tied:
            self.head.weight = self.table.weight

    def forward(self, values):
        return self.head(self.table(values.abs().long().clamp(max=2)).mean(1))


@pytest.mark.parametrize(("tied", "still"), [(False, [0, 4, 5, 6, 7]), (True, [0])])
def test_noise_moves_neither_a_padding_row_nor_a_masked_entry(tied, still, make_recipe, simulate):
    recipe = make_recipe(Tokens(tied).double(), steps=3)
    recipe.model.table.weight.register_hook(lambda gradient: gradient * torch.arange(12).view(3, 4).bool())
    with simulate(recipe) as simulation:
        start = simulation.training.parameters(simulation.training.start(1))
        end = Run(simulation.training, 1, lambda step: torch.randn_like(start)).final()
    assert (end == start)[0].nonzero().flatten().tolist() == still


def test_a_hook_that_is_no_mask_is_refused(make_recipe):
    recipe = make_recipe()
    recipe.model[0].weight.register_hook(lambda gradient: 3 * gradient)
    with pytest.raises(npl.NoiseplanError, match="does more than zero"):
        npl.design(recipe, npl.Budget(rho=1))


@pytest.mark.parametrize("optimizer", ["sgd groups", "adamw groups"])
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_schedulers(scheduler, optimizer, make_recipe, simulate):
    check_against_torch(
        make_recipe(optimizer=OPTIMIZERS[optimizer], scheduler=SCHEDULERS[scheduler]), simulate
    )


def test_frozen_and_tied_parameters(make_recipe, simulate):
    model = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 3)).double()
    model[2].weight = model[0].weight
    model[4].bias.requires_grad_(False)
    check_against_torch(make_recipe(model), simulate)


@pytest.mark.parametrize("batch_size", [1, 5])
def test_a_traced_model_with_buffers_takes_batches_of_any_size(batch_size, make_recipe, simulate):
    model = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4).eval(), nn.GELU(), nn.Linear(4, 3)).double()
    recipe = make_recipe(model, steps=20)
    with simulate(recipe) as simulation:
        assert simulation.resources.maps_paths
    check_against_torch(recipe, simulate, batch_size=batch_size)


def test_few_public_records_stand_in_for_a_large_batch(make_recipe, simulate):
    recipe = make_recipe(records=20, sampling=npl.Poisson(batch_size=4096, records=10**6))
    check_against_torch(recipe, simulate)


def test_noise_is_divided_by_the_recipes_batch_not_the_designs(make_recipe, simulate):
    recipe = make_recipe(optimizer=OPTIMIZERS["sgd"], steps=1, sampling=npl.AnyBatches(batch_size=1000))
    with simulate(recipe, "tracking", batch_size=8) as simulation:
        [[gain]] = simulation.propagation(Noise(np.ones(1)), Paths(0, 1)).sensitivities
    assert gain == pytest.approx(39 * (0.3 * recipe.clip / 1000) ** 2)


def test_a_rate_factor_is_the_same_as_that_rate(make_recipe, simulate):
    candidates, errors = [Candidate(Noise(np.ones(12))).at_rate(rate) for rate in (1, 3)], []
    for rate in (0.01, 0.03):
        with simulate(make_recipe(optimizer=plain(optim.AdamW, lr=rate, weight_decay=1))) as simulation:
            errors.append(simulation.errors(candidates, Paths(0, 2)))
    assert errors[0][1] == pytest.approx(errors[1][0])
    assert errors[0][0] != pytest.approx(errors[1][0])


@pytest.mark.parametrize("steps", [12, 30], ids=["isolated", "traced"])
def test_dropout_is_simulated_and_its_masks_are_shared_with_the_noiseless_run(steps, make_recipe, simulate):
    ends = []
    for rate in (0.0, 0.5):
        torch.manual_seed(1)
        model = nn.Sequential(nn.Linear(5, 8), nn.Dropout(rate), nn.Linear(8, 3)).double().eval()
        with simulate(make_recipe(model, steps=steps), "tracking") as simulation:
            assert simulation.errors([Candidate(Noise(np.full(steps, 1e-9)))], Paths(0, 3)).max() < 1e-15
            ends.append(Run(simulation.training, 1, lambda step: 0).final())
    assert (ends[0] - ends[1]).norm() > 0.01


def test_simulated_noise_solves_the_strategy():
    rng, like, paths = np.random.default_rng(0), torch.zeros(5).double(), [Path(1, 0), Path(1, 1)]
    strategy, multipliers = Strategy.banded(rng.uniform(0.5, 1, (4, 11))), rng.uniform(1, 3, 11)
    white, correlated = (
        np.array([source(step).numpy().ravel() for step in range(11)])
        for source in (
            PlannedNoise(noise, paths, like) for noise in (Noise(np.ones(11)), Noise(multipliers, strategy))
        )
    )
    assert strategy.sparse() @ (correlated / multipliers[:, None]) == pytest.approx(white)
