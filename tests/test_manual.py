"""The Python and the links of the README and docs/. For one page: `pytest tests/test_manual.py -k tutorial`.

A page's ```python blocks run in order, in one namespace and an empty folder. One that starts with >>> is a
doctest, and any other is a script.
"""

import doctest
import re
from collections import Counter
from functools import cache, partial
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
BENCHMARK_PAGES = sorted(ROOT.glob("benchmarks/*/*.md"))
OTHER_LANGUAGES = {"sh", "text", "json", "toml"}
LOOKS_LIKE_PYTHON = re.compile(
    r"^\s*(>>> |import \w|from [\w.]+ import |[\w, ]+ = (npl|torch)\.)", re.MULTILINE
)
LEARNED = "(model(features).argmax(1) == features[:, :3].argmax(1)).float().mean() > 0.7"
# A page whose examples go on from another page's.
CONTINUES = {"frameworks.md": "training.md"}
# What a page's scripts must achieve, in the page's own names. A doctest shows its results itself.
OUTCOMES = {
    "README.md": "(model(features).argmax(1) == labels).float().mean() > 0.9",
    "fit.md": "abs(model(torch.tensor([2005.0])) - 350_000) < 25_000",
    "frameworks.md": f"{LEARNED} and trainer.optimizers[0].steps_taken == plan.steps",
    "optax.md": "((inputs @ params).argmax(1) == targets).mean() > 0.7 and not [*batches]",
    "trainer.md": "trainer.state.global_step == plan.steps",
    "training.md": f"{LEARNED} and optimizer.steps_taken == plan.steps",
    "tutorial.md": "auc > 0.75 and accuracy > 0.7 and plan.certificate.attack_rate(0.01) < 0.1",
    "units.md": "len(inputs) == 2000 and optimizer.steps_taken == plan.steps",
}


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page):
    return [token for token in tokens(page) if token.type in ("fence", "code_block")]


def python_blocks(page):
    return [block for block in blocks(page) if block.info == "python"]


def run(page):
    """Returns the names that the page defines. An error names the page's own line."""
    earlier = CONTINUES.get(page.name)
    names = run(page.with_name(earlier)) if earlier else {"__name__": "__main__"}
    for block in python_blocks(page):
        line = block.map[0] + 1
        if block.content.startswith(">>>"):
            session = doctest.DocTestParser().get_doctest(block.content, names, page.name, str(page), line)
            session.globs, report = names, []  # The doctest took a copy.
            runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.FAIL_FAST)
            if runner.run(session, out=report.append, clear_globs=False).failed:
                pytest.fail("".join(report), pytrace=False)
        else:
            exec(compile("\n" * line + block.content, page, "exec"), names)
    return names


def lines_of_python_that_is_not_run(page):
    return [
        block.map[0] + 1
        for block in blocks(page)
        if (
            "+SKIP" in block.content
            if block.info == "python"
            else block.info not in OTHER_LANGUAGES or LOOKS_LIKE_PYTHON.search(block.content)
        )
    ]


def anchors(page):
    """As GitHub makes them from headings."""
    seen = Counter()
    for opening, heading in zip(tokens(page), tokens(page)[1:], strict=False):
        if opening.type == "heading_open":
            text = "".join(part.content for part in heading.children)
            anchor = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
            yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
            seen[anchor] += 1


def broken_links(page):
    parts = (part for token in tokens(page) for part in token.children or ())
    for link in filter(None, (part.attrGet("href") or part.attrGet("src") for part in parts)):
        address = urlsplit(link)
        target = page.parent / unquote(address.path) if address.path else page
        if not address.scheme and not (
            target.exists() and (not address.fragment or unquote(address.fragment) in anchors(target))
        ):
            yield link


@pytest.mark.parametrize("page", [*filter(python_blocks, PAGES)], ids=lambda page: page.name)
def test_the_python_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run(page)
    if outcome := OUTCOMES.get(page.name):
        assert eval(outcome, names)


@pytest.mark.filterwarnings("ignore")
def test_the_ported_script_takes_the_steps_of_opacus_and_of_the_whole_interface(monkeypatch):
    import torch

    import noiseplan as npl
    from noiseplan import compat
    from noiseplan.integrations.opacus import make_private

    def run_script(script):
        torch.manual_seed(0)
        exec(script, names := {})
        return names

    [script] = (block.content for block in python_blocks(ROOT / "docs" / "from-opacus.md"))
    original, changed = re.subn(r"noiseplan\.compat( import .*)# changed", r"opacus\1", script)
    original, added = re.subn(r".*# added.*\n", "", original)
    assert (changed, added) == (1, 1)

    seeded = partial(make_private, insecure_seed=0)
    monkeypatch.setattr(compat, "make_private", seeded)
    before, after = run_script(original), run_script(script)
    [(_, _, steps)] = before["engine"].accountant.history
    assert after["optimizer"].steps_taken == steps == 18
    assert after["scheduler"].get_last_lr() == before["scheduler"].get_last_lr()
    for names in (before, after):
        assert 2.9 < names["epsilon"] <= 3
        guesses = names["model"](names["images"][1500:]).argmax(1)
        assert (guesses == names["labels"][1500:]).float().mean() > 0.6

    plan, fresh = after["engine"].plan, run_script(script.split("engine =")[0])
    model, optimizer, scheduler = fresh["model"], fresh["optimizer"], fresh["scheduler"]
    loss, sampling = torch.nn.CrossEntropyLoss(), npl.Poisson(batch_size=250, records=1500)
    recipe = npl.Recipe(
        model, loss, optimizer, scheduler, scheduler_interval="epoch", epochs=3, clip=1.0, sampling=sampling
    )
    assert (recipe.steps, recipe.sampling) == (plan.steps, plan.sampling)
    model, optimizer, loader = seeded(plan, model, optimizer, fresh["loader"].dataset, scale_lr=True)
    for epoch in loader.epochs():
        for inputs, targets in epoch:
            optimizer.zero_grad()
            loss(model(inputs), targets).backward()
            optimizer.step()
        scheduler.step()
    assert all(map(torch.equal, model.parameters(), after["model"].parameters()))


