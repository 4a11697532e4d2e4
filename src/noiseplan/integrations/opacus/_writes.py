"""Refuses a write of a batch's values into the model, from wherever it comes before the step.

torch counts no write through `.data`, and a weight may be constrained in place for a good reason. So what
decides is whether the written value was computed from the batch.
"""

from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from noiseplan.errors import NoiseplanError
from noiseplan.integrations.opacus._lineage import Lineages
from noiseplan.integrations.opacus._origins import tensors_in

_ASSIGNING = {"__set__", "__setitem__"} | {
    f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "pow", "and", "or", "xor")
}


class Writes:
    """The model's parameters and buffers while one batch is in use."""

    def __init__(self, modules: list[tuple[str, nn.Module]], lineages: Lineages) -> None:
        self._modules, self._lineages = modules, lineages
        self._before = {(path, name): tensor for path, name, tensor, _ in self._held()}

    def check_operation(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Before an operation that reads the batch."""
        name = getattr(func, "__name__", "")
        is_in_place = name in _ASSIGNING or (name.endswith("_") and not name.endswith("__"))
        if not is_in_place and "out" not in kwargs:
            return
        for target in tensors_in(args[:1] if is_in_place else kwargs["out"]):
            if not self._lineages.of(target) and (memory := _memory_of(target)):
                for path, key, tensor, _ in self._held():
                    if _memory_of(tensor) == memory:
                        _refuse(path, key, tensor)

    def check_replaced(self) -> None:
        """Puts back whatever was assigned anew, and then raises. A new Parameter hides where it came from."""
        known = set(map(id, self._before.values()))
        replaced = [
            (path, name, tensor, holder)
            for path, name, tensor, holder in self._held()
            if id(tensor) not in known and (isinstance(tensor, nn.Parameter) or self._lineages.of(tensor))
        ]
        for path, name, _, holder in replaced:
            holder[name] = self._before.get((path, name))
        if replaced:
            _refuse(*replaced[0][:3])

    def _held(self) -> Iterator[tuple[str, str, Tensor, dict[str, Any]]]:
        for path, module in self._modules:
            for holder in (module._parameters, module._buffers):
                yield from ((path, name, x, holder) for name, x in holder.items() if x is not None)


def _memory_of(tensor: Tensor) -> int:
    """0 if it has none of its own."""
    try:
        with torch._C.DisableTorchFunction():
            return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # sparse, or inside torch.func
        return 0


def _refuse(path: str, name: str, tensor: Tensor) -> NoReturn:
    kind = "parameter" if isinstance(tensor, nn.Parameter) else "buffer"
    title = f"{path}.{name}" if path else name
    raise NoiseplanError(
        f"Work on the batch changes {kind} '{title}', which could keep records without noise. "
        "Compute it from public data before training."
    )
