"""Stock architectures at tiny sizes, to compare private training with a loop over single records.

Every model is built from a config, so nothing is downloaded. transformers and peft are imported inside the
builders, so that listing the table needs neither.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

VOCAB, WIDTH, LENGTH, CLASSES = 37, 16, 7, 3
PAD, BOS, EOS = 0, 1, 2
SIDE, MELS, FRAMES, SAMPLES = 16, 8, 12, 140

Record = dict[str, Tensor]
Build = Callable[[], nn.Module]


@dataclass(frozen=True)
class Stock:
    kind: str
    build: Build  # A fresh model in train() mode, whose forward pass draws no random numbers.
    record: Callable[[], Record]  # No batch dimension; drawn from torch's global generator.


def _mask(length: int) -> Tensor:
    # The draw overshoots, so that full records are common at any length.
    shortest = length // 2 + 1
    return (torch.arange(length) < torch.randint(shortest, length + length // 4 + 1, ())).long()


def _text(length: int = LENGTH) -> Record:
    mask = _mask(length)
    ids = torch.randint(EOS + 1, VOCAB, (length,))
    return {"input_ids": ids.masked_fill(mask == 0, PAD), "attention_mask": mask}


def _labels(text: Record) -> Tensor:
    return text["input_ids"].masked_fill(text["attention_mask"] == 0, -100)


def _class() -> Record:
    return {"labels": torch.randint(CLASSES, ())}


def _tokens() -> Record:
    text = _text()
    return text | {"labels": _labels(text)}


def _sentence() -> Record:
    return _text() | _class()


def _tagged() -> Record:
    text = _text()
    return text | {"labels": torch.randint(CLASSES, (LENGTH,)).masked_fill(text["attention_mask"] == 0, -100)}


def _choices() -> Record:
    texts = [_text() for _ in range(CLASSES)]
    return {key: torch.stack([text[key] for text in texts]) for key in texts[0]} | _class()


def _translation() -> Record:
    return _text() | {"labels": _labels(_text(5))}


def _image() -> Record:
    return {"pixel_values": torch.randn(3, SIDE, SIDE)} | _class()


def _spectrogram() -> Record:
    return {"input_values": torch.randn(FRAMES, MELS)} | _class()


def _transcribed_spectrogram() -> Record:
    return {"input_features": torch.randn(MELS, FRAMES), "labels": _labels(_text(5))}


def _waveform() -> Record:
    return {"input_values": torch.randn(SAMPLES)} | _class()


def _transcribed_waveform() -> Record:
    # The shortest waveform gives 6 frames, enough for CTC to align 3 equal labels (5 frames).
    mask = _mask(SAMPLES)
    return {"input_values": torch.randn(SAMPLES) * mask, "attention_mask": mask, "labels": _labels(_text(3))}


def _perturb(model: nn.Module, noise: float = 0.2) -> nn.Module:
    """Add noise to the trainable weights.

    Stock initialisations suit wide models, and start adapters and layer scales at or near zero. Either
    would leave some gradients too small for a comparison to notice an error in them.
    """
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight.add_(torch.randn_like(weight), alpha=noise)
    return model.train()


def _hf(name: str, base: dict[str, Any], *, noise: float = 0.2, **settings: Any) -> Build:
    def build() -> nn.Module:
        import transformers

        cls = getattr(transformers, name)
        config = cls.config_class(**base | settings)
        # Each family has its own names for dropout, drop-path and layerdrop.
        for key, value in config.to_dict().items():
            if "drop" in key and isinstance(value, float):
                setattr(config, key, 0.0)
        model = _perturb(cls(config), noise)
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eval()  # Batch statistics would mix the records.
        return model

    return build


def _peft(name: str, *, checkpointing: bool = False, **settings: Any) -> Build:
    def build() -> nn.Module:
        import peft

        base = _hf("LlamaForCausalLM", _DECODER)()
        if checkpointing:
            base.activation_checkpointing_enable()
        return _perturb(peft.get_peft_model(base, getattr(peft, name)(task_type="CAUSAL_LM", **settings)))

    return build


class _Recurrent(nn.Module):
    def __init__(self, cls: type[nn.RNNBase], *, bidirectional: bool) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH, padding_idx=PAD)
        self.rnn = cls(WIDTH, 8, num_layers=2, batch_first=True, bidirectional=bidirectional)
        self.head = nn.Linear(16 if bidirectional else 8, CLASSES)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> SimpleNamespace:
        states, _ = self.rnn(self.embed(input_ids))
        return _classify(self.head, states, attention_mask, labels)


class _SequenceFirst(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH, padding_idx=PAD)
        self.position = nn.Parameter(torch.randn(LENGTH, 1, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 24, dropout=0.0)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> SimpleNamespace:
        inputs = self.embed(input_ids.T) + self.position
        states = self.encoder(inputs, src_key_padding_mask=attention_mask == 0)
        return _classify(self.head, states.transpose(0, 1), attention_mask, labels)


def _classify(head: nn.Module, states: Tensor, mask: Tensor, labels: Tensor) -> SimpleNamespace:
    pooled = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    return SimpleNamespace(loss=F.cross_entropy(head(pooled), labels))


# The tables are laid out by hand: the formatter would give each setting a line of its own.
# fmt: off
_IDS = {"vocab_size": VOCAB, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
_STACK = {"hidden_size": WIDTH, "num_hidden_layers": 2}
_HEADS = _STACK | {"num_attention_heads": 2}
_BLOCKS = _HEADS | {"intermediate_size": 24}
_POSITIONS = _IDS | {"max_position_embeddings": 20}
_TEXT = _POSITIONS | _BLOCKS
_ENCODER = _TEXT | {"num_labels": CLASSES}
_DECODER = _TEXT | {"num_key_value_heads": 1, "head_dim": 8}
_SEQ2SEQ = _IDS | {
    "d_model": WIDTH, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 24, "decoder_ffn_dim": 24,
    "encoder_attention_heads": 2, "decoder_attention_heads": 2, "decoder_start_token_id": BOS,
}
_IMAGE = {"image_size": SIDE, "num_labels": CLASSES}
_STAGES = _IMAGE | {"hidden_sizes": [8, 16], "depths": [1, 1]}
_WAVE = _IDS | _BLOCKS | {
    "conv_dim": (8, 8), "conv_kernel": (10, 3), "conv_stride": (5, 2), "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2, "apply_spec_augment": False, "mask_time_prob": 0.0,
}
_LORA = {"r": 2, "target_modules": ["q_proj", "v_proj", "down_proj"]}

_TABLE: dict[str, dict[str, tuple[Callable[[], Record], Build]]] = {
    "Text": {
        "GPT-2": (_tokens, _hf("GPT2LMHeadModel", _POSITIONS | _HEADS, n_inner=24)),
        "Llama": (_tokens, _hf("LlamaForCausalLM", _DECODER)),
        "Mistral": (_tokens, _hf("MistralForCausalLM", _DECODER, sliding_window=4)),
        "Qwen3": (_tokens, _hf("Qwen3ForCausalLM", _DECODER, tie_word_embeddings=True)),
        "Gemma 3": (_tokens, _hf(
            "Gemma3ForCausalLM", _DECODER, sliding_window=4, query_pre_attn_scalar=8,
            layer_types=["sliding_attention", "full_attention"])),
        "Phi-3": (_tokens, _hf("Phi3ForCausalLM", _TEXT, num_key_value_heads=1)),
        "GPT-NeoX": (_tokens, _hf("GPTNeoXForCausalLM", _TEXT)),
        "OPT": (_tokens, _hf("OPTForCausalLM", _POSITIONS | _HEADS, ffn_dim=24, word_embed_proj_dim=12)),
        "BLOOM": (_tokens, _hf("BloomForCausalLM", _IDS | _HEADS)),
        "Falcon": (_tokens, _hf("FalconForCausalLM", _POSITIONS | _HEADS, ffn_hidden_size=24)),
        "LFM2": (_tokens, _hf(
            "Lfm2ForCausalLM", _TEXT, num_key_value_heads=1, block_auto_adjust_ff_dim=False,
            layer_types=["conv", "full_attention"])),
        "BERT": (_sentence, _hf("BertForSequenceClassification", _ENCODER)),
        "BERT masked LM": (_tokens, _hf("BertForMaskedLM", _TEXT)),
        "BERT multiple choice": (_choices, _hf("BertForMultipleChoice", _TEXT)),
        "RoBERTa": (_sentence, _hf("RobertaForSequenceClassification", _ENCODER)),
        "DistilBERT": (_sentence, _hf(
            "DistilBertForSequenceClassification", _POSITIONS | _HEADS, hidden_dim=24, num_labels=CLASSES)),
        "ALBERT": (_sentence, _hf("AlbertForSequenceClassification", _ENCODER, embedding_size=8)),
        "ELECTRA": (_tagged, _hf("ElectraForTokenClassification", _ENCODER, embedding_size=8)),
        "ModernBERT": (_sentence, _hf(
            "ModernBertForSequenceClassification", _ENCODER, cls_token_id=BOS, sep_token_id=EOS,
            local_attention=4, classifier_pooling="mean")),
        "DeBERTa-v3": (_sentence, _hf(
            "DebertaV2ForSequenceClassification", _ENCODER, relative_attention=True, share_att_key=True,
            pos_att_type=["p2c", "c2p"], position_buckets=8, norm_rel_ebd="layer_norm",
            position_biased_input=False, pooler_hidden_size=WIDTH)),
        "T5": (_translation, _hf(
            "T5ForConditionalGeneration", _IDS, d_model=WIDTH, d_kv=8, d_ff=24, num_layers=2, num_heads=2,
            relative_attention_num_buckets=8, decoder_start_token_id=PAD)),
        "BART": (_translation, _hf("BartForConditionalGeneration", _SEQ2SEQ | _POSITIONS)),
    },
    "Vision": {
        "ViT": (_image, _hf("ViTForImageClassification", _IMAGE | _BLOCKS, patch_size=4)),
        # Two blocks in the first stage, because only the second shifts its windows.
        "Swin": (_image, _hf(
            "SwinForImageClassification", _IMAGE, patch_size=4, embed_dim=8, depths=[2, 1], num_heads=[2, 2],
            window_size=2, mlp_ratio=2.0)),
        "ConvNeXt": (_image, _hf("ConvNextForImageClassification", _STAGES, num_stages=2)),
        "DINOv2": (_image, _hf("Dinov2ForImageClassification", _IMAGE | _HEADS, patch_size=4, mlp_ratio=2)),
        # Frozen BatchNorm does not rescale, so the usual noise would saturate the softmax.
        "ResNet": (_image, _hf(
            "ResNetForImageClassification", _STAGES, embedding_size=8, layer_type="basic", noise=0.02)),
    },
    "Speech": {
        "Whisper": (_transcribed_spectrogram, _hf(
            "WhisperForConditionalGeneration", _SEQ2SEQ, num_mel_bins=MELS, max_source_positions=FRAMES // 2,
            max_target_positions=8, begin_suppress_tokens=None)),
        "wav2vec2 CTC": (_transcribed_waveform, _hf(
            "Wav2Vec2ForCTC", _WAVE, feat_extract_norm="layer", do_stable_layer_norm=True)),
        "HuBERT": (_waveform, _hf(
            "HubertForSequenceClassification", _WAVE, classifier_proj_size=8, num_labels=CLASSES)),
        "AST": (_spectrogram, _hf(
            "ASTForAudioClassification", _BLOCKS, num_mel_bins=MELS, max_length=FRAMES, patch_size=4,
            frequency_stride=2, time_stride=4, num_labels=CLASSES)),
    },
    "Mixture of experts": {
        "Mixtral": (_tokens, _hf(
            "MixtralForCausalLM", _DECODER, intermediate_size=12, num_local_experts=4,
            num_experts_per_tok=2)),
        # The balance loss has a large weight, so that a mistake in it shows.
        "Qwen3-MoE with balance loss": (_tokens, _hf(
            "Qwen3MoeForCausalLM", _DECODER, moe_intermediate_size=12, num_experts=4, num_experts_per_tok=2,
            output_router_logits=True, router_aux_loss_coef=0.5)),
    },
    "State-space": {
        "Mamba": (_tokens, _hf("MambaForCausalLM", _IDS | _STACK, state_size=4, time_step_rank=2)),
        # At the stock time steps the state barely decays, and A_log gets almost no gradient.
        "Mamba2": (_tokens, _hf(
            "Mamba2ForCausalLM", _IDS | _STACK, state_size=4, num_heads=4, head_dim=8, n_groups=2,
            chunk_size=4, time_step_min=0.2, time_step_max=0.8)),
    },
    "PEFT": {
        "LoRA": (_tokens, _peft("LoraConfig", **_LORA)),
        "LoRA with gradient checkpointing": (_tokens, _peft("LoraConfig", checkpointing=True, **_LORA)),
        "DoRA": (_tokens, _peft("LoraConfig", use_dora=True, **_LORA)),
        "IA3": (_tokens, _peft("IA3Config")),
        "Prompt tuning": (_tokens, _peft("PromptTuningConfig", num_virtual_tokens=3)),
        "Prefix tuning": (_tokens, _peft("PrefixTuningConfig", num_virtual_tokens=3)),
    },
    "torch.nn": {
        "nn.LSTM": (_sentence, partial(_Recurrent, nn.LSTM, bidirectional=True)),
        "nn.GRU": (_sentence, partial(_Recurrent, nn.GRU, bidirectional=False)),
        "nn.TransformerEncoder": (_sentence, _SequenceFirst),
    },
}
# fmt: on

STOCK: dict[str, Stock] = {
    name: Stock(kind, build, record)
    for kind, rows in _TABLE.items()
    for name, (record, build) in rows.items()
}
