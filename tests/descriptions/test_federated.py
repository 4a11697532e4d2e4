import copy
import json
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.data import DataLoader, TensorDataset
from typer.testing import CliRunner

import noiseplan as npl
from noiseplan.allocate.methods import METHODS
from noiseplan.allocate.response import Candidate, Noise, Paths, Settings
from noiseplan.cli.commands import app
from noiseplan.privacy.geometry import Geometry, ShapedLayer
from noiseplan.privacy.notes import undesigned
from noiseplan.simulate.adjoint import Run, noised
from noiseplan.simulate.batches import take
from noiseplan.simulate.randomness import Path
from noiseplan.simulate.rounds.local_training import LocalSchedule
from noiseplan.training.rounds.aggregator import Aggregator

ROUNDS = 4
MULTIPLIERS = np.linspace(0.3, 0.6, ROUNDS)
BUDGET = npl.Budget(epsilon=4, delta=1e-5)
SIZES = (3, 9, 1, 6, 4, 7, 2, 5, 8, 4, 6, 3)
PARTICIPATIONS = {
    "everyone": npl.FixedOrder(batch_size=6, records=6),
    "in turn": npl.FixedOrder(batch_size=4, records=12),
    "poisson": npl.Poisson(batch_size=4, records=16),
}


def clients(sizes=SIZES):
    features = torch.randn(sum(sizes), 5, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    return [TensorDataset(part, part[:, :3].argmax(1)) for part in features.split(sizes)]


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 4), nn.Tanh(), *middle, nn.Linear(4, 3)).double()


def sgd(rate, **settings):
    return lambda model: optim.SGD(model.parameters(), rate, **settings)


def adam(model):
    return optim.Adam(model.parameters(), 0.03, eps=1e-3)


def in_two_groups(model):
    groups = [{"params": model[-1].parameters(), "lr": 0.01}, {"params": model[0].parameters()}]
    return optim.AdamW(groups, 0.05, eps=1e-3)


def federated(model=None, server=None, local=None, loss=None, **settings):
    model = model or network()
    optimizer = (server or sgd(1.0))(model)
    settings = {
        "public_clients": clients(),
        "rounds": ROUNDS,
        "clip": 0.25,
        "sampling": PARTICIPATIONS["in turn"],
        "local_optimizer": (local or sgd(0.2))(model),
    } | settings
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return npl.Federated(model, loss or nn.CrossEntropyLoss(), optimizer, scheduler, **settings)


def run_for_real(task, rounds, local):
    """FedAvg by torch.optim alone, on the simulator's cohorts and batches. Also says who was clipped."""
    model, server, scheduler = copy.deepcopy((task.model, task.server_optimizer, task.scheduler))
    clipped = []
    for step in range(task.rounds):
        start = parameters_to_vector(model.parameters()).detach()
        total, (present, replies) = torch.zeros_like(start), rounds.cohort(step)
        assert len(present) == replies
        for batches in rounds.local_rows(present, step):
            own = copy.deepcopy(model)
            optimizer = local(own)
            for rows in batches:
                inputs, targets = take(rounds.clients.data.training, torch.from_numpy(rows[rows >= 0]))
                optimizer.zero_grad()
                task.loss(own(inputs), targets).backward()
                optimizer.step()
            delta = parameters_to_vector(own.parameters()).detach() - start
            clipped.append(bool(delta.norm() > task.clip))
            total += delta * min(1, task.clip / delta.norm())
        gradients = [torch.zeros_like(parameter) for parameter in model.parameters()]
        vector_to_parameters(-total / task.sampling.batch_size, gradients)
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient
        server.step()
        scheduler.step()
    return parameters_to_vector(model.parameters()).detach(), clipped


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTM(1, 2, batch_first=True), nn.Linear(2, 3)

    def forward(self, inputs):
        return self.head(self.cell(inputs.unsqueeze(2))[0][:, -1])


