"""Clients as Flower's users write them: LoRA, simulated nodes, and the usual mistakes."""

import copy
import re

import numpy as np
import peft
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import adaptiveclipping_mod, fixedclipping_mod
from torch import nn
from torch.nn.utils import parameters_to_vector

import noiseplan as npl
from noiseplan.errors import NoiseplanError
from noiseplan.integrations.flower import NamedClientApp
from noiseplan.integrations.flower._client import NO_UPDATE

from ..support.federation import (
    CLIP,
    AppGrid,
    app_of,
    as_server_app,  # noqa: F401
    client_plan,
    is_training,
    partitions,
    record,
    strategy_of,
    sums,
    vector_model,
)

EVERYONE = npl.FixedOrder(batch_size=3, records=3)


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def server(model, rounds=2, **options):
    optimizer = torch.optim.SGD(trained(model), 1.0)
    plan = client_plan(EVERYONE, rounds)
    return strategy_of(plan, model, optimizer, **{"clients": range(3), "insecure_seed": 0} | options)


def effect(model, grid, initial=lambda model: None, rounds=2):
    """What the clients added to the trained parameters."""
    ends = []
    for where in (grid, AppGrid(None, [])):
        server(own := copy.deepcopy(model), rounds).start(where, initial(own), timeout=5)
        ends.append(parameters_to_vector(trained(own)).detach())
    return ends[0] - ends[1]


def lora(dtype=torch.float32, seed=0, **options):
    torch.manual_seed(seed)
    base = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)).to(dtype)
    return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["0"], **options))


def nudged(model):
    with torch.no_grad():
        for parameter in trained(model):
            parameter += 0.001
    return model


def by_state_dict(model, state):
    model.load_state_dict(state, strict=False)
    return {key: value.float() for key, value in nudged(model).state_dict().items()}


def by_adapter_state(model, state):
    peft.set_peft_model_state_dict(model, state)
    return peft.get_peft_model_state_dict(nudged(model))


def adapter_state(model):
    return ArrayRecord(peft.get_peft_model_state_dict(model))


@pytest.mark.parametrize(
    ("exchange", "initial", "options"),
    [
        (by_state_dict, lambda model: None, {}),
        (by_state_dict, lambda model: None, {"dtype": torch.bfloat16}),
        (by_state_dict, lambda model: None, {"modules_to_save": ["2"]}),
        (by_adapter_state, lambda model: None, {}),
        (by_adapter_state, adapter_state, {"dtype": torch.bfloat16}),
        (by_adapter_state, adapter_state, {"modules_to_save": ["2"], "use_dora": True}),
    ],
)
def test_only_the_trained_values_travel_either_way(exchange, initial, options):
    """A client that failed to load them would reply with the difference of two random starts."""
    model = lora(**options)
    grid = AppGrid(app_of(lambda state, _: exchange(lora(seed=1, **options), state)), partitions(3))
    found = effect(model, grid, initial)
    assert not grid.errors
    torch.testing.assert_close(found, torch.full_like(found, 0.002), atol=1e-5, rtol=0)
    for message in filter(is_training, [*grid.sent, *grid.replies]):
        assert sum(array.numpy().size for array in message.content["arrays"].values()) == len(found)


def test_a_client_that_needs_the_frozen_weights_is_told_how_to_get_them(caplog):
    model = lora()
    grid = AppGrid(app_of(lambda state, _: load_strictly(state)), partitions(3))

    def load_strictly(state):
        (own := lora(seed=1)).load_state_dict(state)
        assert all(
            map(torch.equal, own.base_model.model[2].parameters(), model.base_model.model[2].parameters())
        )
        return nudged(own).state_dict()

    assert not effect(model, grid).any()
    assert "strict=False, or give the server's start() the whole state_dict" in caplog.text
    found = effect(model, grid, lambda own: ArrayRecord(own.state_dict()))
    torch.testing.assert_close(found, torch.full_like(found, 0.002), atol=1e-5, rtol=0)


def test_a_large_base_stays_out_of_the_checkpoint_and_must_be_the_same_on_restart(tmp_path, monkeypatch):
    monkeypatch.setattr("noiseplan.integrations.flower._server.MOST_SAVED_BASE", 1_000)
    path, grid = tmp_path / "run.pt", AppGrid(app_of(lambda state, _: state), partitions(3))
    server(lora(torch.bfloat16), checkpoint=path).start(grid, num_rounds=1)
    assert "base_model.model.0.base_layer.weight" not in torch.load(path)["server"]["model"]
    with pytest.raises(NoiseplanError, match="Load the same base model"):
        server(lora(torch.bfloat16, seed=1), checkpoint=path)
    resumed, unbroken = (server(lora(torch.bfloat16), checkpoint=x).start(grid).arrays for x in (path, None))
    assert [x.data for x in resumed.values()] == [x.data for x in unbroken.values()]


def test_a_restart_needs_no_seed_for_a_new_head(tmp_path, monkeypatch):
    monkeypatch.setattr("noiseplan.integrations.flower._server.MOST_SAVED_BASE", 600)
    first, second = lora(modules_to_save=["2"]), lora(modules_to_save=["2"])
    second.base_model.model[2].original_module.reset_parameters()
    for model in (first, second):
        server(model, checkpoint=tmp_path / "run.pt")
    assert all(map(torch.equal, first.parameters(), second.parameters()))


def test_a_model_that_is_mostly_trained_travels_whole():
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 3))
    assert list(server(model).start(AppGrid(None, [])).arrays) == list(model.state_dict())


