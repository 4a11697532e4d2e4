"""Whether a recipe is of the kind on which the advised learning rate was measured."""

from typing import TYPE_CHECKING

from torch import nn

from noiseplan.gradients.geometry.blocks import blocks_of
from noiseplan.gradients.input_scale import looks_trained
from noiseplan.gradients.validation import starting_rate, trained_by
from noiseplan.optimizer.drift import USUAL_WIDTH

if TYPE_CHECKING:
    from noiseplan.models.recipe import Recipe

MOST_LAYERS = 6
_NORMS = nn.GroupNorm | nn.LayerNorm | nn.RMSNorm | nn.modules.instancenorm._InstanceNorm
_REGRESSIONS = nn.MSELoss | nn.L1Loss | nn.SmoothL1Loss | nn.HuberLoss | nn.PoissonNLLLoss


def why_unadvisable(recipe: "Recipe") -> str | None:
    """The end of a sentence that starts "No learning rate is advised, since", or None."""
    trained = trained_by(recipe.optimizer)
    blocks, ids = blocks_of(recipe.model, trained), set(map(id, trained))
    if not starting_rate(recipe.optimizer.param_groups[0]):
        return "the first parameter group's rate is zero"
    if any("lora_" in block.name for block in blocks):
        return "the best rate for LoRA depends on the pretrained model"
    for name, layer in recipe.model.named_modules():
        is_trained = any(id(parameter) in ids for parameter in layer.parameters(recurse=False))
        if is_trained and not isinstance(layer, _NORMS) and name not in {block.name for block in blocks}:
            return (
                f"the rule was measured on plain Linear and convolution layers, not on {type(layer).__name__}"
            )
    if not 0 < len(blocks) <= MOST_LAYERS:
        return f"the rule was measured on shallow networks, and this one trains {len(blocks):,} layers"
    if any(looks_trained(trained[block.weight]) for block in blocks):
        return "the weights look pretrained, and how far they may move depends on how good they are"
    if isinstance(recipe.loss, _REGRESSIONS):
        return "the best rate for a regression depends on the size of its targets"
    if blocks[0].bias is None:
        return "the first trained layer has no bias, which the run needs to measure the size of its inputs"
    return None


def input_width(recipe: "Recipe") -> int:
    """The inputs to one unit of the first trained layer."""
    blocks = blocks_of(recipe.model, trained_by(recipe.optimizer))
    return blocks[0].width - (blocks[0].bias is not None) if blocks else USUAL_WIDTH
