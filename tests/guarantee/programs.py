"""Random programs, made of torch's own list of the functions that can be overridden.

None of it comes from noiseplan's lists. A program is a few operations, placed before the model, inside it or
after it. `moved` measures what one more record does to the clipped sum.
"""

import random
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import count

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.overrides import get_testing_overrides

from noiseplan.errors import NoiseplanError

from ..support.loops import Composed
from ..support.truth import by_training, everyone

RECORDS, WIDTH, CLIP = 6, 4, 1.0
PLACES = ("before", "inside", "after")
ARGUMENTS = {
    "x": lambda x: (x,),
    "x, 0": lambda x: (x, 0),
    "x, 1": lambda x: (x, 1),
    "x, -1": lambda x: (x, -1),
    "x, 2": lambda x: (x, 2),
    "x, 0.5": lambda x: (x, 0.5),
    "x, 0, 1": lambda x: (x, 0, 1),
    "x, 1, 0": lambda x: (x, 1, 0),
    "x, 2, 0": lambda x: (x, 2, 0),
    "x, 2, 1": lambda x: (x, 2, 1),
    "x, [0]": lambda x: (x, [0]),
    "x, [1, 1]": lambda x: (x, [1, 1]),
    "x, [-1, 2]": lambda x: (x, [-1, 2]),
    "x, cos": lambda x: (x, x.cos()),
    "x, x.T": lambda x: (x, x.transpose(0, 1)),
    "x.T, x": lambda x: (x.transpose(0, 1), x),
    "x, x, x": lambda x: (x, x.cos(), x.sin()),
    "x, mask": lambda x: (x, x > 0.5),
    "x, mask, 2": lambda x: (x, x > 0.5, 2.0),
    "mask": lambda x: (x > 0.5,),
    "mask, x, x": lambda x: (x > 0.5, x, x.cos()),
    "x, ids": lambda x: (x, (x > 0.5).long()),
    "x, 0, ids": lambda x: (x, 0, (x > 0.5).long()),
    "x, 1, ids": lambda x: (x, 1, (x > 0.5).long()),
    "x, 0, ids, x": lambda x: (x, 0, (x > 0.5).long(), x.cos()),
    "x, 1, ids, x": lambda x: (x, 1, (x > 0.5).long(), x.cos()),
    "x, labels": lambda x: (x, x.argmax(1)),
    "ids, x": lambda x: ((x > 0.5).long(), x),
    "x, weight": lambda x: (x, torch.ones(x.shape[-1], x.shape[-1], dtype=x.dtype).tril()),
    "[x, cos]": lambda x: ([x, x.cos()],),
    "[x, cos], 1": lambda x: ([x, x.cos()], 1),
    "column": lambda x: (x[:, 0],),
    "column, column": lambda x: (x[:, 0], x[:, 1]),
    "sequence": lambda x: (x[:, None], 1),
    "one sequence": lambda x: (x[None], 1),
}
# They read or free memory without a check, or their result is not a function of their arguments.
UNCHECKED = (
    "as_strided",
    "resize",
    "set_",
    "empty",
    "fbgemm",
    "cudnn",
    "miopen",
    "mkldnn",
    "quantiz",
    "sparse",
)
UNCHECKED += (
    "batch_norm_",
    "lu_",
    "ldl_",
    "native_",
    "max_unpool",
    "embedding_bag",
    "ctc",
    "backward",
    "share",
    "_base",
)


@dataclass(frozen=True)
class Step:
    function: object
    arguments: str

    def __call__(self, x):
        result = self.function(*ARGUMENTS[self.arguments](x.clone()))
        result = result[0] if isinstance(result, tuple | list) else result
        result = result if isinstance(result, torch.Tensor) else torch.tensor(result)  # It has left torch.
        return result.real.to(x.dtype)

    def __repr__(self):
        return f"{torch.overrides.resolve_name(self.function)}({self.arguments})"


@dataclass(frozen=True)
class Program:
    steps: tuple
    place: str
    is_mean: bool

    def applied(self, x):
        """Whatever the steps give is folded back into x's rows, as a program that uses it would."""
        for step in self.steps:
            found = step(x).nan_to_num(0, 9, -9).clamp(-9, 9)
            if found.shape[:1] == x.shape[:1]:
                found = found.reshape(x.shape[0], -1).sum(1, keepdim=True)
            elif found.shape[-1:] == x.shape[:1]:
                found = found.reshape(-1, x.shape[0]).sum(0).unsqueeze(1)
            else:
                found = found.sum()
            x = x * (3 * found).cos() + found.sin()
        return x

    def at(self, place, x):
        return self.applied(x) if place == self.place else x

    def model(self):
        torch.manual_seed(0)
        layers = {"first": nn.Linear(WIDTH, WIDTH), "last": nn.Linear(WIDTH, WIDTH)}
        return Composed(lambda m, x: m.last(self.at("inside", m.first(x))), **layers).double()

    def loss(self, model, x):
        losses = 5 * self.at("after", model(self.at("before", x))).square().sum(1)
        return losses.mean() if self.is_mean else losses.sum()


