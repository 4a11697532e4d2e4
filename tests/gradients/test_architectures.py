"""Models as they come, against the loop over single records. test_neighbours.py has them too."""

import copy

import numpy as np
import pytest
import torch
from opacus.layers import DPGRU
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence

import noiseplan as npl
from noiseplan.errors import NoiseplanError
from noiseplan.integrations.opacus import make_private
from noiseplan.privacy.sampling import AnyBatches, Poisson
from noiseplan.training.batches.sampler import Sampler

from ..support.architectures import (
    ARCHITECTURES,
    WIDTH,
    WORDS,
    frozen_statistics,
    gained,
    positioned,
    reading,
    seq2seq,
    spectral,
)
from ..support.loops import Composed, flat, noise_only, observe, release, train_step
from ..support.plans import plan_of
from .test_clipping import RECORDS, compare
from .test_edited_models import private, train

LENGTH = WIDTH
SPECTRAL_NORMS = [nn.utils.parametrizations.spectral_norm, nn.utils.spectral_norm]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def sentences(records=RECORDS):
    lengths = torch.randint(1, LENGTH + 1, (records, 1))
    return torch.randint(1, WORDS, (records, LENGTH)) * (torch.arange(LENGTH) < lengths)


@pytest.fixture
def check(monkeypatch):
    """Trains on batches of the given sizes. One is as long as a sentence, which must confuse nothing."""

    def run(model, mode="flat", sizes=(LENGTH, 3, 0, 1, LENGTH), inputs=None, **options):
        monkeypatch.setattr(Sampler, "batch", lambda _, step: np.arange(sizes[step]) + step)
        plan = plan_of(Poisson(batch_size=4, records=RECORDS), len(sizes), sigma=0.3, clip=1.0)
        inputs = sentences() if inputs is None else inputs
        assert compare(plan, model, inputs, mode, tolerance=2e-4, **options) == list(sizes)

    return run


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architectures(name, check):
    check(ARCHITECTURES[name](), "ghost")


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
@pytest.mark.parametrize(
    ("family", "attention", "variant"),
    [("T5", "eager", "one-token"), ("T5", "sdpa", "checkpointed"), ("Bart", "sdpa", "checkpointed")],
)
def test_stock_encoder_decoders(family, attention, variant, check):
    model = seq2seq(family, attn_implementation=attention)
    if variant == "checkpointed":
        model.body.gradient_checkpointing_enable({"use_reentrant": False})
    model.answer_length = 1 if variant == "one-token" else None
    check(model, "ghost", (LENGTH, 3, 1))


def scaled_in_place(model, h, places):
    places *= 2
    h += places.relu_()
    return h


USES_OF_POSITIONS = {
    "indexed": lambda m, h, p: h * p[None].to(h)[0],
    "through-layers": lambda m, h, p: h + m.last(m.norm(m.mix(p))),
    "in-place": scaled_in_place,
    "expanded": lambda m, h, p: torch.cat([p.expand(len(h), -1, -1), h], 1),
    "repeated": lambda m, h, p: torch.cat([p[None].repeat(len(h), 2, 1), h], 1),
    "halved": lambda m, h, p: torch.addcmul(p.chunk(2)[0].sum(0), h, p.chunk(2)[1].sum(0)),
    "multiplied": lambda m, h, p: h @ p.T,
    "as-long-as-the-batch": lambda m, h, p: h + p[:1] * h.new_ones(h.shape[1], 1),
    "einsum": lambda m, h, p: torch.einsum("bld,bkd->blk", h, p[None]),
    "beside-a-table": lambda m, h, p: h + p[:1] * torch.arange(h.shape[1])[:, None],
    "into-a-random-layer": lambda m, h, p: m.random(h, p[None]),
}


@pytest.mark.parametrize("use", USES_OF_POSITIONS)
def test_what_a_model_does_with_shared_positions(use, check):
    parts = {
        "mix": nn.Linear(WIDTH, WIDTH),
        "norm": nn.RMSNorm(WIDTH),
        "last": gained(lambda m, x: x * m.gain),
        "random": gained(lambda m, h, p: (h + p) * m.gain + 0 * torch.rand_like(h)),
    }
    check(positioned(USES_OF_POSITIONS[use], **parts))


def test_position_ids_that_come_as_an_argument(check):
    def run(model, optimizer, x, y):
        cross_entropy(model(x, torch.arange(LENGTH)), y).backward()
        optimizer.step()

    def forward(m, x, ids=None):
        return (m.words(x) + m.places(torch.arange(LENGTH) if ids is None else ids)).tanh().mean(1)

    model = Composed(forward, words=nn.Embedding(WORDS, 3), places=nn.Embedding(LENGTH, 3))
    check(model, sizes=(3, LENGTH), run=run)


