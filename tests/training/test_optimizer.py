"""The private optimizer behaves as torch's own do, and its step is the certified one under any settings."""

import copy
import pickle

import numpy as np
import pytest
import torch
from randomgen import ChaCha
from torch.optim.swa_utils import AveragedModel
from torch.utils._python_dispatch import TorchDispatchMode

import noiseplan as npl
from noiseplan.errors import NoiseplanError
from noiseplan.training import clipping
from noiseplan.training.noise.randomness import Randomness

from ..support.loops import classifier, flat, named_plan, train_step
from ..support.plans import plan_of


def finish(model, optimizer, loader):
    for batch in loader:
        train_step(model, optimizer, batch)
    return flat(model)


@pytest.mark.parametrize("copier", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_the_settings_cannot_step_and_harms_no_run(copier):
    plan = named_plan("fixed-correlated")
    expected, run = finish(*classifier(plan, insecure_seed=0)), classifier(plan, insecure_seed=0)
    train_step(*run[:2], next(iter(run[2])))
    twin = copier(run[1])
    assert (twin.param_groups[0]["lr"], set(twin.state_dict())) == (0.1, {"state", "param_groups"})
    with pytest.raises(NoiseplanError, match="copy of a private optimizer"):
        twin.step()
    assert np.array_equal(finish(*run), expected)
    assert np.array_equal(finish(*classifier(plan, insecure_seed=0)), expected)


def test_hooks_run_once_an_update_and_can_be_removed():
    (model, optimizer, loader), seen = classifier(named_plan("poisson"), max_physical_batch_size=2), []
    optimizer.register_step_pre_hook(lambda own, *_: seen.append((own.steps_taken, flat(model))))
    optimizer.register_step_post_hook(lambda own, *_: seen.append((own.steps_taken, flat(model))))
    optimizer.register_step_post_hook(lambda *_: pytest.fail("It was removed.")).remove()
    start, end = flat(model), finish(model, optimizer, loader)
    assert [step for step, _ in seen] == sorted([*range(1, 10)] * 2)
    assert np.array_equal([seen[0][1], seen[-1][1]], [start, end])


def test_hooks_may_rewrite_the_state():
    optimizer, seen = classifier(named_plan("fixed"))[1], []
    optimizer.register_state_dict_pre_hook(lambda _: seen.append("saving"))
    optimizer.register_state_dict_post_hook(lambda _, state: {"wrapped": state})
    optimizer.register_load_state_dict_pre_hook(lambda _, state: state["wrapped"])
    optimizer.register_load_state_dict_post_hook(lambda _: seen.append("loaded"))
    optimizer.load_state_dict(state := optimizer.state_dict())
    assert (list(state), seen) == (["wrapped"], ["saving", "loaded"])


def test_weight_averaging():
    model, optimizer, loader = classifier(named_plan("fixed"))
    average, path = AveragedModel(model), []
    for batch in loader:
        train_step(model, optimizer, batch)
        average.update_parameters(model)
        path.append(flat(model))
    assert flat(average) == pytest.approx(np.mean(path, axis=0), abs=1e-6)


def test_every_draw_is_from_a_cipher_by_default():
    assert isinstance(
        Randomness.create(secure=False, insecure_seed=None).stream("batch").bit_generator, ChaCha
    )


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="This torch has one setting.")
def test_a_step_leaves_the_precision_following_its_parent(monkeypatch):
    torch.backends.cuda.matmul.fp32_precision = "none"
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    finish(*classifier(named_plan("any")))
    torch.backends.fp32_precision = "ieee"
    assert torch.backends.cuda.matmul.fp32_precision == "ieee"


class Rounding(TorchDispatchMode):
    """A processor with fast products: it rounds their operands whenever torch's settings allow that."""

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        is_product = function.overloadpacket.__name__ in (
            "mm",
            "bmm",
            "addmm",
            "mv",
            "addmv",
            "baddbmm",
            "dot",
        )
        if is_product and precision() not in ("highest", "ieee", "none"):
            args = [x.bfloat16().to(x.dtype) if isinstance(x, torch.Tensor) else x for x in args]
        return function(*args, **kwargs or {})


NEWER = getattr(torch.backends.mkldnn, "matmul", None)


def precision():
    return NEWER.fp32_precision if NEWER else torch.get_float32_matmul_precision()


@pytest.mark.parametrize("setting", ["high", "medium", *["bf16"] * bool(NEWER)])
def test_fast_products_let_no_record_add_more_than_a_clip(setting, monkeypatch):
    norms, clipped_sum = [], clipping.Clipper.clipped_sum

    def rounded(*args):
        with Rounding():
            norms.append((total := clipped_sum(*args)).double().norm().item())
        return total

    monkeypatch.setattr(clipping.Clipper, "clipped_sum", rounded)
    plan = plan_of(npl.AnyBatches(batch_size=1), 30, clip=0.01)
    try:
        setattr(
            NEWER, "fp32_precision", setting
        ) if setting == "bf16" else torch.set_float32_matmul_precision(setting)
        before = precision()
        finish(*classifier(plan))
        assert precision() == before
        assert setting == "bf16" or torch.get_float32_matmul_precision() == setting
    finally:
        torch.set_float32_matmul_precision("highest")
    assert 0.0099 < max(norms) <= 0.01 * (1 + 1e-5)
