"""Rates by layer for a pretrained model: what is measured, and what a design makes of it."""

import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import noiseplan as npl
from noiseplan.advice.pretrained import measuring, tolerances
from noiseplan.advice.pretrained.body import transformer_in
from noiseplan.integrations.opacus import make_private

pytestmark = pytest.mark.filterwarnings("ignore")
SIZES = {"vocab_size": 40, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
SIZES |= {"num_hidden_layers": 2, "max_position_embeddings": 16, "pad_token_id": 0}
BUDGET, SAMPLING = npl.Budget(rho=0.5), npl.FixedOrder(batch_size=400, records=4_000)


def pretrained(model):
    """Training leaves a strong direction in each weight."""
    for name, weight in model.named_parameters():
        if weight.ndim == 2 and "classifier" not in name:
            weight.data += 0.03 * torch.randn(len(weight), 1) * torch.randn(weight.shape[1])
    return model


def bert(kind=transformers.BertForSequenceClassification):
    torch.manual_seed(0)
    return pretrained(kind(transformers.BertConfig(**SIZES, num_labels=3)))


def adapted(model, task_type=None, **options):
    usual = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"}
    return get_peft_model(model, LoraConfig(task_type=task_type, **usual | options))


def recipe_of(model, kind=torch.optim.AdamW, sampling=SAMPLING, **options):
    optimizer = kind([each for each in model.parameters() if each.requires_grad], 1e-3)
    return npl.Recipe(model, None, optimizer, steps=8, clip=0.1, sampling=sampling, **options)


def rates(model):
    plan = npl.design(recipe_of(model), BUDGET, "uniform")
    return {layer.name: layer.factor * plan.learning_rate for layer in plan.layer_rates}


def feature_change(model, arguments, move):
    """As a part of the features' spread."""
    body = transformer_in(model).base_model.eval()
    with torch.no_grad():
        before = body(**arguments)[0].flatten(0, 1)
        move()
        return float((body(**arguments)[0].flatten(0, 1) - before).norm() / (before - before.mean(0)).norm())


def test_sensitivities_are_those_of_finite_differences(monkeypatch):
    model = bert().double()
    arguments = measuring.made_up(model)
    monkeypatch.setattr(measuring, "made_up", lambda _: arguments)
    monkeypatch.setattr(measuring, "PROBES", 60)
    bias, weight = model.bert.encoder.layer[0].output.dense.bias, model.bert.embeddings.LayerNorm.weight
    found = measuring.measure(model, model, [bias, weight, model.classifier.weight], []).sensitivities
    assert set(found) == {bias, weight}
    for parameter in (bias, weight):
        steps = 1e-6 * torch.eye(len(parameter), dtype=torch.float64)
        slopes = [feature_change(model, arguments, lambda p=parameter, x=x: p.add_(x)) / 1e-6 for x in steps]
        assert found[parameter] == pytest.approx(sum(slope**2 for slope in slopes), rel=0.15)


def test_a_language_models_sensitivity_is_the_divergence_that_noise_causes(monkeypatch):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES, initializer_range=0.3, tie_word_embeddings=True)
    model = transformers.LlamaForCausalLM(config).double()
    arguments, table = measuring.made_up(model), model.lm_head.weight
    monkeypatch.setattr(measuring, "made_up", lambda _: arguments)
    monkeypatch.setattr(measuring, "PROBES", 30)
    start, divergences = model(**arguments).logits.detach().log_softmax(2), []
    for noise in 1e-3 * torch.randn(30, *table.shape):
        moved = torch.func.functional_call(model, {"lm_head.weight": table.detach() + noise}, (), arguments)
        divergences.append((start.exp() * (start - moved.logits.detach().log_softmax(2))).sum(2).mean())
    found = measuring.measure(model, model, [table], []).sensitivities[table]
    assert found == pytest.approx(float(torch.stack(divergences).mean()) / 1e-6, rel=0.15)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
@pytest.mark.parametrize("build", [bert, lambda: adapted(bert(), "SEQ_CLS")], ids=["in full", "LoRA"])
def test_a_runs_noise_alone_changes_the_features_as_far_as_the_rule_allows(build, kind, monkeypatch):
    monkeypatch.setattr(tolerances, "CHANGE_UNDER_A_HEAD", 0.05)
    model = build()
    recipe = recipe_of(model, kind, npl.FixedOrder(batch_size=2, records=16))
    plan = npl.design(recipe, npl.Budget(rho=0.01), "uniform")

    def train_on_no_gradient():
        records = torch.ones(16, 3, dtype=torch.long)
        private, optimizer, loader = make_private(
            plan, model, recipe.optimizer, records, scale_lr="advised", insecure_seed=0
        )
        with torch.enable_grad():
            for tokens in loader:
                (0 * private(input_ids=tokens).logits.mean()).backward()
                optimizer.step()
        private.to_standard_module()

    arguments = {"input_ids": torch.randint(1, 40, (30, 16))}
    assert feature_change(model, arguments, train_on_no_gradient) == pytest.approx(0.05, rel=0.35)


