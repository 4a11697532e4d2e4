"""The directions that public inputs give, against moments worked out directly."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import noiseplan as npl


def found(make_recipe, model, inputs):
    recipe = make_recipe(model, public_data=None, public_inputs=inputs)
    return recipe._problem().whitenable(0, npl.Options())


def assert_strongest(direction, patches, tolerance):
    """`patches` is (records, positions, inputs). The bias's input is 1."""
    rows = functional.pad(patches, (0, 1), value=1)
    rows = (rows / rows.norm(dim=(1, 2), keepdim=True)).flatten(0, 1)
    values, vectors = torch.linalg.eigh(rows.T @ rows / len(patches))
    assert direction.strength == pytest.approx(float(values[-1]), abs=tolerance)
    assert abs(float(torch.tensor(direction.vector) @ vectors[:, -1])) == pytest.approx(1, abs=tolerance)


def test_a_layer_after_a_trained_one_gets_no_direction(make_recipe):
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(5, 4), nn.ReLU(), nn.Linear(4, 3)), torch.rand(70, 5)
    first, last = found(make_recipe, model, inputs)
    assert_strongest(first.known[0], inputs[:, None], 1e-4)
    assert (len(first.known), last.known) == (1, ())


def test_a_head_on_frozen_layers_gets_one(make_recipe):
    model = nn.Sequential(nn.Linear(5, 4).requires_grad_(False), nn.ReLU(), nn.Linear(4, 3))
    (head,) = found(make_recipe, model, list(torch.rand(30, 5)))
    assert (head.name, head.width, len(head.known)) == ("2", 5, 1)


def test_a_convolution(make_recipe):
    torch.manual_seed(0)
    inputs = torch.rand(200, 2, 5, 5)
    (layer,) = found(make_recipe, nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten()), inputs)
    assert_strongest(layer.known[0], functional.unfold(inputs, 2).mT, 0.03)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        (torch.rand(3, 5), "at least 20"),
        (iter(torch.rand(30, 5)), "tensor, list or Dataset"),
        ({"x": torch.rand(30, 5)}, "tensor, list or Dataset"),
        (torch.rand(30, 6), "fails on a batch of the public inputs"),
        (torch.utils.data.TensorDataset(torch.rand(30, 5), torch.zeros(30)), "with no target"),
        (torch.rand(30, 5).index_fill(0, torch.tensor(7), torch.nan), "record 7 holds NaN"),
    ],
    ids=["few", "an iterator", "a dict", "too wide", "labelled", "nan"],
)
def test_bad_inputs_are_named(inputs, cause, make_recipe):
    with pytest.raises(npl.NoiseplanError, match=cause):
        found(make_recipe, nn.Linear(5, 3), inputs)


def test_a_dataset_of_inputs_alone_is_read_like_its_tensor(make_recipe):
    model, inputs = nn.Linear(5, 3), torch.rand(30, 5)
    dataset = torch.utils.data.TensorDataset(inputs)
    assert found(make_recipe, model, dataset) == found(make_recipe, model, inputs)
