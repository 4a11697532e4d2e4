"""A record's rows, and the length to which they are padded, depend on no other record."""

from itertools import product

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

import noiseplan as npl
from noiseplan.errors import NoiseplanError
from noiseplan.training.batches.collation import Collator

from ..support.loops import Composed
from ..support.plans import plan_of
from ..support.trainers import WORDS, padding, sentence, tokenizer
from ..support.truth import by_training, error, everyone

LENGTHS = (3, 7, 4, 7, 2)  # The longest is not the width, and another is.


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def sentences(lengths=LENGTHS):
    return [torch.randint(1, 9, (length,)) for length in lengths]


def padded(side="right", batch_first=True):
    def collate(rows):
        length = max(map(len, rows))
        rows = [F.pad(x, (length - len(x), 0) if side == "left" else (0, length - len(x))) for x in rows]
        return torch.stack(rows, 0 if batch_first else 1)

    return collate


def reader(function, **parts):
    return Composed(function, words=nn.Embedding(9, 4), head=nn.Linear(4, 9), **parts)


def tagger():
    """It reads the padding, and the places of its tokens."""
    return reader(lambda m, x: m.head((h := m.words(x)).cumsum(1) + h.mean(1, keepdim=True)))


def tagged(model, x):
    return F.cross_entropy(model(x).transpose(1, 2), x, ignore_index=0)


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_model_never_sees_the_others_padding(side):
    assert error(tagger(), sentences(), tagged, collate_fn=padded(side)) < 1e-4


def test_nor_after_the_loop_has_shifted_the_batch():
    def loss(model, x):
        return npl.token_loss(model(x[:, :-1].clone()), x[:, 1:].masked_fill(x[:, 1:] == 0, -100))

    assert error(tagger(), sentences(), loss, collate_fn=padded()) < 1e-4


def test_a_time_first_batch():
    def loss(model, x):
        return F.cross_entropy(model(x), x.flatten(), ignore_index=0)

    model = reader(lambda m, x: m.head(m.rnn(m.words(x))[0].flip(0)).view(-1, 9), rnn=nn.GRU(4, 4))
    assert error(model, sentences(), loss, collate_fn=padded(batch_first=False)) < 1e-4


def test_masks_that_the_loop_builds_for_the_padded_length():
    def loss(model, x):
        causal = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        return F.cross_entropy(model(x, causal, x == 0).transpose(1, 2), x, ignore_index=0)

    layer = nn.TransformerEncoderLayer(4, 2, 4, 0, batch_first=True)
    model = reader(lambda m, x, *masks: m.head(m.layer(m.words(x), *masks)), layer=layer)
    assert error(model, sentences(), loss, collate_fn=padded()) < 1e-4


def relabelled(logits, x):
    labels = x.clone()
    labels[labels == 0] = -100
    labels[:, -1] = -100
    assert labels.ne(0).all()
    return F.cross_entropy(logits.mT, labels)


OVER_POSITIONS = {
    "relabelled": relabelled,
    "extended": lambda logits, x: (
        torch.cat([logits, logits.new_ones(len(x), 1, 9)], 1).cumsum(1).sin().mean()
    ),
    "halved": lambda logits, x: logits.chunk(2, 1)[0].exp().mean(),
    "in-place": lambda logits, x: logits.clone().cumsum_(1).sin().mean(),
    "mean": lambda logits, x: logits.exp().mean(),
    "pooled": lambda logits, x: logits.exp().mean(1).square().sum(1).mean(),
    "flattened": lambda logits, x: F.mse_loss(logits[..., 0].flatten().exp(), x.float().flatten()),
    "scored-padding": lambda logits, x: F.cross_entropy(logits.view(-1, 9), x.view(-1)),
    "softmax": lambda logits, x: logits[..., 0].log_softmax(1).amax(1).mean(),
    "last": lambda logits, x: logits[:, -1].square().mean(),
    "first": lambda logits, x: logits[:, 0].square().mean(),
    "product": lambda logits, x: (logits.exp().mT @ logits.exp()).sqrt().mean(),
    "last-by-length": lambda logits, x: logits[torch.arange(len(x)), (x > 0).sum(1) - 1].square().mean(),
    "picked": lambda logits, x: logits[x > 0].square().mean(),
    "picked-with-padding": lambda logits, x: F.cross_entropy(logits[x != 3], x[x != 3]),
    "picked-entries": lambda logits, x: logits[logits > -0.5].exp().mean(),
    "picked-when-flat": lambda logits, x: logits.view(-1, 9)[x.view(-1) != 3].exp().mean(),
    "weighted": lambda logits, x: torch.einsum("btc,bt->bc", logits, (x > 0).float()).square().mean(),
    "stacked": lambda logits, x: torch.stack(logits.unbind(2), 1).exp().mean(),
    "one-hot": lambda logits, x: (logits.amax(1) * (x.amax(1)[:, None] == torch.arange(9))).exp().mean(),
    "mask-by-length": lambda logits, x: (
        logits[..., 0].exp().mul(torch.arange(x.shape[1]) < (x > 0).sum(1)[:, None]).mean()
    ),
}


