"""A Flower deployment on 127.0.0.1 that is gone when its `with` block ends. Linux and macOS."""

import json
import os
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

HOST = "127.0.0.1"
START_SECONDS, RUN_SECONDS = 120, 3600
Settings = dict[str, str | int | float]


class Deployment(ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._services: dict[str, subprocess.Popen[bytes]] = {}
        # Flower's own variables can open listeners on every interface, and a proxy would take traffic away.
        self._environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("FLWR_") and not name.lower().endswith("_proxy")
        } | {
            "FLWR_HOME": str(folder / "flwr"),
            "NOISEPLAN_HOME": str(folder / "noiseplan"),
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
            "NO_PROXY": "*",
            "OMP_NUM_THREADS": "1",
            "PYTHONUNBUFFERED": "1",
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]),
        }

    def start(self, nodes: list[Settings]) -> None:
        """A SuperLink, and a SuperNode for each configuration. Each has one port, and no health server."""
        port, *node_ports = free_ports(1 + len(nodes))
        link = f"{HOST}:{port}"
        (self._folder / "flwr").mkdir()
        # Without this file, `flwr run` starts a simulation on Ray.
        (self._folder / "flwr" / "config.toml").write_text(
            f'[superlink]\ndefault = "loopback"\n[superlink.loopback]\naddress = "{link}"\ninsecure = true\n'
        )
        # Left to itself, the SuperLink starts its SuperExec outside the process group that we stop.
        self._serve("superlink", "flower-superlink", "--host", HOST, "--port", port, "--isolation", "process")
        self._wait(lambda: is_listening(port), START_SECONDS)
        self._serve("superexec", "flower-superexec", "--runtime-api-address", link)
        for settings, own_port in zip(nodes, node_ports, strict=True):
            addresses = "--superlink", link, "--host", HOST, "--port", own_port
            self._serve(f"node-{own_port}", "flower-supernode", *addresses, "--node-config", flag(settings))

    def run(self, app: Path, settings: Settings) -> None:
        """Runs a Flower app to its end, with the server's log on stderr."""
        command = ["flwr", "run", str(app), "loopback", "--stream", "--run-config", flag(settings)]
        process = self._spawn(command, sys.stderr)
        self._wait(lambda: process.poll() is not None, RUN_SECONDS)

    def _serve(self, name: str, *command: str | int) -> None:
        with (self._folder / f"{name}.log").open("w") as log:
            self._services[name] = self._spawn([*map(str, command), "--insecure"], log)

    def _spawn(self, command: list[str], log: IO[str]) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(
            command,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        self.callback(stop, process)
        return process

    def _wait(self, is_done: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not is_done():
            for name, process in self._services.items():
                if process.poll() is not None:
                    sys.exit(f"{name} stopped:\n{(self._folder / f'{name}.log').read_text()[-2000:]}")
            if time.monotonic() > deadline:
                sys.exit(f"Flower did not get there in {seconds} s. Try fewer clients or rounds.")
            time.sleep(0.1)


def stop(process: subprocess.Popen[bytes]) -> None:
    """Ends the process and all that it started, which share its id as their group. None has state to save."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def exit_on_signals() -> None:
    """So that `with` blocks unwind on Ctrl-C, `kill` and a closed terminal alike."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, frame: sys.exit(128 + number))


def flag(settings: Settings) -> str:
    return " ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items())


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        return [held.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
