"""PlanTrainer against the plain loop, and what it logs, saves and refuses."""

import json
import math
import shutil
from dataclasses import replace

import datasets
import numpy as np
import pytest
import torch
import transformers
from peft import PeftModel
from torch.utils.data import Subset
from transformers import TrainerCallback

import noiseplan as npl
from noiseplan import certify
from noiseplan.errors import NoiseplanError
from noiseplan.integrations.opacus import Units, make_private
from noiseplan.integrations.transformers import PlanTrainer
from noiseplan.training.batches.overlap import Overlap
from noiseplan.training.batches.sampler import Sampler

from ..support.loops import Composed, flat, named_plan
from ..support.plans import plan_of
from ..support.trainers import (
    WORDS,
    StopAt,
    language_model,
    padding,
    quick_and_offline,  # noqa: F401
    sentences,
    tokenizer,
    trainer_for,
)


def causal_loss(model, batch):
    labels = batch.pop("labels")
    return npl.token_loss(model(**batch), labels, shift=True)


def in_trainers_order(model):
    """It puts the weights that may decay first, and the noise is laid out in the optimizer's order."""
    decaying = transformers.Trainer.get_decay_parameter_names(None, model)
    named = sorted(model.named_parameters(), key=lambda pair: pair[0] not in decaying)
    return [parameter for _, parameter in named if parameter.requires_grad]


def plain_loop(plan, model, records, collate, loss=causal_loss, warmup=0, **options):
    """With Trainer's default optimizer and schedule."""
    inner = torch.optim.AdamW(in_trainers_order(model), 0.01, weight_decay=0)
    scheduler = transformers.get_linear_schedule_with_warmup(inner, warmup, plan.steps)
    model, optimizer, loader = make_private(
        plan, model.train(), inner, records, collate_fn=collate, insecure_seed=0, **options
    )
    for batch in loader:
        optimizer.zero_grad()
        if len(batch["input_ids"]):
            loss(model, batch).backward()
        optimizer.step()
        if optimizer.updated:
            scheduler.step()
    return flat(model)


def trained(trainer, *args):
    trainer.train(*args)
    return flat(trainer.model)


@pytest.mark.parametrize(
    ("name", "lora", "options"),
    [
        ("any", True, {}),
        ("fixed-correlated", False, {"clipping": "ghost"}),
        ("poisson-correlated", True, {"scale_lr": True}),
    ],
)
def test_it_ends_where_the_plain_loop_does(name, lora, options, tmp_path):
    plan, rows = named_plan(name, lr_scale=2.0), []
    records = datasets.Dataset.from_list([record | {"text": "unused"} for record in sentences()])

    def collate(records):
        rows.append(len(records))
        return padding()(records)

    model, arguments = language_model(lora), {"warmup_steps": 2}
    trainer = trainer_for(
        plan,
        tmp_path,
        model=model,
        train_dataset=records,
        data_collator=collate,
        arguments=arguments,
        **options,
    )
    expected = plain_loop(plan, language_model(lora), sentences(), padding(), warmup=2, **options)
    assert np.abs(expected - flat(model)).max() > 0.01
    assert trained(trainer) == pytest.approx(expected, abs=1e-5)
    assert trainer.state.global_step == trainer.optimizer.steps_taken == plan.steps
    assert max(rows) <= 3


