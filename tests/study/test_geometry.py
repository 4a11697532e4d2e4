import json

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import noiseplan as npl
from noiseplan.privacy.geometry import Geometry, ShapedLayer
from noiseplan.study import comparison

BUDGET = npl.Budget(rho=1)
QUICK = {"repeats": 2, "perturb": False, "tune_rate": False}
GEOMETRY = Geometry(
    layers=(ShapedLayer(place=0, name="<i>", width=6, probes=6),),
    shares=(0.3, 0.3),
    refreshes=(2,),
    damping=0.1,
    decay=0.9,
)


def shaped_uniform(recipe):
    plain = npl.design(recipe, BUDGET, "uniform")
    kept = {name: getattr(plain, name) for name in ("sampling", "budget", "clip", "notes")}
    return npl.Plan(plain.noise_multipliers, **kept, geometry=GEOMETRY)


def gains(study, method, scenario="as designed"):
    wanted = method, "uniform", scenario
    return {row.measure: row.gain for row in study.rows if (row.method, row.against, row.scenario) == wanted}


def test_uniform_noise_in_a_geometry_is_measured_and_shown_apart_from_the_baseline(make_recipe, tmp_path):
    """One strong direction, which says nothing of the label, takes up the clip."""
    features = torch.randn(400, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    public = TensorDataset(features + torch.tensor([0, 0, 0, 0, 8]), features[:, :3].argmax(1))
    torch.manual_seed(0)
    recipe = make_recipe(nn.Linear(5, 3).double(), public_data=public, sampling=npl.AnyBatches(batch_size=64))
    study = npl.compare(recipe, BUDGET, plans={"shaped": shaped_uniform(recipe)}, repeats=3, perturb=False)
    assert gains(study, "shaped")["scaled_loss"] > 0.1
    assert study.best == "shaped"
    assert not any("geometry" in warning for warning in study.warnings)
    for name in ("r.json", "r.html"):
        study.save(tmp_path / name)
    plans = json.loads((tmp_path / "r.json").read_text())["plans"]
    assert (plans["uniform"]["geometry"], plans["shaped"]["geometry"]["shares"]) == (None, [0.3, 0.3])
    page = (tmp_path / "r.html").read_text()
    for words in ("layer &lt;i&gt; (width 6, measured)", "first 2 steps, for 5.0%", "measures a geometry"):
        assert words in page


def test_a_geometry_runs_wherever_it_fits_and_is_left_out_with_a_warning_elsewhere(make_recipe):
    recipe, unbiased = make_recipe(steps=4), make_recipe(nn.Linear(5, 3, bias=False).double(), steps=4)
    plans, transfer = {"shaped": shaped_uniform(recipe)}, {"same": recipe, "other": unbiased}
    study = npl.compare(recipe, BUDGET, plans=plans, transfer=transfer, **QUICK)
    assert gains(study, "shaped", "same")["loss"] == pytest.approx(gains(study, "shaped")["loss"]) != 0
    assert set(gains(study, "shaped", "other").values()) == {0}
    assert [text[:33] for text in study.warnings if "geometry" in text] == [
        'Under "other", shaped ran without'
    ]
    study = npl.compare(unbiased, BUDGET, plans=plans, transfer={"other": unbiased}, **QUICK)
    assert [text[:13] for text in study.warnings if "geometry" in text] == ["In this study"]


def test_a_saved_design_is_not_reused_for_other_public_inputs(make_recipe, tmp_path):
    def designs(inputs):
        recipe = make_recipe(steps=2, public_inputs=inputs)
        npl.compare(recipe, BUDGET, ["decay"], "tracking", folder=tmp_path, **QUICK)
        return len(list(tmp_path.glob("*.plan.json")))

    inputs = torch.randn(30, 5, dtype=torch.float64)
    assert [designs(each) for each in (inputs, inputs.clone(), inputs.flip(1))] == [2, 2, 4]


def test_a_report_without_runs_does_not_call_a_geometry_uniform(make_recipe):
    recipe = make_recipe(public_data=None)
    study = comparison.examine(recipe, shaped_uniform(recipe), 1.0, None, npl.Options(), progress=False)
    assert list(study.plans) == [study.best] == ["uniform with a geometry"]
