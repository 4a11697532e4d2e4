"""Fine-tunes a chat model privately with TRL and LoRA, from a dataset to a reply and its guarantee.

pip install ".[examples]"
python examples/sft.py --private private.jsonl --public public.jsonl --prompt "I have a rash."

Each line of a file is one person's example, in any of TRL's forms, such as {"messages": [...]}. Without
files, the example makes up some exchanges with a clinic.
"""

import argparse
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig

from noiseplan import NoiseplanError
from noiseplan.integrations.trl import PlanSFTTrainer

DESKS = {
    "a cough": "chest",
    "a rash": "skin",
    "back pain": "spine",
    "a headache": "nerve",
    "sore eyes": "eye",
}


def made_up_exchanges(count: int, seed: int) -> Dataset:
    choose = random.Random(seed).choice

    def exchange(complaint: str) -> dict:
        question = f"I have had {complaint} for {choose(range(2, 10))} {choose(['days', 'weeks'])}."
        return {
            "prompt": [{"role": "user", "content": question}],
            "completion": [{"role": "assistant", "content": f"Please book the {DESKS[complaint]} clinic."}],
        }

    return Dataset.from_list([exchange(choose(list(DESKS))) for _ in range(count)])


def reply(model, tokenizer, prompt: str) -> str:
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    ).to(model.device)
    tokens = model.eval().generate(**inputs, max_new_tokens=24, do_sample=False, use_cache=True)
    return tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def main(arguments: argparse.Namespace) -> None:
    private, public = made_up_exchanges(arguments.records, seed=0), made_up_exchanges(16, seed=1)
    if arguments.private:
        private, public = Dataset.from_json(str(arguments.private)), None
    if arguments.public:
        public = Dataset.from_json(str(arguments.public))
    has_gpu = torch.cuda.is_available()

    with tempfile.TemporaryDirectory() as secret_folder:  # Checkpoints are as secret as the data.
        config = SFTConfig(
            secret_folder,
            per_device_train_batch_size=32,
            num_train_epochs=arguments.epochs,
            learning_rate=3e-3,  # It is used only if the plan advises no rate.
            use_cpu=not has_gpu,
            bf16=has_gpu,
            activation_checkpointing=False,
            # A loss on the private records would be a release that the plan does not cover.
            eval_strategy="epoch" if public else "no",
            eval_on_start=bool(public),
        )
        trainer = PlanSFTTrainer(
            arguments.model,
            config,
            train_dataset=private,
            eval_dataset=public,
            peft_config=LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=16),
            epsilon=arguments.epsilon,
            delta=arguments.delta,
        )
        print(f"Before: {reply(trainer.model, trainer.processing_class, arguments.prompt)!r}")
        trainer.train()
        trainer.save_model(str(arguments.output))
    print(f"After: {reply(trainer.model, trainer.processing_class, arguments.prompt)!r}")
    print(f"$ noiseplan show {arguments.output}", flush=True)
    subprocess.run([sys.executable, "-m", "noiseplan", "show", arguments.output], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--private", type=Path, help="JSON lines of the examples to train on")
    parser.add_argument("--public", type=Path, help="JSON lines of public examples, to report the loss on")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--prompt", default="I have had a rash for 3 days.", help="asked before and after")
    parser.add_argument("--output", type=Path, default=Path("private-adapter"))
    parser.add_argument("--records", type=int, default=640, help="how many examples to make up")
    parser.add_argument("--epochs", type=float, default=1)
    parser.add_argument("--epsilon", type=float, default=8)
    parser.add_argument("--delta", type=float, default=1e-5)
    try:
        main(parser.parse_args())
    except (NoiseplanError, OSError) as error:
        parser.exit(2, f"{error}\n")
