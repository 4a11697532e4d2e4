"""Plans that the first release pickled, as torch.save does. Never regenerate them."""

import json
import pickle
import subprocess
import sys
from dataclasses import asdict, fields
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from noiseplan import Budget, Plan, design
from noiseplan.integrations.opacus import make_private

FOLDER = Path(__file__).parent / "samples" / "pickled"
NAMES = ["any-batches-plain"] + [
    f"{sampling}-{noise}"
    for sampling in ("fixed-order", "poisson")
    for noise in ("plain", "banded", "toeplitz")
]


def twins(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes()), Plan.load(FOLDER / f"{name}.json")


@pytest.mark.parametrize("name", NAMES)
def test_a_pickled_plan_opens_whole(name, tmp_path):
    plan, twin = twins(name)
    assert plan == twin
    assert plan.geometry is None  # the release had no such attribute
    for field in fields(Plan):
        np.testing.assert_equal(getattr(plan, field.name), getattr(twin, field.name))
    stated = json.loads((FOLDER / f"{name}.json").read_text())["certificate"]
    assert asdict(plan.certificate) == stated | {"assumptions": tuple(stated["assumptions"])}
    plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == twin


def trained(plan):
    torch.manual_seed(0)
    model, dataset = torch.nn.Linear(3, 1, bias=False), TensorDataset(torch.randn(18, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    private, optimizer, loader = make_private(plan, model, optimizer, dataset, insecure_seed=0)
    for (inputs,) in loader:
        optimizer.zero_grad()
        private(inputs).mean().backward()
        optimizer.step()
    return optimizer.steps_taken, model.weight.tolist()


@pytest.mark.parametrize("name", NAMES)
def test_a_pickled_plan_trains_as_its_file_does(name):
    plan, twin = twins(name)
    assert trained(plan) == (6, trained(twin)[1])


MOVED = Path(__file__).parent / "samples" / "moved-90e40fb.pickle"


def test_objects_whose_classes_have_moved_open_whole():
    saved = pickle.loads(MOVED.read_bytes())
    assert saved["survey"].recommended in saved["survey"].rows
    assert len(saved["tuning"].scores) == 3
    assert saved["tuning"].certificate.epsilon == pytest.approx(8, abs=0.01)
    assert design(saved["linear"], Budget(rho=1)).charges == pytest.approx([0.25, 0.75])
    assert [design(saved[name], Budget(rho=50)).steps for name in ("recipe", "federated")] == [8, 4]


def test_a_moved_class_opens_before_noiseplan_is_imported():
    program = f"import pathlib, pickle; pickle.loads(pathlib.Path({str(MOVED)!r}).read_bytes())"
    subprocess.run([sys.executable, "-c", program], check=True)
