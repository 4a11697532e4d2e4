"""Training in a geometry, against a loop that whitens, clips and measures one record at a time."""

import copy
import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from noiseplan.geometry.blocks import blocks_of
from noiseplan.geometry.moments import FAINTEST_GRADIENT
from noiseplan.geometry.whitener import Whitener
from noiseplan.geometry.whitening import Whitening
from noiseplan.gradients.factors import Dense
from noiseplan.integrations.batches import BatchIndices
from noiseplan.integrations.opacus import make_private
from noiseplan.privacy.sampling import AnyBatches, FixedOrder, Poisson
from noiseplan.training.batches.sampler import Sampler
from noiseplan.training.noise.randomness import Randomness

from ..gradients import test_clipping as plain
from ..gradients.test_clipping import RECORDS, padding_entries
from ..support.accelerator import DEVICE, Accelerator
from ..support.geometries import geometry_for, quiet_plan, whitenable, whole_releases
from ..support.loops import Composed, classifier, flat, named_plan, train_step
from ..support.plans import TOLERATED, covariance_error, plan_of

FIXED = FixedOrder(batch_size=6, records=RECORDS)
SGD = partial(torch.optim.SGD, lr=0.3, momentum=0.5)


def lora():
    return Composed(
        lambda m, x: (m.base(x) + m.up(m.down(x))).tanh().mean(1),
        base=nn.Linear(8, 3).requires_grad_(False),
        down=nn.Linear(8, 2, bias=False),
        up=nn.Linear(2, 3, bias=False).apply(lambda layer: nn.init.zeros_(layer.weight)),
    )


def twice():
    """Wide enough for its two calls to be kept as factors."""
    return Composed(lambda m, x: m.layer(m.layer(x.repeat(1, 4)).tanh()), layer=nn.Linear(20, 20))


def convolutions():
    return Composed(
        lambda m, x: m.last(m.grouped(m.first(x[:, None]).flatten(2)).tanh()).flatten(1),
        first=nn.Conv3d(1, 4, 2, stride=2),
        grouped=nn.Conv1d(4, 12, 3, stride=3, groups=2),
        last=nn.Conv1d(12, 9, 3),
    )


SHARED = ["mlp", "frozen", "tied", "cnn", "channels-last", "unused", "own-parameter", "attention"]
MODELS = {name: plain.MODELS[name] for name in SHARED} | {
    "lora": (lora, plain.sequences),
    "twice": (twice, plain.vectors),
    "convolutions": (convolutions, plain.images),
}


def matrix_of(whitener):
    [directions], [shrinks] = whitener.directions, whitener.shrinks
    return whitener.boost[0] * (torch.eye(len(directions)) + directions * (shrinks - 1) @ directions.T)


class Matrices:
    """A layer's whitening as plain matrices. It is post-processing, so its formula is taken as it is."""

    def __init__(self, layer, geometry):
        self._geometry, self._identity = geometry, torch.eye(layer.width).double()[None]
        self._whitener = Whitener.start(layer, geometry.damping, 1, self._identity)

    def read(self):
        """What multiplies a gradient before clipping, a moment, and the noisy sum."""
        own, matrix = self._whitener, matrix_of(self._whitener)
        probes = self._identity if own.probes is None else own.probes
        return matrix, probes[0], matrix / torch.linalg.svdvals(matrix).square().mean().sqrt()

    def tell(self, moment, deviation):
        self._whitener = self._whitener.told(moment[None], deviation, self._geometry.decay)

    def refresh(self):
        self._whitener = self._whitener.refreshed(self._geometry.damping)


def clipped(parts, plan, mode):
    squares = [part.square().sum() / plan.clip**2 for part in parts]
    squares = [len(parts) * own if mode == "per-layer" else sum(squares) for own in squares]
    return [
        x / (s + 1 if plan.smooth_clip else max(s, 1)) ** 0.5 for x, s in zip(parts, squares, strict=True)
    ]


def joined(tensors):
    return torch.cat([x.reshape(len(tensors[0]), -1) for x in tensors], 1)


