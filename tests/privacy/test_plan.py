import copy
import dataclasses
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest

from noiseplan import AnyBatches, Budget, NoiseplanError, Plan
from noiseplan.privacy.geometry import Geometry
from noiseplan.privacy.storage.sealed import checksum
from noiseplan.privacy.strategy import Strategy

# All but the last are from the first release. Never regenerate one: every later release must open it.
SAMPLES = {
    "plain": "9a7aa192f721905a8dcc18d58e187f9bef22000f60315fe49e5a1088565b707f",
    "banded": "5cb29d6753d22d6dd696c5689a5d61347360706a0ab9c77056f14085bd7f11ee",
    "toeplitz": "01d962373b417c8cd71c63d4c3b017ebcfea687ca37fd83786d947b9072e2f1c",
    "geometry": "4a1b3f1872cd2204b45c2b4cde98ce826e2810095d188ca3c8ebb5ae412fbb89",
}
LAYER = {"place": 0, "name": "", "width": 2, "probes": 0}


def sample(name):
    return Path(__file__).parent / "samples" / f"format{2 if name == 'geometry' else 1}-{name}.json"


def test_a_plan_for_clients_says_so_and_is_another_run(tmp_path):
    records = Plan.load(sample("plain"))
    dataclasses.replace(records, privacy_unit="client").save(tmp_path / "plan.json")
    clients = Plan.load(tmp_path / "plan.json")
    stated = " ".join(clients.certificate.assumptions)
    assert clients.privacy_unit == "client"
    assert "Each client joins each cohort" in stated
    assert "server is trusted" in stated
    assert clients.epsilon == records.epsilon
    assert clients.fingerprint != records.fingerprint


@pytest.fixture
def load_text(tmp_path):
    def load(text):
        (tmp_path / "plan.json").write_bytes(text.encode())
        return Plan.load(tmp_path / "plan.json")

    return load


def edited(name, place, value):
    content = node = json.loads(sample(name).read_text())
    *parents, last = [int(key) if key.isdigit() else key for key in place.split(".")]
    for key in parents:
        node = node[key]
    node[last] = value
    return content


@pytest.mark.parametrize("name", SAMPLES)
def test_each_format_opens_and_survives_every_kind_of_copy(name, tmp_path):
    plan = Plan.load(sample(name))
    stated = json.loads(sample(name).read_text())
    assert plan.fingerprint == SAMPLES[name]
    assert plan.noise_multipliers.tolist() == stated["noise_multipliers"]
    unit = "rho" if plan.budget.rho else "epsilon"
    assert getattr(plan, unit) == pytest.approx(stated["certificate"][unit], rel=1e-3)
    np.testing.assert_allclose(np.linalg.norm(plan.strategy().toarray(), axis=0), 1)
    plan.save(tmp_path / "plan.json")
    saved = json.loads((tmp_path / "plan.json").read_text())
    assert (saved["version"], list(saved), saved.get("geometry")) == (
        stated["version"],
        list(stated),
        stated.get("geometry"),
    )
    for other in (Plan.load(tmp_path / "plan.json"), pickle.loads(pickle.dumps(plan)), copy.deepcopy(plan)):
        assert other == plan
        assert hash(other) == hash(plan)
        assert other.certificate == plan.certificate
        assert (other.strategy() != plan.strategy()).nnz == 0
        for array in (other.noise_multipliers, other.charges, other.correlation.values):
            with pytest.raises(ValueError, match="WRITEABLE"):
                array.flags.writeable = True


def test_a_plan_keeps_its_own_copy_and_is_frozen():
    sigmas, notes = np.array([2.0, 2.0]), Plan.load(sample("plain")).notes
    plan = Plan(sigmas, sampling=AnyBatches(batch_size=1), budget=Budget(rho=1), clip=1, notes=notes)
    sigmas[0] = 0.1
    assert (plan.charges.tolist(), plan.rho, plan.epsilon, plan.bands) == ([0.5, 0.5], 1, None, 1)
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.clip = 2


