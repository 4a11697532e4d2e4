import json
import os
import runpy
import socket
import subprocess
import sys

import pytest
from torch.distributed import TCPStore

SCRIPT = """
import json, os, sys
import torch
from torch import distributed, nn
import noiseplan as npl
from noiseplan.simulate.simulation import Simulation

def plans(rank):
    torch.manual_seed(0)
    features = torch.randn(200, 5).double()
    torch.manual_seed(rank)  # The first process's weights must be the ones that count.
    model = nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Dropout(0.2), nn.Linear(4, 3)).double()
    recipe = npl.Recipe(
        model, nn.CrossEntropyLoss(), torch.optim.SGD(model.parameters(), 0.1, momentum=0.5),
        public_data=torch.utils.data.TensorDataset(features, features[:, :3].argmax(1)),
        steps=12, clip=1, sampling=npl.FixedOrder(batch_size=16, records=64),
    )
    found, simulated, run = [], [], Simulation._run
    Simulation._run = lambda self, noises, jobs: simulated.append(len(jobs)) or run(self, noises, jobs)
    try:
        for method, objective in ("nonlinear", "tracking"), ("correlated", "loss"):
            plan = npl.design(recipe, npl.Budget(rho=0.5), method, objective, options=npl.Options(paths=4))
            assert "will refuse" not in plan.notes.verdict
            found += [*plan.noise_multipliers, *plan.strategy().toarray().ravel(), plan.lr_scale]
    finally:
        Simulation._run = run
    return found, sum(simulated)

if __name__ == "__main__":
    rank = int(os.environ["RANK"])
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=sys.argv[2], TORCHELASTIC_USE_AGENT_STORE="True")
    alone = plans(rank)
    distributed.init_process_group("gloo")  # The user's own group still starts, and is then used.
    inside = plans(rank)
    distributed.barrier()
    with open(f"{sys.argv[1]}/{rank}.json", "w") as file:
        json.dump([alone, inside], file)
    distributed.destroy_process_group()
"""


def test_two_processes_share_the_paths_and_give_the_single_process_plan(tmp_path):
    script = tmp_path / "design.py"
    script.write_text(SCRIPT)
    # torchrun's own store listens on every interface, so its workers are given this one instead.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        master_listen_fd=listener.detach(),
        wait_for_workers=False,
        use_libuv=False,  # In torch 2.6, it cannot take over a socket.
    )
    launch = ["--nnodes=1", "--nproc-per-node=2", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"]
    launch += ["--rdzv-conf=store_type=file", f"--rdzv-endpoint={tmp_path}/agent"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch, script, tmp_path, str(store.port)],
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
        check=True,
        timeout=300,
    )
    expected, paths = runpy.run_path(str(script))["plans"](0)
    for rank in range(2):
        for found, simulated in json.loads((tmp_path / f"{rank}.json").read_text()):
            assert found == pytest.approx(expected, rel=1e-5, abs=1e-7)
            assert simulated == paths / 2
