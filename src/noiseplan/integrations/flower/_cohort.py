"""One round's replies, reduced to a sum that any client can move by at most the clip."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from flwr.app import Message
from torch import Tensor

from noiseplan.integrations.flower._wire import INPUT_SIZE, name_in, read
from noiseplan.privacy.checks import Floats
from noiseplan.training.rounds.aggregator import Aggregator


@dataclass(frozen=True)
class Cohort:
    group_id: str
    clients: dict[int, str]
    """Those that were sent the model, by node."""
    weights: dict[str, Floats]
    """The trained parameters as they were sent."""

    def clipped_sum(self, aggregator: Aggregator, step: int, replies: Iterable[Message]) -> Tensor:
        """Whatever is not a client's first reply to this round, or is unusable, counts as zero in silence."""
        size = sum(weight.size for weight in self.weights.values()) + aggregator.measured_entries(step)
        total = torch.from_numpy(np.zeros(size))
        # A warning in the log would tell of one client's update, or of its bytes.
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            for reply in self._first(replies):
                if (delta := self._delta(reply)) is not None and np.isfinite(delta).all():
                    input_size = total.new_tensor([read(reply, INPUT_SIZE, float) or np.nan])
                    total += aggregator.clipped_sum(step, torch.from_numpy(delta)[None], input_size)
        return total

    def _first(self, replies: Iterable[Message]) -> Iterator[Message]:
        awaited = dict(self.clients)
        for reply in replies:
            if reply.metadata.group_id == self.group_id:
                name = awaited.pop(reply.metadata.src_node_id, None)
                if name is not None and name_in(reply) == name:
                    yield reply

    def _delta(self, reply: Message) -> Floats | None:
        parts = []
        try:
            (arrays,) = reply.content.array_records.values()
            for key, sent in self.weights.items():
                local = arrays[key].numpy()
                if local.shape != sent.shape or local.dtype.kind != "f":
                    return None
                parts.append(np.ravel(local.astype(np.float64) - sent))
        except Exception:  # NumPy parses a client's bytes here, and no reply may stop or mark the run
            return None
        return np.concatenate(parts)
