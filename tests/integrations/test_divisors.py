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

from .plans import plan_of
from .support import flat, noise_only, observe, release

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


def accumulated(logits, y):
    return sum(each(logits, y)[i].sum() / max(1, (y[i] >= 0).sum().item()) for i in range(len(y))) / len(y)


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
    "accumulated": accumulated,
}

REFUSED = {
    "plain-number": lambda logits, y: each(logits, y).sum() / (y >= 0).sum().item(),
    "picked-length": lambda logits, y: (picked := each(logits, y)[y >= 0]).sum() / len(picked),
    "sum-of-weights": lambda logits, y: (each(logits, y) * (w := WEIGHTS[y.clamp(min=0)])).sum() / w.sum(),
    "root": lambda logits, y: each(logits, y).mean().sqrt(),
    "dice": lambda logits, y: (logits[..., 0].sigmoid() * (y > 0)).sum() / logits[..., 0].sigmoid().sum(),
    "own-value": lambda logits, y: (loss := each(logits, y).mean()) / loss.detach(),
    "standardised-targets": lambda logits, y: F.mse_loss(logits[..., 0], y / y.float().std()),
    "class-counts": lambda logits, y: flattened(logits, y, weight=1 / y[y >= 0].bincount()),
    "time-first": lambda logits, y: flattened(logits.transpose(0, 1).contiguous(), y.T.contiguous()),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_a_mean_over_tokens_becomes_the_mean_of_the_records_own_losses(name):
    def loss(model, x, y):
        return ACCEPTED[name](model(x), y)

    data, model = sentences(), nn.Linear(4, CLASSES)
    expected = record_by_record(model, loss, *data)
    assert clipped_sum(model, loss, *data) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", REFUSED)
def test_any_other_statistic_of_the_batch_is_refused_with_the_remedy(name):
    data, model = sentences(), nn.Linear(4, CLASSES)
    with pytest.raises(NoiseplanError, match="token_loss"):
        clipped_sum(model, lambda model, x, y: REFUSED[name](model(x), y), *data)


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


def test_two_runs_share_one_backward_pass_in_half_precision():
    def loss(model, x, y):
        with torch.autocast("cpu", torch.bfloat16):
            return flattened(model(x), y)

    def both(model, x, y):
        return loss(model, x, y) + loss(other, *next(iter(loader)))

    data, model, other = sentences(), nn.Linear(4, CLASSES), nn.Linear(4, CLASSES)
    optimizer = torch.optim.SGD(other.parameters())
    other, _, loader = make_private(plan_with(), other, optimizer, TensorDataset(*data))
    expected = record_by_record(model, loss, *data)
    assert clipped_sum(model, both, *data) == pytest.approx(expected, abs=0.03)
    assert len(torch.overrides._get_current_function_mode_stack()) == 1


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
