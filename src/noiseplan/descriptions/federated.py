"""The user's own federated training, described for a design. The privacy unit is the client."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, replace
from functools import cache, partial
from typing import Annotated, Any

from pydantic import Field
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import ConcatDataset

from noiseplan.advice.optimizer.closed_form import OptimizerAlone
from noiseplan.advice.optimizer.hyperparameters import Group, why_unmodelled
from noiseplan.advice.optimizer.updates import first_moments
from noiseplan.arguments import Count, Must, NonNegative, Positive, validated
from noiseplan.descriptions.advisable import grounds_for_rounds
from noiseplan.descriptions.feeding import check_inputs, unlabelled
from noiseplan.descriptions.length import Steps
from noiseplan.descriptions.parts import Parts
from noiseplan.descriptions.problem import Extent, Problem
from noiseplan.descriptions.whitenable import whitenable_layers
from noiseplan.errors import NoiseplanError
from noiseplan.geometry.blocks import blocks_of
from noiseplan.geometry.directions import for_rounds
from noiseplan.geometry.rule import ROUNDS_RULE, Whitenable
from noiseplan.gradients.validation import check_layers, is_scripted, keeps_statistics, trained_by
from noiseplan.options import Options
from noiseplan.privacy.sampling import Sampling, check_sampling
from noiseplan.simulate.batches import collate
from noiseplan.simulate.network.functional import hook_masks, shared_network
from noiseplan.simulate.rehearsal import TRIAL_RECORDS, try_network
from noiseplan.simulate.resources import Resources
from noiseplan.simulate.rounds.client_gradients import client_gradients
from noiseplan.simulate.rounds.clients import Clients, check_clients
from noiseplan.simulate.rounds.dynamics import Rounds
from noiseplan.simulate.rounds.local_training import LocalOptimizer, LocalSchedule
from noiseplan.simulate.simulation import Simulation

MAX_LOCAL_STEPS = 10_000
DESIGN_COHORT = 64
"""Public clients in a simulated round, at most. Skewed clients differ much, so few would be a noisy mean."""
CLIP_QUANTILE = 0.2
"""The share of updates that a moving clip leaves whole. A short update wastes part of its budget."""


@validated("loss", "public_clients", "sampling")
@dataclass(frozen=True, eq=False)
class Federated:
    """A model, its loss, the server's and the clients' optimizers, and how rounds will be run privately.

    Designing reads these objects as they are then, and changes none of them.

    Args:
        server_optimizer: Steps on `-(sum of clipped (local - global weights) + noise) / sampling.batch_size`.
        scheduler: Of the server optimizer, stepped once a round.
        public_clients: A dataset for each client. With None, plans come from the server optimizer alone.
        public_inputs: Inputs with no targets, which give a geometry its directions. By default, those of
            `public_clients`.
        clip: The bound on the norm of each update. By default the run follows a private quantile of them.
        sampling: Counts clients, not records.
        local_optimizer: Each sampled client trains from the global weights with a fresh one like it.
        local_steps, local_epochs: For how long; by default one epoch.
        local_batch_size: By default, all of the client's records.
        dropout: The chance that a sampled client fails to reply.

    Raises:
        NoiseplanError: If a part is unsupported, or the two optimizers train different parameters.

    >>> import noiseplan as npl, torch
    >>> model, sampling = nn.Linear(5, 2), npl.Poisson(batch_size=50, records=1_000)
    >>> server, local = (torch.optim.SGD(model.parameters(), lr=rate) for rate in (1.0, 0.1))
    >>> Federated(model, nn.CrossEntropyLoss(), server, local_optimizer=local, rounds=100,
    ...           sampling=sampling).rounds
    100
    """

    model: nn.Module
    loss: Callable[..., Tensor]
    server_optimizer: Optimizer
    scheduler: LRScheduler | None = None
    _: KW_ONLY
    public_clients: Sequence[Any] | None = None
    rounds: Steps
    clip: Positive | None = None
    sampling: Sampling
    local_optimizer: Optimizer
    local_steps: Count | None = None
    local_epochs: Count | None = None
    local_batch_size: Count | None = None
    dropout: Annotated[NonNegative, Field(lt=1), Must("a chance of at least 0 and below 1")] = 0.0
    public_inputs: Any = None

    def __post_init__(self) -> None:
        if self.local_steps and self.local_epochs:
            raise NoiseplanError("Give local_steps or local_epochs, not both.")
        check_sampling(self.sampling)
        _checked_parts(self)

    def _problem(self, extent: Extent | None = None) -> Problem:
        run = replace(self, rounds=extent.steps, sampling=extent.sampling) if extent else self
        parts = _checked_parts(self)
        return parts.problem(
            run.rounds,
            partial(_simulated, run),
            partial(_loss_is_mean, self),
            resized=self._problem,
            sampling=run.sampling,
            privacy_unit="client",
            whitenable=partial(_whitenable, self),
            geometry_rule=ROUNDS_RULE,
            grounds=cache(
                lambda: grounds_for_rounds(self.model, self.loss, self.server_optimizer, self.clip)
            ),
            **self._clipping,
        )

    @property
    def _clipping(self) -> dict[str, Any]:
        return {"clip": self.clip} if self.clip else {"clip": 1.0, "clip_quantile": CLIP_QUANTILE}

    @property
    def _schedule(self) -> LocalSchedule:
        return LocalSchedule(self.local_steps, self.local_epochs, self.local_batch_size)


class _Inputs(ConcatDataset[Any]):
    """Of all the clients' records."""

    def __getitem__(self, row: int) -> Any:
        return super().__getitem__(row)[0]


