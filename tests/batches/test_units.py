"""Several rows to one unit of privacy, against a loop over single units and in the neighbour test."""

import json
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import Subset, TensorDataset, default_collate

import noiseplan as npl
from noiseplan.advice.tuning.trials import Trial
from noiseplan.errors import NoiseplanError
from noiseplan.integrations.opacus import Units, make_private
from noiseplan.training.batches.cursor import Ticket

from ..support import neighbours
from ..support.geometries import whole_releases
from ..support.loops import Composed, named_plan, noise_only, numbered, observe, release
from ..support.neighbours import RECORDS, TASKS, UNEVEN_TASKS, distances, holds, neighbour_plan, shaped_plan
from ..support.plans import plan_of

USERS = 18
IDS = np.random.default_rng(0).permutation(np.repeat(np.arange(USERS), np.arange(USERS) % 5 + 1))


def network():
    def forward(model, tokens):
        words = model.words(tokens) * model.gate(model.words(tokens))
        return model.head(model.norm(model.mix(words.mT).mean(2)))

    torch.manual_seed(0)
    layers = {"words": nn.Embedding(30, 12), "gate": nn.PReLU(), "mix": nn.Conv1d(12, 40, 2)}
    return Composed(forward, **layers, norm=nn.LayerNorm(40), head=nn.Linear(40, 30)).double()


def noisy_sums(plan, units, weight=1.0, **options):
    """Each step's release at a rate of zero, and the numbers of the records in each of its parts."""
    model = network()
    model, optimizer, loader = make_private(
        plan, model, torch.optim.SGD(model.parameters(), 0.0), units, insecure_seed=0, **options
    )
    sums, parts = [], [[]]
    for tokens, labels, numbers in loader:
        optimizer.zero_grad()
        (cross_entropy(model(tokens), labels) * weight).backward()
        optimizer.step()
        parts[-1].append(numbers.tolist())
        if optimizer.updated:
            sums.append(release(model, plan))
            parts.append([])
    return np.array(sums), parts[:-1]


def labelled(count):
    stream = torch.Generator().manual_seed(0)
    tokens = torch.randint(30, (count, 4), generator=stream)
    return TensorDataset(tokens[:, :3], tokens[:, 3], torch.arange(count))


@pytest.mark.parametrize(
    ("name", "options", "copies"),
    [
        ("poisson", {}, 2),
        ("fixed-correlated", {"clipping": "ghost"}, 1),
        ("any", {"clipping": "ghost", "max_physical_batch_size": 13}, 2),
    ],
)
def test_a_step_sums_each_users_clipped_mean_gradient(name, options, copies):
    plan, records, model = named_plan(name, 4, privacy_unit="user", clip=7.0), labelled(len(IDS)), network()
    units = Units(records, IDS, max_records=3, copies=copies)
    (sums, steps), (noises, _) = (noisy_sums(plan, units, weight, **options) for weight in (1.0, 0.0))
    norms = []
    for total, parts in zip(sums - noises, steps, strict=True):
        rows, expected = np.concatenate(parts).astype(int), np.zeros_like(total)
        for user in set(IDS[rows]):
            own = rows[IDS[rows] == user]
            assert list(Counter(own).values()) == [copies] * min(3, (user == IDS).sum())
            tokens, labels, _ = records[own]
            parts_of_gradient = torch.autograd.grad(cross_entropy(model(tokens), labels), model.parameters())
            gradient = torch.cat([part.flatten() for part in parts_of_gradient]).numpy()
            norms.append(np.linalg.norm(gradient))
            expected += gradient * min(1, plan.clip / norms[-1])
        assert np.abs(total - expected).max() < 1e-9
        assert max(map(len, parts)) <= options.get("max_physical_batch_size", 1000)
    assert min(norms) < plan.clip < max(norms)


