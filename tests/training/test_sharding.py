"""`fully_shard` on three gloo processes, on loopback, against one process that holds the whole model."""

import pytest
import torch

from ..support.processes import run_script
from .sharded import CASES, COUNT, private, train, trained

PLAIN = "uneven and empty batches"
pytestmark = pytest.mark.skipif(torch.__version__ < "2.7", reason="fully_shard needs a GPU in torch 2.6")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    run_script("training.sharded", folder)
    return [torch.load(folder / f"{rank}.pt") for rank in range(COUNT)]


@pytest.mark.parametrize("name", CASES)
def test_the_ranks_reach_the_weights_of_one_process(ranks, name):
    expected, sizes = trained(CASES[name])
    for rank in ranks:
        torch.testing.assert_close(rank[name][0], expected, atol=CASES[name].tolerance, rtol=0)
    assert sum(sum(rank[name][1]) for rank in ranks) == sum(sizes)


def test_some_steps_leave_one_rank_with_no_records_and_another_with_several(ranks):
    sizes = torch.tensor([rank[PLAIN][1] for rank in ranks])
    assert ((sizes.amin(0) == 0) & (sizes.amax(0) > 1)).any()


def test_replicas_of_the_shards_and_a_resumed_run_reach_the_same_weights(ranks):
    for rank in ranks:
        torch.testing.assert_close(rank["replicated"], rank[PLAIN][0], atol=2e-5, rtol=0)
        assert torch.equal(rank["resumed"], rank[PLAIN][0])
        torch.testing.assert_close(rank["from the sample"], rank[PLAIN][0], atol=2e-5, rtol=0)


def test_each_entry_of_the_history_is_on_one_rank(ranks):
    model, optimizer, loader = private(CASES[PLAIN], None)
    train(model, optimizer, loader, CASES[PLAIN], until=4)
    whole = optimizer.state_dict()["noiseplan"]["noise_history"]
    joined = torch.cat([rank["history"] for rank in ranks], 1)
    torch.testing.assert_close(joined.sort().values, whole.sort().values)
    assert max(rank["history"].numel() for rank in ranks) < 1.5 * whole.numel() / COUNT


def test_the_blocks_are_compiled_and_are_never_all_whole(ranks):
    assert all(rank["graphs"] and 1 <= rank["whole blocks"] <= 2 for rank in ranks)


@pytest.mark.parametrize("case", ["exchanges for the logs", "an evaluation in a batch", "compiled late"])
def test_sound_loops_are_accepted(ranks, case):
    assert [rank[case] for rank in ranks] == [""] * COUNT


def test_a_pass_outside_a_batch_gives_no_gradient(ranks):
    assert not any(rank["foreign"] for rank in ranks)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("partly sharded", "to the whole model"),
        ("by columns", "shard_placement_fn"),
        ("a penalty", "weight_decay"),
        ("a constraint", "a sharded parameter"),
        ("gathered outputs", "another process"),
        ("summed outputs", "another process"),
        ("gathered objects", "reaches the gradient"),
        ("an exchange in the model", "another process"),
        ("a broadcast", "buffer 'offset'"),
        ("other parts", "same max_physical_batch_size"),
        ("another's state", "its own state_dict"),
    ],
)
def test_what_cannot_be_sharded_is_refused_on_every_rank(ranks, case, words):
    assert all(words in rank[case] for rank in ranks)
