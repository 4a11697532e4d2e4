"""Hugging Face's Conv1D in uses that GPT-2 does not make of it."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset
from transformers.pytorch_utils import Conv1D

from noiseplan.integrations.opacus import make_private
from noiseplan.privacy.sampling import AnyBatches

from ..support.loops import Composed, plan_of, release


@pytest.mark.parametrize("biases", [1, 3])
def test_one_record_as_merged_rows_adds_its_clipped_gradient(biases):
    torch.manual_seed(0)
    original = Composed(lambda own, x: own.layer(x.view(-1, 4)).view(len(x), -1), layer=Conv1D(3, 4))
    original.layer.bias, record = nn.Parameter(torch.randn(biases)), torch.randn(1, 5, 4)
    plan, found = plan_of(AnyBatches(batch_size=1), 1, sigma=0.2, clip=0.01), []
    for weight in (1, 0):  # The same seed gives the same noise.
        model = copy.deepcopy(original)
        optimizer, dataset = torch.optim.SGD(model.parameters(), 0.0), TensorDataset(record)
        model, optimizer, loader = make_private(plan, model, optimizer, dataset, insecure_seed=0)
        for [batch] in loader:
            (weight * model(batch).square().mean()).backward()
            optimizer.step()
        found.append(release(model, plan))
    gradients = torch.autograd.grad(original(record).square().mean(), list(original.parameters()))
    gradient = torch.cat([each.flatten() for each in gradients])
    added = found[0] - found[1]
    np.testing.assert_allclose(added / np.linalg.norm(added), gradient / gradient.norm(), atol=1e-4)
