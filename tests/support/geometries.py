"""Hand-made geometries, and a view of what a step releases under one."""

from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

from noiseplan.geometry.whitening import Whitening
from noiseplan.privacy.budget import Budget
from noiseplan.privacy.geometry import Direction, Geometry, ShapedLayer
from noiseplan.privacy.plan import Plan

from .loops import SAMPLINGS
from .plans import plan_of


def whitenable(model):
    """Each such layer's trained parameters: its weight, and then any bias."""
    holders = [p for layer in model.modules() for p in layer.parameters(recurse=False)]
    found = []
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d) and layer.weight.requires_grad:
            own = [p for p in (layer.weight, layer.bias) if p is not None and p.requires_grad]
            found += [own] if sum(p is other for p in own for other in holders) == len(own) else []
    return found


def geometry_for(model, probes=(None,), shares=(0.5, 0.0, 0.3), refreshes=(1, 3)):
    """Every layer starts with one known direction. They take turns at `probes`, where None is all of them."""
    layers = []
    for place, parameters in enumerate(whitenable(model)):
        width, count = sum(p[0].numel() for p in parameters), probes[place % len(probes)]
        known = Direction(strength=0.6, vector=np.resize([width**-0.5, -(width**-0.5)], width).tolist())
        count = width if count is None else min(count, width)
        layers.append(ShapedLayer(place=place, name=str(place), width=width, probes=count, known=[known]))
    return Geometry(layers=layers, shares=shares, refreshes=refreshes, damping=0.5, decay=0.9)


@cache
def quiet_plan(sampling, bands, geometry, **options):
    """Five steps, with so little noise that a handful of records shows a direction."""
    plain = plan_of(sampling, 5, bands)
    return Plan(
        plain.noise_multipliers / (20 if sampling.is_amplified else 100),
        sampling=sampling,
        budget=Budget(epsilon=1e6, delta=1e-5),
        notes=plain.notes,
        correlation=plain.correlation,
        geometry=geometry,
        **{"clip": 0.7} | options,
    )


def learning_plan(name):
    """For `support.classifier`: a sketch of its first layer, and its second layer's whole moment."""
    model = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 3))
    return quiet_plan(*SAMPLINGS[name], geometry_for(model, (2, None), (0.5, 0.4, 0.3, 0.3), (1, 4)))


@contextmanager
def whole_releases(plan):
    """Fills a list with each step's noisy sums before any post-processing: its gradient and its moments."""
    seen, restore, learn = [], Whitening.restore, Whitening.learn

    def restoring(whitening, release, *args):
        seen.append([torch.cat(list(release), 1)[0].double().numpy() * plan.sampling.batch_size])
        restore(whitening, release, *args)

    def learning(whitening, step, moments, *args):
        seen[-1].append(moments[0].double().numpy() * plan.sampling.batch_size * plan.clip)
        learn(whitening, step, moments, *args)

    with patch.object(Whitening, "restore", restoring), patch.object(Whitening, "learn", learning):
        yield seen
