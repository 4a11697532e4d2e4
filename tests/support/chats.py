"""A tiny chat model, records for TRL's trainers, and a loop over single records to hold them to."""

import numpy as np
import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import DPOConfig, SFTConfig

import noiseplan as npl
from noiseplan.integrations.batches import BatchIndices
from noiseplan.integrations.trl import PlanDPOTrainer, PlanSFTTrainer

from .plans import plan_of

WORDS = ["<pad>", "<end>", "user", "assistant", *"abcdefgh"]
TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }} {% if turn.role == 'assistant' %}"
    "{% generation %}{{ turn.content }} <end> {% endgeneration %}"
    "{% else %}{{ turn.content }} <end> {% endif %}{% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
RECORDS, RATE = 12, 0.5


def chat_tokenizer():
    words = Tokenizer(WordLevel({word: number for number, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>", chat_template=TEMPLATE
    )


def chat_model(seed=0, **changes):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(WORDS), eos_token_id=1, initializer_range=0.4, **sizes | changes)
    return LlamaForCausalLM(config)


def adapter(**options):
    return LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj"], **options)


def exchanges(count=RECORDS, seed=0):
    """A question, a good answer and a bad one. With a template, most are 17 to 24 tokens long."""
    stream = np.random.default_rng(seed)
    return [
        [" ".join(stream.choice(WORDS[4:], stream.integers(5, 12))) for _ in range(3)] for _ in range(count)
    ]


def turn(role, content):
    return [{"role": role, "content": content}]


FORMS = {
    "text": lambda q, a, _: {"text": f"{q} {a}"},
    "completion": lambda q, a, _: {"prompt": q, "completion": f" {a}"},
    "chat completion": lambda q, a, _: {"prompt": turn("user", q), "completion": turn("assistant", a)},
    "messages": lambda q, a, _: {"messages": turn("user", q) + turn("assistant", a)},
    "pair": lambda q, a, b: {"prompt": q, "chosen": f" {a}", "rejected": f" {b}"},
    "chat pair": lambda q, a, b: {
        "prompt": turn("user", q),
        "chosen": turn("assistant", a),
        "rejected": turn("assistant", b),
    },
}


def dataset_of(form, records=None):
    return Dataset.from_list([FORMS[form](*each) for each in records or exchanges()])


def quiet_plan(clip):
    """Its noise is too small to see. The order is fixed, so no record may be dropped."""
    sampling = npl.FixedOrder(batch_size=6, records=RECORDS)
    return plan_of(sampling, 3, sigma=1e-4, clip=clip, budget=npl.Budget(rho=1e9))


def trainer_of(form, folder, arguments=(), **options):
    kind, config = (PlanDPOTrainer, DPOConfig) if "pair" in form else (PlanSFTTrainer, SFTConfig)
    usual = {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant", "bf16": False}
    args = config(str(folder), use_cpu=True, disable_tqdm=True, **usual | dict(arguments))
    usual = {"train_dataset": dataset_of(form), "processing_class": chat_tokenizer(), "insecure_seed": 0}
    return kind(**{"model": chat_model(), "args": args} | usual | options)


def token_scores(model, prompt, answer, length=None):
    """The log-probability of each of the answer's tokens, or of all but the first if there is no prompt."""
    tokens = torch.tensor([WORDS.index(word) for word in f"{prompt} {answer} <end>".split()])[:length]
    scores = model(input_ids=tokens[None]).logits[0].float().log_softmax(-1)
    return scores[torch.arange(len(tokens) - 1), tokens[1:]][max(len(prompt.split()) - 1, 0) :]


def one_at_a_time(plan, model, loss, records):
    """How far SGD moves the trained parameters, and each gradient's norm before its clip."""
    trained = [p for p in model.parameters() if p.requires_grad]
    start, norms = torch.cat([p.detach().flatten() for p in trained]), []
    for batch in BatchIndices(plan, len(records), insecure_seed=0):
        total = [torch.zeros_like(p) for p in trained]
        for index in batch:
            gradients = torch.autograd.grad(loss(model, *records[index]), trained)
            norms.append(sum(x.square().sum() for x in gradients).sqrt().item())
            total = [
                a + x * plan.clip / max(norms[-1], plan.clip) for a, x in zip(total, gradients, strict=True)
            ]
        for parameter, gradient in zip(trained, total, strict=True):
            parameter.data -= RATE * gradient / plan.sampling.batch_size
    return (torch.cat([p.detach().flatten() for p in trained]) - start).numpy(), np.array(norms)
