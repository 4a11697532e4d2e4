"""Noise that is drawn in chunks: on the host, on an acted-out accelerator, and through failures."""

from contextlib import suppress
from itertools import count

import numpy as np
import pytest
import torch
from randomgen import ChaCha
from scipy import stats

from noiseplan.errors import NoiseplanError
from noiseplan.training.batches.cursor import Cursor
from noiseplan.training.noise import device_normal as _device_normal
from noiseplan.training.noise import stream as _noise
from noiseplan.training.noise.device_normal import chacha_words, device_normal, works_on
from noiseplan.training.noise.randomness import Randomness
from noiseplan.training.noise.stream import NoiseStream

from .accelerator import DEVICE, HOST, Accelerator
from .plans import TOLERATED, covariance_error
from .support import TEST_DEVICE, classifier, named_plan, noise_only, observe, release, train_step

CHUNK, SIZE = 3_001, 20_000
KEY = int.from_bytes(bytes(range(200, 232)))


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(_noise, "HOST_CHUNK", CHUNK)
    monkeypatch.setattr(_noise, "DEVICE_CHUNK", 2 * CHUNK)
    works_on.cache_clear()


def stream_of(plan, secure=False, dtype=torch.float32):
    return NoiseStream(plan, [torch.zeros(SIZE, dtype=dtype)], Randomness(bytes(32), secure), 2**30)


def noises(plan, stream, device, steps=None):
    found = []
    for step in steps or range(plan.steps):
        total = torch.zeros(SIZE, dtype=stream.dtype, device=device)
        stream.add(step, total, plan.clip * plan.noise_multipliers[step])
        found.append(total.cpu())
    return found


def test_the_devices_cipher_is_chacha():
    expected = ChaCha(key=KEY, counter=0, rounds=8).random_raw(8 * 100).view(np.int32)
    assert np.array_equal(chacha_words(KEY, 100, HOST).T.flatten(), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_devices_values_are_independent_gaussians(dtype):
    values = device_normal(KEY, 1_000_001, dtype, HOST)
    assert (values.dtype, len(values)) == (dtype, 1_000_001)
    assert stats.kstest(values, "norm").pvalue > 0.001
    assert int((values.abs() > 3.5).sum()) == pytest.approx(2e6 * stats.norm.sf(3.5), rel=0.15)
    cosines, sines = values[:500_000].double(), values[500_001:].double()  # which share their radii
    assert np.abs(np.corrcoef([cosines, sines, cosines**2, sines**2]) - np.eye(4)).max() < 0.006


def test_the_extreme_words_give_finite_values_far_into_the_tail():
    words = torch.tensor([[0, -1], [0, -1], [0, 0]], dtype=torch.int32)
    found = _device_normal._from_words(words, torch.float32)
    assert found.tolist() == pytest.approx([(2 * 63 * np.log(2)) ** 0.5, 0, 0, 0])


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
    assert works_on(TEST_DEVICE)


@pytest.mark.parametrize("name", ["fixed", "fixed-correlated"])
def test_a_device_with_room_holds_the_history_and_is_sent_no_noise(name):
    plan = named_plan(name)
    with Accelerator() as accelerator:
        noises(plan, stream := stream_of(plan), DEVICE, [0])
        accelerator.sent = 0
        noises(plan, stream, DEVICE, [1])
    assert stream.history_after(2).device == DEVICE
    assert 0 < accelerator.sent < 200  # keys and weights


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
    assert accelerator.largest < SIZE / 2


def test_secure_noise_is_the_hosts_on_any_device():
    plan = named_plan("fixed-correlated")
    with Accelerator():
        on_host, on_device = (noises(plan, stream_of(plan, secure=True), place) for place in (HOST, DEVICE))
    assert np.array_equal(on_host, on_device)


def test_a_device_that_miscomputes_the_cipher_gets_the_hosts_noise(monkeypatch):
    plan, rotated = named_plan("fixed"), _device_normal._rotated
    monkeypatch.setattr(_device_normal, "_rotated", lambda x, bits: rotated(x, bits + x.is_meta))
    with Accelerator():
        on_host, on_device = (noises(plan, stream_of(plan), place) for place in (HOST, DEVICE))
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
