"""Every argument of the calls that certify and run a plan, against every kind of junk."""

import inspect
from dataclasses import fields
from itertools import count

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from trl import DPOConfig, SFTConfig

import noiseplan as npl
from noiseplan.compat import BatchMemoryManager, PrivacyEngine
from noiseplan.integrations import optax
from noiseplan.integrations.batches import BatchIndices
from noiseplan.integrations.flower import PlanStrategy
from noiseplan.integrations.opacus import make_private
from noiseplan.integrations.transformers import PlanTrainer
from noiseplan.integrations.trl import PlanDPOTrainer, PlanSFTTrainer

from .support.chats import chat_model, chat_tokenizer, dataset_of
from .support.federation import Federation, client_plan, names, strategy_of, vector_model
from .support.plans import plan_of
from .test_junk_design import FLAG, JUNK, RECORDS, TEXT

SAMPLING = npl.FixedOrder(batch_size=10, records=40)
PLAN, ROUNDS = plan_of(SAMPLING, 4), client_plan(npl.AnyBatches(batch_size=1), 1)
SEED, SIZE, REAL, STATE = "None -1 0 1 huge", "0 1", "1 1.5 huge", optax.add_noise(PLAN).init(np.ones(1))
RANDOM = {"secure": FLAG, "insecure_seed": SEED, "noise_memory": SIZE, "scale_lr": FLAG}
FOLDERS = count()
pytestmark = pytest.mark.filterwarnings("ignore")


def trainable(model_name="model", optimizer_name="optimizer"):
    return {model_name: (model := nn.Linear(2, 2)), optimizer_name: torch.optim.SGD(model.parameters())}


def private():
    return make_private(PLAN, **trainable(), dataset=RECORDS)


def tuning():
    recipe = npl.Recipe(**trainable(), loss=nn.CrossEntropyLoss(), steps=1, clip=1, sampling=SAMPLING)
    return {
        "recipe": recipe,
        "budget": npl.Budget(rho=9),
        "dataset": RECORDS,
        "folder": f"run-{next(FOLDERS)}",
        "trials": 2,
    }


def chatting(config, form):
    """Junk in place of TRL's own arguments is TRL's to refuse."""
    data = {"train_dataset": dataset_of(form), "processing_class": chat_tokenizer()}
    return data | {
        "model": chat_model(),
        "args": config("run", use_cpu=True, bf16=False),
        "epsilon": 1,
        "delta": 0.01,
    }


