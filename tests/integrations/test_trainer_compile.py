"""Each way to ask PlanTrainer for torch.compile reaches the backend, and changes no result and no file."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch._dynamo.backends import registry
from transformers import default_data_collator

from noiseplan.privacy.sampling import FixedOrder

from ..support.loops import flat
from ..support.plans import plan_of
from ..support.trainers import language_model, quick_and_offline, trainer_for  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error:.*cannot be compiled", "error:Some records run uncompiled")


class Regression(nn.Module):
    _keys_to_ignore_on_save = None

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))

    def forward(self, x, labels):
        return {"loss": (self.body(x)[:, 0] - labels).square().mean()}


def trainer_of(folder, model, **arguments):
    records = [{"x": [i / 6, 1.0, -0.5], "labels": float(i % 2), "unused": 0} for i in range(6)]
    return trainer_for(
        plan_of(FixedOrder(batch_size=3, records=6), 4, 2),
        folder,
        model=model,
        train_dataset=records,
        data_collator=default_data_collator,
        arguments={"save_strategy": "steps", "save_steps": 2} | arguments,
    )


@pytest.mark.parametrize("way", ["arguments", "wrapper", "in place", "by block"])
def test_the_private_passes_are_compiled(way, tmp_path, monkeypatch):
    def backend(graph, _, mode=None):
        return lambda *inputs: modes.append(mode) or graph(*inputs)

    def compiling():
        model, options = Regression(), {"backend": backend, "mode": "max-autotune"}
        if way == "in place":
            model.compile(**options)
        if way == "by block":
            model.body = torch.compile(model.body, **options)
        model = torch.compile(model, **options) if way == "wrapper" else model
        return trainer_of(tmp_path, model, **arguments if way == "arguments" else {})

    registry.list_backends()  # loads them
    monkeypatch.setitem(registry._COMPILER_FNS, "eager", backend)  # Accelerate takes only names it knows.
    modes, arguments = [], {"torch_compile_backend": "eager", "torch_compile_mode": "max-autotune"}
    trainer_of(tmp_path / "plain", plain := Regression()).train()
    (trainer := compiling()).train()
    assert modes == ["max-autotune"] * 4
    assert flat(trainer.model) == pytest.approx(flat(plain), abs=1e-6)
    assert load_file(tmp_path / "checkpoint-4/model.safetensors").keys() == plain.state_dict().keys()
    (resumed := compiling()).train(True)
    assert flat(resumed.model) == pytest.approx(flat(plain), abs=1e-6)


def test_an_adapter_in_a_compiled_block_is_saved_under_its_ordinary_keys(tmp_path):
    plan, model = plan_of(FixedOrder(batch_size=3, records=18), 1), language_model()
    trainer_for(plan, tmp_path, model=model).save_model(str(tmp_path / "plain"))
    blocks = model.get_base_model().transformer.h
    blocks[0] = wrapper = torch.compile(blocks[0], backend="eager")
    trainer_for(plan, tmp_path, model=model).save_model()
    plain, found = (load_file(x / "adapter_model.safetensors") for x in (tmp_path / "plain", tmp_path))
    assert found.keys() == plain.keys()
    assert blocks[0] is wrapper