def test_empty_batches_dropout_bfloat16_and_checkpointed_activations(tmp_path):
    plan = plan_of(npl.Poisson(batch_size=1, records=18), 9)
    arguments = {"bf16": True, "activation_checkpointing": True}
    trainer = trainer_for(plan, tmp_path, model=language_model(dropout=0.3), arguments=arguments)

    def loss(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return causal_loss(model, batch)

    expected = plain_loop(
        plan, language_model(dropout=0.3), sentences(), padding(), loss, max_physical_batch_size=3
    )
    assert trained(trainer) == pytest.approx(expected, abs=1e-4)
    assert any(not len(trainer.optimizer._cursor.sampler.batch(step)) for step in range(plan.steps))


def test_a_classifier_with_the_default_collator_and_a_smoothed_loss(tmp_path):
    def classifier():
        torch.manual_seed(0)
        sizes = {"vocab_size": WORDS, "dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 2}
        drops = dict.fromkeys(["dropout", "attention_dropout", "seq_classif_dropout"], 0.0)
        return transformers.DistilBertForSequenceClassification(
            transformers.DistilBertConfig(**sizes, **drops)
        )

    def loss(model, batch):
        labels = batch.pop("labels")
        return torch.nn.functional.cross_entropy(model(**batch).logits, labels, label_smoothing=0.3)

    plan, records = (
        named_plan("poisson", 4),
        [each | {"labels": each["labels"][0] % 2} for each in sentences()],
    )
    options = {"train_dataset": records, "data_collator": None, "processing_class": tokenizer()}
    trainer = trainer_for(
        plan, tmp_path, model=classifier(), arguments={"label_smoothing_factor": 0.3}, **options
    )
    expected = plain_loop(
        plan, classifier(), records, transformers.DataCollatorWithPadding(tokenizer()), loss
    )
    assert trained(trainer) == pytest.approx(expected, abs=1e-5)


def test_a_loss_function_and_an_optimizer_of_ones_own(tmp_path):
    plan, model = named_plan("fixed", 4), language_model()
    optimizer = torch.optim.AdamW(in_trainers_order(model), 0.01, weight_decay=0)

    def loss(outputs, labels, num_items_in_batch):
        return npl.token_loss(outputs, labels, shift=True)

    trainer = trainer_for(plan, tmp_path, model=model, optimizers=(optimizer, None), compute_loss_func=loss)
    assert trained(trainer) == pytest.approx(
        plain_loop(plan, language_model(), sentences(), padding()), abs=1e-5
    )


def test_logs_hold_nothing_of_the_private_records_and_evaluation_changes_nothing(tmp_path):
    plan, arguments = named_plan("poisson"), {"logging_steps": 1, "eval_strategy": "epoch"}
    trainer = trainer_for(plan, tmp_path, eval_dataset=sentences(3, 1), arguments=arguments)
    result, history = trainer.train(), trainer.state.log_history
    keys = {key for entry in history for key in entry if not key.startswith("eval_")}
    assert keys == {"learning_rate", "epoch", "step", "epsilon"}
    assert result.metrics == {"epoch": 9 / 4, "epsilon": plan.epsilon}
    assert math.isnan(result.training_loss)
    assert trainer.state.total_flos == trainer.state.num_input_tokens_seen == 0
    assert [entry["step"] for entry in history if "eval_loss" in entry] == [4, 8, 9]
    peer = transformers.Trainer(trainer.model, trainer.args, padding(), eval_dataset=sentences(3, 1))
    assert history[-2]["eval_loss"] == pytest.approx(peer.evaluate()["eval_loss"])
    assert flat(trainer.model) == pytest.approx(
        plain_loop(plan, language_model(), sentences(), padding()), abs=1e-5
    )
    with pytest.warns(UserWarning, match="private training records"):
        trainer.evaluate(trainer.train_dataset)


def test_the_true_number_of_records_is_not_shown(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(transformers.logging.get_logger(), "propagate", True)
    trainer = trainer_for(named_plan("poisson", 1), tmp_path, train_dataset=sentences(21))
    with caplog.at_level("INFO", "transformers"):
        trainer.train()
    assert "Num examples = 18" in caplog.text


def test_the_seed_of_the_arguments_does_not_repeat_the_noise(tmp_path):
    plan = named_plan("any", 2)
    one, other = (trained(trainer_for(plan, tmp_path / name, insecure_seed=None)) for name in "ab")
    assert np.abs(one - other).max() > 1e-3


@pytest.mark.parametrize(
    ("name", "lora", "stop"), [("poisson-correlated", True, 5), ("fixed-correlated", False, 4)]
)
def test_resuming(name, lora, stop, tmp_path):
    plan, expected = (
        named_plan(name),
        plain_loop(named_plan(name), language_model(lora), sentences(), padding()),
    )
    first = trainer_for(plan, tmp_path, model=language_model(lora), callbacks=[StopAt(stop)])
    assert first.train().metrics["epsilon"] == first.optimizer.epsilon_spent() < plan.epsilon
    assert not (tmp_path / f"checkpoint-{stop}" / "optimizer.pt").stat().st_mode & 0o077
    with pytest.raises(NoiseplanError, match=f"has taken {stop} of"):
        first.train()
    for trainer in (trainer_for(plan, tmp_path, model=language_model(lora)), first):
        assert trained(trainer, True) == pytest.approx(expected, abs=1e-5)
        (tmp_path / "plan_progress.txt").unlink()
    with pytest.raises(NoiseplanError, match="has taken 9 of"):
        first.train(True)
    assert flat(first.model) == pytest.approx(expected, abs=1e-5)


def test_a_run_that_kept_only_its_best_checkpoint_is_not_taken_again(tmp_path):
    plan = named_plan("poisson", 4)
    arguments = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    arguments |= {"load_best_model_at_end": True, "save_total_limit": 1, "learning_rate": 0.0}
    options = {"arguments": arguments, "eval_dataset": sentences(1, 1)}
    trainer_for(plan, tmp_path, callbacks=[transformers.EarlyStoppingCallback(1)], **options).train()
    assert [folder.name for folder in tmp_path.glob("checkpoint-*")] == ["checkpoint-1"]
    for output_dir, checkpoint in [(tmp_path, True), (tmp_path / "other", tmp_path / "checkpoint-1")]:
        with pytest.raises(NoiseplanError, match="reached step 2 of 4"):
            trainer_for(plan, output_dir).train(checkpoint)
    with pytest.warns(UserWarning, match="spends the budget again"):
        trainer_for(plan, tmp_path).train()


def test_the_advised_rate_rescales_the_first_layer_as_in_the_plain_loop(tmp_path):
    def network():
        torch.manual_seed(0)
        return Composed(
            lambda m, input_ids: {"loss": m.head(input_ids).square().mean()}, head=torch.nn.Linear(2, 1)
        )

    plan = plan_of(
        npl.FixedOrder(batch_size=64, records=64),
        3,
        sigma=0.05,
        learning_rate=0.01,
        budget=npl.Budget(rho=1e4),
    )
    records = [{"input_ids": x} for x in 100 * torch.randn(64, 2)]
    arguments = {"remove_unused_columns": False, "per_device_train_batch_size": 64}
    options = {"train_dataset": records, "data_collator": None, "arguments": arguments}
    expected = plain_loop(plan, network(), records, None, lambda model, batch: model(**batch)["loss"])
    assert trained(trainer_for(plan, tmp_path, model=network(), **options)) == pytest.approx(
        expected, abs=1e-5
    )


def test_checkpoints_that_cannot_be_resumed(tmp_path):
    plan, folder = named_plan("poisson"), tmp_path / "checkpoint-1"
    with pytest.raises(NoiseplanError, match="holds no checkpoint"):
        trainer_for(plan, tmp_path).train(True)
    trainer_for(plan, tmp_path, callbacks=[StopAt(1)]).train()
    with pytest.raises(NoiseplanError, match="another plan"):
        trainer_for(replace(plan, clip=2.0), tmp_path).train(folder)
    with pytest.raises(NoiseplanError, match="other records"):
        trainer_for(plan, tmp_path, train_dataset=sentences(seed=1)).train(folder)
    state = json.loads((folder / "trainer_state.json").read_text())
    (tmp_path / "plan_progress.txt").unlink()
    for step in (0, 2, plan.steps):
        (folder / "trainer_state.json").write_text(json.dumps(state | {"global_step": step}))
        with pytest.raises(NoiseplanError, match="different steps"):
            trainer_for(plan, tmp_path).train(folder)
    for name, message in [("optimizer.pt", "lacks optimizer.pt"), ("trainer_state.json", "not a whole")]:
        (folder / name).unlink()
        with pytest.raises(NoiseplanError, match=message):
            trainer_for(plan, tmp_path).train(folder)


def test_a_saved_adapter_and_the_last_checkpoint_hold_no_secret(tmp_path):
    plan = named_plan("poisson-correlated", 5)
    trainer = trainer_for(plan, tmp_path, arguments={"save_strategy": "steps", "save_steps": 3})
    weights = trained(trainer)
    with pytest.warns(UserWarning, match="as secret as the data"):
        trainer.save_model()
    shutil.rmtree(tmp_path / "checkpoint-3")
    trainer.save_model(str(tmp_path / "adapter"))
    files = {file.name: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    assert "adapter_model.safetensors" in files
    assert not {"optimizer.pt", "model.safetensors"} & files.keys()
    assert not any(word in content for content in files.values() for word in (b"noise_history", b"signature"))

    loaded = PeftModel.from_pretrained(language_model(lora=False), tmp_path / "adapter", is_trainable=True)
    assert flat(loaded) == pytest.approx(weights)
    prompt = {"input_ids": torch.tensor([[1, 2]]), "max_new_tokens": 3}
    assert torch.equal(loaded.generate(**prompt), trainer.model.generate(**prompt))
    # A script that always resumes finds nothing left to do.
    assert trained(trainer_for(plan, tmp_path), True) == pytest.approx(weights)
    with pytest.raises(NoiseplanError, match="end of another plan"):
        trainer_for(replace(plan, clip=2.0), tmp_path).train(True)


def test_the_model_is_an_ordinary_one_after_a_failure(tmp_path, monkeypatch):
    trainer = trainer_for(named_plan("any"), tmp_path)
    monkeypatch.setattr(Sampler, "batch", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    trainer.model(**padding()(sentences(2))).loss.backward()
    assert all(p.grad.any() for p in trainer.model.parameters() if p.requires_grad)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_steps": 3}, "plan has 9 steps"),
        ({"debug": "underflow_overflow"}, "activations"),
        ({"fp16": True}, "bf16=True"),
        ({"fsdp": True}, "call torch's fully_shard"),
        ({"neftune_noise_alpha": 5}, "longest record"),
        ({"auto_find_batch_size": True}, "spends the budget again"),
        ({"optim": "galore_adamw_layerwise"}, "one whole gradient"),
        ({"push_to_hub": True, "hub_strategy": "checkpoint"}, "uploads checkpoints"),
        ({"accelerator_config": {"gradient_accumulation_kwargs": {"num_steps": 2}}}, "Remove num_steps"),
    ],
)
def test_refused_arguments(arguments, message, tmp_path):
    with pytest.raises(NoiseplanError, match=message):
        trainer_for(named_plan("any"), tmp_path, arguments=arguments)


def test_the_plan_overrules_other_arguments_and_leaves_the_users_own_alone(tmp_path):
    plan = named_plan("any", 4)
    given = {
        "num_train_epochs": 7,
        "gradient_accumulation_steps": 5,
        "max_grad_norm": 1e-9,
        "train_sampling_strategy": "sequential",
        "include_num_input_tokens_seen": "all",
    }
    args = transformers.TrainingArguments(str(tmp_path), learning_rate=0.01, use_cpu=True, **given)
    with pytest.warns(UserWarning, match="is ignored") as warned:
        trainer = PlanTrainer(
            language_model(),
            args,
            plan=plan,
            train_dataset=sentences(),
            data_collator=padding(),
            insecure_seed=0,
        )
    assert {str(each.message).split()[0] for each in warned} >= given.keys()
    assert trained(trainer) == pytest.approx(
        plain_loop(plan, language_model(), sentences(), padding()), abs=1e-5
    )
    assert (args.max_steps, args.gradient_accumulation_steps) == (-1, 5)


@pytest.mark.parametrize(
    "collator",
    [
        padding(padding_side="left"),
        transformers.DataCollatorForSeq2Seq(tokenizer(), label_pad_token_id=0),
        transformers.DataCollatorWithFlattening(),
    ],
    ids=["left", "scored", "packed"],
)
def test_how_a_collator_pads_or_packs_changes_no_records_loss(collator, tmp_path):
    plan = named_plan("any", 3)
    expected = plain_loop(plan, language_model(), sentences(), padding())
    assert trained(trainer_for(plan, tmp_path, data_collator=collator)) == pytest.approx(expected, abs=1e-5)


def test_a_collator_must_give_the_models_arguments(tmp_path):
    with pytest.raises(NoiseplanError, match="Return a dict"):
        trainer_for(named_plan("any"), tmp_path, data_collator=list).train()


def test_collators_that_pad_to_one_length_or_mask_at_random_are_taken(tmp_path):
    fixed = transformers.DataCollatorForSeq2Seq(
        tokenizer(padding_side="left"), padding="max_length", max_length=9
    )
    masking = transformers.DataCollatorForLanguageModeling(tokenizer(mask_token="1"), mlm_probability=0.5)
    unlabelled = [{"input_ids": record["input_ids"]} for record in sentences()]
    for collator, records in [(fixed, sentences()), (masking, unlabelled)]:
        folder = tmp_path / type(collator).__name__
        trainer = trainer_for(named_plan("any", 1), folder, data_collator=collator, train_dataset=records)
        assert trainer.train().global_step == 1


def test_a_search_or_a_loader_of_ones_own_is_refused(tmp_path):
    class Resampled(PlanTrainer):
        get_train_dataloader = transformers.Trainer.get_train_dataloader

    trainer = trainer_for(named_plan("any"), tmp_path, kind=Resampled)
    with pytest.raises(NoiseplanError, match="draws the batches itself"):
        trainer.train()
    with pytest.raises(NoiseplanError, match="whole budget again"):
        trainer.hyperparameter_search()


def test_users_with_several_records(tmp_path):
    plan = named_plan("poisson", 3, privacy_unit="user")
    users = Units(datasets.Dataset.from_list(sentences(50)), np.arange(50) % 18, max_records=2)
    expected = plain_loop(plan, language_model(), users, padding(), lambda model, batch: model(**batch).loss)
    assert trained(trainer_for(plan, tmp_path, train_dataset=users)) == pytest.approx(expected, abs=1e-5)


class Interrupt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            raise KeyboardInterrupt


def interrupted(plan, folder, step=5):
    trainer = trainer_for(
        plan, folder, arguments={"save_strategy": "steps", "save_steps": 3}, callbacks=[Interrupt(step)]
    )
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    return trainer


def statement_in(folder):
    return json.loads((folder / "privacy.json").read_text())


@pytest.mark.filterwarnings("ignore:This state is of step", "error:.*missing or out of date")
def test_steps_lost_in_a_crash_are_counted_on_another_machine_too(tmp_path, monkeypatch):
    interrupted(plan := named_plan("any", 6), tmp_path / "first")
    assert statement_in(tmp_path / "first" / "checkpoint-3")["steps_taken"] == 3
    folder = shutil.move(tmp_path / "first", tmp_path / "second")
    monkeypatch.setenv("NOISEPLAN_HOME", str(tmp_path / "new home"))
    trainer = trainer_for(plan, folder, arguments={"save_strategy": "steps", "save_steps": 3})
    true = certify(plan.noise_multipliers[[0, 1, 2, 3, 4, 3, 4, 5]], plan.sampling, 1e-5).epsilon
    assert trainer.train(True).metrics["epsilon"] == pytest.approx(true)
    trainer = trainer_for(plan, folder)
    assert trainer.train(True).metrics["epsilon"] == pytest.approx(true)
    trainer.save_model(tmp_path / "model")
    said = statement_in(tmp_path / "model")
    assert (said["epsilon"], said["steps_taken"], said["steps_repeated"]) == (pytest.approx(true), 8, 2)


@pytest.mark.filterwarnings("ignore:.*as secret as the data")
def test_a_model_saved_after_an_interrupt_closes_the_way_back(tmp_path):
    interrupted(plan := named_plan("any", 6), tmp_path).save_model()
    assert statement_in(tmp_path)["steps_taken"] == 5
    with pytest.raises(NoiseplanError, match="has reached step 5"):
        trainer_for(plan, tmp_path).train(True)
    text = (file := tmp_path / "plan_progress.txt").read_text()
    for damaged in ("", text.replace(" 5 ", " 1 "), text[:30]):
        file.write_text(damaged)
        with pytest.raises(NoiseplanError, match=r"plan_progress\.txt: It is damaged"):
            trainer_for(plan, tmp_path).train(True)


def test_a_truncated_file_of_a_checkpoint_is_named(tmp_path):
    interrupted(plan := named_plan("any", 6), tmp_path, 4)
    trainer = trainer_for(plan, tmp_path)
    for file in set((tmp_path / "checkpoint-3").iterdir()) - set(tmp_path.glob("*/README.md")):
        file.write_bytes((whole := file.read_bytes())[: len(whole) // 2])
        with pytest.raises(NoiseplanError, match=file.name):
            trainer.train(True)
        file.write_bytes(whole)


def test_a_sigterm_inside_a_step_leaves_a_checkpoint_that_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def collate(records):
        if trainer.state.global_step == 2:
            jit.jit_manager.is_checkpoint_requested = True
        return padding()(records)

    plan = named_plan("fixed-correlated", 6)
    trainer = trainer_for(plan, tmp_path, arguments={"enable_jit_checkpoint": True}, data_collator=collate)
    [jit] = [each for each in trainer.callback_handler.callbacks if hasattr(each, "jit_manager")]
    assert trainer.train().global_step == 3
    assert trainer_for(plan, tmp_path).train(True).metrics["epsilon"] == plan.epsilon


def test_an_output_folder_that_cannot_be_written_spends_nothing(tmp_path):
    trainer = trainer_for(named_plan("any"), tmp_path / "run")
    (tmp_path / "run").rmdir()
    (tmp_path / "run").touch()
    for attempt in (trainer.train, lambda: trainer_for(named_plan("any"), tmp_path / "run")):
        with pytest.raises(NoiseplanError, match="Cannot write in"):
            attempt()
    assert trainer.state.global_step == 0


def test_a_trainer_that_replaces_its_dataset_is_refused(tmp_path):
    class Repacking(transformers.Trainer):
        def __init__(self, *, train_dataset, **others):
            super().__init__(train_dataset=train_dataset[::-1], **others)

    with pytest.raises(NoiseplanError, match="train_dataset was replaced"):
        trainer_for(named_plan("any"), tmp_path, kind=type("Mixed", (PlanTrainer, Repacking), {}))


@pytest.mark.filterwarnings("ignore:The logs leave out")
def test_private_records_are_recognised_in_an_evaluation_and_their_metrics_are_not_logged(tmp_path, recwarn):
    records = datasets.Dataset.from_list(sentences())
    trainer = trainer_for(named_plan("any"), tmp_path, train_dataset=records)
    for private in (records.select([7, 2, 11]), records.select(range(5)), sentences()[4:9]):
        for call in (trainer.evaluate, trainer.predict):
            with pytest.warns(UserWarning, match="private training records"):
                call(private)
    assert not any("eval_loss" in entry for entry in trainer.state.log_history)
    assert (
        trainer.evaluate([*sentences(5, 7), records[0]])["eval_loss"]
        == trainer.state.log_history[-1]["eval_loss"]
    )
    assert not any("private training records" in str(each.message) for each in recwarn)
    choosing = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    with pytest.raises(NoiseplanError, match="best model would be chosen"):
        trainer_for(named_plan("any"), tmp_path, arguments=choosing, eval_dataset=sentences()[:5]).train()


def test_save_pretrained_in_a_hand_written_loop_writes_a_statement(tmp_path):
    optimizer = torch.optim.SGD((model := language_model(lora=False)).parameters())
    model, optimizer, loader = make_private(
        named_plan("any"), model, optimizer, sentences(), collate_fn=padding()
    )
    model(**next(iter(loader))).loss.backward()
    optimizer.step()
    model.save_pretrained(tmp_path)
    assert statement_in(tmp_path)["epsilon"] == optimizer.epsilon_spent() > 0


CHOOSING = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}


def test_the_best_checkpoint_states_all_the_steps_that_chose_it(tmp_path):
    scores, arguments = (
        iter(range(9)),
        CHOOSING | {"metric_for_best_model": "score", "greater_is_better": False},
    )
    options = {"eval_dataset": sentences(1, 7) * 2, "compute_metrics": lambda _: {"score": next(scores)}}
    trainer = trainer_for(plan := named_plan("any", 3), tmp_path, arguments=arguments, **options)
    trainer.args.bf16_full_eval = True
    trainer.train()
    assert (trainer.state.best_global_step, trainer.model.dtype) == (1, torch.float32)
    assert statement_in(tmp_path / "checkpoint-1")["epsilon"] == plan.epsilon
    with pytest.raises(NoiseplanError, match=r"'scor'.*eval_score.*Nothing is spent"):
        trainer_for(
            plan, tmp_path / "b", arguments=arguments | {"metric_for_best_model": "scor"}, **options
        ).train()

    trainer = trainer_for(plan, tmp_path)
    trainer.train(True)
    with pytest.raises(NoiseplanError, match="has taken 3 of"):
        trainer.train()
    trainer_for(plan, tmp_path).save_model(tmp_path / "checkpoint-1")
    assert not (tmp_path / "checkpoint-1" / "privacy.json").exists()


@pytest.mark.filterwarnings("ignore")
def test_a_kept_loader_of_private_records_is_not_taken_for_the_public_ones(tmp_path):
    kept = {"dataloader_persistent_workers": True, "dataloader_num_workers": 1}
    trainer = trainer_for(named_plan("any"), tmp_path, arguments=kept, eval_dataset=sentences(3, 7))
    trainer.get_eval_dataloader(trainer.train_dataset)
    assert trainer.get_eval_dataloader().dataset is trainer.eval_dataset


def test_records_that_match_by_chance_are_not_taken_for_the_private_ones():
    def coarse(count, bits):
        return torch.randint(2, (count, bits), generator=torch.Generator().manual_seed(count))

    for bits in (4, 10, 13):
        assert Overlap(coarse(5000, bits)).of(coarse(500, bits)) is None
    assert Overlap(Subset(base := coarse(99, 2), range(50))).of(Subset(base, range(40, 55))) == "certain"
    assert Overlap(large := torch.arange(150_000)).of(large.clone()) == "certain"
    overlap = Overlap(private := coarse(5000, 13))
    assert overlap.of(private[:500]) == "certain"
    assert overlap.of(torch.cat([private[:150], coarse(350, 13)])) == "likely"
