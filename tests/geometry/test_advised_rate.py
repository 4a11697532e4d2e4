"""A run at `plan.learning_rate` measures its inputs' size, privately, and trains as if it were 1."""

import copy
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from noiseplan import Budget, FixedOrder, NoiseplanError
from noiseplan.geometry import input_scale
from noiseplan.geometry.input_scale import VOTES, InputScale
from noiseplan.integrations.opacus import make_private
from noiseplan.training import make_private as _make_private
from noiseplan.training.clipping import Clipper

from ..support import neighbours
from ..support.loops import flat, resealed, train_step
from ..support.neighbours import SAMPLINGS, TASKS, UNEVEN_TASKS, distances, holds, neighbour_plan, shaped_plan
from ..support.plans import plan_of

RATE, SAMPLING = 0.37, FixedOrder(batch_size=200, records=200)
QUIET = plan_of(SAMPLING, 4, sigma=0.01, budget=Budget(rho=1e6), learning_rate=RATE)


def run(size=1.0, plan=QUIET, rate=RATE, kind=torch.optim.SGD, seed=0, bias=True, **options):
    """Every record's inputs have the root mean square `size`."""
    torch.manual_seed(0)
    signs = torch.randn(200, 6, dtype=torch.float64).sign()
    model = nn.Sequential(nn.Linear(6, 4, bias), nn.ReLU(), nn.Linear(4, 2)).double()
    dataset = TensorDataset(size * signs, (signs[:, 0] > 0).long())
    optimizer = kind(model.parameters(), lr=rate, weight_decay=0.01)
    return make_private(plan, model, optimizer, dataset, insecure_seed=seed, **options)


def trained(model, optimizer, loader, steps=4):
    for _, batch in zip(range(steps), loader, strict=False):
        train_step(model, optimizer, batch)
    return flat(model)


def measured(optimizer):
    return optimizer.state_dict()["noiseplan"]["input_size"]


@pytest.mark.parametrize(("clipping", "bias"), [("flat", True), ("ghost", True), ("ghost", False)])
@pytest.mark.parametrize(("size", "found"), [(0, 1), (0.003, 0.003), (0.3, 0.3), (255, 255)])
def test_the_size_is_measured(size, found, clipping, bias):
    model, optimizer, loader = run(size, bias=bias, clipping=clipping, max_physical_batch_size=64)
    trained(model, optimizer, loader)
    assert measured(optimizer) == pytest.approx(found, rel=0.2)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
@pytest.mark.parametrize("clipping", ["flat", "ghost"])
def test_later_steps_are_those_of_a_plain_run_on_divided_inputs(clipping, kind):
    model, optimizer, loader = run(0.05, kind=kind, clipping=clipping)
    trained(model, optimizer, loader, 1)
    size, saved = measured(optimizer), copy.deepcopy(optimizer.state_dict())
    saved["noiseplan"].update(input_size=None, signature=None)
    plain = run(0.05 / size, replace(QUIET, learning_rate=None), kind=kind, clipping=clipping)
    plain[0].load_state_dict(model.state_dict())
    plain[1].load_state_dict(resealed(saved))
    next(plain[0].parameters()).detach().mul_(size)
    expected = trained(*plain)
    expected[:24] /= size
    assert trained(model, optimizer, loader) == pytest.approx(expected, rel=1e-9)


def test_large_inputs_shrink_a_random_start_but_not_a_trained_one():
    def outputs_after_a_step(model, optimizer, loader):
        trained(model, optimizer, loader, 1)
        return 255 * next(model.parameters()).norm(dim=1).square().mean().sqrt().item()

    still = replace(QUIET, learning_rate=1e-9)
    assert outputs_after_a_step(*run(255, still, 1e-9)) == pytest.approx(1, rel=0.2)
    with patch.object(input_scale, "looks_trained", lambda _: True):
        assert outputs_after_a_step(*run(255, still, 1e-9)) > 100


def test_the_optimizer_s_hooks_see_the_true_weight_under_any_default_device():
    model, optimizer, loader = run(0.01)
    weight, seen = next(model.parameters()), []
    optimizer.original_optimizer.register_step_post_hook(lambda *_: seen.append(weight.detach().clone()))
    with torch.device("meta"):
        trained(model, optimizer, loader)
    assert torch.equal(seen[-1], weight)
    assert [len(group["params"]) for group in optimizer.param_groups] == [4]


def test_the_advised_factor_follows_a_later_scheduler_and_a_checkpoint():
    expected = trained(*run(0.05))
    model, optimizer, loader = run(0.05, rate=1e-3, scale_lr="advised")
    optimizer.param_groups[0]["lr"] = 0.1
    trained(model, optimizer, loader, 2)
    resumed = run(0.05, rate=1e-5, scale_lr="advised")
    resumed[0].load_state_dict(model.state_dict())
    resumed[1].load_state_dict(optimizer.state_dict())
    assert trained(*resumed) == pytest.approx(expected, rel=1e-9)


def test_another_rate_measures_nothing():
    model, optimizer, loader = run(0.05, rate=0.4)
    assert np.array_equal(
        trained(model, optimizer, loader), trained(*run(0.05, replace(QUIET, learning_rate=None), 0.4))
    )
    assert measured(optimizer) is None


def test_advised_scales_any_rate():
    assert trained(*run(0.05, rate=1e-3, scale_lr="advised")) == pytest.approx(trained(*run(0.05)), rel=1e-9)


def test_a_warm_up_does_not_hide_the_advised_rate():
    def warming(parameters, **settings):
        optimizer = torch.optim.SGD(parameters, **settings)
        torch.optim.lr_scheduler.LinearLR(optimizer, 0.1)
        return optimizer

    model, optimizer, loader = run(0.05, kind=warming)
    trained(model, optimizer, loader, 1)
    assert measured(optimizer) == pytest.approx(0.05, rel=0.2)


