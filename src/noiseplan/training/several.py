"""Several optimizers that share out a model's parameters, as one."""

from collections import ChainMap, Counter
from collections.abc import Callable, Sequence
from typing import Any

from torch.optim import Optimizer

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.validation import trained_by
from noiseplan.training.checks.validation import check_optimizer


class Optimizers(Optimizer):
    """Each applies its part of the one noisy gradient. The groups stay theirs, for their schedulers."""

    def __init__(self, members: Sequence[Optimizer]) -> None:
        for member in members:
            check_optimizer(member)
        holders = Counter(parameter for member in members for parameter in trained_by(member))
        if max(holders.values(), default=1) > 1:
            raise NoiseplanError("A parameter is in several of the optimizers. Give each to exactly one.")
        self.members, self.defaults = list(members), {}

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for member in self.members for group in member.param_groups]

    @property
    def state(self) -> Any:  # type: ignore[override]
        return ChainMap(*(member.state for member in self.members))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        for member in self.members:
            member.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        for member in self.members:
            member.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        return {"optimizers": [member.state_dict() for member in self.members]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if len(states := state_dict["optimizers"]) != len(self.members):
            raise ValueError(f"it is of {len(states)} optimizers")
        for member, state in zip(self.members, states, strict=True):
            member.load_state_dict(state)

    def __repr__(self) -> str:
        return repr(self.members)
