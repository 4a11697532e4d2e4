"""A resumed run must hold the same records in the same order."""

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset

from noiseplan.errors import NoiseplanError
from noiseplan.training.batches import signature as _signature

from ..support.loops import named_plan, noise_only

FEATURES = torch.randn(18, 4, generator=torch.Generator().manual_seed(0))
SAME, SWAPPED = list(range(18)), [1, 0, *range(2, 18)]


class Augmented:
    def __init__(self, order, jitter):
        self.order, self.jitter = order, jitter

    def __len__(self):
        return len(self.order)

    def __getitem__(self, index):
        return FEATURES[self.order[index]] + self.jitter(), self.order[index]


DATASETS = {
    "tensors": lambda order: TensorDataset(FEATURES[order]),
    "subset": lambda order: Subset(TensorDataset(FEATURES), order),
    "arrays": lambda order: [(FEATURES[i].numpy(), 0) for i in order],
    "texts": lambda order: [{"text": f"record {i}", "label": 0} for i in order],
    "token-lists": lambda order: [{"input_ids": [7] * i + [i]} for i in order],
    "augmented": lambda order: Augmented(order, lambda: torch.randn(4)),
    "own-generator": lambda order: Augmented(order, np.random.default_rng().random),
}


def resume(first, second):
    saved, optimizer = (noise_only(named_plan("fixed"), 1, dataset=data)[1] for data in (first, second))
    optimizer.load_state_dict(saved.state_dict())
    return torch.equal(*(o.state_dict()["noiseplan"]["assignment"] for o in (saved, optimizer)))


@pytest.mark.parametrize("name", DATASETS)
def test_two_records_that_changed_places_are_found(name):
    build = DATASETS[name]
    assert resume(build(SAME), build(SAME))
    with pytest.raises(NoiseplanError, match="another order"):
        resume(build(SAME), build(SWAPPED))


def test_features_that_were_computed_again_are_the_same_records():
    assert resume(TensorDataset(FEATURES), TensorDataset(FEATURES * 3 / 7 * 7 / 3))


def test_records_in_tensors_are_all_read_whatever_the_limit(monkeypatch):
    monkeypatch.setattr(_signature, "MAX_RECORDS", 1)
    with pytest.raises(NoiseplanError, match="another order"):
        resume(DATASETS["subset"](SAME), DATASETS["subset"](SWAPPED))


def test_records_that_cannot_be_compared_give_a_warning():
    with pytest.warns(UserWarning, match="cannot be checked"):
        assert resume([object()] * 18, [object()] * 18)