def test_the_flower_apps_train_the_federated_plan(tmp_path, monkeypatch):
    """Running that page only defines its two apps."""
    import torch
    from flwr.app import Context, RecordDict
    from flwr.supercore.task_identity import TaskIdentity

    from .support.federation import Federation

    monkeypatch.chdir(tmp_path)
    for name in ("_task_id", "_run_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)
    model = run(ROOT / "docs" / "federated.md")["model"]
    apps = run(ROOT / "docs" / "flower.md")

    class Clinics(Federation):
        def _answer(self, message):
            node = message.metadata.dst_node_id
            return apps["client_app"](
                message, Context(1, node, {"client-name": self.nodes[node]}, RecordDict(), {})
            )

    clinics = Clinics([f"clinic-{number}" for number in range(100)])
    apps["server_app"](clinics, Context(1, 1, {}, RecordDict(), {"folder": str(tmp_path)}))
    model.load_state_dict(torch.load("model.pt"))
    features = torch.randn(1000, 20)
    accuracy = (model(features).argmax(1) == features[:, :3].argmax(1)).float().mean()
    assert accuracy > 0.7  # Guessing gives a third.


def test_the_flower_page_protects_records_over_several_rounds(tmp_path, monkeypatch):
    import torch

    import noiseplan as npl

    monkeypatch.chdir(tmp_path)
    private_round, model = run(ROOT / "docs" / "flower.md")["private_round"], torch.nn.Linear(20, 3)
    features, sampling = torch.randn(2, 1000, 20), npl.Poisson(batch_size=250, records=1000)
    sites = [torch.utils.data.TensorDataset(own, own[:, :3].argmax(1)) for own in features]
    optimizer, loss = torch.optim.SGD(model.parameters(), lr=0.5), torch.nn.CrossEntropyLoss()
    recipe = npl.Recipe(model, loss, optimizer, steps=15, clip=1.0, sampling=sampling)
    plan = npl.design(recipe, npl.Budget(epsilon=4, delta=1e-5))
    for _ in range(3):
        one, other = (private_round(model.state_dict(), plan, x, f"{n}.pt") for n, x in enumerate(sites))
        model.load_state_dict({key: (one[key] + other[key]) / 2 for key in one})
    assert (model(features[0]).argmax(1) == sites[0][:][1]).float().mean() > 0.7
    spent = private_round(model.state_dict(), plan, sites[0], "0.pt")
    assert torch.equal(spent["weight"], model.weight)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_python_is_left_out(page):
    assert not lines_of_python_that_is_not_run(page), f"Label blocks python, or one of {OTHER_LANGUAGES}."


@pytest.mark.parametrize("page", PAGES + BENCHMARK_PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    assert not [*broken_links(page)]


@pytest.mark.parametrize(
    ("last", "error"), [("1 / (y - 2)", ZeroDivisionError), (">>> y\n3", pytest.fail.Exception)]
)
def test_a_wrong_block_fails_after_right_ones(page_of, last, error):
    with pytest.raises(error, match=r"division by zero|Got:\s+2"):
        run(page_of(f"```python\nx = 1\n```\n```python\n>>> y = x + 1\n```\n```python\n{last}\n```"))


@pytest.mark.parametrize(
    "block",
    [
        "```py\nf()\n```",
        "```\nf()\n```",
        "    f()",
        "```text\nimport os\n```",
        "```python\n>>> f()  # doctest: +SKIP\n```",
    ],
)
def test_python_that_is_not_run_is_found(page_of, block):
    assert lines_of_python_that_is_not_run(page_of(f"# Title\n\n{block}\n")) == [3]


def test_broken_links_are_found(page_of):
    good = "[a](#a-b_c) [a](page.md#a-b_c-1) [a](https://example.org)"
    page = page_of(f"# A, `b_c`\n# A b_c\n{good} ![a](no.png)\n\n| [a](#no) |\n|---|\n| [a](no.md#a-b_c) |")
    assert [*broken_links(page)] == ["no.png", "#no", "no.md#a-b_c"]
