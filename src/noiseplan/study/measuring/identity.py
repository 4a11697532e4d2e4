"""Digests of what a result depends on: weights, records, settings and code, the same in every process."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cache, partial
from importlib.metadata import version
from numbers import Number
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from noiseplan.descriptions.whitenable import MOST_RECORDS
from noiseplan.privacy.certificate import Certificate, runs_of
from noiseplan.simulate.network.collating import Collating
from noiseplan.simulate.randomness import normal
from noiseplan.simulate.simulation import Simulation

TRIAL_STEPS = 3
MAX_DEPTH = 3
"""How far to follow objects of unknown kinds, which can lead to the whole process."""
_PLAIN = Number | str | bytes | torch.dtype | range | None
_DERIVED = ("network", "gradients", "piece_size")
"""These follow from the rest and the options, and a measured size can differ a little between processes."""
_TORCH_FIELDS = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers", "_modules"}


def digest(*parts: object) -> str:
    total = hashlib.sha256()
    for piece in _pieces(parts, {}, 0):
        total.update(hashlib.sha256(piece.encode() if isinstance(piece, str) else piece).digest())
    return total.hexdigest()[:32]


def identify(description: object, simulation: Simulation | None, seed: int = 0) -> str:
    """A few real steps catch any code that reading the description cannot reach."""
    if simulation is None:
        return digest(_software(), vars(description))
    code = [part for part in vars(description).values() if callable(part)]  # The network and the loss.
    records = [simulation.data, _inputs_read(getattr(description, "public_inputs", None), seed)]
    if isinstance(module := simulation.training.network.module, Collating):
        records.append(module.read(simulation.data.whole()[0].tolist()))  # The data holds only their numbers.
    return digest(_software(), code, simulation.training, records, _behaviour(simulation))


def _inputs_read(inputs: Any, seed: int) -> list[Any]:
    """The unlabelled inputs that a geometry's directions can come from."""
    order = np.random.default_rng(seed).permutation(0 if inputs is None else len(inputs))
    return [inputs[row] for row in order[:MOST_RECORDS].tolist()]


@cache
def _software() -> str:
    sources = [path.read_bytes() for path in sorted(Path(__file__).parents[2].rglob("*.py"))]
    return digest(sources, [version(name) for name in ("torch", "numpy", "scipy", "dp-accounting")])


@torch.no_grad()
def _behaviour(simulation: Simulation) -> list[str]:
    training, seen = simulation.training, []
    state = training.start(1)
    for step in range(min(TRIAL_STEPS, training.steps)):
        total = training.query(state, step)
        state = training.update(state, total + normal(step, total.shape, total), step)
        seen.append(total.norm())
    seen.extend(simulation._loss(simulation.data.objective).values(training.parameters(state)))
    return [f"{value:.4g}" for value in seen]  # The last digits depend on the number of threads.


def _pieces(value: Any, met: dict[int, Any], depth: int) -> Iterator[Any]:
    yield type(value).__qualname__
    if isinstance(value, _PLAIN):
        yield value if isinstance(value, bytes) else repr(value)
    elif isinstance(value, Tensor):
        yield f"{value.dtype} {tuple(value.shape)} {value.requires_grad} {value.device.type}"
        yield value.detach().to_dense().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield from (f"{value.dtype} {value.shape}", value.tobytes())
    elif isinstance(value, type | ModuleType | BuiltinFunctionType):
        yield value.__name__
    elif isinstance(value, set | frozenset):
        yield from sorted(repr(item) for item in value if isinstance(item, _PLAIN))
    elif id(value) in met:
        yield str(met[id(value)][0])
    else:
        if not isinstance(value, tuple | CodeType):  # Whether equal constants are shared is an accident.
            met[id(value)] = len(met), value  # Held, so that the id is not used again.
        contents, is_known = _contents(value)
        if is_known or depth < MAX_DEPTH:
            yield str(len(contents))
            for item in contents:
                yield from _pieces(item, met, depth + (not is_known))


def _contents(value: Any) -> tuple[list[Any], bool]:
    """What a value holds, and whether it is of a kind that we know."""
    match value:
        case nn.Module():
            own = {name: part for name, part in vars(value).items() if name not in _TORCH_FIELDS}
            hooks = [*value._forward_pre_hooks.values(), *value._forward_hooks.values()]
            return [own, hooks, _methods(type(value))], True
        case Mapping():
            return list(value.items()), True
        case list() | tuple():
            return list(value), True
        case CodeType():
            return [value.co_code, value.co_names, value.co_consts], True
        case FunctionType():
            return [value.__code__, value.__defaults__, value.__kwdefaults__, _free(value)], True
        case MethodType():
            return [value.__func__, value.__self__], True
        case partial():
            return [value.func, value.args, value.keywords], True
        case Certificate():  # Runs that state the same numbers can leave different amounts of a budget.
            return [vars(value), runs_of(value)], True
    if is_dataclass(value) and type(value).__module__.startswith("noiseplan."):
        return [getattr(value, part.name) for part in fields(value) if part.name not in _DERIVED], True
    return [getattr(value, "__dict__", None), _methods(type(value)) if callable(value) else None], False


def _methods(kind: type) -> list[FunctionType]:
    """Torch's own are covered by its version."""
    written = [base for base in kind.__mro__ if base.__module__.partition(".")[0] != "torch"]
    return [part for base in written for part in vars(base).values() if isinstance(part, FunctionType)]


def _free(function: FunctionType) -> list[Any]:
    """What a function closes over, and the settings and helpers that it reads from its own file."""
    found = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # Not assigned yet.
            found.append(cell.cell_contents)
    for name in function.__code__.co_names:
        value = function.__globals__.get(name)
        is_helper = isinstance(value, FunctionType) and value.__module__ == function.__module__
        if is_helper or isinstance(value, _PLAIN | Tensor | np.ndarray | nn.Module | tuple):
            found.append(value)
    return found