@cache
def datasets():
    """The crowd's records are alike, so what one record does to the others adds up. It also moves them."""
    stream = torch.Generator().manual_seed(0)
    crowd = torch.tensor([0.2, 0.9, 0.4, 0.7]) + 0.05 * torch.randn(RECORDS, WIDTH, generator=stream)
    odd = torch.tensor([[2.5, -1.5, 0.6, 0.1]])
    return list(crowd.double()), list(torch.cat([odd, crowd]).double())


@cache
def functions():
    names = {function: torch.overrides.resolve_name(function) or "._" for function in get_testing_overrides()}
    public = {
        name: f for f, name in names.items() if not name.rpartition(".")[2].startswith("_") or "__" in name
    }
    return [public[name] for name in sorted(public) if not any(word in name for word in UNCHECKED)]


def runs(program):
    """Whether plain torch runs it on both datasets, and draws nothing. Neighbours would draw differently."""
    model, before = program.model(), torch.get_rng_state()
    try:
        with warnings.catch_warnings(action="ignore"):
            for data in datasets():
                program.loss(model, torch.stack(data)).backward()
    except Exception:
        return False
    return torch.equal(before, torch.get_rng_state())


def drawn(seed):
    stream, steps = random.Random(seed), ()
    place, is_mean, length = PLACES[seed % 3], stream.random() < 0.5, stream.choice([1, 1, 2, 3])
    while len(steps) < length:
        function = stream.choice(functions())
        tried = (Step(function, name) for name in stream.sample(list(ARGUMENTS), len(ARGUMENTS)))
        steps += tuple(next(([x] for x in tried if runs(Program((*steps, x), place, is_mean))), []))
    return Program(steps, place, is_mean)


def moved(program):
    """In clips. None if the program is refused on either dataset, or cannot run on a single record."""
    plan = everyone(RECORDS, CLIP)
    try:
        with warnings.catch_warnings(action="ignore"):
            one, other = (by_training(program.model(), x, program.loss, CLIP, plan) for x in datasets())
    except NoiseplanError:
        return None
    except Exception:
        if program.place != "inside":
            raise
        return None
    return float((one - other).norm()) / CLIP


def couples(program):
    """Whether, in plain torch, the odd record changes what the steps make of the others."""
    first = program.model().first
    given = {"before": nn.Identity(), "inside": first, "after": program.model()}[program.place]
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        one, other = (program.applied(given(torch.stack(data))) for data in datasets())
    return not torch.allclose(one, other[1:], atol=1e-6)


def padded_moved(seed):
    """As `moved`, after a model of sequences. The odd record is the longest, and often as long as wide."""
    stream, steps = random.Random(seed), []
    crowd, odd = [torch.arange(1, 4)] * 3, torch.arange(4, 4 + stream.choice([WIDTH, WIDTH, 6]))
    collate = partial(pad_sequence, batch_first=True, padding_side=stream.choice(["left", "right"]))

    def model():
        torch.manual_seed(0)
        return nn.Embedding(10, WIDTH).double()

    def loss(model, ids, more=()):
        x = model(ids)
        for step in (*steps, *more):
            x = step(x)
        return 1e3 * (x.nan_to_num(0, 9, -9).clamp(-9, 9) + 0.3).sin().exp().mean()

    def fits(step):
        with suppress(Exception):
            plain, before = model(), torch.get_rng_state()
            for data in (crowd[:1], [odd], crowd, [*crowd, odd]):
                (value := loss(plain, collate(data), [step])).backward()
                assert value.isfinite()  # The mean of nothing is not.
            return torch.equal(before, torch.get_rng_state())

    with warnings.catch_warnings(action="ignore"):
        for _ in range(stream.choice([1, 2])):
            tried = (Step(stream.choice(functions()), stream.choice(list(ARGUMENTS))) for _ in count())
            steps.append(next(filter(fits, tried)))
        try:
            one, other = (
                by_training(model(), data, loss, CLIP, everyone(3, CLIP), collate_fn=collate)
                for data in (crowd, [*crowd, odd])
            )
        except (NoiseplanError, RuntimeError):  # torch lacks some kernels, such as sums of complex halves.
            return steps, None
    return steps, float((one - other).norm()) / CLIP
