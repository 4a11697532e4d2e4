"""What a hand-written loop may do around the model, and what it is told when it may not."""

import gc
import math
import threading
import weakref
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchmetrics import AUROC, MeanMetric

from noiseplan.errors import NoiseplanError
from noiseplan.integrations.opacus import make_private
from noiseplan.privacy.sampling import Poisson

from ..support.loops import Composed
from ..support.plans import plan_of
from ..support.truth import by_training, clipped, error, everyone, own_gradients, released, without_noise

SETTINGS = SimpleNamespace(weight=0.37, views=13, classes=torch.tensor([0.5, 1.0, 4.0, 2.0]))
TEACHER = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.GELU(), nn.Linear(6, 4)).requires_grad_(False)
SIZES = [2, 4, 7]  # One is as long as a row is wide, which must confuse nothing.


def records(count):
    torch.manual_seed(count)
    return list(zip(torch.randn(count, 4), torch.arange(count) % 4, strict=True))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4))


def plain(m, x, y):
    return F.cross_entropy(m(x), y)


def logging_first(m, x, y):
    logits, seen = m(x), []
    first = F.cross_entropy(logits, y)
    seen += [
        first.item(),
        (logits.argmax(1) == y).sum().item(),
        logits.detach().numpy(),
        y.tolist(),
        f"{first:.2f}",
    ]
    assert torch.isfinite(first)
    assert y.max() < 4
    return (
        SETTINGS.views * first
        + SETTINGS.weight * logits.square().mean()
        + 0.5 * (logits * SETTINGS.classes).mean()
    )


def scattered(m, x, y):
    smooth = torch.full((len(y), 4), 0.025).scatter_(1, y[:, None], 0.925)
    return -(smooth * m(x).log_softmax(1)).sum(1).mean()


def assigned(m, x, y):
    targets = torch.zeros(len(y), 4)
    targets[torch.arange(len(y)), y] = 1
    x = x.clone()
    x[:, 0] = 0
    x[x > 1] = 1
    return F.binary_cross_entropy_with_logits(m(x), targets)


def running_total(m, x, y):
    total = torch.zeros(())
    for logits, label in zip(m(x), y, strict=True):
        total += logits.logsumexp(0) - logits[label]
    return total / len(y)


def adversarial(m, x, y):
    x = x.clone().requires_grad_()
    [slope] = torch.autograd.grad(plain(m, x, y), x)
    return plain(m, x.detach() + 0.1 * slope.sign(), y)


def sorted_by_a_feature(m, x, y):
    order = x[:, 0].argsort()
    return plain(m, x[order], y[order])


def with_a_logging_hook(m, x, y):
    (logits := m(x)).register_hook(lambda gradient: print(gradient.norm()))
    return F.cross_entropy(logits, y)


def logging_a_term(m, x, y):
    extra = m(x).square().mean()
    MeanMetric().update(extra)
    AUROC("multiclass", num_classes=4).update(m(x).detach().softmax(1), y)
    with torch.no_grad():
        extra.cpu().float().item()
    return plain(m, x, y) + 3 * extra


def scaled_by_the_width(m, x, y):
    count, width = F.pad(x, (0, 1)).shape
    return F.cross_entropy(m(x.view(count, -1)) / math.sqrt(width), y) * SETTINGS.weight


def with_a_frozen_head(m, x, y):
    (head := list(m.modules())[-1]).requires_grad_(False)
    extra = m(x).square().mean()
    head.requires_grad_(True)
    return plain(m, x, y) + extra


def guarded_against_no_rows(m, x, y):
    if len(x) == 0 or not y.shape[0] or not x.numel() > 0:
        return None
    return plain(m, x, y) * math.exp(math.sin(SETTINGS.weight))


def blended_after_logging(m, x, y):
    print((first := plain(m, x, y)).item())
    second = F.log_softmax(F.normalize(m(x)), 1).mean() * SETTINGS.views**2
    return SETTINGS.weight * first + (1 - SETTINGS.weight) * second