def test_an_outlying_layer_is_slowed_and_the_others_are_alike():
    model = bert().requires_grad_(False)
    layers = [each.output.dense for each in model.bert.encoder.layer]
    layers += [each.attention.output.dense for each in model.bert.encoder.layer]
    for layer in layers:
        layer.weight.requires_grad_()
    assert len(set(rates(model).values())) == 1
    layers[0].register_forward_pre_hook(lambda _, inputs: 100 * inputs[0])
    layers[0].weight.data /= 100
    slowed, *others = sorted(rates(model).values())
    assert (len(set(others)), 8 < others[0] / slowed < 50) == (1, True)


def test_alpha_divides_the_rate_of_b_and_leaves_the_heads(monkeypatch):
    monkeypatch.setattr(tolerances, "CHANGE_UNDER_A_HEAD", 100.0)  # B then never limits A.
    usual, large = (rates(adapted(bert(), "SEQ_CLS", lora_alpha=alpha)) for alpha in (8, 128))
    for name in usual:
        assert usual[name] / large[name] == pytest.approx(16 if "lora_B" in name else 1, rel=0.05)


def test_a_moves_at_most_twice_as_fast_as_b():
    found = rates(adapted(bert(), "SEQ_CLS", lora_alpha=4_000))
    fastest = [max(rate for name, rate in found.items() if part in name) for part in ("lora_A", "lora_B")]
    assert fastest[0] == pytest.approx(2 * fastest[1])


def test_the_clip_follows_the_length_of_the_heads_input():
    def verdict(model):
        return npl.design(recipe_of(model), BUDGET, "uniform").notes.verdict

    model = bert()
    model.bert.pooler.dense.bias.data += 100  # Each of the 32 features is then 1, and 0.3 √32 is about 2.
    assert "They suit a clip of 2." in verdict(model)
    assert "suit a clip" not in verdict(llama())


def test_a_head_on_smaller_features_gets_a_higher_rate():
    small = bert()
    for parameter in small.bert.pooler.parameters():
        parameter.data /= 16
    ratio = rates(small)["classifier.weight"] / rates(bert())["classifier.weight"]
    assert 16 / 2 < ratio < 16 * math.sqrt(2)  # The pooler's tanh flattens the larger features.


class OwnHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.classifier = adapted(bert(transformers.BertModel)), nn.Linear(32, 3)

    def forward(self, input_ids, attention_mask):
        return self.classifier(self.body(input_ids, attention_mask).last_hidden_state.mean(1))


def vision():
    config = transformers.ViTConfig(**SIZES, image_size=12, patch_size=4, num_channels=1)
    return pretrained(transformers.ViTForImageClassification(config))


def translator():
    config = transformers.T5Config(vocab_size=40, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    return adapted(transformers.T5ForConditionalGeneration(config), "SEQ_2_SEQ_LM")


def llama(**options):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).bfloat16()
    return adapted(model, "CAUSAL_LM", **options)


