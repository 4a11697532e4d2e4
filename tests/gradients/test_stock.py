"""Stock architectures train as the loop over single records does, and the manual says by which path."""

import warnings
from pathlib import Path

import pytest
import torch

from noiseplan.training.clipping import Clipper

from ..support.truth import error
from .stock import STOCK

LOOPED = {"BLOOM", "LFM2", "DeBERTa-v3", "wav2vec2 CTC", "Mamba2", "Qwen3-MoE with balance loss"}


@pytest.fixture
def groups(monkeypatch):
    """The records whose gradients came from one pass."""
    found, clipped_sum = set(), Clipper.clipped_sum

    def noting(clipper, uses, *args):
        found.update(tuple(use.records) for use in uses)
        return clipped_sum(clipper, uses, *args)

    monkeypatch.setattr(Clipper, "clipped_sum", noting)
    return found


def own_loss(model, batch):
    return model(**batch).loss


@pytest.mark.parametrize("name", STOCK)
def test_a_stock_model_equals_the_loop_over_records(name, groups):
    torch.manual_seed(0)
    model, data = STOCK[name].build(), [STOCK[name].record() for _ in range(7)]
    with warnings.catch_warnings(record=True, action="always") as seen:
        assert error(model, data, own_loss) < 1e-3
    messages = [str(each.message) for each in seen if "one record at a time" in str(each.message)]
    is_looped = name in LOOPED or (name == "Mixtral" and not hasattr(torch, "_grouped_mm"))
    assert len(groups) == 7 if is_looped else len(groups) <= 2, groups  # padded and not
    assert len(messages) == is_looped, messages


def test_the_manuals_table_names_each_models_path():
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text(encoding="utf-8")
    for kind in {stock.kind for stock in STOCK.values()}:
        names = [name for name, stock in STOCK.items() if stock.kind == kind]
        mapped, looped = (", ".join(x for x in names if (x in LOOPED) == side) for side in (False, True))
        assert f"| {kind} | {mapped} | {looped} |".replace("|  |", "| |") in page
