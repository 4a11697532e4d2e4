"""Max pooling with channels along the fastest axis of memory, which a CPU does several times faster."""

from typing import Any

from torch.nn import functional
from torch.overrides import TorchFunctionMode


class PoolingByChannel(TorchFunctionMode):
    """The result has the usual layout again, so a model may still call `view` on it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.max_pool2d and args and args[0].dim() == 4:
            # vmap refuses `contiguous(memory_format=channels_last)`.
            images = args[0].permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
            return func(images, *args[1:], **kwargs).contiguous()
        return func(*args, **kwargs)
