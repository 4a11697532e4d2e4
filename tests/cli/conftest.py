import sys

import pytest

from noiseplan import cli


@pytest.fixture
def run(monkeypatch, capfd, tmp_path):
    """Runs the entry point in an empty folder, and returns its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "300")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["noiseplan", *map(str, words)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capfd.readouterr()

    yield run
    for name in ("train", "neighbour"):
        sys.modules.pop(name, None)
