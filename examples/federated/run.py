"""Designs a plan, then trains on scikit-learn's digits with a real SuperLink and SuperNodes on loopback.

python examples/federated/run.py [--clients 8] [--cohort 4] [--rounds 4] [--epsilon 8]

So few clients hide each other poorly, which is why the budget is large. Nothing is downloaded.
"""

import argparse
import math
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from app.server_app import classifier
from loopback import Deployment, exit_on_signals
from sklearn.datasets import load_digits
from torch.utils.data import Dataset, TensorDataset

import noiseplan as npl

RECORDS = {"public": 500, "private": 1_000, "test": 297}
FEATURES, CONCENTRATION, CLIP = 16, 2.0, 1.0
SETTINGS = {"server-rate": 1.0, "local-rate": 2.0, "local-steps": 3}
PUBLIC_CLIENTS = 10
MAX_CLIENTS = 32  # each takes three processes


def split_digits() -> dict[str, TensorDataset]:
    """The features are principal components of the public records, so they tell nothing of the others."""
    pixels, labels = (torch.tensor(part) for part in load_digits(return_X_y=True))
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    rows = dict(zip(RECORDS, order.split(list(RECORDS.values())), strict=True))
    pixels = (pixels - pixels[rows["public"]].mean(0)) / 16
    axes = torch.linalg.svd(pixels[rows["public"]], full_matrices=False).Vh[:FEATURES]
    return {name: TensorDataset((pixels[part] @ axes.T).float(), labels[part]) for name, part in rows.items()}


def design(public: Dataset, options: argparse.Namespace) -> npl.Plan:
    model, server_optimizer = classifier(FEATURES, SETTINGS["server-rate"])
    federated = npl.Federated(
        model,
        torch.nn.CrossEntropyLoss(),
        server_optimizer,
        public_clients=npl.split_by_label(public, PUBLIC_CLIENTS, concentration=CONCENTRATION),
        rounds=options.rounds,
        clip=CLIP,
        sampling=npl.FixedOrder(batch_size=options.cohort, records=options.clients),
        local_optimizer=torch.optim.SGD(model.parameters(), lr=SETTINGS["local-rate"]),
        local_steps=SETTINGS["local-steps"],
    )
    return npl.design(federated, npl.Budget(epsilon=options.epsilon, delta=1e-5))


def train(plan: npl.Plan, clients: dict[str, Dataset], test: Dataset, folder: Path) -> float:
    plan.save(folder / "plan.json")
    (folder / "clients.txt").write_text("\n".join(clients))
    for name, dataset in {**clients, "test": test}.items():
        features, labels = dataset[:]
        np.savez(folder / f"{name}.npz", features=features.numpy(), labels=labels.numpy())
    with Deployment(folder) as flower:
        flower.start([{"client-name": name, "records": str(folder / f"{name}.npz")} for name in clients])
        flower.run(Path(__file__).parent / "app", {"folder": str(folder), **SETTINGS})
    if not (folder / "accuracy.txt").exists():
        sys.exit("The run failed. The server's log is above.")
    return float((folder / "accuracy.txt").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--clients", type=int, default=8, help=f"SuperNodes to start, up to {MAX_CLIENTS}")
    parser.add_argument("--cohort", type=int, default=4, help="clients in a round; cohorts take turns")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--epsilon", type=float, default=8, help="for each client, at delta 1e-5")
    options = parser.parse_args()
    if options.clients > MAX_CLIENTS:
        parser.error(f"--clients may be up to {MAX_CLIENTS}, as all of them run on this machine.")
    exit_on_signals()

    data = split_digits()
    try:
        plan = design(data["public"], options)
    except npl.NoiseplanError as error:
        parser.error(str(error))
    shares = npl.split_by_label(data["private"], options.clients, concentration=CONCENTRATION)
    clients = {f"client-{index}": share for index, share in enumerate(shares)}
    with tempfile.TemporaryDirectory() as folder:
        accuracy = train(plan, clients, data["test"], Path(folder))

    certificate, epsilon = plan.certificate, math.ceil(plan.epsilon * 100) / 100  # never rounded down
    print(f"Plan: {plan.notes.method}, {plan.steps} rounds, {plan.bands} band(s). {plan.notes.verdict}")
    print(f"Test accuracy {accuracy:.1%}")
    print(f"Certificate: epsilon {epsilon:g}, delta {plan.delta:g}, {certificate.adjacency} adjacency")
    print(*(f"- {assumption}" for assumption in certificate.assumptions), sep="\n")


if __name__ == "__main__":
    main()