def test_the_fingerprint_covers_training_and_not_advice():
    plan = Plan.load(sample("banded"))
    changes = {
        "noise_multipliers": np.nextafter(plan.noise_multipliers, 100),
        "sampling": dataclasses.replace(plan.sampling, records=1001),
        "correlation": Strategy.toeplitz([1, 1, 1], 12),
        "clip": 0.6,
        "smooth_clip": False,
        "loss_reduction": "mean",
    }
    for name, value in changes.items():
        assert dataclasses.replace(plan, **{name: value}).fingerprint != plan.fingerprint, name
    advised = dataclasses.replace(plan, lr_scale=3)
    assert advised.fingerprint == plan.fingerprint
    assert advised != plan


@pytest.mark.parametrize(
    ("place", "value"),
    [
        ("shares.2", 0.1),
        ("shares", [0.3, 0.3]),
        ("refreshes.2", 5),
        ("damping", 2),
        ("decay", 1),
        ("layers.2.place", 2),
        ("layers.2.width", 6),
        ("layers.2.probes", 4),
        ("layers.1.known", []),
        ("layers.1.known.0.strength", 0.4),
        ("layers.1.known.0.vector.0", 0.1),
        ("layers.0.name", "wrapped.body.0"),
    ],
)
def test_the_fingerprint_covers_all_of_a_geometry_but_its_names(place, value):
    plan, changed = Plan.load(sample("geometry")), edited("geometry", f"geometry.{place}", value)
    other = dataclasses.replace(plan, geometry=Geometry(**changed["geometry"]))
    assert (other.fingerprint == plan.fingerprint) == place.endswith("name")
    assert other.certificate == plan.certificate


def test_a_step_shares_exactly_one_clip_between_its_gradient_and_its_moments():
    geometry = Plan.load(sample("geometry")).geometry
    moments = [2 * geometry.moment_scale(step) ** 2 for step in range(6)]  # two of its layers release one
    assert moments == pytest.approx([0.3, 0.3, 0, 0.25, 0, 0])
    assert [1 - geometry.gradient_scale(step) ** 2 for step in range(6)] == pytest.approx(moments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"budget": Budget(epsilon=1.99, delta=1e-5)}, "overspent"),
        ({"budget": Budget(epsilon=2, delta=1e-5, selection_rho=0.01)}, "overspent"),
        ({"correlation": Strategy.toeplitz([1, 1, 1, 1], 12)}, "overspent"),
        ({"correlation": Strategy.identity(11)}, "12 steps"),
        ({"budget": Budget(rho=100)}, "Use Budget"),
        ({"clip": float("nan")}, "clip"),
        ({"geometry": True}, "geometry"),
        ({"lr_scale": 0}, "lr_scale"),
        ({"loss_reduction": "none"}, "loss_reduction"),
    ],
)
def test_a_plan_refuses(change, message):
    with pytest.raises(NoiseplanError, match=message):
        dataclasses.replace(Plan.load(sample("plain")), **change)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: json.dumps(json.loads(text), indent="\t", sort_keys=True),
        lambda text: json.dumps(json.loads(text, parse_int=float)),
        lambda text: text.replace(".0,", ","),
    ],
)
@pytest.mark.parametrize("name", ["banded", "geometry"])
def test_saving_again_in_another_layout_is_not_an_edit(name, resave, load_text):
    assert load_text(resave(sample(name).read_text())) == Plan.load(sample(name))


def test_truncation_at_any_point_is_named(load_text):
    text = sample("banded").read_text().rstrip()
    for length in [*range(0, len(text), 7), len(text) - 1]:
        with pytest.raises(NoiseplanError, match=r"plan\.json: It is truncated"):
            load_text(text[:length])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(edited("plain", "noise_multipliers.3", 9.0)), "edited"),
        (json.dumps(edited("plain", "clip", 2.0)), "edited"),
        (json.dumps(edited("geometry", "geometry.shares.0", 0.2)), "edited"),
        (json.dumps(edited("plain", "version", 99)), "newer.*Upgrade"),
        (sample("plain").read_text().replace('"clip"', '"clip": 5, "clip"'), "appears twice"),
        ('{"a": 1}', "not a noiseplan plan"),
        ("1.5\n2.5\n", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
    ],
    ids=range(8),
)
def test_damaged_files(text, message, load_text):
    with pytest.raises(NoiseplanError, match=message):
        load_text(text)


