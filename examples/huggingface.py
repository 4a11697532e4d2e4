"""Fine-tunes a Hugging Face text classifier privately with LoRA, from design to a saved model.

pip install ".[examples]"
python examples/huggingface.py --private private.csv --public public.csv --labels 2 --output classifier

Each CSV has the columns `text` and `label` (0, 1, ...), and one row for each person. Without files, the
example makes up a few hundred reviews.
"""

import argparse
import csv
import random
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from rich.progress import track
from torch.utils.data import DataLoader, StackDataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import noiseplan as npl
from noiseplan.integrations.opacus import make_private

Rows = list[tuple[str, int]]


def made_up_reviews(count: int, seed: int) -> Rows:
    choose = random.Random(seed).choice
    things = ["film", "book", "meal", "hotel", "concert", "service", "journey", "album"]
    verdicts = [
        ["awful", "dull", "a waste", "poor", "painful"],
        ["superb", "lovely", "a joy", "great", "fine"],
    ]
    labels = [choose([0, 1]) for _ in range(count)]
    return [(f"The {choose(things)} was {choose(verdicts[label])}.", label) for label in labels]


def read_rows(path: Path, labels: int) -> Rows:
    with path.open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    allowed = {str(label) for label in range(labels)}
    if not rows or any(row.get("text") is None or row.get("label") not in allowed for row in rows):
        raise npl.NoiseplanError(f"{path} needs the columns text and label, with labels 0 to {labels - 1}.")
    return [(row["text"], int(row["label"])) for row in rows]


def encode(rows: Rows, tokenizer, length: int) -> StackDataset:
    """Records of (inputs, label). The length is fixed, so that no record affects another's padding."""
    texts, labels = zip(*rows, strict=True)
    tokens = tokenizer(
        list(texts), padding="max_length", truncation=True, max_length=length, return_tensors="pt"
    )
    return StackDataset(StackDataset(**tokens), torch.tensor(labels))


def loss(outputs, labels: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(outputs.logits, labels)


def optimizer_and_scheduler(model: torch.nn.Module, rate: float, steps: int):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=rate)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)


def main(arguments: argparse.Namespace) -> None:
    private_rows, public_rows = made_up_reviews(800, seed=0), made_up_reviews(64, seed=1)
    if arguments.private:
        private_rows, public_rows = read_rows(arguments.private, arguments.labels), []
    if arguments.public:
        public_rows = read_rows(arguments.public, arguments.labels)
    if arguments.measure and not public_rows:
        raise npl.NoiseplanError("--measure simulates the run on public records. Give them with --public.")
    arguments.output.mkdir(parents=True, exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    private = encode(private_rows, tokenizer, arguments.length)
    public = encode(public_rows, tokenizer, arguments.length) if public_rows else None

    base = AutoModelForSequenceClassification.from_pretrained(arguments.model, num_labels=arguments.labels)
    model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", r=4, target_modules="all-linear")).train()

    # The plan publishes this count. If it is itself secret, put a rounded figure here.
    sampling = npl.Poisson(batch_size=arguments.batch_size, records=len(private))
    recipe = npl.Recipe(
        model,
        loss,
        *optimizer_and_scheduler(model, arguments.lr, arguments.steps),
        public_data=public if arguments.measure else None,
        steps=arguments.steps,
        clip=1.0,
        sampling=sampling,
    )
    plan = npl.design(recipe, npl.Budget(epsilon=arguments.epsilon, delta=arguments.delta), progress=True)
    plan.save(arguments.output / "plan.json")
    print(plan.notes.verdict)

    optimizer, scheduler = optimizer_and_scheduler(model, arguments.lr, plan.steps)
    model, optimizer, loader = make_private(plan, model, optimizer, private, scale_lr=True, clipping="ghost")
    for inputs, labels in track(loader, "Training"):
        optimizer.zero_grad()
        loss(model(**inputs), labels).backward()
        optimizer.step()
        scheduler.step()

    model = model.to_standard_module().merge_and_unload().eval()
    model.save_pretrained(arguments.output)
    tokenizer.save_pretrained(arguments.output)
    print(
        f"Saved to {arguments.output}, at epsilon {optimizer.epsilon_spent():.2f} and delta {plan.delta:g}."
    )
    if public:  # Accuracy on the private records would be a release that the plan does not cover.
        with torch.no_grad():
            hits = [model(**inputs).logits.argmax(1) == labels for inputs, labels in DataLoader(public, 64)]
        print(f"Accuracy on the public records: {torch.cat(hits).float().mean():.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--private", type=Path, help="CSV of the records to train on")
    parser.add_argument("--public", type=Path, help="CSV of public records, to report accuracy on")
    parser.add_argument(
        "--measure",
        action="store_true",
        help="design by simulating the run on the public records (slow), not from the optimizer alone",
    )
    parser.add_argument(
        "--model", default="distilbert/distilbert-base-uncased", help="a hub name or a folder"
    )
    parser.add_argument("--output", type=Path, default=Path("private-classifier"))
    parser.add_argument("--labels", type=int, default=2, help="number of classes")
    parser.add_argument("--length", type=int, default=32, help="tokens kept of each text")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=100)
    parser.add_argument("--lr", type=float, default=1e-2)
    parser.add_argument("--epsilon", type=float, default=8)
    parser.add_argument("--delta", type=float, default=1e-5)
    try:
        main(parser.parse_args())
    except (npl.NoiseplanError, OSError, UnicodeDecodeError, csv.Error) as error:
        parser.exit(2, f"{error}\n")
