"""One step's clipped sum, from training and from plain torch on one record at a time."""

import secrets
from unittest.mock import patch

import torch
from torch.utils.data import default_collate

from noiseplan.integrations.opacus import make_private
from noiseplan.privacy.sampling import Poisson
from noiseplan.training.noise.stream import NoiseStream

from .plans import plan_of


def trained(model):
    return [p for p in model.parameters() if p.requires_grad]


def everyone(records, clip, steps=1, **options):
    """A plan whose every batch is the whole dataset, whose size is private."""
    return plan_of(Poisson(batch_size=records, records=records), steps, clip=clip, **options)


def without_noise():
    return patch.object(NoiseStream, "add", lambda *_: None)


def released(model, plan):
    return torch.cat([p.grad.flatten() for p in trained(model)]).double() * plan.sampling.batch_size


def by_training(model, data, loss, clip, plan=None, **options):
    """`loss(model, batch)` is the hand-written loop's. The weights stay. Returns the last step's sum."""
    plan = plan or everyone(len(data), clip)
    private, optimizer, loader = make_private(
        plan,
        model,
        torch.optim.SGD(trained(model), 0),
        data,
        **{"insecure_seed": secrets.randbits(64)} | options,
    )
    try:
        with without_noise():
            for batch in loader:
                optimizer.zero_grad()
                loss(private, batch).backward()
                optimizer.step()
        return released(model, plan)
    finally:
        private.to_standard_module().zero_grad()


def own_gradients(model, batches, loss):
    found = (torch.autograd.grad(loss(model, x), trained(model), materialize_grads=True) for x in batches)
    return torch.stack([torch.cat([part.detach().flatten() for part in parts]) for parts in found]).double()


def clipped(gradients, clip):
    return (gradients / (gradients.norm(dim=1, keepdim=True) / clip).clamp(min=1)).sum(0)


def error(model, data, loss, alone=None, **options):
    """In clips, at a clip that cuts about half of the records. `alone` is the loss for the plain loop."""
    collate = options.get("collate_fn", default_collate)
    gradients = own_gradients(model, (collate([record]) for record in data), alone or loss)
    clip = float(gradients.norm(dim=1).mean())
    assert clip > 0
    return float((by_training(model, data, loss, clip, **options) - clipped(gradients, clip)).norm()) / clip
