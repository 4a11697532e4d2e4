"""Features of frozen pretrained models, for a head. Each record is encoded by itself."""

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from benchmarks.common.recipes import images
from benchmarks.common.results import FOLDER

WORDNET = Path(os.environ.get("WORDNET_DIR", "/usr/share/wordnet"))
SPLITS = {"private": 10_000, "public": 3_000, "test": 5_000}
RECORDS = sum(SPLITS.values())
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def _splits(name: str, encode: Callable[[], tuple[Tensor, Tensor]]) -> dict[str, TensorDataset]:
    path = FOLDER / f"{name}.pt"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with torch.no_grad():
            torch.save(encode(), path.with_suffix(".draft"))
        path.with_suffix(".draft").replace(path)
    parts = (values.split(list(SPLITS.values())) for values in torch.load(path))
    return dict(zip(SPLITS, map(TensorDataset, *parts), strict=True))


@cache
def dinov2() -> dict[str, TensorDataset]:
    """facebook/dinov2-small on Fashion-MNIST at 56 pixels. The test records are from its test set."""

    def encode() -> tuple[Tensor, Tensor]:
        from transformers import AutoModel

        model, tested = AutoModel.from_pretrained("facebook/dinov2-small").eval(), SPLITS["test"]
        pairs = zip(images("train"), images("t10k"), strict=True)
        pixels, labels = (torch.cat([train[: RECORDS - tested], test[:tested]]) for train, test in pairs)
        enlarged = (nn.functional.interpolate(part, 56, mode="bilinear") for part in pixels.split(200))
        return torch.cat(
            [model((x.expand(-1, 3, -1, -1) - 0.45) / 0.226).pooler_output for x in enlarged]
        ), labels

    return _splits("dinov2", encode)


def definitions() -> tuple[list[str], Tensor]:
    """A fixed sample of Princeton WordNet 3.0's definitions of nouns, and which of 26 kinds each defines."""
    lines = [line for line in (WORDNET / "data.noun").read_text().splitlines() if line[0] != " "]
    chosen = [
        lines[row] for row in torch.randperm(len(lines), generator=torch.Generator().manual_seed(0))[:RECORDS]
    ]
    texts = [line.split("|")[1].split('; "')[0].strip() for line in chosen]
    return texts, torch.tensor([int(line.split()[1]) - 3 for line in chosen])


@cache
def minilm() -> dict[str, TensorDataset]:
    """all-MiniLM-L6-v2's unit sentence embeddings of the definitions."""

    def encode() -> tuple[Tensor, Tensor]:
        from transformers import AutoModel, AutoTokenizer

        texts, labels = definitions()
        model, tokenizer = AutoModel.from_pretrained(MINILM).eval(), AutoTokenizer.from_pretrained(MINILM)
        features = torch.empty(len(texts), 384)
        by_length = torch.tensor([len(text) for text in texts]).argsort()  # so that few are padded
        for rows in by_length.split(200):
            tokens = tokenizer([texts[row] for row in rows], padding=True, return_tensors="pt")
            features[rows] = (model(**tokens).last_hidden_state * tokens.attention_mask[..., None]).sum(1)
        return nn.functional.normalize(features), labels

    return _splits("minilm", encode)
