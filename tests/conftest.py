import sys

import pytest

SLOW_FILES = ["test_sharding.py", "test_flower_example.py", "test_programs.py", "test_comparison.py"]


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that no worker is left with one at the end."""
    items.sort(key=lambda item: item.path.name not in SLOW_FILES)


@pytest.fixture(autouse=True)
def no_batch_outlives_its_test():
    """A test that stops between a forward pass and its step leaves torch's operations under watch."""
    yield
    if overrides := sys.modules.get("torch.overrides"):
        for _ in overrides._get_current_function_mode_stack():
            overrides._pop_mode()
        dispatch = sys.modules["torch.utils._python_dispatch"]
        for _ in dispatch._get_current_dispatch_mode_stack():
            dispatch._pop_mode()


@pytest.fixture
def make_recipe():
    """Builds a small float64 classifier recipe. `optimizer` and `scheduler` are functions that build them."""
    import torch
    from torch import nn
    from torch.utils.data import TensorDataset

    import noiseplan as npl

    def build(model=None, optimizer=None, scheduler=None, loss=None, records=120, **settings):
        torch.manual_seed(0)
        model = model or nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3)).double()
        optimizer = optimizer(model) if optimizer else torch.optim.SGD(model.parameters(), 0.2, momentum=0.5)
        features = torch.randn(records, 5, dtype=torch.float64)
        settings = {
            "public_data": TensorDataset(features, features[:, :3].argmax(1)),
            "steps": 12,
            "clip": 0.7,
            "sampling": npl.AnyBatches(batch_size=16),
        } | settings
        return npl.Recipe(
            model, loss or nn.CrossEntropyLoss(), optimizer, scheduler and scheduler(optimizer), **settings
        )

    return build


@pytest.fixture
def simulate():
    """Opens a recipe as a simulation."""
    import noiseplan as npl
    from noiseplan.descriptions.problem import problem_of

    def open_simulation(recipe, objective="loss", **options):
        return problem_of(recipe).simulate(objective, 0, npl.Options(**options), lambda runs: None)

    return open_simulation


@pytest.fixture
def page_of(tmp_path):
    """Writes a page of a manual."""

    def write(text):
        (page := tmp_path / "page.md").write_text(text)
        return page

    return write
