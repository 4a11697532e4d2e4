"""Which geometry `auto` chooses, and that its rule agrees with what a run can really see."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import noiseplan as npl
from noiseplan.geometry.rule import MOST_ENTRIES, PROBES, GeometryRule, Whitenable
from noiseplan.geometry.whitener import Whitener
from noiseplan.integrations.opacus import make_private
from noiseplan.privacy.geometry import Direction

RULE, BUDGET = GeometryRule(), npl.Budget(rho=0.5)


def layers(*widths):
    return [Whitenable(str(place), width) for place, width in enumerate(widths)]


def shaped_widths(widths, multiplier=1.0, batch_size=500, steps=200):
    geometry = RULE.choose(layers(*widths), np.full(steps, multiplier), batch_size)
    return [layer.width for layer in geometry.layers] if geometry else []


def test_more_noise_drops_the_widest_layers_first_and_then_all():
    found = [shaped_widths([900, 20, 1, 200], multiplier) for multiplier in (1.0, 15.0, 33.0, 200.0)]
    assert found == [[900, 20, 200], [20, 200], [20], []]


def test_a_small_noisy_run_still_measures_its_mean_input():
    assert shaped_widths([65], 5.2, 110, 50) == [65]


def test_a_single_step_has_no_use_for_moments():
    assert shaped_widths([20], steps=1) == []
    assert shaped_widths([20], steps=2) == [20]


def test_the_widest_layer_that_is_chosen_shows_a_direction_just_above_the_faintest():
    multipliers, generator = np.full(100, 20.0), torch.Generator().manual_seed(0)
    width = max(width for width in range(10, 1_000, 10) if RULE.choose(layers(width), multipliers, 500))
    geometry = RULE.choose(layers(width), multipliers, 500)

    def alignment(strength):
        whitener = Whitener.start(geometry.layers[0], 1.0, 1, torch.zeros(0))
        for step in range(len(geometry.shares)):
            deviation = multipliers[step] / geometry.moment_scale(step) / 500
            moment = deviation * torch.randn(1, width, width, generator=generator)
            moment[0, 0, 0] += strength
            whitener = whitener.told(moment, deviation, geometry.decay)
        return float(whitener.refreshed(1.0).directions[0, 0].square().sum())

    assert alignment(RULE.faintest) > 0.5
    assert alignment(RULE.faintest / 4) < 0.1


@pytest.mark.parametrize("seed", range(20))
def test_any_choice_fits_in_memory_and_is_refreshed_when_its_moments_end(seed):
    random = np.random.default_rng(seed)
    widths = (2 ** random.uniform(1, 16, random.integers(1, 300))).astype(int).tolist()
    steps = int(random.integers(2, 5_000))
    geometry = RULE.choose(layers(*widths), random.uniform(0.5, 1, steps), 10**6)
    assert 0 < geometry.entries <= MOST_ENTRIES
    assert all(layer.probes in (layer.width, PROBES) for layer in geometry.layers)
    assert all(widths[layer.place] == layer.width for layer in geometry.layers)
    assert geometry.refreshes[-1] == len(geometry.shares) < steps


def test_a_public_direction_changes_no_measurement_and_serves_where_none_is_possible():
    known = (Direction(strength=0.9, vector=(1.0, 0.0, 0.0)),)
    loud, quiet = (RULE.choose([Whitenable("0", 3, known)], np.full(50, each), 10) for each in (99.0, 0.01))
    assert (loud.shares, loud.layers[0].probes, loud.layers[0].known) == ((), 0, known)
    assert (quiet.layers[0].probes, quiet.layers[0].known) == (3, known)


def offset_records(count, seed):
    """One input direction, shared by all records, is far stronger than those that tell the classes apart."""
    features = torch.randn(count, 20, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(features + 8, (features[:, :3] - features[:, 3:6]).argmax(1))


def offset_recipe(**settings):
    torch.manual_seed(0)
    model = nn.Linear(20, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    sampling = npl.FixedOrder(batch_size=200, records=2_000)
    settings = {"steps": 30, "clip": 1.0, "sampling": sampling} | settings
    return npl.Recipe(model, nn.CrossEntropyLoss(), optimizer, **settings)


def accuracy_under(plan):
    recipe, (inputs, labels) = offset_recipe(), offset_records(1_000, 2).tensors
    private = offset_records(2_000, 1)
    model, optimizer, loader = make_private(plan, recipe.model, recipe.optimizer, private, insecure_seed=0)
    for batch, targets in loader:
        optimizer.zero_grad()
        recipe.loss(model(batch), targets).backward()
        optimizer.step()
    return float((model(inputs).argmax(1) == labels).float().mean())


@pytest.mark.parametrize(
    "public",
    [
        {},
        {"public_inputs": offset_records(100, 0).tensors[0]},
        {"public_data": offset_records(100, 0)},
        {"public_data": offset_records(3_000, 0)},
    ],
    ids=["nothing", "inputs", "too few records to be sure", "records"],
)
def test_auto_finds_the_gain_where_one_direction_hogs_the_clip(public):
    plan = npl.design(offset_recipe(**public), BUDGET, options=npl.Options(paths=2))
    plain = npl.design(offset_recipe(), BUDGET, options=npl.Options(geometry=False))
    assert "geometry" in plan.notes.verdict
    assert plain.geometry is None
    assert (plan.notes.gain is not None) == (len(public.get("public_data", ())) > 100)
    assert bool(plan.geometry.layers[0].known) == bool(public)
    assert accuracy_under(plan) > accuracy_under(plain) + 0.1


@pytest.mark.parametrize("is_labelled", [False, True])
def test_public_data_that_shows_nothing_clear_leaves_the_plan_as_it_was(is_labelled):
    """Several directions are strong, none dominates, and the labels cannot be learned."""
    torch.manual_seed(0)
    inputs, labels = torch.randn(100, 20) * torch.linspace(0.1, 2, 20) ** 2, torch.randint(3, (100,))
    public = {"public_data": TensorDataset(inputs, labels)} if is_labelled else {"public_inputs": inputs}
    blind, plan = (npl.design(offset_recipe(steps=12, **each), BUDGET) for each in ({}, public))
    assert blind.geometry
    assert (plan.fingerprint, plan.lr_scale) == (blind.fingerprint, blind.lr_scale)


def test_a_geometry_leaves_the_noise_and_the_certificate_as_they_were():
    plan, plain = (
        npl.design(offset_recipe(), BUDGET, options=npl.Options(geometry=x)) for x in (True, False)
    )
    assert plan.certificate == plain.certificate
    np.testing.assert_array_equal(plan.noise_multipliers, plain.noise_multipliers)
    assert plan.fingerprint != plain.fingerprint


@pytest.mark.parametrize(
    "design",
    [
        lambda: npl.design(offset_recipe(), BUDGET, "correlated"),
        lambda: npl.design(offset_recipe(), BUDGET, "uniform"),
        lambda: npl.design(offset_recipe(), BUDGET, objective="tracking"),
        lambda: npl.design([offset_recipe(), offset_recipe()], BUDGET),
        lambda: npl.design(offset_recipe(sampling=npl.FixedOrder(batch_size=4, records=40)), BUDGET),
    ],
    ids=["correlated", "uniform", "tracking", "a list", "too few records"],
)
def test_where_there_is_no_geometry(design):
    assert design().geometry is None


def test_the_switch_is_true_or_false():
    with pytest.raises(npl.NoiseplanError, match="True or False"):
        npl.Options(geometry="no")
