"""The part of the trained parameters that one rank holds. Its sums, noise and history cover that part alone.

`fully_shard` cuts each parameter along its first axis, so a rank's part is one span of the flat parameter.
"""

from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.operations import is_shard


def local(tensor: Any) -> Tensor:
    """This rank's entries, in the same memory."""
    return tensor.detach().to_local() if is_shard(tensor) else tensor.detach()


def units_of(model: nn.Module) -> list[Any]:
    """The modules that `fully_shard` was applied to."""
    return [module for module in model.modules() if hasattr(type(module), "_get_fsdp_state")]


def reshard(model: nn.Module) -> None:
    """After a forward pass of its own, FSDP leaves whole copies in place of the outermost weights."""
    for unit in units_of(model):
        unit.reshard()


def first_row(parameter: Any) -> int:
    """Of this rank's."""
    mesh = parameter.device_mesh
    return min(len(parameter), mesh.get_local_rank(mesh.ndim - 1) * most_rows(parameter))


def most_rows(parameter: Any) -> int:
    """That any rank holds. The last ranks may have fewer, or none."""
    return int(-(-len(parameter) // parameter.device_mesh.size(-1)))


def like(parameter: Any, entries: Tensor) -> Tensor:
    """This rank's `entries`, as a tensor that is sharded as the parameter is."""
    layout = {"shape": parameter.shape, "stride": parameter.stride()}
    return dist.tensor.DTensor.from_local(entries, parameter.device_mesh, parameter.placements, **layout)


class Shards:
    def __init__(self, model: nn.Module, parameters: list[Any]) -> None:
        _check(model, parameters)
        self._parameters, mesh = parameters, parameters[0].device_mesh
        *self._replicas, self.group = mesh.get_all_groups()
        self.place = [mesh.get_local_rank(mesh.ndim - 1), mesh.size(-1)]
        """Which shard this is, and of how many."""
        offsets = accumulate((p.numel() for p in parameters), initial=0)
        starts = (offset + first_row(p) * p.shape[1:].numel() for p, offset in zip(parameters, offsets))  # noqa: B905
        self.spans = [range(x, x + local(p).numel()) for x, p in zip(starts, parameters, strict=True)]
        """In the vector of all trained entries."""

    def reduced(self, index: int, whole: Tensor) -> Tensor:
        """This rank's part of the sum of all ranks' `whole`. Every rank asks for the same one in turn."""
        parameter = self._parameters[index]
        own = whole.new_empty(most_rows(parameter) * parameter.shape[1:].numel())
        missing = len(own) * self.place[1] - len(whole)
        padded = functional.pad(whole, (0, missing)) if missing else whole.contiguous()
        dist.reduce_scatter_tensor(own, padded, group=self.group)
        for group in self._replicas:
            dist.all_reduce(own, group=group)
        return own[: len(self.spans[index])]

    def total(self, own: Tensor) -> Tensor:
        """Of a value that each shard computed from its entries."""
        dist.all_reduce(own, group=self.group)
        return own


def _check(model: nn.Module, trained: list[Tensor]) -> None:
    is_trained, meshes = set(trained), set()
    parameters: Any = model.named_parameters()
    for name, parameter in parameters:
        if not is_shard(parameter):
            if parameter in is_trained:
                raise NoiseplanError(
                    f"Parameter '{name}' is trained and not sharded. Apply fully_shard to the whole model "
                    "last, with no trained parameter in ignored_params, and then build the optimizer."
                )
            continue
        *others, last = parameter.placements
        meshes.add(mesh := parameter.device_mesh)
        is_by_rows = (
            type(last).__name__ == "Shard" and last.dim == 0 and all(x.is_replicate() for x in others)
        )
        if not is_by_rows or len(meshes) > 1 or mesh.size() != dist.get_world_size():
            raise NoiseplanError(
                f"Parameter '{name}' is not cut by rows over one mesh of all the processes. Use fully_shard "
                "with no shard_placement_fn, and no tensor or pipeline parallelism."
            )
        if local(parameter).device != torch.empty(0, device=mesh.device_type).device:
            raise NoiseplanError(
                f"Parameter '{name}' is not on its mesh's device. Load the weights before make_private, and "
                "give fully_shard no offload_policy."
            )
