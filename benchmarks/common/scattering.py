"""Tramer and Boneh's recipe: a linear classifier on scattering features of Fashion-MNIST."""

from functools import cache

import torch
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks.common.recipes import images
from benchmarks.common.results import FOLDER


@cache
def features(split: str) -> TensorDataset:
    """Each record is transformed and normalised by itself, so this costs no privacy."""
    path, (pixels, labels) = FOLDER / f"scattering-{split}.pt", images(split)
    if not path.exists():
        from kymatio.scattering2d.frontend.torch_frontend import ScatteringTorch2D

        transform = ScatteringTorch2D(J=2, shape=(28, 28))
        parts = [
            nn.functional.group_norm(transform(part).squeeze(1), 27).flatten(1) for part in pixels.split(50)
        ]
        FOLDER.mkdir(parents=True, exist_ok=True)
        torch.save(torch.cat(parts), path.with_suffix(".draft"))
        path.with_suffix(".draft").replace(path)
    return TensorDataset(torch.load(path), labels)
