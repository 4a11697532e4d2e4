"""The contract of training: one record moves a release by one clip, or by two if it is replaced.

test_distributed.py and test_neighbours_flower.py hold several processes and Flower to the same contract.
"""

from itertools import product

import numpy as np
import pytest
from torch.nn.utils.parametrizations import spectral_norm

from noiseplan.privacy.geometry import Geometry
from noiseplan.privacy.sampling import Poisson
from noiseplan.training.loop import backward, follower
from noiseplan.training.recorder import Recorder

from ..support.architectures import ARCHITECTURES, gpt2, seq2seq, spectral
from ..support.neighbours import (
    CLIPS_ALLOWED,
    PRECISIONS,
    RECORDS,
    SAMPLINGS,
    TASKS,
    UNEVEN_TASKS,
    distances,
    holds,
    neighbour_plan,
    on_sentences,
    releases,
    shaped_plan,
    shaped_releases,
    uneven,
)
from ..support.plans import plan_of

MODES = ["flat", "per-layer"]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_opacus(sampling, mode, precision):
    plan = neighbour_plan(sampling)
    # A bfloat16 parameter's gradient is rounded after the noise, by up to 1/256 of the crowd's sum.
    rounding = 0.3 if precision == "bfloat16" else 1e-3
    for name, task in TASKS.items():
        used, unused = distances(plan, task, clipping=mode, precision=precision)
        assert holds(plan, used, unused, rounding), name
        assert used.min() > 0.4, name  # the record does take part


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_physical_batches_and_smooth_clipping(sampling, task):
    plan = neighbour_plan(sampling, smooth_clip=True)
    options = {"max_physical_batch_size": 32, "precision": "autocast-float16"}
    assert holds(plan, *distances(plan, TASKS[task], **options), 1e-3)


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_the_bound_is_reached(sampling):
    plan = neighbour_plan(sampling)
    used, _ = distances(plan, TASKS["ignored-labels"])
    assert used == pytest.approx(CLIPS_ALLOWED[plan.sampling.adjacency], abs=1e-4)


BUILDS = ARCHITECTURES | {
    "spectral-norm": lambda: spectral(spectral_norm),
    "T5": lambda: seq2seq("T5"),
    "BART": lambda: seq2seq("Bart"),
}


@pytest.mark.parametrize("name", BUILDS)
def test_architectures(name, monkeypatch):
    """The record makes a second physical batch necessary, which must not change the other records' part."""
    monkeypatch.setattr("noiseplan.training.batches.sampler.Sampler.batch", lambda *_: np.arange(33))
    plan = plan_of(Poisson(batch_size=32, records=RECORDS), 1, clip=0.01)
    task = on_sentences(BUILDS[name])
    used, _ = distances(plan, task, max_physical_batch_size=32)
    assert used == pytest.approx(1, abs=2e-3)


@pytest.mark.parametrize("keeps_factors", [False, True])
@pytest.mark.parametrize("precision", ["float32", "autocast-bfloat16"])
def test_a_tied_head(precision, keeps_factors, monkeypatch):
    if keeps_factors:  # as a large model does
        monkeypatch.setattr("noiseplan.gradients.forms.TINY", 0)
        for module in ("gradients.forms", "training.clipping"):
            monkeypatch.setattr(f"noiseplan.{module}.is_cheaper_written", lambda *_: False)
    plan = plan_of(Poisson(batch_size=8, records=RECORDS), 2, 2, clip=0.01)
    used, unused = distances(plan, on_sentences(gpt2), precision=precision)
    assert holds(plan, used, unused, 2e-3)
    assert used.min() > (0.98 if keeps_factors and precision != "float32" else 0.998)


@pytest.mark.parametrize("size", [1.0, 50.0, 3000.0])
def test_ghost_clipping_where_positions_cancel_and_the_record_pads_the_others(size):
    used, _ = distances(neighbour_plan("poisson"), uneven([1, 2], [size, -size]), clipping="ghost")
    assert used == pytest.approx(1, abs=1e-3)


