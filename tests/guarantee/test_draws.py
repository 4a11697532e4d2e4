"""What a model, a dataset or a collate function draws from a global generator comes from the run's secret."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset, default_collate

from noiseplan.integrations.opacus import make_private
from noiseplan.privacy.sampling import FixedOrder, Poisson

from ..support.loops import Composed, flat, release, train_step
from ..support.plans import plan_of

PLAN = plan_of(FixedOrder(batch_size=2, records=2), 3)


def seed_everything():
    torch.manual_seed(0)
    np.random.seed(0)  # noqa: NPY002
    random.seed(0)


def draw():
    return torch.tensor([torch.rand((), dtype=torch.float64), np.random.rand(), random.random()])  # noqa: NPY002


def draw_in_a_model():
    """Each record has its own from torch. NumPy's and Python's are the same for all the records of a step."""
    return torch.rand(1, 3, dtype=torch.float64), torch.tensor([np.random.rand(), random.random()])  # noqa: NPY002


class Augmented:
    def __len__(self):
        return 2

    def __getitem__(self, _):
        return draw()


def collate(records):
    return default_collate(records), draw()


def draws_of_a_run(reseed=False, save=False, **options):
    """Draws from each library: by the dataset, collate_fn, the loop and the model."""
    seen = []
    seed_everything()
    model = Composed(lambda m, x: (m.layer(x), draw_in_a_model()), layer=nn.Linear(3, 1).double())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer, loader = make_private(
        PLAN, model, optimizer, Augmented(), collate_fn=collate, **options
    )
    for inputs, collated in loader:
        if save:
            optimizer.state_dict()
        seen += [*inputs, collated, draw()]
        if reseed:
            seed_everything()
        optimizer.zero_grad()
        outputs, (own, shared) = model(inputs)
        outputs.mean().backward()
        optimizer.step()
        seen += [own.flatten(), shared] if optimizer.updated else [own.flatten()]
    return torch.cat(seen).numpy()


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, {"reseed": True}, {"save": True}, {"max_physical_batch_size": 1}],
    ids=str,
)
def test_no_draw_repeats_within_a_run_or_between_seeded_scripts(options):
    draws = np.concatenate([draws_of_a_run(**options), draws_of_a_run(**options)])
    assert len(np.unique(draws)) == draws.size >= 90


def test_an_insecure_seed_repeats_every_draw_with_or_without_workers():
    draws = draws_of_a_run(insecure_seed=0)
    assert np.array_equal(draws, draws_of_a_run(insecure_seed=0, num_workers=2))
    assert not np.isin(draws, draws_of_a_run(insecure_seed=1)).any()


def test_the_scripts_own_stream_goes_on_and_tells_nothing_of_the_run():
    draws_of_a_run()
    after_the_run = draw()
    seed_everything()
    nn.Linear(3, 1)
    assert torch.equal(after_the_run, draw())


def test_a_known_seed_does_not_tell_which_way_one_more_record_moves_the_others_masks():
    plan = plan_of(Poisson(batch_size=200, records=200), 1, sigma=0.2, clip=1.0)

    def released():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Dropout(0.5), nn.Linear(2000, 1, bias=False))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
        model, optimizer, loader = make_private(plan, model, optimizer, TensorDataset(torch.ones(200, 2000)))
        for [inputs] in loader:
            model(inputs).mean().backward()
            optimizer.step()
        return release(model, plan)

    # Each of 200 masks adds a variance of 1 / (2 * 2000) to an entry, beside the noise's 0.04.
    assert np.var(released() - released()) / 2 == pytest.approx(0.04 + 0.05, rel=0.2)


@pytest.mark.parametrize("whole", [False, True])
def test_gradient_checkpointing_sees_the_same_masks_twice(whole):
    def trained(checkpointed):
        torch.manual_seed(0)
        body = nn.Sequential(nn.Linear(5, 30), nn.Dropout(0.5), nn.Linear(30, 3))
        inside = checkpointed and not whole
        model = Composed(
            lambda m, x: checkpoint(m.body, x, use_reentrant=False) if inside else m.body(x), body=body
        )
        data = TensorDataset(torch.randn(2, 5), torch.arange(2))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model, optimizer, loader = make_private(PLAN, model, optimizer, data, insecure_seed=0)
        call = (lambda x: checkpoint(model, x, use_reentrant=False)) if checkpointed and whole else model
        for batch in loader:
            train_step(call, optimizer, batch)
        return flat(model)

    assert trained(True) == pytest.approx(trained(False), abs=1e-6)
