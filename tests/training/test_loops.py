"""What real training loops do, and must be able to go on doing."""

import copy
import io
from collections import UserDict
from typing import NamedTuple

import numpy as np
import pytest
import torch
from dp_accounting import get_epsilon_gaussian
from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import LambdaLR, StepLR
from torch.utils.data import Subset, TensorDataset, default_collate

from noiseplan.errors import NoiseplanError
from noiseplan.integrations.opacus import make_private
from noiseplan.privacy.budget import Budget
from noiseplan.privacy.sampling import FixedOrder, Poisson

from ..support.loops import SAMPLINGS, Composed, classifier, flat, named_plan, numbered, train_step
from ..support.plans import plan_of


@pytest.mark.parametrize("bands", [1, 4])
def test_the_contract_loop_learns(bands):
    torch.manual_seed(0)
    inputs = torch.randn(2000, 5)
    targets = (inputs[:, 0] > inputs[:, 1]).long()
    model = nn.Linear(5, 2)
    plan = plan_of(Poisson(batch_size=200, records=2100), 20, bands)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.5)
    model, optimizer, loader = make_private(plan, model, optimizer, TensorDataset(inputs, targets))
    assert len(loader) == 20
    for batch in loader:
        train_step(model, optimizer, batch)
    assert (model(inputs).argmax(1) == targets).float().mean() > 0.9


def finished(name, step=train_step, **options):
    model, optimizer, loader = classifier(named_plan(name), insecure_seed=0, **options)
    for batch in loader:
        step(model, optimizer, batch)
    assert optimizer.steps_taken == 9
    return flat(model)


def preprocessed(model, optimizer, batch):
    train_step(model, optimizer, ((2 * batch[0].double()).to("cpu", torch.float32) / 2, batch[1]))


def with_evaluation(model, optimizer, batch):
    inputs, targets = batch
    loss = cross_entropy(model(inputs), targets)
    model(torch.ones(1, 5))
    with torch.inference_mode():
        model.eval()(torch.ones(30, 5))
    model.zero_grad()
    loss.backward()
    optimizer.step()


def with_gradients_of_the_inputs(model, optimizer, batch):
    optimizer.zero_grad()
    inputs = batch[0].clone().requires_grad_()
    [slope] = torch.autograd.grad(model(inputs).square().sum(), inputs)
    assert slope.all()
    cross_entropy(model(batch[0]), batch[1]).backward()
    optimizer.step()


def with_closure(model, optimizer, batch):
    optimizer.step(lambda: cross_entropy(model(batch[0]), batch[1]).backward())


def through_the_original_model(model, optimizer, batch):
    train_step(model._module, optimizer, batch)


def with_snapshots(model, optimizer, batch):
    with torch.no_grad():
        assert torch.equal(copy.deepcopy(model)(batch[0]), model(batch[0]))
    train_step(model, optimizer, batch)


@pytest.mark.parametrize("name", ["fixed", "poisson-correlated"])
@pytest.mark.parametrize(
    "step",
    [
        preprocessed,
        with_evaluation,
        with_gradients_of_the_inputs,
        with_closure,
        through_the_original_model,
        with_snapshots,
    ],
)
def test_other_ways_to_write_the_loop_train_the_same_model(name, step):
    assert np.array_equal(finished(name, step), finished(name))


@pytest.mark.parametrize("physical", [None, 2])
def test_a_new_iterator_for_every_batch_continues_the_run(physical):
    options = {"insecure_seed": 0, "max_physical_batch_size": physical}
    model, optimizer, loader = classifier(named_plan("poisson-correlated"), **options)
    assert all(len(inputs) <= (physical or 18) for inputs, _ in loader)
    while len(loader):
        train_step(model, optimizer, next(iter(loader)))
    assert flat(model) == pytest.approx(finished("poisson-correlated"), abs=1e-6)


