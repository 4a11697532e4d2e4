"""Each release, less its noise, against a loop that differentiates and clips one record at a time."""

import copy
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from opacus import GradSampleModule
from opacus.layers import DPLSTM, DPMultiheadAttention
from opacus.optimizers import DPOptimizer
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from noiseplan.gradients import forms
from noiseplan.gradients.clipping import Clipped
from noiseplan.gradients.factors import Lookup, Outer, Tied
from noiseplan.integrations.opacus import make_private
from noiseplan.privacy.sampling import AnyBatches, FixedOrder, Poisson

from ..support.architectures import gpt2
from ..support.loops import Composed, flat, noise_only, observe, release
from ..support.plans import plan_of

MODES = ["flat", "per-layer"]
RECORDS, LENGTH = 12, 6  # the length is also the batch size, which must confuse nothing


def vectors():
    return torch.randn(RECORDS, 5)


def sequences():
    return torch.randn(RECORDS, LENGTH, 8)


def tokens():
    return torch.randint(5, (RECORDS, LENGTH))


def images():
    return torch.randn(RECORDS, 2, 6, 6)


def mlp():
    return nn.Sequential(nn.Linear(5, 7), nn.ReLU(inplace=True), nn.Linear(7, 3))


def frozen():
    model = mlp()
    model[0].weight.requires_grad_(False)
    model[2].bias.requires_grad_(False)
    return model


def tied():
    model = Composed(
        lambda m, x: m.head(m.inner(m.inner(m.words(x)).relu_()).mean(1)),
        words=nn.Embedding(20, 16, padding_idx=0),
        inner=nn.Linear(16, 16),
        head=nn.Linear(16, 20),
    )
    model.head.weight = model.words.weight
    return model


def positions():
    return Composed(
        lambda m, x: m.head(m.norm(m.words(x) + m.places(torch.arange(LENGTH)[None])).tanh().mean(1)),
        words=nn.Embedding(20, 8, padding_idx=1),
        places=nn.Embedding(LENGTH, 8),
        norm=nn.LayerNorm(8, bias=False),
        head=nn.Linear(8, 3),
    )


def cnn():
    return Composed(
        lambda m, x: m.head(m.body(x).view(len(x), -1)),
        body=nn.Sequential(
            nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"),
            nn.GroupNorm(2, 4),
            nn.PReLU(),
            nn.Conv2d(4, 2, 3, stride=2),
        ),
        head=nn.Linear(8, 3),
    )


def attention(layer):
    return Composed(lambda m, x: m.attend(x, x, x)[0].mean(1), attend=layer(8, 2, batch_first=True))


MODELS = {
    "mlp": (mlp, vectors),
    "bare-layer": (lambda: nn.Linear(5, 3), vectors),
    "frozen": (frozen, vectors),
    "tied": (tied, tokens),
    "positions": (positions, tokens),
    "cnn": (cnn, images),
    "channels-last": (
        lambda: nn.Sequential(nn.Conv2d(2, 3, 2), nn.Conv2d(3, 2, 2), nn.Flatten()).to(
            memory_format=torch.channels_last
        ),
        images,
    ),
    "unused": (lambda: Composed(lambda m, x: m.used(x), idle=nn.Linear(2, 2), used=mlp()), vectors),
    "own-parameter": (
        lambda: Composed(lambda m, x: m.body(x) * m.gain, gain=nn.Parameter(torch.ones(3)), body=mlp()),
        vectors,
    ),
    "causal-attention": (
        lambda: Composed(
            lambda m, x: m.block(x, src_mask=nn.Transformer.generate_square_subsequent_mask(LENGTH)).mean(1),
            block=nn.TransformerEncoderLayer(8, 2, 4, dropout=0, batch_first=True),
        ),
        sequences,
    ),
    "squeezed": (
        lambda: Composed(
            lambda m, x: m.head(m.score(x).reshape(-1, 1)),
            score=Composed(lambda m, x: (x @ m.weight).squeeze(), weight=nn.Parameter(torch.randn(5, 1))),
            head=nn.Linear(1, 3),
        ),
        vectors,
    ),
    # It draws random numbers as dropout does, but they change nothing, so the reference is exact.
    "random": (
        lambda: Composed(
            lambda m, x: checkpoint(m.inner, m.first(x), use_reentrant=False),
            first=nn.Linear(5, 5),
            inner=Composed(
                lambda m, x: m.body(x + 0 * torch.rand_like(x)) * m.gain,
                gain=nn.Parameter(torch.ones(3)),
                body=mlp(),
                idle=nn.Linear(2, 2),
            ),
        ),
        vectors,
    ),
    "random-attention": (lambda: attention(partial(nn.MultiheadAttention, dropout=1e-12)), sequences),
    "parameter-list": (
        lambda: Composed(lambda m, x: x @ m.weights[0], weights=nn.ParameterList([torch.randn(5, 3)])),
        vectors,
    ),
    "checkpointed": (
        lambda: Composed(lambda m, x: checkpoint(m.body, x, use_reentrant=False), body=mlp()),
        vectors,
    ),
    "lstm": (
        lambda: Composed(lambda m, x: m.rnn(x)[0][:, -1], rnn=DPLSTM(8, 4, batch_first=True)),
        sequences,
    ),
    "attention": (lambda: attention(nn.MultiheadAttention), sequences),
    "opacus-attention": (lambda: attention(DPMultiheadAttention), sequences),
}


