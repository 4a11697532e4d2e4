import pytest


@pytest.fixture(autouse=True)
def noiseplan_home(tmp_path_factory, monkeypatch):
    """Runs leave marks of their progress, which must not reach the user's folder or another test."""
    monkeypatch.setenv("NOISEPLAN_HOME", str(home := tmp_path_factory.mktemp("home")))
    return home