def test_a_refilled_input_buffer_is_a_new_batch():
    buffer = torch.empty(4, 5)
    refilled = finished("fixed", lambda m, o, batch: train_step(m, o, (buffer.copy_(batch[0]), batch[1])))
    assert np.array_equal(refilled, finished("fixed"))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("physical", [None, 2])
@pytest.mark.parametrize("built", ["before", "after"])
def test_schedulers_and_groups_set_each_steps_rate(built, physical):
    plan, model = named_plan("poisson-correlated", lr_scale=4.0), nn.Linear(1, 2)
    groups = [{"params": [model.weight], "lr": 1.0}, {"params": [model.bias], "lr": 0.1}]
    original = torch.optim.SGD(groups)
    scheduler = LambdaLR(original, lambda step: 1 / (1 + step)) if built == "before" else None
    _, optimizer, loader = make_private(plan, model, original, numbered(18), max_physical_batch_size=physical)
    scheduler = scheduler or LambdaLR(optimizer, lambda step: 1 / (1 + step))
    for inputs, _ in loader:
        before, step = flat(model), optimizer.steps_taken
        model(inputs).mean().backward()
        optimizer.step()
        if optimizer.updated:
            expected = torch.cat([model.weight.grad[:, 0], 0.1 * model.bias.grad]) / (1 + step)
            assert before - flat(model) == pytest.approx(expected.numpy(), abs=1e-5)
            scheduler.step()
    assert scheduler.last_epoch == plan.steps


@pytest.mark.parametrize("build", [lambda o: LambdaLR(o, lambda _: 1.0), lambda o: StepLR(o, 1)])
def test_a_scheduler_stepped_for_each_physical_batch_is_refused(build):
    model, optimizer, loader = classifier(named_plan("fixed"), max_physical_batch_size=2)
    scheduler, batches = build(optimizer), iter(loader)
    train_step(model, optimizer, next(batches))
    scheduler.step()
    with pytest.raises(NoiseplanError, match=r"if optimizer\.updated"):
        train_step(model, optimizer, next(batches))


def test_a_loop_goes_on_after_ctrl_c_inside_a_layer():
    def interrupt(*_):
        raise KeyboardInterrupt

    def step(model, optimizer, batch):
        with model._module[2].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
            model(batch[0])
        train_step(model, optimizer, batch)

    assert np.array_equal(finished("fixed", step), finished("fixed"))


def test_a_scaled_loop_goes_on_after_a_refusal():
    scaler = torch.amp.GradScaler("cpu")

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        scaler.scale(cross_entropy(model(batch[0][1:]), batch[1][1:])).backward()
        with pytest.raises(NoiseplanError, match="`getitem`"):
            scaler.step(optimizer)
        optimizer.zero_grad()
        scaler.scale(cross_entropy(model(batch[0]), batch[1])).backward()
        scaler.step(optimizer)
        scaler.update()

    assert finished("fixed", step) == pytest.approx(finished("fixed"), abs=1e-6)


def test_a_step_hook_sees_each_release_and_replaces_nothing():
    plan, seen = named_plan("poisson"), []
    model, optimizer, loader = classifier(plan, max_physical_batch_size=2)
    optimizer.attach_step_hook(lambda o: seen.append(o.steps_taken))
    for batch in loader:
        assert optimizer.noise_multiplier == plan.noise_multipliers[optimizer.steps_taken]
        train_step(model, optimizer, batch)
    assert seen == list(range(1, 10))
    assert optimizer.epsilon_spent() == plan.epsilon


def test_a_growing_loss_scale_is_reported():
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        scaler.scale(cross_entropy(model(batch[0]), batch[1])).backward()
        scaler.step(optimizer)
        scaler.update()

    with pytest.warns(UserWarning, match="growth_interval"):
        assert finished("poisson", step) == pytest.approx(finished("poisson"), abs=1e-6)