def one_by_one(model, inputs, targets, plan, mode):
    parameters = [p for p in model.parameters() if p.requires_grad]
    total = np.zeros(len(flat(model)))
    for record, target in zip(inputs, targets, strict=True):
        loss = cross_entropy(model(record[None]), target[None])
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        parts = [g.detach().flatten().double() for g in gradients]  # In torch 2.6, its zeros require grad.
        if not all(part.isfinite().all() for part in parts):
            continue
        parts = parts if mode == "per-layer" else [torch.cat(parts)]
        bound = plan.clip / len(parts) ** 0.5
        if plan.smooth_clip:
            total += torch.cat([v / (1 + v.norm() ** 2 / bound**2).sqrt() for v in parts]).numpy()
        else:
            total += torch.cat([v * min(1, bound / (v.norm() + 1e-30)) for v in parts]).numpy()
    return total


def padding_entries(model):
    """Which trained entries lie in a padding row that no other layer reads."""
    held = {p: torch.zeros_like(p, dtype=torch.bool) for p in model.parameters() if p.requires_grad}
    readers = [p for _, p in model.named_parameters(remove_duplicate=False)]
    for table in model.modules():
        is_padded = isinstance(table, nn.Embedding | nn.EmbeddingBag) and table.padding_idx is not None
        if is_padded and sum(p is table.weight for p in readers) == 1:
            held[table.weight][table.padding_idx] = True
    return torch.cat([entries.flatten() for entries in held.values()]).numpy()


def compare(plan, model, inputs, mode, *, run=None, tolerance=2e-5, seed=0, **options):
    """Returns the sizes of the batches."""
    reference, targets = copy.deepcopy(model), torch.arange(RECORDS) % 3
    # The same seed gives the same noise, which a run without gradients shows.
    noises, batches = observe(plan, *noise_only(plan, len(flat(model)), RECORDS, insecure_seed=seed))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    private, optimizer, loader = make_private(
        plan, model, optimizer, TensorDataset(inputs, targets), clipping=mode, insecure_seed=seed, **options
    )
    for x, y in loader:
        reference.load_state_dict(model.state_dict())
        optimizer.zero_grad()
        if run:
            run(private, optimizer, x, y)
        else:
            cross_entropy(private(x), y, reduction=plan.loss_reduction).backward()
            optimizer.step()
        if optimizer.updated:
            step = optimizer.steps_taken - 1
            expected = one_by_one(reference, inputs[batches[step]], targets[batches[step]], plan, mode)
            noise = noises[step] * ~padding_entries(model)
            assert release(model, plan) - noise == pytest.approx(expected, abs=tolerance)
    assert optimizer.steps_taken == plan.steps
    return [len(batch) for batch in batches]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def fixed(**options):
    return plan_of(FixedOrder(batch_size=LENGTH, records=RECORDS), 3, 2, **options)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", MODELS)
def test_models(name, mode):
    build, data = MODELS[name]
    compare(fixed(clip=1.3), build(), data(), mode)


@pytest.mark.parametrize("mode", MODES)
def test_gpt2(mode):
    compare(fixed(clip=1.3), gpt2(), tokens(), mode)


@pytest.mark.parametrize("name", ["tied", "positions", "channels-last", "attention", "lstm", "gpt2"])
def test_layers_that_keep_their_factors(name, monkeypatch):
    """As large layers do. None of their matrices is written out."""
    monkeypatch.setattr(forms, "TINY", 0)
    for module in ("gradients.forms", "training.clipping"):
        monkeypatch.setattr(f"noiseplan.{module}.is_cheaper_written", lambda *_: False)
    for kind in (Lookup, Outer, Tied):
        monkeypatch.setattr(kind, "dense", None)
    build, data = (MODELS | {"gpt2": (gpt2, tokens)})[name]
    compare(fixed(clip=1.3), build(), data(), "flat", tolerance=2e-4)


