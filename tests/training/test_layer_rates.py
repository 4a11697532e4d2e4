"""A run at a plan's rates by layer is the run of an optimizer that has a group for each."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR
from torch.utils.data import TensorDataset

from noiseplan import Budget, FixedOrder, NoiseplanError
from noiseplan.integrations.opacus import make_private
from noiseplan.privacy.notes import LayerRate
from noiseplan.training.batches.signature import Signature
from noiseplan.training.noise.randomness import Randomness
from noiseplan.training.ranks import Ranks

from ..support.loops import flat, train_step
from ..support.plans import plan_of

RATE, DECAY, FACTORS = 0.02, 0.3, [1.0, 0.25, 8.0, 0.25]
PLAIN = plan_of(FixedOrder(batch_size=10, records=60), 6, sigma=0.1, budget=Budget(rho=1e6))
SCHEDULES = {
    "none": lambda optimizer: None,
    "warm-up": lambda optimizer: LambdaLR(optimizer, lambda step: step / 5),
    "one cycle": lambda optimizer: OneCycleLR(
        optimizer, [g["lr"] for g in optimizer.param_groups], total_steps=7
    ),
}


def layered(factors=FACTORS, sizes=(24, 4, 8, 2)):
    layers = (LayerRate(name="any", size=size, factor=x) for size, x in zip(sizes, factors, strict=True))
    return replace(PLAIN, learning_rate=RATE, layer_rates=tuple(layers))


def run(plan, groups, kind=torch.optim.AdamW, schedule="none", **options):
    """Each of `groups` is a rate, a weight decay, and the places of its parameters."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    inputs, own = 0.1 * torch.randn(60, 6, dtype=torch.float64), list(model.parameters())
    optimizer = kind(
        [{"params": [own[i] for i in places], "lr": a, "weight_decay": b} for a, b, places in groups]
    )
    dataset = TensorDataset(inputs, (inputs[:, 0] > 0).long())
    private = make_private(plan, model, optimizer, dataset, insecure_seed=0, **options)
    return *private, SCHEDULES[schedule](optimizer)


def trained(model, optimizer, loader, scheduler, steps=6):
    for _, batch in zip(range(steps), loader, strict=False):
        train_step(model, optimizer, batch)
        if scheduler:
            scheduler.step()
    return flat(model)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_it_survives_a_scheduler_a_resume_and_the_users_own_groups(kind, schedule):
    users = [(0.5, DECAY, [3, 1]), (0.007, 0.0, [0, 2])]
    by_hand = [(RATE * FACTORS[i], decay / FACTORS[i], [i]) for _, decay, places in users for i in places]
    expected = trained(*run(PLAIN, by_hand, kind, schedule))
    assert trained(*run(layered(), users, kind, schedule, scale_lr="advised")) == pytest.approx(
        expected, rel=1e-9
    )

    model, optimizer, _, scheduler = stopped = run(layered(), users, kind, schedule, scale_lr="advised")
    trained(*stopped, steps=2)
    assert [len(group["params"]) for group in optimizer.state_dict()["param_groups"]] == [2, 2]
    # Designed again on the trained weights, a plan has the same noise and other rates.
    resumed = run(layered([3.0] * 4), users, kind, schedule, scale_lr="advised")
    for new, old in [(resumed[0], model), (resumed[1], optimizer), (resumed[3], scheduler)][
        : 2 + bool(scheduler)
    ]:
        new.load_state_dict(copy.deepcopy(old.state_dict()))
    assert trained(*resumed) == pytest.approx(expected, rel=1e-9)


def test_they_apply_at_the_advised_rate_and_at_no_other():
    def weights(plan, rate, **options):
        return trained(*run(plan, [(rate, 0.0, range(4))], **options))

    assert weights(layered(), RATE) == pytest.approx(weights(layered(), 0.3, scale_lr="advised"), rel=1e-9)
    assert weights(layered(), 0.3) == pytest.approx(weights(PLAIN, 0.3), rel=1e-9)


def test_a_group_with_no_rate_stays_still():
    private = run(layered(), [(0.1, 0.0, [0, 1]), (0.0, 0.0, [2, 3])], scale_lr="advised")
    before = flat(private[0])
    assert (trained(*private) != before).tolist() == [True] * 28 + [False] * 10


@pytest.mark.parametrize(
    ("plan", "kind", "message"),
    [
        (layered(sizes=(24, 4, 2, 8)), torch.optim.SGD, "for other parameters"),
        (layered(), torch.optim.Adagrad, "for one SGD, Adam"),
    ],
)
def test_rates_for_another_model_or_optimizer_are_refused(plan, kind, message):
    with pytest.raises(NoiseplanError, match=message):
        run(plan, [(0.1, 0.0, range(4))], kind, scale_lr="advised")


def test_ranks_with_different_advice_are_refused(monkeypatch):
    def agree(plan):
        randomness = Randomness.create(secure=False, insecure_seed=0)
        Ranks(count=2).agree(randomness, plan, 60, [], lambda: Signature.of(range(60)), has_layer_rates=True)

    monkeypatch.setattr(Ranks, "gather", lambda _, own: [own, (own[0], (RATE, FACTORS), *own[2:])])
    agree(layered())
    with pytest.raises(NoiseplanError, match="advise different rates"):
        agree(layered([3.0] * 4))