BUDGETED = {"plan": "None", "epsilon": REAL}
# Each gives a call, arguments that work, and for each argument the junk that is in fact a valid value.
CALLS = {
    "Budget": lambda: (
        npl.Budget,
        {"epsilon": 1e40, "delta": 0.1},
        {"epsilon": REAL, "rho": "None", "selection_rho": "0 1 1.5", "spent": "list"},
    ),
    "Poisson": lambda: (npl.Poisson, {"batch_size": 1, "records": 4}, {"batch_size": "1", "records": "1"}),
    "AnyBatches": lambda: (npl.AnyBatches, {"batch_size": 1}, {"batch_size": "1"}),
    "certify": lambda: (
        npl.certify,
        {"noise_multipliers": [1], "sampling": SAMPLING},
        {"delta": "None", "bands": "1", "selection_rho": "0 1 1.5"},
    ),
    "compose": lambda: (npl.compose, {"plans": [PLAN]}, {"delta": "None"}),
    "attack_rate": lambda: (PLAN.certificate.attack_rate, {}, {"false_positive_rate": "0 1 list tensor"}),
    "Plan": lambda: (
        npl.Plan,
        {field.name: getattr(PLAN, field.name) for field in fields(PLAN)},
        {
            "clip": REAL,
            "lr_scale": REAL,
            "learning_rate": f"None {REAL}",
            "clip_quantile": "None",
            "correlation": "None",
            "geometry": "None",
            "smooth_clip": FLAG,
            "count_is_public": FLAG,
        },
    ),
    "save": lambda: (PLAN.save, {}, {"path": TEXT}),
    "recalibrated": lambda: (PLAN.recalibrated, {"sampling": SAMPLING}, {"selection_rho": "None 0 1 1.5"}),
    "dp_event": lambda: (PLAN.dp_event, {}, {"group": "None 0 1"}),
    "make_private": lambda: (
        make_private,
        trainable() | {"plan": PLAN, "dataset": RECORDS, "num_workers": 1},
        RANDOM
        | dict.fromkeys(["collate_fn", "worker_init_fn", "multiprocessing_context"], "None")
        | dict.fromkeys(["max_physical_batch_size", "prefetch_factor"], "None 1")
        | {"num_workers": SIZE, "pin_memory": FLAG, "persistent_workers": FLAG, "timeout": f"0 {REAL}"},
    ),
    "epsilon_spent": lambda: (private()[1].epsilon_spent, {}, {"delta": "None"}),
    "save_statement": lambda: (private()[1].save_statement, {}, {"folder": TEXT}),
    "tune": lambda: (
        npl.tune,
        tuning(),
        {"folder": TEXT, "score": "None", "options": "None", "progress": FLAG},
    ),
    "standardise": lambda: (
        npl.standardise,
        {name: tuning()[name] for name in ("recipe", "dataset")} | {"budget": npl.Budget(rho=90)},
        {"folder": f"None {TEXT}", "options": "None"},
    ),
    "fit": lambda: (
        npl.fit,
        {
            "model": nn.Linear(2, 2),
            "dataset": RECORDS,
            "loss": nn.CrossEntropyLoss(),
            "epsilon": 9,
            "delta": 0.01,
        }
        | {"sampling": npl.FixedOrder(batch_size=40, records=40), "epochs": 1, "standardise": False},
        dict.fromkeys(["optimizer", "scheduler", "plan", "options", "sampling", "batch_size"], "None")
        | {"clip": f"None {REAL}", "learning_rate": "None 1 1.5"}
        | {
            "epsilon": "1 1.5",
            "epochs": "None 1",
            "standardise": f"None {FLAG}",
            "progress": FLAG,
            "folder": f"None {TEXT}",
        },
    ),
    "PrivacyEngine": lambda: (PrivacyEngine, {}, {"secure_mode": FLAG}),
    "get_epsilon": lambda: (PrivacyEngine().get_epsilon, {}, {}),
    "make_private_with_epsilon": lambda: (
        PrivacyEngine().make_private_with_epsilon,
        trainable("module")
        | {
            "data_loader": DataLoader(RECORDS, 40),
            "target_epsilon": 1,
            "target_delta": 1e-5,
            "epochs": 1,
            "max_grad_norm": 1,
        },
        {
            "target_epsilon": "1 1.5",
            "epochs": "1",
            "max_grad_norm": REAL,
            "criterion": "None",
            "poisson_sampling": FLAG,
            "scheduler": "None",
        },
    ),
    "BatchMemoryManager": lambda: (
        BatchMemoryManager,
        dict(zip(["optimizer", "data_loader"], private()[1:], strict=True), max_physical_batch_size=1),
        {"max_physical_batch_size": "1"},
    ),
    "BatchIndices": lambda: (
        BatchIndices,
        {"plan": PLAN, "records": 40},
        RANDOM | {"start": "0", "assignment": "None"},
    ),
    "add_noise": lambda: (optax.add_noise, {"plan": PLAN}, RANDOM),
    "clipped_sum": lambda: (
        optax.clipped_sum,
        {"plan": PLAN, "gradients": np.ones((2, 2))},
        {"mask": "None"},
    ),
    "optax.save_statement": lambda: (
        optax.save_statement,
        {"plan": PLAN, "state": STATE, "folder": "a"},
        {"folder": TEXT},
    ),
    "PlanStrategy": lambda: (
        PlanStrategy,
        trainable("model", "server_optimizer") | {"plan": ROUNDS, "clients": names(2), "checkpoint": None},
        RANDOM | {"scheduler": "None", "checkpoint": f"None {TEXT}", "min_clients": "None 0 1"},
    ),
    "start": lambda: (
        strategy_of(ROUNDS, vector_model(1)).start,
        {"grid": Federation([]), "num_rounds": 0},
        dict.fromkeys(["initial_arrays", "train_config", "evaluate_config", "evaluate_fn"], "None")
        | {"num_rounds": "None 0 1", "timeout": REAL},
    ),
    "PlanTrainer": lambda: (
        PlanTrainer,
        {"model": nn.Linear(2, 2), "plan": PLAN, "train_dataset": RECORDS},
        RANDOM | dict.fromkeys(["args", "epsilon", "delta"], "None"),
    ),
    "PlanSFTTrainer": lambda: (PlanSFTTrainer, chatting(SFTConfig, "text"), BUDGETED),
    "PlanDPOTrainer": lambda: (PlanDPOTrainer, chatting(DPOConfig, "pair"), BUDGETED),
}
ALSO_NAMED = {"target_": "", "train_": "", "_": " "}


def parameters_of(call):
    found = inspect.signature(CALLS[call]()[0]).parameters.values()
    return [each for each in found if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


@pytest.mark.parametrize(
    ("call", "parameter"),
    [(c, p) for c in CALLS for p in parameters_of(c)],
    ids=lambda x: getattr(x, "name", x),
)
def test_junk_is_refused_by_name(call, parameter, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name, default, faults = parameter.name, parameter.default, {}
    near_misses = [default.title(), f"{default} "] if isinstance(default, str) else []
    spellings = [name, *(name.replace(old, new) for old, new in ALSO_NAMED.items())]
    for label, value in (JUNK | {repr(each): each for each in near_misses}).items():
        function, usual, valid = CALLS[call]()
        try:
            function(**usual | {name: value})
            outcome = "taken"
        except npl.NoiseplanError as error:
            outcome = "refused" if any(word in str(error).lower() for word in spellings) else str(error)
        except Exception as error:
            outcome = repr(error)
        if outcome != ("taken" if label in valid.get(name, "").split() else "refused"):
            faults[label] = outcome
    assert faults == {}


def test_a_range_too_long_to_hold_is_refused_at_once():
    with pytest.raises(npl.NoiseplanError, match="noise_multipliers is past the limit"):
        npl.certify(range(1, 10**10), SAMPLING)