def test_copies_are_augmented_apart_and_clipped_as_one_record():
    class Jittered:
        def __len__(self):
            return USERS

        def __getitem__(self, index):
            return torch.randn(3, dtype=torch.float64)

    plan, sums = named_plan("any", 1), []
    for weight in (0.0, 100.0):
        model, units = nn.Linear(3, 1, bias=False).double(), Units(Jittered(), copies=5)
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        model, optimizer, loader = make_private(plan, model, optimizer, units, insecure_seed=0)
        for batch in loader:
            (model(batch) * weight).mean().backward()
            optimizer.step()
        sums.append(release(model, plan))
    means = batch.view(4, 5, 3).mean(1)
    assert len(batch.unique(dim=0)) == 20
    assert sums[1] - sums[0] == pytest.approx(plan.clip * nn.functional.normalize(means).sum(0).numpy())


def rows_read(ids, steps=40, **options):
    plan = plan_of(npl.FixedOrder(batch_size=3, records=3), steps, sigma=50.0, privacy_unit="user")
    units = Units(numbered(len(ids)), ids, max_records=2)
    return observe(plan, *noise_only(plan, 1, dataset=units, **options))[1]


def test_a_users_records_are_drawn_afresh_in_secret_and_whatever_the_others_hold():
    def of_first(batches):
        return [sorted(row for row in batch if row < 5) for batch in batches]

    drawn = of_first(rows_read(["m"] * 5 + ["a", "z"], insecure_seed=0))
    assert len({tuple(rows) for rows in drawn}) > 7  # of 10 pairs
    larger = ["m"] * 5 + ["a"] * 9 + ["z"] * 4
    assert of_first(rows_read(larger, insecure_seed=0, max_physical_batch_size=1)) == drawn
    assert rows_read(larger, 5) != rows_read(larger, 5)


def user_releases(plan, task, index, record, **options):
    """The crowd has one or two records each. The odd user has seven, of which four are read."""
    own = [record] * (7 if record is task.odd else 1)
    owned = [own if user == index and record else [task.crowd] * (1 + user % 2) for user in range(RECORDS)]
    ids = [user for user, records in enumerate(owned) for _ in records]
    rows = [row for records in owned for row in records]
    dataset = TensorDataset(*(torch.tensor(field) for field in zip(*rows, strict=True)))
    with whole_releases(plan) if plan.geometry else nullcontext() as shaped:
        seen = neighbours.releases(
            plan, task, index, record, dataset=Units(dataset, ids, max_records=4), **options
        )
    return np.array([np.concatenate(parts) for parts in shaped]) if shaped else seen


@pytest.mark.parametrize(
    ("sampling", "options"),
    [
        ("any", {"clipping": "per-layer"}),
        ("fixed", {"clipping": "ghost"}),
        ("poisson", {"clipping": "ghost", "precision": "autocast-float16"}),
        ("poisson-correlated", {"max_physical_batch_size": 128}),
    ],
)
def test_neighbours_that_differ_in_one_user(sampling, options):
    for name, task in (TASKS | UNEVEN_TASKS).items():
        plan = neighbour_plan(sampling, privacy_unit="user")
        if name in ("class-weights", *UNEVEN_TASKS):
            plan = shaped_plan(sampling, task, privacy_unit="user")
        used, unused = distances(plan, task, user_releases, **options)
        assert holds(plan, used, unused, 2e-3), name
        assert used.min() > 0.4, name


@pytest.mark.parametrize("make_plan", [lambda name, _, **unit: neighbour_plan(name, **unit), shaped_plan])
def test_the_bound_is_reached_and_rows_that_are_clipped_apart_are_caught(make_plan, monkeypatch):
    task = TASKS["ignored-labels"]
    plan = make_plan("poisson", task, privacy_unit="user")
    assert distances(plan, task, user_releases)[0] == pytest.approx(1, abs=2e-3)
    monkeypatch.setattr(Ticket, "sizes", property(lambda ticket: (1,) * max(1, ticket.rows)))
    assert distances(plan, task, user_releases)[0] == pytest.approx(4, abs=1e-2)