SOUND = {
    "guarded": guarded_against_no_rows,
    "blended": blended_after_logging,
    "logged-term": logging_a_term,
    "width": scaled_by_the_width,
    "annealed": lambda m, x, y: plain(m, x.view(len(x), -1), y) * math.tanh(SETTINGS.weight),
    "frozen-for-a-pass": with_a_frozen_head,
    "no-noise": lambda m, x, y: plain(m, x + 0 * torch.distributions.Normal(0.0, 1.0).sample(x.shape), y),
    "legacy-zeros": lambda m, x, y: plain(m, x + TEACHER[0].weight.data.new(len(x), 4).zero_(), y),
    "logging": logging_first,
    "einsum": lambda m, x, y: torch.einsum("bi,bi->b", m(x), x).square().mean(),
    "einsum-to-the-end": lambda m, x, y: torch.einsum("bi,bi->", m(x), x),
    "norm": lambda m, x, y: torch.linalg.norm(m(x) - x, dim=1).mean(),
    "cosine": lambda m, x, y: (1 - F.cosine_similarity(m(x), x)).mean(),
    "normalised": lambda m, x, y: F.cross_entropy(F.normalize(m(x), dim=1) @ torch.eye(4).flip(0), y),
    "special": lambda m, x, y: (torch.special.erfc(m(x)) * torch.special.expit(x)).asinh().mean(),
    "gathered": lambda m, x, y: -m(x).log_softmax(-1).gather(1, y[:, None]).mean(),
    "indexed": lambda m, x, y: -m(x).log_softmax(-1)[torch.arange(len(y)), y].mean(),
    "ranged": lambda m, x, y: -m(x).log_softmax(-1)[range(len(y)), y].sum() / len(y),
    "focal": lambda m, x, y: (
        (1 - (-(e := F.cross_entropy(m(x), y, reduction="none"))).exp()) ** 2 * e
    ).mean(),
    "weights-by-class": lambda m, x, y: (
        F.cross_entropy(m(x), y, reduction="none") * SETTINGS.classes[y]
    ).mean(),
    "scattered": scattered,
    "assigned": assigned,
    "one-hot": lambda m, x, y: F.mse_loss(m(x), F.one_hot(y, 4).float()),
    "top": lambda m, x, y: m(x).topk(2, dim=1).values.diff(dim=1).mean() + m(x).max(1)[0].mean(),
    "distilled": lambda m, x, y: F.kl_div(m(x).log_softmax(1), TEACHER(x).softmax(1), reduction="batchmean"),
    "distribution": lambda m, x, y: -torch.distributions.Categorical(logits=m(x)).log_prob(y).mean(),
    "normal": lambda m, x, y: -torch.distributions.Normal(m(x), 2.0).log_prob(x).mean(),
    "triplet": lambda m, x, y: F.triplet_margin_loss(m(x), m(x + 0.1), m(-x), margin=3.0),
    "joined-views": lambda m, x, y: F.mse_loss(*m(torch.cat([x, x.flip(1)])).chunk(2)),
    "halves-by-axis": lambda m, x, y: torch.mul(*torch.chunk(m(x), 2, axis=-1)).mean(),
    "sum": lambda m, x, y: F.cross_entropy(m(x), y, reduction="none").sum(),
    "scaled-sum": lambda m, x, y: 0.5 * m(x.view(len(x), -1)).square().sum(),
    "sum-over-entries": lambda m, x, y: m(x).square().sum() / x.numel(),
    "sum-and-mean": lambda m, x, y: m(x).square().sum() + plain(m, x, y),
    "penalty": lambda m, x, y: plain(m, x, y) + 0.1 * sum(p.square().sum() for p in m.parameters()),
    "running-total": running_total,
    "adversarial": adversarial,
    "sorted": sorted_by_a_feature,
    "standardised-rows": lambda m, x, y: plain(m, (x - x.mean(1, keepdim=True)) / x.std(1, keepdim=True), y),
    "resized": lambda m, x, y: plain(
        m, F.interpolate(F.pad(x, (1, 1))[:, None], size=4, mode="linear")[:, 0], y
    ),
    "spectrum": lambda m, x, y: plain(m, torch.fft.fft(x).abs().roll(1, 1), y),
    "variable": lambda m, x, y: plain(m, torch.autograd.Variable(x), torch.as_tensor(y)),
    "hook": with_a_logging_hook,
}


@pytest.mark.filterwarnings("ignore:No positive samples")
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_loop_gives_each_record_its_own_gradient(name, size):
    assert error(network(), records(size), lambda model, batch: SOUND[name](model, *batch)) < 1e-4


