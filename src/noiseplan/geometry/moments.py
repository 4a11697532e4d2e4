"""What each record tells of a layer's strong input directions, bounded so that it can be released.

A record whose gradient is the matrix g gives g^T g / |g|^2. Its trace is 1, so its Frobenius norm is at most
1, and still so after multiplying by probes that stretch nothing. For one input a, it is a a^T / |a|^2.

It must be a function of the record's gradient alone. Gradients may come as factors or written out, so both
forms go through one normalisation.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from noiseplan.gradients.bounds import row_bounds
from noiseplan.gradients.factors import Dense, Outer
from noiseplan.gradients.products import ALIGNMENT, in_double, wide_product, wide_type

FAINTEST_GRADIENT = 1e-2
"""Of the clip, or of the record's whole gradient if that is longer. A layer's smaller gradient is divided by
this in place of its norm. It may be round-off, as before a normalisation, and that depends on the batch."""


def least_norms(squares: Sequence[Tensor], clip: float) -> Tensor:
    """For each record, from all its parameters' squared norms: (paths, records, 1)."""
    total = sum((each.to(squares[0].device) for each in squares[1:]), squares[0])
    return FAINTEST_GRADIENT * total.clamp(min=clip**2).sqrt().unsqueeze(2)


def summed_moments(gradients: Dense | Outer, width: int, probes: Tensor | None, least: Tensor) -> Tensor:
    """Over the records, times `probes` if there are any: (paths, width, probes)."""
    is_written = isinstance(gradients, Dense)
    rows = gradients.dense().unflatten(2, (-1, width)) if is_written else _square_roots(gradients)  # type: ignore[arg-type]
    norms = row_bounds(rows.flatten(2)).unsqueeze(2).sqrt().maximum(least.to(rows.device))
    if rows.dtype != norms.dtype:  # The norms, the scaled rows and their product with the probes are rounded.
        norms *= 1 + 2 * torch.finfo(rows.dtype).eps
    rows = (rows / norms.unsqueeze(3).to(rows.dtype)).nan_to_num_(0, 0, 0).flatten(1, 2)
    if probes is None:
        return wide_product(rows.mT, rows)[:, :width, :width]
    probes = functional.pad(probes.to(rows), (0, 0, 0, rows.shape[2] - width))
    # At least |probes|^2, and 1 unless they are rounded or come from a damaged checkpoint.
    stretch = torch.linalg.matrix_norm(wide_product(probes.mT, probes), torch.inf, keepdim=True)
    return (
        wide_product(rows.mT, rows @ probes.expand(len(rows), -1, -1))[:, :width]
        / stretch.clamp(min=1).sqrt()
    )


def _square_roots(gradients: Outer) -> Tensor:
    """For each record a matrix r, with a row for each position, for which r^T r = g^T g.

    In bfloat16 it may have further columns of zeros.
    """
    inputs, backprops = gradients.activations, gradients.backprops
    # With twice their digits, so that where positions cancel, no more are lost than in writing g out.
    precise = in_double(backprops) if backprops.dtype == wide_type(backprops) else backprops
    if (positions := precise.shape[2]) == 1:
        return torch.linalg.vector_norm(precise, dim=3, keepdim=True).to(inputs) * inputs
    if inputs.dtype != wide_type(inputs):
        inputs = functional.pad(inputs, (0, -inputs.shape[3] % ALIGNMENT))
    gram = wide_product(precise.flatten(0, 1), precise.flatten(0, 1).mT).unflatten(0, precise.shape[:2])
    # Positions that repeat or only pad make it singular, so its diagonal is raised past its rounding.
    limits = torch.finfo(gram.dtype)
    gram.diagonal(dim1=2, dim2=3).mul_(1 + 16 * positions * limits.eps).add_(limits.tiny)
    return torch.linalg.cholesky_ex(gram).L.mT.to(inputs) @ inputs
