"""A record's moment against its definition, in both of the forms that its gradient can come in."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import pad

from noiseplan.geometry.moments import FAINTEST_GRADIENT, least_norms, summed_moments
from noiseplan.gradients.factors import Dense, Outer

OUTPUTS, WIDTH = 5, 7


def forms(backprops, inputs):
    """Factors, factors that a longer record has padded, and the gradients written out."""
    padded = Outer(pad(backprops, (0, 0, 0, 9)), pad(inputs, (0, 0, 0, 9), value=3.0))
    return Outer(backprops, inputs), padded, Dense(padded.dense())


def by_definition(backprops, inputs, clip):
    gradients = [d.double().T @ a.double() for d, a in zip(backprops[0], inputs[0], strict=True)]
    return sum(g.T @ g / max(g.norm(), FAINTEST_GRADIENT * clip) ** 2 for g in gradients).float()


def moments_of(gradients, probes, clip):
    return summed_moments(gradients, WIDTH, probes, least_norms([gradients.squared_norms()], clip))


def factors(positions, records=3):
    return torch.randn(1, records, positions, OUTPUTS), torch.randn(1, records, positions, WIDTH)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    positions=st.sampled_from([1, 2, 4, 30]),
    exponents=st.tuples(st.integers(-30, 8), st.integers(-12, 8), st.integers(-3, 3)),
    columns=st.sampled_from([None, 1, 3]),
    seed=st.integers(0, 99),
)
def test_every_form_gives_the_definition_at_every_size(positions, exponents, columns, seed):
    torch.manual_seed(seed)
    backprops, inputs = (x * 10.0**power for x, power in zip(factors(positions), exponents, strict=False))
    probes = columns and torch.linalg.qr(torch.randn(1, WIDTH, columns)).Q
    expected = by_definition(backprops, inputs, clip := 10.0 ** exponents[2])
    for form in forms(backprops, inputs):
        found = moments_of(form, probes, clip)[0]
        torch.testing.assert_close(found, expected @ probes[0] if columns else expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("left", [1e-1, 1e-2, 1e-3, 0])
def test_positions_that_cancel_leave_the_moment_of_what_is_left(left):
    torch.manual_seed(0)
    backprop, activation = factors(1)
    backprops = torch.cat([backprop, -backprop], 2)
    inputs = torch.cat([activation, activation + left * torch.randn_like(activation)], 2)
    expected = by_definition(backprops, inputs, 0.1)
    assert expected.trace() == pytest.approx(3 if left else 0, abs=1e-5)
    for form in forms(backprops, inputs):
        torch.testing.assert_close(moments_of(form, None, 0.1)[0], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("positions", [1, 4])
@pytest.mark.parametrize("broken", [float("nan"), float("inf"), 1e30])
@pytest.mark.parametrize("factor", [0, 1])
def test_a_record_that_is_not_finite_or_overflows_gives_nothing(factor, broken, positions):
    torch.manual_seed(0)
    both = factors(positions)
    both[factor][0, 0, -1, 0] = broken
    expected = by_definition(*(x[:, 1:] for x in both), 1.0)
    for form in forms(*both):
        torch.testing.assert_close(moments_of(form, None, 1.0)[0], expected)


def test_no_probes_can_give_a_record_more_than_one_moment():
    torch.manual_seed(0)
    record = Outer(*factors(1, records=1))
    along_input = record.activations[0, 0].mT.expand(1, WIDTH, 3)
    assert moments_of(record, 50 * along_input, 1.0).norm() == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize("columns", [None, 3])
@pytest.mark.parametrize("positions", [1, 4, 30])
def test_in_bfloat16_a_record_gives_nearly_the_definition_and_never_more_than_one(positions, columns):
    for seed in range(20):
        torch.manual_seed(seed)
        backprops, inputs = (x.bfloat16() for x in factors(positions, records=1))
        inputs = inputs if seed % 2 else inputs[:, :, :1].expand_as(inputs)  # This reaches the bound.
        probes = columns and torch.linalg.qr(torch.cat([inputs[0, :, :1].mT, torch.randn(1, WIDTH, 2)], 2)).Q
        found = summed_moments(Outer(backprops, inputs), WIDTH, probes, torch.zeros(1, 1, 1))[0]
        expected = by_definition(backprops, inputs, 0)
        assert (found - (expected @ probes[0] if columns else expected)).norm() < 0.06
        assert found.norm() <= 1
