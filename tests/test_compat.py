"""What Opacus scripts pass. tests/test_manual.py runs the script of docs/from-opacus.md."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SubsetRandomSampler, TensorDataset

import noiseplan as npl
from noiseplan import compat
from noiseplan.compat import BatchMemoryManager, PrivacyEngine

RECORDS = TensorDataset(torch.linspace(-1, 1, 80).view(40, 2), torch.arange(40) % 2)


@pytest.fixture
def port(monkeypatch):
    monkeypatch.setattr(compat, "design", partial(npl.design, method="uniform"))

    def call(engine=None, data_loader=None, **options):
        model = nn.Linear(2, 2)
        return (engine or PrivacyEngine()).make_private_with_epsilon(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), 0.1),
            data_loader=DataLoader(RECORDS, 12) if data_loader is None else data_loader,
            **{"target_epsilon": 8, "target_delta": 1e-5, "epochs": 2, "max_grad_norm": 1.0} | options,
            poisson_sampling=False,
        )

    return call


def test_ghost_clipping_a_collate_fn_and_a_memory_manager(port):
    def collate(records):
        return dict(zip("xy", map(torch.stack, zip(*records, strict=True)), strict=True))

    engine, seen = PrivacyEngine(accountant="rdp", secure_mode=True), []
    assert engine.get_epsilon(1e-5) == 0
    model, optimizer, criterion, loader = port(
        engine, DataLoader(RECORDS, 12, collate_fn=collate), grad_sample_mode="ghost", loss_reduction="sum"
    )
    for _ in range(2):
        with BatchMemoryManager(data_loader=loader, max_physical_batch_size=5, optimizer=optimizer) as parts:
            for batch in parts:
                criterion(model(batch["x"]), batch["y"]).backward()
                optimizer.step()
                assert len(batch["x"]) == 4
        seen.append((optimizer.steps_taken, len(loader), engine.accountant.get_epsilon(1e-5)))
    halfway = npl.certify(engine.plan.noise_multipliers[:3], engine.plan.sampling, 1e-5).epsilon
    assert seen == [(3, 3, halfway), (6, 3, pytest.approx(8, abs=0.01))]
    assert (optimizer.secure_mode, optimizer.loss_reduction, criterion.reduction) == (True, "sum", "sum")
    with pytest.warns(UserWarning, match="The plan has 2 epochs"):
        assert not list(loader)
    with pytest.raises(npl.NoiseplanError, match="already runs a plan"):
        port(engine)


def test_a_distributed_samplers_batches_are_added_up(port):
    _, optimizer, _ = port(None, DataLoader(RECORDS, 5, sampler=DistributedSampler(RECORDS, 4, 0)))
    assert optimizer.expected_batch_size == 20


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"data_loader": DataLoader(RECORDS, 4, sampler=SubsetRandomSampler(range(20)))}, "use a Subset"),
        ({"data_loader": DataLoader(RECORDS, 4, sampler=RandomSampler(RECORDS, num_samples=8))}, "sampler"),
        ({"data_loader": DataLoader(RECORDS, batch_sampler=[[0, 1]])}, "sampler"),
        ({"data_loader": RECORDS}, "must be a DataLoader"),
        ({"clipping": "adaptive"}, "clipping='adaptive'"),
        ({"batch_first": False}, "batch_first=False"),
        ({"noise_generator": torch.Generator()}, "noise_generator"),
        ({"loss_reduction": "none"}, "loss_reduction"),
        ({"max_grad_norm": [1.0, 1.0]}, "max_grad_norm"),
    ],
)
def test_what_a_plan_cannot_follow(port, options, match):
    with pytest.raises(npl.NoiseplanError, match=match):
        port(**options)


def test_the_rest_of_opacuss_engine_is_refused_with_what_to_do():
    with pytest.raises(npl.NoiseplanError, match="save the model's and the optimizer's state_dict"):
        PrivacyEngine().save_checkpoint()
    with pytest.raises(npl.NoiseplanError, match="Pass the loader that"):
        BatchMemoryManager(data_loader=DataLoader(RECORDS), max_physical_batch_size=2, optimizer=None)


@pytest.mark.parametrize("poisson_sampling", [True, False])
def test_a_plan_from_the_exact_length_does_not_claim_to_hide_it(poisson_sampling, tmp_path):
    optimizer, engine = torch.optim.SGD((model := nn.Linear(2, 2)).parameters()), PrivacyEngine()
    _, optimizer, _ = engine.make_private_with_epsilon(
        module=model,
        optimizer=optimizer,
        data_loader=DataLoader(RECORDS, 20),
        target_epsilon=3,
        target_delta=1e-5,
        epochs=1,
        max_grad_norm=1,
        poisson_sampling=poisson_sampling,
    )
    engine.plan.save(tmp_path / "plan.json")
    plan, other = (
        npl.Plan.load(tmp_path / "plan.json"),
        npl.certify([9], npl.Poisson(batch_size=1, records=9), 1e-5),
    )
    assert plan == engine.plan
    for certificate in (plan.certificate, npl.compose([other, plan]), optimizer.progress.certificate()):
        assert certificate.adjacency == "zero-out"
