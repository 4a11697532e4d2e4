"""`loader.epochs()` cuts a run, and changes nothing else."""

import numpy as np
import pytest

from noiseplan.errors import NoiseplanError
from noiseplan.privacy.sampling import Poisson

from ..support.loops import classifier, flat, named_plan, train_step
from ..support.plans import plan_of


def steps_at_the_ends(model, optimizer, epochs):
    ends = []
    for epoch in epochs:
        start = optimizer.steps_taken
        for batch in epoch:
            train_step(model, optimizer, batch)
        assert len(epoch) == optimizer.steps_taken - start
        ends.append(optimizer.steps_taken)
    return ends


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("physical", [None, 2])
@pytest.mark.parametrize("name", ["any", "fixed-correlated", "poisson"])
def test_epochs_train_the_model_that_one_loop_does(name, physical):
    (model, optimizer, loader), plain = (
        classifier(named_plan(name), insecure_seed=0, max_physical_batch_size=physical) for _ in range(2)
    )
    assert steps_at_the_ends(model, optimizer, loader.epochs()) == [4, 8, 9]
    for batch in plain[2]:
        train_step(*plain[:2], batch)
    assert np.array_equal(flat(model), flat(plain[0]))
    assert not list(loader.epochs())


def test_an_epoch_follows_the_public_count_of_records():
    _, _, loader = classifier(plan_of(Poisson(batch_size=4, records=20), 9), records=16)
    assert [len(epoch) for epoch in loader.epochs()] == [5, 4]


@pytest.mark.parametrize(("batches", "ends"), [(3, [4, 8, 9]), (8, [8, 9]), (11, [8, 9])])
def test_a_resumed_run_keeps_the_ends_of_its_epochs(batches, ends):
    model, optimizer, loader = classifier(named_plan("fixed"), max_physical_batch_size=2)
    for _, batch in zip(range(batches), loader, strict=False):
        train_step(model, optimizer, batch)
    state = optimizer.state_dict()
    model, optimizer, loader = classifier(named_plan("fixed"), max_physical_batch_size=2)
    epochs = loader.epochs()
    optimizer.load_state_dict(state)
    assert steps_at_the_ends(model, optimizer, epochs) == ends


def test_the_next_epoch_makes_up_for_one_that_was_left():
    model, optimizer, loader = classifier(named_plan("fixed"), max_physical_batch_size=2)
    first, second, _ = loader.epochs()
    train_step(model, optimizer, next(iter(first)))
    for batch in second:
        train_step(model, optimizer, batch)
    assert optimizer.steps_taken == 8
    with pytest.warns(UserWarning, match="its epoch is over"):
        assert not list(first)


def test_a_second_loop_over_the_whole_plan_is_warned_of_at_its_own_line():
    model, optimizer, loader = classifier(named_plan("fixed"))
    for batch in loader:
        train_step(model, optimizer, batch)
    with pytest.warns(UserWarning, match=r"all 9 steps.*loader\.epochs\(\)") as caught:
        assert not list(loader)
    assert caught[0].filename == __file__


def test_parts_that_were_cut_another_way_are_never_mixed():
    model, optimizer, loader = classifier(named_plan("fixed"), max_physical_batch_size=1)
    next(old := iter(loader))
    loader.split_above(2)
    train_step(model, optimizer, next(iter(loader)))
    with pytest.raises(NoiseplanError, match="Finish the step"):
        loader.split_above(1)
    with pytest.raises(NoiseplanError, match="outdated iterator"):
        train_step(model, optimizer, next(old))