MODELS = {
    "a head of its own": OwnHead,
    "a ViT in full": vision,
    "T5": translator,
    "bfloat16": llama,
    "DoRA": lambda: llama(use_dora=True),
    "trained adapters": lambda: llama(init_lora_weights=False),
    "adapted embeddings": lambda: llama(target_modules=["embed_tokens", "v_proj", "lm_head"]),
    "a wrapper with no forward": lambda: nn.ModuleDict({"model": llama()}),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_trained_parameter_gets_a_rate_and_the_model_is_left_as_it_was(name, tmp_path):
    model = MODELS[name]().train()
    list(model.modules())[-1].eval()
    recipe = recipe_of(model)

    def state():
        layers = [(x.training, len(x._forward_hooks), len(x._forward_pre_hooks)) for x in model.modules()]
        weights = [(float(x.detach().double().sum()), x.grad) for x in model.parameters()]
        return layers, weights, torch.get_rng_state().tolist()

    before = state()
    plan = npl.design(recipe, BUDGET, "uniform")
    assert state() == before
    trained = [key for key, each in model.named_parameters() if each.requires_grad]
    assert [layer.name for layer in plan.layer_rates] == trained
    assert len({layer.factor for layer in plan.layer_rates}) > 1
    plan.save(tmp_path / "plan.json")
    assert npl.Plan.load(tmp_path / "plan.json") == plan == npl.design(recipe, BUDGET, "uniform")
    assert not plan.recalibrated(npl.FixedOrder(batch_size=5, records=50)).layer_rates


def test_a_quantised_layer_is_never_run_in_eval_mode():
    class Packed(nn.Parameter):
        pass

    model, modes = llama().eval(), {}
    quantised, plain = (block.mlp.up_proj.base_layer for block in model.base_model.model.model.layers)
    quantised.weight = Packed(quantised.weight.data, requires_grad=False)
    for layer in quantised, plain:
        layer.register_forward_pre_hook(lambda layer, _: modes.update({layer: layer.training}))
    assert rates(model)
    assert (modes, quantised.training) == ({quantised: True, plain: False}, False)


def test_a_stored_plan_keeps_its_rates_by_layer():
    plan = npl.Plan.load(Path(__file__).parents[1] / "privacy" / "samples" / "format3-layers.json")
    assert (plan.learning_rate, [(x.size, x.factor) for x in plan.layer_rates]) == (
        0.02,
        [(24, 1), (4, 5.66)],
    )


def test_the_commonest_made_up_tokens_lie_least_along_the_mean_and_none_is_padding():
    model = bert()
    model.get_input_embeddings().weight.data += torch.arange(40.0)[:, None]
    counts = measuring.made_up(model)["input_ids"].flatten().bincount(minlength=40)
    assert (counts[0], counts[1:10].sum() > 2 * counts[31:].sum()) == (0, True)


def listener():
    sizes = {"conv_dim": [8], "conv_stride": [2], "conv_kernel": [2], "num_conv_pos_embedding_groups": 2}
    return adapted(transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**SIZES, **sizes)))


class OtherInputs(OwnHead):
    def forward(self, tokens, age):
        return super().forward(tokens, tokens > 0) + age


def broken():
    model = bert()
    model.bert.embeddings.LayerNorm.bias.data[0] = math.nan
    return model


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: transformers.BertModel(transformers.BertConfig(**SIZES)), "not on Embedding"),
        (listener, "measured on texts and images"),
        (OtherInputs, "fails on made-up inputs"),
        (broken, "no finite effect"),
        (lambda: llama().to("meta"), "sharded or not loaded"),
    ],
)
def test_what_cannot_be_measured_gets_no_advice(build, reason):
    plan = npl.design(recipe_of(build()), BUDGET, "uniform")
    assert (plan.learning_rate, plan.layer_rates) == (None, ())
    assert reason in plan.notes.verdict


def test_a_list_gets_no_rates_by_layer_and_a_survey_agrees_with_a_design():
    recipe = recipe_of(bert())
    assert "not a list" in npl.design([recipe, recipe], BUDGET, "uniform").notes.verdict
    sampling, budget = npl.Poisson(batch_size=64, records=640), npl.Budget(epsilon=0.5, delta=1e-5)
    row = npl.survey(replace(recipe, sampling=sampling), budget, max_epochs=1).rows[-1]
    plan = npl.design(replace(recipe, sampling=sampling, steps=row.steps), budget, "uniform")
    assert (row.batch_size, row.bands) == (64, 1)
    assert row.learning_rate == pytest.approx(plan.learning_rate, rel=0.05)


@pytest.mark.parametrize("build", [bert, lambda: adapted(bert(), "SEQ_CLS"), OwnHead, llama])
def test_only_a_new_head_is_whitened(build):
    model = build()
    geometry = npl.design(recipe_of(model), npl.Budget(rho=8)).geometry
    names = [layer.name for layer in geometry.layers] if geometry else []
    assert [("classifier" in name) for name in names] == [True] * (build is not llama)


def test_fit_trains_at_these_rates_with_no_trials():
    model, applied = adapted(bert(), "SEQ_CLS"), []
    records = [{"input_ids": torch.tensor([1, 2 + number % 3]), "labels": number % 3} for number in range(20)]
    run = {"sampling": npl.FixedOrder(batch_size=20, records=20), "epsilon": 8, "delta": 1e-5}

    def note(optimizer, *_):
        applied.append({x: group["lr"] for group in optimizer.param_groups for x in group["params"]})

    with register_optimizer_step_pre_hook(note):
        plan = npl.fit(model, records, progress=False, **run)
    assert (plan.earlier, "Adam at rates by layer" in plan.notes.verdict) == ((), True)
    assert plan.clip != 1
    assert "suit a clip" not in plan.notes.verdict
    first = next(each for each in applied if model.get_parameter(plan.layer_rates[0].name) in each)
    for layer in plan.layer_rates:
        assert first[model.get_parameter(layer.name)] == pytest.approx(plan.learning_rate * layer.factor)