def tied():
    model = network(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    model[4].weight = model[2].weight
    model[0].bias.requires_grad_(False)
    return model


WEIGHTED = nn.CrossEntropyLoss(torch.tensor([1, 2, 5.0]).double())
CASES = {
    "FedAvg, whole batches": lambda: {"local": sgd(0.2), "local_steps": 2},
    "FedAvgM, epochs": lambda: {
        "server": sgd(0.5, momentum=0.9),
        "local": sgd(0.05, momentum=0.5, weight_decay=0.1),
        "local_epochs": 2,
        "local_batch_size": 4,
    },
    "FedAdam, dropouts": lambda: {"server": adam, "local": sgd(0.13), "local_batch_size": 3, "dropout": 0.4},
    "local Adam": lambda: {"local": in_two_groups, "local_steps": 3, "local_batch_size": 4, "clip": 0.5},
    "summed loss": lambda: {"local": sgd(0.1), "loss": nn.CrossEntropyLoss(reduction="sum")},
    "tied and frozen": lambda: {"model": tied(), "local": sgd(0.2), "local_steps": 2},
    "class weights": lambda: {"local": sgd(0.2), "loss": WEIGHTED, "local_batch_size": 4},
    "recurrent": lambda: {"model": (torch.manual_seed(0), Recurrent().double())[1], "local": sgd(0.6)},
    "empty rounds": lambda: {
        "local": sgd(0.2),
        "sampling": npl.Poisson(batch_size=1, records=1),
        "dropout": 0.6,
    },
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("ignore:Seems like")  # torch, of a copied scheduler
def test_the_noiseless_run_matches_torch_optim(name, simulate):
    task = federated(**CASES[name]())
    with simulate(task) as simulation:
        rounds = simulation.training
        found = Run(rounds, 1, lambda step: 0).final()[0]
    expected, clipped = run_for_real(task, rounds, CASES[name]()["local"])
    trained = torch.cat([torch.full((p.numel(),), p.requires_grad) for p in task.model.parameters()])
    assert found == pytest.approx(expected[trained], abs=1e-10)
    assert rounds.gradients.mapped == (name not in ("class weights", "recurrent"))
    if name == "empty rounds":
        assert 0 < len(clipped) < ROUNDS
    elif name.startswith("Fed"):
        assert 0 < sum(clipped) < len(clipped)


def check_slopes(simulation):
    direction, paths = np.random.default_rng(0).normal(size=ROUNDS), Paths(0, 2)
    _, slopes = simulation.slopes(Noise(MULTIPLIERS), paths)
    up, down = (
        simulation.slopes(Noise(MULTIPLIERS * np.exp(h * direction)), paths)[0] for h in (1e-6, -1e-6)
    )
    assert slopes @ direction == pytest.approx((up - down) / 2e-6, rel=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_slopes_match_finite_differences(name, simulate):
    with simulate(federated(**CASES[name]()), "tracking" if "Fed" in name else "loss") as simulation:
        check_slopes(simulation)


@pytest.mark.parametrize("piece_size", [1, 4])
def test_updates_that_never_change_have_the_right_slopes(piece_size, simulate):
    with simulate(federated(nn.Linear(5, 3).double(), loss=nn.NLLLoss()), "tracking") as simulation:
        simulation.training = replace(simulation.training, piece_size=piece_size)
        check_slopes(simulation)


@pytest.mark.parametrize("loss", [nn.MSELoss(), nn.SmoothL1Loss(), nn.BCEWithLogitsLoss(reduction="sum")])
def test_equal_clients_have_the_right_slopes_under_other_losses(loss, simulate):
    inputs = [client.tensors[0] for client in clients([4] * 12)]
    equal = [TensorDataset(values, values[:, :3].sigmoid()) for values in inputs]
    with simulate(federated(loss=loss, public_clients=equal), "tracking") as simulation:
        check_slopes(simulation)


def test_compare_takes_a_federated_model():
    study = npl.compare(federated(), BUDGET, ["linearized"], repeats=2, tune_rate=False, perturb=False)
    assert {plan.privacy_unit for plan in study.plans.values()} == {"client"}
    assert {"tracking", "loss", "accuracy"} <= {row.measure for row in study.rows}


def test_a_cohort_in_pieces_has_the_right_slopes_under_dropout_layers(simulate):
    with simulate(federated(network(nn.Dropout(0.3)), local_steps=2)) as simulation:
        simulation.training = replace(simulation.training, piece_size=3)
        check_slopes(simulation)


def test_a_tight_memory_limit_changes_no_result(simulate):
    task, results = federated(local_batch_size=4), []
    for memory in (2**31, 120_000):
        with simulate(task, memory=memory) as simulation:
            results.append(simulation.slopes(Noise(MULTIPLIERS), Paths(0, 2))[1])
    assert simulation.training.piece_size < 4
    assert results[1] == pytest.approx(results[0], rel=1e-9)


def as_recipe(task, public, sampling):
    parts = task.model, task.loss, task.server_optimizer, task.scheduler
    return npl.Recipe(*parts, public_data=public, steps=task.rounds, clip=task.clip, sampling=sampling)


@pytest.mark.parametrize("server", [sgd(0.5, momentum=0.9), adam])
def test_clients_of_one_record_and_one_step_get_the_plan_of_a_recipe(server):
    sampling, [public] = npl.FixedOrder(batch_size=30, records=60), clients([30])
    task = federated(
        server=server, local=sgd(1.0), public_clients=clients([1] * 30), sampling=sampling, clip=1.2
    )
    ours, theirs = (
        npl.design(model, BUDGET, "linearized", "tracking")
        for model in (task, as_recipe(task, public, sampling))
    )
    assert ours.noise_multipliers == pytest.approx(theirs.noise_multipliers, rel=1e-9)
    assert (ours.privacy_unit, theirs.privacy_unit) == ("client", "record")


def test_one_client_taking_one_step_matches_a_recipe(simulate):
    [public], alone = clients([1]), npl.FixedOrder(batch_size=1, records=1)
    repeated = TensorDataset(*(values.repeat_interleave(20, 0) for values in public.tensors))
    task = federated(server=adam, local=sgd(1.0), public_clients=[repeated], sampling=alone, local_steps=1)
    found = []
    for model in (task, as_recipe(task, repeated, alone)):
        with simulate(model) as simulation:
            found.append(np.column_stack(simulation.slopes(Noise(MULTIPLIERS), Paths(0, 2))))
    assert found[0] == pytest.approx(found[1], rel=1e-8)


@pytest.mark.parametrize("participation", PARTICIPATIONS)
@pytest.mark.parametrize("method", METHODS)
def test_every_method_works_under_every_participation(method, participation):
    sampling = PARTICIPATIONS[participation]
    task = federated(nn.Linear(5, 3).double(), sampling=sampling, dropout=0.1)
    design = partial(npl.design, task, BUDGET, method, options=npl.Options(paths=2))
    if (method, participation) == ("correlated", "everyone"):
        with pytest.raises(npl.NoiseplanError, match="separation"):
            design()
        return
    plan = design()
    assert 3.96 <= npl.certify(plan.noise_multipliers, sampling, 1e-5, bands=plan.bands).epsilon <= 4
    assert (plan.steps, plan.clip, plan.sampling) == (ROUNDS, 0.25, sampling)
    assert any("server is trusted" in line for line in plan.certificate.assumptions)


def test_without_public_clients_the_server_optimizer_decides():
    task = federated(public_clients=None, sampling=PARTICIPATIONS["everyone"])
    plan = npl.design(task, npl.Budget(rho=1), "linearized")
    rates = 0.9 ** np.arange(ROUNDS)
    assert plan.charges == pytest.approx(rates / rates.sum())
    assert (plan.notes.evidence, plan.privacy_unit) == ("optimizer-only", "client")


def test_a_design_repeats_changes_nothing_and_ignores_local_state():
    task = federated(network(nn.Dropout(0.2)), local=sgd(0.1, momentum=0.9), local_steps=2)
    parts = task.model, task.server_optimizer, task.scheduler, task.local_optimizer
    before, state = [str(part.state_dict()) for part in parts], torch.get_rng_state()
    first = npl.design(task, BUDGET, "linearized")
    assert [str(part.state_dict()) for part in parts] == before
    assert torch.equal(torch.get_rng_state(), state)
    for parameter in task.model.parameters():
        task.local_optimizer.state[parameter]["momentum_buffer"] = torch.ones_like(parameter)
    assert npl.design(task, BUDGET, "linearized") == first


def test_the_command_line_designs_for_clients(tmp_path, monkeypatch):
    for name in ("path", "argv"):  # Loading a script changes them.
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    script, path = tmp_path / "federated_script.py", tmp_path / "plan.json"
    script.write_text(f"import runpy\ntask = runpy.run_path({__file__!r})['federated']\n")
    arguments = ["design", f"{script}:task", "--rho", "1", "--method", "linearized", "-o", str(path)]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    shown = json.loads(CliRunner().invoke(app, ["show", str(path), "--json"]).stdout)
    assert any("unit of privacy is a client" in line for line in shown["assumptions"])


def test_few_public_clients_stand_for_a_large_cohort(simulate):
    """Identical clients, so the sum over a cohort is known: the replies times one update."""
    same = clients([4]) * 12
    queries = []
    for cohort in (1, 1_000):
        task = federated(public_clients=same, sampling=npl.FixedOrder(batch_size=cohort, records=5_000))
        with simulate(task) as simulation:
            queries.append(simulation.training.query(simulation.training.start(1), 0))
    assert queries[1] == pytest.approx(1_000 * queries[0])


@pytest.mark.parametrize(
    ("sampling", "variance"),
    [(npl.Poisson(batch_size=40, records=200), 200 * 0.15 * 0.85), (npl.AnyBatches(batch_size=40), 7.5)],
)
def test_replies_follow_the_participation_and_the_dropouts(sampling, variance, simulate):
    with simulate(federated(sampling=sampling, dropout=0.25)) as simulation:
        replies = [simulation.training.cohort(step)[1] for step in range(1_000)]
    assert (np.mean(replies), np.var(replies)) == (
        pytest.approx(30, rel=0.02),
        pytest.approx(variance, rel=0.15),
    )


def test_cohorts_in_turn_are_disjoint_and_come_back(simulate):
    with simulate(federated(sampling=npl.FixedOrder(batch_size=2, records=6))) as simulation:
        cohorts = [set(simulation.training.cohort(step)[0]) for step in range(6)]
    assert cohorts[:3] == cohorts[3:]
    assert len(set.union(*cohorts)) == 6


@pytest.mark.parametrize(("records", "batch_size"), [(7, 3), (6, 3), (2, 5), (4, None)])
def test_local_batches_are_those_of_a_data_loader(records, batch_size):
    epoch = [len(batch) for batch in DataLoader(range(records), batch_size or records)]
    rows = LocalSchedule(None, 2, batch_size).rows(10, records, np.random.default_rng(0))
    assert (rows >= 0).sum(1).tolist() == 2 * epoch
    assert np.sort(rows[rows >= 0].reshape(2, -1)).tolist() == 2 * [list(range(10, 10 + records))]
    rows = LocalSchedule(5, None, batch_size).rows(10, records, np.random.default_rng(0))
    assert (rows >= 0).sum(1).tolist() == (5 * epoch)[:5]


def numbered(count, size):
    """The first feature names the client, and the second the record."""
    pairs = torch.cartesian_prod(torch.arange(count), torch.arange(size)).double()
    parts = nn.functional.pad(pairs, (0, 3)).split(size)
    return [TensorDataset(part, torch.zeros(size, dtype=torch.long)) for part in parts]


def test_whole_clients_are_held_out_and_fill_whole_folds(simulate):
    with simulate(federated(public_clients=numbered(67, 4))) as simulation:
        data = simulation.data
    owners = [part[0][:, 0] for part in (data.training, data.objective, data.selection)]
    assert [len(part.unique()) for part in owners] == [47, 10, 10]
    assert len(torch.cat(owners).unique()) == 67
    assert all(len(owners[2][fold::10].unique()) == 1 for fold in range(10))


def test_records_are_held_out_when_clients_are_few(simulate):
    with simulate(federated(public_clients=numbered(2, 20))) as simulation:
        data, sizes = simulation.data, simulation.training.clients.sizes
    parts = [part[0] for part in (data.training, data.objective, data.selection)]
    assert ([len(part) for part in parts], len(torch.cat(parts).unique(dim=0))) == ([28, 6, 6], 40)
    assert [len(own[:, 0].unique()) for own in parts[0].split(sizes.tolist())] == [1, 1]


def test_clients_may_hold_dicts():
    class Keyed(nn.Linear):
        def forward(self, features):
            return super().forward(features)

    keyed = [[({"features": inputs}, target) for inputs, target in client] for client in clients()]
    plans = []
    for kind, public in ((Keyed, keyed), (nn.Linear, clients())):
        torch.manual_seed(0)
        plans.append(npl.design(federated(kind(5, 3).double(), public_clients=public), BUDGET, "linearized"))
    assert plans[0].noise_multipliers == pytest.approx(plans[1].noise_multipliers)


def spoiled():
    public = clients()
    public[3].tensors[0][2, 1] = torch.nan
    return public


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rounds": 0}, "rounds must be"),
        ({"rounds": None}, "rounds must be"),
        ({"rounds": 10**7}, "rounds must be .* 1,000,000"),
        ({"clip": float("nan")}, "clip must be"),
        ({"sampling": 0.1}, "sampling must be"),
        ({"dropout": 1}, "below 1"),
        ({"dropout": -0.1}, "dropout must be"),
        ({"local_steps": 1, "local_epochs": 1}, "not both"),
        ({"local_steps": 1.5}, "local_steps must be"),
        ({"local_batch_size": 0}, "local_batch_size must be"),
        ({"local_epochs": 10**4, "local_batch_size": 1}, "takes 90,000"),
        ({"local": sgd(0.0)}, "local_optimizer is zero"),
        ({"local": lambda model: optim.SGD(model[0].parameters(), 0.1)}, "different parameters"),
        ({"local": lambda model: optim.SGD(network().parameters(), 0.1)}, "different parameters"),
        ({"local": lambda model: optim.Adagrad(model.parameters())}, "Adagrad"),
        ({"server": lambda model: optim.LBFGS(model.parameters())}, "LBFGS"),
        ({"model": network(nn.BatchNorm1d(4))}, "running statistics"),
        ({"model": network(nn.BatchNorm1d(4, track_running_stats=False))}, "batch of size 1"),
        ({"model": nn.Linear(6, 3).double()}, "fails on a batch"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, "one number"),
        ({"public_clients": clients([30])[0]}, "a Dataset for each client"),
        ({"public_clients": iter(clients())}, "a Dataset for each client"),
        ({"public_clients": [DataLoader(clients([30])[0])]}, "client 0 is a DataLoader"),
        ({"public_clients": clients([30, 0])}, "client 1 has no records"),
        ({"public_clients": []}, "at least 20"),
        ({"public_clients": [list(range(30))]}, "must be a pair"),
        ({"public_clients": [*clients(), [(torch.zeros(6), 0)]]}, "cannot be stacked"),
        ({"public_clients": [*clients(), range(100_001)]}, "client 12 has 100,001"),
        ({"public_clients": spoiled()}, "Record 2 of public client 3"),
        ({"server": sgd(1e6)}, "diverges"),
    ],
)
def test_bad_input_is_refused(settings, message):
    if "model" in settings:
        settings = settings | {"public_clients": clients([1, 2] * 10), "sampling": PARTICIPATIONS["everyone"]}
    with pytest.raises(npl.NoiseplanError, match=message):
        npl.design(federated(**settings), BUDGET, "linearized")


def many(**settings):
    """Enough clients that moments stand out from the noise."""
    sampling = npl.FixedOrder(batch_size=50, records=200)
    return federated(**{"sampling": sampling, "rounds": 12, "public_clients": None} | settings)


def off_centre(count=200):
    noise = torch.randn(count, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return 2 + noise * torch.tensor([1.5, 1, 1, 1, 1])


@pytest.mark.parametrize("source", ["public_inputs", "public_clients"])
def test_public_inputs_give_the_first_layer_its_directions_and_later_layers_are_measured(source):
    inputs = off_centre()
    labelled = [TensorDataset(part, part[:, :3].argmax(1)) for part in inputs.split(10)]
    task = many(**{source: inputs if source == "public_inputs" else labelled})
    first, second = task._problem().whitenable(0, npl.Options())
    rows = nn.functional.normalize(nn.functional.pad(inputs, (0, 1), value=1))
    values, vectors = torch.linalg.eigh(rows.T @ rows / len(rows))
    assert len(first.known) > 2
    assert not second.known
    for direction, value, vector in zip(first.known, values.flip(0), vectors.T.flip(0), strict=False):
        assert direction.strength == pytest.approx(float(value), rel=1e-3)
        assert abs(np.dot(direction.vector, vector.numpy())) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("width", [256, 257])
def test_public_inputs_leave_a_wide_layer_to_be_measured(width):
    task = many(model=nn.Linear(width, 3), public_inputs=torch.rand(64, width))
    (layer,) = task._problem().whitenable(0, npl.Options())
    assert len(layer.known) == (4 if width == 256 else 0)


def test_auto_measures_the_layers_that_public_inputs_do_not_cover():
    blind, informed = (npl.design(many(public_inputs=x), BUDGET).geometry for x in (None, off_centre()))
    assert [layer.probes for layer in blind.layers] == [6, 5]
    assert [layer.probes for layer in informed.layers] == [0, 5]
    assert (blind.damping, informed.damping) == (1, 0.5)  # One direction holds three quarters of the moment.
    assert npl.design(many(), BUDGET, options=npl.Options(geometry=False)).geometry is None


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        (off_centre(5), "at least 20"),
        (off_centre()[:, :3], "fails on a batch"),
        (off_centre() / 0, "infinity"),
    ],
)
def test_bad_public_inputs_are_refused(inputs, words):
    with pytest.raises(npl.NoiseplanError, match=words):
        npl.design(many(public_inputs=inputs), BUDGET)