@pytest.mark.parametrize(
    ("name", "side"), [*product(OVER_POSITIONS, ["right", "left"])][:-1]
)  # The last is right-padded.
@pytest.mark.parametrize("longest", [7, 9])  # There are 9 classes too.
def test_the_loop_reads_only_a_records_own_positions(name, side, longest):
    data = sentences((3, longest, 4, 7, 2))
    assert error(tagger(), data, lambda m, x: OVER_POSITIONS[name](m(x), x), collate_fn=padded(side)) < 1e-4


def test_a_table_that_is_as_long_as_the_longest_record_is_not_cropped():
    table, model = torch.randn(max(LENGTHS), 4), reader(lambda m, x, rows: m.words(x).mean(1) @ rows.T)
    assert error(model, sentences(), lambda m, x: m(x, table).exp().mean(), collate_fn=padded()) < 1e-4


def test_a_model_that_returns_a_row_for_each_position():
    def loss(model, x):
        return F.cross_entropy(model(x), x.flatten())

    model = reader(lambda m, x: m.head(m.words(x).cumsum(1)).view(-1, 9))
    assert error(model, sentences(), loss, collate_fn=padded()) < 1e-4


@pytest.mark.parametrize(
    "loss",
    [
        lambda logits, x: logits.flatten(1).square().mean(),
        lambda logits, x: logits.square().sum() / x.numel(),
        lambda logits, x: logits.unbind(1)[-1].square().mean(),
        lambda logits, x: logits.clone().unsqueeze_(1).square().mean(),
        lambda logits, x: (logits.square().sum((1, 2)) / x.shape[1]).mean(),
        lambda logits, x: logits.square().sum() / x.shape[1] / (x > 0).sum(),
        lambda logits, x: logits.square().sum() / ((x[:, 0] > 0).sum() * x.shape[1]),
    ],
)
def test_a_loop_that_divides_by_the_padded_length_is_refused(loss):
    with pytest.raises(NoiseplanError, match=r"test_collation.py, line \d+"):
        by_training(tagger(), sentences(), lambda model, x: loss(model(x), x), 1.0, collate_fn=padded())


