import numpy as np
import pytest

from noiseplan.cli.plot import plot


def test_heights_are_proportional_to_the_noise():
    rows = plot(np.array([4.0, 2.0, 1.0]), 80)[1:-1]
    bars = [row.split("|")[1] for row in rows]
    assert [sum(bar[column] == "█" for bar in bars) for column in (0, 30, -1)] == [8, 4, 2]


@pytest.mark.parametrize("steps", [1, 2, 68, 69, 70, 100_000])
def test_any_length_fits_the_width(steps):
    lines = plot(np.geomspace(1e-3, 1e9, steps), 80, ascii_only=True)
    assert all(len(line) <= 80 and line.isascii() for line in lines)
    assert ("log scale" in lines[0]) == (steps > 1)
    assert lines[-1].endswith(f"{steps - 1:,}")