def test_with_no_clip_the_plan_follows_a_quantile_and_advises_a_rate_whatever_rate_it_is_given(tmp_path):
    plan, other = (npl.design(many(clip=None, server=sgd(rate)), BUDGET) for rate in (1.0, 1e3))
    assert plan.clip_quantile == 0.2
    assert plan.learning_rate == other.learning_rate > 0
    assert 'PlanStrategy(..., scale_lr="advised")' in plan.notes.verdict
    assert plan.epsilon == npl.design(many(), BUDGET).epsilon
    plan.save(tmp_path / "plan.json")
    assert npl.Plan.load(tmp_path / "plan.json") == plan
    assert plan.recalibrated(npl.FixedOrder(batch_size=25, records=200)).clip_quantile == 0.2
    assert "0.2 quantile" in " ".join(
        CliRunner().invoke(app, ["show", str(tmp_path / "plan.json")]).output.split()
    )


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({}, "Leave the clip out"),
        ({"clip": None, "loss": nn.MSELoss()}, "measured on classifiers"),
        ({"clip": None, "model": Recurrent().double()}, "not on LSTM"),
    ],
)
def test_no_rate_is_advised_beyond_the_evidence(settings, words):
    plan = npl.design(many(**settings), BUDGET)
    assert plan.learning_rate is None
    assert words in plan.notes.verdict


