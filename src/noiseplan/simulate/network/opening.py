"""Opens a copy of the user's network for simulation, and leaves torch as it was found."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from noiseplan.simulate.network.functional import Network
from noiseplan.simulate.network.kernels import without_checkpoints
from noiseplan.simulate.randomness import seeded
from noiseplan.simulate.team import Team, joined


@contextmanager
def shared_network(
    model: nn.Module, loss: Callable[..., Tensor], trained: list[Tensor], seed: int, distributed: bool
) -> Iterator[tuple[Network, Team]]:
    """A copy of the model to simulate, the same in every process."""
    with joined() if distributed else nullcontext(Team()) as team, _design_settings(trained[0].device, seed):
        network = Network(model, loss, trained)
        if team.size > 1:  # Unseeded processes build different weights; as in DDP, the first one's count.
            weights = {name: values.cpu() for name, values in network.module.state_dict().items()}
            network.module.load_state_dict(team.broadcast(weights))
        yield network, team


@contextmanager
def _design_settings(device: torch.device, seed: int) -> Iterator[None]:
    """On exit, torch's global state is as it was. Fused attention is off, having no second derivative."""
    with seeded(device, seed), torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        with without_checkpoints():
            yield
