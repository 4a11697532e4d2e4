"""PlanTrainer on two gloo processes, on loopback, with a sharded model or two copies, against one process."""

import pytest
import torch
from peft import PeftModel
from transformers import GPT2LMHeadModel

from noiseplan.errors import NoiseplanError
from noiseplan.privacy.spent import statement

from ..support.processes import run_script
from ..support.trainer_ranks import outcome, plan, trainer_of, weights
from ..support.trainers import language_model, quick_and_offline  # noqa: F401

pytestmark = pytest.mark.skipif(torch.__version__ < "2.7", reason="fully_shard needs a GPU in torch 2.6")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")
    run_script("support.trainer_ranks", folder, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize(("name", "runs"), [("in full", ["in full", "copies"]), ("adapter", ["adapter"])])
def test_the_ranks_train_predict_and_save_as_one_process_does(name, runs, ranks, folder, tmp_path):
    """Those that train in full were stopped at step 3 and resumed. The best model is of step 4."""

    def saved(path):
        if name == "adapter":
            return weights(PeftModel.from_pretrained(language_model(lora=False), path))
        return weights(GPT2LMHeadModel.from_pretrained(path))

    expected, last = outcome(trainer_of(name, tmp_path)), saved(tmp_path / "checkpoint-6")
    assert (expected["weights"] - last).abs().max() > 1e-3
    for run in runs:
        for found in (rank[run] for rank in ranks):
            torch.testing.assert_close(found["weights"], expected["weights"], atol=1e-4, rtol=0)
            torch.testing.assert_close(found["logits"], expected["logits"], atol=1e-3, rtol=0)
            assert found["epsilon"] == plan().epsilon
            assert found["warned"]
        assert torch.equal(saved(folder / run), ranks[0][run]["weights"])
        torch.testing.assert_close(saved(folder / run / "checkpoint-6"), last, atol=1e-4, rtol=0)
        stated = statement.load(folder / run / statement.NAME)
        assert (stated.steps_taken, stated.epsilon) == (6, plan().epsilon)


def test_the_ranks_take_one_plan_from_a_budget_sharded_or_not(ranks):
    fingerprints, batch_sizes, models = zip(*(run for rank in ranks for run in rank["designed"]), strict=True)
    assert len(set(fingerprints)) == 1
    assert set(batch_sizes) == {3 * 2 * 2}
    assert torch.equal(models[0], models[2])
    assert torch.equal(models[1], models[3])
    assert not torch.equal(models[0], weights(language_model()))


def test_some_steps_leave_a_rank_with_no_records(ranks):
    assert ranks[0]["adapter"]["busy steps"] != ranks[1]["adapter"]["busy steps"]


def test_each_rank_has_a_secret_file_until_the_last_step(ranks, folder):
    def modes(checkpoint):
        return {file.name: file.stat().st_mode & 0o777 for file in (folder / checkpoint).glob("optimizer*")}

    assert [rank["stopped"] for rank in ranks] == [3, 3]
    assert modes("in full/checkpoint-3") == {"optimizer-0-of-2.pt": 0o600, "optimizer-1-of-2.pt": 0o600}
    assert modes("copies/checkpoint-3") == {"optimizer.pt": 0o600}
    assert (folder / "in full/checkpoint-6/finished_plan.txt").exists()
    assert not modes("in full/checkpoint-6")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing", "lacks optimizer-1-of-2.pt"),
        ("truncated", "optimizer-1-of-2.pt is truncated"),
        ("another's", "is of shard 1 of 2"),
        ("unsharded", "this one is without fully_shard"),
        ("of three", "world size of 3, and this one is under fully_shard with a world size of 2"),
        ("uneven", "Remove even_batches"),
        ("cast", "would cast the shards"),
        ("a prompt", "learned prompt"),
        ("compiled first", "before torch.compile"),
    ],
)
def test_every_rank_refuses(name, message, ranks):
    assert all(message in rank[name] for rank in ranks)


def test_one_process_refuses_the_shards(folder, tmp_path):
    with pytest.raises(NoiseplanError, match="world size of 2, and this one is without fully_shard"):
        trainer_of("in full", tmp_path).train(folder / "in full/checkpoint-4")
