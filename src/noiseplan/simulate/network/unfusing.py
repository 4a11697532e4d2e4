"""`EmbeddingBag` as a lookup and a reduction. Its own kernel has no second derivative."""

from typing import Any

from torch.nn import functional
from torch.overrides import TorchFunctionMode

from noiseplan.gradients.isolation.unfused import embedding_bag


class PlainBags(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (embedding_bag if func is functional.embedding_bag else func)(*args, **(kwargs or {}))
