"""Two gloo processes under torchrun, on loopback."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy import stats

from ..support.geometries import learning_plan
from ..support.loops import SAMPLINGS, classifier, flat, named_plan, noise_only, observe, train_step
from ..support.neighbours import holds, neighbour_plan
from ..support.plans import TOLERATED, covariance_error
from ..support.processes import ENVIRONMENT, SHAPED, TESTS

pytestmark = pytest.mark.xdist_group("distributed")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1", "--nproc-per-node=2"]
    # File stores, because torch's TCP store listens on every interface.
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder}/agent"]
    command = [*torchrun, *rendezvous, "--local-addr=127.0.0.1", "-m", "support.processes", "as_rank"]
    environment = {**os.environ, **ENVIRONMENT, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    subprocess.run([*command, folder], cwd=TESTS, env=environment, check=True, timeout=300)
    return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(2)]


@pytest.mark.parametrize("name", SAMPLINGS)
def test_the_total_noise_is_the_plans_and_the_ranks_stay_equal(ranks, name):
    (noises, batches), (other_noises, other_batches) = (rank["whole", name] for rank in ranks)
    assert np.array_equal(noises, other_noises)
    assert covariance_error(named_plan(name), noises) < TOLERATED
    assert not any(set(one) & set(other) for one, other in zip(batches, other_batches, strict=True))


@pytest.mark.parametrize("name", SAMPLINGS)
def test_two_ranks_train_the_model_that_one_does(ranks, name):
    model, optimizer, loader = classifier(named_plan(name), insecure_seed=0)
    for batch in loader:
        train_step(model, optimizer, batch)
    for rank in ranks:
        assert rank["weights", name] == pytest.approx(flat(model), abs=1e-5)


@pytest.mark.parametrize("name", SAMPLINGS)
def test_one_record_moves_the_ranks_total_by_one_clip(ranks, name):
    assert all(holds(neighbour_plan(name), *rank["neighbours", name]) for rank in ranks)


@pytest.mark.parametrize("name", SHAPED)
def test_two_ranks_learn_the_geometry_that_one_does(ranks, name):
    model, optimizer, loader = classifier(learning_plan(name), insecure_seed=0)
    for batch in loader:
        train_step(model, optimizer, batch)
    assert np.array_equal(*(rank["shaped weights", name] for rank in ranks))
    assert ranks[0]["shaped weights", name] == pytest.approx(flat(model), abs=1e-5)


def test_one_record_moves_the_ranks_gradient_and_moments_by_one_clip(ranks):
    assert all(
        holds(neighbour_plan("poisson-correlated"), *rank["shaped neighbours"], 2e-3) for rank in ranks
    )


def test_if_one_rank_has_no_room_for_the_history_all_leave_it_on_the_host(ranks):
    assert [rank["has room"] for rank in ranks] == [False, False]


def test_ranks_that_split_their_data_alike_are_accepted(ranks):
    assert [rank["same split"] for rank in ranks] == ["", ""]


def test_ranks_with_equal_torch_seeds_sample_independently_and_may_get_nothing(ranks):
    sizes = np.array([[len(batch) for batch in rank["long"]] for rank in ranks])
    assert sizes.shape == (2, 150)
    assert ((sizes == 0).sum(0) == 1).any()
    assert abs(np.corrcoef(sizes)[0, 1]) < 0.45
    assert stats.binomtest(sizes.sum(), 150 * 18, 4 / 18).pvalue > 1e-8


@pytest.mark.parametrize("rank", [0, 1])
def test_any_ranks_checkpoint_resumes_on_one_process_or_two(ranks, rank):
    plan = named_plan("poisson-correlated")
    noises, _, checkpoint = ranks[rank]["noise", "poisson-correlated"]
    model, optimizer, loader = noise_only(plan)
    optimizer.load_state_dict(checkpoint)
    assert covariance_error(plan, noises + observe(plan, model, optimizer, loader)[0]) < TOLERATED
    assert covariance_error(plan, noises + ranks[rank]["both resumed"]) < TOLERATED


@pytest.mark.parametrize(
    ("case", "remedy"),
    [
        ("unwrapped", "Wrap the model"),
        ("made private too early", "Wrap the model"),
        ("other plans", "the same plan"),
        ("one resumed", "same checkpoint"),
        ("one on a GPU", "same kind of device"),
        ("one failed", "missed an update"),
        ("other splits", "seeded generator"),
    ],
)
def test_ranks_that_disagree_are_all_refused(ranks, case, remedy):
    assert all(remedy in rank[case] for rank in ranks)
