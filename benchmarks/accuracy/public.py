"""What to do with 10,000 labelled public records: design on them, train on them alone, or start from them.

    python -m benchmarks.accuracy.public [ways | others]

On the MLP at epsilon 2. Rates are scored on 10,000 private records that tuning runs leave out.
`others` sets public data against none on other tasks, at each plan's advised rate.
"""

import sys
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import noiseplan as npl
from benchmarks.accuracy.tasks import TASKS
from benchmarks.common.rates import TUNING_SEED, best_rate, rounded
from benchmarks.common.recipes import DELTA, PRIVATE_RECORDS
from benchmarks.common.results import interval, print_table, saved
from benchmarks.common.training import accuracy, train_with_opacus, train_with_plan
from benchmarks.rates.tasks import Setting

TASK, EPSILON, TUNING_RECORDS = TASKS["standardised"], 2, 40_000
PUBLIC_EPOCHS, PUBLIC_BATCH = (5, 10, 20, 40), 100
WAYS = {
    "Opacus": (False, "opacus"),
    "auto, given nothing": (False, "nothing"),
    "auto, given their inputs": (False, "inputs"),
    "auto, given the records": (False, "records"),
    "Warm start, then Opacus": (True, "opacus"),
    "Warm start, then auto given their inputs": (True, "inputs"),
}
"""Whether the run starts from the public model, and what its design reads."""
OTHERS = [
    Setting("fashion", "relu-64", "momentum", 2, 50_000, 500, 300),
    Setting("fashion", "relu-64", "momentum", 0.5, 2_000, 200, 60),
    Setting("standardised", "tanh-48", "momentum", 0.5, 2_000, 200, 60),
]


def records(testing: bool) -> tuple[TensorDataset, TensorDataset]:
    """To train on, and to score."""
    private = TASK.splits()["private"]
    if testing:
        return private, TASK.splits()["test"]
    repeated = private[torch.arange(PRIVATE_RECORDS) % TUNING_RECORDS]
    return TensorDataset(*repeated), TensorDataset(*private[TUNING_RECORDS:])


@cache
def public_model(epochs: int, rate: float, seed: int) -> nn.Module:
    """The recipe's model, optimizer and schedule, with neither clipping nor noise."""
    public = TASK.splits()["public"]
    recipe = replace(TASK, steps=epochs * len(public) // PUBLIC_BATCH).recipe(rate, seed)
    for _ in range(epochs):
        for rows in torch.randperm(len(public)).split(PUBLIC_BATCH):
            inputs, labels = public[rows]
            recipe.optimizer.zero_grad()
            recipe.loss(recipe.model(inputs), labels).backward()
            recipe.optimizer.step()
            recipe.scheduler.step()
    return recipe.model


@cache
def public_settings() -> tuple[int, float]:
    def score(epochs: int, rate: float) -> float:
        name, (_, scored) = f"public/alone/tune-{epochs}-{rate:g}", records(testing=False)
        return saved(name, lambda: accuracy(public_model(epochs, rate, TUNING_SEED), scored))

    found = [(epochs, best_rate(partial(score, epochs), 0.04)) for epochs in PUBLIC_EPOCHS]
    return max(found, key=lambda settings: score(*settings))


def recipe_for(is_warm: bool, rate: float, seed: int) -> npl.Recipe:
    recipe = TASK.recipe(rate, seed)
    if is_warm:
        recipe.model.load_state_dict(public_model(*public_settings(), seed).state_dict())
    return recipe


def giving(recipe: npl.Recipe, given: str, public: TensorDataset) -> npl.Recipe:
    read = {"nothing": {}, "inputs": {"public_inputs": public.tensors[0]}, "records": {"public_data": public}}
    return replace(recipe, **read[given])


@cache
def plan_for(is_warm: bool, given: str) -> npl.Plan:
    recipe = giving(recipe_for(is_warm, TASK.first_rate, 0), given, TASK.splits()["public"])
    return npl.design(recipe, npl.Budget(epsilon=EPSILON, delta=DELTA))


def score(is_warm: bool, given: str, rate: float, seed: int = TUNING_SEED, testing: bool = False) -> float:
    def train() -> float:
        recipe, (private, scored) = recipe_for(is_warm, rate, seed), records(testing)
        if given == "opacus":
            train_with_opacus(recipe, EPSILON, private, seed)
        else:
            train_with_plan(recipe, plan_for(is_warm, given), private, seed)
        return accuracy(recipe.model, scored)

    start, use = "warm" if is_warm else "cold", "test" if testing else "tune"
    plan = given if given == "opacus" else plan_for(is_warm, given).fingerprint  # Equal plans share runs.
    return saved(f"public/{start}-{plan}/{use}-{rate:g}-{seed}", train)


def ways() -> None:
    seeds, settings = range(TASK.seeds), public_settings()
    alone = [accuracy(public_model(*settings, seed), TASK.splits()["test"]) for seed in seeds]
    found = {f"The public records alone, {settings[0]} epochs": (settings[1], np.array(alone))}
    for name, way in WAYS.items():
        rate = best_rate(partial(score, *way), rounded(TASK.first_rate))
        found[name] = rate, np.array([score(*way, rate, seed, testing=True) for seed in seeds])
    rows = [
        [name, rate, interval(values), interval(values - found["Opacus"][1], sign="+")]
        for name, (rate, values) in found.items()
    ]
    print_table(["Way", "Rate", "Accuracy", "Over Opacus"], rows)


def advised(setting: Setting, given: str) -> np.ndarray:
    rate = npl.design(setting.recipe(1.0), setting.budget, "uniform").learning_rate
    plan = npl.design(giving(setting.recipe(rate), given, setting.split("validation")), setting.budget)

    def train(seed: int) -> float:
        recipe = setting.recipe(plan.learning_rate, seed)
        train_with_plan(recipe, plan, setting.split("private"), seed)
        return accuracy(recipe.model, setting.split("test"))

    name = f"public/{setting.name}/{plan.fingerprint}"
    return np.array([saved(f"{name}-{seed}", partial(train, seed)) for seed in range(8)])


def others() -> None:
    rows = []
    for setting in OTHERS:
        nothing, *found = (advised(setting, given) for given in ("nothing", "inputs", "records"))
        gains = (interval(each - nothing, sign="+") for each in found)
        rows.append([setting.data, setting.records, setting.epsilon, interval(nothing), *gains])
    print_table(["Data", "Records", "Epsilon", "Given nothing", "Gain from inputs", "From records"], rows)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["ways", "others"]:
        {"ways": ways, "others": others}[part]()
