"""Whether training is of a kind on which the advised learning rate was measured."""

from functools import partial
from types import UnionType

from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

from noiseplan.advice.optimizer.drift import USUAL_WIDTH
from noiseplan.advice.pretrained.body import is_adapter, transformer_in
from noiseplan.advice.pretrained.tolerances import tolerances_of
from noiseplan.descriptions.problem import Grounds
from noiseplan.geometry.blocks import blocks_of
from noiseplan.geometry.input_scale import looks_trained
from noiseplan.gradients.validation import starting_rate, trained_by

MOST_LAYERS = 6
_NORMS = nn.GroupNorm | nn.LayerNorm | nn.RMSNorm | nn.modules.instancenorm._InstanceNorm
_REGRESSIONS = nn.MSELoss | nn.L1Loss | nn.SmoothL1Loss | nn.HuberLoss
_AS_FUNCTIONS = functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss, functional.huber_loss


def is_regression(loss: object) -> bool:
    """Whether it is one of torch's losses on the difference between outputs and targets."""
    return is_among(loss, _REGRESSIONS, *_AS_FUNCTIONS)


def is_among(loss: object, modules: type | UnionType, *functions: object) -> bool:
    loss = loss.func if isinstance(loss, partial) else loss
    return isinstance(loss, modules) or any(loss is each for each in functions)


def grounds_for_advice(model: nn.Module, loss: object, optimizer: Optimizer) -> Grounds:
    reason, trained = why_not_shallow(model, loss, optimizer), trained_by(optimizer)
    transformer = starting_rate(optimizer.param_groups[0]) and transformer_in(model)
    if not transformer or set(trained).isdisjoint(transformer.base_model.parameters()):
        return Grounds(reason)
    found = tolerances_of(model, transformer, trained)
    return Grounds(found) if isinstance(found, str) else Grounds(None, found)


def grounds_for_rounds(model: nn.Module, loss: object, optimizer: Optimizer, clip: float | None) -> Grounds:
    if clip:
        return Grounds(
            "the best one depends on how many updates the clip cuts. Leave the clip out to get one"
        )
    reason = why_not_shallow(model, loss, optimizer)
    if transformer_in(model):
        reason = "the rule for pretrained models was measured on central training alone"
    elif is_regression(loss):
        reason = "the rule for rounds was measured on classifiers"
    if reason:
        return Grounds(f"{reason}. Start from the server rate that you use without privacy")
    return Grounds(None, has_hidden_layers=len(blocks_of(model, trained_by(optimizer))) > 1)


def why_not_shallow(model: nn.Module, loss: object, optimizer: Optimizer) -> str | None:
    """Why the rule for shallow networks does not apply, or None."""
    trained = trained_by(optimizer)
    blocks, ids = blocks_of(model, trained), set(map(id, trained))
    if not starting_rate(optimizer.param_groups[0]):
        return "the first parameter group's rate is zero"
    if any(is_adapter(block.name) for block in blocks):
        return "the rule for LoRA was measured on Hugging Face models"
    for name, layer in model.named_modules():
        is_trained = any(id(parameter) in ids for parameter in layer.parameters(recurse=False))
        if is_trained and not isinstance(layer, _NORMS) and name not in {block.name for block in blocks}:
            return (
                f"the rule was measured on plain Linear and convolution layers, not on {type(layer).__name__}"
            )
    if not 0 < len(blocks) <= MOST_LAYERS:
        return f"the rule was measured on shallow networks, and this one trains {len(blocks):,} layers"
    if any(looks_trained(trained[block.weight]) for block in blocks):
        return "the weights look pretrained, and how far they may move depends on how good they are"
    if is_among(loss, nn.PoissonNLLLoss, functional.poisson_nll_loss):
        return "under a log link the best rate depends on the size of the counts"
    return None


def input_width(model: nn.Module, trained: list[Tensor]) -> int:
    """The inputs to one unit of the first trained layer."""
    blocks = blocks_of(model, trained)
    return blocks[0].width - (blocks[0].bias is not None) if blocks else USUAL_WIDTH
