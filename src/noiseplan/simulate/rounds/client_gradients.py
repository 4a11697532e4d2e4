"""The gradient of each client's batch at that client's own weights, for many clients and paths at once."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.func import vmap
from torch.utils._pytree import tree_map

from noiseplan.errors import NoiseplanError
from noiseplan.simulate.batches import Batch, records_in, take
from noiseplan.simulate.descent import Differentiator
from noiseplan.simulate.network import trials
from noiseplan.simulate.network.functional import Network
from noiseplan.simulate.network.kernels import full_precision, unfused
from noiseplan.simulate.network.screening import CouplingSearch


class LocalBatches(NamedTuple):
    """One local step. Client k reads the records `rows[k, :counts[k]]`; the rest of its row is padding."""

    rows: Tensor
    counts: Tensor


@dataclass(frozen=True)
class ClientGradients(Differentiator):
    """With `mapped`, clients pass under torch.func, and a padded batch's loss is built from its records'.

    Otherwise they pass one by one in Python, which also serves a loss or a model that couples records.
    """

    mapped: bool
    whole_loss: bool = False
    """Whether an unpadded batch's loss is one mapped call. It is faster, and fails for some losses."""

    @torch.enable_grad()
    def __call__(
        self, parameters: Sequence[Tensor], records: Batch, batches: LocalBatches
    ) -> tuple[Tensor, ...]:
        """Parameters and their gradients have the axes (paths, clients) before their own."""
        differentiable = parameters[0].requires_grad
        if not differentiable:
            parameters = [values.detach().requires_grad_() for values in parameters]
        total = (self._mapped if self.mapped else self._looped)(parameters, records, batches)
        return torch.autograd.grad(total, parameters, create_graph=differentiable, materialize_grads=True)

    def _mapped(self, parameters: Sequence[Tensor], records: Batch, batches: LocalBatches) -> Tensor:
        rows, counts = batches.rows, batches.counts.unsqueeze(1)
        padded = tree_map(lambda values: values.unflatten(0, rows.shape), take(records, rows.flatten()))

        def of_record(outputs: Any, targets: Any) -> Tensor:
            return self.network.loss(*take((outputs, targets), None)).reshape(())

        def by_record(values: Sequence[Tensor], batch: Batch) -> Tensor:
            # Only the loss is mapped over records: a mapped layer would copy its weights for each.
            return vmap(of_record, randomness="different")(self.network.outputs(values, batch[0]), batch[1])

        is_split = not self.whole_loss or bool(counts.min() < rows.shape[1])
        # Paths differ in their noise alone, so they share dropout masks. Innermost, they share inputs too.
        of_paths = vmap(by_record if is_split else self.network.batch_loss, (0, None), randomness="same")
        losses = vmap(of_paths, (1, 0), 1, randomness="different")(list(parameters), padded)
        if not is_split:
            return losses.sum()
        losses = losses * (torch.arange(rows.shape[1], device=rows.device) < counts)
        return (losses / counts if self.loss_is_mean else losses).sum()

    def _looped(self, parameters: Sequence[Tensor], records: Batch, batches: LocalBatches) -> Tensor:
        clients = zip(*(values.squeeze(0).unbind() for values in parameters), strict=True)
        losses = []
        with unfused():
            for values, rows, count in zip(clients, batches.rows, batches.counts.tolist(), strict=True):
                try:
                    losses.append(self.network.batch_loss(values, take(records, rows[:count])))
                except trials.MODEL_FAILURES as error:
                    raise NoiseplanError(
                        f"loss(model(inputs), targets) fails on a local batch of size {count}: {error}"
                    ) from error
        return torch.stack(losses).sum()

    def kept_bytes(self, records: Batch, count: int) -> int:
        """What differentiating one client's gradient keeps, which also shows that it can be done."""
        point = self.network.start()[None, None].requires_grad_()
        rows = torch.arange(count, device=point.device).unsqueeze(0) % records_in(records)

        def compute() -> Tensor:
            found = self(self.network.split(point), records, LocalBatches(rows, rows.new_tensor([count])))
            return torch.stack([part.sum() for part in found])

        return trials.saved_bytes(compute, point)


@full_precision()
def client_gradients(network: Network, records: Batch, screened: Batch | None = None) -> ClientGradients:
    """The mapped way if it agrees with the loop on a few public records, and otherwise the loop.

    `screened` is searched for rare records that break the loss, or that only the loop gets right.
    """
    start = network.start()
    # Off the starting point, where zero weights would hide gradients from the check.
    points = start + 0.01 * torch.randn(1, 2, len(start), dtype=start.dtype, device=start.device)
    width = trials.TRIAL_RECORDS
    rows = torch.randint(records_in(records), (2, width), device=start.device)
    steps = [LocalBatches(rows, rows.new_tensor([width, count])) for count in (width // 2, width)]

    def gradients(way: ClientGradients) -> Tensor:
        """For the last of several paths, where `way` can run several."""
        values = network.split(points.repeat(3 if way.mapped else 1, 1, 1))
        with network.evaluating():
            return torch.cat([part[-1].flatten() for step in steps for part in way(values, records, step)])

    with trials.naming_failures():
        point, batch = points[0, 0], take(records, rows[0])
        has_dropout = trials.draws_randomness(network, point, batch)
        looped = ClientGradients(network, _is_mean(network, batch), has_dropout, mapped=False)
        truth = gradients(looped)
        search = CouplingSearch(network, point, records if screened is None else screened)
        work = trials.record_work(network, take(records, rows[0, :2]))
        is_coupled = search.finds_coupling(int(rows[0, 0]), work, looped.loss_is_mean)
    for whole_loss in () if is_coupled else (True, False):
        with suppress(*trials.MODEL_FAILURES):
            mapped = replace(looped, mapped=True, whole_loss=whole_loss)
            if trials.is_close(gradients(mapped), truth):
                mapped.kept_bytes(records, 2)
                return mapped
    try:
        looped.kept_bytes(records, 2)
    except RuntimeError as error:
        raise NoiseplanError(
            f"The model's local training cannot be differentiated ({error}). Replace that operation, "
            "or pass public_clients=None to design from the server optimizer alone."
        ) from error
    return looped


def _is_mean(network: Network, batch: Batch) -> bool:
    """A mean stays as it is when every record is repeated, and a sum doubles."""
    doubled = tree_map(lambda values: torch.cat([values, values]), batch)
    with network.evaluating():
        once, twice = (network.loss_at(network.start(), part) for part in (batch, doubled))
    return bool(abs(twice - once) <= abs(twice - 2 * once))