def test_the_advised_rate_is_lower_for_wide_inputs_and_is_called_a_guess():
    narrow, wide = (npl.design(many(model=nn.Linear(width, 3), clip=None), BUDGET) for width in (200, 800))
    assert wide.learning_rate / narrow.learning_rate == pytest.approx(4 ** -(0.2 + 0.75), rel=0.01)
    assert ["rough guess" in plan.notes.verdict for plan in (narrow, wide)] == [False, True]


@pytest.mark.parametrize("piece_size", [1, 4, 6])
def test_a_simulated_round_clips_at_its_cohorts_quantile(piece_size):
    task = federated(clip=None, local_steps=2, sampling=PARTICIPATIONS["everyone"])
    with task._problem().simulate("loss", 0, npl.Options(), lambda effort: None) as simulation:
        rounds, state = replace(simulation.training, piece_size=piece_size), simulation.training.start(1)
        rows, point = rounds.local_rows(rounds.cohort(0)[0], 0), rounds.parameters(state)
        deltas = rounds.optimizer.deltas(rounds.gradients, point, rounds.clients.data.training, rows)[
            0
        ].numpy()
        noise = torch.ones_like(point)
        moved = rounds.parameters(rounds.update(state, noised(rounds.query(state, 0), noise), 0)) - point
    norms = np.linalg.norm(deltas, axis=1, keepdims=True)
    clip = np.quantile(norms, 0.2)
    np.testing.assert_allclose(moved[0], ((deltas * np.minimum(1, clip / norms)).sum(0) - clip) / 6)


