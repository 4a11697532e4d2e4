"""Every sound model can be designed for, on the gradients that a loop over single records gives."""

import warnings
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import default_collate

import noiseplan as npl
from noiseplan.study.comparison import examine

from .stock import _DECODER, STOCK, _hf

COUNT, HELD_OUT, CLIP, BUDGET = 20, 6, 0.8, npl.Budget(rho=1e3)
pytestmark = pytest.mark.filterwarnings(
    "ignore:The recipe's learning rate", "ignore:.*weight_norm.*deprecated"
)


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def described(model, data, loss=None, **settings):
    optimizer, sampling = torch.optim.SGD(trained(model), 0.05), npl.AnyBatches(batch_size=COUNT - HELD_OUT)
    return npl.Recipe(
        model, loss, optimizer, public_data=data, steps=2, clip=CLIP, sampling=sampling, **settings
    )


def own_loss(model, batch):
    return model(**batch).loss


def check_against_the_loop(recipe, cost, simulate):
    """A step and the held-out loss, away from the start."""
    with simulate(recipe) as simulation:
        training = simulation.training
        point = training.parameters(training.start(1))
        point = point + 0.02 * torch.randn_like(point)
        step, held_out = training.query({"0.point": point}, 0), simulation._loss(simulation.data.objective)
        value = held_out.values(point)
    nn.utils.vector_to_parameters(point[0].clone(), trained(recipe.model))
    order, total = np.random.default_rng(0).permutation(COUNT), 0
    losses = [
        cost(recipe.model, (recipe.collate_fn or default_collate)([recipe.public_data[x]])) for x in order
    ]
    for loss in losses[HELD_OUT:]:
        recipe.model.zero_grad()
        loss.backward()
        parts = (torch.zeros_like(x) if x.grad is None else x.grad for x in trained(recipe.model))
        gradient = torch.cat([part.flatten() for part in parts])
        total = total + gradient / gradient.norm().clamp(min=CLIP)
    torch.testing.assert_close(step[0], total, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(value[0], torch.stack(losses[: HELD_OUT // 2]).mean(), rtol=1e-3, atol=1e-4)


def quietly_designed(recipe, method="linearized"):
    with warnings.catch_warnings(record=True, action="always") as seen:
        plan = npl.design(recipe, BUDGET, method, options=npl.Options(paths=1))
    assert not [each for each in seen if "one record at a time, because" in str(each.message)]
    return plan


def stock(name):
    torch.manual_seed(0)
    return described(STOCK[name].build(), [STOCK[name].record() for _ in range(COUNT)])


@pytest.mark.parametrize(
    "name",
    ["OPT", "Qwen3-MoE with balance loss", "nn.LSTM", "nn.TransformerEncoder"],
)
def test_a_stock_model_is_simulated_as_the_loop_over_records(name, simulate):
    recipe = stock(name)
    check_against_the_loop(recipe, own_loss, simulate)
    if "MoE" in name and not hasattr(torch, "_grouped_mm"):
        pytest.skip("Without torch's grouped product, the experts have no second derivative.")
    plan = quietly_designed(recipe)
    assert (plan.notes.evidence, plan.loss_reduction) == ("public-data", "mean")


def test_a_packed_row_is_simulated_as_its_records(simulate):
    from transformers import DataCollatorWithFlattening

    torch.manual_seed(0)
    texts = [{"input_ids": torch.randint(3, 30, (4 + row % 2,)).tolist()} for row in range(COUNT)]
    model = _hf("Qwen3ForCausalLM", _DECODER, num_hidden_layers=1, use_cache=False)()
    check_against_the_loop(
        described(model, texts, collate_fn=DataCollatorWithFlattening()), own_loss, simulate
    )


def test_lora_on_a_mixtures_experts_is_simulated_as_the_loop_over_records(simulate):
    """peft rewires the experts in each forward pass, which a fast path that fails must not leave behind."""
    import peft

    torch.manual_seed(0)
    base = _hf("Qwen3MoeForCausalLM", _DECODER, num_hidden_layers=1, moe_intermediate_size=4, num_experts=8)()
    model = peft.get_peft_model(base, peft.LoraConfig(r=1, target_modules="all-linear"))
    data = [STOCK["Llama"].record() for _ in range(COUNT)]
    check_against_the_loop(described(model, data), own_loss, simulate)


def test_a_model_may_squeeze_its_output(simulate):
    """One unusual record follows the first seven, and would be tried in a batch of its own."""

    class Squeezing(nn.Linear):
        def forward(self, x):
            return super().forward(x).squeeze()

    def cost(model, batch):
        return F.binary_cross_entropy_with_logits(model(batch[0])[None], batch[1])

    order = np.random.default_rng(0).permutation(COUNT).tolist()
    data = [(torch.full((4,), 1.0 + (order.index(row) == COUNT - 1)), torch.ones(())) for row in range(COUNT)]
    check_against_the_loop(
        described(Squeezing(4, 1), data, F.binary_cross_entropy_with_logits), cost, simulate
    )


def test_a_models_own_cross_entropy_is_scored_at_its_best_temperature(simulate):
    with simulate(stock("ViT")) as simulation:
        assert "temperature" in simulation.measure


class Wired(nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer, self.head = function, layer or nn.Linear(4, 4), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.function(self.layer, x).tanh().mean(1))


def wrapped(wrap):
    return Wired(lambda layer, x: layer(x), wrap(nn.Linear(4, 4)))


def checkpointed(reentrant):
    def forward(layer, x):
        return checkpoint(lambda hidden: layer(hidden).sin() * layer.bias, layer(x), use_reentrant=reentrant)

    return Wired(forward)


def branching(layer, x):
    return layer(x) if x.sum() > 0 else x * layer.weight[0]


def counted_mean(outputs, labels):
    counted = outputs.new_ones(3).cumsum(0) > labels.unsqueeze(1)
    return (outputs.cos() * counted).sum() / counted.sum()


WEIGHTS = torch.tensor([1.0, 3.0, 0.5], dtype=torch.float64)
# The model, the recipe's loss, and a record's own loss where torch would give another.
SMALL = {
    "older weight_norm": (lambda: wrapped(nn.utils.weight_norm), F.cross_entropy),
    "newer weight_norm": (lambda: wrapped(parametrizations.weight_norm), F.cross_entropy),
    "reentrant checkpoint": (lambda: checkpointed(True), F.cross_entropy),
    "checkpoint": (lambda: checkpointed(False), F.cross_entropy),
    "a branch on the record": (lambda: Wired(branching), F.cross_entropy),
    "batch statistics": (lambda: Wired(lambda layer, x: layer(x - x.mean((0, 1)))), F.cross_entropy),
    "a division by a count": (lambda: wrapped(lambda layer: layer), counted_mean),
    "class weights": (
        lambda: wrapped(lambda layer: layer),
        nn.CrossEntropyLoss(WEIGHTS),
        partial(F.cross_entropy, weight=WEIGHTS, reduction="sum"),
    ),
}


def small(model, loss, **settings):
    data = [(torch.randn(5, 4, dtype=torch.float64), row % 3) for row in range(COUNT)]
    return described(model.double(), data, loss, **settings)


@pytest.mark.filterwarnings("ignore:make_private will refuse")
@pytest.mark.parametrize("name", SMALL)
def test_a_small_models_step_and_its_derivative_are_right(name, simulate):
    torch.manual_seed(0)
    build, *losses = SMALL[name]
    recipe = small(build(), losses[0])
    with simulate(recipe) as simulation:
        training = simulation.training
        point = training.parameters(training.start(1)).requires_grad_()
        assert torch.autograd.gradcheck(lambda x: training.query({"0.point": x}, 0), point, fast_mode=True)
    plan = quietly_designed(recipe)
    assert (plan.notes.evidence, plan.loss_reduction) == ("public-data", "mean")
    check_against_the_loop(recipe, lambda model, batch: losses[-1](model(batch[0]), batch[1]), simulate)


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_a_step_under_spectral_norm_can_be_repeated(wrap, simulate):
    torch.manual_seed(0)
    recipe = small(wrapped(wrap), F.cross_entropy)
    with simulate(recipe) as simulation:
        training = simulation.training
        assert torch.equal(*(training.query(training.start(1), 0) for _ in range(2)))
    assert quietly_designed(recipe).notes.evidence == "public-data"


def test_draws_from_numpy_are_repeated_and_leave_the_users_generator_alone(simulate):
    recipe = small(Wired(lambda layer, x: layer(x) * np.random.rand()), F.cross_entropy)  # noqa: NPY002
    before = np.random.get_state()  # noqa: NPY002
    with simulate(recipe) as simulation:
        training = simulation.training
        first, again, second = (training.query(training.start(1), step) for step in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.allclose(first, second)
    np.testing.assert_equal(np.random.get_state(), before)  # noqa: NPY002


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_model_that_sees_its_padding_gets_none_from_other_records(side, simulate):
    def padded(records):
        inputs, labels = zip(*records, strict=True)
        return pad_sequence(list(inputs), batch_first=True, padding_side=side), torch.tensor(labels)

    torch.manual_seed(0)
    data = [(torch.randn(2 + row % 3, 4), row % 3) for row in range(COUNT)]
    recipe = described(wrapped(lambda layer: layer), data, F.cross_entropy, collate_fn=padded)
    check_against_the_loop(recipe, lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]), simulate)


def aligned(outputs, labels):
    """CTC has no second derivative."""
    ones = torch.ones_like(labels)
    return F.ctc_loss(outputs.log_softmax(1)[None], 1 + labels[:, None] % 2, ones, ones)


@pytest.mark.filterwarnings("ignore:make_private will refuse")
@pytest.mark.parametrize("options", [npl.Options(paths=2), npl.Options(paths=2, memory=10**8)])
def test_without_a_second_derivative_a_design_does_what_needs_none(options):
    torch.manual_seed(0)
    recipe = small(wrapped(lambda layer: layer), aligned)
    plan = npl.design(recipe, BUDGET, options=options)
    assert plan.notes.evidence == "public-data"
    assert "no second derivative" in plan.notes.verdict
    with pytest.warns(UserWarning, match="Nothing was simulated.*ctc_loss"):
        plan = npl.design(recipe, BUDGET, "linearized", options=options)
    assert plan.notes.evidence == "optimizer-only"
    assert "without a second derivative" in examine(recipe, plan, 1.0, None, options, False).verdict


def test_a_list_of_optimizers_is_refused_with_a_remedy():
    model = wrapped(lambda layer: layer)
    both = [torch.optim.SGD(part.parameters(), 0.1) for part in (model.layer, model.head)]
    with pytest.raises(npl.NoiseplanError, match="give make_private the list"):
        npl.Recipe(model, F.cross_entropy, both, steps=2, clip=1, sampling=npl.AnyBatches(batch_size=4))
