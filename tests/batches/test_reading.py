"""Records on disk, workers and pinned memory give the batches that tensors in memory do."""

import os
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Subset, default_collate

from noiseplan.errors import NoiseplanError
from noiseplan.integrations.opacus import make_private

from ..support.loops import named_plan, numbered

datasets = pytest.importorskip("datasets")


def private(dataset, **options):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    return make_private(
        named_plan("poisson-correlated"), model, optimizer, dataset, insecure_seed=0, **options
    )


def numbers(dataset, **options):
    model, optimizer, loader = private(dataset, max_physical_batch_size=3, **options)
    next(iter(loader))  # A look at the data leaves workers with batches that nobody wants.
    found = []
    for epoch in loader.epochs():
        for batch in epoch:
            inputs, rows = batch.values() if isinstance(batch, dict) else batch
            model(inputs).mean().backward()
            optimizer.step()
            found.append(rows.tolist())
    return found


def records():
    return ({"inputs": [0.0], "number": number} for number in range(18))


def test_a_stream_is_refused_and_its_remedy_is_read_from_disk_a_batch_at_a_time(tmp_path):
    stream = datasets.IterableDataset.from_generator(records)
    with pytest.raises(NoiseplanError, match=r"Dataset\.from_generator\(lambda: iter\(stream\)\)"):
        private(stream)
    stored = datasets.Dataset.from_generator(lambda: iter(stream), cache_dir=str(tmp_path))
    assert stored.cache_files
    read = datasets.Dataset.__getitem__
    with patch.object(datasets.Dataset, "__getitem__", autospec=True, side_effect=read) as reads:
        found = numbers(stored.with_format("torch"))
    assert found == numbers(numbered(18))
    assert reads.call_count == 1 + len(found)


@pytest.mark.parametrize(
    ("dataset", "match"),
    [
        (records(), "is a stream"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(list(records()))), "Pass one split"),
        (3, "does not offer"),
    ],
)
def test_what_has_no_records_by_index(dataset, match):
    with pytest.raises(NoiseplanError, match=match):
        private(dataset)


@pytest.mark.parametrize(("persistent", "starts"), [(True, 1), (False, 4)])
def test_workers_keep_the_batches_and_may_outlive_an_epoch(tmp_path, persistent, starts):
    options = {"num_workers": 1, "prefetch_factor": 3, "timeout": 60, "multiprocessing_context": "fork"}
    found = numbers(
        Subset(numbered(18), range(18)),
        persistent_workers=persistent,
        worker_init_fn=lambda _: (tmp_path / str(os.getpid())).touch(),
        **options,
    )
    assert found == numbers(numbered(18))
    assert len(list(tmp_path.iterdir())) == starts


@pytest.mark.parametrize("collate_fn", [None, default_collate])
def test_every_tensor_is_pinned(collate_fn):
    """There may be no accelerator, so pinning is played by a change of sign."""
    with (
        patch("torch.accelerator.is_available", return_value=True),
        patch("torch.cuda.is_available", return_value=True),
        patch.object(torch.Tensor, "pin_memory", lambda tensor, *_: -tensor),
    ):
        _, _, loader = private(numbered(18), pin_memory=True, collate_fn=collate_fn)
        pinned = np.concatenate([rows for _, rows in loader])
    assert np.array_equal(-pinned, np.concatenate(numbers(numbered(18))))


@pytest.mark.parametrize(
    "options",
    [
        {"persistent_workers": True},
        {"prefetch_factor": 2},
        {"prefetch_factor": 0, "num_workers": 1},
        {"timeout": 5},
        {"multiprocessing_context": "threads", "num_workers": 1},
    ],
)
def test_options_that_make_no_sense(options):
    with pytest.raises(NoiseplanError, match=next(iter(options))):
        private(numbered(18), **options)
