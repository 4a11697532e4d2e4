"""Does to the noisy gradient what torch would do to a plain one: padding rows, and the user's hooks."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor, nn

from noiseplan.errors import NoiseplanError
from noiseplan.integrations.opacus._layers import find_layers

Hook = Callable[[Tensor], Tensor | None]


class BypassHook:
    """Marks the recorder's own hook on a parameter, which is not the user's."""

    def __init__(self, report: Callable[[], None]) -> None:
        self._report = report

    def __call__(self, gradient: Tensor) -> Tensor:
        self._report()
        return torch.zeros_like(gradient)


class Masks:
    """Nothing here reads a record, so whatever it does after the noise is post-processing."""

    def __init__(self, model: nn.Module) -> None:
        rows: dict[Tensor, set[int | None]] = defaultdict(set)
        for module in model.modules():
            is_table = isinstance(module, nn.Embedding | nn.EmbeddingBag)
            for name, parameter in module.named_parameters(recurse=False):
                rows[parameter].add(module.padding_idx if is_table and name == "weight" else None)  # type: ignore[arg-type]
        # A padding row that is also a row of a tied head does get a gradient.
        self._padding = {p: row for p, (row, *others) in rows.items() if row is not None and not others}
        # Under a layer that is replayed whole, the weight could also be read where no module shows it.
        self._replayed = {p for x in find_layers(model) if not x.has_rule for p in x.parameters.values()}
        self._not_masks: set[tuple[Hook, ...]] = set()
        self.kept: dict[Tensor, Tensor] = {}
        """For each parameter whose hooks only zero some entries: which they keep in this step."""

    def refresh(self, parameters: list[nn.Parameter]) -> None:
        """Tries the hooks on made-up gradients. Masked entries can then be left out of the clipping too."""
        self.kept = {}
        for parameter in parameters:
            if (hooks := _hooks_of(parameter)) and hooks not in self._not_masks:
                trial = torch.full_like(parameter, 0.5)
                kept = (once := _through(hooks, trial.clone())) != 0
                is_mask = not kept.all() and torch.equal(once, trial * kept)
                if is_mask and torch.equal(_through(hooks, trial * -64), trial * -64 * kept):
                    self.kept[parameter] = kept
                else:  # Not tried again: a hook that logs would log the trials.
                    self._not_masks.add(hooks)

    def check_padding(self, parameter: Tensor, clipped_sum: Tensor) -> None:
        if parameter not in self._padding or parameter not in self._replayed:
            return
        if clipped_sum.view(parameter.shape)[self._padding[parameter]].any():
            raise NoiseplanError(
                "An Embedding's padding_idx row has a gradient, so its weight is also used outside it. Tie "
                "weights by assignment (head.weight = embedding.weight), or drop padding_idx."
            )

    def set_gradient(self, parameter: nn.Parameter, release: Tensor) -> None:
        gradient = torch.empty_like(parameter).copy_(release.view(parameter.shape))
        if parameter in self._padding:
            gradient[self._padding[parameter]] = 0
        if parameter in self.kept:
            parameter.grad = gradient.masked_fill_(~self.kept[parameter], 0)
        else:
            parameter.grad = _through(_hooks_of(parameter), gradient)
        for hook in list((parameter._post_accumulate_grad_hooks or {}).values()):
            hook(parameter)


def _hooks_of(parameter: Tensor) -> tuple[Hook, ...]:
    return tuple(h for h in (parameter._backward_hooks or {}).values() if not isinstance(h, BypassHook))


def _through(hooks: tuple[Hook, ...], gradient: Tensor) -> Tensor:
    for hook in hooks:
        gradient = gradient if (changed := hook(gradient)) is None else changed
    return gradient
