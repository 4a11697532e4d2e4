"""The trainers for TRL against a loop over single records, and PlanTrainer mixed with TRL's own."""

import importlib
import json
import logging
import runpy
import sys
import warnings
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from types import MethodType

import datasets
import numpy as np
import pytest
import torch
from peft import get_peft_model
from torch.nn.functional import logsigmoid
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from noiseplan.errors import NoiseplanError
from noiseplan.gradients.isolation.isolator import Isolator
from noiseplan.integrations.transformers import PlanTrainer
from noiseplan.integrations.trl import PlanDPOTrainer, PlanSFTTrainer, _configs

from ..support.chats import (
    adapter,
    chat_model,
    chat_tokenizer,
    dataset_of,
    exchanges,
    one_at_a_time,
    quiet_plan,
    token_scores,
    trainer_of,
    turn,
)
from ..support.loops import flat, named_plan
from ..support.trainers import StopAt, language_model, quick_and_offline, sentences, tokenizer  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore")


class PrivateSFT(PlanTrainer, SFTTrainer):
    pass


def trainer_for(folder, **arguments):
    args = SFTConfig(folder, use_cpu=True, bf16=False, disable_tqdm=True, max_length=16, **arguments)
    private, public = (
        datasets.Dataset.from_list(x).select_columns("input_ids") for x in (sentences(), sentences(3, 7))
    )
    return PrivateSFT(
        language_model(),
        args,
        plan=named_plan("poisson", 2),
        train_dataset=private,
        eval_dataset=public,
        processing_class=tokenizer(eos_token="1"),
    )


def test_packing_is_refused(tmp_path):
    with pytest.raises(NoiseplanError, match="cannot take packing"):
        trainer_for(tmp_path, packing=True)


def test_scoring_pairs_beforehand_is_refused(tmp_path):
    class PrivateDPO(PlanTrainer, DPOTrainer):
        pass

    args = DPOConfig(tmp_path, use_cpu=True, bf16=False, precompute_ref_log_probs=True)
    with pytest.raises(NoiseplanError, match="cannot take precompute_ref_log_probs"):
        PrivateDPO(chat_model(), args, plan=named_plan("poisson", 2), train_dataset=sentences())


def test_its_counts_of_private_tokens_are_not_logged_or_returned(tmp_path):
    trainer = trainer_for(
        tmp_path, logging_steps=1, eval_strategy="steps", metric_for_best_model="mean_token_accuracy"
    )
    returned = trainer.train().metrics | trainer.evaluate()
    history = json.loads((tmp_path / "checkpoint-2" / "trainer_state.json").read_text())["log_history"]
    keys = {key for entry in [*history, *trainer.state.log_history, returned] for key in entry}
    assert {"eval_loss", "eval_mean_token_accuracy", "learning_rate", "epsilon"} <= keys
    assert not keys & {"num_tokens", "eval_num_tokens", "entropy", "mean_token_accuracy"}


def as_chat(question):
    return f"user {question} <end> assistant"


def mean_loss(scores):
    return -scores.sum() / max(len(scores), 1)


def whole_text(model, question, answer, _):
    return mean_loss(token_scores(model, "", f"{question} {answer}"))


def chat_answer(model, question, answer, _):
    return mean_loss(token_scores(model, as_chat(question), answer))


def cut_answer(model, question, answer, _):
    return mean_loss(token_scores(model, question, answer, length=9))


def dft(model, question, answer, _):
    scores = token_scores(model, question, answer)
    return mean_loss(scores * scores.detach().exp())


def smoothed(model, question, answer, _):
    tokens = chat_tokenizer()(f"{question} {answer} <end>", return_tensors="pt").input_ids
    return torch.nn.functional.cross_entropy(model(tokens).logits[0, :-1], tokens[0, 1:], label_smoothing=0.2)


def preference(reference, of_margin=lambda margin: -logsigmoid(0.1 * margin), prompt=str, length=None):
    def loss(model, question, *answers):
        def score(scorer, answer):
            return token_scores(scorer, prompt(question), answer, length).sum()

        good, bad = (score(model, answer) - score(reference, answer).detach() for answer in answers)
        return of_margin(good - bad)

    return loss


