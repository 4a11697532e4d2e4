"""Loops and models that would leave the certificate stop before any update."""

import numpy as np
import pytest
import torch
from opacus import GradSampleModule
from opacus.optimizers import AdaClipDPOptimizer
from opacus.schedulers import ExponentialGradClip, ExponentialNoise
from opacus.utils.batch_memory_manager import BatchMemoryManager
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import ChainDataset, DataLoader, TensorDataset

from noiseplan.errors import NoiseplanError
from noiseplan.integrations.opacus import make_private

from ..support.loops import SAMPLINGS, Composed, classifier, flat, named_plan, train_step


@pytest.fixture(params=["fixed", "poisson-correlated"])
def run(request):
    return classifier(named_plan(request.param), insecure_seed=4)


def refused(model, optimizer, batch, match):
    before, position = flat(model), optimizer.steps_taken
    with pytest.raises(NoiseplanError, match=match):
        train_step(model, optimizer, batch)
    assert np.array_equal(flat(model), before)
    assert optimizer.steps_taken == position


def test_a_step_past_the_end(run):
    model, optimizer, loader = run
    for batch in loader:
        train_step(model, optimizer, batch)
    with pytest.warns(UserWarning, match="trains nothing"):
        assert (optimizer.steps_taken, len(loader), list(loader)) == (9, 0, [])
    with pytest.warns(UserWarning, match="to_standard_module"):
        refused(model, optimizer, batch, "budget is spent")


def test_a_batch_from_another_loader(run):
    model, optimizer, loader = run
    refused(model, optimizer, next(iter(DataLoader(loader.dataset, 4))), "came from elsewhere")


def test_a_batch_of_another_size_in_place_of_the_loaders(run):
    model, optimizer, loader = run
    inputs, targets = next(iter(loader))
    refused(model, optimizer, loader.dataset[:], "not from the loader's latest batch")
    refused(model, optimizer, (inputs[1:], targets[1:]), "not from the loader's latest batch")
    train_step(model, optimizer, (inputs, targets))
    assert optimizer.steps_taken == 1


def test_a_batch_used_twice(run):
    model, optimizer, loader = run
    batch = next(iter(loader))
    train_step(model, optimizer, batch)
    refused(model, optimizer, batch, "used already")


@pytest.mark.parametrize("prepare", [lambda x: x, torch.clone], ids=["as-loaded", "copied-once"])
def test_an_old_batch_in_place_of_the_new(prepare):
    model, optimizer, loader = classifier(named_plan("fixed-correlated"))
    batches = iter(loader)
    inputs, targets = next(batches)
    inputs = prepare(inputs)
    train_step(model, optimizer, (inputs, targets))
    next(batches)
    refused(model, optimizer, (inputs.view(4, 5), targets), "not from the loader's latest batch")


def test_a_skipped_batch_comes_back(run):
    model, optimizer, loader = run
    batches = iter(loader)
    skipped = next(batches)
    refused(model, optimizer, next(batches), "skipped")
    again = next(iter(loader))
    assert torch.equal(again[0], skipped[0])
    train_step(model, optimizer, again)
    assert optimizer.steps_taken == 1


def test_batches_accumulated_into_one_step():
    model, optimizer, loader = classifier(named_plan("fixed"))
    for _, (inputs, targets) in zip(range(2), loader, strict=False):
        cross_entropy(model(inputs), targets).backward()
    with pytest.raises(NoiseplanError, match="accumulated"):
        optimizer.step()


def test_an_iterator_that_replays_a_seen_batch(run):
    model, optimizer, loader = run
    old = iter(loader)
    next(old)
    for _, batch in zip(range(2), loader, strict=False):
        train_step(model, optimizer, batch)
    refused(model, optimizer, next(old), "outdated iterator")


def test_a_step_without_backward(run):
    _, optimizer, loader = run
    next(iter(loader))
    with pytest.raises(NoiseplanError, match="Call backward"):
        optimizer.step()


@pytest.mark.parametrize(
    "change",
    [
        lambda o: ExponentialNoise(o, gamma=0.95).step(),
        lambda o: ExponentialGradClip(o, gamma=0.95).step(),
        lambda o: setattr(o, "max_grad_norm", 2.0),
        lambda o: setattr(o, "noise_multiplier", 0.0),
        lambda o: setattr(o, "expected_batch_size", 5),
    ],
)
def test_another_clip_noise_or_divisor(run, change):
    with pytest.raises(NoiseplanError, match="The plan fixes"):
        change(run[1])


def test_opacuss_own_batch_splitting(run):
    _, optimizer, loader = run
    with pytest.raises(NoiseplanError, match="max_physical_batch_size"):
        optimizer.signal_skip_step()
    manager = BatchMemoryManager(data_loader=loader, max_physical_batch_size=2, optimizer=optimizer)
    with pytest.raises(NoiseplanError, match="max_physical_batch_size"), manager:
        pass


def test_a_parameter_unfrozen_later():
    model = nn.Sequential(nn.Linear(5, 5).requires_grad_(False), nn.Linear(5, 3))
    model, optimizer, loader = private(model, torch.randn(18, 5))
    model.requires_grad_(True)
    refused(model, optimizer, next(iter(loader)), "trained parameters changed")


