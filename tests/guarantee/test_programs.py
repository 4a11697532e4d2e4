"""Any program is refused, or one record moves its sum by a clip at most.

NOISEPLAN_PROGRAMS=20000 pytest tests/guarantee/test_programs.py -s  runs the long version.
"""

import os
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from noiseplan.training.loop import safe

from ..support.loops import Composed
from ..support.truth import by_training
from .programs import PLACES, Program, Step, couples, drawn, moved, padded_moved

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


def test_nor_does_a_long_record_move_the_others_by_padding_them():
    found = {seed: padded_moved(seed) for seed in range(PROGRAMS // 2)}
    trained = {seed: each for seed, each in found.items() if each[1] is not None}
    print(f"padded: {len(trained)} trained, {len(found) - len(trained)} refused")
    assert not {seed: each for seed, each in trained.items() if not each[1] < 1 + 1e-6}
    assert len(trained) > len(found) / 3


def test_a_planted_hole_in_the_list_is_caught(monkeypatch):
    program = Program((Step(torch.softmax, "x, 0"),), "before", is_mean=True)
    assert moved(program) is None
    monkeypatch.setattr(safe, "crosses_rows", lambda _: False)
    assert moved(program) > 1.2


@pytest.mark.parametrize("lookup", [F.embedding, lambda ids, table: torch.embedding(table, ids)])
@pytest.mark.parametrize("stray", [-1, 1])
def test_an_id_outside_a_records_own_table_reads_no_other_records(lookup, stray):
    """torch.vmap alone would give it the neighbour's row."""

    def forward(m, x):
        return lookup(stray * (x[:, 0] > 0).long(), m.layer(x))

    data = [torch.tensor([sign, 0.5]) for sign in (-1.0, 1.0, -1.0)]
    with pytest.raises(IndexError):
        by_training(Composed(forward, layer=nn.Linear(2, 2)), data, lambda m, x: m(x).sum(), 1.0)
