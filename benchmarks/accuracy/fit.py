"""One untuned `fit` on raw values, against Opacus with free standardisation and free tuning.

python -m benchmarks.accuracy.fit [fitted | unseen | cnn]
"""

import sys
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import noiseplan as npl
from benchmarks.accuracy.table_tasks import FITTED, UNSEEN, Table
from benchmarks.common import recipes, training
from benchmarks.common.rates import TUNING_SEED, best_rate, rounded
from benchmarks.common.results import interval, print_table, saved
from noiseplan.advice.fitting import defaults

SEEDS = range(5)
EPSILONS = (1, 3)
CLIPS = (0.25, 1, 4, 16)
DECAY = 0.15 / 0.875
"""With momentum and the cool-down, it shrinks the starting weights by e to the power 1.5."""


def stock_recipe(
    model: nn.Module, loss: nn.Module, sampling: npl.Poisson, epochs: int, rate: float, clip: float
) -> npl.Recipe:
    """`fit`'s optimizer and schedule."""
    optimizer = defaults.optimizer_for(model, is_deep=False)
    for group in optimizer.param_groups:
        group["lr"] = rate
    return defaults.scheduled(npl.Recipe(model, loss, optimizer, epochs=epochs, clip=clip, sampling=sampling))


def stock_sampling(records: int) -> tuple[npl.Poisson, int]:
    sampling = npl.Poisson(batch_size=round(4 * records**0.5), records=records)
    return sampling, defaults.epochs_for(records, is_deep=False)


def marks(table: Table, predict: Callable[[Tensor], Tensor]) -> dict[str, float]:
    """Settings are judged on all but the test records: validation alone is too few to tune well."""
    inputs, targets = map(torch.cat, zip(table.split("private"), table.split("validation"), strict=True))
    test_inputs, test_targets = table.split("test")
    with torch.no_grad():
        outputs, tested = predict(inputs), predict(test_inputs)
    return {
        "tuning": table.score(outputs, targets),
        "test": table.score(tested, test_targets),
        "risk": table.honesty(torch.cat([outputs, tested]), torch.cat([targets, test_targets])),
    }


def stock(
    table: Table, epsilon: float, clip: float, rate: float, decays: bool, seed: int
) -> dict[str, float]:
    def run() -> dict[str, float]:
        inputs, targets = table.split("private")
        means = inputs.nanmean(0)
        spreads = (inputs - means).square().nanmean(0).sqrt()
        size, centre = torch.std_mean(targets) if table.is_regression else (1, 0)

        def scaled(values: Tensor) -> Tensor:
            return ((values - means) / spreads).nan_to_num(0, 0, 0)

        recipe = stock_recipe(table.model(seed), table.loss, *stock_sampling(len(inputs)), rate, clip)
        recipe.optimizer.param_groups[0]["weight_decay"] = decays * DECAY / (rate * recipe.steps)
        private = TensorDataset(scaled(inputs), ((targets - centre) / size).to(targets))
        training.train_with_opacus(recipe, epsilon, private, seed)
        return marks(table, lambda values: recipe.model(scaled(values)) * size + centre)

    return saved(f"fit/{table.name}_{epsilon}/opacus_{clip}_{rate:.3g}_{decays}_{seed}", run)


def tuned_stock(table: Table, epsilon: float) -> tuple[float, float, bool]:
    """The best rate for each clip. The best of those then tries weight decay too."""

    def score(clip: float, rate: float, decays: bool = False) -> float:
        return stock(table, epsilon, clip, rate, decays, TUNING_SEED)["tuning"]

    tried = [(clip, best_rate(partial(score, clip), 0.06 * epsilon / clip), False) for clip in CLIPS]
    clip, rate, _ = max(tried, key=lambda each: score(*each))
    return max([*tried, (clip, rate, True), (clip, rounded(2 * rate), True)], key=lambda each: score(*each))


def fitted(table: Table, epsilon: float, seed: int, clip: float | None = None) -> dict[str, float]:
    def run() -> dict[str, float]:
        model = table.model(seed)
        settings = {"missing": "mean", "clip": clip, "progress": False, "insecure_seed": seed}
        npl.fit(model, table.split("private"), table.loss, epsilon=epsilon, delta=recipes.DELTA, **settings)
        return marks(table, model)

    return saved(f"fit/{table.name}_{epsilon}/fit_{clip}_{seed}", run)


