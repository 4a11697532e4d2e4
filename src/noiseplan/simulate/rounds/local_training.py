"""What sampled clients do with the global model: their batches, and their optimizer's steps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from noiseplan.advice.optimizer.hyperparameters import Group, read_groups
from noiseplan.advice.optimizer.updates import advance, first_moments
from noiseplan.simulate.batches import Batch
from noiseplan.simulate.rounds.client_gradients import ClientGradients, LocalBatches
from noiseplan.simulate.rounds.clients import Indices

PADDING = -1


@dataclass(frozen=True)
class LocalSchedule:
    """Batches as from a shuffling DataLoader, begun again as often as needed, for `steps` or `epochs`."""

    steps: int | None
    epochs: int | None
    batch_size: int | None

    def width(self, records: int) -> int:
        return min(self.batch_size or records, records)

    def steps_of(self, records: int) -> int:
        return self.steps or (self.epochs or 1) * -(-records // self.width(records))

    def rows(self, start: int, records: int, generator: np.random.Generator) -> Indices:
        """One client's batches: (steps, width), an epoch's last batch being padded."""
        width, steps = self.width(records), self.steps_of(records)
        batches = -(-records // width)
        epochs = np.full((-(-steps // batches), batches * width), PADDING)
        for epoch in epochs:
            epoch[:records] = start + generator.permutation(records)
        return epochs.reshape(-1, width)[:steps]


@dataclass(frozen=True)
class LocalOptimizer:
    """For each trained parameter, its group in the local optimizer and the names of its moments."""

    groups: list[Group]
    moments: list[list[str]]

    @classmethod
    def read(cls, template: Optimizer, trained: Sequence[Tensor], steps: int) -> "LocalOptimizer":
        found: dict[int, tuple[Group, list[str]]] = {}
        for used in read_groups(template, None, steps):
            group = replace(used, states=[{} for _ in used.states])
            found |= dict.fromkeys(map(id, group.parameters), (group, list(first_moments(group))))
        return cls([found[id(tensor)][0] for tensor in trained], [found[id(tensor)][1] for tensor in trained])

    def deltas(
        self, gradients: ClientGradients, point: Tensor, records: Batch, clients: Sequence[Indices]
    ) -> Tensor:
        """Local minus global weights, (paths, clients, size), from each client's rows: longest first."""
        parameters = gradients.network.split(point.unsqueeze(1).expand(-1, len(clients), -1))
        moments = [
            {name: torch.zeros_like(values) for name in names}
            for values, names in zip(parameters, self.moments, strict=True)
        ]
        finished, unscaled = [], point.new_ones(())
        for step, batches in enumerate(_by_step(clients, point.device)):
            if (active := len(batches.rows)) < parameters[0].shape[1]:
                finished.append(_flat([values[:, active:] for values in parameters]))
                parameters = [values[:, :active] for values in parameters]
                moments = [{name: values[:, :active] for name, values in own.items()} for own in moments]
            for index, gradient in enumerate(gradients(parameters, records, batches)):
                parameters[index], moments[index] = advance(
                    self.groups[index], step, unscaled, parameters[index], moments[index], gradient
                )
        local = torch.cat([_flat(parameters), *reversed(finished)], 1) if finished else _flat(parameters)
        return local - point.unsqueeze(1)


def _flat(parameters: Sequence[Tensor]) -> Tensor:
    return torch.cat([values.reshape(*values.shape[:2], -1) for values in parameters], 2)


def _by_step(clients: Sequence[Indices], device: torch.device) -> list[LocalBatches]:
    table = np.full((len(clients[0]), len(clients), max(rows.shape[1] for rows in clients)), PADDING)
    for client, rows in enumerate(clients):
        table[: len(rows), client, : rows.shape[1]] = rows
    counts = (table != PADDING).sum(2)
    # Padding repeats a record of the batch, so it is finite wherever the batch is.
    filled = torch.from_numpy(np.where(table == PADDING, table[..., :1], table)).to(device)
    return [
        LocalBatches(rows[: np.count_nonzero(sizes), : sizes.max()], rows.new_tensor(sizes[sizes > 0]))
        for rows, sizes in zip(filled, counts, strict=True)
    ]
