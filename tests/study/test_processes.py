import json
import os
import runpy
import signal
import subprocess
import sys

import pytest

SCRIPT = """
import json, multiprocessing, sys, time
from pathlib import Path
import torch
from torch import distributed, nn
import noiseplan as npl
from noiseplan.simulate.simulation import Simulation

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
    budget, evaluated, evaluate = npl.Budget(rho=1), [], Simulation.evaluate

    def counting(*arguments):
        time.sleep(300 * (len(evaluated) == stall_at))
        evaluated.append(1)
        return evaluate(*arguments)

    Simulation.evaluate = counting
    try:
        found = npl.compare(recipe, budget, ["linearized"], repeats=4, perturb=False, folder=folder)
    finally:
        Simulation.evaluate = evaluate
    return [row.mean for row in (*found.rows, *found.baselines)], len(evaluated)

def resume(folder, rank):
    distributed.init_process_group("gloo", f"file://{folder}.store", rank=rank, world_size=2)
    # The first process's weights count, and only it has the cells so far.
    found = study(f"{folder}{'-elsewhere' * rank}", weights=rank)
    Path(f"{folder}-{rank}.json").write_text(json.dumps(found))
    distributed.destroy_process_group()

if __name__ == "__main__":
    # Forked, so that the imports are paid for once.
    folder, Process = Path(sys.argv[1]), multiprocessing.get_context("fork").Process
    npl.compare, torch.optim.SGD([torch.zeros(1)])
    doomed = Process(target=study, args=(folder, 0, 2), daemon=True)
    doomed.start()
    while doomed.is_alive() and len(list(folder.glob("runs-*"))) < 2:
        time.sleep(0.05)
    doomed.kill()
    doomed.join()
    print(json.dumps([doomed.exitcode, {path.name: path.stat().st_mtime_ns for path in folder.iterdir()}]))
    ranks = [Process(target=resume, args=(folder, rank), daemon=True) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(100)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It forks after importing torch.")
def test_a_killed_study_resumes_and_two_processes_share_what_is_left(tmp_path):
    script, folder = tmp_path / "study.py", tmp_path / "cells"
    script.write_text(SCRIPT)
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    output = subprocess.check_output([sys.executable, script, folder], env=environment, timeout=400)
    status, saved = json.loads(output.splitlines()[0])
    assert status == -signal.SIGKILL
    assert saved == {name: (folder / name).stat().st_mtime_ns for name in saved}
    study = runpy.run_path(str(script))["study"]
    expected, repeats = study(None)
    assert repeats == 3 * 4  # The plans, the warm start, and the best plan on records that it has seen.
    for rank in range(2):
        means, evaluated = json.loads((tmp_path / f"cells-{rank}.json").read_text())
        assert (means, evaluated) == (pytest.approx(expected), (repeats - 2) / 2)
    assert study(folder) == (means, 0)
