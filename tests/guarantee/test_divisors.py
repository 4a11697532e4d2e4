"""A loss that divides by something of its batch is corrected or refused, and a sound one is left alone."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import noiseplan as npl
from noiseplan.errors import NoiseplanError
from noiseplan.integrations.opacus import make_private
from noiseplan.privacy.sampling import FixedOrder

from ..support.loops import Composed, flat, noise_only, observe, release
from ..support.plans import plan_of

RECORDS, LENGTH, CLASSES = 6, 5, 3
WEIGHTS = torch.tensor([0.5, 1.0, 4.0])


def plan_with(**options):
    return plan_of(FixedOrder(batch_size=RECORDS, records=RECORDS), 1, **{"clip": 50.0} | options)


def sentences():
    torch.manual_seed(0)
    labels = torch.randint(CLASSES, (RECORDS, LENGTH))
    labels[torch.arange(LENGTH) >= torch.tensor([5, 1, 2, 0, 4, 5])[:, None]] = -100
    return torch.randn(RECORDS, LENGTH, 4), labels


def clipped_sum(model, loss, inputs, labels, plan=None):
    plan = plan or plan_with()
    [noise], _ = observe(plan, *noise_only(plan, len(flat(model)), RECORDS, insecure_seed=0))
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.0)
    private, optimizer, loader = make_private(
        plan, model, optimizer, TensorDataset(inputs, labels), insecure_seed=0
    )
    for x, y in loader:
        loss(private, x, y).backward()
        optimizer.step()
    return release(model, plan) - noise


def record_by_record(model, loss, inputs, labels, clip=50.0):
    parameters, total = [p for p in model.parameters() if p.requires_grad], 0
    for x, y in zip(inputs, labels, strict=True):
        if (y >= 0).any():
            gradient = torch.cat(
                [g.flatten() for g in torch.autograd.grad(loss(model, x[None], y[None]), parameters)]
            )
            total += gradient.numpy() * min(1, clip / float(gradient.norm()))
    return total


def each(logits, y):
    return F.cross_entropy(logits.transpose(1, 2), y, reduction="none")


def flattened(logits, y, **options):
    return F.cross_entropy(logits.view(-1, CLASSES), y.view(-1), **options)


def in_place(logits, y):
    loss = each(logits, y).sum()
    loss /= (y >= 0).sum()
    return loss


def looped(logits, y):
    pairs = zip(logits, y, strict=True)
    return torch.stack(
        [F.cross_entropy(a, b, reduction="sum") / (b >= 0).sum().clamp(min=1) for a, b in pairs]
    ).mean()


def filled_mask(logits, y):
    mask = torch.zeros(y.shape)
    mask[y >= 0] = 1
    return (logits[..., 0].square() * mask).sum() / mask.sum()


def weighted_tasks(logits, y):
    return (torch.stack([flattened(logits, y), logits.square().mean()]) * WEIGHTS[:2]).sum()


def pooled_by_owner(logits, y):
    owners = torch.arange(len(y)).repeat_interleave(LENGTH)
    return torch.stack([logits.flatten(0, 1)[owners == i].mean(0) for i in range(len(y))]).square().mean()


def dice_by_class(logits, y):
    guess, truth = logits.softmax(2), F.one_hot(y.clamp(min=0), CLASSES)
    return ((guess * truth).sum((0, 1)) / (guess + truth).sum((0, 1))).mean()


def balanced(logits, y, dim=None, reduction="mean"):
    truth = F.one_hot(y.clamp(min=0), CLASSES).float()
    odds = (1 - truth).sum(dim) / truth.sum(dim)
    return F.binary_cross_entropy_with_logits(logits, truth, pos_weight=odds, reduction=reduction).mean()


# Each gives on a batch what it gives on the records one at a time.
ACCEPTED = {
    "flattened": flattened,
    "transposed": lambda logits, y: nn.CrossEntropyLoss()(logits.transpose(1, 2), y),
    "smoothed": lambda logits, y: flattened(logits, y, label_smoothing=0.1),
    "nll": lambda logits, y: F.nll_loss(logits.log_softmax(2).flatten(0, 1), y.flatten()),
    "other-ignored-label": lambda logits, y: flattened(logits, y.where(y >= 0, -1), ignore_index=-1),
    "masked": lambda logits, y: (each(logits, y) * (y >= 0)).sum() / (y >= 0).sum(),
    "floored": lambda logits, y: each(logits, y).sum() / (y >= 0).float().sum().clamp(min=1),
    "guarded": lambda logits, y: each(logits, y).sum() / ((y >= 0).sum() + 1e-9),
    "by-entry": lambda logits, y: (logits.square() * (y >= 0)[..., None]).sum() / ((y >= 0).sum() * CLASSES),
    "in-place": in_place,
    "summed-then-divided": lambda logits, y: flattened(logits, y, reduction="sum") / (y >= 0).sum(),
    "picked-logits": lambda logits, y: F.cross_entropy(logits[y >= 0], y[y >= 0]),
    "picked-losses": lambda logits, y: each(logits, y)[y >= 0].mean(),
    "two-terms": lambda logits, y: 0.3 * flattened(logits, y) + logits[y >= 0].square().mean(),
    "weighted-l1": lambda logits, y: F.l1_loss(logits[..., 0], y.float(), weight=(y >= 0).float()),
    "token-loss": npl.token_loss,
    "own-counts": lambda logits, y: (each(logits, y).sum(1) / (y >= 0).sum(1).clamp(min=1)).mean(),
    "every-position": lambda logits, y: each(logits, y).mean(),
    "looped": looped,
    "sum-over-length": lambda logits, y: each(logits, y).sum() / y.shape[1] / (y >= 0).sum(),
    "time-first": lambda logits, y: flattened(logits.transpose(0, 1).contiguous(), y.T.contiguous()),
    "filled-mask": filled_mask,
    "picked-and-flattened": lambda logits, y: logits[y >= 0].view(-1).square().mean(),
}

# These only look like statistics of the batch. They score unlabelled tokens too.
SOUND = {
    "weighted-tasks": weighted_tasks,
    "pooled-by-owner": pooled_by_owner,
    "mean-by-class": lambda logits, y: (logits.square().mean((0, 1)) * WEIGHTS).sum(),
    "own-weights": lambda logits, y: (logits * (w := WEIGHTS.to(logits)) / w.sum()).square().mean(),
    "new-weights": lambda logits, y: (logits * (w := logits.new_ones(3)) / w.sum()).square().mean(),
    "squared-norm": lambda logits, y: logits.norm() ** 2 / len(y),
    "one-norm": lambda logits, y: torch.norm(logits, 1) / len(y),
    "numpy-index": lambda logits, y: sum(logits[i].norm() for i in np.arange(len(y))) / len(y),
    "tensor-index": lambda logits, y: sum(logits[i].norm() for i in torch.arange(len(y))) / len(y),
}

REFUSED = {
    "plain-number": lambda logits, y: each(logits, y).sum() / (y >= 0).sum().item(),
    "all-but-padding": lambda logits, y: each(logits, y).sum() / (y.numel() - (y < 0).sum()),
    "count-times-rows": lambda logits, y: each(logits, y).sum() / (len(y) * (y >= 0).sum()),
    "number-times-length": lambda logits, y: each(logits, y).sum() / ((y >= 0).sum().item() * y.shape[1]),
    "picked-length": lambda logits, y: (picked := each(logits, y)[y >= 0]).sum() / len(picked),
    "sum-of-weights": lambda logits, y: (each(logits, y) * (w := WEIGHTS[y.clamp(min=0)])).sum() / w.sum(),
    "root": lambda logits, y: each(logits, y).mean().sqrt(),
    "dice": lambda logits, y: (logits[..., 0].sigmoid() * (y > 0)).sum() / logits[..., 0].sigmoid().sum(),
    "own-value": lambda logits, y: (loss := each(logits, y).mean()) / loss.detach(),
    "standardised-targets": lambda logits, y: F.mse_loss(logits[..., 0], y / y.float().std()),
    "class-counts": lambda logits, y: flattened(logits, y, weight=1 / y[y >= 0].bincount()),
    "time-first-picks": lambda logits, y: each(logits, y).T[y.T >= 0].mean(),
    "dice-by-class": dice_by_class,
    "balanced-by-class": lambda logits, y: balanced(logits, y, dim=(0, 1)),
    "balanced-unreduced": lambda logits, y: balanced(logits, y, reduction="none"),
    "root-by-class": lambda logits, y: logits.square().mean(0).sqrt().mean(),
    "root-by-task": lambda logits, y: torch.stack([logits.square().mean()] * 2).sqrt().sum(),
    "norm": lambda logits, y: logits.norm(),
    "batch-norm": lambda logits, y: F.batch_norm(logits, None, None, training=True)[:, 0].exp().mean(),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_a_mean_over_tokens_becomes_the_mean_of_the_records_own_losses(name):
    def loss(model, x, y):
        return ACCEPTED[name](model(x), y)

    data, model = sentences(), nn.Linear(4, CLASSES)
    expected = record_by_record(model, loss, *data)
    assert clipped_sum(model, loss, *data) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", SOUND)
def test_a_sum_over_the_records_is_left_alone_however_it_is_written(name):
    def loss(model, x, y):
        return SOUND[name](model(x), y)

    (inputs, labels), model = sentences(), nn.Linear(4, CLASSES)
    data = inputs, labels.clamp(min=0)
    expected = record_by_record(model, loss, *data)
    assert clipped_sum(model, loss, *data) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", REFUSED)
def test_any_other_statistic_of_the_batch_is_refused_with_the_remedy(name):
    data, model = sentences(), nn.Linear(4, CLASSES)
    with pytest.raises(
        NoiseplanError, match=r"test_divisors.py, line \d+.*(token_loss|Keep the computation in torch)"
    ):
        clipped_sum(model, lambda model, x, y: REFUSED[name](model(x), y), *data)


def test_outputs_that_broadcast_against_every_records_target_are_refused():
    def loss(model, x, y):
        return (model(x[:, 0]) - y[:, 0]).square().mean()

    with pytest.raises(NoiseplanError, match="squeeze"):
        clipped_sum(nn.Linear(4, 1), loss, *sentences())


@pytest.mark.parametrize("divided", [lambda loss, _: loss / 4, lambda loss, parts: loss / parts])
def test_a_constant_divisor_that_a_logged_count_comes_to_equal_is_no_count(divided):
    plan, model = plan_of(FixedOrder(batch_size=RECORDS, records=RECORDS), 4), nn.Linear(4, CLASSES)
    optimizer = torch.optim.SGD(model.parameters())
    model, optimizer, loader = make_private(plan, model, optimizer, TensorDataset(*sentences()))
    logged, parts = [], 4
    for x, y in loader:
        logged.append(((y >= 0).sum(1) >= optimizer.steps_taken).sum().item())
        divided(model(x).square().sum(), parts).backward()
        optimizer.step()
    assert logged == [6, 5, 4, 3]


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled_code_is_corrected_too(fullgraph):
    def loss(model, x, y):
        return flattened(model(x), y)

    data, model = sentences(), nn.Linear(4, CLASSES)
    expected = record_by_record(model, loss, *data)
    compiled = torch.compile(loss, backend="eager", fullgraph=fullgraph)
    assert clipped_sum(model, compiled, *data) == pytest.approx(expected, abs=1e-3)
    graphs = []
    torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)(data[0])
    assert graphs  # compiling is back after the run


def test_a_compiled_model_trains_on_a_batch_whose_iterator_is_gone():
    def trained(wrap):
        model = Composed(lambda m, x, y: flattened(m.layer(x), y), layer=copy.deepcopy(layer))
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        model, optimizer, loader = make_private(plan_with(), model, optimizer, data, insecure_seed=0)
        wrap(model)(*next(iter(loader))).backward()
        optimizer.step()
        return flat(model)

    data, layer = TensorDataset(*sentences()), nn.Linear(4, CLASSES)
    compiled = trained(lambda model: torch.compile(model, backend="eager"))
    assert compiled == pytest.approx(trained(lambda model: model), abs=1e-4)


def test_a_users_mode_ends_with_its_block_though_a_batch_was_drawn_in_it():
    model = nn.Linear(4, CLASSES)
    optimizer = torch.optim.SGD(model.parameters())
    batches = iter(make_private(plan_with(), model, optimizer, TensorDataset(*sentences()))[2])
    with torch.device("cpu"), torch.overrides.BaseTorchFunctionMode() as own:
        next(batches)
    [watching] = torch.overrides._get_current_function_mode_stack()
    batches.close()
    assert watching is not own


def test_class_weights_still_weigh_each_record():
    def loss(model, x, y, reduction="mean"):
        return F.cross_entropy(model(x)[:, 0], y[:, 0], WEIGHTS, reduction=reduction)

    data, model = sentences(), nn.Linear(4, CLASSES)
    expected = record_by_record(model, lambda *args: loss(*args, "sum"), *data)
    assert clipped_sum(model, loss, *data) == pytest.approx(expected, abs=1e-3)


def test_statistics_that_are_only_logged_change_nothing():
    def loss(model, x, y):
        logits = model(x)
        value = flattened(logits, y)
        logged.append(
            ((logits.argmax(2) == y).sum() / (y >= 0).sum(), value.exp(), value.item(), logits.std())
        )
        return value

    logged, data, model = [], sentences(), nn.Linear(4, CLASSES)
    expected = record_by_record(model, loss, *data)
    assert clipped_sum(model, loss, *data) == pytest.approx(expected, abs=1e-3)


def test_torchs_losses_are_their_own_again_after_a_run_or_a_crash():
    (inputs, labels), model = sentences(), nn.Linear(4, CLASSES)
    with pytest.raises(ZeroDivisionError):
        clipped_sum(copy.deepcopy(model), lambda model, x, y: 1 / 0, inputs, labels)
    clipped_sum(model, lambda model, x, y: flattened(model(x), y), inputs, labels)
    assert not torch.overrides._get_current_function_mode_stack()


def test_the_loss_that_a_language_model_returns():
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2Config, GPT2LMHeadModel

    def loss(model, x, y):
        positions = torch.arange(LENGTH)[None]
        return model(input_ids=x, attention_mask=(y >= 0).long(), position_ids=positions, labels=y).loss

    _, labels = sentences()
    labels[[1, 3], :2] = 1  # a causal model scores no first token
    sizes = {"vocab_size": CLASSES, "n_positions": LENGTH, "n_embd": 8, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=0.5))
    adapter = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    model = get_peft_model(model, adapter).eval()
    expected = record_by_record(model, loss, labels.clamp(min=0), labels)
    assert np.linalg.norm(expected) > 0.5
    assert clipped_sum(model, loss, labels.clamp(min=0), labels) == pytest.approx(expected, abs=1e-3)
