"""The network as training runs it: the model and the loss see one record at a time."""

import random
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from noiseplan.gradients.clipping import clipped_sum
from noiseplan.gradients.factors import Dense, Gradients, combine
from noiseplan.gradients.isolation.isolator import Group, Isolator
from noiseplan.gradients.isolation.taps import Records, Use, cohorts
from noiseplan.gradients.trees import flattened, tensors_in, with_tensors
from noiseplan.simulate.batches import Batch, records_in
from noiseplan.simulate.network.collating import Collating
from noiseplan.simulate.network.functional import Measure, Network, naming_failures
from noiseplan.training.spectral import DerivedWeights


class Part(NamedTuple):
    records: Records
    values: Any
    """Each tensor has the records as its first dimension, before the shape that it has for one alone."""


class Isolated(Network):
    """It gets the records' gradients from training's own engine, for one path at a time."""

    def __init__(self, network: Network) -> None:
        vars(self).update(vars(network))  # It runs the same copy of the model.
        self._uses: list[Use] = []
        # The isolator knows parameters by identity, so these stay, and take each point's values in turn.
        self._holders = [nn.Parameter(parameter.detach(), False) for parameter in self._parameters]
        self._place(self._holders)
        self._isolator = Isolator(self.module, self._holders, self._uses.extend)
        self._derived = DerivedWeights(self.module)
        buffers = [layer._buffers for layer in self.module.modules()] if self._derived.attach() else []
        self._vectors = [
            (own, name, own[name]) for own in buffers for name in own if name[-2:] in ("_u", "_v")
        ]

    @property
    def changes_weights(self) -> bool:
        """Whether the latest pass wrote to the weights, or iterated on them as spectral norm does."""
        return bool(self._isolator.writers or self._vectors)

    def outputs(self, parameters: Sequence[Tensor], inputs: Any) -> list[Part]:
        return _merged(self._run(self.call, "outputs", parameters, self._parts(inputs)))

    def measured(self, measure: Measure, parameters: Sequence[Tensor], batch: Batch) -> Tensor:
        """A row for each record, in order."""
        parts = _with_targets(self._parts(batch[0]), batch[1])
        [found] = _merged(self._run(measure, measure.__name__, parameters, parts))
        return found.values

    def total_loss(self, outputs: list[Part], batch: Batch) -> Tensor:
        found = _each(
            self._isolator.operation, lambda pair: self.loss(*pair), _with_targets(outputs, batch[1])
        )
        return torch.cat([part.values.flatten() for part in found]).sum()

    def divisor(self, batch: Batch) -> int:
        return 1

    def record_losses(self, point: Tensor, batch: Batch) -> Tensor:
        def loss(record: Batch) -> Tensor:
            return self.loss(self.call(record[0]), record[1]).sum()

        return self.measured(loss, self.split(point), batch)

    @torch.enable_grad()
    def record_gradients(self, points: Tensor, batch: Batch) -> list[list[Gradients]]:
        """Each parameter's, for each cohort of records that took the same way through the model."""
        [point] = points
        total = self.record_losses(point, batch).sum()
        if total.requires_grad:
            torch.autograd.grad(
                total, self._isolator.anchor, create_graph=point.requires_grad, allow_unused=True
            )
        found = [self._of_cohort(records, uses, point) for records, uses in cohorts(self._uses)]
        self._uses.clear()
        return found or [self._of_cohort(np.arange(records_in(batch)), [], point)]

    def clipped_sum(self, points: Tensor, batch: Batch, clip: float, smooth: bool) -> Tensor:
        return reduce(torch.add, (clipped_sum(x, clip, smooth) for x in self.record_gradients(points, batch)))

    def _of_cohort(self, records: Records, uses: list[Use], point: Tensor) -> list[Gradients]:
        parts = defaultdict(list)
        for use in uses:
            if use.inputs is not None and not point.requires_grad:
                use.inputs = use.inputs.detach()  # The anchor gave them a graph.
            for index, part in use.gradients(records, point.dtype).items():
                parts[index].append(part)
        found = [
            combine(parts[index]) if index in parts else Dense(point.new_zeros(1, len(records), size))
            for index, size in enumerate(self.sizes)
        ]
        for index, mask in self.masks.items():
            found[index] = Dense(found[index].dense() * mask.flatten())
        return found

    def _parts(self, inputs: Any) -> list[Part]:
        if not isinstance(self.module, Collating):
            return [rows_apart(inputs)]
        alone = (with_tensors(lambda values: values[None], self.module.alone(row)) for row in inputs.tolist())
        return _merged(Part(np.array([place]), batch) for place, batch in enumerate(alone))

    def _run(
        self, function: Callable[[Any], Any], key: str, parameters: Sequence[Tensor], parts: list[Part]
    ) -> list[Part]:
        for holder, values in zip(self._holders, parameters, strict=True):
            holder.data = values.detach()
        if self._vectors:  # A step must be repeatable, so spectral norm always iterates from its start.
            for buffers, name, vector in self._vectors:
                buffers[name] = vector.clone()  # type: ignore[union-attr]
            self._place(self._holders)
            self._derived.advance()
        self._isolator.values = list(parameters)
        self._isolator.writers.clear()
        self._uses.clear()
        with self._running(self._holders):
            return _each(partial(self._isolator.run, key=key, seed=random.getrandbits(64)), function, parts)


def rows_apart(values: Any) -> Part:
    """Each row as a batch of its own."""
    return Part(np.arange(len(next(tensors_in(values)))), with_tensors(lambda x: x.unsqueeze(1), values))


def _each(isolate: Callable[..., Any], function: Callable[[Any], Any], parts: list[Part]) -> list[Part]:
    """`function` of each record's values."""

    def alone(values: Any, *tensors: Tensor) -> Any:
        return function(refilled(values, tensors))

    # Training gives the same warnings, such as of a loop over records, and once is enough.
    with naming_failures(), warnings.catch_warnings(action="ignore"):
        return [
            Part(outcome.records, outcome.output)
            for records, values in parts
            for outcome in isolate(partial(alone, values), Group(records, _tensors(values)))
        ]


def _merged(parts: Iterable[Part]) -> list[Part]:
    """As few as their shapes allow, whichever way the records were split."""
    alike = defaultdict(list)
    for part in sorted(parts, key=lambda part: part.records[0]):
        leaves = flattened(part.values).branches
        form = tuple((x.shape[1:], x.dtype) if isinstance(x, Tensor) else repr(x) for x in leaves)
        alike[form].append(part)
    return [same[0] if len(same) == 1 else _joined(same) for same in alike.values()]


def _joined(parts: list[Part]) -> Part:
    records = np.concatenate([part.records for part in parts])
    order, columns = records.argsort(), zip(*(_tensors(part.values) for part in parts), strict=True)
    return Part(records[order], refilled(parts[0].values, [torch.cat(each)[order] for each in columns]))


def _with_targets(parts: list[Part], targets: Any) -> list[Part]:
    def own(records: Records) -> Any:
        return with_tensors(lambda values: values[records].unsqueeze(1), targets)

    return [Part(records, (values, own(records))) for records, values in parts]


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in flattened(tree).branches if isinstance(leaf, Tensor)]


def refilled(tree: Any, tensors: Iterable[Tensor]) -> Any:
    waiting = iter(tensors)
    return with_tensors(lambda _: next(waiting), tree)
