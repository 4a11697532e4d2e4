"""Every argument of the calls that describe and design a run, against every kind of junk."""

import inspect
import math
import pickle
from dataclasses import fields, replace
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import noiseplan as npl
from noiseplan.integrations.opacus import Units

JUNK = {
    "None": None,
    "text": "x",
    "digits": "1",
    "false": "false",
    "bytes": b"x",
    "-1": -1,
    "0": 0,
    "1": 1,
    "1.5": 1.5,
    "nan": math.nan,
    "inf": math.inf,
    "True": True,
    "list": [],
    "dict": {},
    "object": object(),
    "tensor": torch.tensor(1.0),
    "huge": 10**30,
}
TEXT, FLAG, COUNT, POSITIVE = "text digits false", "True", "1", "1 1.5 huge"
SEED, ARRAY = "0 1", "0 1 1.5 huge tensor"

MODEL, LOSS = nn.Linear(2, 2), nn.CrossEntropyLoss()
OPTIMIZER = torch.optim.SGD(MODEL.parameters(), 0.1)
RECORDS = TensorDataset(torch.zeros(40, 2), torch.arange(40) % 2)
LINEAR, BUDGET = npl.Linear([0, 1 / 3]), npl.Budget(rho=1)
RUN = {"model": MODEL, "loss": LOSS, "clip": 1, "sampling": npl.FixedOrder(batch_size=10, records=40)}
STUDY = npl.compare(LINEAR, BUDGET)
REQUEST = {"floor": "None 0", "seed": SEED, "options": "None", "progress": FLAG}