@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        ("plain", "noise_multipliers.3", 0.5, "overspent"),
        ("plain", "noise_multipliers.3", float("nan"), "noise_multipliers.3 is invalid"),
        ("plain", "sampling.records", 500, "overspent"),
        ("plain", "sampling.records", None, "sampling.records"),
        ("plain", "certificate.epsilon", 1.98, "states epsilon 1.98"),
        ("plain", "certificate.epsilon", None, "states epsilon"),
        ("plain", "certificate.delta", 1e-6, "states delta"),
        ("plain", "certificate.rho", 0.1, "states rho"),
        ("plain", "certificate.adjacency", "replace-one", "states adjacency"),
        ("plain", "privacy_unit", "household", "privacy_unit"),
        ("plain", "steps", 11, "states 11 steps"),
        ("plain", "clip", "1", "clip is invalid"),
        ("plain", "clip", 10**400, "clip is invalid"),
        ("plain", "surprise", 1, "surprise"),
        ("banded", "certificate.rho", 0.4, "states rho"),
        ("banded", "correlation.values.1.4", 0.9, "Column 4 .* norm"),
        ("banded", "correlation.values.2.11", 0.1, "do not fit"),
        ("banded", "correlation.values.1", [0.1], "differ in length"),
        ("banded", "correlation.values", [], "missing"),
        ("banded", "correlation.bands", 2, "not the 2 banded bands"),
        ("banded", "sampling.records", 700, "separation"),
        ("banded", "sampling", {"kind": "any-batches", "batch_size": 250}, "AnyBatches"),
        ("toeplitz", "correlation.values.0", -1, "diagonal"),
        ("toeplitz", "correlation", {"kind": "toeplitz", "bands": 12, "values": [1] * 12}, "overspent"),
        ("plain", "version", 2, "edited"),
        ("geometry", "version", 1, "edited"),
        ("geometry", "geometry.shares.0", 1, "shares.0 is invalid"),
        ("geometry", "geometry.shares.0", -0.1, "shares.0 is invalid"),
        ("geometry", "geometry.shares.0", float("nan"), "shares.0 is invalid"),
        ("geometry", "geometry.refreshes.0", 1.5, "refreshes.0 is invalid"),
        ("geometry", "geometry.damping", 0, "damping is invalid"),
        ("geometry", "geometry.decay", 1.1, "decay is invalid"),
        ("geometry", "geometry.layers", [], "layers is invalid"),
        ("geometry", "geometry.layers", [LAYER], "no layer releases"),
        ("geometry", "geometry.layers", [LAYER | {"width": 2**15, "probes": 2**15}], "moments pass"),
        ("geometry", "geometry.layers.0.place", 1, "appears twice"),
        ("geometry", "geometry.layers.0.place", -1, "place is invalid"),
        ("geometry", "geometry.layers.1.probes", 7, "do not fit its width"),
        ("geometry", "geometry.layers.1.known.0.vector", [1], "do not fit its width"),
        ("geometry", "geometry.layers.1.known.0.vector.0", 1e30, "vector.0 is invalid"),
        ("geometry", "geometry.layers.1.known.0.strength", "1", "strength is invalid"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_fresh_checksum_does_not_make_a_plan_valid(name, place, value, message, load_text):
    content = edited(name, place, value)
    del content["checksum"]
    with pytest.raises(NoiseplanError, match=message):
        load_text(json.dumps(content | {"checksum": checksum(content)}))


def test_unreadable_paths(tmp_path):
    (tmp_path / "model.pt").write_bytes(b"\x80\x02\xff")
    for name, message in (("absent.json", "Check the path"), (".", "Check the path"), ("model.pt", "UTF-8")):
        with pytest.raises(NoiseplanError, match=message):
            Plan.load(tmp_path / name)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    target = tmp_path / "plan.json"
    target.write_text("old")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(NoiseplanError, match="No space left"):
        Plan.load(sample("banded")).save(target)
    assert target.read_text() == "old"
    assert list(tmp_path.iterdir()) == [target]
