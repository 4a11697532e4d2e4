import numpy as np
import pytest
from scipy import stats

from noiseplan.allocate.selection.intervals import student
from noiseplan.study import verdict
from noiseplan.study.rows import AS_DESIGNED, Arm, holm, tabulate


def test_one_fold_gives_scipys_paired_test():
    first, second = np.random.default_rng(0).normal(size=(2, 9))
    truth = stats.ttest_rel(first, second)
    found = student((first - second)[:, None])
    assert (found.low, found.high, found.p_value) == pytest.approx(
        (*truth.confidence_interval(), truth.pvalue)
    )


@pytest.mark.parametrize(("by_repeat", "by_fold"), [(1, 0), (0, 1), (1, 1)])
def test_intervals_cover_the_luck_of_both_runs_and_records(by_repeat, by_fold):
    normal = np.random.default_rng(1).normal
    found = [student(normal(0, by_repeat, (8, 1)) + normal(0, by_fold, (1, 10))) for _ in range(400)]
    assert 0.92 <= np.mean([each.low < 0 < each.high for each in found]) <= 0.98


def test_holm_by_hand():
    assert holm([0.01, 0.04, 0.03, 0.005, 0.6, 0.7]) == pytest.approx([0.05, 0.12, 0.12, 0.03, 1, 1])


def arms(**losses):
    return {name: Arm({"loss": np.reshape(values, (-1, 1))}, 1.0, None) for name, values in losses.items()}


def concluded(**losses):
    rows = tabulate({AS_DESIGNED: arms(uniform=np.ones(4), **losses)})
    return rows[0], *verdict.conclude(rows, "loss")


MARGINAL = np.array([0.95, 0.9, 0.9, 0.82])  # p = 0.028
WIDE = np.array([0.7, 1.3, 0.8, 1.25])


def test_a_marginal_gain_is_unresolved_once_it_is_one_of_several_tries():
    row, best, text = concluded(a=MARGINAL)
    assert (row.outcome, row.gain, best) == ("better", pytest.approx(0.1075), "a")
    assert text.startswith("Use a")
    row, best, text = concluded(a=MARGINAL, b=WIDE)
    assert (row.outcome, best) == ("unresolved", "uniform")
    assert row.low > 0
    assert text.startswith("Unresolved")


@pytest.mark.parametrize(
    ("values", "outcome", "opening"),
    [
        ([0.999, 0.9991, 0.999, 0.9989], "as good", "Uniform is as good"),
        ([1, 1, 1, 1], "as good", "Uniform is as good"),
        ([1.2, 1.21, 1.19, 1.2], "worse", "Keep uniform"),
        ([0.1, 0.1, 0.1, np.nan], "diverged", "Keep uniform"),
        ([0.1, 0.1, 0.1, 1e200], "diverged", "Keep uniform"),
    ],
)
def test_other_verdicts(values, outcome, opening):
    row, best, text = concluded(a=values)
    assert (row.outcome, best) == (outcome, "uniform")
    assert text.startswith(opening)


def test_the_verdict_names_a_rival_that_the_winner_is_not_shown_to_beat():
    _, best, text = concluded(a=[0.5, 0.52, 0.5, 0.52], b=[0.52, 0.49, 0.51, 0.5], c=[0.8, 0.81, 0.8, 0.81])
    assert (best, text.endswith("It is not shown to beat a.")) == ("b", True)


@pytest.mark.parametrize("losing", [2 - MARGINAL, [1, 1, 1, 1e6]])
def test_a_likely_or_large_loss_is_warned_of_even_if_unresolved(losing):
    changed = {"x": arms(uniform=np.ones(4), a=losing), "y": arms(uniform=np.ones(4), a=WIDE)}
    [warning] = verdict.losses(tabulate(changed), "loss")
    assert warning.startswith('Under "x", a may lose')
