"""Design a plan for a Fashion-MNIST network, train with it at epsilon 2, and compare with uniform noise.

    python examples/fashion_mnist.py [--data FOLDER] [--sampling poisson|fixed]

Fashion-MNIST is by Xiao, Rasul and Vollgraf (Zalando Research, MIT licence). If the folder lacks its
four files, they are downloaded into it and checked.
"""

import argparse
import gzip
import hashlib
import sys
import time
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import noiseplan as npl
from noiseplan.integrations.opacus import make_private

SOURCE = "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion"
DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")  # From the package dataset-fashion-mnist.
SHA256 = {  # Of the unpacked files, so that any packaging of them passes.
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
}
PRIVATE_RECORDS, STEPS = 50_000, 600
# Each sampling, with the learning rate that suits uniform noise under it.
SETTINGS = {"poisson": (npl.Poisson, 0.51), "fixed": (npl.FixedOrder, 0.11)}


def read(folder: Path, name: str, header: int) -> torch.Tensor:
    path = folder / f"{name}.gz"
    try:
        packed = path.read_bytes() if path.exists() else urlopen(f"{SOURCE}/{path.name}", timeout=60).read()
        content = gzip.decompress(packed)
    except (OSError, EOFError) as error:
        sys.exit(f"Cannot read or download {path} ({error}). Pass --data with a folder that has it.")
    if hashlib.sha256(content).hexdigest() != SHA256[name]:
        sys.exit(
            f"{path.name} does not have Fashion-MNIST's checksum. Remove any copy in {folder} and try again."
        )
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".part").write_bytes(packed)
        path.with_suffix(".part").replace(path)
    return torch.tensor(np.frombuffer(content, np.uint8, offset=header))


def load(folder: Path) -> tuple[TensorDataset, TensorDataset, TensorDataset]:
    """Private, public and test records, pooled to 14 by 14. Only the public ones set the standardisation."""
    splits = "train", "t10k"
    pixels = torch.cat([read(folder, f"{split}-images-idx3-ubyte", 16) for split in splits])
    labels = torch.cat([read(folder, f"{split}-labels-idx1-ubyte", 8) for split in splits]).long()
    pixels = nn.functional.avg_pool2d(pixels.reshape(-1, 28, 28) / 255, 2).flatten(1)
    private, public, test = slice(PRIVATE_RECORDS), slice(PRIVATE_RECORDS, 60_000), slice(60_000, None)
    pixels = (pixels - pixels[public].mean(0)) / (pixels[public].std(0) + 1e-6)
    return tuple(TensorDataset(pixels[part], labels[part]) for part in (private, public, test))


def build(rate: float) -> tuple[nn.Module, torch.optim.SGD, torch.optim.lr_scheduler.LambdaLR]:
    torch.manual_seed(0)  # Sets the weights. Training noise ignores it.
    model = nn.Sequential(nn.Linear(196, 48), nn.Tanh(), nn.Linear(48, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=rate, momentum=0.9)
    return (
        model,
        optimizer,
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, 4 - 4 * step / STEPS)),
    )


def accuracy_with(plan: npl.Plan, rate: float, private: TensorDataset, test: TensorDataset) -> float:
    model, optimizer, scheduler = build(rate)
    model, optimizer, loader = make_private(plan, model, optimizer, private, scale_lr=True)
    for inputs, targets in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        scheduler.step()
    pixels, labels = test.tensors
    with torch.no_grad():
        return (model(pixels).argmax(1) == labels).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    usual = DEBIAN_FOLDER if DEBIAN_FOLDER.exists() else Path.home() / ".cache" / "fashion-mnist"
    parser.add_argument("--data", type=Path, default=usual, help="default: %(default)s")
    parser.add_argument("--sampling", choices=SETTINGS, default="poisson")
    arguments = parser.parse_args()
    private, public, test = load(arguments.data)

    kind, rate = SETTINGS[arguments.sampling]
    model, optimizer, scheduler = build(rate)
    recipe = npl.Recipe(
        model,
        nn.CrossEntropyLoss(),
        optimizer,
        scheduler,
        public_data=public,
        steps=STEPS,
        clip=1.0,
        sampling=kind(batch_size=500, records=PRIVATE_RECORDS),
    )
    budget, start = npl.Budget(epsilon=2, delta=1e-5), time.perf_counter()
    plan = npl.design(recipe, budget, progress=True)
    print(f"Designed in {time.perf_counter() - start:.0f} s. {plan.notes.verdict}")
    for name, each in ("plan", plan), ("uniform", npl.design(recipe, budget, "uniform")):
        accuracy = accuracy_with(each, rate, private, test)
        print(f"{name:8} test accuracy {accuracy:.2%} at epsilon {each.epsilon:.3f}, delta {each.delta:g}")


if __name__ == "__main__":
    main()
