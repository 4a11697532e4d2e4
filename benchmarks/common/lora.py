"""A LoRA fine-tune of DistilBERT on made-up reviews, with the model's own scaled-dot-product attention."""

import itertools
import random

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import StackDataset, Subset
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import noiseplan as npl

MODEL = "distilbert/distilbert-base-uncased"
PUBLIC, PRIVATE, BATCH_SIZE = 100, 4_096, 256
THINGS = ["film", "novel", "dinner", "room", "show", "trip"]
WORDS = [["bad", "dreary", "rotten", "weak"], ["good", "charming", "splendid", "strong"]]


def loss(outputs, labels: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(outputs.logits, labels)


def setting(steps: int, seed: int = 0) -> tuple[npl.Recipe, Subset]:
    """The recipe and its private records."""
    torch.manual_seed(seed)
    reviews = [
        (f"a {word} {thing}", label)
        for label, words in enumerate(WORDS)
        for word, thing in itertools.product(words, THINGS)
    ]
    texts, labels = zip(*random.Random(0).choices(reviews, k=PUBLIC + PRIVATE), strict=True)
    tokens = AutoTokenizer.from_pretrained(MODEL)(
        list(texts), padding="max_length", max_length=6, truncation=True, return_tensors="pt"
    )
    records = StackDataset(StackDataset(**tokens), torch.tensor(labels))
    base = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=2, attn_implementation="sdpa")
    model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["q_lin", "v_lin"]))
    optimizer = torch.optim.AdamW([value for value in model.parameters() if value.requires_grad], lr=2e-3)
    sampling = npl.Poisson(batch_size=BATCH_SIZE, records=PRIVATE)
    recipe = npl.Recipe(
        model,
        loss,
        optimizer,
        public_data=Subset(records, range(PUBLIC)),
        steps=steps,
        clip=1.0,
        sampling=sampling,
    )
    return recipe, Subset(records, range(PUBLIC, PUBLIC + PRIVATE))
