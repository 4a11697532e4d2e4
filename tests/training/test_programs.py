"""Any program is refused, or one record moves its sum by a clip at most.

NOISEPLAN_PROGRAMS=20000 pytest tests/training/test_programs.py -s  runs the long version.
"""

import os
from collections import Counter

import torch

from noiseplan.training.loop import safe

from .programs import PLACES, Program, Step, couples, drawn, moved

PROGRAMS = int(os.environ.get("NOISEPLAN_PROGRAMS", "240"))


def test_each_program_is_refused_or_keeps_the_bound():
    counts, broken = Counter(), []
    for seed in range(PROGRAMS):
        distance = moved(program := drawn(seed))
        counts[
            program.place,
            "couples" if couples(program) else "apart",
            "refused" if distance is None else "trained",
        ] += 1
        broken += [(seed, program, distance)] * (distance is not None and not distance < 1 + 1e-6)
    print(*(f"{' '.join(kind)}: {count}" for kind, count in sorted(counts.items())), sep="\n")
    assert not broken
    for place in PLACES:  # Refusing everything would also keep the bound.
        assert counts[place, "apart", "trained"] > 4 * counts[place, "apart", "refused"]
        assert counts[place, "couples", "trained" if place == "inside" else "refused"] > PROGRAMS / 60


def test_a_planted_hole_in_the_list_is_caught(monkeypatch):
    program = Program((Step(torch.softmax, "x, 0"),), "before", is_mean=True)
    assert moved(program) is None
    monkeypatch.setattr(safe, "crosses_rows", lambda _: False)
    assert moved(program) > 1.2
