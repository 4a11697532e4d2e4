"""Turns a sharded or partly compiled model's state into an ordinary model's, and back."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from noiseplan.gradients.operations import is_shard
from noiseplan.training.sharding.shards import first_row, like, local


def ordinary_state(model: nn.Module) -> dict[str, Any]:
    """With the keys of the uncompiled model. A tied weight is the same object under each of its keys."""
    return {_ordinary(key): value for key, value in model.state_dict(keep_vars=True).items()}


def whole_state(state: dict[str, Any], keeps: bool) -> dict[str, Any]:
    """Every rank calls it. One weight at a time is whole on the device, and then on the host that `keeps`."""
    wholes = {}
    for identity, value in {id(x): x for x in state.values()}.items():
        whole = value.detach().full_tensor() if is_shard(value) else value
        if keeps:
            wholes[identity] = whole.cpu()
    return {key: wholes[id(value)] for key, value in state.items() if keeps}


@contextmanager
def taking_ordinary_state(model: nn.Module) -> Iterator[None]:
    """Trainer and PEFT then load their files as usual, and each rank takes its own rows."""

    def translate(_: nn.Module, state: dict[str, Any], *__: Any) -> None:
        for key, own in model.state_dict().items():
            if _ordinary(key) in state:
                saved = state.pop(_ordinary(key))
                state[key] = _rows(saved, own) if is_shard(own) and not is_shard(saved) else saved

    with model.register_load_state_dict_pre_hook(translate):
        yield


def _ordinary(key: str) -> str:
    return key.replace("_orig_mod.", "")


def _rows(whole: Tensor, own: Any) -> Tensor:
    if whole.shape != own.shape:
        return whole  # torch reports it by name.
    return like(own, whole.narrow(0, first_row(own), len(local(own))))
