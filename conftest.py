"""Runs leave marks of their progress, which must not reach the user's folder or another test."""

import tempfile
from pathlib import Path

import pytest

collect_ignore = ["src/noiseplan/training/noise/kernel.py"]  # Looking for doctests would import Triton.
collect_ignore += ["tests/released/programs"]  # It would run these.


@pytest.fixture(scope="session", autouse=True)
def homes(tmp_path_factory):
    """Also the home of fixtures that several tests share."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NOISEPLAN_HOME", str(folder := tmp_path_factory.mktemp("homes")))
        yield folder


@pytest.fixture(autouse=True)
def noiseplan_home(homes, monkeypatch):
    monkeypatch.setenv("NOISEPLAN_HOME", home := tempfile.mkdtemp(dir=homes))
    return Path(home)
