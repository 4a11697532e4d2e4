import pytest
import torch
from torch import nn
from torch.nn import functional

from noiseplan.simulate.network.kernels import Replacing, kernels_for

POOLS = [
    nn.MaxPool2d(2, 1),
    nn.MaxPool2d(3, 2, padding=1, dilation=1, ceil_mode=True),
    lambda images: functional.max_pool2d(images, kernel_size=2),
    lambda images: functional.max_pool2d(input=images, kernel_size=2),
    lambda images: functional.max_pool2d(images[0], 2),
    lambda images: functional.max_pool2d(images, 2, return_indices=True)[0],
]


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("is_mapped", [False, True])
def test_values_gradients_and_layout_are_those_of_plain_pooling(pool, is_mapped):
    def flat(images):
        return pool(images).view(-1)

    generator = torch.Generator().manual_seed(0)
    # ReLU leaves ties, which must go the same way.
    images = torch.randn(2, 3, 5, 7, 6, generator=generator).relu().requires_grad_()
    expected = torch.stack([flat(each) for each in images])
    with Replacing(kernels_for(nn.Conv2d(1, 1, 1), images.device)):
        found = torch.vmap(flat)(images) if is_mapped else torch.stack([flat(each) for each in images])
    assert torch.equal(found, expected)
    assert torch.equal(*(torch.autograd.grad(each.sum(), images)[0] for each in (found, expected)))