def column(runs: list[dict[str, float]], name: str) -> np.ndarray:
    return np.array([run[name] for run in runs])


def tables(listed: list[Table]) -> None:
    rows, risks, gains = [], [], {epsilon: [] for epsilon in EPSILONS}
    for table in listed:
        rows.append([table.name, "{:,} x {}".format(*table.split("private")[0].shape)])
        rows[-1].append("R²" if table.is_regression else "AUC")
        for epsilon in EPSILONS:
            best = tuned_stock(table, epsilon)
            theirs = column([stock(table, epsilon, *best, seed) for seed in SEEDS], "test")
            ours = [fitted(table, epsilon, seed) for seed in SEEDS]
            gains[epsilon].append(gain := column(ours, "test") - theirs)
            rows[-1] += [f"{theirs.mean():.3f}", interval(gain, 3, "+")]
            if not table.is_regression:
                clipped = [fitted(table, epsilon, seed, clip=1.0) for seed in SEEDS]
                risk, lost = column(ours, "risk"), column(ours, "test") - column(clipped, "test")
                ratios = f"{column(clipped, 'risk').mean():.2f}", f"{risk.min():.2f} to {risk.max():.2f}"
                risks.append([table.name, epsilon, *ratios, interval(lost, 3, "+")])
    means = [cell for each in gains.values() for cell in ("", interval(np.mean(each, 0), 3, "+"))]
    header = [cell for epsilon in EPSILONS for cell in (f"Opacus at epsilon {epsilon}", "Gain")]
    print_table(["Table", "Records x columns", "Score", *header], [*rows, ["Mean", "", "", *means]])
    print_table(["Table", "Epsilon", "Risk at clip=1", "Risk by default", "AUC over clip=1"], risks)


def cnn() -> None:
    """Opacus gets two lengths of run. Its rate is judged on records that neither side trains on."""
    data = recipes.fashion(pooled=False)
    records = len(data["private"])

    def scored(train: Callable[[nn.Module], object], seed: int) -> dict[str, float]:
        torch.manual_seed(seed)
        train(model := recipes.cnn())
        return {name: training.accuracy(model, data[name]) for name in ("public", "test")}

    def theirs(sampling: npl.Poisson, epochs: int, rate: float, seed: int) -> dict[str, float]:
        def train(model: nn.Module) -> None:
            recipe = stock_recipe(model, nn.CrossEntropyLoss(), sampling, epochs, rate, 1.0)
            training.train_with_opacus(recipe, 1, data["private"], seed)

        return saved(f"fit/cnn/opacus_{sampling.batch_size}_{rate:.3g}_{seed}", partial(scored, train, seed))

    def ours(seed: int) -> dict[str, float]:
        settings = {"epsilon": 1, "delta": recipes.DELTA, "progress": False, "insecure_seed": seed}
        train = partial(npl.fit, dataset=data["private"], loss=nn.CrossEntropyLoss(), **settings)
        return saved(f"fit/cnn/fit_{seed}", partial(scored, train, seed))

    tried = []
    for run, start in (
        ((npl.Poisson(batch_size=500, records=records), 6), 0.22),
        (stock_sampling(records), 0.3),
    ):
        rate = best_rate(lambda rate, run=run: theirs(*run, rate, TUNING_SEED)["public"], start)
        tried.append((max(theirs(*run, each, TUNING_SEED)["public"] for each in (start, rate)), run, rate))
    _, run, rate = max(tried, key=lambda each: each[0])
    stock_scores = column([theirs(*run, rate, seed) for seed in SEEDS], "test")
    scores = column([ours(seed) for seed in SEEDS], "test")
    row = [f"{run[1]} x {run[0].batch_size}, rate {rate}", interval(stock_scores), interval(scores)]
    print_table(
        ["Opacus's epochs x batch", "Opacus", "fit", "Gain"],
        [[*row, interval(scores - stock_scores, 2, "+")]],
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    parts = {"fitted": partial(tables, FITTED), "unseen": partial(tables, UNSEEN), "cnn": cnn}
    for part in sys.argv[1:] or parts:
        parts[part]()
