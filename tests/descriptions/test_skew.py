import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import noiseplan as npl


def labelled(labels):
    return TensorDataset(torch.zeros(len(labels), 1), torch.as_tensor(labels))


@pytest.mark.parametrize("seed", range(12))
def test_each_record_goes_to_one_client(seed):
    generator = np.random.default_rng(seed)
    records = int(generator.integers(1, 200))
    count, concentration = int(generator.integers(1, records + 1)), 10.0 ** generator.integers(-20, 20)
    dataset = labelled(generator.geometric(0.3, records))
    shares = npl.split_by_label(dataset, count, concentration=concentration, seed=seed)
    assert sorted(row for share in shares for row in share.indices) == list(range(records))
    assert (len(shares), np.ptp([len(share) for share in shares]) <= 1) == (count, True)


@pytest.mark.parametrize("concentration", [0.1, 0.5, 100])
def test_the_skew_is_the_dirichlet_distribution_s(concentration):
    labels = np.arange(20_000) % 10
    shares = npl.split_by_label(labelled(labels), 200, concentration=concentration)
    counts = np.array([np.bincount(labels[share.indices], minlength=10) for share in shares])
    same_label = (counts * (counts - 1)).sum(1).mean() / (100 * 99)
    assert same_label == pytest.approx((concentration + 1) / (10 * concentration + 1), rel=0.1)


def test_the_seed_decides_the_split_for_any_kind_of_dataset():
    dataset = labelled(np.arange(40) % 4)
    splits = [
        [share.indices for share in npl.split_by_label(given, 5, seed=seed)]
        for given, seed in (
            (dataset, 0),
            (list(dataset), 0),
            ([(0, row % 4) for row in range(40)], 0),
            (dataset, 1),
        )
    ]
    assert splits[0] == splits[1] == splits[2] != splits[3]


@pytest.mark.parametrize(
    ("dataset", "settings", "message"),
    [
        (labelled([0, 1]), {"clients": 3}, "cannot fill"),
        (labelled([0, 1]), {"clients": 0}, "clients must be"),
        (labelled([0, 1]), {"concentration": 0}, "concentration must be"),
        (labelled([0, 1]), {"seed": -1}, "seed must be"),
        (labelled([0.5, 1]), {}, "whole number"),
        (labelled([[0, 1], [1, 0]]), {}, "whole number"),
        ([(0, "cat"), (0, "dog")], {}, "whole number"),
        ([0, 1], {}, "whole number"),
        (DataLoader(labelled([0, 1])), {}, "is a DataLoader"),
    ],
)
def test_bad_input_is_refused(dataset, settings, message):
    with pytest.raises(npl.NoiseplanError, match=message):
        npl.split_by_label(dataset, **{"clients": 2} | settings)
