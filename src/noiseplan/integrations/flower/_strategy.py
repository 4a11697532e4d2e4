"""A Flower strategy that runs exactly the rounds that a plan certifies."""

import random
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import zip_longest
from logging import INFO, WARNING
from typing import Any

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from noiseplan.arguments import CountOrZero, Positive, UserPath, validated
from noiseplan.errors import NoiseplanError
from noiseplan.integrations.flower import _wire as wire
from noiseplan.integrations.flower._checkpoint import Checkpoint, CheckpointFile
from noiseplan.integrations.flower._cohort import Cohort
from noiseplan.integrations.flower._exchange import exchange
from noiseplan.integrations.flower._roster import Roster
from noiseplan.integrations.flower._server import Server
from noiseplan.privacy.attempts import Attempt
from noiseplan.privacy.plan import Plan
from noiseplan.privacy.spent import statement
from noiseplan.privacy.spent.progress import Progress
from noiseplan.training.batches.sampler import Sampler
from noiseplan.training.checks import soundness
from noiseplan.training.checks.arguments import NOISE_MEMORY, check_plan, check_unit, check_unspent
from noiseplan.training.checks.signal import SignalWatch
from noiseplan.training.noise.randomness import Randomness
from noiseplan.training.noise.stream import NoiseStream
from noiseplan.training.rates import ScaleLr, is_at_server_rate, rate_factor
from noiseplan.training.rounds.aggregator import Aggregator
from noiseplan.training.state.saved_run import check_position, damaged

TIMEOUT = 3600.0  # Flower's own default
_NO_SIGNAL = "clients that are away or late, or whose replies count as zero: their own logs say why"


