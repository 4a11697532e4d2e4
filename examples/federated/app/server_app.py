"""The server runs the plan's rounds, and scores each model on public test records."""

from pathlib import Path

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp

import noiseplan as npl
from noiseplan.integrations.flower import PlanStrategy

app = ServerApp()


def classifier(features: int, rate: float) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    """run.py designs the plan from this same model and optimizer."""
    model = torch.nn.Linear(features, 10, bias=False)
    torch.nn.init.zeros_(model.weight)
    return model, torch.optim.SGD(model.parameters(), lr=rate)


@app.main()
def main(grid: Grid, context: Context) -> None:
    settings = context.run_config
    folder = Path(settings["folder"])
    plan, test = npl.Plan.load(folder / "plan.json"), dict(np.load(folder / "test.npz"))
    clients = (folder / "clients.txt").read_text().split()
    model, optimizer = classifier(test["features"].shape[1], settings["server-rate"])

    def evaluate(rounds_done: int, arrays: ArrayRecord) -> MetricRecord:
        guesses = (test["features"] @ arrays["weight"].numpy().T).argmax(1)
        return MetricRecord({"accuracy": float(np.mean(guesses == test["labels"]))})

    strategy = PlanStrategy(
        plan,
        model,
        optimizer,
        clients=clients,
        checkpoint=folder / "checkpoint.pt",
        scale_lr=True,
        min_clients=len(clients),
    )
    local = ConfigRecord({key: settings[key] for key in ("local-rate", "local-steps")})
    result = strategy.start(grid, timeout=300, train_config=local, evaluate_fn=evaluate)
    (folder / "accuracy.txt").write_text(str(result.evaluate_metrics_serverapp[plan.steps]["accuracy"]))