def true_epsilon(plan, steps):
    period = plan.sampling.period(plan.bands)
    uses = [plan.noise_multipliers[:steps][first::period] for first in range(min(period, steps))]
    if not isinstance(plan.sampling, Poisson):
        sensitivity = 2 if plan.sampling.adjacency == "replace-one" else 1
        return max(get_epsilon_gaussian(np.sum(s**-2) ** -0.5 / sensitivity, plan.delta) for s in uses)
    epsilons = []
    for sigmas in uses:
        options = {"sampling_prob": plan.bands * plan.sampling.rate, "value_discretization_interval": 2e-3}
        total, *rest = (from_gaussian_mechanism(sigma, **options) for sigma in sigmas)
        for other in rest:
            total = total.compose(other)
        epsilons.append(total.get_epsilon_for_delta(plan.delta))
    return max(epsilons)


@pytest.mark.parametrize("name", SAMPLINGS)
def test_the_epsilon_spent_so_far(name):
    plan = named_plan(name)
    model, optimizer, loader = classifier(plan)
    assert optimizer.epsilon_spent() == 0
    for step, batch in enumerate(loader, 1):
        train_step(model, optimizer, batch)
        if step in (1, 5):
            assert optimizer.epsilon_spent() == pytest.approx(true_epsilon(plan, step), rel=0.01)
    assert optimizer.epsilon_spent() == plan.epsilon


def test_epsilon_spent_starts_at_the_selection_charge_and_needs_a_delta():
    _, optimizer, _ = classifier(named_plan("fixed", budget=Budget(rho=10, selection_rho=0.5)))
    assert get_epsilon_gaussian(1, 1e-5) <= optimizer.epsilon_spent(1e-5) <= 0.5 + np.sqrt(2 * np.log(1e5))
    with pytest.raises(NoiseplanError, match="no delta"):
        optimizer.epsilon_spent()


class Pair(NamedTuple):
    left: torch.Tensor
    right: torch.Tensor


@pytest.mark.parametrize("collate_fn", [None, lambda records: UserDict(default_collate(records))])
def test_nested_records_and_their_empty_batches(collate_fn):
    records = [
        {"inputs": {"pair": Pair(torch.randn(2), torch.randn(2))}, "label": i % 2, "name": f"record {i}"}
        for i in range(18)
    ]
    model = Composed(
        lambda m, pair: m.layer((pair.left + pair.right).view(len(pair.left), -1)), layer=nn.Linear(2, 2)
    )
    plan, optimizer = plan_of(Poisson(batch_size=1, records=18), 12), torch.optim.Adam(model.parameters())
    model, optimizer, loader = make_private(
        plan, model, optimizer, records, collate_fn=collate_fn, insecure_seed=0
    )
    sizes = []
    for batch in loader:
        sizes.append(len(batch["label"]))
        assert len(batch["name"]) == len(batch["inputs"]["pair"].right) == sizes[-1]
        cross_entropy(model(**batch["inputs"]), batch["label"]).backward()
        optimizer.step()
    assert 0 in sizes
    assert optimizer.steps_taken == 12
    assert np.isfinite(flat(model)).all()


@pytest.mark.parametrize("num_workers", [0, 1])
def test_any_dataset_gives_the_batches_of_a_tensor_dataset(num_workers):
    plan = plan_of(Poisson(batch_size=2, records=18), 20, 3)

    def batches(dataset, **options):
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters())
        _, _, loader = make_private(
            plan, model, optimizer, dataset, insecure_seed=0, max_physical_batch_size=2, **options
        )
        found = []
        for inputs, numbers in loader:
            model(inputs).mean().backward()
            optimizer.step()
            found.append(numbers.tolist())
        return found

    expected = batches(numbered(18))
    assert [] in expected
    assert batches(Subset(numbered(18), range(18)), num_workers=num_workers) == expected


