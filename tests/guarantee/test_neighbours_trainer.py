"""The contract of test_neighbours.py, through PlanTrainer. The odd record pads all the others."""

from contextlib import nullcontext
from functools import partial
from tempfile import mkdtemp

import numpy as np
import pytest
from transformers import TrainerCallback

from noiseplan.integrations.transformers import PlanTrainer
from noiseplan.training.loop.splitting import Splitter

from ..support.loops import release
from ..support.neighbours import RECORDS, SEED, Task, distances, holds, neighbour_plan, without_record
from ..support.trainers import (
    language_model,
    padding,
    quick_and_offline,  # noqa: F401
    sentence,
    trainer_for,
)

BLANK = sentence([1]) | {"labels": [-100]}
TASK = Task(language_model, None, sentence([1, 2]), sentence([3, 4] * 8), sentence([3, 5]), BLANK)


def releases(folder, plan, task, index, record, arguments=(), **options):
    seen = []

    class Reader(TrainerCallback):
        def on_optimizer_step(self, *_, model, **__):
            seen.append(release(model, plan))

    trainer = trainer_for(
        plan,
        mkdtemp(dir=folder),
        train_dataset=[record if i == index and record else task.crowd for i in range(RECORDS)],
        arguments={"learning_rate": 0.0, "per_device_train_batch_size": 64, **dict(arguments)},
        callbacks=[Reader],
        insecure_seed=SEED,
        **options,
    )
    with nullcontext() if record else without_record(index):
        trainer.train()
    return np.array(seen)


@pytest.mark.parametrize(
    ("sampling", "clipping", "arguments"),
    [
        ("fixed-correlated", "per-layer", {}),
        ("poisson", "ghost", {}),
        ("poisson-correlated", "flat", {"label_smoothing_factor": 0.2}),
    ],
)
def test_one_record_moves_a_release_by_one_clip(sampling, clipping, arguments, tmp_path):
    plan = neighbour_plan(sampling)
    used, unused = distances(plan, TASK, partial(releases, tmp_path), clipping=clipping, arguments=arguments)
    assert holds(plan, used, unused, 1e-3)
    assert used.min() > 0.2


def test_a_count_of_tokens_that_left_torch_is_the_records_own(tmp_path):
    class Counting(PlanTrainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs, num_items_in_batch=int((inputs["labels"] >= 0).sum()) * 4).loss

    plan = neighbour_plan("poisson")
    assert holds(plan, *distances(plan, TASK, partial(releases, tmp_path), kind=Counting), 1e-3)


def test_padding_on_the_left_moves_no_other_record(tmp_path, monkeypatch):
    plan, collator = neighbour_plan("poisson"), padding(padding_side="left")
    assert holds(plan, *distances(plan, TASK, partial(releases, tmp_path), data_collator=collator), 1e-3)
    groups = Splitter.groups
    monkeypatch.setattr(Splitter, "groups", lambda splitter, marked, **_: groups(splitter, marked))
    assert not holds(plan, *distances(plan, TASK, partial(releases, tmp_path), data_collator=collator), 0.3)
