"""The models, with random weights and random tokens, and the targets for them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.utils.data import StackDataset
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
)

Batch = dict[str, Tensor]
TINY = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
LLAMA_1B = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}


def gpt2(sizes: dict) -> nn.Module:
    return GPT2LMHeadModel(GPT2Config(**sizes))


def bert(sizes: dict) -> nn.Module:
    return BertForSequenceClassification(BertConfig(**sizes))


def llama(sizes: dict) -> nn.Module:
    return LlamaForCausalLM(LlamaConfig(**LLAMA_1B | sizes))


def lora(sizes: dict) -> nn.Module:
    # With the usual start at zero, half the adapters would have no gradient for the clipping check to see.
    return get_peft_model(
        llama(sizes), LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    )


@dataclass(frozen=True)
class Row:
    name: str
    build: Callable[[dict], nn.Module]
    batch_size: int
    tokens: int
    target: float
    """For a private step's time over a plain step's."""
    is_causal: bool = True
    is_tiny: bool = False
    steps: int = 1000
    """Of the run that is planned, which is one epoch. Only its first few are taken."""

    def __str__(self) -> str:
        return f"{self.name}, {self.batch_size} x {self.tokens:,}"

    def tiny(self) -> "Row":
        return replace(self, batch_size=4, tokens=6, is_tiny=True, steps=24)

    def model(self, device: torch.device) -> nn.Module:
        torch.manual_seed(0)
        model = self.build({"use_cache": False} | (TINY if self.is_tiny else {}))
        return model.to(device).train()

    def data(self) -> StackDataset:
        generator, records = torch.Generator().manual_seed(0), self.steps * self.batch_size
        # Every model has these tokens. BERT pads with 0.
        tokens = torch.randint(
            1, TINY["vocab_size"] if self.is_tiny else 30_000, (records, self.tokens), generator=generator
        )
        labels = tokens if self.is_causal else torch.randint(2, (records,), generator=generator)
        return StackDataset(input_ids=tokens, labels=labels)


ROWS = {
    "gpt2": Row("GPT-2 in full", gpt2, 32, 256, 1.3),
    "bert": Row("BERT-base in full", bert, 128, 128, 1.45, is_causal=False),
    "lora": Row("LoRA on a 1B Llama", lora, 16, 512, 1.1),
    "llama": Row("1B Llama in full", llama, 8, 1024, 1.4),
}