# For each call: arguments that work, and for each argument the junk that is in fact a valid value.
CALLS = {
    "Options": (
        npl.Options,
        {},
        dict.fromkeys(["paths", "batch_size", "bands"], "None 1")
        | dict.fromkeys(["memory", "noise_memory"], COUNT)
        | dict.fromkeys(["fresh_paths", "distributed", "geometry"], FLAG),
    ),
    "Recipe": (
        npl.Recipe,
        RUN | {"optimizer": OPTIMIZER, "steps": 4},
        dict.fromkeys(["loss", "scheduler", "public_data", "public_inputs", "collate_fn", "_length"], "None")
        | {"steps": COUNT, "epochs": "None", "clip": POSITIVE, "smooth_clip": FLAG},
    ),
    "Federated": (
        npl.Federated,
        RUN
        | {"server_optimizer": OPTIMIZER, "local_optimizer": OPTIMIZER, "public_clients": None, "rounds": 4},
        dict.fromkeys(["local_steps", "local_epochs", "local_batch_size"], "None 1")
        | dict.fromkeys(["scheduler", "public_clients", "public_inputs"], "None")
        | {"rounds": COUNT, "clip": f"None {POSITIVE}", "dropout": "0"},
    ),
    "Linear": (
        npl.Linear,
        {"transitions": [0, 1]},
        {"scales": f"{ARRAY} -1", "weight": f"{ARRAY} None", "probabilities": "None", "covariance": "None"},
    ),
    "Linear.error": (LINEAR.error, {"charges": [1, 1]}, {}),
    "design": (npl.design, {"model": LINEAR, "budget": BUDGET}, REQUEST),
    "compare": (
        npl.compare,
        {"model": LINEAR, "budget": BUDGET},
        REQUEST
        | dict.fromkeys(["methods", "private_data"], "None")
        | dict.fromkeys(["plans", "transfer"], "None dict")
        | {"tune_rate": FLAG, "perturb": FLAG, "folder": f"None {TEXT}"},
    ),
    "survey": (
        npl.survey,
        {"model": npl.Recipe(**RUN, optimizer=OPTIMIZER, steps=4), "budget": BUDGET, "max_epochs": 1},
        {"max_epochs": COUNT},
    ),
    "split_by_label": (
        npl.split_by_label,
        {"dataset": RECORDS, "clients": 2},
        {"clients": COUNT, "concentration": POSITIVE, "seed": SEED},
    ),
    "token_loss": (
        npl.token_loss,
        {"outputs": torch.zeros(2, 3, 2), "labels": torch.zeros(2, 3, dtype=torch.long)},
        {"shift": FLAG, "ignore_index": "-1 0 1"},
    ),
    "Units": (
        Units,
        {"dataset": RECORDS, "ids": range(40), "max_records": 2},
        {"max_records": COUNT, "copies": COUNT},
    ),
    "Study": (
        npl.Study,
        {each.name: getattr(STUDY, each.name) for each in fields(STUDY)},
        dict.fromkeys(["warnings", "rows", "baselines", "notes"], "list")
        | dict.fromkeys(["plans", "design_seconds", "lr_scales"], "dict")
        | {"verdict": TEXT, "best": TEXT, "outside_certificate": FLAG, "propagation": "None"},
    ),
    "Study.save": (STUDY.save, {"path": "report.json"}, {}),
}
# Any probabilities change the shape that transitions must have.
ALSO_NAMED = {"probabilities": "transitions", "public_clients": "public clients"}


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (call, name)
        for call, (function, *_) in CALLS.items()
        for name in inspect.signature(function).parameters
    ],
)
def test_junk_is_refused_by_name(call, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    function, usual, valid = CALLS[call]
    default = inspect.signature(function).parameters[name].default
    near_misses = [default.title(), f"{default} ", f"{default}\n"] if isinstance(default, str) else []
    faults, junk = {}, JUNK | {repr(each): each for each in near_misses}
    if (call, name) == ("survey", "model"):
        del junk["1"]  # A number of records, though too few.
    for label, value in junk.items():
        try:
            function(**usual | {name: value})
            outcome = "taken"
        except npl.NoiseplanError as error:
            is_named = name in str(error) or ALSO_NAMED.get(name, name) in str(error)
            outcome = "refused" if is_named else str(error)
        if outcome != ("taken" if label in valid.get(name, "").split() else "refused"):
            faults[label] = outcome
    assert faults == {}


@pytest.mark.parametrize("call", CALLS)
def test_an_unknown_argument_is_a_type_error(call):
    function, usual, _ = CALLS[call]
    with pytest.raises(TypeError, match="colour"):
        function(**usual, colour=1)


def test_values_are_taken_as_people_pass_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    options = npl.Options(paths=np.int32(2), geometry=np.False_)
    assert repr(options) == repr(npl.Options(paths=2, geometry=False))
    linear = npl.Linear((0, Fraction(1, 3)), torch.tensor(1))
    asked = np.array(["linearized"]), np.str_("loss"), np.float32(0), np.uint8(1)
    study = npl.compare(linear, BUDGET, *asked, repeats=np.int64(2), folder="~/cells", options=options)
    study.save("~/report.csv")
    assert study.rows[0].gain == pytest.approx(0.2)
    assert {path.name for path in tmp_path.iterdir()} == {"cells", "report.csv"}
    recipe = npl.Recipe(**RUN | {"clip": np.float32(2)}, optimizer=OPTIMIZER, epochs=np.int64(2))
    longer = replace(pickle.loads(pickle.dumps(recipe)), epochs=3)
    assert repr((recipe.steps, longer.steps, longer.clip)) == "(8, 12, 2.0)"


def test_token_loss_runs_under_vmap_and_compiles_whole():
    logits, labels = torch.zeros(4, 1, 3, 2), torch.zeros(4, 1, 3, dtype=torch.long)
    losses = torch.vmap(partial(npl.token_loss, shift=np.True_, ignore_index=np.int64(-1)))(logits, labels)
    assert losses.tolist() == pytest.approx([math.log(2)] * 4)
    compiled = torch.compile(npl.token_loss, fullgraph=True, backend="eager")
    assert compiled(logits[0], labels[0], shift=True).item() == pytest.approx(math.log(2))


def test_a_warning_of_design_points_at_the_caller():
    slow = npl.Recipe(**RUN, optimizer=torch.optim.SGD(MODEL.parameters(), 1e-6), steps=4)
    with pytest.warns(UserWarning, match="learning rate") as caught:
        npl.design(slow, BUDGET, "uniform")
    assert caught[0].filename == __file__