def test_gpt2_whose_layer_class_was_given_another_forward(monkeypatch):
    model = gpt2()
    kind = type(model.body.transformer.h[0].mlp.c_fc)
    monkeypatch.setattr(kind, "forward", lambda layer, x: (x @ layer.weight).tanh() + layer.bias)
    compare(fixed(clip=1.3), model, tokens(), "ghost")


def test_a_step_that_ran_out_of_memory_while_clipping_can_be_called_again():
    def run(model, optimizer, x, y):
        cross_entropy(model(x), y).backward()
        with patch.object(Clipped, "take_sum", side_effect=MemoryError), pytest.raises(MemoryError):
            optimizer.step()
        optimizer.step()

    compare(fixed(clip=10.0), mlp(), vectors(), "ghost", run=run)  # a clip that hides no wrong scale


@pytest.mark.parametrize("name", ["cnn", "positions", "own-parameter", "lstm", "squeezed", "random"])
def test_batches_of_none_one_and_more(name):
    build, data = MODELS[name]
    sizes = compare(plan_of(Poisson(batch_size=1, records=RECORDS), 16), build(), data(), "flat")
    assert {0, 1, 2} <= set(sizes)


def test_an_input_that_is_as_long_as_the_batch_only_now_and_then():
    inner = Composed(lambda m, x, scales: (x @ m.weight) * scales, weight=nn.Parameter(torch.randn(5, 3)))
    model = Composed(lambda m, x: m.inner(x, torch.tensor([1.0, 2, 3])), inner=inner)
    sizes = compare(plan_of(Poisson(batch_size=4, records=RECORDS), 16), model, vectors(), "flat", seed=1)
    assert 3 in sizes[1:]


def test_dropout_beside_a_bare_parameter_gives_the_gradient_of_the_masks_that_were_used():
    plan = fixed(clip=4.0)
    model = Composed(lambda m, x: m.drop(x * m.gain), gain=nn.Parameter(torch.ones(40)), drop=nn.Dropout())
    noises, _ = observe(plan, *noise_only(plan, 40, RECORDS, insecure_seed=0))
    optimizer, dataset = torch.optim.SGD(model.parameters(), lr=0), TensorDataset(torch.rand(RECORDS, 40) + 1)
    private, optimizer, loader = make_private(plan, model, optimizer, dataset, insecure_seed=0)
    for (x,), noise in zip(loader, noises, strict=True):
        outputs = private.train()(x)
        outputs.sum(1).mean().backward()
        private.eval()
        optimizer.step()
        gradients = outputs.detach()  # the outputs are linear in the gain, which is 1
        assert len((gradients == 0).unique(dim=0)) == LENGTH
        assert torch.equal(gradients, 2 * x * (gradients != 0))
        expected = (gradients * (4 / gradients.norm(dim=1, keepdim=True)).clamp(max=1)).sum(0)
        assert release(model, plan) - noise == pytest.approx(expected.numpy(), abs=1e-4)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    sampling=st.sampled_from([AnyBatches(batch_size=5), FixedOrder(batch_size=5, records=RECORDS)]),
    mode=st.sampled_from(MODES),
    clip=st.sampled_from([0.01, 1.0, 3.0]),
    smooth=st.booleans(),
    reduction=st.sampled_from(["mean", "sum"]),
    physical=st.none() | st.integers(1, 6),
    seed=st.integers(0, 99),
)
def test_settings(sampling, mode, clip, smooth, reduction, physical, seed):
    torch.manual_seed(seed)
    plan = plan_of(sampling, 3, clip=clip, smooth_clip=smooth, loss_reduction=reduction, lr_scale=4.0)
    compare(plan, mlp(), vectors(), mode, seed=seed, max_physical_batch_size=physical)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(data=st.data(), dimensions=st.integers(1, 3), groups=st.integers(1, 2))
