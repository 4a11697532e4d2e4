"""A program written against a release keeps working: every call that it could make means what it did.

`released/programs/COMMIT/` holds programs that follow that release's manual, and that passed on its source.
They stand for users' programs, so edit one only to take an upgrade step that CHANGELOG.md gives.
"""

import json
import runpy
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
PROGRAMS = sorted(HERE.glob("released/programs/*/*.py"))


def breaks(released, current):
    """How a call that fitted the released arguments could fail or change."""
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(current)}
    for place, (name, kind, default) in enumerate(released):
        if name not in now:
            yield f"{name} is gone"
            continue
        new_place, new_kind, new_default = now.pop(name)
        if kind not in ("KEYWORD_ONLY", "VAR_KEYWORD") and (place, kind) != (new_place, new_kind):
            yield f"{name} moved"
        if default not in (None, new_default):
            yield f"{name} has another default"
    yield from (
        f"{name} is required" for name, (_, kind, default) in now.items() if not default and "VAR" not in kind
    )


@pytest.mark.parametrize("release", sorted((HERE / "released").glob("*.json")), ids=lambda path: path.stem)
def test_every_released_name_argument_and_flag_is_still_there(release):
    released, current = json.loads(release.read_text()), runpy.run_path(HERE / "surface.py")["surface"]()
    assert not released.keys() - current.keys()
    found = {name: list(breaks(listed or [], current[name] or [])) for name, listed in released.items()}
    assert not {name: reasons for name, reasons in found.items() if reasons}


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_program_from_a_released_manual_runs_unchanged(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The command line changes these, and imports the user's train.py.
    monkeypatch.setattr(sys, "argv", [str(program)])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    try:
        runpy.run_path(str(program), run_name="__main__")
    finally:
        sys.modules.pop("train", None)


def test_a_break_is_seen():
    first, second = ["a", "POSITIONAL_OR_KEYWORD", None], ["b", "POSITIONAL_OR_KEYWORD", "1"]
    assert not list(breaks([first], [first, second]))
    assert list(breaks([first, second], [first])) == ["b is gone"]
    assert list(breaks([second], [first, second])) == ["b moved", "a is required"]
    assert list(breaks([second], [[*second[:2], "2"]])) == ["b has another default"]