@pytest.mark.parametrize("clip", [0.25, None])
def test_a_simulated_geometry_does_what_the_server_does(clip):
    layers = [ShapedLayer(place=0, name="0", width=6, probes=6)]
    geometry = Geometry(layers=layers, shares=[0.3] * 2, refreshes=[1, 2], damping=1, decay=1)
    if clip is None:  # A geometry that never learns leaves the moving clip's run as it is.
        geometry = geometry.model_copy(update={"shares": (), "refreshes": ()})
    task, silence = federated(clip=clip, sampling=PARTICIPATIONS["everyone"]), Noise(np.zeros(ROUNDS))
    with task._problem().simulate("loss", 0, npl.Options(), lambda effort: None) as simulation:
        run = simulation._run([Candidate(silence, settings=Settings(1.0, geometry))], [(0, Path(0, 0))])
        found, rounds = run.final(), run.dynamics
        if clip is None:
            torch.testing.assert_close(found, Run(rounds, 1, lambda step: 0).final())
            return
        settings = {"sampling": task.sampling, "clip": clip, "geometry": geometry, "notes": undesigned("")}
        plan = npl.Plan([1e-4] * ROUNDS, budget=npl.Budget(rho=1e9), **settings)
        aggregator = Aggregator(plan, task.model, list(task.model.parameters()), is_advised=False)
        point = rounds.parameters(rounds.start(1))
        for step in range(ROUNDS):
            rows = rounds.local_rows(rounds.cohort(step)[0], step)
            deltas = rounds.optimizer.deltas(rounds.gradients, point, rounds.clients.data.training, rows)[0]
            total = aggregator.clipped_sum(step, deltas, deltas[:, 0]) / 6
            point = point + 0.9**step * aggregator.gradient(step, *total.tensor_split([point.shape[1]]))
    torch.testing.assert_close(found, point, atol=1e-5, rtol=0)


@pytest.mark.parametrize("method", ["auto", "linearized", "pb-amd"])
def test_a_design_with_public_clients_needs_no_clip(method):
    plan = npl.design(federated(clip=None, dropout=0.5), BUDGET, method, options=npl.Options(paths=2))
    assert (plan.clip_quantile, plan.notes.evidence) == (0.2, "public-data")
