"""torch.compile: the model's operations reach the user's backend, and the result is the one-record loop's."""

import copy
import os
import threading
import warnings
import weakref
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.isolation import graphs
from noiseplan.integrations.opacus import make_private
from noiseplan.privacy.sampling import Poisson

from ..gradients.stock import STOCK
from ..support.loops import TEST_DEVICE, Composed, flat
from ..support.plans import plan_of
from ..support.truth import by_training, clipped, error, everyone, own_gradients

pytestmark = pytest.mark.filterwarnings("error:.*cannot be compiled")
needs_newer = pytest.mark.skipif(torch.__version__ < "2.7", reason="torch 2.6 captures less as one graph")


class Backend:
    """Notes the forward and backward graphs that it is given, and counts their runs."""

    def __init__(self):
        self.graphs, self.runs = [], 0
        self.compiler = aot_autograd(fw_compiler=self._noted, bw_compiler=self._noted)

    def __call__(self, graph, inputs):
        return self.compiler(graph, inputs)

    def _noted(self, graph, _):
        def run(inputs):
            self.runs += 1
            return graph(*inputs)

        self.graphs.append(graph.code)
        run._boxed_call = True
        return run


def network():
    def forward(m, x):
        with torch.no_grad():
            target = m.body(x).sigmoid()
        return m.head(m.norm(m.body(x)) * m.gain * m.temperature + target)

    body = nn.Sequential(nn.Linear(5, 8), nn.ReLU(inplace=True), nn.Linear(8, 8))
    parts = {"norm": nn.LayerNorm(8), "head": nn.Linear(8, 3), "gain": nn.Parameter(torch.ones(8))}
    return Composed(forward, body=body, temperature=1.0, **parts)


def squared(model, x):
    return model(x).square().mean()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def in_place(model, backend):
    model.compile(backend=backend)
    return model


def by_block(model, backend):
    model.body = torch.compile(model.body, backend=backend)
    return model


@pytest.mark.parametrize("way", ["before", "after", "in place", "by block", "the loss"])
def test_each_way_to_compile_reaches_the_backend_and_equals_the_loop(way):
    model, data, backend = network(), torch.randn(7, 5), Backend()
    gradients = own_gradients(model, data[:, None], squared)
    clip = float(gradients.norm(dim=1).median())
    prepare, loss = {
        "before": (torch.compile, squared),
        "in place": (in_place, squared),
        "by block": (by_block, squared),
        "after": (None, lambda m, x: squared(torch.compile(m, backend=backend, fullgraph=True), x)),
        "the loss": (None, torch.compile(squared, backend=backend)),
    }[way]
    found = by_training(prepare(model, backend=backend) if prepare else model, data, loss, clip)
    torch.testing.assert_close(found, clipped(gradients, clip), atol=1e-5, rtol=1e-4)
    assert backend.runs == 2
    assert all("mm" in code for code in backend.graphs)


@needs_newer
def test_batches_of_any_size_share_their_code_and_a_later_hook_or_attribute_is_seen():
    def trained(prepare):
        model = copy.deepcopy(start)
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        private, optimizer, loader = make_private(plan, prepare(model), optimizer, data, insecure_seed=0)
        for x in loader:
            sizes.add(len(x))
            model.temperature = 1.0 if optimizer.steps_taken < 22 else 3.0
            if optimizer.steps_taken == 19:
                model.head.register_forward_hook(lambda *seen: -2 * seen[2] + 1)
            squared(private, x).backward()
            optimizer.step()
        return flat(model)

    plan, start, data = plan_of(Poisson(batch_size=4, records=40), 25), network(), torch.randn(40, 5)
    backend, sizes = Backend(), set()
    assert trained(lambda m: torch.compile(m, backend=backend)) == pytest.approx(
        trained(lambda m: m), abs=1e-5
    )
    assert len(sizes) > 6
    assert len(backend.graphs) <= 12 < 40 <= backend.runs


@pytest.mark.parametrize("name", ["GPT-2"])
@needs_newer
def test_a_stock_model(name):
    model, data, backend = STOCK[name].build(), [STOCK[name].record() for _ in range(5)], Backend()
    compiled = torch.compile(model, backend=backend)
    assert error(compiled, data, lambda m, x: m(**x).loss, lambda _, x: model(**x).loss) < 1e-3
    assert backend.runs == 2


def test_autocast_and_dropout():
    """The default backend takes long to start, so only the command that checks a device runs it."""

    def loss(m, x):
        with torch.autocast(TEST_DEVICE.type, torch.bfloat16):
            outputs.append(m(x.to(TEST_DEVICE)))
        return outputs[-1].float().sum(1).mean()

    backend = "inductor" if "NOISEPLAN_TEST_DEVICE" in os.environ else "aot_eager"
    model, outputs = nn.Sequential(nn.Linear(1, 64, bias=False), nn.Dropout()).to(TEST_DEVICE), []
    found = by_training(torch.compile(model, backend=backend), torch.ones(6, 1), loss, 1.0)
    kept = (outputs[0] != 0).double()
    assert len(kept.unique(dim=0)) == 6
    torch.testing.assert_close(found, clipped(2 * kept, 1.0), atol=1e-3, rtol=0.01)


