"""The model that make_private returns stands in for the user's own."""

import copy

import pytest
import torch
from torch import nn

from ..gradients.test_edited_models import private
from ..support.loops import Composed


def small():
    return nn.Sequential(nn.Linear(5, 3))


def test_generate_and_save_pretrained(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=9, n_positions=8, n_embd=4, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=None
    )
    model, optimizer, loader = private(transformers.GPT2LMHeadModel(config), torch.randint(9, (18, 3)))
    for tokens, _ in loader:
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    model.generation_config = transformers.GenerationConfig(max_new_tokens=3)
    model.save_pretrained(tmp_path, state_dict=model.state_dict())
    saved, prompt = transformers.GPT2LMHeadModel.from_pretrained(tmp_path), torch.tensor([[1, 2]])
    assert torch.equal(saved(prompt).logits, model.eval()(prompt).logits)
    assert model.generate(prompt).tolist() == saved.generate(prompt).tolist()
    assert model.generate(prompt).shape == (1, 5)


def test_attributes_are_the_models_own():
    inner = Composed(lambda m, x: m.body(x), body=small(), width=5, batch_first=False).eval()
    model, _, _ = private(inner)
    model.width += 1
    assert (inner.width, inner.batch_first, model.training) == (6, False, False)
    with pytest.raises(AttributeError, match="height"):
        _ = model.height


def test_a_model_that_copies_itself_is_copied_with_its_wrapper():
    model, _, _ = private(nn.utils.parametrizations.weight_norm(nn.Linear(5, 3)))
    assert type(copy.deepcopy(model)) is type(model)


@pytest.mark.parametrize("hold", [lambda m: m, lambda m: nn.ModuleDict({"held": m})], ids=["alone", "held"])
@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: private(m)[0]], ids=["plain", "private"])
def test_either_state_loads(wrap, hold):
    source, target = small(), small()
    model = hold(private(target)[0])
    model.load_state_dict(state := hold(wrap(source)).state_dict())
    assert torch.equal(target[0].weight, source[0].weight)
    state.popitem()
    with pytest.raises(RuntimeError, match=r"Missing key.*0\.bias"):
        model.load_state_dict(state)