class Scaled(nn.Module):
    """Its body returns logits and a scale that all records share, and the loss combines them."""

    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x):
        return self.combined(*self.body(x))

    @staticmethod
    def combined(logits, scale):
        return torch.distributions.Normal(logits, scale.exp()).log_prob(torch.ones_like(logits))


def holding(scale_of, random=False):
    def forward(m, x):
        logits = m.words(x).mean(1)
        return logits + 0 * torch.randn_like(logits) if random else logits, scale_of(m)

    return Composed(forward, words=nn.Embedding(WORDS, WIDTH))


def with_scale(model, size=(WIDTH,)):
    model.scale = nn.Parameter(0.1 * torch.randn(size))
    return model


def with_child(model):
    model.child = with_scale(nn.Module())
    return model


RETURNING = {
    "own": lambda: with_scale(holding(lambda m: m.scale)),
    "number": lambda: with_scale(holding(lambda m: m.scale), ()),
    "view": lambda: with_scale(holding(lambda m: m.scale[None])),
    "computed": lambda: with_scale(holding(lambda m: m.scale.tanh())),
    "computed-beside-draws": lambda: with_scale(holding(lambda m: m.scale.tanh(), random=True)),
    "a-child's": lambda: with_child(holding(lambda m: m.child.scale)),
}


@pytest.mark.parametrize("name", RETURNING)
def test_a_parameter_that_the_model_returns_to_its_loss(name, check, monkeypatch):
    def run(model, optimizer, x, y):
        cross_entropy(Scaled.combined(*model(x)), y).backward()
        optimizer.step()

    def of_the_body(plan, model, *args, **options):
        return make_private(plan, model.body, *args, **options)

    monkeypatch.setattr(f"{compare.__module__}.make_private", of_the_body)
    check(Scaled(RETURNING[name]()), run=run)


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.InstanceNorm1d])
@pytest.mark.parametrize("with_gradients", [True, False])
def test_frozen_statistics_that_are_switched_to_training(kind, with_gradients):
    model, optimizer, loader = private(frozen_statistics(kind), sentences(18))
    train_step(model, optimizer, next(iter(loader)))
    before, batch = model.norm.running_mean.clone(), next(iter(loader))
    model.train()
    with torch.set_grad_enabled(with_gradients), pytest.raises(NoiseplanError, match=r"'norm'.*eval"):
        model(batch[0])
    assert torch.equal(model.norm.running_mean, before)
    copy.deepcopy(model)(batch[0])
    model.norm.eval()
    train_step(model, optimizer, batch)
    assert optimizer.steps_taken == 2


def recipe_of(model):
    data = list(zip(sentences(40), torch.arange(40) % 3, strict=True))
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
    settings = {"steps": 2, "clip": 1.0, "sampling": AnyBatches(batch_size=4)}
    return npl.Recipe(model, nn.CrossEntropyLoss(), optimizer, public_data=data, **settings)


@pytest.mark.filterwarnings("error:make_private will refuse", "ignore:The noise is so large")
@pytest.mark.parametrize("name", ["frozen-batch-norm", "flat-positions"])
def test_a_design_takes_the_model_as_it_was_loaded(name):
    recipe = recipe_of(ARCHITECTURES[name]().eval())
    assert npl.design(recipe, npl.Budget(rho=1), options=npl.Options(paths=2)).steps == 2


@pytest.mark.parametrize(("bias", "physical"), [(True, None), (False, 1)])
@pytest.mark.parametrize("wrap", SPECTRAL_NORMS, ids=["parametrization", "hook"])
def test_spectral_norm_iterates_once_a_step(wrap, bias, physical):
    model, twin = spectral(wrap, bias), spectral(wrap, bias)
    plan, inputs = plan_of(AnyBatches(batch_size=3), 3, clip=0.1), sentences(3)
    noises, _ = observe(plan, *noise_only(plan, len(flat(model)), 3, insecure_seed=0))
    optimizer, data = torch.optim.SGD(model.parameters(), 5.0), [(x, 0) for x in inputs]
    twin.load_state_dict(model.state_dict())
    run = make_private(plan, model, optimizer, data, max_physical_batch_size=physical, insecure_seed=0)
    train(*run)
    for noise in noises:
        twin.train()(inputs)
        twin.eval()
        total = torch.tensor(noise).float()
        for record in inputs:
            loss = cross_entropy(twin(record[None]), torch.tensor([0]))
            gradient = nn.utils.parameters_to_vector(torch.autograd.grad(loss, list(twin.parameters())))
            total += gradient * min(1, plan.clip / gradient.norm())
        moved = nn.utils.parameters_to_vector(twin.parameters()) - 5.0 * total / 3
        nn.utils.vector_to_parameters(moved.detach(), twin.parameters())
    assert flat(model) == pytest.approx(flat(twin), abs=5e-4)
    for module in (run[0].to_standard_module(), twin.train()):  # which iterate as torch does again
        module(inputs)
    assert torch.allclose(torch.cat([*model.buffers()]), torch.cat([*twin.buffers()]), atol=1e-3)