def check_against_the_loop(trainer, twin, loss, resumed=None):
    """`twin` starts as the trainer's model does. Some records must be clipped, and some not."""
    start, is_half = flat(trainer.model), trainer.args.bf16
    trainer.train()
    if resumed:
        assert trainer.state.global_step == 1
        (trainer := resumed()).train(resume_from_checkpoint=True)
    expected, norms = one_at_a_time(trainer.plan, twin, loss, exchanges())
    error = np.linalg.norm(flat(trainer.model) - start - expected) / np.linalg.norm(expected)
    assert (3e-3 < error < 0.1) if is_half else error < 3e-3
    assert norms.min() < trainer.plan.clip < norms.max()


def twin_of(trainer):
    """With the same weights, and nothing that TRL has done to the model."""
    config = getattr(trainer.model, "peft_config", {}).get("default")
    twin = get_peft_model(chat_model(), deepcopy(config)) if config else chat_model()
    assert not twin.load_state_dict(trainer.model.state_dict(), strict=False).missing_keys
    return twin


@pytest.mark.parametrize(
    ("form", "arguments", "lora", "loss", "clip"),
    [
        ("text", {"packing": True, "padding_free": True, "shuffle_dataset": True}, False, whole_text, 3),
        ("messages", {"assistant_only_loss": True, "activation_offloading": True}, True, chat_answer, 1),
        ("chat completion", {"bf16": True}, True, chat_answer, 1),
        ("completion", {"max_length": 9, "gradient_checkpointing": False}, False, cut_answer, 3),
        ("completion", {"loss_type": "dft"}, False, dft, 0.5),
        ("text", {"label_smoothing_factor": 0.2}, False, smoothed, 3),
    ],
)
def test_sft_ends_where_a_loop_over_single_examples_does(form, arguments, lora, loss, clip, tmp_path):
    config = adapter() if lora else None
    trainer = trainer_of(form, tmp_path, arguments, plan=quiet_plan(clip), peft_config=config)
    check_against_the_loop(trainer, twin_of(trainer), loss)
    assert trainer.model.is_activation_checkpointing == ("gradient_checkpointing" not in arguments)


@pytest.mark.parametrize(
    ("form", "arguments", "start", "options", "clip"),
    [
        ("chat pair", {"bf16": True}, "new adapter", {"prompt": as_chat}, 1),
        ("pair", {"max_length": 9}, "trained adapter", {"length": 9}, 0.2),
        ("pair", {"precompute_ref_log_probs": True}, "whole", {}, 2),
        ("pair", {"loss_type": "hinge"}, "new adapter", {"of_margin": lambda x: (1 - 0.1 * x).relu()}, 2),
        ("pair", {"loss_type": ["sigmoid"] * 2, "loss_weights": [0.25, 0.75]}, "other reference", {}, 2),
    ],
)
def test_dpo_ends_where_a_loop_over_single_pairs_does(form, arguments, start, options, clip, tmp_path):
    given = {
        "new adapter": {"peft_config": adapter(modules_to_save=["input_layernorm"])},
        "trained adapter": {"model": get_peft_model(chat_model(), adapter(init_lora_weights=False))},
        "other reference": {"ref_model": chat_model(seed=1)},
    }.get(start, {})
    trainer = trainer_of(form, tmp_path, arguments, plan=quiet_plan(clip), **given)
    reference = chat_model(seed=1) if "ref_model" in given else twin_of(trainer)
    check_against_the_loop(trainer, twin_of(trainer), preference(reference, **options))


