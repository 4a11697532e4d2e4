"""A matrix's square root, from products with it alone."""

from collections.abc import Callable

import torch
from torch import Tensor

LANCZOS_STEPS = 12


def root_times(matrix: Callable[[Tensor], Tensor], vector: Tensor) -> Tensor:
    """The square root of a symmetric matrix's positive part, times a vector, by Lanczos iteration."""
    basis, images = [vector / vector.norm()], []
    while True:
        images.append(matrix(basis[-1]))
        known = torch.stack(basis)
        fresh = images[-1] - (known @ images[-1]) @ known
        fresh = fresh - (known @ fresh) @ known
        if len(basis) == LANCZOS_STEPS or not fresh.norm() > 1e-4 * images[-1].norm():
            break
        basis.append(fresh / fresh.norm())
    projected = (known @ torch.stack(images).T).nan_to_num().cpu()  # It is tiny, and MPS has no eigh.
    values, axes = torch.linalg.eigh(projected)
    return vector.norm() * (axes @ (values.clamp(min=0).sqrt() * axes[0])).to(known.device) @ known
