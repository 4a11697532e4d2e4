"""One untuned run of PlanTrainer(epsilon=) against Opacus, tuned for free on validation records.

    python -m benchmarks.accuracy.fine_tuning [--tasks questions fashion] [--arms noiseplan]

Each run is saved, so a stopped benchmark resumes.
"""

import argparse
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.accuracy.fine_tuning import runs
from benchmarks.accuracy.fine_tuning.tasks import HELD_OUT, TASKS
from benchmarks.common.rates import TUNING_SEED, rounded
from benchmarks.common.results import interval, print_table, saved

SEEDS = range(5)
CLIPS = 0.1, 1.0, 10.0
FIRST_RATES = {
    "questions": 0.008,
    "headlines": 0.016,
    "fashion": 0.001,
    "fashion-vit": 0.008,
    "language": 0.016,
}
PLATEAU_DOUBLINGS = 5
ARMS = "one-rate", "two-rates", "noiseplan"


def climbed(score: Callable[[float], float], start: float, *factors: float) -> float:
    """By each factor in turn, until neither neighbour is better. A parabola would shy from a collapse."""
    for factor in factors:
        for step in (factor, 1 / factor):
            while score(rounded(start * step)) > score(start):
                start = rounded(start * step)
    return start


def off_the_plateau(score: Callable[[float], float], start: float) -> float:
    """Equal scores mean that every record gets the commonest label, so higher rates are tried."""
    ladder = [rounded(start * 2**power) for power in range(PLATEAU_DOUBLINGS + 1)]
    is_flat = score(start) == score(ladder[1])
    return next((rate for rate in ladder if is_flat and score(rate) > score(start)), start)


def opacus_score(name: str, split: str, seed: int, clip: float, rate: float, head_rate: float) -> float:
    task = TASKS[name]
    return saved(
        f"fine_tuning/{name}/opacus-{split}-{seed}-{clip}-{rate}-{head_rate}",
        lambda: task.score(runs.with_opacus(task, seed, clip, rate, head_rate), split),
    )


def tuned(name: str, arm: str) -> tuple[float, float, float]:
    """The clip, the adapters' rate and the head's."""
    score = partial(opacus_score, name, "validation", TUNING_SEED)
    start = off_the_plateau(lambda x: score(CLIPS[0], x, x), FIRST_RATES.get(name, 0.004))
    rate = climbed(lambda x: score(CLIPS[0], x, x), start, 2, 2**0.5)
    clip = max(CLIPS, key=lambda x: score(x, rate, rate))
    if clip == CLIPS[-1]:  # Below the first, every gradient is cut, and Adam undoes any change of scale.
        clip = climbed(lambda x: score(x, rate, rate), clip, 10)
    rate = climbed(lambda x: score(clip, x, x), rate, 2**0.5)
    if arm == "one-rate" or TASKS[name].is_language_model:
        return clip, rate, rate
    head_rate = climbed(partial(score, clip, rate), rounded(4 * rate), 2)
    return clip, climbed(lambda x: score(clip, x, head_rate), rate, 2**0.5), head_rate


def scores(name: str, arm: str) -> np.ndarray:
    task = TASKS[name]
    if arm != "noiseplan":
        return np.array([opacus_score(name, "test", seed, *tuned(name, arm)) for seed in SEEDS])

    def ours(seed: int) -> float:
        return task.score(runs.with_noiseplan(task, seed), "test")

    return np.array([saved(f"fine_tuning/{name}/noiseplan-{seed}", partial(ours, seed)) for seed in SEEDS])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(HELD_OUT))
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    arguments, rows = parser.parse_args(), []
    for name in arguments.tasks:
        found = {arm: scores(name, arm) for arm in arguments.arms}
        digits = 3 if TASKS[name].is_language_model else 1
        for arm, own in found.items():
            is_compared = arm != "noiseplan" and "noiseplan" in found
            gain = interval(found["noiseplan"] - own, digits, "+") if is_compared else ""
            rows.append(
                [name, arm, interval(own, digits), gain, tuned(name, arm) if arm != "noiseplan" else ""]
            )
    print_table(["Task", "Arm", "Test score", "noiseplan's gain", "Clip, rate, head's rate"], rows)


if __name__ == "__main__":
    main()
