"""Stock architectures train as the loop over single records does, and the manual says by which path."""

import warnings

import pytest
import torch

from .stock import STOCK
from .truth import error

LOOPED = {"BLOOM", "LFM2", "DeBERTa-v3", "wav2vec2 CTC", "Mamba2"}


def own_loss(model, batch):
    return model(**batch).loss


@pytest.mark.parametrize("name", STOCK)
def test_a_stock_model_equals_the_loop_over_records(name):
    torch.manual_seed(0)
    model, data = STOCK[name].build(), [STOCK[name].record() for _ in range(7)]
    mode = ("flat", "ghost")[list(STOCK).index(name) % 2]
    with warnings.catch_warnings(record=True, action="always") as seen:
        assert error(model, data, own_loss, clipping=mode) < 1e-3
    messages = [str(each.message) for each in seen if "one record at a time" in str(each.message)]
    assert len(messages) == (name in LOOPED), messages
