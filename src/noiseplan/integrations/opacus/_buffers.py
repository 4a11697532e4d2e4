"""Refuses a forward pass that writes into the model, where records would be kept without noise."""

import torch
from torch import Tensor, nn

from noiseplan.errors import NoiseplanError


class Buffers:
    """The model's buffers and frozen parameters before one forward pass."""

    def __init__(self, modules: list[tuple[str, nn.Module]]) -> None:
        self._modules = modules
        self._before = {
            (module, name): buffer.detach().clone()
            for _, module in modules
            for name, buffer in module._buffers.items()
            if buffer is not None
        }
        # Frozen weights are too large to copy at every step, but torch counts the writes to them.
        self._writes = self._frozen_writes()

    def check(self) -> None:
        """Puts back every buffer that changed, and then raises."""
        changed = []
        for path, module in self._modules:
            for name, buffer in module._buffers.items():
                before = self._before.get((module, name))
                if buffer is not None and (before is None or not _same(before, buffer)):
                    module._buffers[name] = before
                    changed.append(f"buffer '{_join(path, name)}'")
        writes = self._frozen_writes()
        changed += [
            f"frozen parameter '{_join(*key)}'"
            for key in writes
            if writes[key] != self._writes.get(key, writes[key])
        ]
        if changed:
            raise NoiseplanError(
                f"The forward pass changes {changed[0]}, which could keep records without noise. "
                "Compute it from public data before training, and leave it fixed."
            )

    def _frozen_writes(self) -> dict[tuple[str, str], int]:
        return {
            (path, name): parameter._version
            for path, module in self._modules
            for name, parameter in module._parameters.items()
            if parameter is not None and not parameter.requires_grad and not parameter.is_inference()
        }


def _same(before: Tensor, after: Tensor) -> bool:
    if before.shape != after.shape:
        return False
    before, after = (
        t if t.layout == torch.strided else t.to_dense() for t in (before, after.to(before.device))
    )
    return torch.equal(before, after) or bool(((before == after) | (before.isnan() & after.isnan())).all())


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
