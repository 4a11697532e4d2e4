"""Turns a sharded model's state into an ordinary model's, and back."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from noiseplan.gradients.operations import is_shard
from noiseplan.training.sharding.shards import first_row, like, local


def whole_state(model: nn.Module, keeps: bool) -> dict[str, Tensor]:
    """Every rank calls it. One weight at a time is whole on the device, and then on the host that `keeps`."""
    state, wholes = model.state_dict(keep_vars=True), {}
    for value in dict.fromkeys(state.values()):  # A tied weight stays one tensor.
        whole = value.detach().full_tensor() if is_shard(value) else value.detach()
        if keeps:
            wholes[value] = whole.cpu()
    return {key: wholes[value] for key, value in state.items() if keeps}


@contextmanager
def taking_whole_state(model: nn.Module) -> Iterator[None]:
    """Trainer then loads its files as usual, and each rank takes its own rows."""

    def cut(_: nn.Module, state: dict[str, Any], *__: Any) -> None:
        for key, own in model.state_dict().items():
            whole = state.get(key)
            if whole is not None and is_shard(own) and not is_shard(whole) and whole.shape == own.shape:
                state[key] = like(own, whole.narrow(0, first_row(own), len(local(own))))

    with model.register_load_state_dict_pre_hook(cut):
        yield
