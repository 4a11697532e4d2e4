"""The optional cross-check against an outside NumPy implementation of the tasks and of PB-AMD."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.paper.networks import Logistic
from benchmarks.paper.tasks import PATHS
from benchmarks.paper.training import Records, Task

TOLERANCE = 1e-6


class Reference:
    """A Python file with `Task`, `Logistic`, `Softplus`, `make`, `pb_amd` and `PATHS`, used as below."""

    def __init__(self, path: str | Path) -> None:
        specification = importlib.util.spec_from_file_location("outside_reference", path)
        if specification is None or not Path(path).is_file():
            raise SystemExit(f"{path} is not a Python file. Leave it out to run without a reference.")
        self._module = sys.modules[specification.name] = importlib.util.module_from_spec(specification)
        specification.loader.exec_module(self._module)

    def twin(self, task: Task) -> Any:
        """Our instance of a task, in the reference's classes."""
        task, network = task.double(), task.network
        is_logistic = isinstance(network, Logistic)

        def converted(records: Records) -> tuple[np.ndarray, np.ndarray]:
            labels = 2.0 * records.labels.numpy() - 1 if is_logistic else records.labels.numpy()
            return records.features.numpy(), labels

        return self._module.Task(
            self._module.Logistic(network.inputs)
            if is_logistic
            else self._module.Softplus(network.inputs, network.width),
            task.start.numpy()[_their_order(task)],
            np.array(task.rates),
            task.batches.numpy(),
            task.clip,
            task.weight_decay,
            *map(converted, (task.public, task.private, task.test)),
        )

    def pb_amd(self, name: str, twin: Any, rho: float, seed: int) -> np.ndarray:
        return self._module.pb_amd(twin, rho, twin.noise(PATHS[name].design, 1_000 + seed))[0]

    def check(self, name: str, task: Task) -> None:
        """Stops unless both define the task alike, and find the same errors on the same noise."""
        twin, theirs = self.twin(task), self._module.make(name, 0)
        if _facts(twin) != _facts(theirs) or self._module.PATHS[name] != PATHS[name].design:
            raise SystemExit(
                f"The reference defines {name} differently: {_facts(theirs)}, not {_facts(twin)}."
            )
        task, charges = task.double(), np.linspace(1, 3, len(task.rates)) / len(task.rates) / 4
        white = task.white_noise(2, 0)
        ends = task.trained(task.private, torch.tensor(charges), white)
        ours = (ends - task.noiseless(task.private)).square().sum(1).numpy()
        expected = twin.tracking(charges, white.numpy()[..., _their_order(task)], twin.private)
        if not np.allclose(ours, expected, rtol=TOLERANCE, atol=0):
            raise SystemExit(f"On {name}, the reference finds errors of {expected}, and we find {ours}.")
        print(f"The reference agrees on {name}, to {np.abs(ours / expected - 1).max():.0e}.\n", flush=True)


def _facts(task: Any) -> list[Any]:
    shapes = [features.shape for features, _ in (task.public, task.private, task.test)]
    return [task.model.size, task.clip, task.decay, task.batches.shape, *shapes, task.rates.tolist()]


def _their_order(task: Task) -> np.ndarray:
    """Of our parameters. The reference transposes each weight matrix."""
    shapes = [parameter.shape for parameter in task.network.module().parameters()]
    parts = torch.arange(len(task.start)).split([shape.numel() for shape in shapes])
    return torch.cat(
        [part.view(shape).t().flatten() for part, shape in zip(parts, shapes, strict=True)]
    ).numpy()