class PlanStrategy(Strategy):
    """Samples clients, clips their updates, adds the plan's noise and steps the server's optimizer.

    The gradient of a round is -(sum of clipped updates + noise) / plan.sampling.batch_size, where an update
    is a client's weights less the global ones. The plan's geometry and moving clip apply, if it has them.

    Args:
        plan: Designed from a `Federated`.
        model: The global model, which is trained in place.
        server_optimizer: SGD for FedAvg, SGD with momentum for FedAvgM, Adam for FedAdam.
        scheduler: Stepped once a round.
        clients: The names of all clients that may ever take part, connected or not, or their partition ids.
        checkpoint: A secret file, written each round and resumed if it exists. None keeps no record, and a
            restart then spends the budget again.
        scale_lr: "advised" runs at `plan.learning_rate`. True multiplies a rate that suits uniform noise by
            `plan.lr_scale`. Either holds under any scheduler, and a resumed run keeps its first choice.
        min_clients: How many must be connected before `start` begins. The default is a cohort's size.
        noise_memory: The most bytes that a correlated plan's noise history may take.
        secure: As in `make_private`.
        insecure_seed: Makes experiments repeatable. The certificate fails against anyone who knows it.

    Raises:
        NoiseplanError: If the plan, the clients, the model and the checkpoint do not belong together.

    >>> import noiseplan as npl
    >>> model = nn.Linear(4, 2)
    >>> sgd = torch.optim.SGD(model.parameters(), lr=1.0)
    >>> task = npl.Federated(model, nn.CrossEntropyLoss(), sgd, rounds=5, local_optimizer=sgd,
    ...                      sampling=npl.AnyBatches(batch_size=2))
    >>> plan = npl.design(task, npl.Budget(rho=20), "uniform")
    >>> strategy = PlanStrategy(plan, model, sgd, clients=["north", "south"], checkpoint=None)
    >>> strategy.rounds_done  # a ServerApp now calls strategy.start(grid)
    0
    """

    @validated("plan", "server_optimizer", "scheduler", "clients")
    def __init__(
        self,
        plan: Plan,
        model: nn.Module,
        server_optimizer: Optimizer,
        scheduler: LRScheduler | None = None,
        *,
        clients: Iterable[str | int],
        checkpoint: UserPath | None,
        scale_lr: ScaleLr = False,
        min_clients: CountOrZero | None = None,
        noise_memory: CountOrZero = NOISE_MEMORY,
        secure: bool = False,
        insecure_seed: int | None = None,
    ) -> None:
        check_plan(plan)
        check_unit(plan.privacy_unit, "client")
        self._plan, self._roster = plan, Roster(clients)
        self._server = Server(model, server_optimizer, scheduler)
        self._lr_scale = rate_factor(plan, server_optimizer, scale_lr)
        randomness = Randomness.create(secure=secure, insecure_seed=insecure_seed)
        enrolled = len(self._roster.names)
        try:
            self._sampler = Sampler(plan, enrolled, randomness)
        except NoiseplanError:
            raise NoiseplanError(
                f"clients has {enrolled:,} names, which does not fit the plan's {plan.sampling}. List every "
                "client, connected or not, or design a plan for this many."
            ) from None
        self._min_clients = min(plan.sampling.batch_size, enrolled) if min_clients is None else min_clients
        if self._min_clients > enrolled:
            raise NoiseplanError(f"min_clients is {min_clients:,}, more than there are clients. Lower it.")
        self._noise = NoiseStream(plan, list(self._server.parameters.values()), randomness, noise_memory)
        self._rounds_done, self._timeout = 0, TIMEOUT
        self._cohort: Cohort | None = None
        self._interrupted = self._in_own_loop = False
        self._progress = Progress(plan, randomness.attempt, is_seeded=randomness.is_seeded)
        self._signal = SignalWatch(plan, _NO_SIGNAL)
        self._rate_check = soundness.RateCheck(is_an_experiment=randomness.is_seeded)
        self._file = None if checkpoint is None else CheckpointFile(checkpoint)
        if self._file:
            self._progress.travel_with(self._file.path.parent)
        saved = self._file.read() if self._file else None
        at_advice = saved.is_advised if saved else is_at_server_rate(plan, server_optimizer, scale_lr)
        self._aggregator = Aggregator(plan, model, [*self._server.parameters.values()], is_advised=at_advice)
        if self._file and saved:
            self._resume(saved, self._file)
        else:
            self._check_worthwhile(model, has_scheduler=scheduler is not None)
            self._save(0, None, torch.zeros(0))
        if self._file:
            self._progress.start_marking()

    @property
    def rounds_done(self) -> int:
        """The rounds released so far, before a restart too."""
        return self._rounds_done

    @property
    def clip(self) -> float:
        """The next round's bound on an update's norm. The certificate covers it."""
        return self._aggregator.clip

    def epsilon_spent(self, delta: float | None = None) -> float:
        """An upper bound on the epsilon of the rounds released so far, at the plan's delta by default."""
        return self._progress.epsilon(delta)

    @validated()
    def save_statement(self, folder: UserPath) -> None:
        """Writes the guarantee of the model as it is now to `privacy.json`, for `noiseplan show`."""
        statement.save_in(folder, self._progress)

    @validated("grid", "initial_arrays", "evaluate_config")
    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord | None = None,
        num_rounds: CountOrZero | None = None,
        timeout: Positive = TIMEOUT,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """Runs the plan's remaining rounds. The result holds the weights and `evaluate_fn`'s metrics alone.

        Args:
            grid: The ServerApp's.
            initial_arrays: The model's current weights, under the names that are to travel, such as PEFT's
                adapter state. By default, a model that is mostly frozen sends only its trained ones.
            num_rounds: Pause once this many of the plan's rounds are done.
            timeout: Seconds to wait for clients to connect, and for each client's reply.
            train_config: Sent to the clients, with "server-round" added.
            evaluate_config: Refused, as clients' metrics have no noise.
            evaluate_fn: Called with the rounds done and the weights, at first and after each round. It must
                read public data only.

        Raises:
            NoiseplanError: If the plan does not cover the request, or a round cannot be saved.
        """
        last = self._plan.steps if num_rounds is None else num_rounds
        if not all(hasattr(grid, name) for name in ("get_node_ids", "push_messages", "pull_messages")):
            raise NoiseplanError(f"grid must be the ServerApp's Grid, not a {type(grid).__name__}.")
        if last > self._plan.steps:
            raise NoiseplanError(
                f"num_rounds is {last:,}, and the plan certifies {self._plan.steps:,}. Leave it out, or "
                "design a plan with more rounds."
            )
        if evaluate_config is not None:
            raise NoiseplanError(
                "Evaluation on clients would release their metrics without noise. Leave evaluate_config out, "
                "and pass an evaluate_fn that reads public data."
            )
        self._timeout = timeout
        self._check_usable()
        if initial_arrays is not None:
            self._server.arrays.follow(initial_arrays)
        self.summary()
        if self._rounds_done == self._plan.steps:
            warnings.warn(
                f"All {self._plan.steps:,} rounds of this plan are already done, so nothing is trained, and "
                "the result is that run's model. A new run, with a new checkpoint, spends the budget again.",
                stacklevel=3,
            )
        result = Result()

        def publish(arrays: ArrayRecord) -> None:
            result.arrays = arrays
            if evaluate_fn and (metrics := evaluate_fn(self._rounds_done, arrays)) is not None:
                result.evaluate_metrics_serverapp[self._rounds_done] = metrics
                log(INFO, "\tServer's evaluation: %s", metrics)

        publish(self._server.arrays.record())
        with self._own_loop():
            if self._rounds_done < last:
                self._roster.wait_for(grid, self._min_clients, self._timeout)
            for number in range(self._rounds_done + 1, last + 1):
                self._check_finite()
                log(INFO, "[ROUND %s/%s]", number, self._plan.steps)
                messages = self.configure_train(number, None, train_config or ConfigRecord(), grid)
                replies = exchange(grid, messages, self._timeout, self._plan.sampling.batch_size)
                # Flower draws from `random` at each retry, so a known seed would show who was slow.
                random.seed(self._noise.randomness.stream("server", number).bytes(32))
                publish(self.aggregate_train(number, replies)[0])
        self._check_finite()
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord | None, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Addresses the round's cohort. Nobody stands in for a client that is away."""
        self._check_due(server_round)
        self._rate_check.check(self._server.optimizer, self._rounds_done)
        nodes = self._roster.connected(grid, self._timeout)
        sampled = (self._roster.names[index] for index in self._sampler.batch(self._rounds_done))
        arrays, trained = self._server.arrays.record(), self._server.arrays.trained_names()
        self._cohort = cohort = Cohort(
            group_id=str(server_round),
            clients={nodes[name]: name for name in sampled if name in nodes},
            weights={key: arrays[key].numpy().astype(float) for key in trained},
        )
        asked: dict[str, Any] = {wire.TRAINED: trained, wire.ALIASES: self._server.arrays.aliases()}
        if (weight := self._aggregator.voted_weight(self._rounds_done)) is not None:
            asked[wire.FIRST_LAYER] = list(weight.shape)
        config = ConfigRecord({**config, "server-round": server_round})
        messages = []
        for node, name in cohort.clients.items():
            # From a stream of its own, so the seed tells the client nothing of the noise or the cohort.
            seed = int(self._noise.randomness.stream(f"client {name!r}", self._rounds_done).integers(2**32))
            own = wire.naming(name, asked | {wire.SEED: seed})
            content = RecordDict({"arrays": arrays, "config": config, **own})
            messages.append(Message(content, node, MessageType.TRAIN, group_id=cohort.group_id))
        return messages

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[ArrayRecord, None]:
        """Releases the round, once, however many replies there are."""
        self._check_due(server_round)
        if self._cohort is None:
            raise NoiseplanError(f"Round {server_round} has no cohort yet. Call configure_train first.")
        plan, step = self._plan, self._rounds_done
        whole = self._cohort.clipped_sum(self._aggregator, step, replies)
        total, measured = whole.tensor_split([len(whole) - self._aggregator.measured_entries(step)])
        self._check_latest(step)
        self._cohort = None
        self._interrupted = True  # until the end, so that this noise can never meet a second sum
        deviation, size = float(plan.clip * plan.noise_multipliers[step]), plan.sampling.batch_size
        self._noise.add(step, total, deviation)
        self._noise.add_independent(step, measured, deviation)
        released = (total / -size).to(self._noise.dtype), measured / size
        self._save(step + 1, *released)
        self._apply(step + 1, *released)
        self._interrupted = False
        self._signal.observe(step, total)
        return self._server.arrays.record(), None

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """No client is asked: its metrics would have no noise."""
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        return None

    def summary(self) -> None:
        log(INFO, "%r, with %s rounds done", self._plan, self._rounds_done)
        if self._server.arrays.leaves_some_out:
            log(WARNING, "Frozen weights do not travel: clients must have their own, and not load strictly.")

    @contextmanager
    def _own_loop(self) -> Iterator[None]:
        state, self._in_own_loop = random.getstate(), True
        try:
            yield
        finally:
            random.setstate(state)
            self._in_own_loop = False

    def _check_due(self, server_round: int) -> None:
        if not self._in_own_loop:
            raise NoiseplanError(
                "In Flower's own loop, and in its wrappers, one slow or broken client can cost others their "
                "replies, and the cohort's size is logged. The certificate allows for neither. Call "
                "PlanStrategy.start(grid) itself."
            )
        check_unspent(self._plan, self._rounds_done, "rounds")
        if server_round != self._rounds_done + 1:
            raise NoiseplanError(
                f"Round {self._rounds_done + 1} is due, not round {server_round}: each runs once, in order. "
                "Call this strategy's own start(), which follows the checkpoint."
            )
        self._check_usable()

    def _check_usable(self) -> None:
        if self._interrupted:
            raise NoiseplanError(
                "This strategy was interrupted while it released a round. Build a new one on the same "
                "checkpoint."
            )

    def _check_finite(self) -> None:
        is_finite = soundness.are_finite(self._server.parameters.values())
        soundness.check_still_finite(is_finite, self._rounds_done, self._plan.steps)

    def _apply(self, rounds_done: int, release: Tensor, measured: Tensor) -> None:
        self._progress.reach(rounds_done)
        self._rounds_done = rounds_done
        gradient = self._aggregator.gradient(rounds_done - 1, release, measured)
        factors = self._aggregator.rate_factors
        self._server.step(gradient, self._lr_scale, factors, is_last=rounds_done == self._plan.steps)

    def _save(self, rounds_done: int, gradient: Tensor | None, measured: Tensor) -> None:
        if self._file is None:
            return
        progress, secrets = self._progress, dict[str, Any]()
        if rounds_done < self._plan.steps:
            secrets = {
                "clients": self._roster.names,
                "nodes": self._roster.nodes,
                "assignment": torch.tensor(self._sampler.assignment),
                "noise_history": self._noise.history_after(rounds_done),
            }
        self._file.write(
            Checkpoint(
                plan=self._plan.fingerprint,
                rounds_done=rounds_done,
                layout=self._server.layout(),
                server=self._server.state(),
                lr_scale=self._lr_scale,
                gradient=gradient,
                measured=measured,
                aggregator=self._aggregator.state(),
                is_advised=self._aggregator.is_advised,
                base=self._server.base,
                sent=self._server.arrays.keys,
                run=progress.run,
                assumed={name: list(x) for name, x in progress.attempts.items() if name != progress.run},
                is_seeded=progress.is_seeded,
                **secrets,
            )
        )

    def _resume(self, saved: Checkpoint, file: CheckpointFile) -> None:
        check_position(self._plan, saved.plan, saved.rounds_done, file.name)
        is_unfinished = saved.rounds_done < self._plan.steps
        if is_unfinished and saved.clients != self._roster.names:
            raise NoiseplanError(
                f"{file.path} was made for other clients, and a changed list would move clients into each "
                "other's turns. Resume with the names that the run started with."
            )
        for was, now in zip_longest(saved.layout, self._server.layout(), fillvalue="nothing"):
            if was != now:
                raise NoiseplanError(
                    f"{file.path} has {was} where this server has {now}. Resume with the model, optimizer "
                    "and scheduler that the run started with."
                )
        self._aggregator.restore(saved.aggregator, file.name)
        history = self._noise.history_after(0)
        entries = self._aggregator.measured_entries(saved.rounds_done - 1) if saved.rounds_done else 0
        is_fitting = (saved.noise_history.shape, saved.noise_history.dtype) == (history.shape, history.dtype)
        if (
            (is_unfinished and not is_fitting)
            or getattr(saved.gradient, "shape", None) != (history.shape[1:] if saved.rounds_done else None)
            or saved.measured.shape != (entries,)
            or not self._server.arrays.resume(saved.sent)
            or saved.server.keys() != self._server.state().keys()
        ):
            raise damaged("its parts do not fit its round", file.name)
        self._follow_run(saved)
        if is_unfinished:
            self._sampler = Sampler(self._plan, len(saved.clients), self._noise.randomness, saved.assignment)
            self._noise.restore(saved.noise_history, saved.rounds_done)
            self._roster.nodes = saved.nodes
        self._server.restore(saved.server, saved.base)
        self._lr_scale = saved.lr_scale  # it belongs with the saved rates, which may be scaled by hand
        if saved.gradient is not None:
            self._apply(saved.rounds_done, saved.gradient, saved.measured)

    def _follow_run(self, saved: Checkpoint) -> None:
        """The file is written before each release, so a run is one attempt however often it restarts."""
        progress, run = self._progress, saved.run or saved.stamp
        known = {name: Attempt(*span) for name, span in saved.assumed.items()}
        saver = run if saved.run and saved.rounds_done < self._plan.steps else None
        progress.attempts = progress.found(run, known | {run: Attempt(0, saved.rounds_done)}, saver, lag=1)
        progress.run = progress.attempt = run
        progress.is_seeded |= saved.is_seeded
        self._check_latest(saved.rounds_done)

    def _check_latest(self, rounds_done: int) -> None:
        self._progress.all_attempts()  # Reads the mark again.
        if (reached := self._progress.attempts[self._progress.run].end) > rounds_done:
            raise NoiseplanError(
                f"The checkpoint is an older copy, of round {rounds_done:,}, and its run has reached round "
                f"{reached:,}. Another server may have run it. Running those rounds again would spend more "
                "than the certificate says, so start from the latest copy."
            )

    def _check_worthwhile(self, model: nn.Module, *, has_scheduler: bool) -> None:
        """Before the first checkpoint, from which a restart would take the rates again."""
        plan, optimizer = self._plan, self._server.optimizer
        soundness.check_starting_weights(model, self._server.parameters.values())
        has_a_rate = has_scheduler or any(group.get("lr", 1) for group in optimizer.param_groups)
        if not (has_a_rate or self._progress.is_seeded):
            raise NoiseplanError(
                "The learning rate is 0, which trains nothing. Give server_optimizer a rate."
            )
        noise = plan.clip * plan.noise_multipliers[0] / plan.sampling.batch_size
        soundness.rehearse_update(optimizer, self._lr_scale, noise)