def test_a_users_count_of_rows_scales_no_one_when_the_plan_took_a_mean_for_a_sum():
    plan = neighbour_plan("fixed", loss_reduction="sum", privacy_unit="user")
    assert distances(plan, TASKS["ignored-labels"], user_releases)[0] == pytest.approx(1, abs=1e-3)


def test_a_nan_drops_its_own_user_and_no_other():
    plan, task = neighbour_plan("poisson", privacy_unit="user"), TASKS["ignored-labels"]
    used, unused = distances(plan, replace(task, odd=([float("nan")], 1)), user_releases)
    assert used.max() < 1e-4
    assert not unused.any()


def test_a_limit_that_is_set_later_counts_rows_too():
    *_, loader = noise_only(named_plan("any"), 1, dataset=Units(numbered(USERS), copies=3))
    loader.split_above(7)
    assert len(next(iter(loader))[1]) == 6


def test_a_resumed_run_needs_the_same_users():
    def start(ids):
        return noise_only(plan, 1, dataset=Units(numbered(len(IDS)), ids, max_records=3))

    plan = named_plan("poisson-correlated", privacy_unit="user")
    observe(plan, *(first := start(IDS)), until=4)
    (second := start(torch.tensor(IDS)))[1].load_state_dict(first[1].state_dict())
    assert len(observe(plan, *second)[0]) == 5
    with pytest.raises(NoiseplanError, match="other records"):
        start(IDS[::-1])[1].load_state_dict(first[1].state_dict())


def test_tuning_scores_each_user_once(make_recipe):
    recipe, sizes = make_recipe(public_data=None, steps=1, privacy_unit="user"), np.bincount(IDS)
    records = TensorDataset(torch.zeros(len(IDS), 5).double(), torch.zeros(len(IDS)).long())
    quiet = {"sigma": 1e-3, "budget": npl.Budget(rho=1e7), "privacy_unit": "user", "learning_rate": 0.1}
    plan = plan_of(npl.FixedOrder(batch_size=USERS, records=USERS), 1, clip=0.5, **quiet)
    trial = Trial(recipe, plan, Units(records, IDS, max_records=5), lambda outputs, _: len(outputs) / 5, {})
    assert trial.run(plan) == pytest.approx(sizes.mean() / 5, abs=1e-3)


@pytest.mark.filterwarnings("ignore:The recipe's learning rate")
def test_the_plan_its_file_and_its_certificate_name_the_user(make_recipe, tmp_path):
    budget, recipe = npl.Budget(rho=1), make_recipe(public_data=None)
    plain, plan = (npl.design(replace(recipe, privacy_unit=unit), budget) for unit in ("record", "user"))
    plan.save(tmp_path / "plan.json")
    assert npl.Plan.load(tmp_path / "plan.json") == plan
    replace(plan, geometry=None, learning_rate=None).save(tmp_path / "bare.json")
    saved = json.loads((tmp_path / "bare.json").read_text())
    assert (saved["version"], npl.Plan.load(tmp_path / "bare.json").privacy_unit) == (2, "user")
    assert (plan.rho, plan.fingerprint == plain.fingerprint) == (plain.rho, False)
    stated = " ".join(plan.certificate.assumptions)
    assert "The unit of privacy is a user" in stated
    assert "cohort" not in stated
    with pytest.raises(NoiseplanError, match="a record and some a user"):
        npl.compose([plan, plain])
    simulated = npl.design(make_recipe(privacy_unit="user", steps=2), budget, "uniform")
    assert "stood in for one user" in simulated.notes.verdict
    with pytest.raises(NoiseplanError, match="plain records as public_data"):
        make_recipe(public_data=Units(numbered(30), copies=2))
    with pytest.raises(NoiseplanError, match='"record" or "user"'):
        make_recipe(privacy_unit="client")


