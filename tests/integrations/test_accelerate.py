"""A loop under Accelerate trains the model that the plain loop does."""

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import ExponentialLR

from noiseplan.errors import NoiseplanError

from ..support.loops import accuracy_of_example, classifier, flat, named_plan

accelerate = pytest.importorskip("accelerate")


@pytest.fixture(autouse=True)
def accelerator_state():
    """Accelerate keeps its first settings for the whole process."""
    accelerate.state.AcceleratorState._reset_state(True)
    yield
    accelerate.state.AcceleratorState._reset_state(True)
    accelerate.state.GradientState._reset_state()


def run(name):
    model, private, loader = classifier(named_plan(name), insecure_seed=0, max_physical_batch_size=3)
    return model, private, loader, ExponentialLR(private, 0.8)


def plain(name, autocast):
    model, optimizer, loader, scheduler = run(name)
    for inputs, targets in loader:
        with torch.autocast("cpu", enabled=autocast):
            outputs = model(inputs)
        cross_entropy(outputs.float(), targets).backward()
        optimizer.step()
        if optimizer.updated:
            scheduler.step()
    return flat(model)


def accelerated(name, folder=None, until=None, **options):
    accelerator, parts = accelerate.Accelerator(cpu=True, **options), run(name)
    private, (model, optimizer, loader, scheduler) = parts[1], accelerator.prepare(*parts)
    if folder and not until:
        accelerator.load_state(folder)
    for inputs, targets in loader:
        with accelerator.accumulate(model):
            accelerator.backward(cross_entropy(model(inputs), targets))
            optimizer.step()
            optimizer.zero_grad()
        if private.updated:
            scheduler.step()
        if private.steps_taken == until:
            return accelerator.save_state(folder)
    assert private.steps_taken == 9
    return flat(model)


@pytest.mark.parametrize(("name", "precision"), [("fixed-correlated", "no"), ("poisson", "bf16")])
def test_prepared_objects_take_exactly_the_plans_steps(name, precision):
    assert np.array_equal(accelerated(name, mixed_precision=precision), plain(name, precision == "bf16"))


def test_a_saved_state_resumes(tmp_path):
    accelerated("poisson-correlated", tmp_path, until=4)
    assert np.array_equal(accelerated("poisson-correlated", tmp_path), plain("poisson-correlated", False))


def test_accelerates_own_accumulation_is_refused():
    with pytest.raises(NoiseplanError, match="max_physical_batch_size"):
        accelerated("fixed", gradient_accumulation_steps=2)


def test_the_example_learns(monkeypatch, capsys):
    assert accuracy_of_example("accelerate_digits.py", monkeypatch, capsys) > 60
