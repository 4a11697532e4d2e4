"""Noise that is drawn in chunks: on the host, on an acted-out accelerator, and through failures."""

from contextlib import suppress
from itertools import chain, count, pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from randomgen import ChaCha
from scipy import stats

from noiseplan.errors import NoiseplanError
from noiseplan.training.batches.cursor import Cursor
from noiseplan.training.noise import device_normal as _device_normal
from noiseplan.training.noise import stream as _noise
from noiseplan.training.noise.device_normal import chacha_words, device_normal
from noiseplan.training.noise.host_normal import PIECE, _fill, host_normal
from noiseplan.training.noise.randomness import Randomness
from noiseplan.training.noise.stream import NoiseStream
from noiseplan.training.noise.trials import tensors_work_on

from ..support.accelerator import DEVICE, HOST, Accelerator
from ..support.loops import TEST_DEVICE, classifier, named_plan, noise_only, observe, release, train_step
from ..support.plans import TOLERATED, covariance_error

pytestmark = pytest.mark.filterwarnings("error:Noise for")  # A fallback would pass most of these.
CHUNK, SIZE = 3_001, 20_000
KEY = int.from_bytes(bytes(range(200, 232)))


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(_noise, "HOST_CHUNK", CHUNK)
    monkeypatch.setattr(_noise, "DEVICE_CHUNK", 2 * CHUNK)
    tensors_work_on.cache_clear()
    yield
    tensors_work_on.cache_clear()


def stream_of(plan, secure=False, dtype=torch.float32, spans=None, memory=2**30):
    return NoiseStream(plan, [torch.zeros(SIZE, dtype=dtype)], Randomness(bytes(32), secure), memory, spans)


def noises(plan, stream, device, steps=None):
    found = []
    for step in steps or range(plan.steps):
        total = torch.zeros(stream.history_after(0).shape[1], dtype=stream.dtype, device=device)
        stream.add(step, total, plan.clip * plan.noise_multipliers[step])
        found.append(total.cpu())
    return found


def by_definition(first, blocks, rounds):
    words = ChaCha(key=KEY, counter=16 * first, rounds=rounds).random_raw(8 * blocks)
    radius = np.sqrt(-2 * np.log((words[::2] % 2**62 + 0.5) / 2**62))
    return words, (radius * np.exp(2j * np.pi * (words[1::2] / 2**64))).view(np.float64)


