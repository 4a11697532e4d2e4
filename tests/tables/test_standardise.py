import math
from dataclasses import replace

import pytest
import torch
from dp_accounting.pld import PLDAccountant
from torch import nn
from torch.utils.data import TensorDataset

import noiseplan as npl
from noiseplan.integrations.opacus import Units
from noiseplan.tables.records import Table

BUDGET = npl.Budget(epsilon=3, delta=1e-5)
RAW = torch.tensor([2000, 0.0]) + torch.tensor([5, 1e5]) * torch.randn(1000, 2, generator=torch.Generator())
DATA = TensorDataset(RAW, 50 + RAW[:, 1:] / 1e4)


def recipe(model=None, kind=npl.FixedOrder, **settings):
    model = model or nn.Linear(2, 1)
    settings = {"steps": 2, "clip": 1, "sampling": kind(batch_size=500, records=1000)} | settings
    return npl.Recipe(model, nn.MSELoss(), torch.optim.SGD(model.parameters(), 1.0), **settings)


def test_the_plan_carries_the_measuring_through_its_file_and_the_ledger(tmp_path):
    first, second = (npl.standardise(recipe(kind=npl.Poisson), BUDGET, DATA) for _ in range(2))
    assert first.means != second.means  # The noise is fresh.
    first.plan.save(tmp_path / "plan.json")
    plan = npl.Plan.load(tmp_path / "plan.json")
    alone = npl.certify(plan.noise_multipliers, plan.sampling, 1e-5, bands=plan.bands).epsilon
    assert alone < 2.95 < plan.epsilon <= 3
    assert PLDAccountant().compose(plan.dp_event()).get_epsilon(1e-5) == pytest.approx(plan.epsilon, rel=3e-3)
    assert npl.compose([plan, second.plan]).epsilon > npl.compose([plan, plan]).epsilon
    assert (plan.certificate.adjacency, "noiseplan.standardise" in plan.notes.verdict) == (
        "add-remove",
        False,
    )


def test_a_folder_gives_the_same_result_again_and_refuses_another_request(tmp_path):
    first = npl.standardise(recipe(), npl.Budget(rho=0.5), DATA, folder=tmp_path)
    again = npl.standardise(recipe(), npl.Budget(rho=0.5), DATA, folder=tmp_path)
    assert (again.means, again.plan, again.plan.rho) == (first.means, first.plan, pytest.approx(0.5))
    with pytest.raises(npl.NoiseplanError, match="another budget"):
        npl.standardise(recipe(), BUDGET, DATA, folder=tmp_path)
    with pytest.raises(npl.NoiseplanError, match="another number of steps"):
        npl.standardise(recipe(steps=4), npl.Budget(rho=0.5), DATA, folder=tmp_path)
    with pytest.raises(npl.NoiseplanError, match="another list of earlier runs"):
        npl.standardise(
            recipe(),
            npl.Budget(rho=0.5, spent=[npl.certify([9], first.plan.sampling)]),
            DATA,
            folder=tmp_path,
        )
    (tmp_path / "columns.json").unlink()
    with pytest.raises(npl.NoiseplanError, match=r"no columns\.json"):
        npl.standardise(recipe(), npl.Budget(rho=0.5), DATA, folder=tmp_path)
    first.fold()
    with pytest.raises(npl.NoiseplanError, match="raw values already"):
        first.fold()


def test_one_records_type_does_not_round_the_others():
    rows = [([1_700_000_001 + number], 0) for number in range(5)]
    alone, joined = (torch.cat([*Table(each, (1, 0)).unit_rows()]) for each in (rows, [*rows, ([0.5], 0)]))
    assert alone.equal(joined[:5])
    assert alone[0] == 1_700_000_001


def test_a_user_counts_as_one_row():
    users = Units(DATA, [number // 4 for number in range(1000)], max_records=3)
    assert torch.cat([*Table(users, (2, 0)).unit_rows()]).equal(RAW[::4].double())
    sampling = npl.FixedOrder(batch_size=125, records=250)
    found = npl.standardise(recipe(sampling=sampling, privacy_unit="user"), npl.Budget(rho=9), users)
    assert (len(found.dataset), len(found.dataset[0]), found.plan.earlier[0].privacy_unit) == (250, 3, "user")
    assert found.dataset[0][0][0].abs().max() < 6
    with pytest.raises(npl.NoiseplanError, match="protects each record"):
        npl.standardise(recipe(sampling=sampling), npl.Budget(rho=9), users)


def with_gap(side):
    parts = [part.clone() for part in DATA.tensors]
    parts[side][700, -1] = math.nan
    return tuple(parts)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dataset": with_gap(0)}, "Input column 1 has a missing value"),
        ({"dataset": with_gap(1), "missing": "mean"}, "A target is missing"),
        ({"dataset": (RAW, RAW[:9])}, "differ in length"),
        ({"dataset": (RAW.numpy().astype(str), RAW)}, "not numbers"),
        ({"dataset": [*list(DATA)[1:], (torch.zeros(3), torch.zeros(1))]}, "differ in shape"),
        ({"dataset": list(DATA)[:300]}, "has 300 records"),
        ({"dataset": [{"x": 1}] * 1000}, "nothing to standardise"),
        ({"budget": npl.Budget(rho=1e-4)}, "too few"),
        ({"recipe": recipe(nn.Sequential(nn.LayerNorm(2), nn.Linear(2, 1)))}, "inputs cannot be"),
        ({"recipe": recipe(nn.Sequential(nn.Linear(2, 1), nn.Softplus()))}, "targets cannot be"),
        ({"recipe": recipe(public_data=DATA)}, "public records"),
        ({"recipe": replace(recipe(), sampling=npl.AnyBatches(batch_size=5))}, "count of the records"),
    ],
)
def test_what_cannot_be_standardised_is_refused_before_anything_is_spent(changes, message, tmp_path):
    with pytest.raises(npl.NoiseplanError, match=message):
        npl.standardise(**{"recipe": recipe(), "budget": BUDGET, "dataset": DATA} | changes, folder=tmp_path)
    assert not [*tmp_path.glob("*.json")]
