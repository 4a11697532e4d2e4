"""One odd record among many is never simulated in a whole batch, wherever the seed puts it."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

import noiseplan as npl
from noiseplan.descriptions.problem import problem_of
from noiseplan.simulate.network.isolated import Isolated

RECORDS, TOKENS = 400, 48


class OwnLoss(nn.Module):
    """Reads its labels among its inputs, as a language model does."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(5, 4)

    def forward(self, values, labels):
        return cross_entropy(self.head(values).mT, labels, ignore_index=2)


class Noisy(nn.Linear):
    def forward(self, values):
        return super().forward(values + torch.randn_like(values))


def labelled(odd, count=1):
    labels = 3 * torch.randint(2, (RECORDS,))
    labels[torch.randperm(RECORDS)[:count]] = odd
    return TensorDataset(torch.randn(RECORDS, 5), labels)


def one_padded_text():
    labels = torch.tensor([0, 3]).repeat(RECORDS, TOKENS // 2)
    labels[RECORDS // 2, -2:] = 2
    return [((torch.randn(TOKENS, 5), row), 0) for row in labels]


def one_heavy_record():
    weights = torch.ones(RECORDS).index_fill(0, torch.randint(RECORDS, (1,)), 1.5)
    return [(values, (label, weight)) for (values, label), weight in zip(labelled(0), weights, strict=True)]


def weighted(outputs, targets):
    return (cross_entropy(outputs, targets[0], reduction="none") * targets[1]).sum() / targets[1].sum()


def class_weighted(outputs, labels):
    return cross_entropy(outputs, labels, torch.tensor([1.0, 1.2, 1, 1]))


COUPLED = {
    "1% ignored": lambda: (nn.Linear(5, 4), nn.CrossEntropyLoss(), labelled(-100, RECORDS // 100)),
    "an ignored class": lambda: (nn.Linear(5, 4), nn.CrossEntropyLoss(ignore_index=2), labelled(2)),
    "a weighted class": lambda: (nn.Linear(5, 4), class_weighted, labelled(1)),
    "a weighted record": lambda: (nn.Linear(5, 4), weighted, one_heavy_record()),
    "the model's own loss": lambda: (OwnLoss(), lambda loss, _: loss, one_padded_text()),
    "a model that always draws": lambda: (Noisy(5, 4), nn.CrossEntropyLoss(), labelled(-100)),
}


def recipe(model, loss, data):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return npl.Recipe(
        model, loss, optimizer, public_data=data, steps=3, clip=1, sampling=npl.AnyBatches(batch_size=8)
    )


def federated(model, loss, data):
    return npl.Federated(
        model,
        loss,
        torch.optim.SGD(model.parameters(), 1),
        public_clients=[torch.utils.data.Subset(data, range(k, RECORDS, 20)) for k in range(20)],
        rounds=2,
        clip=1,
        sampling=npl.AnyBatches(batch_size=4),
        local_optimizer=torch.optim.SGD(model.parameters(), 0.1),
    )


def is_isolated(training):
    return isinstance(training.network, Isolated) and training.network.loss_is_mean


def opened(task, seed):
    with problem_of(task).simulate("loss", seed, npl.Options(), lambda runs: None) as simulation:
        return simulation.training


@pytest.mark.parametrize("name", COUPLED)
def test_a_rare_divisor_sees_one_record_on_every_seed(name):
    for seed in range(10):
        torch.manual_seed(seed)
        assert is_isolated(opened(recipe(*COUPLED[name]()), seed))


def test_so_does_a_divisor_on_a_record_that_looks_like_any_other():
    def loss(outputs, targets):
        counted = targets != 0.25
        return ((outputs - targets).square() * counted).sum() / counted.sum()

    for seed in range(10):
        torch.manual_seed(seed)
        targets = torch.randn(RECORDS, 3)
        targets[37 * seed, 1] = 0.25
        data = TensorDataset(torch.randn(RECORDS, 5), targets)
        assert is_isolated(opened(recipe(nn.Linear(5, 3), loss, data), seed))


@pytest.mark.parametrize(("kind", "way"), [(nn.Linear, "Perceptron"), (Noisy, "Isolated")])
def test_ignored_labels_hide_neither_the_reduction_nor_a_perceptron(kind, way):
    for seed in range(5):
        torch.manual_seed(seed)
        model, data = nn.Sequential(kind(5, 16), nn.ReLU(), nn.Linear(16, 4)), labelled(-100, 40)
        for loss, is_mean in (npl.token_loss, True), (nn.CrossEntropyLoss(reduction="sum"), False):
            training = opened(recipe(model, loss, data), seed)
            assert (type(training.gradients).__name__, training.network.loss_is_mean) == (way, is_mean)


def test_token_loss_is_let_through_on_padded_texts():
    torch.manual_seed(0)
    labels = torch.randint(4, (RECORDS, 6)).where(torch.arange(6) < torch.randint(7, (RECORDS, 1)), -100)
    task = recipe(nn.Linear(5, 4), npl.token_loss, TensorDataset(torch.randn(RECORDS, 6, 5), labels))
    assert npl.design(task, npl.Budget(rho=1), "linearized").loss_reduction == "mean"


def test_clients_with_a_rare_ignored_label_train_one_by_one():
    for seed in range(3):
        torch.manual_seed(seed)
        assert not opened(federated(*COUPLED["1% ignored"]()), seed).gradients.mapped
        assert opened(federated(nn.Linear(5, 4), nn.CrossEntropyLoss(), labelled(1)), seed).gradients.mapped


@pytest.mark.parametrize("build", [recipe, federated])
@pytest.mark.parametrize("label", [4, -1])
def test_a_label_out_of_range_is_named(label, build):
    for seed in range(5):
        torch.manual_seed(seed)
        data = labelled(-100, 40)
        data.tensors[1][50 * seed] = label
        with pytest.raises(npl.NoiseplanError, match=f"out of range.*Target {label} "):
            opened(build(nn.Linear(5, 4), nn.CrossEntropyLoss(reduction="sum"), data), seed)


def test_clients_with_a_gradient_mask_are_refused():
    model = nn.Linear(5, 4)
    model.bias.register_hook(lambda gradient: gradient * torch.tensor([0, 1, 1, 1]))
    with pytest.raises(npl.NoiseplanError, match="masks its gradient"):
        opened(federated(model, nn.CrossEntropyLoss(), labelled(1)), 0)