@pytest.mark.parametrize("first", [0, 2**32 - 50, 2**40])
@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-4), ("float64", 1e-12)])
def test_host_and_device_draw_box_muller_of_chacha8(first, dtype, error):
    blocks = range(first, first + PIECE // 8 + 9)
    words, values = by_definition(first, len(blocks), 8)
    assert np.array_equal(chacha_words(KEY, blocks, HOST), words.view(np.int64))
    span = range(8 * first + 3, 8 * blocks.stop - 2)
    on_host, on_device = host_normal(KEY, span, dtype), device_normal(KEY, span, getattr(torch, dtype), HOST)
    np.testing.assert_allclose(on_host, values[3:-2], rtol=0, atol=error)
    np.testing.assert_allclose(on_device, on_host, rtol=0, atol=error / 50, strict=True)


def test_secure_noise_sums_four_draws_of_chacha20():
    expected = by_definition(4 * 2**33, 12, 20)[1].reshape(3, 4, 8).sum(1).flatten() / 2
    found = host_normal(KEY, range(2**36 + 1, 2**36 + 24), np.float64, secure=True)
    np.testing.assert_allclose(found, expected[1:], rtol=0, atol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_values_are_independent_gaussians(dtype):
    values = host_normal(KEY, range(1_000_000), dtype)
    assert stats.kstest(values, "norm").pvalue > 0.001
    assert np.sum(np.abs(values) > 3.5) == pytest.approx(2e6 * stats.norm.sf(3.5), rel=0.15)
    places = values.reshape(-1, 8).T  # in a block, where neighbours share their radii
    assert np.abs(np.corrcoef(places, places**2) - np.eye(16)).max() < 0.02


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_extreme_words_give_finite_values_far_into_the_tail(dtype):
    words, tail = np.array([0, -(2**63), -1, 0]), (2 * 63 * np.log(2)) ** 0.5
    on_device = _device_normal._from_words(torch.from_numpy(words), getattr(torch, dtype))
    for found in (on_device, _fill(np.empty(4, dtype), words.view(np.uint64))):
        assert found.tolist() == pytest.approx([-tail, 0, 0, 0], abs=1e-5)


@pytest.mark.parametrize(
    ("secure", "dtype"), [(False, torch.float32), (False, torch.float64), (True, torch.float32)]
)
def test_any_partition_gets_exactly_the_whole_vectors_noise(secure, dtype):
    plan = named_plan("fixed-correlated", steps=5)
    expected = torch.stack(noises(plan, whole := stream_of(plan, secure, dtype), HOST))

    @settings(max_examples=15, deadline=None, database=None)
    @given(st.lists(st.integers(0, 20) | st.integers(0, SIZE), max_size=6), st.data())
    def check(cuts, data):
        spans = data.draw(st.permutations([range(*ends) for ends in pairwise([0, *sorted(cuts), SIZE])]))
        share = data.draw(st.integers(0, len(spans)))
        for own in (spans[:share], spans[share:]):
            stream, entries = stream_of(plan, secure, dtype, own), np.fromiter(chain(*own), int)
            steps = [0, 1, 3, 4]  # One is made up for.
            torch.testing.assert_close(
                torch.stack(noises(plan, stream, HOST, steps)), expected[steps][:, entries]
            )
            torch.testing.assert_close(stream.history_after(5), whole.history_after(5)[:, entries])

    check()


def test_a_device_draws_the_hosts_noise_for_its_spans():
    plan, spans = named_plan("fixed-correlated", steps=5), [range(2**36 - 3, 2**36 + 7000), range(5, 6)]
    with Accelerator():
        found = [noises(plan, stream_of(plan, spans=spans), place) for place in (HOST, DEVICE)]
    torch.testing.assert_close(*found, rtol=1e-5, atol=1e-4)


def test_the_memory_limit_is_for_the_spans_alone():
    plan, spans = named_plan("fixed-correlated"), [range(10, 70), range(100, 140)]
    assert stream_of(plan, spans=spans, memory=1200).history_after(0).shape == (3, 100)
    with pytest.raises(NoiseplanError, match="1,200 bytes"):
        stream_of(plan, spans=spans, memory=1199)


@pytest.mark.parametrize("spans", [[range(4, 9), range(5)], [range(0, 9, 2)], [range(-1, 3)]])
def test_spans_that_overlap_or_skip_are_refused(spans):
    with pytest.raises(NoiseplanError, match="separate runs"):
        stream_of(named_plan("fixed"), spans=spans)


def test_a_sum_with_entries_that_would_get_no_noise_is_refused():
    with pytest.raises(NoiseplanError, match="has 5 entries"):
        stream_of(named_plan("fixed"), spans=[range(5)]).add(0, torch.zeros(SIZE), 1.0)


@pytest.mark.parametrize(
    ("device", "secure", "dtype"),
    [(HOST, False, torch.float64), (HOST, True, torch.float32), (DEVICE, False, torch.float32)],
)
def test_chunks_have_the_plans_covariance_and_share_nothing(device, secure, dtype):
    plan = named_plan("fixed-correlated")
    with Accelerator():
        stream = stream_of(plan, secure, dtype)
        found = noises(plan, stream, device)
        moments = [stream.independent(step, found[0].to(device)).cpu() for step in range(plan.steps)]
    found = np.array(found, np.float64)
    assert covariance_error(plan, found) < TOLERATED
    white = plan.strategy() @ (found / plan.noise_multipliers[:, None])
    chunks = np.concatenate([white, moments])[:, : 6 * CHUNK].reshape(-1, CHUNK)
    assert np.abs(np.corrcoef(chunks) - np.eye(len(chunks))).max() < 5 / CHUNK**0.5


@pytest.mark.parametrize("free", [0, np.inf])
def test_training_on_the_real_device(free, monkeypatch):
    monkeypatch.setattr(_noise, "_free_bytes", lambda _: free)
    plan, found = named_plan("fixed-correlated"), []
    model, optimizer, loader = noise_only(plan, wrap=lambda model: model.to(TEST_DEVICE), insecure_seed=0)
    for inputs, _ in loader:
        model(inputs.to(TEST_DEVICE)).mean().backward()
        optimizer.step()
        found.append(release(model, plan))
    assert covariance_error(plan, found) < TOLERATED
    is_on_device, is_fused = optimizer._noise.drawing(next(model.parameters()).device)
    assert (is_on_device, is_fused) == (TEST_DEVICE != HOST, TEST_DEVICE.type == "cuda" and free > 0)


@pytest.mark.parametrize("name", ["fixed", "fixed-correlated"])
def test_a_device_with_room_holds_the_history_and_is_sent_no_noise(name):
    plan = named_plan(name)
    with Accelerator() as accelerator:
        noises(plan, stream := stream_of(plan), DEVICE, [0])
        accelerator.sent = 0
        noises(plan, stream, DEVICE, [1])
    assert stream.history_after(2).device == DEVICE
    assert 0 < accelerator.sent < 200  # keys


@pytest.mark.parametrize("shortage", ["reported", "unforeseen"])
def test_a_short_device_gets_the_same_noise_from_a_history_on_the_host(shortage, monkeypatch):
    plan = named_plan("fixed-correlated", steps=4)
    with Accelerator():
        expected = noises(plan, stream_of(plan), DEVICE)
    if shortage == "reported":  # The history would fit, but leave too little.
        monkeypatch.setattr(_noise, "_free_bytes", lambda _: 2 * 3 * SIZE * 4)
    with Accelerator(SIZE if shortage == "unforeseen" else np.inf) as accelerator:
        found = noises(plan, stream := stream_of(plan), DEVICE)
        total, accelerator.largest = torch.zeros(SIZE, device=DEVICE), 0
        stream_of(plan).add(0, total, 1.0)
    assert stream.history_after(plan.steps).device == HOST
    assert np.array_equal(found, expected)
    assert accelerator.largest < SIZE


def test_secure_noise_is_the_hosts_on_any_device():
    plan = named_plan("fixed-correlated")
    with Accelerator():
        on_host, on_device = (noises(plan, stream_of(plan, secure=True), place) for place in (HOST, DEVICE))
    assert np.array_equal(on_host, on_device)


def test_a_device_that_miscomputes_the_cipher_gets_the_hosts_noise(monkeypatch):
    plan, rotated = named_plan("fixed"), _device_normal._rotated
    monkeypatch.setattr(_device_normal, "_rotated", lambda x, bits: rotated(x, bits + x.is_meta))
    with Accelerator(), pytest.warns(UserWarning, match="on the CPU.*integers differ") as warned:
        on_host, on_device = (noises(plan, stream_of(plan), place) for place in (HOST, DEVICE))
    assert len(warned) == 1
    assert np.array_equal(on_host, on_device)


def test_a_steps_noise_is_given_once():
    plan = named_plan("fixed")
    noises(plan, stream := stream_of(plan), HOST, [0])
    with pytest.raises(NoiseplanError, match="only once"):
        noises(plan, stream, HOST, [0])


def fail_once(monkeypatch, name, call, error, after):
    """The method fails at that call, before or after it has done its work."""
    method, calls = getattr(NoiseStream, name), count()

    def failing(*args):
        if next(calls) != call:
            return method(*args)
        if after:
            method(*args)
        raise error

    monkeypatch.setattr(NoiseStream, name, failing)


@pytest.mark.parametrize("resumes", [False, True])
@pytest.mark.parametrize(
    "failure",
    [
        ("add", 0, KeyboardInterrupt, False),
        ("_normal", 0, torch.OutOfMemoryError, False),
        ("_normal", 3, torch.OutOfMemoryError, False),
        ("_keep", 3, KeyboardInterrupt, False),
        ("_keep", 3, KeyboardInterrupt, True),
        ("_keep", 6, KeyboardInterrupt, True),
    ],
)
def test_a_step_that_fails_midway_is_spent_unseen_and_leaves_later_noise_as_it_was(
    failure, resumes, monkeypatch
):
    plan, options = named_plan("fixed-correlated"), {"insecure_seed": 0, "max_physical_batch_size": 3}
    expected, _ = observe(plan, *noise_only(plan, **options))
    assert covariance_error(plan, expected) < TOLERATED
    model, optimizer, loader = noise_only(plan, **options)
    observe(plan, model, optimizer, loader, until=4)
    fail_once(monkeypatch, *failure)
    with pytest.raises(failure[2]):
        observe(plan, model, optimizer, loader)
    assert optimizer.steps_taken == 5
    assert not release(model, plan).any()
    if resumes:
        checkpoint = optimizer.state_dict()
        model, optimizer, loader = noise_only(plan, **options)
        optimizer.load_state_dict(checkpoint)
    np.testing.assert_allclose(observe(plan, model, optimizer, loader)[0], expected[5:], atol=1e-3)


def test_a_first_step_that_fails_once_counted_is_made_up_with_the_devices_generator():
    plan = named_plan("fixed-correlated")
    with Accelerator():
        expected, stream = noises(plan, stream_of(plan), DEVICE, [0, 1])[1], stream_of(plan)
        stream.prepare(0, DEVICE)
        assert torch.equal(noises(plan, stream, DEVICE, [1])[0], expected)


@pytest.mark.parametrize("part", [0, 1, 2])
def test_a_part_that_is_interrupted_and_served_again_counts_once(part, monkeypatch):
    plan, advance, failures = named_plan("fixed"), Cursor.advance, [KeyboardInterrupt]

    def interrupted(cursor, ticket):
        if ticket.part == part and failures:
            raise failures.pop()
        advance(cursor, ticket)

    def first_release():
        model, optimizer, loader = classifier(plan, insecure_seed=0, max_physical_batch_size=1)
        while not optimizer.steps_taken:
            with suppress(KeyboardInterrupt):
                train_step(model, optimizer, next(iter(loader)))
        return release(model, plan)

    expected = first_release()
    monkeypatch.setattr(Cursor, "advance", interrupted)
    np.testing.assert_allclose(first_release(), expected, atol=1e-5)
    assert not failures
