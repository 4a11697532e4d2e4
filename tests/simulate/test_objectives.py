import pytest
import torch
from torch import nn

from noiseplan.simulate.network.functional import Network
from noiseplan.simulate.network.isolated import Isolated
from noiseplan.simulate.objectives.kinds import HeldOutLoss
from noiseplan.simulate.objectives.lanczos import root_times


def held_out(loss, targets, piece_size=7):
    torch.manual_seed(0)
    model, features = nn.Linear(2, 3, bias=False).double(), torch.randn(20, 2).double()
    network = Network(model, loss, list(model.parameters()))
    return HeldOutLoss(network, (features, targets), piece_size), network.start(), features


def covariance(objective, point):
    probes = objective.probe(point.expand(400, -1), range(0, 40_000, 100))
    return probes.T @ probes / len(probes)


def test_probes_have_half_the_hessian_as_their_covariance():
    targets = torch.arange(20) % 3
    objective, point, features = held_out(nn.CrossEntropyLoss(), targets, 10)
    hessian = torch.autograd.functional.hessian(
        lambda flat: nn.functional.cross_entropy(features @ flat.view(3, 2).T, targets), point
    )
    assert (covariance(objective, point) - hessian / 2).norm() < 0.2 * (hessian / 2).norm()


def test_a_loss_without_curvature_is_probed_by_its_records_gradients():
    objective, point, features = held_out(nn.L1Loss(), torch.full((20, 3), -9.0).double(), 20)
    rows = features.repeat(1, 3) / 3
    expected = rows.T @ rows / 40
    assert (covariance(objective, point) - expected).norm() < 0.2 * expected.norm()


def test_values_do_not_depend_on_the_pieces():
    targets = torch.arange(20) % 3
    objective, point, features = held_out(nn.CrossEntropyLoss(), targets)
    expected = nn.functional.cross_entropy(features @ point.view(3, 2).T, targets)
    assert objective.values(point[None]).item() == pytest.approx(expected.item())


def test_a_classifiers_score_ignores_its_confidence_and_a_regressions_does_not():
    _, point, features = held_out(nn.CrossEntropyLoss(), None)
    labels = (features @ point.view(3, 2).T).argmax(1)
    labels[:4] = (labels[:4] + 1) % 3
    points = torch.stack([2 * point, 4 * point])
    classifier, regression = (
        held_out(nn.CrossEntropyLoss(), labels)[0],
        held_out(nn.MSELoss(), torch.zeros(20, 3).double())[0],
    )
    assert classifier.scores(points)[0].tolist() == pytest.approx(classifier.scores(points)[1].tolist())
    assert regression.scores(points).mean(1).tolist() == pytest.approx(regression.values(points).tolist())


def test_probabilities_are_not_mistaken_for_logits():
    def loss(outputs, labels):
        return nn.functional.binary_cross_entropy(outputs[:, 0].sigmoid(), labels.double())

    objective, point, _ = held_out(loss, torch.arange(20) % 2)
    assert objective.scores(point[None]).mean().item() == pytest.approx(objective.values(point[None]).item())


class Branching(nn.Linear):
    """The records that take each branch depend on the weights."""

    def forward(self, values):
        return torch.stack([row if row[0] > 0 else row.tanh() for row in super().forward(values)])


def test_records_alone_give_the_measures_of_whole_batches_where_those_keep_them_apart():
    torch.manual_seed(0)
    model, records = Branching(2, 3).double(), (torch.randn(20, 2).double(), torch.arange(20) % 3)
    points, found = torch.randn(2, 9).double(), []
    for wrap in (lambda network: network, Isolated):
        network = wrap(Network(model, nn.CrossEntropyLoss(), list(model.parameters())))
        loss = HeldOutLoss(network, records, 7)
        distance = loss.squared_distance(points[:1], points[1:])
        found.append(
            [loss.measures(points, True), loss.gradient(points), loss.probe(points, [0, 1]), distance]
        )
    torch.testing.assert_close(*found)


def test_root_of_the_positive_part():
    torch.manual_seed(0)
    axes, values = (
        torch.linalg.qr(torch.randn(6, 6).double())[0],
        torch.tensor([-1, 0, 0.5, 1, 4, 9]).double(),
    )
    vector = torch.randn(6).double()
    found = root_times(lambda v: axes @ (values * (axes.T @ v)), vector)
    torch.testing.assert_close(found, axes @ (values.clamp(min=0).sqrt() * (axes.T @ vector)))