class Centring(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient - gradient.mean(0)


def through_a_view(m, x, y):
    scale = torch.ones(4)
    scale[:2].copy_(x[:, :2].amax(0))
    return plain(m, x * scale, y)


def branching(m, x, y):
    return plain(m, x, y) * (0.1 if (y == 3).any() else 1)


def with_a_mixing_hook(m, x, y):
    (logits := m(x)).register_hook(lambda gradient: gradient / gradient.norm())
    return F.cross_entropy(logits, y)


def through_a_closure(m, x, y):
    mean = x.mean(0)
    with m._module.register_forward_pre_hook(lambda _, inputs: inputs[0] - mean):
        return plain(m, x, y)


def scripted(m, x, y):
    def largest(values: torch.Tensor):
        return values.abs().max()

    return plain(m, x / torch.jit.script(largest)(x), y)


COUPLED = {  # the operation that the message names, and the loop
    "standardised": ("sub", lambda m, x, y: plain(m, x - x.mean(0), y)),
    "mixup": ("roll", lambda m, x, y: plain(m, 0.7 * x + 0.3 * x.roll(1, 0), y)),
    "mixup-by-index": ("add", lambda m, x, y: plain(m, x + x[torch.arange(len(x)).flip(0)], y)),
    "contrastive": ("matmul", lambda m, x, y: ((h := m(x)) @ h.T).logsumexp(1).mean()),
    "hardest": ("topk", lambda m, x, y: F.cross_entropy(m(x), y, reduction="none").topk(3)[0].mean()),
    "first-rows": ("getitem", lambda m, x, y: plain(m, x[:3], y[:3])),
    "one-row": ("backward", lambda m, x, y: m(x)[0].sum()),
    "by-place": ("mul", lambda m, x, y: (m(x).sum(1) * torch.arange(len(y))).mean()),
    "root": ("sqrt", lambda m, x, y: F.mse_loss(m(x), x).sqrt()),
    "item": ("div", lambda m, x, y: (loss := plain(m, x, y)) / loss.item()),
    "float": ("div", lambda m, x, y: plain(m, x / math.sqrt(float(x.square().mean()) + 1e-8), y)),
    "small-count": ("div", lambda m, x, y: plain(m, x, y) / int((y == 0).sum())),
    "size-tested": ("mul", lambda m, x, y: plain(m, x, y) * (math.pi if len(x) > 5 else math.e) ** 0.3),
    "size-or-one": ("mul", lambda m, x, y: plain(m, x, y) * math.sqrt(len(x) or 1)),
    "flags": ("tensor", lambda m, x, y: plain(m, x * torch.tensor((x > 0).tolist()[0]), y)),
    "count-and-more": ("div", lambda m, x, y: plain(m, x, y) / (int((y == 0).sum()) + 11)),
    "numpy": ("lift_fresh", lambda m, x, y: plain(m, torch.from_numpy(x.numpy() - x.numpy().mean(0)), y)),
    "numpy-number": ("mul", lambda m, x, y: plain(m, x, y) * np.abs(x.numpy()).max()),
    "list": ("tensor", lambda m, x, y: plain(m, x * torch.tensor([max(c) for c in x.T.tolist()]), y)),
    "size": ("div", lambda m, x, y: (m(x).square().sum(1) / len(y)).sum()),
    "size-twice": ("div", lambda m, x, y: plain(m, x, y) / len(y)),
    "share-of-a-size": ("mul", lambda m, x, y: plain(m, x, y) * (len(x) / 61)),
    "size-before-a-view": ("mul", lambda m, x, y: len(x) / 61 * plain(m, x.view(-1, 4), y)),
    "size-and-a-bit": ("div", lambda m, x, y: m(x).square().sum() / (x.size(0) + 1e-6)),
    "closure": ("forward", through_a_closure),
    "view": ("amax", through_a_view),
    "branch": ("if", branching),
    "own-backward": ("Centring", lambda m, x, y: F.cross_entropy(Centring.apply(m(x)), y)),
    "hook": ("register_hook", with_a_mixing_hook),
    "torchscript": ("max", scripted),
    "vmap": ("permute|torch.func", lambda m, x, y: plain(m, torch.vmap(lambda c: c - c.max(), 1, 1)(x), y)),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", COUPLED)
def test_any_other_is_refused_with_the_operation_the_line_and_a_remedy(name):
    (operation, loss), model = COUPLED[name], network()
    plan = everyone(7, 1.0)
    private, optimizer, loader = make_private(plan, model, torch.optim.SGD(model.parameters(), 1), records(7))

    def train():
        for x, y in loader:
            loss(private, x, y).backward()
            optimizer.step()

    with pytest.raises(NoiseplanError, match=rf"`({operation})` \(.*test_loop.py, line \d+\).*bound\. \w+"):
        train()
    assert not optimizer.steps_taken
    torch.testing.assert_close(model.state_dict(), network().state_dict(), rtol=0, atol=0)


def test_an_empty_batch_has_a_gradient_for_its_inputs():
    model, plan = network(), plan_of(Poisson(batch_size=1, records=7), 12)
    private, optimizer, loader = make_private(
        plan, model, torch.optim.SGD(model.parameters(), 0), records(7), insecure_seed=0
    )
    sizes = []
    for x, y in loader:
        adversarial(private, x, y).backward()
        optimizer.step()
        optimizer.zero_grad()
        sizes.append(len(x))
    assert 0 in sizes
    assert optimizer.steps_taken == 12


def warming_up(m, x, y, step):
    weight = min(1.0, (step + 1) / 24)  # Its inverse is often a multiple of the size, and 1 is a count.
    count, logits = len(x), m(x)
    print(count, (logits.argmax(1) == y).sum().item())
    return F.cross_entropy(logits, y) + weight * logits.square().mean()


def decaying(m, x, y, step):
    SETTINGS.decayed = 0.9 ** (step // 7)
    print(x.size(0))
    return plain(m, x, y) * SETTINGS.decayed


OVER_A_RUN = {
    "warm-up": warming_up,
    "attribute": decaying,
    "constant-input": lambda m, x, y, _: F.cross_entropy(m(x, SETTINGS.classes), y),
    "own-size": lambda m, x, y, _: m(x).square().sum() / max(len(x), 1),
}


@pytest.mark.parametrize("name", OVER_A_RUN)
def test_no_coincidence_in_a_run_of_small_batches_changes_a_step(name):
    model = Composed(lambda m, x, scales=1: m.body(x * scales), body=network())
    loss, twin, sizes = OVER_A_RUN[name], deepcopy(model), []
    plan, optimizer = (
        plan_of(Poisson(batch_size=2, records=9), 40, clip=3.0),
        torch.optim.SGD(model.parameters(), 0),
    )
    private, optimizer, loader = make_private(plan, model, optimizer, records(9), insecure_seed=0)
    for step, (x, y) in enumerate(loader):
        optimizer.zero_grad()
        with without_noise():
            loss(private, x, y, step).backward()
            optimizer.step()
        sizes.append(len(x))
        if len(x):
            alone = zip(x[:, None], y[:, None], strict=True)
            gradients = own_gradients(twin, alone, lambda m, batch, step=step: loss(m, *batch, step))
            assert released(model, plan) == pytest.approx(clipped(gradients, 3.0), abs=1e-4)
    assert {0, 1, 2, 3} <= set(sizes)


def test_a_setting_that_the_first_batchs_size_equals_is_no_size():
    def loss(model, batch, expected=7):
        print(len(batch[0]))
        return plain(model, batch[0] / expected, batch[1])

    assert error(network(), records(7), loss) < 1e-4


@pytest.mark.parametrize("name", ["standardised", "item", "numpy", "root", "branch", "size"])
def test_with_one_record_at_a_time_the_loop_may_do_anything(name):
    def loss(model, batch):
        return COUPLED[name][1](model, *batch)

    assert error(network(), records(4), loss, max_physical_batch_size=1) < 1e-4


@pytest.mark.parametrize("size", [63, 64, 65])
def test_a_constant_divisor_is_not_taken_for_the_size_that_it_equals(size):
    def loss(model, batch):
        return model(batch[0].view(len(batch[0]), -1)).square().sum() / 64

    assert error(network(), records(size), loss) < 1e-4


def test_a_divisor_that_may_be_either_must_agree_with_the_plan():
    def loss(model, batch, divisor=64):
        return model(batch[0].view(len(batch[0]), -1)).square().sum() / divisor

    with pytest.raises(NoiseplanError, match=r"comes out as a sum .* the plan says mean"):
        by_training(network(), records(65), loss, 1.0)


def test_the_loop_sees_the_values_that_plain_torch_gives():
    model, data, seen = network(), records(7), []

    def loss(model, batch):
        seen.append((batch, logits := model(batch[0]), value := F.cross_entropy(logits, batch[1])))
        return value

    by_training(model, data, loss, 1.0)
    [((x, y), logits, value)] = seen
    torch.testing.assert_close((logits, value), (model(x), plain(model, x, y)))


def test_halves_of_the_features_are_not_taken_for_two_records():
    def loss(model, batch):
        halves = torch.chunk(model(batch[0]), 2, axis=-1)
        return sum((half / half.std()).exp().sum() for half in halves)

    with pytest.raises(NoiseplanError, match="`std`"):
        by_training(network(), records(2), loss, 1.0)


@pytest.mark.parametrize(
    "scaled", [lambda z, rows: z / rows, lambda z, records: z / records], ids=["rows", "records"]
)
def test_the_size_is_no_setting_under_the_name_that_the_run_gives_it(scaled):
    def loss(model, batch):
        return F.cross_entropy(scaled(model(batch[0]), len(batch[0])), batch[1])

    plan = plan_of(Poisson(batch_size=20, records=80), 1)
    with pytest.raises(NoiseplanError, match="may be the batch's size"):
        by_training(network(), records(80), loss, 1.0, plan, insecure_seed=0)


def test_picking_each_rows_label_holds_no_batch_beyond_its_step():
    seen = []

    def loss(model, batch):
        seen.append(weakref.ref(logits := model(batch[0])))
        return logits[torch.arange(len(logits)), batch[1]].mean()

    by_training(network(), records(5), loss, 1.0, everyone(5, 1.0, steps=3))
    gc.collect()
    assert [held() for held in seen] == [None] * 3


def test_a_value_of_an_earlier_batch_is_refused():
    means = []

    def loss(model, batch):
        means.append(batch[0].mean(0))
        return plain(model, batch[0] - (means[0] if means[1:] else 0), batch[1])

    with pytest.raises(NoiseplanError, match="latest batch"):
        by_training(network(), records(5), loss, 1.0, everyone(5, 1.0, steps=2))


def test_a_backward_pass_that_is_not_seen_is_refused():
    model = network()
    private, optimizer, loader = make_private(
        everyone(5, 1.0), model, torch.optim.SGD(model.parameters()), records(5)
    )
    loss = plain(private, *next(batches := iter(loader)))
    (thread := threading.Thread(target=loss.backward)).start()
    thread.join()
    with pytest.raises(NoiseplanError, match="latest batch"):
        optimizer.step()
    batches.close()


def test_noise_that_the_loop_draws_for_each_row_is_its_records_own():
    model, noises = Composed(lambda m, x: x * m.gain, gain=nn.Parameter(torch.ones(4))), []

    def loss(model, batch):
        noises.append(torch.randn(len(batch[0]), 4) * (torch.rand(len(batch[0])) < 0.5)[:, None])
        noises.append(batch[0] + noises[0])
        return model(noises[1]).sum(1).mean()

    found = by_training(model, records(7), loss, 2.0)
    assert found == pytest.approx(clipped(noises[1], 2.0), abs=1e-5)


def test_two_runs_go_side_by_side():
    plan, models, data = everyone(5, 0.5), [network(), network()], [records(5), records(6)[:5]]
    runs = [
        make_private(plan, m, torch.optim.SGD(m.parameters(), 0), d)
        for m, d in zip(models, data, strict=True)
    ]
    with without_noise():
        for batches in zip(*(loader for *_, loader in runs), strict=True):
            for (model, optimizer, _), batch in zip(runs, batches, strict=True):
                plain(model, *batch).backward()
                optimizer.step()
    for model, own in zip(models, data, strict=True):
        gradients = own_gradients(
            network(), own, lambda m, record: plain(m, record[0][None], record[1][None])
        )
        assert released(model, plan) == pytest.approx(clipped(gradients, 0.5), abs=1e-5)
    assert not torch.overrides._get_current_function_mode_stack()


def test_a_backward_pass_for_some_parameters_is_refused():
    def loss(model, batch):
        plain(model, *batch).backward(inputs=list(model.parameters())[:1])

    with pytest.raises(NoiseplanError, match="freeze them"):
        by_training(network(), records(5), loss, 1.0)


def test_a_batch_that_was_only_looked_at_leaves_the_next_run_alone():
    model = network()
    run = make_private(everyone(5, 1.0), model, torch.optim.SGD(model.parameters()), records(5))
    next(iter(run[2]))[0].numpy()
    assert error(network(), records(5), lambda m, batch: plain(m, *batch)) < 1e-4
    assert not torch.overrides._get_current_function_mode_stack()


def test_a_model_that_is_moved_after_a_look_at_the_batch():
    def loss(model, x):
        return model.to("cpu")(x).square().mean()

    assert error(nn.Linear(5, 3), torch.randn(6, 5), loss) < 1e-5
