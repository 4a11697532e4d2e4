"""How much of its clip a record loses to the allowance for rounding, on pretrained models and real text.

python -m benchmarks.speed.allowance
"""

from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import noiseplan as npl
from benchmarks.common.pretrained import definitions
from benchmarks.common.results import print_table
from noiseplan.integrations.opacus import make_private
from noiseplan.training.noise.stream import NoiseStream

MODELS = {
    "openai-community/gpt2": (AutoModelForCausalLM, 256),
    "google-bert/bert-base-uncased": (AutoModelForSequenceClassification, 128),
}
RECORDS, CLIP = 4, 1e-3


def losses(name: str, is_cast: bool) -> list[float]:
    """Each step takes one record, which is clipped, and adds no noise."""
    torch.manual_seed(0)
    (kind, length), text = MODELS[name], " ".join(definitions()[0][:1000])
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids)
    data = [
        {"input_ids": ids, "labels": ids if kind is AutoModelForCausalLM else torch.tensor(1)}
        for ids in tokens.split(length)[:RECORDS]
    ]
    model, sampling = kind.from_pretrained(name).train(), npl.FixedOrder(batch_size=1, records=RECORDS)
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    recipe = npl.Recipe(model, None, optimizer, steps=RECORDS, clip=CLIP, sampling=sampling)
    plan = npl.design(recipe, npl.Budget(rho=1), "uniform")
    model, optimizer, loader = make_private(plan, model, optimizer, data)
    found = []
    with patch.object(NoiseStream, "add"):
        for batch in loader:
            with torch.autocast("cpu", torch.bfloat16, enabled=is_cast):
                loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            found.append(
                1 - float(sum(p.grad.double().square().sum() for p in model.parameters())) ** 0.5 / CLIP
            )
    return found


def main() -> None:
    rows = []
    for name, (_, length) in MODELS.items():
        spans = (f"{min(x):.2%} to {max(x):.2%}" for x in (losses(name, False), losses(name, True)))
        rows.append([f"{name}, {length} tokens", *spans])
    print_table(["Model", "float32", "bfloat16 autocast"], rows)


if __name__ == "__main__":
    main()
