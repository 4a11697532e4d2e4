"""Made-up inputs, on which a Hugging Face model behaves about as it does on real ones."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

TEXTS, TOKENS = 8, 24
IMAGES, MOST_PIXELS = 2, 224
ZIPF_OFFSET = 3


def made_up(transformer: Any) -> dict[str, Tensor] | None:
    """Its arguments, drawn from torch's global generator. None unless it reads texts or images."""
    config = transformer.config
    if transformer.main_input_name == "input_ids":
        table = transformer.get_input_embeddings().weight
        length = min(TOKENS, getattr(config, "max_position_embeddings", None) or TOKENS)
        tokens = _tokens(table.detach(), length, getattr(config, "pad_token_id", None))
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        return inputs | ({"decoder_input_ids": tokens.roll(1, 0)} if config.is_encoder_decoder else {})
    first = next((layer for layer in transformer.modules() if isinstance(layer, nn.Conv2d)), None)
    if transformer.main_input_name != "pixel_values" or first is None:
        return None
    size = getattr(config, "image_size", MOST_PIXELS)
    return {"pixel_values": _images(first.in_channels, size).to(first.weight)}


def _tokens(table: Tensor, length: int, padding: int | None) -> Tensor:
    """By Zipf's law. Training pushes all rare tokens one way, so the common ones lie least along the mean."""
    ranks = (table @ table.mean(0)).argsort().argsort().cpu()
    chances = 1 / (ranks + ZIPF_OFFSET)
    if padding is not None:
        chances[padding] = 0
    return torch.multinomial(chances, TEXTS * length, replacement=True).view(TEXTS, -1).to(table.device)


def _images(channels: int, size: int | tuple[int, int]) -> Tensor:
    """Noise with equal contrast at every scale, as photographs have."""
    scales = (torch.randn(IMAGES, channels, 2**power, 2**power, device="cpu") for power in range(8))
    images = torch.stack([functional.interpolate(each, size, mode="bilinear") for each in scales]).sum(0)
    return images / images.std()
