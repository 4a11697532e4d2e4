"""Models that were patched, hooked, copied or that write into themselves get torch's update, or a refusal."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, linear
from torch.utils.data import TensorDataset

from noiseplan.errors import NoiseplanError
from noiseplan.integrations.opacus import make_private
from noiseplan.training.batches.sampler import Sampler

from ..support.loops import Composed, classifier, flat, named_plan, noise_only, observe, release, train_step


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def private(model, inputs=None, name="fixed", **options):
    data = TensorDataset(torch.randn(18, 5) if inputs is None else inputs, torch.arange(18) % 3)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    return make_private(named_plan(name), model, optimizer, data, insecure_seed=0, **options)


def train(model, optimizer, loader):
    for batch in loader:
        train_step(model, optimizer, batch)


def first_step(model, **options):
    """The first release, its noise, and what torch's own backward passes give for its clipped sum."""
    plan, inputs = named_plan("fixed"), torch.randn(18, 5)
    [noise], [batch] = observe(plan, *noise_only(plan, len(flat(model)), insecure_seed=0), until=1)
    expected = 0
    for index in batch:
        model.zero_grad()
        cross_entropy(model(inputs[[index]]), torch.tensor([index % 3])).backward()
        gradient = torch.cat([p.grad.flatten() for p in model.parameters()]).numpy()
        expected += gradient * min(1, plan.clip / np.linalg.norm(gradient))
    model, optimizer, loader = private(model, inputs, **options)
    train_step(model, optimizer, next(iter(loader)))
    return release(model, plan), noise, expected


@pytest.mark.parametrize("edit", ["instance", "closure", "class", "hook"])
def test_a_layer_that_computes_something_else(edit, monkeypatch):
    layer = nn.Linear(5, 3)
    if edit == "instance":
        layer.forward = lambda x: linear(x, layer.weight.tanh() * 3, layer.bias)
    elif edit == "closure":
        layer.forward = lambda x, weight=layer.weight: linear(x, weight * 3, layer.bias)
    elif edit == "class":
        monkeypatch.setattr(nn.Linear, "forward", lambda self, x: linear(x, self.weight * 3, self.bias))
    else:
        layer.register_forward_hook(lambda _, __, output: output * 3)
    released, noise, expected = first_step(nn.Sequential(layer))
    assert released - noise == pytest.approx(expected, abs=1e-4)


def test_a_mask_on_a_weights_gradient_holds_in_the_clip_and_the_noise():
    layer, mask = nn.Linear(5, 3), torch.rand(3, 5) < 0.5
    layer.weight.register_hook(lambda gradient: gradient * mask)
    released, noise, expected = first_step(layer)
    assert released == pytest.approx(expected + noise * np.append(mask, [1, 1, 1]), abs=1e-4)


def test_any_other_hook_sees_the_noisy_gradient():
    plain, hooked, seen = nn.Linear(5, 3), nn.Linear(5, 3), []
    hooked.load_state_dict(plain.state_dict())
    hooked.weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    hooked.bias.register_post_accumulate_grad_hook(lambda parameter: seen.append(parameter.grad))
    for layer in (plain, hooked):
        model, optimizer, loader = private(layer, torch.ones(18, 5))
        train_step(model, optimizer, next(iter(loader)))
    assert torch.equal(hooked.weight.grad, plain.weight.grad.clamp(-0.1, 0.1))
    assert torch.equal(torch.stack(seen), plain.bias.grad[None])


@pytest.mark.parametrize("table", [nn.Embedding, nn.EmbeddingBag])
def test_a_padding_row_stays_where_it_is(table):
    model = nn.Sequential(table(6, 4, padding_idx=2), nn.Flatten())
    before = model[0].weight.detach().clone()
    train(*private(model, torch.randint(6, (18, 3))))
    assert (model[0].weight != before).any(1).tolist() == [True, True, False, True, True, True]


def pickled(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_an_ordinary_model_and_leaves_the_run_alone(duplicate):
    model, optimizer, loader = classifier(named_plan("fixed"), insecure_seed=0)
    for inputs, targets in loader:
        twin, plain = duplicate(model), nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))
        plain.load_state_dict(model._module.state_dict())
        for other in (twin, plain):
            other.zero_grad()
            other(torch.ones(3, 5)).square().sum().backward()
        assert all(
            torch.equal(a.grad, b.grad) for a, b in zip(twin.parameters(), plain.parameters(), strict=True)
        )
        train_step(model, optimizer, (inputs, targets))
    train(*(untouched := classifier(named_plan("fixed"), insecure_seed=0)))
    assert np.array_equal(flat(model), flat(untouched[0]))
    train(*private(twin.to_standard_module()))


def test_a_saved_model_holds_no_record():
    model, _, loader = private(nn.Sequential(nn.Linear(5, 3)), torch.full((18, 5), 1234.5))
    model(next(iter(loader))[0]).sum().backward()
    torch.save(model, file := io.BytesIO())
    assert np.float32(1234.5).tobytes() not in file.getvalue()


def writing(write, after=0):
    def forward(model, x):
        if len(passes) >= after:
            write(model, x.detach().sum(0))
        passes.extend([None] * torch.is_grad_enabled())
        return model.layer(x)

    passes, model = [], Composed(forward, layer=nn.Linear(5, 3), frozen=nn.Parameter(torch.zeros(5), False))
    model.register_buffer("total", torch.zeros(5))
    return model


WRITES = {
    "in-place": lambda model, value: model.total.add_(value),
    "through-data": lambda model, value: model.total.data.add_(value),
    "assigned": lambda model, value: setattr(model, "total", model.total + value),
    "new": lambda model, value: model.register_buffer("other", value),
    "frozen": lambda model, value: model.frozen.add_(value),
}


@pytest.mark.parametrize("after", [0, 7])
@pytest.mark.parametrize("write", WRITES)
def test_a_pass_that_keeps_records_in_the_model_is_refused_whenever_it_comes(write, after):
    model = writing(WRITES[write], after)
    run = private(model)
    with pytest.raises(NoiseplanError, match="keep records without noise"):
        train(*run)
    assert run[1].steps_taken == after
    assert not any(buffer.any() for buffer in model.buffers())


def test_the_stand_in_of_an_empty_batch_is_guarded_too(monkeypatch):
    monkeypatch.setattr(Sampler, "batch", lambda _, step: np.arange(4 if step else 0))
    run = private(writing(WRITES["in-place"]), name="poisson")
    with pytest.raises(NoiseplanError, match="buffer 'total'"):
        train(*run)
    assert not run[0].total.any()


def test_a_pass_without_gradients_is_guarded_too():
    model, _, loader = private(writing(WRITES["in-place"]))
    with torch.no_grad(), pytest.raises(NoiseplanError, match="buffer 'total'"):
        model(next(iter(loader))[0])