def test_the_original_optimizer_never_sees_an_unclipped_gradient(run):
    model, optimizer, loader = run
    inputs, targets = next(iter(loader))
    before = flat(model)
    (cross_entropy(model(inputs), targets) + next(model.parameters()).sum()).backward()
    optimizer.original_optimizer.step()
    assert np.array_equal(flat(model), before)


def test_unscaling_by_hand(run):
    model, optimizer, loader = run
    inputs, targets = next(iter(loader))
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(cross_entropy(model(inputs), targets)).backward()
    scaler.unscale_(optimizer)
    with pytest.raises(NoiseplanError, match="unscale_"):
        scaler.step(optimizer)


def test_a_penalty_on_gradients(run):
    model, optimizer, loader = run
    inputs, _ = next(iter(loader))
    [slope] = torch.autograd.grad(model(inputs.requires_grad_()).sum(), inputs, create_graph=True)
    slope.square().mean().backward()
    with pytest.raises(NoiseplanError, match="create_graph"):
        optimizer.step()


def private(model, inputs, optimizer=None, name="fixed", **options):
    dataset = TensorDataset(inputs, torch.zeros(len(inputs), dtype=torch.long))
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    return make_private(named_plan(name), model, optimizer, dataset, **options)


def remembering(model, x):
    model.mean.lerp_(x.mean((0, 1)), 0.1)
    return model.layer(x).mean(1)


def test_a_forward_that_moves_a_buffer_is_refused():
    model = Composed(remembering, layer=nn.Linear(5, 5))
    model.register_buffer("mean", torch.zeros(5))
    private_model, optimizer, loader = private(model, torch.randn(18, 4, 5))
    refused(private_model, optimizer, next(iter(loader)), "buffer 'mean'")
    assert not model.mean.any()


@pytest.mark.parametrize(
    ("layer", "match"),
    [
        (nn.BatchNorm1d(5), "'1' .*BatchNorm"),
        (nn.BatchNorm1d(5).requires_grad_(False), "call eval"),
        (nn.BatchNorm1d(5, affine=False, track_running_stats=False).eval(), "either mode"),
        (nn.InstanceNorm1d(5, track_running_stats=True), "track_running_stats"),
        (nn.Embedding(5, 5, max_norm=1).requires_grad_(False), "max_norm"),
        (nn.Embedding(5, 5, scale_grad_by_freq=True), "scale_grad_by_freq"),
        (nn.LazyLinear(5), "no shape"),
        (nn.Linear(5, 5, dtype=torch.cfloat), "complex"),
        (GradSampleModule(nn.Linear(5, 5)), "already set up"),
    ],
)
def test_unsupported_layers(layer, match):
    with pytest.raises(NoiseplanError, match=match):
        private(nn.Sequential(nn.Linear(5, 5), layer), torch.randn(18, 5))


def adaptive(model):
    return AdaClipDPOptimizer(
        torch.optim.SGD(model.parameters(), lr=0.1),
        noise_multiplier=1,
        max_grad_norm=1,
        expected_batch_size=4,
        target_unclipped_quantile=0.5,
        clipbound_learning_rate=0.2,
        max_clipbound=10,
        min_clipbound=0.1,
        unclipped_num_std=1,
    )


@pytest.mark.parametrize(
    ("build", "match"),
    [
        (adaptive, "adaptive clipping"),
        (lambda m: torch.optim.LBFGS(m.parameters()), "LBFGS"),
        (lambda m: torch.optim.SGD([m.weight]), "'bias' requires a gradient"),
        (lambda m: torch.optim.SGD(nn.Linear(5, 3).parameters()), "not the model's"),
    ],
)
def test_unsupported_optimizers(build, match):
    model = nn.Linear(5, 3)
    with pytest.raises(NoiseplanError, match=match):
        private(model, torch.randn(18, 5), build(model))


@pytest.mark.parametrize(
    "options",
    [{"clipping": "adaptive"}, {"max_physical_batch_size": 0}, {"num_workers": -1}, {"noise_memory": 1.5}],
)
def test_a_refused_option_leaves_the_model_usable(options):
    model = nn.Linear(5, 3)
    with pytest.raises(NoiseplanError, match=next(iter(options))):
        private(model, torch.randn(18, 5), **options)
    model(torch.ones(1, 5)).sum().backward()
    assert model.weight.grad.eq(1).all()


@pytest.mark.parametrize("name", SAMPLINGS)
def test_a_dataset_of_the_wrong_size(name):
    sizes = {"any": [0, 3], "fixed": [17, 19], "poisson": [0, 9, 36]}[name.split("-")[0]]
    for records in sizes:
        with pytest.raises(NoiseplanError, match=f"has {records} records"):
            private(nn.Linear(5, 3), torch.randn(records, 5), name=name)


@pytest.mark.parametrize(
    ("position", "wrong", "match"),
    [
        (0, "plan.json", "Plan.load"),
        (1, None, "nn.Module"),
        (3, DataLoader(range(18)), "loader.dataset"),
        (3, ChainDataset([]), "map-style"),
    ],
)
def test_arguments_of_the_wrong_kind(position, wrong, match):
    model = nn.Linear(5, 3)
    arguments = [named_plan("fixed"), model, torch.optim.SGD(model.parameters()), list(range(18))]
    arguments[position] = wrong
    with pytest.raises(NoiseplanError, match=match):
        make_private(*arguments)
