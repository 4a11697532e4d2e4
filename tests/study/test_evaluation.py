import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.utils.data import TensorDataset

from noiseplan.allocate.response import Candidate, Noise, Paths
from noiseplan.simulate.randomness import WhiteNoise


def trained_plainly(recipe, records, noise, rate):
    model = copy.deepcopy(recipe.model)
    optimizer = torch.optim.SGD(model.parameters(), 0.2 * rate, momentum=0.5)
    for step in range(recipe.steps):
        total = recipe.clip * noise(step)
        for inputs, target in zip(*records, strict=True):
            parts = torch.autograd.grad(recipe.loss(model(inputs), target), model.parameters())
            gradient = parameters_to_vector(parts)
            total = total + gradient * min(1, recipe.clip / gradient.norm())
        sizes = [parameter.numel() for parameter in model.parameters()]
        for parameter, part in zip(model.parameters(), (total / len(records[1])).split(sizes), strict=True):
            parameter.grad = part.view_as(parameter)
        optimizer.step()
    return model.requires_grad_(False)


def test_every_measure_matches_a_plain_training_loop(make_recipe, simulate):
    import noiseplan as npl

    recipe = make_recipe(records=20, steps=4, sampling=npl.AnyBatches(batch_size=14))
    features = torch.randn(60, 5, dtype=torch.float64)
    labels = features[:, :3].argmax(1)
    noises, rates = [Noise(np.array([1.0, 2, 3, 4])), Noise(np.full(4, 2.0))], (1.0, 3.0)
    candidates = [Candidate(noise).at_rate(rate) for noise, rate in zip(noises, rates, strict=True)]
    with simulate(recipe) as simulation:
        found = simulation.evaluate(candidates, Paths(5, 2), (features, labels))
        white = WhiteNoise(simulation._mirrored(Paths(5, 2)), simulation._like)
    for arm, noise in enumerate(noises):
        quiet, *models = (
            trained_plainly(recipe, simulation.data.training, added, rates[arm])
            for added in (
                lambda step: 0,
                lambda step, noise=noise: noise.multipliers[step] * white(step)[0],
                lambda step, noise=noise: noise.multipliers[step] * white(step)[1],
            )
        )
        ends = [parameters_to_vector(model.parameters()) for model in (quiet, *models)]
        truth = {
            "tracking": [(end - ends[0]).square().sum() for end in ends[1:]],
            "loss": [recipe.loss(model(features), labels) for model in models],
            "accuracy": [(model(features).argmax(1) == labels).double().mean() for model in models],
        }
        for measure, values in truth.items():
            assert found[measure][arm].mean() == pytest.approx(np.mean(values), rel=1e-6)
        assert found["scaled_loss"][arm].mean() < found["loss"][arm].mean()


@pytest.mark.parametrize(
    ("loss", "targets", "accuracy"),
    [
        (nn.CrossEntropyLoss(), [0, 0, 1, 0], 0.75),
        (nn.CrossEntropyLoss(ignore_index=7), [0, 7, 0, 1], 2 / 3),
        (nn.CrossEntropyLoss(), [[0.9, 0.1]] * 4, 0.5),
        (nn.NLLLoss(), [0, 1, 1, 0], 0.5),
        (nn.BCEWithLogitsLoss(), [[1.0, 0.0]] * 3 + [[0.0, 0.0]], 0.625),
        (nn.MSELoss(), [[1.0, 0.0]] * 4, None),
    ],
)
def test_accuracy_follows_the_kind_of_loss(make_recipe, simulate, loss, targets, accuracy):
    model = nn.Linear(2, 2, bias=False)
    nn.init.eye_(model.weight)
    records = torch.tensor([[1.0, -1], [1, -1], [-1, 1], [-1, 1]]), torch.tensor(targets)
    public = TensorDataset(records[0].repeat(5, 1), torch.stack([records[1][0]] * 20))
    with simulate(make_recipe(model, loss=loss, public_data=public)) as simulation:
        found = simulation._loss(records).measures(simulation._like[None], scaling=False)
    assert (float(found["accuracy"].mean()) if "accuracy" in found else None) == pytest.approx(accuracy)
