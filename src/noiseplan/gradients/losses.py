"""Losses in which each record is divided by its own count, and never by its batch's."""

import inspect
from typing import Annotated, Any, Literal

from pydantic import Field
from torch import Tensor
from torch.nn import _reduction, functional

from noiseplan.arguments import Must, checked
from noiseplan.errors import NoiseplanError
from noiseplan.gradients.products import wide_type

Reduction = Literal["mean", "sum", "none"]
Label = Annotated[int, Field(ge=-(2**63), lt=2**63), Must("an integer that fits in 64 bits")]


def token_loss(
    outputs: Any,
    labels: Tensor,
    *,
    shift: bool = False,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> Tensor:
    """Cross-entropy, averaged over each record's own labelled tokens and then over the records.

    A record with no labelled token has a loss of zero, and still counts as a record.

    Args:
        outputs: Logits of shape (records, ..., classes), or a model's output that has them as `.logits`.
        labels: Class indices, of the logits' shape without its last dimension.
        shift: Position t predicts label t + 1, as in a causal language model.
        ignore_index: The label of padding, and of any other token that is not scored.
        reduction: Over the records. "none" returns each record's loss.

    Raises:
        NoiseplanError: If the shapes do not fit, or an argument is of the wrong type.

    >>> import torch
    >>> labels = torch.tensor([[1, 0, 1], [1, -100, -100]])
    >>> token_loss(torch.zeros(2, 3, 2), labels, reduction="none")
    tensor([0.6931, 0.6931])
    """
    is_plain = (type(shift), type(ignore_index), type(reduction)) == (bool, int, str)
    if not (is_plain and abs(ignore_index) < 2**63 and reduction in ("mean", "sum", "none")):
        # Off the usual path, since torch.compile cannot trace pydantic.
        shift, ignore_index = checked("shift", shift, bool), checked("ignore_index", ignore_index, Label)
        reduction = checked("reduction", reduction, Reduction)
    logits = getattr(outputs, "logits", outputs)
    if not isinstance(logits, Tensor) or not isinstance(labels, Tensor):
        raise NoiseplanError("token_loss takes logits, or outputs with .logits, and a tensor of labels.")
    if logits.shape[:-1] != labels.shape or labels.ndim < 1 + shift:
        raise NoiseplanError(
            f"token_loss needs outputs of shape (records, tokens, classes) and labels of shape (records, "
            f"tokens), and got {tuple(logits.shape)} and {tuple(labels.shape)}. Do not flatten or transpose."
        )
    if shift:
        logits, labels = logits[:, :-1], labels[:, 1:]
    shape = len(labels), labels.shape[1:].numel()
    losses = functional.cross_entropy(
        widened(logits).flatten(0, -2), labels.flatten(), ignore_index=ignore_index, reduction="none"
    )
    own = losses.view(shape).sum(1) / (labels != ignore_index).reshape(shape).sum(1).clamp(min=1)
    return own if reduction == "none" else own.mean() if reduction == "mean" else own.sum()


def reduction_of(func: Any, kwargs: dict[str, Any]) -> str | None:
    """Of a call of one of torch.nn.functional's losses, which reach a mode with their options as keywords."""
    if "reduction" not in kwargs or getattr(functional, func.__name__, None) is not func:
        return None
    legacy = kwargs.get("size_average"), kwargs.get("reduce")
    if legacy == (None, None):
        return str(kwargs["reduction"])
    return _reduction.legacy_get_string(*legacy, emit_warning=False)


def own_mean(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """For one record, a mean loss that torch would divide by its weights. None for any other loss.

    On one record, that division would cancel a class's weight, and give NaN where nothing is labelled. So the
    divisor is the record's count of scored entries.
    """
    if reduction_of(func, kwargs) != "mean":
        return None
    if "ignore_index" in kwargs and not args[1].is_floating_point():
        counted = args[1] != (-100 if kwargs["ignore_index"] is None else kwargs["ignore_index"])
    elif func in (functional.mse_loss, functional.l1_loss) and kwargs.get("weight") is not None:
        counted = kwargs["weight"] != 0
    else:
        return None
    options = {key: value for key, value in kwargs.items() if key not in ("size_average", "reduce")}
    return widened(func(*args, **options | {"reduction": "none"})).sum() / counted.sum().clamp(min=1)


def with_dropped_weight(func: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """torch's l1_loss leaves its weight out when it hands itself to a mode, so it is read from the call."""
    if func is not functional.l1_loss or kwargs.get("weight") is not None:
        return kwargs
    frame = inspect.currentframe()
    while frame and frame.f_code is not func.__code__:
        frame = frame.f_back
    return kwargs | {"weight": frame.f_locals["weight"]} if frame and "weight" in frame.f_locals else kwargs


def widened(values: Tensor) -> Tensor:
    """In at least single precision."""
    return values.to(wide_type(values))
