"""Keeps a loss from being divided by anything that depends on its batch.

Such a divisor scales every record's gradient, so one record would move the clipped sum through all the
others. While a batch is in use, torch's operations on it pass through here. A mean over the batch's labelled
tokens becomes the mean of each record's own mean. Any other use of a statistic of the batch is reported if a
gradient goes through it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import _reduction, functional

from noiseplan.gradients.losses import widened
from noiseplan.integrations.opacus._lineage import JUMBLED, POOLED, REARRANGING, ROWS, Kind, Lineage, Lineages

COUPLED = (
    "The loss depends on a statistic of the whole batch, such as its count of tokens or its sum of weights, "
    "or is not linear in the records' losses. One record then changes the others' gradients, which clipping "
    "cannot bound. Compute a loss for each record, then take the plain mean or sum. For tokens, use "
    "noiseplan.token_loss(outputs, labels)."
)
CROSSED = (
    "The loss subtracts a tensor of shape (records,) from one of shape (records, 1), or the reverse, which "
    "compares every record with every other. Give outputs and targets one shape, as with squeeze(1)."
)

HALF = (torch.float16, torch.bfloat16)
_SUMS, _MEANS = {"sum", "nansum", "count_nonzero"}, {"mean", "nanmean"}
_NORMS = {"norm", "linalg_norm", "linalg_vector_norm"}
_SPREADS = _NORMS | {"std", "var", "std_mean", "var_mean", "median", "logsumexp", "prod"}
_DIVIDING = {"div", "divide", "true_divide", "__truediv__", "__itruediv__"}
_SCALING = _DIVIDING | {"mul", "multiply", "__mul__", "__rmul__", "__imul__", "__rtruediv__", "__rdiv__"}
_ADDING = {"add", "sub", "subtract", "__add__", "__radd__", "__iadd__", "__sub__", "__rsub__", "__isub__"}
_FLOORING = {"clamp", "clamp_min", "clip", "max", "maximum"}
_CASTING = {"float", "double", "long", "to", "type", "type_as", "neg", "__neg__"}
_NONLINEAR = _FLOORING | {
    *("sqrt", "rsqrt", "pow", "__pow__", "square", "log", "log1p", "log2", "log10", "exp", "abs", "relu"),
    *("reciprocal", "__rtruediv__", "__rdiv__", "min", "minimum", "clamp_max", "tanh", "sigmoid"),
}
_FLATTENING = {"flatten", "ravel", "view", "reshape"}
_DIFFERENCES = {"sub", "subtract", "__sub__", "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"}
_SCATTERING = ("scatter", "index_add", "index_copy", "index_put", "masked_scatter")

Traced = list[tuple[Tensor, Lineage]]
Operation = tuple[str, Any, Any, dict[str, Any], Traced]
"""One call into torch: its name, function, args and kwargs, and the arguments that have a lineage."""


class Divisors:
    """Runs the operations on one batch. `report` is called when a gradient passes one that couples it."""

    def __init__(self, rows: int, report: Callable[[str], None], constants: set[float]) -> None:
        self.lineages, self._report = Lineages(rows), report
        self._constants = constants
        """The run's: plain numbers that have divided a loss, and were no count of that batch."""
        self._counts: set[float] = set()
        """The batch's counts that were taken out of torch as plain numbers."""
        self._sizes = {rows}
        """With the second dimension of whatever was summed, which the longest record may have set."""

    def run(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any], found: Traced) -> Any:
        """`found` holds the arguments that are `traced`."""
        name = operation_name(func)
        if name.startswith("new_") or (name in ("to", "type_as") and found[0][0] is not args[0]):
            result = func(*args, **kwargs)  # It takes only a type and a device from the batch.
            self.lineages.mark_batch([result] if name.startswith("new_") else [])
            return result
        if name in ("to", "type_as"):
            found = found[:1]
        source, lineage = max(found, key=lambda pair: pair[1].kind)
        if name in _DIFFERENCES and self._are_crossed(found):
            self._refuse_gradient(result := func(*args, **kwargs), CROSSED)
            self._mark(result, lineage)
            return result
        operation = name, func, args, kwargs, found
        if lineage.kind is not Kind.ONE and (corrected := self._corrected(operation, lineage)):
            result, lineage = corrected
            self._mark(result, lineage)
            return result
        result = func(*args, **kwargs)
        if name == "__setitem__":
            self.lineages.mark_batch(args[:1])
        for output in result if isinstance(result, tuple | list) and name != "tolist" else (result,):
            if isinstance(output, Tensor):
                self._mark(output, self._derived(operation, output, source, lineage))
        if lineage.kind is Kind.POOLED and name in ("item", "tolist", "__int__", "__float__"):
            self._counts.update(() if isinstance(result, list) else (result,))
        return result

    def carry(self, output: Tensor, tapped: Tensor) -> None:
        """A trained layer's rows are known to be records, whatever was lost track of before it."""
        lineage = self.lineages.of(output)
        if lineage and lineage.kind in (Kind.LOSS, Kind.POOLED):
            self._mark(tapped, lineage)
        else:
            self.lineages.mark_batch([tapped])

    def traced(self, values: Any) -> Traced:
        found = []
        for value in values:
            if type(value) in (list, tuple):
                found += self.traced(value)
            elif lineage := self.lineages.of(value):
                found.append((value, lineage))
        return found

    def _are_crossed(self, found: Traced) -> bool:
        rows = self.lineages.rows
        shapes = {tensor.shape for tensor, lineage in found if lineage.kind is Kind.ROWS}
        return rows > 1 and shapes == {(rows,), (rows, 1)}

    def _mark(self, tensor: Tensor, lineage: Lineage | None) -> None:
        if lineage is None:
            return
        self.lineages.mark(tensor, lineage)
        if lineage.kind is Kind.POOLED:
            self._refuse_gradient(tensor, COUPLED)

    def _refuse_gradient(self, tensor: Tensor, problem: str) -> None:
        if tensor.grad_fn is not None:
            report = self._report
            tensor.register_hook(lambda _: report(problem))

    def _corrected(self, operation: Operation, highest: Lineage) -> tuple[Tensor, Lineage] | None:
        """The result of an operation that must not run as it was asked for."""
        name, func, args, kwargs, found = operation
        if not any(tensor.requires_grad for tensor, _ in found) or not torch.is_grad_enabled():
            return None
        if "reduction" in kwargs and getattr(functional, name, None) is func and name != "ctc_loss":
            return self._torch_loss(func, args, kwargs, highest)
        if name in _DIVIDING and len(args) == 2 and (ratio := self._ratio_by_record(*args)) is not None:
            in_place = func.__name__.endswith("_") and func.__name__ != "__truediv__"
            return args[0].copy_(ratio) if in_place else ratio, Lineage(Kind.LOSS, reduction="mean")
        if found[0][1].square and (name == "square" or (name in ("pow", "__pow__") and args[1:] == (2,))):
            return found[0][1].square()
        if name in _SUMS | _MEANS and args and (lineage := self.lineages.of(args[0])):
            values, whole = args[0], len(args) == 1 and not kwargs
            if lineage.kind is Kind.PICKED and name == "mean" and (whole or values.ndim == 1):
                return self._mean_of_records(values, None, lineage)
            if whole and values.dtype in HALF and lineage.kind in (Kind.ROWS, Kind.JUMBLED, Kind.PICKED):
                values = values.float()  # In half precision, 1 / rows is rounded differently for each size.
                return func(values), self._reduced(name, values, lineage)
        return None

    def _torch_loss(
        self, func: Any, args: Any, kwargs: dict[str, Any], lineage: Lineage
    ) -> tuple[Tensor, Lineage] | None:
        """One of torch.nn.functional's losses, which arrive with their options as keywords."""
        reduction = kwargs["reduction"]
        legacy: Any = {key: kwargs.get(key) for key in ("size_average", "reduce")}
        if set(legacy.values()) != {None}:
            reduction = _reduction.legacy_get_string(**legacy, emit_warning=False)
        target, weight = args[-1], kwargs.get("weight")
        if lineage.kind is Kind.JUMBLED:  # A model may transpose its activations and back; labels tell.
            lineage = self.lineages.of(target) or lineage
        if reduction == "none" or lineage.kind in (Kind.ONE, Kind.LOSS, Kind.POOLED):
            return None
        unreduced = {key: value for key, value in kwargs.items() if key not in legacy}

        def losses() -> Tensor:
            return widened(func(*args, **unreduced | {"reduction": "none"}))

        if reduction == "sum":
            total = losses().sum() if args[0].dtype in HALF else func(*args, **kwargs)
            return total, Lineage(
                Kind.LOSS, shares=lambda: self.lineages.sums_by_record(losses(), lineage), reduction="sum"
            )
        counted, divides_by_weights = None, False
        if "ignore_index" in kwargs and not target.is_floating_point():
            ignored = -100 if kwargs["ignore_index"] is None else kwargs["ignore_index"]
            counted, divides_by_weights = target != ignored, weight is not None
        elif func in (functional.mse_loss, functional.l1_loss) and weight is not None:
            counted, divides_by_weights = weight != 0, True
        if lineage.kind is Kind.PICKED or (counted is not None and not counted.all()):
            each = losses().sum(tuple(range(1, target.ndim))) if reduction == "batchmean" else losses()
            return self._mean_of_records(each, counted, lineage)
        if divides_by_weights or args[0].dtype in HALF:
            mean = losses().mean() if reduction == "mean" else losses().sum() / len(args[0])
        else:
            mean = func(*args, **kwargs)
        return mean, Lineage(Kind.LOSS, reduction="mean")

    def _mean_of_records(
        self, losses: Tensor, counted: Tensor | None, lineage: Lineage
    ) -> tuple[Tensor, Lineage]:
        counted = torch.ones_like(losses) if counted is None else counted
        sums, counts = (self.lineages.sums_by_record(values, lineage) for values in (losses, counted))
        if sums is None or counts is None:
            return losses.sum() / counted.sum(), POOLED
        return (sums / counts.clamp(min=1)).mean(), Lineage(Kind.LOSS, reduction="mean")

    def _ratio_by_record(self, total: Any, count: Any) -> Tensor | None:
        """For `losses.sum() / mask.sum()`: the mean of that ratio over the records."""
        above, below = self.lineages.of(total), self.lineages.of(count)
        if not (above and below and above.shares and below.shares) or count.requires_grad:
            return None
        sums, counts = above.shares(), below.shares()
        if sums is None or counts is None:
            return None
        return (sums / torch.where(counts == 0, 1, counts).to(sums)).mean()

    def _derived(
        self, operation: Operation, result: Tensor, source: Tensor, lineage: Lineage
    ) -> Lineage | None:
        """The lineage of `result`. `source` is the argument of the highest kind, and `lineage` is its."""
        name, _, args, kwargs, found = operation
        if lineage.kind in (Kind.LOSS, Kind.POOLED):
            return self._from_total(operation, result, source, lineage)
        if name in _SCALING and any(other.kind is Kind.LOSS for _, other in found):
            return POOLED
        if lineage.kind is Kind.ONE and name != "stack":
            return lineage
        if self.lineages.rows > 1 and (name == "bincount" or result.numel() == 1):
            if name in _SUMS or name in _MEANS:
                return self._reduced(name, source, lineage)
            if name in _NORMS:
                return self._norm(name, args, kwargs, source, lineage)
            if name in _SPREADS or name == "bincount":
                return POOLED
        if self.lineages.leads_with_records(source, lineage):
            if name in _SUMS | _MEANS | _SPREADS and len(result) != len(source):  # as for each class
                return POOLED if name in _SPREADS else Lineage(self._reduced(name, source, lineage).kind)
            if name == "batch_norm" and kwargs.get("training"):
                return POOLED
        if name in REARRANGING:
            lineage = self.lineages.rearranged(name, args, kwargs, result, lineage)
        if lineage.owners is not None and result.numel() == source.numel() and name in _FLATTENING:
            each = len(result) // max(1, len(source)) if result.ndim else 0
            if each > 1 and each * len(lineage.owners) == len(result):
                lineage = Lineage(Kind.PICKED, lineage.owners.repeat_interleave(each))
        if lineage.owners is not None:
            if name.startswith(_SCATTERING) or result.shape[:1] != lineage.owners.shape:
                return ROWS if result.shape[:1] == (self.lineages.rows,) else JUMBLED
            self._counts.update((len(result), result.numel()))
        return lineage

    def _norm(self, name: str, args: Any, kwargs: Any, values: Tensor, lineage: Lineage) -> Lineage:
        """Of the whole batch. The 1-norm is a sum over the records, and so is the square of the 2-norm."""
        order = kwargs.get("p", kwargs.get("ord", args[1] if len(args) > 1 else None))
        is_by_entry = name != "linalg_norm" or values.ndim == 1 or order in (None, "fro")
        if not is_by_entry or order not in (1, 2, None, "fro"):
            return POOLED
        if order == 1:
            return self._reduced("sum", values.abs(), lineage)

        def square() -> tuple[Tensor, Lineage]:
            squares = widened(values).abs().square()
            return squares.sum(), self._reduced("sum", squares, lineage)

        return Lineage(Kind.POOLED, square=square)

    def _reduced(self, name: str, values: Tensor, lineage: Lineage) -> Lineage:
        """The lineage of a sum or a mean over the whole batch."""
        self._sizes.update(values.shape[1:2])

        def shares() -> Tensor | None:
            terms = values != 0 if name == "count_nonzero" else values
            is_weights = terms.is_floating_point() and not terms.requires_grad
            if is_weights and not ((terms == 0) | (terms == 1)).all():
                return None  # a record's own weight would cancel
            return self.lineages.sums_by_record(terms.nan_to_num() if name == "nansum" else terms, lineage)

        if not values.requires_grad:
            return Lineage(Kind.POOLED, shares=shares if name in _SUMS else None)
        if name in _SUMS:
            return Lineage(Kind.LOSS, shares=shares)
        is_uneven = lineage.kind is Kind.PICKED or (name == "nanmean" and bool(values.isnan().any()))
        return POOLED if is_uneven else Lineage(Kind.LOSS, reduction="mean")

    def _from_total(
        self, operation: Operation, result: Tensor, total: Tensor, lineage: Lineage
    ) -> Lineage | None:
        """The lineage after an operation on numbers for the whole batch."""
        name, func, args, kwargs, found = operation
        others = [other for tensor, other in found if tensor is not total]
        is_arithmetic = name in _SCALING or name in _ADDING
        if lineage.kind is Kind.POOLED and not total.requires_grad:
            is_integer = total.ndim == 0 and not total.is_floating_point()
            sets_size = is_integer and result.ndim and not is_arithmetic and name not in ("stack", "tensor")
            if result.dtype == torch.bool or sets_size:
                # A guard against an empty mask, or a tensor's size.
                return max(others, key=lambda other: other.kind, default=None)
            if name in _ADDING and result.ndim == 0 and any(other.kind is Kind.LOSS for other in others):
                return Lineage(Kind.LOSS)  # a constant term has no gradient
        elif lineage.kind is Kind.LOSS and self.lineages.rows > 1:
            divisor = args[1] if name in _DIVIDING and len(args) > 1 else None
            if not result.requires_grad:
                return POOLED if result.is_floating_point() and name in ("detach", "data") else None
            if name in _NONLINEAR or (name in _SCALING and len(found) > 1) or divisor is total:
                return POOLED
            if lineage.shares and name in _SCALING and len(args) > 1 and self._is_count(args[1], name):
                return POOLED
        keeps_shares = name in _CASTING or name in _SCALING
        keeps_shares |= lineage.kind is Kind.POOLED and (name in _FLOORING or _adds_a_guard(name, args))
        if lineage.shares is None or not keeps_shares or args[0] is not total or (others and is_arithmetic):
            return Lineage(lineage.kind)

        def shares(before: Callable[[], Tensor | None] = lineage.shares) -> Tensor | None:
            earlier = None if name in _SCALING and self._is_size(args[1:2]) else before()
            return None if earlier is None else func(earlier, *args[1:], **kwargs)

        return Lineage(lineage.kind, shares=shares)

    def _is_size(self, operands: Any) -> bool:
        """Whether a plain factor on a sum or a count is one of the batch's sizes, or its inverse."""
        if not operands or not isinstance(factor := operands[0], int | float) or not factor:
            return False
        size = max(abs(factor), 1 / abs(factor))
        if not any(n > 1 and abs(size - n) <= 1e-5 * n for n in self._sizes):
            self._constants.add(-size)  # Negated, since a number that was no count may still be a size.
        return -size not in self._constants

    def _is_count(self, operand: Any, name: str) -> bool:
        """Whether a plain number is, or for a product inverts, a count that differs between records."""
        if not isinstance(operand, int | float) or not operand:
            return False
        divisor = operand if name in _DIVIDING else 1 / operand
        counts = self._counts | {count * size for count in self._counts for size in self._sizes}
        matches = [count for count in counts if abs(divisor - count) <= 1e-5 * count]
        if not matches:  # Sooner or later a count that is only logged will equal it by chance.
            self._constants.add(divisor)
        return divisor not in self._constants and any(n > 1 and n % self.lineages.rows for n in matches)


def operation_name(func: Any) -> str:
    """An operation's name, the same for its in-place form. A property has its own."""
    name: str = getattr(func, "__name__", "")
    if name == "__get__":
        return str(func.__self__.__name__)
    return name if name.endswith("__") else name.removesuffix("_")


def _adds_a_guard(name: str, args: Any) -> bool:
    """As in `count + 1e-8`. A larger term may be of the whole batch, as in `mask.numel() - count`."""
    return name in _ADDING and len(args) == 2 and bool((torch.as_tensor(args[1]).abs() <= 1).all())
