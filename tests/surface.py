"""Lists public names, their arguments and the flags: `python tests/surface.py > released/COMMIT.json`."""

import inspect
import json
import re
from importlib import import_module
from pathlib import Path

import typer

MODULES = [
    "",
    ".compat",
    ".integrations.batches",
    ".integrations.flower",
    ".integrations.opacus",
    ".integrations.optax",
    ".integrations.transformers",
    ".integrations.trl",
]


def arguments(function):
    """[name, kind, default] for each, with None for no default."""
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def members(kind):
    """Those that the package itself defines. An attribute has None for its arguments."""
    for base in (base for base in kind.__mro__ if base.__module__.startswith("noiseplan")):
        for name in {*vars(base), *vars(base).get("__annotations__", ())}:
            if not name.startswith("_"):
                member = getattr(kind, name, None)
                yield name, arguments(member) if inspect.isroutine(member) and callable(member) else None


def surface():
    found = {}
    for module in (import_module(f"noiseplan{name}") for name in MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            found[name] = None if name == "NoiseplanError" else arguments(value)
            if inspect.isclass(value):
                found |= {f"{name}.{member}": listed for member, listed in members(value)}
    commands = typer.main.get_command(import_module("noiseplan.cli.commands").app).commands
    for name, command in commands.items():
        for flag in command.params:
            for spelling in (*flag.opts, *flag.secondary_opts):
                found[f"noiseplan {name} {spelling}"] = [
                    [flag.nargs, flag.param_type_name, None if flag.required else repr(flag.default)]
                ]
    return dict(sorted(found.items()))


if __name__ == "__main__":
    # A release promises the names that its manual has.
    manual = " ".join(page.read_text() for page in [Path("README.md"), *Path("docs").glob("*.md")])
    words = {word for code in re.findall(r"`+[^`]+`+", manual) for word in re.findall(r"\w+", code)}
    promised = {
        key: value for key, value in surface().items() if "." not in key or key.split(".")[1] in words
    }
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in promised.items())
    print("{\n" + ",\n".join(lines) + "\n}")