@pytest.mark.parametrize(("form", "clip"), [("chat completion", 1), ("chat pair", 0.5)])
def test_a_model_given_by_name_resumes_and_evaluates(form, clip, tmp_path):
    chat_model().save_pretrained(name := str(tmp_path / "base"))
    chat_tokenizer().save_pretrained(name)

    def trainer(**options):
        options |= {
            "model": name,
            "processing_class": None,
            "eval_dataset": dataset_of(form, exchanges(3, 1)),
        }
        arguments = {"eval_strategy": "steps", "logging_steps": 1}
        return trainer_of(form, tmp_path, arguments, plan=quiet_plan(clip), peft_config=adapter(), **options)

    twin = twin_of(first := trainer(callbacks=[StopAt(1)]))
    loss = preference(deepcopy(twin), prompt=as_chat) if "pair" in form else chat_answer
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The logs leave out")
        check_against_the_loop(first, twin, loss, resumed=trainer)
    history = json.loads((tmp_path / "checkpoint-3" / "trainer_state.json").read_text())["log_history"]
    keys = {key for entry in history for key in entry}
    assert {key for key in keys if not key.startswith("eval_")} == {"step", "epoch", "learning_rate"}
    assert {"eval_loss", "eval_mean_token_accuracy"} <= keys


@pytest.mark.parametrize("form", ["messages", "chat pair"])
def test_trls_default_config_trains_from_a_budget_and_records_share_passes(
    form, tmp_path, monkeypatch, capsys
):
    sizes, run = [], Isolator._pass

    def counted(self, function, group, *others):
        outcome = run(self, function, group, *others)
        sizes.extend([len(group.records)] * torch.is_grad_enabled())
        return outcome

    monkeypatch.setattr(Isolator, "_pass", counted)
    config = {"use_cpu": True, "per_device_train_batch_size": 16, "padding_free": True}
    records, options = dataset_of(form), {"peft_config": adapter(), "epsilon": 8, "delta": 1e-3}
    if "pair" in form:
        given = PlanDPOTrainer, None, DPOConfig(tmp_path, **config)
    else:
        given = PlanSFTTrainer, SFTConfig(tmp_path, **config)
    trainer = given[0](chat_model(), *given[1:], None, records, None, chat_tokenizer(), **options)
    assert trainer.train().metrics["epsilon"] == pytest.approx(8, rel=0.01)
    assert capsys.readouterr().err.count("- padding_free is turned off") == 1
    assert sum(sizes) == 3 * 12
    assert len(sizes) <= 3 * 6


def test_each_setting_of_trl_has_been_judged(tmp_path, monkeypatch):
    names = {x for kind in (SFTConfig, DPOConfig) for x in _configs.own_fields(kind(tmp_path, use_cpu=True))}
    assert names == _configs.SAFE | _configs.UNDONE.keys()

    @dataclass
    class Script(SFTConfig):
        data_file: str = "records.json"

    with pytest.warns(UserWarning, match="packing is turned off"):
        trainer_of(
            "text", tmp_path, args=(args := Script(tmp_path, use_cpu=True, packing=True)), plan=quiet_plan(1)
        )
    assert args.packing
    monkeypatch.setattr(_configs, "SAFE", _configs.SAFE - {"max_length"})
    with pytest.raises(NoiseplanError, match="max_length is not known to keep records apart"):
        trainer_of("text", tmp_path, plan=quiet_plan(1))


def rows(*records):
    return {"train_dataset": datasets.Dataset.from_list(list(records))}


@pytest.mark.parametrize(
    ("form", "arguments", "options", "message"),
    [
        ("pair", {"loss_type": ["sigmoid", "aot"]}, {}, "'aot' is not known to score each record alone"),
        ("text", {"gradient_checkpointing_kwargs": {"selective": True}}, {}, "Remove selective"),
        ("text", {"use_liger_kernel": True}, {}, "use_liger_kernel"),
        ("text", {}, rows({"messages": None}, {"messages": turn("user", "a")}), "mixes forms"),
        ("text", {}, rows({"input_ids": [4, 5], "seq_lengths": [1, 1]}), "rows are packed"),
        ("text", {}, rows({"text": "a", "images": []}), "take only text"),
        ("text", {}, {"train_dataset": [{"text": "a"}]}, "Dataset.from_list"),
        ("text", {}, {"train_dataset": dataset_of("text").to_iterable_dataset()}, "is a stream"),
        ("text", {}, {"model": None}, "model must be"),
        ("text", {}, {"model_init": chat_model}, "unexpected keyword argument 'model_init'"),
        ("text", {}, {"args": {}}, "args must be TrainingArguments"),
        ("pair", {}, {"args": SFTConfig("unused", use_cpu=True)}, "args must be DPOConfig"),
    ],
)
def test_refusals(form, arguments, options, message, tmp_path):
    with pytest.raises(NoiseplanError, match=message):
        trainer_of(form, tmp_path, arguments, plan=quiet_plan(1), **options)


