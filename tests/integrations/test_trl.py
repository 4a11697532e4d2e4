"""PlanTrainer mixed with TRL's own trainer, as users write it."""

import json

import datasets
import pytest
from trl import SFTConfig, SFTTrainer

from noiseplan.errors import NoiseplanError
from noiseplan.integrations.transformers import PlanTrainer

from .support import named_plan
from .trainers import language_model, quick_and_offline, sentences, tokenizer  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore")


class PrivateSFT(PlanTrainer, SFTTrainer):
    pass


def trainer_for(folder, **arguments):
    args = SFTConfig(folder, use_cpu=True, bf16=False, disable_tqdm=True, max_length=16, **arguments)
    private, public = (
        datasets.Dataset.from_list(x).select_columns("input_ids") for x in (sentences(), sentences(3, 7))
    )
    return PrivateSFT(
        language_model(),
        args,
        plan=named_plan("poisson", 2),
        train_dataset=private,
        eval_dataset=public,
        processing_class=tokenizer(eos_token="1"),
    )


def test_packing_is_refused(tmp_path):
    with pytest.raises(NoiseplanError, match="cannot take packing"):
        trainer_for(tmp_path, packing=True)


def test_its_counts_of_private_tokens_are_not_logged_or_returned(tmp_path):
    trainer = trainer_for(
        tmp_path, logging_steps=1, eval_strategy="steps", metric_for_best_model="mean_token_accuracy"
    )
    returned = trainer.train().metrics | trainer.evaluate()
    history = json.loads((tmp_path / "checkpoint-2" / "trainer_state.json").read_text())["log_history"]
    keys = {key for entry in [*history, *trainer.state.log_history, returned] for key in entry}
    assert {"eval_loss", "eval_mean_token_accuracy", "learning_rate", "epsilon"} <= keys
    assert not keys & {"num_tokens", "eval_num_tokens", "entropy", "mean_token_accuracy"}
