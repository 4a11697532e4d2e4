"""Tiny Hugging Face models, their records and a PlanTrainer for them."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import (
    DataCollatorForSeq2Seq,
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedTokenizerFast,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from noiseplan.integrations.transformers import PlanTrainer

WORDS = 12


@pytest.fixture(autouse=True)
def quick_and_offline(monkeypatch):
    """Each train() collects garbage, which takes longer than these runs do."""
    monkeypatch.setattr("accelerate.utils.memory.gc.collect", lambda *_: 0)
    monkeypatch.setattr(Trainer, "init_hf_repo", lambda *_: pytest.fail("It went to the Hub."))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


class StopAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            control.should_training_stop = control.should_save = True


def tokenizer(**options):
    words = WordLevel({str(word): word for word in range(WORDS)}, "0")
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), pad_token="0", **options)


def padding(**options):
    return DataCollatorForSeq2Seq(tokenizer(**options))


def language_model(lora=True, dropout=0.0):
    torch.manual_seed(0)
    sizes = {"vocab_size": WORDS, "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 2}
    drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    model = GPT2LMHeadModel(
        GPT2Config(**sizes, **drops, bos_token_id=0, eos_token_id=0, initializer_range=0.5)
    )
    adapter = LoraConfig(
        task_type="CAUSAL_LM", r=2, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False
    )
    return get_peft_model(model, adapter) if lora else model


def sentence(tokens):
    return {"input_ids": tokens, "attention_mask": [1] * len(tokens), "labels": tokens}


def sentences(count=18, seed=0):
    stream = np.random.default_rng(seed)
    return [sentence(stream.integers(1, WORDS, stream.integers(2, 9)).tolist()) for _ in range(count)]


def trainer_for(plan, folder, *, arguments=(), kind=PlanTrainer, **options):
    usual = {"learning_rate": 0.01, "per_device_train_batch_size": 3, "save_strategy": "no"}
    args = TrainingArguments(str(folder), use_cpu=True, disable_tqdm=True, **usual | dict(arguments))
    options = {"train_dataset": sentences(), "data_collator": padding(), "insecure_seed": 0} | options
    model = options.pop("model") if "model" in options else language_model()
    return kind(plan=plan, model=model, args=args, **options)