@pytest.mark.parametrize("built", [{}, {"rate": 0.4}], ids=["alike", "at another rate"])
def test_a_resumed_run_keeps_the_size(built):
    model, optimizer, loader = run(0.05)
    trained(model, optimizer, loader, 2)
    saved, resumed = copy.deepcopy(optimizer.state_dict()), run(0.05, **built)
    resumed[0].load_state_dict(model.state_dict())
    resumed[1].load_state_dict(saved)
    assert trained(*resumed) == pytest.approx(trained(model, optimizer, loader), rel=1e-9)


def test_mistakes_are_named():
    with pytest.raises(NoiseplanError, match="needs a plan that advises"):
        run(plan=replace(QUIET, learning_rate=None), scale_lr="advised")
    with pytest.raises(NoiseplanError, match="cannot be 0"):
        run(rate=0, scale_lr="advised")
    with pytest.warns(UserWarning, match="already suits"):
        run(plan=replace(QUIET, lr_scale=2), scale_lr=True)


def test_votes_get_the_first_step_s_noise_and_noise_alone_changes_nothing():
    plan, votes = plan_of(SAMPLING, 4, 1, learning_rate=RATE), []
    learn = InputScale.learn
    with patch.object(InputScale, "learn", lambda self, *args: (votes.append(args[0]), learn(self, *args))):
        for seed in range(20):
            model, optimizer, loader = run(plan=plan, seed=seed)
            inputs, _ = next(iter(loader))
            (0 * model(inputs)).mean().backward()
            optimizer.step()
            assert measured(optimizer) == 1
    deviation = torch.stack(votes).square().mean().sqrt() * SAMPLING.batch_size
    assert deviation == pytest.approx(plan.noise_multipliers[0], rel=4 / (2 * 20 * VOTES) ** 0.5)


def clipped_sums(plan, *args, **options):
    """Each step's gradient, moments and votes as one vector. Both neighbours go on with the same size."""
    seen, summed = [], Clipper.clipped_sum

    def summing(*args):
        total = summed(*args)
        seen.append(total.double().cpu().numpy() * plan.sampling.batch_size)
        return total

    with (
        patch.object(_make_private, "is_advised", lambda *_: True),
        patch.object(InputScale, "planned", lambda block, weight, _: InputScale(block, weight, 0.5)),
        patch.object(InputScale, "learn", lambda self, *_: setattr(self, "size", 0.3)),
        patch.object(Clipper, "clipped_sum", summing),
    ):
        neighbours.releases(plan, *args, **options)
    assert seen[0][-VOTES:].any() or not seen[0].any()
    return np.array([np.pad(total, (0, len(seen[0]) - len(total))) for total in seen])


@pytest.mark.parametrize(
    ("sampling", "clipping", "precision"),
    list(zip(SAMPLINGS, ["ghost", "flat", "per-layer", "flat", "ghost"], neighbours.PRECISIONS, strict=True)),
)
def test_a_gradient_its_moments_and_its_vote_share_one_clip(sampling, clipping, precision):
    for name, task in (TASKS | UNEVEN_TASKS).items():
        plan = shaped_plan(sampling, task) if name in UNEVEN_TASKS else neighbour_plan(sampling)
        used, unused = distances(plan, task, clipped_sums, clipping=clipping, precision=precision)
        assert holds(plan, used, unused, 2e-3), name
        assert used.min() > 0.4, name


@pytest.mark.parametrize("clip", [1.0, 0.01])
def test_round_off_before_a_normalisation_is_not_magnified(clip):
    """The convolution's gradient on a flat image is round-off alone, which changes with the batch's size."""

    def build():
        torch.manual_seed(0)
        return nn.Sequential(
            nn.Conv2d(1, 4, 3), nn.GroupNorm(4, 4), nn.Tanh(), nn.Flatten(), nn.Linear(144, 2)
        )

    def loss(model, images, labels):
        return nn.functional.cross_entropy(model(images), labels)

    task = neighbours.Task(build, loss, *[(np.full((1, 8, 8), 0.37).tolist(), 0)] * 4)
    plan = replace(shaped_plan("poisson", task), clip=clip)
    assert holds(plan, *distances(plan, task, clipped_sums), 2e-3)


@pytest.mark.parametrize("precision", ["float32", "autocast-bfloat16"])
def test_a_vote_with_no_bias_keeps_the_clip_and_ignores_zero_padding(precision):
    """Such padding has no gradient, though the loss reads it."""

    def build():
        torch.manual_seed(0)
        words = torch.tensor([[0.0] * 5, [2.0] * 5, [0.0] * 5, [-3.0] * 5])
        return nn.Sequential(nn.Embedding.from_pretrained(words), nn.Linear(5, 4, bias=False))

    task = replace(UNEVEN_TASKS["short"], build=build, loss=lambda model, x, _: model(x).sum((1, 2)).mean())
    plan = neighbour_plan("poisson")
    used, unused = distances(plan, task, clipped_sums, precision=precision)
    assert holds(plan, used, unused, 2e-3)
    assert used.min() > 0.8
    short, padded = (
        clipped_sums(plan, each, 0, task.crowd, precision) for each in (task, replace(task, collate=None))
    )
    assert padded == pytest.approx(short, abs=1e-4)


def test_a_planted_fault_in_the_votes_is_caught(monkeypatch):
    votes = InputScale.votes
    monkeypatch.setattr(InputScale, "votes", lambda *args: 1.5 * votes(*args))
    plan = neighbour_plan("poisson")
    assert not holds(plan, *distances(plan, TASKS["ignored-labels"], clipped_sums), 0.02)
