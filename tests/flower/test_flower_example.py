"""examples/federated, on a real SuperLink and SuperNodes."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "federated"


class Watched:
    """Runs Python in the example's folder, and notes every process and address of it and its children."""

    def __init__(self, folder, arguments):
        self.scratch, self.output = folder / "scratch", folder / "output.txt"
        self.scratch.mkdir()
        environment = os.environ | {"TMPDIR": str(self.scratch), "OMP_NUM_THREADS": "1"}
        with self.output.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, *arguments], cwd=EXAMPLE, env=environment, stdout=log, stderr=log
            )
        self.children, self.commands, self.hosts = set(), set(), set()

    def until(self, is_done=bool, every=1.5):
        deadline = time.monotonic() + 600
        while self.process.poll() is None and not is_done():
            assert time.monotonic() < deadline, self.output.read_text()
            for child in psutil.Process(self.process.pid).children(recursive=True):
                self.children.add(child)
                with suppress(psutil.Error):
                    self.commands |= {Path(word).name for word in child.cmdline()[:2]}
                    self.hosts |= {
                        end.ip for c in child.net_connections() for end in (c.laddr, c.raddr) if end
                    }
            time.sleep(every)

    def survivors(self):
        alive = []
        for child in self.children:
            with suppress(psutil.NoSuchProcess):
                if child.is_running() and child.status() != psutil.STATUS_ZOMBIE:
                    alive.append(child)
        return alive

    def check_gone(self):
        deadline = time.monotonic() + 5
        while self.survivors() and time.monotonic() < deadline:
            time.sleep(0.1)
        assert not self.survivors()
        assert not list(self.scratch.glob("tmp*"))


@pytest.fixture
def watch(tmp_path):
    runs = []
    yield lambda *arguments: runs.append(Watched(tmp_path, arguments)) or runs[0]
    for run in runs:
        run.process.terminate()
        run.process.wait()
        for child in run.survivors():
            child.kill()


def test_the_example_trains_on_loopback_and_stops_all_that_it_started(watch):
    run = watch("run.py", "--clients", "2", "--cohort", "2", "--rounds", "1", "--epsilon", "1000")
    run.until()
    output = run.output.read_text()
    assert run.process.returncode == 0, output
    # Noise alone scores about 10%, so this much shows that the clients' updates arrived.
    assert float(re.search(r"Test accuracy ([\d.]+)%", output)[1]) > 60
    assert "Certificate: epsilon 1000, delta 1e-05, zero-out" in output
    assert "The server is trusted" in output
    assert {"flower-superlink", "flower-supernode", "flwr-serverapp"} <= run.commands
    assert run.hosts == {"127.0.0.1"}
    run.check_gone()


# Stand-ins for Flower's programs, which take seconds to start. Each has a child, and both ignore SIGTERM.
STAND_INS = """
import pathlib, tempfile
from loopback import Deployment, exit_on_signals
exit_on_signals()
with tempfile.TemporaryDirectory() as folder, Deployment(pathlib.Path(folder)) as flower:
    for name in ("link", "node"):
        flower._serve(name, "sh", "-c", "trap '' TERM; echo last words; sleep 600 & wait")
    flower._wait(bool, 600)
"""


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, "a service dies"])
def test_an_interrupted_deployment_leaves_nothing_behind(ending, watch):
    run = watch("-c", STAND_INS)
    run.until(lambda: len(run.children) == 4, every=0.05)
    if isinstance(ending, str):
        psutil.Process(run.process.pid).children()[0].kill()
    else:
        run.process.send_signal(ending)
    assert run.process.wait(30) == (1 if isinstance(ending, str) else 128 + ending)
    assert ("last words" in run.output.read_text()) == isinstance(ending, str)
    run.check_gone()
