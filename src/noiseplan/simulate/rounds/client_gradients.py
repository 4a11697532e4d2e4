"""The gradient of each client's batch at that client's own weights, for many clients and paths at once."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.func import vmap
from torch.utils._pytree import tree_map

from noiseplan.errors import MODEL_FAILURES, NoiseplanError, explained
from noiseplan.simulate.batches import Batch, records_in, take
from noiseplan.simulate.network.functional import Network, naming_failures
from noiseplan.simulate.network.kernels import BY_FEATURE, Replacing, full_precision, unfused
from noiseplan.simulate.rehearsal import TRIAL_RECORDS, is_close, record_bytes, try_network


class LocalBatches(NamedTuple):
    """One local step. Client k reads the records `rows[k, :counts[k]]`; the rest of its row is padding."""

    rows: Tensor
    counts: Tensor


@dataclass(frozen=True)
class ClientGradients:
    """With `mapped`, clients pass under torch.func, and a padded batch's loss is built from its records'.

    Otherwise they pass one by one in Python, which also serves a loss or a model that couples records.
    """

    network: Network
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
        with Replacing(BY_FEATURE):
            losses = vmap(of_paths, (1, 0), 1, randomness="different")(list(parameters), padded)
        if not is_split:
            return losses.sum()
        losses = losses * (torch.arange(rows.shape[1], device=rows.device) < counts)
        return (losses / counts if self.network.loss_is_mean else losses).sum()

    def _looped(self, parameters: Sequence[Tensor], records: Batch, batches: LocalBatches) -> Tensor:
        clients = zip(*(values.squeeze(0).unbind() for values in parameters), strict=True)
        losses = []
        with unfused():
            for values, rows, count in zip(clients, batches.rows, batches.counts.tolist(), strict=True):
                with explained(f"loss(model(inputs), targets) fails on a local batch of size {count}: {{}}"):
                    losses.append(self.network.batch_loss(values, take(records, rows[:count])))
        return torch.stack(losses).sum()

    def record_bytes(self, records: Batch) -> int:
        """What differentiating a client's gradient keeps for each record. It fails if that cannot be done."""
        point = self.network.start()[None, None].requires_grad_()

        def compute(count: int) -> Tensor:
            rows = torch.arange(count, device=point.device).unsqueeze(0) % records_in(records)
            found = self(self.network.split(point), records, LocalBatches(rows, rows.new_tensor([count])))
            return torch.stack([part.sum() for part in found])

        return record_bytes(compute, point)


def client_gradients(network: Network, records: Batch) -> tuple[ClientGradients, int]:
    """The mapped way if it agrees with the loop in a trial, or else the loop. Also its `record_bytes`."""
    trial, looped = try_network(network, records), ClientGradients(network, mapped=False)
    points = torch.stack([trial.point, trial.point + 0.01 * torch.randn_like(trial.point)])
    steps = [  # Two clients, with padding and without.
        LocalBatches(torch.stack([rows, rows.flip(0)]), rows.new_tensor([TRIAL_RECORDS, count]))
        for rows in trial.rows
        for count in (TRIAL_RECORDS // 2, TRIAL_RECORDS)
    ]

    def gradients(way: ClientGradients) -> Tensor:
        """At each step, for the last of several paths, where `way` can run several."""
        values = network.split(points.repeat(3 if way.mapped else 1, 1, 1))
        with network.evaluating(), full_precision(points.device):
            return torch.stack(
                [torch.cat([x[-1].flatten() for x in way(values, records, each)]) for each in steps]
            )

    with naming_failures():
        truth = gradients(looped)
    for whole_loss in (True, False):
        with suppress(*MODEL_FAILURES):
            mapped = ClientGradients(network, True, whole_loss)
            if is_close(gradients(mapped), truth):
                return mapped, mapped.record_bytes(records)
    try:
        return looped, looped.record_bytes(records)
    except RuntimeError as error:
        raise NoiseplanError(
            f"The model's local training cannot be differentiated ({error}). Replace that operation, "
            "or pass public_clients=None to design from the server optimizer alone."
        ) from error
