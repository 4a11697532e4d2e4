"""Acts out an accelerator on the CPU. Its tensors compute as usual, but refuse to mix with the host's."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE, HOST = torch.device("meta"), torch.device("cpu")
TRANSFERS = (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=DEVICE
        )
        tensor.values_ = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise AssertionError("used outside Accelerator")


class Accelerator(TorchDispatchMode):
    """Notes the entries sent to the device, and the most that one operation made there."""

    def __init__(self, capacity=float("inf")):
        super().__init__()
        self.capacity, self.sent, self.largest = capacity, 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.ndim]
        places = [isinstance(x, OnDevice) for x in tensors]
        assert len(set(places)) < 2 or func in TRANSFERS, f"{func} mixes devices"
        is_on_device = kwargs["device"] == DEVICE if kwargs.get("device") else any(places[:1])
        if kwargs.get("device"):
            kwargs["device"] = HOST
        result = func(*tree_map_only(OnDevice, lambda x: x.values_, args), **kwargs)
        if is_on_device and func in TRANSFERS and not all(places):
            self.sent += result.numel()
        if func._schema.is_mutable:
            return args[0]
        if is_on_device and not func.is_view:
            if result.numel() > self.capacity:
                raise torch.OutOfMemoryError
            self.largest = max(self.largest, result.numel())
        return tree_map_only(torch.Tensor, OnDevice, result) if is_on_device else result
