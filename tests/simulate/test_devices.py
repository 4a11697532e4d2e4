"""What accelerators do differently, acted out on the CPU. None of this runs on an accelerator."""

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import noiseplan as npl
from noiseplan.allocate.response import Candidate, Noise, Paths
from noiseplan.simulate.objectives.lanczos import root_times
from noiseplan.simulate.randomness import seeded

BUDGET = npl.Budget(rho=1)


class CudnnLike(nn.LSTM):
    def forward(self, values):
        outputs = super().forward(values.unsqueeze(2))[0][:, -1]
        if torch.backends.cudnn.enabled and not self.training and outputs.requires_grad:
            raise RuntimeError("cudnn RNN backward can only be called in training mode")
        return outputs


def test_a_recurrent_model_is_not_differentiated_by_cudnn_in_eval_mode(make_recipe):
    recipe = make_recipe(CudnnLike(1, 3, batch_first=True).double(), steps=2, records=20)
    assert npl.design(recipe, BUDGET, "linearized").notes.evidence == "public-data"
    assert torch.backends.cudnn.enabled


def rounds_products():
    if hasattr(torch.backends, "fp32_precision"):
        return torch.backends.cuda.matmul.fp32_precision == "tf32"
    return torch.backends.cuda.matmul.allow_tf32


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("is_rounding", [lambda: torch.backends.cudnn.enabled, rounds_products])
def test_tf32_does_not_pass_for_coupling(is_rounding, tf32, make_recipe, simulate):
    class Rounding(nn.Tanh):
        def forward(self, values):  # The error depends on the kernel, and the kernel on the batch's size.
            return values.tanh() * (1 + 1e-3 * len(values) * is_rounding())

    model = nn.Sequential(nn.Linear(5, 4), Rounding(), nn.Linear(4, 3)).double()
    with simulate(make_recipe(model, steps=100)) as simulation:
        assert type(simulation.training.gradients).__name__ == "Traced"
        assert is_rounding()  # The simulation itself may be fast.


class OnCpu(torch.Tensor):
    pass


class MpsLike(TorchFunctionMode):
    """A tensor counts as on the device until `.cpu()`."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function in (torch.Tensor.double, torch.linalg.eigh) and not isinstance(arguments[0], OnCpu):
            raise TypeError(f"MPS has no {function.__name__}")
        result = function(*arguments, **(keywords or {}))
        return result.as_subclass(OnCpu) if function is torch.Tensor.cpu else result


def test_doubles_and_eigenvectors_stay_off_the_device(make_recipe, simulate):
    with MpsLike():
        root = root_times(lambda vector: torch.tensor([4.0, 9.0]) * vector, torch.ones(2))
    assert root.tolist() == pytest.approx([2, 3], rel=1e-5)
    with simulate(make_recipe(steps=2)) as simulation:
        arguments = ([Candidate(Noise(torch.ones(2).numpy()))], Paths(0, 2), simulation.data.selection)
        expected = simulation.evaluate(*arguments)
        with MpsLike():
            found = simulation.evaluate(*arguments)
    assert all((found[name] == expected[name]).all() for name in ("tracking", "loss", "accuracy"))


@pytest.mark.parametrize("kind", ["mps", "cuda", "xpu"])
def test_a_devices_own_generator_is_seeded_and_restored(kind, monkeypatch):
    own, device = torch.Generator(), torch.device(kind, 0)
    if kind == "mps":
        monkeypatch.setattr(torch.mps, "_get_default_mps_generator", lambda: own)
    else:
        monkeypatch.setattr(getattr(torch, kind), "default_generators", (own,))

    before, drawn = (own.get_state(), torch.get_rng_state()), []
    for seed in (1, 1, 2):
        with seeded(device, seed):
            drawn.append(torch.rand((), generator=own))
    assert drawn[0] == drawn[1] != drawn[2]
    assert all(map(torch.equal, before, (own.get_state(), torch.get_rng_state())))


@pytest.mark.parametrize("steps", [4, 20], ids=["isolated", "traced"])
def test_the_default_device_does_not_enter_a_design(steps, make_recipe):
    recipe = make_recipe(nn.Sequential(nn.Linear(5, 4), nn.Dropout(), nn.Linear(4, 3)).double(), steps=steps)
    expected = npl.design(recipe, BUDGET)
    with torch.device("meta"):
        assert npl.design(recipe, BUDGET) == expected
