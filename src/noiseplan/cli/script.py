"""Loads `train.py:recipe` as `python train.py` would see it, short of running its __main__ block."""

import importlib.util
import os
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

from noiseplan.errors import NoiseplanError


def split_target(target: str) -> tuple[Path, str]:
    file, _, name = target.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise NoiseplanError(f"Name the recipe as FILE.py:NAME, such as train.py:recipe, not {target!r}.")
    if not os.path.isfile(file):
        raise NoiseplanError(f"There is no file {file}. Check the path.")
    return Path(file), name


def load_all(targets: Mapping[str, tuple[Path, str]]) -> dict[str, Any]:
    """For each (script, name), the object or what it returns if it is a function. A script runs once."""
    locations = {script: script.resolve() for script, _ in targets.values()}  # before one changes directory
    modules: dict[Path, ModuleType] = {}
    for script, location in locations.items():
        modules[location] = modules.get(location) or _run(script, location)
    return {
        key: _fetch(modules[locations[script]], script, locations[script], name)
        for key, (script, name) in targets.items()
    }


def _run(script: Path, location: Path) -> ModuleType:
    # Its own name lets neighbours import it back without running it twice, unless that name is taken.
    module_name = location.stem if location.stem not in sys.modules else "_noiseplan_script"
    spec = importlib.util.spec_from_file_location(module_name, location)
    if spec is None or spec.loader is None:
        raise NoiseplanError(f"{script} is not a Python file.")
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(location.parent))
    sys.argv = [str(script)]  # its own argument parser must not see our flags
    with _blame(location, f"Importing {script}"):
        spec.loader.exec_module(module)
    return module


def _fetch(module: ModuleType, script: Path, location: Path, name: str) -> Any:
    if not hasattr(module, name):
        raise NoiseplanError(
            f"{script} defines no {name!r}. Define it at the top level, outside the __main__ block, as a "
            "Recipe or a function that returns one."
        )
    model = getattr(module, name)
    if callable(model) and not hasattr(model, "forward"):  # a bare network is refused by design()
        with _blame(location, f"Calling {name}() in {script}"):
            return model()
    return model


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keep stdout for the result, whether Python, a C library or a child process does the printing."""
    real = sys.stdout
    real.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        real.flush()
        os.dup2(saved, 1)
        os.close(saved)


@contextmanager
def _blame(script: Path, doing: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(script)]
        where = f" at line {lines[-1]}" if lines else ""
        cause = str(error) if isinstance(error, NoiseplanError) else f"{type(error).__name__}: {error}"
        raise NoiseplanError(f"{doing} failed{where}. {cause}") from error