def test_convolutions_of_any_shape_and_layout(data, dimensions, groups):
    torch.manual_seed(0)
    sizes = st.tuples(*[st.integers(1, 2)] * dimensions)
    padding = data.draw(st.sampled_from(["same", "valid", 0]) | sizes)
    stride = 1 if padding == "same" else data.draw(sizes)
    kind = [nn.Conv1d, nn.Conv2d, nn.Conv3d][dimensions - 1]
    layer = kind(groups, 4, data.draw(sizes), stride, padding, data.draw(sizes), groups)
    layout = [0, *data.draw(st.permutations(range(1, dimensions + 2)))]
    back = np.argsort(layout).tolist()
    model = Composed(
        lambda m, x: m.layer(x.permute(layout).contiguous().permute(back)).flatten(1), layer=layer
    )
    compare(fixed(), model, torch.randn(RECORDS, groups, *(5, 4, 3)[:dimensions]), "flat")


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("broken", [float("nan"), float("inf")])
def test_a_record_with_a_non_finite_gradient_contributes_zero(mode, broken):
    inputs, model = vectors(), mlp()
    inputs[[2, 7], 0] = broken
    compare(fixed(), model, inputs, mode)
    assert np.isfinite(flat(model)).all()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_autocast(name, mode):
    def run(model, optimizer, x, y):
        with torch.autocast("cpu", torch.bfloat16):
            cross_entropy(model(x), y).backward()
            optimizer.step()

    build, data = MODELS[name]
    # In float32, the loop could take the other side of a ReLU.
    with patch(f"{__name__}.one_by_one", torch.autocast("cpu", torch.bfloat16)(one_by_one)):
        compare(fixed(), build(), data(), mode, run=run, tolerance=0.05)


@pytest.mark.parametrize("mode", MODES)
def test_a_grad_scaler_neither_scales_nor_skips_a_step(mode):
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)

    def run(model, optimizer, x, y):
        with torch.autocast("cpu", torch.float16):
            loss = cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    inputs = vectors()
    inputs[3] = float("inf")
    compare(fixed(clip=5.0), mlp(), inputs, mode, run=run, tolerance=0.02)
    assert scaler.get_scale() == 1024


def test_several_views_of_a_record_are_clipped_as_one():
    def run(model, optimizer, x, y):
        for _ in range(2):
            (cross_entropy(model(x), y) / 2).backward()
        optimizer.step()

    compare(fixed(), mlp(), vectors(), "ghost", run=run)


def contribution(model, record, loss, clip, mode):
    """The norm of what one record adds to a release, as a share of the clip."""
    plan = plan_of(AnyBatches(batch_size=1), 1, sigma=0.1, clip=clip)
    [noise], _ = observe(plan, *noise_only(plan, len(flat(model)), 1, insecure_seed=0))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    model, optimizer, loader = make_private(
        plan, model, optimizer, TensorDataset(record[None]), clipping=mode, insecure_seed=0
    )
    for [x] in loader:
        loss(model(x)).backward()
        optimizer.step()
    return np.linalg.norm(release(model, plan) - noise) / clip


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("size", "clip"), [(3e4, 1.0), (1e-4, 1e-3)], ids=["overflow", "underflow"])
def test_half_precision_keeps_the_bound(mode, dtype, size, clip):
    model, record = nn.Linear(100, 4, bias=False, dtype=dtype), torch.full((100,), size, dtype=dtype)
    assert contribution(model, record, torch.sum, clip, mode) == pytest.approx(1, abs=0.01)


def test_ghost_norms_keep_the_bound_when_large_terms_cancel():
    for _ in range(10):
        large = 1e4 * torch.randn(50)
        record = torch.stack([large, 0.5 * torch.randn(50) - large])
        share = contribution(nn.Linear(50, 40, bias=False), record, torch.sum, 1.0, "ghost")
        assert share == pytest.approx(1, abs=1e-6)


def test_the_norm_of_millions_of_entries_keeps_the_bound():
    share = contribution(nn.Linear(2000, 2000, bias=False), torch.full((2000,), 1.1), torch.sum, 1.0, "flat")
    assert share == pytest.approx(1, abs=2e-5)


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_the_clipped_sum_matches_stock_opacus():
    plan, inputs = fixed(), vectors()
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))
    stock = GradSampleModule(copy.deepcopy(model))
    stock_optimizer = DPOptimizer(
        torch.optim.Adam(stock.parameters()),
        noise_multiplier=0,
        max_grad_norm=plan.clip,
        expected_batch_size=6,
    )
    [noise], _ = observe(plan, *noise_only(plan, len(flat(model)), RECORDS, insecure_seed=0), until=1)
    dataset = TensorDataset(inputs, torch.arange(RECORDS) % 3)
    model, optimizer, loader = make_private(
        plan, model, torch.optim.Adam(model.parameters()), dataset, insecure_seed=0
    )
    assert isinstance(model, GradSampleModule)
    assert isinstance(optimizer, DPOptimizer)
    x, y = next(iter(loader))
    for network, stepper in [(stock, stock_optimizer), (model, optimizer)]:
        cross_entropy(network(x), y).backward()
        stepper.step()
    assert release(model, plan) - noise == pytest.approx(release(stock, plan), abs=1e-5)