def test_a_resumed_run_sends_what_it_sent_before(tmp_path):
    path, grid, model = tmp_path / "run.pt", AppGrid(None, []), lora()
    server(model, checkpoint=path).start(grid, adapter_state(model), num_rounds=1)
    assert list(server(lora(), checkpoint=path).start(grid, num_rounds=1).arrays) == list(
        adapter_state(model)
    )
    torch.save({key: value for key, value in torch.load(path).items() if key != "sent"}, path)
    assert list(server(lora(), checkpoint=path).start(grid).arrays) == list(model.state_dict())


def test_a_small_base_comes_back_from_the_checkpoint(tmp_path):
    path, grid = tmp_path / "run.pt", AppGrid(app_of(lambda state, _: state), partitions(3))
    server(first := lora(), checkpoint=path).start(grid, num_rounds=1)
    server(second := lora(seed=1), checkpoint=path)
    assert all(map(torch.equal, first.parameters(), second.parameters()))


def own_axis(state, partition):
    state["w"][partition] += 1e6
    return state


@pytest.mark.parametrize("clients", [range(3), ["0", "1", "2"], np.arange(3)])
def test_nodes_with_only_a_partition_id_train(clients):
    model, grid = vector_model(3), AppGrid(app_of(own_axis), partitions(3))
    server(model, clients=clients, min_clients=3).start(grid, timeout=5)
    server(silent := vector_model(3)).start(AppGrid(None, []))
    torch.testing.assert_close(model["w"] - silent["w"], torch.full_like(model["w"], 2 * CLIP / 3))


def test_a_clients_name_comes_before_its_partition_id():
    configs = [{"partition-id": index, "client-name": f"client-00{index}"} for index in range(3)]
    found = sums(client_plan(EVERYONE, 1), AppGrid(app_of(own_axis), configs), timeout=5)
    np.testing.assert_allclose(found, [[1, 1, 1]], atol=1e-9)


def failing(state, partition):
    raise ValueError("patient 4711 has no age")


MISTAKES = {
    "NaN or infinity": lambda: app_of(lambda state, _: {"w": state["w"] * np.nan}),
    "no array 'w'.*module.w": lambda: app_of(lambda state, _: {"module.w": state["w"]}),
    r"shape \(2,\).*shape \(3,\)": lambda: app_of(lambda state, _: {"w": state["w"][:2]}),
    "type int64": lambda: app_of(lambda state, _: {"w": state["w"].long()}),
    "patient 4711": lambda: app_of(failing),
    "clipping mods": lambda: app_of(own_axis, train_mods=[fixedclipping_mod]),
    "Remove Flower's": lambda: app_of(own_axis, train_mods=[adaptiveclipping_mod]),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_reply_that_counts_as_zero_is_explained_to_its_client_alone(words, caplog):
    grid = AppGrid(MISTAKES[words](), partitions(3))
    assert not effect(vector_model(3), grid, rounds=1).any()
    assert grid.errors == [NO_UPDATE] * 3
    told = [each.getMessage() for each in caplog.records if each.name == "noiseplan.client"]
    assert len(told) == 3
    assert all(re.search(words, line) for line in told)


@pytest.mark.parametrize(
    ("name", "message"), [(7, "quoted text"), ("b", "did not address it so"), ("a", NO_UPDATE)]
)
def test_a_client_refuses_a_wrong_name_or_an_empty_reply(name, message, caplog):
    app = NamedClientApp()
    app.train()(lambda request, context: Message(RecordDict(), reply_to=request))
    sent = {"arrays": record({"w": np.ones(2)}), "noiseplan": ConfigRecord({"client-name": "a"})}
    with pytest.raises(NoiseplanError, match=message):
        app(Message(RecordDict(sent), 5, "train"), Context(1, 5, {"client-name": name}, RecordDict(), {}))
    assert ("0 ArrayRecords" in caplog.text) == (name == "a")


@pytest.mark.parametrize(
    ("app", "configs", "words"),
    [
        (lambda: app_of(own_axis, ClientApp), partitions(1), "on NamedClientApp"),
        (lambda: ClientApp(lambda context: NumPyClient().to_client()), partitions(3), "on NamedClientApp"),
        (lambda: app_of(own_axis, mods=[fixedclipping_mod]), partitions(3), "their own logs say why"),
        (lambda: app_of(own_axis), [{}] * 3, "their own logs say why"),
        (lambda: app_of(own_axis), partitions(6)[3:], "names are not in clients"),
    ],
)
def test_clients_that_can_never_take_part_are_refused_without_waiting(app, configs, words, monkeypatch):
    monkeypatch.setattr("noiseplan.integrations.flower._roster.PATIENCE_SECONDS", 0.01)
    strategy = server(vector_model(3), min_clients=None)
    with pytest.raises(NoiseplanError, match=words):
        strategy.start(AppGrid(app(), configs), timeout=60)
    assert strategy.rounds_done == 0


@pytest.mark.parametrize("least", [1, 3])
def test_a_stray_node_that_connects_first_does_not_stop_the_server(least):
    grid = AppGrid(app_of(own_axis), [{}])
    listed, looks = grid.get_node_ids, []

    def get_node_ids():
        looks.append(None)
        if len(looks) == 3:
            grid.configs |= {grid.join(str(config)): config for config in partitions(3)}
        return listed()

    grid.get_node_ids = get_node_ids
    (strategy := server(vector_model(3), min_clients=least)).start(grid, timeout=60)
    assert strategy.rounds_done == 2


def test_a_client_answers_a_server_that_names_no_trained_arrays():
    """As those of earlier releases do, whose state may hold integers such as BatchNorm's count."""
    content = {
        "arrays": record({"w": [1.0], "count": [3]}),
        "noiseplan": ConfigRecord({"client-name": "0"}),
    }
    context = Context(1, 1, {"partition-id": 0}, RecordDict(), {})
    reply = app_of(lambda state, _: state)(Message(RecordDict(content), 1, "train"), context)
    assert list(reply.content["arrays"]) == ["w"]