@pytest.mark.parametrize("form", ["completion", "pair"])
def test_preparing_shows_no_records_text_and_not_their_number(form, tmp_path, caplog, capsys):
    """The last word of each prompt merges with its answer, and TRL quotes it."""
    records = dataset_of(form).map(lambda record: {key: text.strip() for key, text in record.items()})
    capsys.readouterr()
    with caplog.at_level(logging.WARNING):
        trainer = trainer_of(form, tmp_path, plan=quiet_plan(1), train_dataset=records)
        assert "examples" not in capsys.readouterr().err
        assert "left out of the training sequence" not in caplog.text
        trainer.evaluate(records.select([0, 1]).map(lambda record: {"prompt": record["prompt"] + " user"}))
        assert "left out of the training sequence" in caplog.text


def mixed_in(folder, records, **options):
    args = SFTConfig(folder, use_cpu=True)
    return PrivateSFT(chat_model(), args, train_dataset=records, processing_class=chat_tokenizer(), **options)


def test_a_mixin_quotes_no_prompt_and_takes_no_budget(tmp_path, caplog, capsys):
    records = dataset_of("completion").map(lambda record: {"completion": record["completion"].strip()})
    capsys.readouterr()
    mixed_in(tmp_path, records.map(lambda x: {"prompt": x["prompt"] + " <pad>a"}), plan=quiet_plan(1))
    assert "left out of the training sequence" not in caplog.text
    assert "Tokenizing" not in capsys.readouterr().err
    with pytest.raises(NoiseplanError, match="Use PlanSFTTrainer"):
        mixed_in(tmp_path, records, epsilon=3, delta=1e-5)


