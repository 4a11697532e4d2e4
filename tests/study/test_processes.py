import json
import os
import runpy
import subprocess
import sys
import time

import pytest

SCRIPT = """
import json, sys, time
import torch
from torch import distributed, nn
import noiseplan as npl
from noiseplan.study import bench

def study(folder, weights=0, stall_at=None):
    torch.manual_seed(0)
    features = torch.randn(120, 5).double()
    torch.manual_seed(weights)
    model = nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Dropout(0.2), nn.Linear(4, 3)).double()
    recipe = npl.Recipe(
        model, lambda outputs, targets: nn.functional.cross_entropy(outputs, targets),
        torch.optim.SGD(model.parameters(), 0.1),
        public_data=torch.utils.data.TensorDataset(features, features[:, :3].argmax(1)),
        steps=6, clip=1, sampling=npl.AnyBatches(batch_size=16),
    )
    budget, evaluated, evaluate = npl.Budget(rho=1), [], bench.evaluate

    def counting(*arguments):
        time.sleep(300 * (len(evaluated) == stall_at))
        evaluated.append(1)
        return evaluate(*arguments)

    bench.evaluate = counting
    try:
        found = npl.compare(recipe, budget, ["linearized"], repeats=6, perturb=False, folder=folder)
    finally:
        bench.evaluate = evaluate
    return [row.mean for row in found.rows], len(evaluated)

if __name__ == "__main__":
    folder, rank = sys.argv[1], int(sys.argv[2])
    if rank < 0:
        study(folder, stall_at=2)
    distributed.init_process_group("gloo", f"file://{folder}.store", rank=rank, world_size=2)
    # The first process's weights count, and only it has the cells so far.
    print(json.dumps(study(folder + "-elsewhere" * rank, weights=rank)))
    distributed.destroy_process_group()
"""


def test_a_killed_study_resumes_and_two_processes_share_what_is_left(tmp_path):
    script, folder = tmp_path / "study.py", tmp_path / "cells"
    script.write_text(SCRIPT)
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    started = []

    def start(rank):
        command = [sys.executable, script, folder, str(rank)]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, env=environment))
        return started[-1]

    try:
        doomed, deadline = start(-1), time.monotonic() + 200
        while len(list(folder.glob("runs-*"))) < 2:
            assert doomed.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.05)
        doomed.kill()
        designs = {path: path.stat().st_mtime_ns for path in folder.glob("plan-*")}
        outputs = [json.loads(process.communicate(timeout=200)[0]) for process in [start(0), start(1)]]
    finally:
        for process in started:
            process.kill()
            process.communicate()
    study = runpy.run_path(str(script))["study"]
    expected, repeats = study(None)
    assert repeats == 6
    for means, evaluated in outputs:
        assert (means, evaluated) == (pytest.approx(expected), 2)
    assert designs == {path: path.stat().st_mtime_ns for path in folder.glob("plan-*")}
    assert study(folder) == (outputs[0][0], 0)
