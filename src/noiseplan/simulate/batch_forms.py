"""The ways in which a collated batch can be a model's inputs and a loss's targets."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import product
from typing import Any

from torch import Tensor, nn

from noiseplan.errors import NoiseplanError
from noiseplan.simulate.batches import NOT_A_PAIR, Batch

Split = Callable[[Any], Batch]
LABELS = ("labels", "label", "targets", "target", "y")


def own_loss(outputs: Any, targets: object = None) -> Tensor:
    """Of a model that returns its loss: alone, by the name "loss", or first in a tuple."""
    if isinstance(outputs, Mapping):
        loss = outputs.get("loss")
    else:
        loss = getattr(outputs, "loss", outputs[0] if isinstance(outputs, tuple | list) else outputs)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise NoiseplanError(
            'With loss=None the model must return its loss, and it returned none. Give the records "labels", '
            "or pass loss(outputs, targets)."
        )
    return loss


def splits(batch: Any, model: nn.Module, has_own_loss: bool) -> list[Split]:
    """Those that could suit this batch and the model's `forward`, the likeliest first."""
    if isinstance(batch, tuple | list | Tensor):
        if has_own_loss:
            return [lambda batch: (batch, ())]
        if isinstance(batch, Tensor) or len(batch) < 2:
            raise NoiseplanError(NOT_A_PAIR)
        return [lambda batch: (batch[0] if len(batch) == 2 else tuple(batch[:-1]), batch[-1])]
    if isinstance(batch, Mapping):
        label = next((name for name in LABELS if name in batch), None)
        inputs, labels = list(_inputs(batch, label, model)), [lambda batch: batch[label]]
    else:
        label = next((name for name in LABELS if getattr(batch, name, None) is not None), None)
        inputs, labels = [_whole], [lambda batch: getattr(batch, str(label))]
    targets = [*(labels if label else []), (lambda batch: ()) if has_own_loss else _whole]
    return [partial(_pair, *ways) for ways in product(inputs, targets)]


def _inputs(batch: Mapping[str, Any], label: str | None, model: nn.Module) -> Iterator[Callable[[Any], Any]]:
    arguments = inspect.signature(model.forward).parameters.values()
    named = {each.name for each in arguments if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in arguments)
    others = [key for key, value in batch.items() if key != label and not _is_text(value)]
    keys = {key: key for key in batch if key in named or (takes_any and key in others)}
    if label and label not in named and ("labels" in named or (takes_any and not named)):
        keys["labels"] = label  # A sequence-to-sequence model makes its decoder's inputs from them.
    if keys:
        yield lambda batch: {argument: batch[key] for argument, key in keys.items()}
    if len(others) == 1:
        yield lambda batch: batch[others[0]]
    yield _whole


def _pair(inputs: Callable[[Any], Any], targets: Callable[[Any], Any], batch: Any) -> Batch:
    return inputs(batch), targets(batch)


def _whole(batch: Any) -> Any:
    return batch


def _is_text(column: object) -> bool:
    return isinstance(column, list | tuple) and all(isinstance(entry, str) for entry in column)
