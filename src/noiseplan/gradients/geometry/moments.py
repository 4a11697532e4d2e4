"""What each record tells of a layer's strong input directions, bounded so that it can be released.

A record whose gradient is the matrix g gives g^T g / |g|^2. Its trace is 1, so its Frobenius norm is at most
1, and still so after multiplying by probes that stretch nothing. For one input a, it is a a^T / |a|^2.

It must be a function of the record's gradient alone. Gradients may come as factors or written out, so both
forms go through one normalisation.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from noiseplan.gradients.bounds import row_bounds
from noiseplan.gradients.factors import Dense, Outer
from noiseplan.gradients.products import in_double

FAINTEST_GRADIENT = 1e-2
"""Of the clip, or of the record's whole gradient if that is longer. A layer's smaller gradient is divided by
this in place of its norm. It may be round-off, as before a normalisation, and that depends on the batch."""


def least_norms(squares: Sequence[Tensor], clip: float) -> Tensor:
    """For each record, from all its parameters' squared norms: (paths, records, 1)."""
    total = sum((each.to(squares[0].device) for each in squares[1:]), squares[0])
    return FAINTEST_GRADIENT * total.clamp(min=clip**2).sqrt().unsqueeze(2)


def summed_moments(gradients: Dense | Outer, width: int, probes: Tensor | None, least: Tensor) -> Tensor:
    """Over the records, times `probes` if there are any: (paths, width, probes)."""
    flat = gradients.values if isinstance(gradients, Dense) else _square_roots(gradients).flatten(2)
    norms = row_bounds(flat).unsqueeze(2).sqrt().maximum(least.to(flat.device))
    scaled = (flat / norms).masked_fill_(~norms.isfinite(), 0)
    rows = scaled.unflatten(2, (-1, width)).flatten(1, 2)
    return rows.mT @ (rows if probes is None else rows @ _contraction(probes))


def _square_roots(gradients: Outer) -> Tensor:
    """For each record a matrix r, with a row for each position, for which r^T r = g^T g."""
    inputs, backprops = gradients.activations, gradients.backprops
    # In double precision, so that where positions cancel, no more digits are lost than in writing g out.
    precise = in_double(backprops)
    if (positions := precise.shape[2]) == 1:
        return torch.linalg.vector_norm(precise, dim=3, keepdim=True).to(inputs) * inputs
    gram, limits = precise @ precise.mT, torch.finfo(torch.float64)
    # Positions that repeat or only pad make it singular, so its diagonal is raised past its rounding.
    gram.diagonal(dim1=2, dim2=3).mul_(1 + 16 * positions * limits.eps).add_(limits.tiny)
    return torch.linalg.cholesky_ex(gram).L.mT.to(inputs) @ inputs


def _contraction(probes: Tensor) -> Tensor:
    """Orthonormal probes stay as they are. Others, as from a damaged checkpoint, are shrunk to be safe."""
    stretch = torch.linalg.matrix_norm(probes.mT @ probes, torch.inf, keepdim=True)  # at least |probes|^2
    return probes / stretch.clamp(min=1).sqrt()