def one_by_one(plan, model, inputs, targets, optimizer, mode):
    """Trains `model` as docs/certificate.md says. Returns the first layer's whitening at each step."""
    geometry, size, randomness = (
        plan.geometry,
        plan.sampling.batch_size,
        Randomness.create(secure=False, insecure_seed=0),
    )
    trained, layers = [p for p in model.parameters() if p.requires_grad], whitenable(model)
    groups = layers + [[p] for p in trained if not any(p is own for layer in layers for own in layer)]
    matrices, history = [Matrices(layer, geometry) for layer in geometry.layers], []
    measured, sampler = sum(layer.probes > 0 for layer in geometry.layers), Sampler(plan, RECORDS, randomness)
    white = [randomness.normal(step, len(flat(model)), np.float64) for step in range(plan.steps)]
    noises = np.linalg.solve(plan.strategy().toarray(), white) * ~padding_entries(model)
    for step, sigma in enumerate(plan.noise_multipliers):
        share = [*geometry.shares, 0, 0, 0, 0, 0][step]
        before, probes, after = zip(*(each.read() for each in matrices), strict=True)
        history.append(before[0])
        noise = dict(
            zip(trained, torch.tensor(noises[step]).split([p.numel() for p in trained]), strict=True)
        )
        sums = [plan.clip * sigma * joined([noise[p].view(p.shape) for p in group]) for group in groups]
        white = randomness.normal(step, sum(q.numel() for q in probes), np.float64, "moments")
        moments = torch.tensor(sigma * white).split([q.numel() for q in probes])
        moments = [values.view(q.shape) for values, q in zip(moments, probes, strict=True)]
        for row in sampler.batch(step):
            loss = cross_entropy(model(inputs[row, None]), targets[row, None])
            found = dict(
                zip(trained, torch.autograd.grad(loss, trained, materialize_grads=True), strict=True)
            )
            parts = [joined([found[p].detach() for p in group]) for group in groups]
            if not all(part.isfinite().all() for part in parts):
                continue
            whole = torch.stack([part.norm() for part in parts]).norm()
            for i, g in enumerate(parts[: len(layers)]):
                length = max(g.norm(), FAINTEST_GRADIENT * max(plan.clip, whole))
                moments[i] += (share / max(measured, 1)) ** 0.5 * g.T @ g @ probes[i] / length**2
                parts[i] = g @ before[i]
            sums = [x + (1 - share) ** 0.5 * g for x, g in zip(sums, clipped(parts, plan, mode), strict=True)]
        for i, group in enumerate(groups):
            update = (sums[i] @ after[i] if i < len(layers) else sums[i]) / size
            update *= (1 - share) ** 0.5 if plan.bands == 1 else 1
            for p, values in zip(group, update.split([p[0].numel() for p in group], 1), strict=True):
                p.grad = values.reshape(p.shape).clone()
        optimizer.step()
        for each, moment in zip(matrices, moments, strict=True):
            if share:
                each.tell(moment / size / (share / measured) ** 0.5, sigma / size / (share / measured) ** 0.5)
            if step + 1 in geometry.refreshes:
                each.refresh()
    return history


def compare(plan, model, inputs, mode="flat", optimizer=SGD, **options):
    """Returns the first layer's whitenings, and the sizes of the physical batches."""
    model, inputs = model.double(), inputs.double() if inputs.is_floating_point() else inputs
    reference, targets, start = copy.deepcopy(model), torch.arange(RECORDS) % 3, flat(model)
    for own, copied in zip(model.parameters(), reference.parameters(), strict=True):
        for hook in (own._backward_hooks or {}).values():
            copied.register_hook(hook)
    whitenings = one_by_one(plan, reference, inputs, targets, optimizer(reference.parameters()), mode)
    options |= {"clipping": mode, "insecure_seed": 0}
    private, stepper, loader = make_private(
        plan, model, optimizer(model.parameters()), TensorDataset(inputs, targets), **options
    )
    sizes = []
    for x, y in loader:
        stepper.zero_grad()
        cross_entropy(private(x), y, reduction=plan.loss_reduction).backward()
        stepper.step()
        sizes.append(len(x))
    assert flat(model) == pytest.approx(flat(reference), abs=1e-7)
    assert np.abs(flat(model) - start).max() > 0.01
    return whitenings, sizes


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("mode", "probes"), [("flat", (None,)), ("ghost", (2, None, 0)), ("per-layer", (None, 3))]
)
@pytest.mark.parametrize("name", MODELS)
def test_models(name, mode, probes):
    build, data = MODELS[name]
    model = build()
    whitenings, _ = compare(quiet_plan(FIXED, 2, geometry_for(model, probes)), model, data(), mode)
    assert name == "unused" or not torch.allclose(whitenings[0], whitenings[-1])