def test_a_mean_that_the_plan_took_for_a_sum():
    plan = neighbour_plan("poisson", loss_reduction="sum")
    assert holds(plan, *distances(plan, TASKS["ignored-labels"]))


def distance_from_64_to_65_records(monkeypatch):
    plan, task = plan_of(Poisson(batch_size=64, records=RECORDS), 1, clip=1.0), TASKS["near-overflow"]
    monkeypatch.setattr("noiseplan.training.batches.sampler.Sampler.batch", lambda *_: np.arange(65))
    one, other = (releases(plan, task, 0, record, "autocast-float16") for record in (task.crowd, None))
    return np.linalg.norm(one - other)


def test_the_size_of_a_batch_does_not_decide_who_overflows(monkeypatch):
    assert distance_from_64_to_65_records(monkeypatch) == pytest.approx(1, abs=1e-3)


def plant_whole_batch_losses(monkeypatch):
    """The loop's operations run as asked, and the backward pass starts from the batch's mean."""
    monkeypatch.setattr(follower, "run", lambda _, call: call())
    monkeypatch.setattr(backward, "own_losses", lambda batch, loss, _: loss * batch.numbers.rows)


def test_a_planted_overflow_is_caught(monkeypatch):
    differentiate = Recorder.differentiate

    def by_the_batchs_size(recorder, call):
        recorder._steady = recorder.ticket.rows
        return differentiate(recorder, call)

    monkeypatch.setattr(Recorder, "differentiate", by_the_batchs_size)
    assert distance_from_64_to_65_records(monkeypatch) == pytest.approx(65, abs=0.1)


@pytest.mark.parametrize(
    ("sampling", "task"),
    [
        ("fixed", "ignored-labels"),
        *product(SAMPLINGS, ["class-weights", "masked-mean"]),
    ],
)
def test_a_planted_divisor_is_caught(sampling, task, monkeypatch):
    plant_whole_batch_losses(monkeypatch)
    plan = neighbour_plan(sampling)
    assert not holds(plan, *distances(plan, TASKS[task]), 0.3)


# Any two of the sampling, the mode and the precision meet in some case.
@pytest.mark.parametrize(
    ("sampling", "mode", "precision"),
    [
        (sampling, MODES[(row + column) % 2], precision)
        for (row, sampling), (column, precision) in product(enumerate(SAMPLINGS), enumerate(PRECISIONS))
    ],
)
def test_a_gradient_and_its_moments_share_one_clip(sampling, mode, precision):
    for name, task in (TASKS | UNEVEN_TASKS).items():
        plan = shaped_plan(sampling, task)
        used, unused = distances(plan, task, shaped_releases, clipping=mode, precision=precision)
        assert holds(plan, used, unused, 2e-3), name
        assert used.min() > 0.4, name


@pytest.mark.parametrize("task", UNEVEN_TASKS.values(), ids=UNEVEN_TASKS)
@pytest.mark.parametrize("sampling", ["any", "poisson-correlated"])
def test_a_sketch_with_physical_batches_and_smooth_clipping(sampling, task):
    plan = shaped_plan(sampling, task, (3,), smooth_clip=True)
    assert holds(plan, *distances(plan, task, shaped_releases, max_physical_batch_size=32), 1e-3)


@pytest.mark.parametrize("sampling", ["fixed", "poisson-correlated"])
def test_the_bound_is_reached_with_moments_where_large_terms_cancel(sampling):
    task = uneven([1, 2], [50.0, -50.0])
    used, _ = distances(shaped_plan(sampling, task), task, shaped_releases)
    assert used == pytest.approx(1, abs=2e-3)


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (Geometry, "gradient_scale", lambda *_: 1.0),
        (Geometry, "moment_scale", lambda *_: 0.7),
    ],
)
def test_planted_faults_in_the_moments_are_caught(owner, name, fault, monkeypatch):
    monkeypatch.setattr(owner, name, fault)
    task = UNEVEN_TASKS["cancelling"]
    plan = shaped_plan("poisson", task)
    assert not holds(plan, *distances(plan, task, shaped_releases), 0.02)