def test_a_frozen_parameter_stays_put_despite_an_old_gradient():
    model = nn.Linear(1, 2)
    model(torch.ones(1, 1)).sum().backward()
    bias = model.bias.requires_grad_(False).clone()
    plan = plan_of(FixedOrder(batch_size=4, records=18), 2)
    _, optimizer, loader = make_private(plan, model, torch.optim.SGD(model.parameters()), numbered(18))
    for inputs, _ in loader:
        model(inputs).mean().backward()
        optimizer.step()
    assert torch.equal(model.bias, bias)


def test_a_model_saved_whole_in_the_middle_of_a_step_holds_no_records():
    model, _, loader = classifier(named_plan("fixed"))
    inputs, _ = next(iter(loader))
    outputs = model._module[0](inputs)
    outputs.sum().backward()
    torch.save(model, file := io.BytesIO())
    assert model._module[0].weight.detach().numpy().tobytes() in file.getvalue()
    for secret in (inputs, outputs.detach()):
        assert secret.numpy().tobytes() not in file.getvalue()
    assert np.array_equal(flat(copy.deepcopy(model)), flat(model))


def test_the_standard_module_is_an_ordinary_model_again():
    model, optimizer, loader = classifier(named_plan("fixed"))
    train_step(model, optimizer, next(iter(loader)))
    plain = model.to_standard_module()
    plain.zero_grad()
    plain(torch.ones(2, 5)).sum().backward()
    assert plain[2].bias.grad.tolist() == [2, 2, 2]


@pytest.mark.parametrize("zero_first", [True, False])
def test_a_scaled_loop_may_skip_the_passes_of_an_empty_batch(zero_first):
    plan, scaler = plan_of(Poisson(batch_size=1, records=18), 12), torch.amp.GradScaler("cpu")
    (model, optimizer, loader), plain = (classifier(plan, insecure_seed=0) for _ in range(2))
    sizes = []
    for inputs, targets in loader:
        if zero_first:
            optimizer.zero_grad()
        if len(inputs) or not sizes:  # a scaler that has never scaled refuses to step
            scaler.scale(cross_entropy(model(inputs), targets)).backward()
        scaler.step(optimizer)
        scaler.update()
        if not zero_first:
            model.zero_grad()
        sizes.append(len(inputs))
    for batch in plain[2]:
        train_step(*plain[:2], batch)
    assert 0 in sizes[1:]
    assert flat(model) == pytest.approx(flat(plain[0]), abs=1e-5)


SCHEDULERS = {
    "chained": lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7),
    "from-initial": lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: 1 / (1 + t)),
}


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_scale_lr_survives_schedulers_and_resuming(name, restarts):
    def trained(rate, scale_lr):
        def start():
            def with_scheduler(parameters, lr):
                schedulers[:] = [SCHEDULERS[name](optimizer := torch.optim.Adam(parameters, rate))]
                return optimizer

            return *classifier(
                plan, optimizer=with_scheduler, insecure_seed=0, scale_lr=scale_lr
            ), *schedulers

        schedulers = []
        model, optimizer, loader, scheduler = start()
        while len(loader):
            train_step(model, optimizer, next(iter(loader)))
            scheduler.step()
            if restarts:
                states = [part.state_dict() for part in (model, optimizer, scheduler)]
                model, optimizer, loader, scheduler = start()
                for part, state in zip((model, optimizer, scheduler), states, strict=True):
                    part.load_state_dict(state)
        return flat(model)

    plan = named_plan("fixed-correlated", lr_scale=4.0)
    assert trained(0.01, True) == pytest.approx(trained(0.04, False), abs=1e-6)
    assert trained(0.01, True) != pytest.approx(trained(0.01, False), abs=1e-2)


def test_a_default_device_moves_no_generator_and_no_index():
    expected = finished("fixed-correlated")
    model, optimizer, loader = classifier(named_plan("fixed-correlated"), insecure_seed=0)
    with torch.device("meta"):
        for batch in loader:
            assert optimizer.state_dict()["noiseplan"]["assignment"].device.type == "cpu"
            train_step(model, optimizer, batch)
    assert np.array_equal(flat(model), expected)