def test_a_long_records_length_is_not_logged(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    (short := chat_tokenizer()).model_max_length = 8
    trainer_of("text", tmp_path, plan=quiet_plan(1), processing_class=short)
    assert "sequence length is longer" not in caplog.text
    short("a " * 9)
    assert "(9 > 8)" in caplog.text


def test_a_subclass_that_maps_the_records_keeps_them_all(tmp_path):
    class Mapped(PlanSFTTrainer):
        def _prepare_dataset(self, dataset, *others):
            return super()._prepare_dataset(dataset.map(dict), *others[:-1], dataset_name=others[-1])

    given = SFTConfig(tmp_path, use_cpu=True, max_length=9), None, dataset_of("completion")
    trainer = Mapped(chat_model(), *given, processing_class=chat_tokenizer(), plan=quiet_plan(1))
    assert len(trainer.train_dataset) == 12


@pytest.mark.parametrize(
    ("last", "is_read"),
    [
        ({"tools": [{"a": "", "h": ""}]}, True),
        ({"messages": [{"role": "user", "content": "a", "call": {"a": "", "h": ""}}]}, True),
        ({"messages": [{"role": "user", "content": "a", "name": "b"}]}, False),
    ],
)
def test_one_records_keys_do_not_reach_anothers_text(last, is_read, tmp_path):
    usual = {"messages": [{"role": "user", "content": "a", "call": {"a": ""}}], "tools": [{"a": ""}]}
    reader = chat_tokenizer()
    reader.chat_template += "{% for x in [messages[0].call] + (tools or []) if 'h' in x %}h {% endfor %}"

    def first_text(**options):
        records = datasets.Dataset.from_list([usual, usual | last], **options)
        given = {"train_dataset": records, "processing_class": reader}
        trainer = trainer_of("messages", tmp_path, plan=quiet_plan(1), **given)
        return reader.decode(trainer.train_dataset[0]["input_ids"])

    assert first_text(on_mixed_types="use_json") == "user a <end>"
    if is_read:
        with pytest.raises(NoiseplanError, match="one record changes the others' text"):
            first_text()
    else:
        assert first_text() == "user a <end>"
    if "tools" in last:
        with pytest.warns(UserWarning, match="the certificate does not hold"):
            mixed_in(tmp_path, datasets.Dataset.from_list([usual, usual | last]), plan=quiet_plan(1))


def test_an_example_with_no_tokens_keeps_its_place(tmp_path):
    trainer = trainer_of(
        "text", tmp_path, plan=quiet_plan(1), **rows(*[{"input_ids": []}] * 11, {"input_ids": [4]})
    )
    start = flat(trainer.model)
    assert trainer.train().global_step == 3
    assert flat(trainer.model) == pytest.approx(start, abs=1e-4)


def test_the_reference_keeps_nothing_of_a_pair(tmp_path):
    """Dynamic positions follow the longest record so far, which would change the next one's loss."""
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    reference = chat_model(max_position_embeddings=4, rope_parameters=rope)
    before = reference.model.rotary_emb.inv_freq.clone()
    trainer_of("pair", tmp_path, plan=quiet_plan(1), ref_model=reference).train()
    assert torch.equal(reference.model.rotary_emb.inv_freq, before)


@pytest.mark.parametrize("copied", ["model", "ref_model", "by the trainer"])
def test_a_copy_of_a_model_that_trl_has_patched_runs_its_own_weights(copied, tmp_path):
    patched = trainer_of("text", tmp_path, plan=quiet_plan(1)).model
    if copied == "ref_model":  # Its autocast goes around TRL's patch.
        patched.forward = MethodType(torch.autocast("cpu", enabled=False)(patched.forward.__func__), patched)
    given = {"model": patched} | ({} if copied == "by the trainer" else {copied: deepcopy(patched)})
    trainer = trainer_of("pair", tmp_path, plan=quiet_plan(2), **given)
    check_against_the_loop(trainer, chat_model(), preference(chat_model()))


def test_a_reference_that_follows_the_model_resumes_where_it_was(tmp_path):
    def trainer(folder, **options):
        arguments = {"sync_ref_model": True, "ref_model_sync_steps": 1}
        return trainer_of("pair", tmp_path / folder, arguments, plan=quiet_plan(50), **options)

    (whole := trainer("whole")).train()
    trainer("run", callbacks=[StopAt(1)]).train()
    (file := tmp_path / "run" / "checkpoint-1" / "reference.pt").rename(aside := tmp_path / "aside")
    with pytest.raises(NoiseplanError, match=r"lacks reference\.pt"):
        trainer("run").train(True)
    aside.rename(file)
    (resumed := trainer("run")).train(True)
    assert flat(resumed.model) == pytest.approx(flat(whole.model), abs=1e-5)


def test_a_parents_own_loss_is_not_passed_over(tmp_path):
    class Ascending(SFTTrainer):
        def compute_loss(self, *args, **kwargs):
            return -super().compute_loss(*args, **kwargs)

    usual = trainer_of("text", tmp_path, plan=quiet_plan(3))
    trainer = type("Both", (PlanSFTTrainer, Ascending), {})(
        chat_model(),
        usual.args,
        None,
        dataset_of("text"),
        None,
        chat_tokenizer(),
        plan=usual.plan,
        insecure_seed=0,
    )
    check_against_the_loop(trainer, chat_model(), lambda *record: -whole_text(*record))


def test_without_trl_the_import_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", None)
    monkeypatch.delitem(sys.modules, "noiseplan.integrations.trl")
    with pytest.raises(ImportError, match=r"noiseplan\[trl\]"):
        importlib.import_module("noiseplan.integrations.trl")


def test_the_example_trains_generates_and_shows_the_guarantee(tmp_path, monkeypatch, capfd):
    chat_model().save_pretrained(tmp_path / "base")
    chat_tokenizer().save_pretrained(tmp_path / "base")
    flags = ["--model", tmp_path / "base", "--output", tmp_path / "adapter", "--records", 16, "--epochs", 1]
    monkeypatch.setattr(sys, "argv", ["sft.py", *map(str, flags)])
    runpy.run_path(Path(__file__).parents[2] / "examples" / "sft.py", run_name="__main__")
    shown = capfd.readouterr().out
    assert "After:" in shown
    assert "1 taken, of 1 planned" in shown
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()
