"""Which of a model's tensors travel to the clients, and under what names."""

from typing import Any

import torch
from flwr.app import ArrayRecord
from torch import Tensor, nn

from noiseplan.errors import NoiseplanError


class Arrays:
    """By default a model that is mostly frozen sends its trained parameters, and any other its state."""

    def __init__(self, model: nn.Module, trained: dict[str, nn.Parameter]) -> None:
        self._model, self._trained = model, trained
        self._peft_keys = _peft_keys(model, trained)
        state, ids = model.state_dict(keep_vars=True), set(map(id, trained.values()))
        has_base = sum(p.numel() for p in model.parameters()) > 2 * sum(p.numel() for p in trained.values())
        self.keys = {key: key for key, value in state.items() if id(value) in ids or not has_base}
        """The `state_dict`'s key for each name that travels."""
        self.record()

    def record(self, keys: dict[str, str] | None = None) -> ArrayRecord:
        state = self._model.state_dict()
        try:
            return ArrayRecord({name: _sendable(state[key]) for name, key in (keys or self.keys).items()})
        except (TypeError, ValueError, RuntimeError, AttributeError) as error:
            raise NoiseplanError(
                f"Flower cannot send the model's state_dict ({error}). Keep only dense tensors in it."
            ) from error

    def follow(self, given: object) -> None:
        """Sends the names of `given` from now on, if it holds the model's current values."""
        known = self._peft_keys | {key: key for key in self._model.state_dict()}
        keys = {name: known.get(name, "") for name in given} if isinstance(given, ArrayRecord) else {}
        if not (all(keys.values()) and self._trained.keys() <= set(keys.values())):
            raise NoiseplanError(
                "initial_arrays must be an ArrayRecord with every trained parameter, named as in the model's "
                "state_dict or in PEFT's adapter state. These are not the model's: leave them out."
            )
        assert isinstance(given, ArrayRecord)
        if any(given[name].data != array.data for name, array in self.record(keys).items()):
            raise NoiseplanError(
                "These arrays are not the model's current weights. The strategy trains the model that it was "
                "given, and restores it from the checkpoint: read initial_arrays after building the strategy."
            )
        self.keys = keys

    def resume(self, keys: dict[str, str] | None) -> bool:
        """Goes on sending what a run did, which before format 3 was everything. False if that cannot be."""
        whole = {key: key for key in self._model.state_dict()}
        self.keys = whole if keys is None else keys
        return self._trained.keys() <= set(self.keys.values()) <= whole.keys()

    @property
    def leaves_some_out(self) -> bool:
        return len(self.keys) < len(self._model.state_dict())

    def trained_names(self) -> list[str]:
        """As they travel, in the parameters' order."""
        names = {key: name for name, key in self.keys.items()}
        return [names[key] for key in self._trained]

    def aliases(self) -> list[str]:
        """For each, another name by which a reply may call it. PEFT loads only plain LoRA under both."""
        names = {key: name for name, key in self._peft_keys.items() if ".lora_A." in key or ".lora_B." in key}
        return [names.get(name, name) for name in self.trained_names()]


def _sendable(tensor: Tensor) -> Tensor:
    """NumPy has no bfloat16."""
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


def _peft_keys(model: Any, trained: dict[str, nn.Parameter]) -> dict[str, str]:
    """The `state_dict`'s key for each trained name in PEFT's adapter state."""
    if not hasattr(model, "peft_config"):
        return {}
    from peft import get_peft_model_state_dict

    keys = {parameter.data_ptr(): key for key, parameter in trained.items()}
    return {
        name: keys[tensor.data_ptr()]
        for adapter in model.peft_config
        for name, tensor in get_peft_model_state_dict(
            model, adapter_name=adapter, save_embedding_layers=False
        ).items()
        if tensor.data_ptr() in keys
    }