def test_a_model_that_sorts_its_batch_for_packing(check):
    def features(model, h, x):
        lengths, order = (x != 0).sum(1).sort(descending=True, stable=True)
        return model.rnn(pack_padded_sequence(h[order], lengths, batch_first=True))[1][0][order.argsort()]

    inputs = (torch.arange(LENGTH) < torch.tensor([4, 3, 3, 2, 2, 1, 1, 4, 4, 4, 4, 4])[:, None]).long()
    check(reading(features, rnn=DPGRU(WIDTH, WIDTH)), sizes=(4, 4, 4, 7), inputs=inputs)


def packed_by_length(records):
    records = sorted(records, key=lambda record: -len(record[0]))
    return (pack_sequence([x[:, None].float() for x, _ in records]),), torch.tensor([y for _, y in records])


def with_last_offset(records):
    ends = torch.tensor([0] + [len(x) for x, _ in records]).cumsum(0)
    return (torch.cat([x for x, _ in records]), ends), torch.tensor([y for _, y in records])


@pytest.mark.parametrize("collate", [packed_by_length, with_last_offset])
def test_a_batch_in_which_no_input_has_a_row_for_each_record(collate):
    model = nn.EmbeddingBag(WORDS, 3, include_last_offset=True)
    if collate is packed_by_length:
        model = Composed(lambda m, x: m.rnn(x)[1][0], rnn=DPGRU(1, 3))
    data, expected = [(torch.arange(length), length % 3) for length in (2, 5, 3)], 0
    for inputs, target in (collate([record]) for record in data):
        gradients = torch.autograd.grad(cross_entropy(model(*inputs), target), list(model.parameters()))
        expected += 0.01 * nn.functional.normalize(nn.utils.parameters_to_vector(gradients), dim=0).numpy()
    plan, optimizer = plan_of(AnyBatches(batch_size=3), 1, clip=0.01), torch.optim.SGD(model.parameters())
    [noise], _ = observe(plan, *noise_only(plan, len(flat(model)), 3, insecure_seed=0))
    model, optimizer, loader = make_private(plan, model, optimizer, data, collate_fn=collate, insecure_seed=0)
    for inputs, targets in loader:
        cross_entropy(model(*inputs), targets).backward()
        optimizer.step()
    assert release(model, plan) - noise == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("clears", [False, True])
def test_a_gradient_penalty_is_refused_as_one(clears):
    model, optimizer, loader = private(nn.Sequential(nn.Linear(5, 3), nn.LayerNorm(3)))
    inputs, _ = next(iter(loader))
    [slope] = torch.autograd.grad(model(inputs.requires_grad_())[:, 0].sum(), inputs, create_graph=True)
    if clears:
        optimizer.zero_grad()
    slope.square().mean().backward()
    with pytest.raises(NoiseplanError, match=r"gradient penalty.*finite difference"):
        optimizer.step()


def test_the_finite_difference_that_replaces_it(check):
    def with_penalty(model, x):
        logits = model.body(x)
        return logits * ((model.body(x + 0.1) - logits) / 0.1 - 1).square()

    check(
        Composed(with_penalty, body=nn.Sequential(nn.Linear(5, 3), nn.Tanh())), inputs=torch.randn(RECORDS, 5)
    )


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("use", [private, recipe_of])
def test_torchscript_is_refused_as_such(use):
    with pytest.raises(NoiseplanError, match=r"'0'.*TorchScript"):
        use(nn.Sequential(torch.jit.trace(nn.Linear(5, 3), torch.ones(1, 5))))


def test_plan_trainer_keeps_pretrained_statistics_frozen(tmp_path):
    transformers = pytest.importorskip("transformers")
    from noiseplan.integrations.transformers import PlanTrainer

    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], num_labels=3)
    model = transformers.ResNetForImageClassification(config).eval()
    model.resnet.requires_grad_(False)
    before, head = copy.deepcopy(model.resnet.state_dict()), flat(model)
    data = [{"pixel_values": torch.randn(3, 8, 8), "labels": i % 3} for i in range(8)]
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[], save_strategy="no")
    PlanTrainer(model, arguments, plan=plan_of(AnyBatches(batch_size=4), 2), train_dataset=data).train()
    torch.testing.assert_close(model.resnet.state_dict(), before, rtol=0, atol=0)
    assert (flat(model) != head).all()