@pytest.mark.parametrize(
    ("sampling", "bands", "settings", "options"),
    [
        (
            AnyBatches(batch_size=5),
            1,
            {"smooth_clip": True},
            {"optimizer": partial(torch.optim.Adam, lr=0.1)},
        ),
        (FIXED, 1, {"loss_reduction": "sum", "clip": 3.0}, {"max_physical_batch_size": 4}),
        (FIXED, 2, {"clip": 0.05}, {"optimizer": torch.optim.RMSprop, "max_physical_batch_size": 1}),
        (Poisson(batch_size=4, records=RECORDS), 2, {}, {"max_physical_batch_size": 2, "mode": "ghost"}),
    ],
)
def test_settings(sampling, bands, settings, options):
    model = plain.mlp()
    plan = quiet_plan(sampling, bands, geometry_for(model, (None, 2)), **settings)
    whitenings, _ = compare(plan, model, plain.vectors() + 2, **options)
    assert not torch.allclose(whitenings[0], whitenings[-1])


def test_an_empty_batch_releases_noise_for_its_moments_too():
    model = plain.mlp()
    geometry = geometry_for(model, shares=(0.4,) * 4)
    _, sizes = compare(
        quiet_plan(Poisson(batch_size=1, records=RECORDS), 1, geometry), model, plain.vectors()
    )
    assert 0 in sizes[:4]


def test_known_directions_alone_cost_nothing():
    model = plain.mlp()
    whitenings, _ = compare(quiet_plan(FIXED, 1, geometry_for(model, (0,), ())), model, plain.vectors())
    assert torch.equal(whitenings[0], whitenings[-1])


def test_records_that_are_not_finite_contribute_zero():
    model, inputs = twice(), plain.vectors()
    inputs[[2, 7], 0] = float("nan")
    compare(quiet_plan(FIXED, 1, geometry_for(model)), model, inputs, "flat")


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_masked_entries_count_for_nothing_and_stay_still(name):
    model = nn.Linear(5, 3).double()
    parameter = getattr(model, name)
    kept, start = torch.arange(parameter.numel()).view_as(parameter) % 2, parameter.detach().clone()
    parameter.register_hook(lambda gradient: gradient * kept)

    def masking(parameters):
        def mask(*_):
            parameters[name == "bias"].grad *= kept

        optimizer = SGD(parameters := list(parameters))
        optimizer.register_step_pre_hook(mask)
        return optimizer

    compare(quiet_plan(FIXED, 1, geometry_for(model)), model, plain.vectors(), optimizer=masking)
    assert torch.equal(parameter != start, kept == 1)


@pytest.mark.parametrize("probes", [None, 3])
def test_a_run_finds_a_planted_direction_and_damps_it(probes):
    direction, model = torch.linalg.qr(torch.randn(40, 1)).Q, nn.Linear(40, 3, bias=False)
    inputs = 10 * torch.randn(600, 1) * direction.T + 0.3 * torch.randn(600, 40)
    geometry = geometry_for(model, (probes,), (0.5,) * 3, (1, 2, 3))
    plan = plan_of(AnyBatches(batch_size=600), 4, geometry=geometry)
    dataset = TensorDataset(inputs, torch.arange(600) % 3)
    model, optimizer, loader = make_private(
        plan, model, SGD(model.parameters(), lr=0), dataset, insecure_seed=0
    )
    for batch in loader:
        train_step(model, optimizer, batch)
    whitening = matrix_of(optimizer._clipper.whitening.whiteners[0])
    assert (whitening @ direction).norm() < 0.4 * torch.linalg.svdvals(whitening).median()


