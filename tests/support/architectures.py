"""Small models of the kinds that people bring. Each maps a batch of token ids, padded with 0, to 3 logits."""

import pytest
import torch
from opacus.grad_sample import register_grad_sampler
from opacus.layers.dp_rnn import DPGRU, DPLSTM, DPLSTMCell
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from .loops import Composed

WORDS, WIDTH = 7, 4


def reading(function, width=WIDTH, **parts):
    """`function(model, embedded tokens, tokens)` gives the features that the head reads."""
    return Composed(
        lambda m, x: m.head(function(m, m.words(x), x)),
        words=nn.Embedding(WORDS, WIDTH),
        head=nn.Linear(width, 3),
        **parts,
    )


def frozen_statistics(kind, trained=False):
    norm = kind(WIDTH, affine=True, track_running_stats=True).eval().requires_grad_(trained)
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    return reading(lambda m, h, x: m.norm(h.mT).tanh().mean(2), norm=norm)


def positioned(combine, **parts):
    """`combine(model, embedded tokens, embedded positions)`. The positions have no batch dimension."""
    return reading(
        lambda m, h, x: combine(m, h, m.places(torch.arange(x.shape[1]))).tanh().mean(1),
        places=nn.Embedding(9, WIDTH),
        **parts,
    )


def gained(function, size=WIDTH):
    """A layer with a bare parameter, and so with no rule."""
    return Composed(function, gain=nn.Parameter(torch.randn(size)))


def returning_a_scale():
    body = Composed(lambda m, x: (m.words(x).mean(1), m.scale), words=nn.Embedding(WORDS, 3))
    body.scale = nn.Parameter(torch.ones(3))
    return Composed(lambda m, x: torch.mul(*m.body(x)), body=body)


def bag(mode, weighted=False, **options):
    def forward(model, x):
        ends = nn.functional.pad((x != 0).sum(1).cumsum(0), (1, 0))
        ids, offsets = x[x != 0], ends if model.bag.include_last_offset else ends[:-1]
        weights = ids.to(model.head.weight) / 3 if weighted else None
        return model.head(model.bag(ids, per_sample_weights=weights, offsets=offsets))

    return Composed(
        forward, bag=nn.EmbeddingBag(WORDS, WIDTH, mode=mode, **options), head=nn.Linear(WIDTH, 3)
    )


def packed(kind):
    def features(model, h, x):
        lengths = (x != 0).sum(1).clamp(min=1)
        steps, state = model.rnn(pack_padded_sequence(h, lengths, batch_first=True, enforce_sorted=False))
        last = state[0] if isinstance(state, tuple) else state
        return pad_packed_sequence(steps, batch_first=True)[0].sum(1) + torch.cat([last[0], last[1]], 1)

    return reading(features, rnn=kind(WIDTH, WIDTH // 2, bidirectional=True))


def looped(kind, bias=True, **options):
    def features(model, h, x):
        state = None
        for step in h.unbind(1)[:3]:
            state = model.cell(step, state)
        return state[0] if isinstance(state, tuple) else state

    return reading(features, cell=kind(WIDTH, WIDTH, bias, **options))


def spectral(wrap, bias=True):
    return reading(lambda m, h, x: m.layer(h).tanh().mean(1), layer=wrap(nn.Linear(WIDTH, WIDTH, bias)))


class Gate(nn.Module):
    """It branches on a value, and has a rule for Opacus, which training does not need."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(WIDTH))

    def forward(self, x):
        return x * self.gain if x.isfinite().all() else x


@register_grad_sampler(Gate)
def gate_rule(layer, inputs, backprops):
    return {layer.gain: (inputs[0] * backprops).sum(1)}


def gated():
    return reading(lambda m, h, x: m.gate(h).tanh().mean(1), gate=Gate())


def seq2seq(family, **options):
    transformers = pytest.importorskip("transformers")
    if family == "T5":
        sizes = {"d_kv": 2, "d_ff": 4, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
    else:
        sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 4}
        sizes = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sides.items()}
        sizes |= {"dropout": 0.0, "max_position_embeddings": 9, "init_std": 0.5}
    config = getattr(transformers, f"{family}Config")(vocab_size=WORDS, d_model=WIDTH, **sizes, **options)

    def forward(model, x):
        answers = x[:, : model.answer_length]
        output = model.body(x, attention_mask=x != 0, decoder_input_ids=answers, use_cache=False)
        return output.logits.mean(1)[:, :3]

    body = getattr(transformers, f"{family}ForConditionalGeneration")(config)
    return Composed(forward, body=body, answer_length=None)


def gpt2():
    """A tiny GPT-2, with its tied head."""
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "n_embd": 32, "n_layer": 1, "n_head": 2, "initializer_range": 0.2}
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = transformers.GPT2Config(**sizes, **dropouts, n_positions=9, bos_token_id=0, eos_token_id=0)
    body = transformers.GPT2LMHeadModel(config)
    return Composed(lambda m, x: m.body(x, use_cache=False).logits.mean(1), body=body)


ARCHITECTURES = {
    "frozen-batch-norm": lambda: frozen_statistics(nn.BatchNorm1d),
    "batch-norm-with-trained-scale": lambda: frozen_statistics(nn.BatchNorm1d, trained=True),
    "frozen-instance-norm": lambda: frozen_statistics(nn.InstanceNorm1d),
    "flat-positions": lambda: positioned(lambda m, h, p: h + p),
    "returned-scale": returning_a_scale,
    "bag-mean": lambda: bag("mean", padding_idx=2),
    "bag-max": lambda: bag("max", padding_idx=2),
    "bag-weighted": lambda: bag("sum", weighted=True, include_last_offset=True),
    "packed-lstm": lambda: packed(DPLSTM),
    "packed-gru": lambda: packed(DPGRU),
    "lstm-cell": lambda: looped(nn.LSTMCell),
    "gru-cell": lambda: looped(nn.GRUCell),
    "rnn-cell": lambda: looped(nn.RNNCell),
    "relu-cell": lambda: looped(nn.RNNCell, bias=False, nonlinearity="relu"),
    "opacus-cell": lambda: looped(DPLSTMCell),
    "own-rule": gated,
}