def coin():
    with torch.no_grad(), torch.autocast("cpu"):
        return torch.rand([]) < 2


def reversing(m, x):
    if x.requires_grad:
        x.register_hook(torch.neg)
    return m.head(x)


UNCOMPILED = {
    "a checkpoint": lambda m, x: checkpoint(m.inner, x, use_reentrant=False),
    "a branch": lambda m, x: m.inner(x) if x.sum() > 0 else -2 * m.inner(x),
    "a coin": lambda m, x: m.inner(x) * coin(),
    "a hook on the input": lambda m, x: m.reversed(m.inner(x)),
}


@pytest.mark.parametrize("name", UNCOMPILED)
def test_a_model_that_is_not_one_graph_warns_and_has_its_parts_compiled(name):
    model, backend = Composed(UNCOMPILED[name], inner=network()), Backend()
    model.reversed = Composed(reversing, head=nn.Linear(3, 3))
    compiled = torch.compile(model, backend=backend)
    with pytest.warns(UserWarning, match="Composed cannot be compiled as one graph"):
        assert error(compiled, torch.randn(8, 5), squared, lambda _, x: squared(model, x)) < 1e-4
    assert backend.runs >= 2
    assert torch.is_grad_enabled()
    assert not torch.is_autocast_enabled("cpu")
    assert (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()) == (1, 0)


@needs_newer
def test_a_checkpoint_drops_the_inputs_of_a_compiled_blocks_layers():
    def loss(m, x):
        with patch.object(graphs, "_handing_back", noting):
            outputs = m(x)
        alive.extend(x() is not None for x in inputs)
        return outputs.square().mean()

    def noting(kept, given, outputs):
        inputs.extend(weakref.ref(x.untyped_storage()) for x in given[1:])
        return handing_back(kept, given, outputs)

    inputs, alive, handing_back = [], [], graphs._handing_back
    model = Composed(UNCOMPILED["a checkpoint"], inner=network())
    model.inner.compile(backend=Backend())
    by_training(model, torch.randn(6, 5), loss, 1.0)
    assert alive
    assert not any(alive)


@needs_newer
def test_past_the_limit_of_recompilations_the_other_lengths_run_uncompiled():
    loss, padded = squared, partial(pad_sequence, batch_first=True)
    model, backend = Composed(lambda m, x: m.inner(x).sum(1), inner=nn.Linear(5, 3)), Backend()
    compiled, data = torch.compile(model, backend=backend), [torch.randn(1 + i // 2, 5) for i in range(8)]
    gradients = own_gradients(model, (x[None] for x in data), loss)
    with torch._dynamo.config.patch(cache_size_limit=2), pytest.warns(UserWarning, match="pad_to_multiple"):
        found = by_training(compiled, data, loss, 1.0, everyone(8, 1.0, steps=2), collate_fn=padded)
    torch.testing.assert_close(found, clipped(gradients, 1.0), atol=1e-5, rtol=1e-4)
    assert backend.runs == 8


def test_with_compiling_switched_off_no_record_gets_anothers_result():
    compiled = torch.compile(model := network(), backend=(backend := Backend()))
    with torch.compiler.set_stance("force_eager"), warnings.catch_warnings(action="ignore"):
        assert error(compiled, torch.randn(8, 5), squared, lambda _, x: squared(model, x)) < 1e-4
    assert not backend.runs


@pytest.mark.filterwarnings("ignore:.*cannot be compiled", "ignore:The model runs one record")
def test_compiled_code_cannot_keep_a_record():
    model = Composed(lambda m, x: m.inner(x) + m.seen.add_(x[0, 0]), inner=nn.Linear(5, 3))
    model.register_buffer("seen", torch.zeros(()))
    with pytest.raises(NoiseplanError, match=r"buffer '_orig_mod\.seen'"):
        by_training(torch.compile(model, backend=Backend()), torch.randn(6, 5), squared, 1.0)
    assert model.seen == 0


def test_compiled_code_cannot_count_the_passes_in_a_weight():
    def forward(m, x):
        m.factor.data.mul_(0.5)
        return m.inner(x).sum(1) * m.factor

    model = Composed(forward, inner=nn.Linear(5, 3), factor=nn.Parameter(torch.ones(()), requires_grad=False))
    data, padded = [torch.randn(1 + i // 2, 5) for i in range(6)], partial(pad_sequence, batch_first=True)
    with pytest.warns(UserWarning, match=r"it uses \.data"):
        by_training(torch.compile(model, backend=Backend()), data, squared, 1.0, collate_fn=padded)
    assert model.factor == 0.5


def test_other_threads_compile_during_a_step_and_this_one_afterwards():
    model, backend = nn.Linear(5, 3), Backend()
    other = torch.compile(lambda x: x.sin() + 1, backend=backend)
    private, optimizer, loader = make_private(
        everyone(4, 1.0), model, torch.optim.SGD(model.parameters(), 0.1), torch.randn(4, 5)
    )
    for x in loader:
        other(torch.ones(2))
        assert backend.runs == 0
        (thread := threading.Thread(target=lambda: other(torch.ones(2)))).start()
        thread.join()
        assert backend.runs == 1
        squared(private, x).backward()
        optimizer.step()
        other(torch.ones(2))
        assert backend.runs == 2
