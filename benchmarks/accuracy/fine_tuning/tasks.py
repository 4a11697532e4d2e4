"""The fine-tunes: a pretrained model as Hugging Face loads it, its adapters, a corpus and a budget."""

from copy import deepcopy
from dataclasses import dataclass
from functools import cache

import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from benchmarks.accuracy.fine_tuning.corpora import CORPORA, splits

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILBERT, GPT2 = "distilbert/distilbert-base-uncased", "distilbert/distilgpt2"
DINOV2, VIT = "facebook/dinov2-small", "google/vit-base-patch16-224"
PICTURES = {DINOV2: (56, 0.45, 0.226), VIT: (64, 0.5, 0.5)}
"""The side that gives 4 by 4 patches, and the mean and spread of the pixels in pretraining."""
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SCORED, SCORED_TEXTS = 2_000, 400
Batch = dict[str, Tensor]
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@dataclass(frozen=True)
class Task:
    corpus: str
    model: str
    adapted: tuple[str, ...] | str | None = "all-linear"
    """The layers that get LoRA of rank 8. With None, the whole model trains."""
    alpha: float = 16
    epsilon: float = 3
    batch_size: int = 125
    epochs: int = 1

    @property
    def is_language_model(self) -> bool:
        return self.model == GPT2

    @property
    def records(self) -> int:
        return CORPORA[self.corpus][1]

    @property
    def steps(self) -> int:
        return self.epochs * self.records // self.batch_size

    def data(self, split: str) -> TensorDataset:
        return splits(self.corpus, self.model)[split]

    def build(self, seed: int) -> nn.Module:
        """With a new head, unless it is a language model."""
        classes = 1 + max(int(part.tensors[1].max()) for part in splits(self.corpus, self.model).values())
        model = deepcopy(_pretrained(self.model, classes))
        torch.manual_seed(seed)
        for name, layer in model.named_children():
            if "classifier" in name:
                nn.init.normal_(layer.weight, std=model.config.initializer_range)
        if self.adapted:
            head = ["classifier"] if self.model in PICTURES else None
            config = LoraConfig(
                task_type="CAUSAL_LM" if self.is_language_model else None if head else "SEQ_CLS",
                r=8,
                lora_alpha=self.alpha,
                target_modules=self.adapted,
                exclude_modules=head,
                modules_to_save=head,
            )
            model = get_peft_model(model, config)
        for parameter in model.parameters():  # Autocast would round these again in every pass.
            if not parameter.requires_grad and parameter.ndim == 2:
                parameter.data = parameter.data.bfloat16()
        return model.to(DEVICE).train()

    def batch(self, inputs: Tensor, labels: Tensor) -> Batch:
        """The model's arguments."""
        if self.model in PICTURES:
            side, mean, spread = PICTURES[self.model]
            enlarged = functional.interpolate(inputs / 255, side, mode="bilinear").expand(-1, 3, -1, -1)
            return {"pixel_values": (enlarged - mean) / spread, "labels": labels}
        if self.is_language_model:
            labels = inputs.where(inputs >= 0, -100)
        return {"input_ids": inputs.clamp(min=0), "attention_mask": (inputs >= 0).long(), "labels": labels}

    @torch.no_grad()
    def score(self, model: nn.Module, split: str) -> float:
        """Accuracy in percent, or for a language model minus the mean of the records' losses."""
        model.eval()
        found = []
        records = self.data(split)[: SCORED_TEXTS if self.is_language_model else SCORED]
        for parts in zip(*(x.to(DEVICE).split(100) for x in records), strict=True):
            batch = self.batch(*parts)
            labels = batch.pop("labels")
            with mixed_precision():
                logits = model(**batch).logits
            found.append(
                -record_losses(logits, labels) if labels.ndim > 1 else 100.0 * (logits.argmax(1) == labels)
            )
        return float(torch.cat(found).mean().nan_to_num(-99))


HELD_OUT = {
    "questions": Task("questions", MINILM, epsilon=8, batch_size=200, epochs=2),
    "headlines": Task("headlines", MINILM),
    "fashion-vit": Task("fashion", VIT),
    "language": Task("reviews", GPT2, epsilon=8, batch_size=32),
}
"""The rule's constants never saw these texts, or ViT."""
FITTED = {
    "fashion": Task("fashion", DINOV2),
    "definitions": Task("definitions", MINILM),
    "definitions-in-full": Task("definitions", MINILM, None, epsilon=8),
    "definitions-distilbert": Task("definitions", DISTILBERT, ("q_lin", "v_lin")),
    "opinions": Task("opinions", MINILM),
    "digits": Task("digits", DINOV2),
    "opinions-language": Task("opinions", GPT2, batch_size=64),
}
TASKS = HELD_OUT | FITTED


def mixed_precision() -> torch.autocast:
    return torch.autocast(DEVICE.type, torch.bfloat16)


def record_losses(logits: Tensor, labels: Tensor) -> Tensor:
    if labels.ndim == 1:
        return functional.cross_entropy(logits.float(), labels, reduction="none")
    following = functional.pad(labels[:, 1:], (0, 1), value=-100)
    each = functional.cross_entropy(logits.float().flatten(0, 1), following.flatten(), reduction="none")
    return each.view_as(labels).sum(1) / (following >= 0).sum(1).clamp(min=1)


@cache
def _pretrained(name: str, classes: int) -> nn.Module:
    """With no dropout and no fused attention, which are slow on a CPU."""
    config = transformers.AutoConfig.from_pretrained(name, num_labels=classes, use_cache=False)
    config.update({key: 0.0 for key in vars(config) if "dropout" in key or key.endswith("pdrop")})
    kind = "CausalLM" if name == GPT2 else f"{'Image' if name in PICTURES else 'Sequence'}Classification"
    options = {"config": config, "dtype": torch.float32, "attn_implementation": "eager"}
    loader = getattr(transformers, f"AutoModelFor{kind}")
    model = loader.from_pretrained(name, ignore_mismatched_sizes=name == VIT, **options)
    if name == VIT:  # DINOv2 fits its positions to each image by itself.
        side, embeddings = PICTURES[VIT][0], model.vit.embeddings
        tokens = torch.empty(1, 1 + (side // config.patch_size) ** 2, config.hidden_size)
        embeddings.position_embeddings.data = embeddings.interpolate_pos_encoding(tokens, side, side).detach()
        model.config.image_size = side
        embeddings.image_size = embeddings.patch_embeddings.image_size = (side, side)
    return model