@pytest.mark.parametrize(
    ("unit", "dataset", "message"),
    [
        ("user", numbered(USERS), "Say whose each record is"),
        ("user", Units(numbered(USERS), copies=2), "Say whose each record is"),
        ("user", Subset(Units(numbered(USERS), range(USERS), max_records=1), range(USERS)), "Say whose"),
        ("record", Units(numbered(len(IDS)), IDS, max_records=2), 'privacy_unit="user"'),
        ("user", Units(numbered(USERS), IDS[:USERS] % 2, max_records=2), "has 2 users"),
    ],
)
def test_a_plan_for_another_unit_is_refused(unit, dataset, message):
    with pytest.raises(NoiseplanError, match=message):
        noise_only(named_plan("fixed", privacy_unit=unit), 1, dataset=dataset)


@pytest.mark.parametrize(
    "ids", [[5, 2, 5], np.array(["b", "a", "b"]), list(torch.tensor([5, 2, 5])), iter("bab")]
)
def test_ids_of_any_usual_kind(ids):
    assert list(Units([0, 1, 2], ids, max_records=9)) == [[1], [0, 2]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ids": [1, 2]}, "one id for each record"),
        ({"ids": [1, "1", 2]}, "int and str"),
        ({"ids": [1, None, 2]}, "NoneType"),
        ({"ids": np.array([1, np.nan, np.nan])}, "float"),
        ({"ids": ["a", "", "b"]}, "an empty string"),
        ({"ids": torch.zeros(3, 1, dtype=torch.int64)}, "list"),
        ({"ids": "uid"}, "List the user"),
        ({"ids": torch.tensor(3)}, "List the user"),
        ({"ids": None}, "go together"),
        ({"max_records": None}, "go together"),
        ({"max_records": 0}, "max_records"),
        ({"copies": 1.5}, "copies"),
        ({"dataset": iter([0, 1, 2])}, "length and indices"),
        ({"dataset": Units([0, 1, 2])}, "both ids and copies"),
    ],
)
def test_bad_units(options, message):
    with pytest.raises(NoiseplanError, match=message):
        Units(**{"dataset": [0, 1, 2], "ids": [1, 1, 2], "max_records": 2} | options)


def sorted_in_the_collator(records):
    return default_collate(sorted(records, key=lambda record: -record[0].abs().sum()))


def sorted_in_the_loop(model, x, y):
    order = x.abs().sum(1).argsort(descending=True, stable=True)
    return cross_entropy(model(x[order]), y[order])


def with_fields_of_no_record(records):
    rows = len(records)
    x, y = default_collate(records)
    return x, y, torch.arange(rows), torch.eye(rows), torch.randint(2, (rows,))


def pairs_of_rows(collate=None, loss=lambda model, x, y: cross_entropy(model(x), y)):
    """Each user has two."""
    x = torch.arange(36.0, 0, -1).div(1000).add(30)[:, None].repeat(1, 2)
    x[1] = 1
    users = Units(TensorDataset(x, torch.arange(36) % 2), torch.arange(36) // 2, max_records=2)
    torch.manual_seed(0)
    plan, model = named_plan("fixed", privacy_unit="user"), nn.Linear(2, 2)
    model, optimizer, loader = make_private(
        plan, model, torch.optim.SGD(model.parameters(), 0.0), users, collate_fn=collate, insecure_seed=0
    )
    for x, y, *_ in loader:
        loss(model, x, y).backward()
        optimizer.step()
    return release(model, plan)


def test_a_loop_that_moves_rows_out_of_their_users_places_is_refused():
    with pytest.raises(NoiseplanError, match="`argsort`"):
        pairs_of_rows(loss=sorted_in_the_loop)


def test_a_collator_sorts_only_within_a_user():
    assert pairs_of_rows(sorted_in_the_collator) == pytest.approx(pairs_of_rows(), abs=1e-5)


def test_fields_of_no_record_change_nothing():
    assert pairs_of_rows(with_fields_of_no_record) == pytest.approx(pairs_of_rows(), abs=1e-5)