def test_moments_are_summed_on_the_device_of_a_model_that_was_moved_after_the_set_up():
    model, values = nn.Linear(3, 2, bias=False), torch.randn(1, 4, 6)
    whitening = Whitening(geometry_for(model), blocks_of(model, [model.weight]), torch.zeros(0), bands=1)
    whitening.prepare({0: Dense(values.clone())}, 1.0, expected := torch.zeros(1, 9))
    with Accelerator():
        whitening.prepare({0: Dense(values.to(DEVICE))}, 1.0, found := torch.zeros(1, 9, device=DEVICE))
        found = found.cpu()
    torch.testing.assert_close(found, expected)


def noise_of(plan, checkpoint=None, **options):
    """Of a run without gradients: the gradients' noise, the moments', and a checkpoint after two steps."""
    model = nn.Linear(100, 100, bias=False)
    dataset, saved = TensorDataset(torch.zeros(18, 100), torch.arange(18)), None
    model, optimizer, loader = make_private(plan, model, SGD(model.parameters()), dataset, **options)
    if checkpoint:
        optimizer.load_state_dict(checkpoint)
    with whole_releases(plan) as seen:
        for batch in loader:
            train_step(model, optimizer, batch)
            saved = optimizer.state_dict() if optimizer.steps_taken == 2 else saved
    return *map(np.array, zip(*seen, strict=True)), saved


@pytest.mark.parametrize(("name", "secure"), [("any", True), ("fixed-correlated", False)])
def test_the_moments_noise_is_the_plans_and_independent_of_all_other_noise(name, secure):
    plan = named_plan(name, 5, geometry=geometry_for(nn.Linear(100, 100, bias=False), shares=(0.3,) * 5))
    gradients, moments, checkpoint = noise_of(plan, secure=secure)
    later_gradients, replayed, _ = noise_of(plan, checkpoint, secure=secure)
    assert covariance_error(plan, gradients) < TOLERATED
    assert covariance_error(plan, [*gradients[:2], *later_gradients]) < TOLERATED
    scales = plan.clip * plan.noise_multipliers[:, None]
    white = np.vstack([plan.strategy() @ (gradients / scales), moments / scales, replayed / scales[2:]])
    identity, samples = np.eye(len(white)), white.shape[1]
    assert (
        np.abs((white @ white.T / samples - identity) / np.sqrt((1 + identity) / samples)).max() < TOLERATED
    )


@pytest.mark.parametrize("designed_for", [nn.Linear(4, 7), nn.Sequential(*plain.mlp(), nn.Linear(3, 3))])
def test_a_model_that_the_geometry_does_not_fit_trains_without_it(designed_for):
    with pytest.warns(UserWarning, match="designed for other layers") as caught:
        runs = [classifier(named_plan("fixed", geometry=geometry_for(designed_for)), insecure_seed=0)]
    assert caught[0].filename.endswith("loops.py")
    runs.append(classifier(named_plan("fixed"), insecure_seed=0))
    for model, optimizer, loader in runs:
        optimizer.load_state_dict(optimizer.state_dict())
        for batch in loader:
            train_step(model, optimizer, batch)
    assert np.array_equal(*(flat(model) for model, *_ in runs))


def test_a_program_that_adds_its_own_noise_gets_the_same_plan_and_a_warning():
    without = named_plan("poisson-correlated")
    plan = replace(without, geometry=geometry_for(plain.mlp()))
    with warnings.catch_warnings(action="error"):
        expected = [batch.tolist() for batch in BatchIndices(without, 18, insecure_seed=0)]
    with pytest.warns(UserWarning, match="goes without it") as caught:
        assert [batch.tolist() for batch in BatchIndices(plan, 18, insecure_seed=0)] == expected
    assert caught[0].filename == __file__
    assert plan.certificate == without.certificate
