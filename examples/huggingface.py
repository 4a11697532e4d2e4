"""Fine-tunes a language model privately with LoRA, from design to generated text.

pip install ".[examples]"
python examples/huggingface.py --private private.txt --public public.txt --prompt "Dear" --output adapter

Each file has one line of text for each person. Without files, the example makes up some visit notes.
"""

import argparse
import random
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    TrainingArguments,
    get_linear_schedule_with_warmup,
)

import noiseplan as npl
from noiseplan.integrations.transformers import PlanTrainer


def made_up_notes(count: int, seed: int) -> list[str]:
    choose = random.Random(seed).choice
    complaints = ["a cough", "a fever", "a headache", "a rash", "back pain", "a sore throat"]
    advice = ["rest", "fluids", "a blood test", "an X-ray"]
    return [f"Visit for {choose(complaints)}. Advised {choose(advice)}." for _ in range(count)]


def read_lines(path: Path) -> list[str]:
    if not (lines := [line for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]):
        raise npl.NoiseplanError(f"{path} is empty. Give it one line of text for each person.")
    return lines


def encode(texts: list[str], tokenizer, length: int) -> list[dict]:
    rows = tokenizer([text + tokenizer.eos_token for text in texts], truncation=True, max_length=length)
    return [{"input_ids": tokens, "labels": tokens} for tokens in rows["input_ids"]]


def continuation(model, tokenizer, prompt: str) -> str:
    inputs = tokenizer(prompt, return_tensors="pt").to(model.device)
    tokens = model.eval().generate(**inputs, max_new_tokens=16, pad_token_id=tokenizer.pad_token_id)
    return tokenizer.decode(tokens[0], skip_special_tokens=True)


def main(arguments: argparse.Namespace) -> None:
    private, public = made_up_notes(1000, seed=0), made_up_notes(32, seed=1)
    if arguments.private:
        private, public = read_lines(arguments.private), []
    if arguments.public:
        public = read_lines(arguments.public)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    base = AutoModelForCausalLM.from_pretrained(arguments.model)
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=16))
    print(f"Before: {continuation(model, tokenizer, arguments.prompt)!r}")

    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=arguments.lr)
    scheduler = get_linear_schedule_with_warmup(optimizer, 0, arguments.steps)
    # The plan publishes this count. If it is itself secret, put a rounded figure here.
    sampling = npl.Poisson(batch_size=arguments.batch_size, records=len(private))
    recipe = npl.Recipe(
        model, npl.token_loss, optimizer, scheduler, steps=arguments.steps, clip=1.0, sampling=sampling
    )
    plan = npl.design(recipe, npl.Budget(epsilon=arguments.epsilon, delta=arguments.delta))
    print(plan.notes.verdict)

    with tempfile.TemporaryDirectory() as secret_folder:  # Checkpoints are as secret as the data.
        trainer = PlanTrainer(
            plan=plan,
            model=model,
            args=TrainingArguments(
                secret_folder,
                per_device_train_batch_size=32,
                # A loss on the private records would be a release that the plan does not cover.
                eval_strategy="epoch" if public else "no",
                eval_on_start=bool(public),
            ),
            train_dataset=encode(private, tokenizer, arguments.length),
            eval_dataset=encode(public, tokenizer, arguments.length) if public else None,
            data_collator=DataCollatorForSeq2Seq(tokenizer),  # It pads labels with -100.
            optimizers=(optimizer, scheduler),
            scale_lr=True,
        )
        epsilon = trainer.train().metrics["epsilon"]
        trainer.save_model(str(arguments.output))
    plan.save(arguments.output / "plan.json")
    print(f"After: {continuation(model, tokenizer, arguments.prompt)!r}")
    print(f"Saved the adapter to {arguments.output}, at epsilon {epsilon:.2f} and delta {plan.delta:g}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--private", type=Path, help="text file of the records to train on")
    parser.add_argument("--public", type=Path, help="text file of public records, to report the loss on")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--prompt", default="Visit for", help="text to continue, before and after training")
    parser.add_argument("--output", type=Path, default=Path("private-adapter"))
    parser.add_argument("--length", type=int, default=32, help="tokens kept of each text")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=50)
    parser.add_argument("--lr", type=float, default=1e-2)
    parser.add_argument("--epsilon", type=float, default=8)
    parser.add_argument("--delta", type=float, default=1e-5)
    try:
        main(parser.parse_args())
    except (npl.NoiseplanError, OSError, UnicodeDecodeError) as error:
        parser.exit(2, f"{error}\n")
