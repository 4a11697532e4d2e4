"""The Fashion-MNIST recipes that the benchmarks share."""

import gzip
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import noiseplan as npl

FASHION = Path(os.environ.get("FASHION_MNIST_DIR", "/usr/share/datasets/fashion-mnist"))
PRIVATE_RECORDS = 50_000
DELTA = 1e-5
PLAIN = npl.Options(geometry=False)


@cache
def images(split: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Pixels in [0, 1], of shape (records, 1, 28, 28), and labels. `split` is "train" or "t10k"."""

    def read(kind: str, header: int) -> torch.Tensor:
        content = gzip.decompress((FASHION / f"{split}-{kind}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header))

    return read("images-idx3", 16).reshape(-1, 1, 28, 28) / 255, read("labels-idx1", 8).long()


@cache
def fashion(pooled: bool) -> dict[str, TensorDataset]:
    """The first 50,000 training records are private. The last 10,000 are public, and standardise all."""
    (pixels, labels), (test_pixels, test_labels) = images("train"), images("t10k")
    if pooled:
        pixels, test_pixels = (nn.functional.avg_pool2d(part, 2).flatten(1) for part in (pixels, test_pixels))
    spread, mean = torch.std_mean(pixels[PRIVATE_RECORDS:], dim=0 if pooled else None)
    pixels, test_pixels = ((part - mean) / (spread + 1e-6) for part in (pixels, test_pixels))
    return {
        "private": TensorDataset(pixels[:PRIVATE_RECORDS], labels[:PRIVATE_RECORDS]),
        "public": TensorDataset(pixels[PRIVATE_RECORDS:], labels[PRIVATE_RECORDS:]),
        "test": TensorDataset(test_pixels, test_labels),
    }


@cache
def unscaled() -> dict[str, TensorDataset]:
    """Pooled pixels in [0, 1]. The last 10,000 training records are public."""
    train, test = (
        TensorDataset(nn.functional.avg_pool2d(pixels, 2).flatten(1), labels)
        for pixels, labels in map(images, ("train", "t10k"))
    )
    private, public = TensorDataset(*train[:PRIVATE_RECORDS]), TensorDataset(*train[PRIVATE_RECORDS:])
    return {"private": private, "public": public, "test": test}


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(196, 48), nn.Tanh(), nn.Linear(48, 10))


def cnn() -> nn.Module:
    """The tanh network of Papernot et al., with 26,010 parameters."""
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 8, stride=2, padding=2), nn.Tanh(), nn.MaxPool2d(2, 1)),
        *(nn.Conv2d(16, 32, 4, stride=2), nn.Tanh(), nn.MaxPool2d(2, 1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)),
    )


def flat_then_linear(steps: int) -> Callable[[int], float]:
    """The rate's factor: one, then straight down to zero over the last quarter."""
    return lambda step: min(1.0, 4 * (steps - step) / steps)


def recipe(
    network: Callable[[], nn.Module],
    sampling: npl.Poisson | npl.FixedOrder,
    rate: float,
    seed: int = 0,
    steps: int = 600,
) -> npl.Recipe:
    """Clip 1 and SGD with momentum 0.9, for `mlp` on pooled pixels or `cnn` on whole images."""
    torch.manual_seed(seed)
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=rate, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, flat_then_linear(steps))
    public = fashion(pooled=network is mlp)["public"]
    return npl.Recipe(
        model,
        nn.CrossEntropyLoss(),
        optimizer,
        scheduler,
        public_data=public,
        steps=steps,
        clip=1.0,
        sampling=sampling,
    )