def _whitenable(federated: Federated, seed: int, options: Options) -> list[Whitenable]:
    inputs = federated.public_inputs
    if inputs is None and federated.public_clients is not None:
        inputs = _Inputs(federated.public_clients)
    model, trained = federated.model, trained_by(federated.server_optimizer)
    feed = None if inputs is None else partial(unlabelled, model, inputs)
    return whitenable_layers(model, trained, feed, lambda rows: for_rounds(rows, len(inputs)), seed, options)


def _loss_is_mean(federated: Federated) -> bool:
    trained, largest = trained_by(federated.server_optimizer), max(federated.public_clients or (), key=len)
    records = collate(largest, list(range(min(len(largest), TRIAL_RECORDS))), trained[0].device)
    with shared_network(federated.model, federated.loss, trained) as (network, _):
        try_network(network, records)
        return network.loss_is_mean


@contextmanager
def _simulated(
    federated: Federated,
    groups: list[Group],
    objective: str,
    seed: int,
    options: Options,
    on_step: Callable[[float], None],
) -> Iterator[Simulation]:
    trained = [parameter for group in groups for parameter in group.parameters]
    if hook_masks(trained):
        raise NoiseplanError(
            "A parameter has a hook that masks its gradient, which a federated design cannot simulate. "
            "Freeze whole parameters instead, or pass public_clients=None."
        )
    sampling, schedule = federated.sampling, federated._schedule
    with shared_network(federated.model, federated.loss, trained, seed, options.distributed) as opened:
        network, team = opened
        clients = Clients.read(federated.public_clients, seed, trained[0].device, options.memory // 4)
        gradients, record_bytes = client_gradients(network, clients.data.whole())
        largest = int(clients.sizes.max())
        steps, width = schedule.steps_of(largest), schedule.width(largest)
        local = LocalOptimizer.read(federated.local_optimizer, trained, steps)
        cohort = min(options.batch_size or DESIGN_COHORT, sampling.batch_size, len(clients.sizes))

        point_bytes = network.start().nbytes
        step_bytes = width * record_bytes + (3 + 3 * max(map(len, local.moments))) * point_bytes
        by_client = Resources(
            memory=options.memory * 3 // 4,
            steps=federated.rounds,
            design_batch=cohort,
            record_bytes=steps * step_bytes,
            point_bytes=point_bytes,
            state_bytes=(1 + max(len(first_moments(group)) for group in groups)) * point_bytes,
            maps_paths=gradients.mapped,
        )
        # The same bytes, counted by record: held-out records pass through the network in larger pieces.
        by_record = replace(
            by_client, design_batch=cohort * steps * width, record_bytes=math.ceil(step_bytes / width)
        )
        rounds = Rounds(
            network=network,
            gradients=gradients,
            groups=groups,
            batch_size=sampling.batch_size,
            clients=clients,
            optimizer=local,
            schedule=schedule,
            sampling=sampling,
            dropout=federated.dropout,
            design_cohort=cohort,
            piece_size=by_client.piece_size,
            blocks=blocks_of(federated.model, trained),
            **federated._clipping,
        )
        yield Simulation(rounds, clients.data, objective, OptimizerAlone(groups), by_record, team, on_step)


def _checked_parts(federated: Federated) -> Parts:
    optimizer, clients = federated.server_optimizer, federated.public_clients
    parts = Parts(
        federated.model, federated.loss, optimizer, federated.scheduler, clients is not None, federated.rounds
    )
    check_layers(federated.model, [keeps_statistics, is_scripted])
    if reason := why_unmodelled(optimizer) or why_unmodelled(federated.local_optimizer):
        raise NoiseplanError(f"In federated rounds, {reason}. Use one of those.")
    if set(trained_by(optimizer)) != set(trained_by(federated.local_optimizer)):
        raise NoiseplanError(
            "server_optimizer and local_optimizer train different parameters. Build both on the same "
            "parameters of this model."
        )
    if not any(group["lr"] > 0 for group in federated.local_optimizer.param_groups):
        raise NoiseplanError("The learning rate of local_optimizer is zero, so there is no training to plan.")
    if federated.public_inputs is not None:
        check_inputs(federated.model, federated.public_inputs)
    if clients is None:
        return parts
    check_clients(clients)
    if (steps := federated._schedule.steps_of(max(map(len, clients)))) > MAX_LOCAL_STEPS:
        raise NoiseplanError(
            f"A simulated client may take up to {MAX_LOCAL_STEPS:,} local steps a round, and one takes "
            f"{steps:,}. Use fewer, or pass public_clients=None to design from the server optimizer alone."
        )
    return parts
