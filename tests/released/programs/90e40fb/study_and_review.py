"""compare.md, linear.md, ledger.md and cli.md: choose a plan, then review what it and other runs spend."""

import contextlib
import io
import json
import runpy
import sys
from pathlib import Path

import torch

import noiseplan as npl

torch.manual_seed(0)
features, model = torch.randn(300, 20), torch.nn.Linear(20, 3)
public = torch.utils.data.TensorDataset(features, features[:, :3].argmax(1))
loss, optimizer = torch.nn.CrossEntropyLoss(), torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.9)
sampling = npl.FixedOrder(batch_size=250, records=1_000)
recipe = npl.Recipe(model, loss, optimizer, epochs=2, clip=1.0, sampling=sampling, public_data=public)


def shell(line):
    """`python -m noiseplan`, without the wait for a new process to import torch."""
    sys.argv = ["noiseplan", *line.split(), "--json"]
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        runpy.run_module("noiseplan", run_name="__main__")
    return json.loads(out.getvalue())


if __name__ == "__main__":
    exact = npl.compare(npl.Linear([0, 1 / 3]), npl.Budget(rho=1), transfer={"no decay": npl.Linear([0, 1])})
    assert exact.best == "auto"
    assert exact.plans["auto"].charges.round(4).tolist() == [0.25, 0.75]
    assert {row.scenario for row in exact.rows} == {"as designed", "no decay"}

    Path("train.py").write_text(Path(__file__).read_text())
    designed = shell("design train.py:recipe --epsilon 2 --delta 1e-5 --method correlated -o plan.json")
    plan = npl.Plan.load(designed["path"])
    assert (designed["fingerprint"], designed["steps"]) == (plan.fingerprint, 8)
    assert abs(designed["rho"] - 0.12578) < 1e-5

    study = npl.compare(recipe, plan.budget, plans={"mine": plan}, repeats=2, perturb=False)
    assert list(study.plans) == list(study.lr_scales) == ["uniform", "mine"]
    assert all(row.low <= row.gain <= row.high for row in study.rows)
    study.save("study.json")
    assert json.loads(Path("study.json").read_text())["verdict"] == study.verdict

    Path("sigmas.csv").write_text("12\n11\n10\n")
    mine = npl.certify([12, 11, 10], npl.AnyBatches(batch_size=100), delta=1e-5)
    total = shell("certify plan.json sigmas.csv --sampling any-batches --delta 1e-5")
    assert total["steps"] == 11
    assert abs(total["rho"] - 4 * plan.rho - mine.rho) < 1e-6  # Replace-one costs FixedOrder 4 times.
    assert abs(total["epsilon"] - npl.compose([plan, mine], delta=1e-5).epsilon) < 1e-6

    second = npl.design(recipe, npl.Budget(epsilon=3, delta=1e-5, spent=[plan]), "uniform")
    assert second.epsilon < 2.5 < 2.95 < npl.compose([plan, second]).epsilon <= 3
