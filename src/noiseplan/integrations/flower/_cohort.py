"""One round's replies, reduced to a sum that any client can move by at most the clip."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from flwr.app import Message

from noiseplan.integrations.flower._wire import name_in
from noiseplan.privacy.checks import Floats
from noiseplan.privacy.plan import Plan


@dataclass(frozen=True)
class Cohort:
    group_id: str
    clients: dict[int, str]
    """Those that were sent the model, by node."""
    weights: dict[str, Floats]
    """The trained parameters as they were sent."""

    def clipped_sum(self, plan: Plan, replies: Iterable[Message]) -> Floats:
        """Whatever is not a client's first reply to this round, or is unusable, counts as zero in silence."""
        total = np.zeros(sum(weight.size for weight in self.weights.values()))
        awaited = dict(self.clients)
        for reply in replies:
            if reply.metadata.group_id != self.group_id:
                continue
            name = awaited.pop(reply.metadata.src_node_id, None)
            if name is None or name_in(reply) != name:
                continue
            with np.errstate(all="ignore"):  # a warning in the log would tell of one client's update
                if (delta := self._delta(reply)) is None:
                    continue
                excess = np.square(delta / plan.clip).sum()
                if np.isfinite(excess):
                    total += delta / np.sqrt(excess + 1 if plan.smooth_clip else max(excess, 1))
        return total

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