BY_LENGTH = {
    "times": lambda values, length: values * torch.linspace(0, 1, length),
    "shares": lambda values, length: values * (torch.arange(length) / length),
    "root": lambda values, length: values / length**0.5,
    "second-half": lambda values, length: values[:, length // 2 :],
    "first-half": lambda values, length: values[:, : length // 2],
    "decay": lambda values, length: values * 0.7 ** torch.arange(length).flip(0),
    "numpy": lambda values, length: values * torch.from_numpy(np.linspace(0, 1, length)),
}


@pytest.mark.parametrize("name", BY_LENGTH)
def test_so_is_any_other_function_of_that_length(name):
    def loss(model, x):
        return BY_LENGTH[name](model(x)[..., 0], x.shape[1]).sum(1).mean()

    with pytest.raises(NoiseplanError, match=r"test_collation.py, line \d+"):
        by_training(tagger(), sentences(), loss, 1.0, collate_fn=padded())


def test_even_after_batches_that_needed_no_padding():
    def loss(model, x):
        return BY_LENGTH["times"](model(x)[..., 0], x.shape[1]).sum(1).mean()

    plan = plan_of(npl.Poisson(batch_size=1, records=2), 40)
    with pytest.raises(NoiseplanError, match="linspace"):
        by_training(tagger(), sentences((3, 5)), loss, 1.0, plan, collate_fn=padded(), insecure_seed=0)


@pytest.mark.parametrize("side", ["right", "left"])
def test_positions_that_the_loop_counts_start_at_each_records_first(side):
    def loss(model, x):
        return model(x, torch.arange(x.size(1))).square().mean()

    model = reader(lambda m, x, places: m.head(m.words(x) * m.words(places)))
    assert error(model, sentences(), loss, collate_fn=padded(side)) < 1e-4


def test_which_the_loop_itself_cannot_line_up_with_padding_on_the_left():
    def loss(model, x):
        return (model(x)[..., 0] * torch.arange(x.size(1))).sum(1).mean()

    assert error(tagger(), sentences(), loss, collate_fn=padded()) < 1e-4
    with pytest.raises(NoiseplanError, match="longest record pads the others"):
        by_training(tagger(), sentences(), loss, 1.0, collate_fn=padded("left"))


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_record_that_python_picks_from_a_batch_has_its_own_length(side):
    def loss(model, x):
        logits = model(x)
        return sum(row.exp().mean() * logits[i, -1].sum() for i, row in enumerate(logits)) / x.shape[0]

    assert error(tagger(), sentences(), loss, collate_fn=padded(side)) < 1e-4


def merged_graphs(graphs):
    starts = torch.tensor([0, *(len(nodes) for nodes, _ in graphs)]).cumsum(0)
    edges = torch.cat([own + start for (_, own), start in zip(graphs, starts, strict=False)], 1)
    owners = torch.arange(len(graphs)).repeat_interleave(starts.diff())
    return {
        "nodes": torch.cat([nodes for nodes, _ in graphs]),
        "edges": edges,
        "owners": owners,
        "count": len(graphs),
    }


def test_graphs_that_are_merged_into_one():
    def forward(model, nodes, edges, owners, count):
        nodes = model.layer(nodes)
        return torch.zeros(count, 3).index_add(
            0, owners, nodes.index_add(0, edges[0], nodes[edges[1]]).tanh()
        )

    def loss(model, batch):
        return model(**batch).square().sum(1).mean()

    graphs = [(torch.randn(size, 3), torch.randint(size, (2, size + 2))) for size in LENGTHS]
    assert error(Composed(forward, layer=nn.Linear(3, 3)), graphs, loss, collate_fn=merged_graphs) < 1e-4


@pytest.mark.parametrize(
    "change", [lambda x: x - x.mean(), lambda x: (x + x.roll(1, 0)) / 2, lambda x: x.flip(0)]
)
def test_a_collator_cannot_mix_records(change):
    def collate(rows):
        return change(default_collate(rows))

    assert (
        error(nn.Linear(4, 2), list(torch.randn(5, 4)), lambda m, x: m(x).square().mean(), collate_fn=collate)
        < 1e-4
    )


def test_a_count_from_the_collator_is_refused_in_the_loop():
    def collate(rows):
        return pad_sequence(rows, batch_first=True), sum(map(len, rows))

    def loss(model, batch):
        return (
            F.cross_entropy(model(batch[0]).transpose(1, 2), batch[0], ignore_index=0, reduction="sum")
            / batch[1]
        )

    with pytest.raises(NoiseplanError, match="collate_fn computed from the whole batch"):
        by_training(tagger(), sentences(), loss, 1.0, collate_fn=collate)


def test_text_is_tokenised_by_the_model_or_the_collator_and_not_by_the_loop():
    def encoded(texts):
        return torch.tensor([[int(word) for word in text.split()] for text in texts])

    texts, model = ["1 2 3", "4 5 6", "7 8 1"], reader(lambda m, x: m.head(m.words(encoded(x))))
    assert error(model, texts, lambda m, x: m(x).square().mean()) < 1e-4
    with pytest.raises(NoiseplanError, match=r"the batch's text.*collate_fn"):
        by_training(tagger(), texts, lambda m, x: tagged(m, encoded(x)), 1.0)


def test_a_collator_that_needs_several_records():
    with pytest.raises(NoiseplanError, match="collate_fn fails on a single record"):
        by_training(tagger(), sentences(), tagged, 1.0, collate_fn=lambda rows: rows[1])


@pytest.mark.parametrize(
    ("collate", "limits", "expected"),
    [
        (padding(), [], [5, 16, 24, 24, 32, 48, 96]),
        (padding(), [70], [5, 16, 24, 24, 32, 48, 70]),
        (
            transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False),
            [],
            [5, 16, 24, 24, 32, 48, 96],
        ),
        (padding(padding_side="left"), [], [5, 16, 17, 24, 25, 33, 65]),
    ],
)
def test_masked_records_are_padded_to_buckets_that_their_own_lengths_decide(collate, limits, expected):
    rows = [sentence([1] * length) for length in (5, 16, 17, 24, 25, 33, 65)]
    if not isinstance(collate, transformers.DataCollatorForSeq2Seq):
        rows = [{"input_ids": row["input_ids"]} for row in rows]
    batch, layout = Collator(collate, frozenset(limits))(rows, [[row] for row in rows])
    assert batch["attention_mask"].sum(1).tolist() == [5, 16, 17, 24, 25, 33, 65]
    assert torch.equal(batch["labels"] == -100, batch["attention_mask"] == 0)
    for field in layout:
        assert (max(expected) - field.padding[0].missing).tolist() == expected


def language_model():
    sizes = {"vocab_size": WORDS, "n_positions": 40, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=0.5)
    return transformers.GPT2LMHeadModel(config).eval()


def long_sentences():
    return [sentence(torch.randint(1, WORDS, (length,)).tolist()) for length in (3, 17, 20, 24, 30, 37)]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    "loss",
    [
        lambda model, batch: model(**batch).loss,
        lambda model, batch: npl.token_loss(model(**batch.to("cpu")), batch["labels"], shift=True),
    ],
    ids=["own", "loop's"],
)
def test_a_language_model_on_records_of_many_lengths(loss, side):
    options = {"collate_fn": padding(padding_side=side), "clipping": "ghost"}
    assert error(language_model(), long_sentences(), loss, **options) < 1e-3


def test_a_long_record_changes_no_others_gradient_where_the_model_reads_its_padding():
    def loss(model, batch):
        return model(batch["input_ids"]).square().mean()

    def run(data):
        torch.manual_seed(1)
        model = Composed(lambda m, x: m.words(x).mean(1), words=nn.Embedding(WORDS, 4))
        return by_training(model, data, loss, 0.01, everyone(5, 0.01), collate_fn=padding())

    data = long_sentences()
    assert (run(data) - run(data[:-1])).norm() == pytest.approx(0.01, rel=1e-3)
