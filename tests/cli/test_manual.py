"""The commands of the README and docs/. For one page: `pytest tests/cli/test_manual.py -k cli.md`.

The `noiseplan` commands of a page's ```sh blocks run in order, in an empty folder.

- A block whose first line is `# name.ext` is a file of that name. A page without its own gets cli.md's.
- If a command reads a file that only the page's Python writes, that Python runs first.
- A ```text block straight after an ```sh block is the last command's output, with `...` for what is left out.
"""

import doctest
import re
import shlex
import sys
from functools import cache
from itertools import pairwise
from pathlib import Path

import pytest
import typer
from markdown_it import MarkdownIt

from noiseplan.cli.commands import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
BENCHMARK_PAGES = sorted(ROOT.glob("benchmarks/*/*.md"))
COMMANDS = typer.main.get_command(app).commands
ONLY_PARSED = {"demo"}  # tests/test_demo.py runs it.
LAUNCH = re.compile(r"^\s*(?:\$ )?(?:\w+=\S+ )*(?:(?:\S*python3?|torchrun\b.*) -m )?(?:\S*/)?noiseplan +(.+)")
FILE_NAME = re.compile(r"# (\w+\.\w+)\n")


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def commands(code):
    """The words after `noiseplan` in each. Those under torchrun run here in one process."""
    launches = map(LAUNCH.match, code.replace("\\\n", " ").splitlines())
    return [shlex.split(launch[1], comments=True) for launch in launches if launch]


def session(page):
    """Yields each command's words, and the output that the page shows for it, if any."""
    for block, following in pairwise([*tokens(page), None]):
        if block.info == "sh" and (listed := commands(block.content)):
            is_output = following and following.info == "text" and not FILE_NAME.match(following.content)
            yield from ((words, None) for words in listed[:-1])
            yield listed[-1], following.content if is_output else None


def files(page):
    fences = (token.content for token in tokens(page) if token.type == "fence")
    return {name[1]: content for content in fences if (name := FILE_NAME.match(content))}


def python(page):
    scripts = (token.content for token in tokens(page) if token.info == "python")
    return "\n".join(doctest.script_from_examples(s) if s.startswith(">>>") else s for s in scripts)


def needs_python(page, words):
    inputs = (word for before, word in pairwise(words) if before not in ("-o", "--output", "--report"))
    return any(f'"{name}"' in python(page) and not Path(name).exists() for name in inputs if "." in name)


def follow(page, run):
    for name, content in (files(ROOT / "docs/cli.md") | files(page)).items():
        Path(name).write_text(content)
    for words, shown in session(page):
        COMMANDS[words[0]].make_context(words[0], words[1:])
        if words[0] in ONLY_PARSED:
            continue
        if needs_python(page, words):
            exec(python(page), {"__name__": "__main__"})
        sys.modules.pop("train", None)  # as in a new process
        status, out, err = run(*words)
        assert status == 0, f"noiseplan {shlex.join(words)}\n{err}"
        if shown:
            flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
            assert doctest.OutputChecker().check_output(shown, out, flags), f"Shown:\n{shown}\nGot:\n{out}"


def unknown_words(page):
    """In the commands that sentences and tables name, which need not be complete."""
    spans = (part for token in tokens(page) for part in token.children or () if part.type == "code_inline")
    for name, *rest in (words for span in spans for words in commands(span.content)):
        if name in COMMANDS:
            yield from (word for word in rest if word.startswith("-") and word not in flags_of(name))
        elif not name.isupper() and name != "--help":
            yield name


def flags_of(name):
    spellings = (each for flag in COMMANDS[name].params for each in (*flag.opts, *flag.secondary_opts))
    return {"--help", *spellings}


def missing_programs(page):
    text = page.read_text(encoding="utf-8")
    for module in re.findall(r"-m\s+(benchmarks(?:\.\w+)*)", text):
        path = ROOT / module.replace(".", "/")
        if not (path.with_suffix(".py").exists() or (path / "__main__.py").exists()):
            yield module
    named = re.findall(r"\bexamples/[\w/.-]*\w|\bbenchmarks/[\w/]+\.py", text)
    yield from (path for path in named if not (ROOT / path).exists())


@pytest.mark.parametrize("page", [page for page in PAGES if any(session(page))], ids=lambda page: page.name)
def test_the_commands_run_and_print_what_the_page_shows(page, run):
    follow(page, run)


@pytest.mark.parametrize("page", PAGES + BENCHMARK_PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_commands_benchmarks_and_examples_that_a_page_names_exist(page):
    assert not [*unknown_words(page), *missing_programs(page)]


SAVES_A_PLAN = """```python
>>> import noiseplan as npl
>>> npl.design(npl.Linear([0, 1]), npl.Budget(rho=1)).save("mine.json")
```
"""


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ("noiseplan show lost.json", "lost.json"),
        ("noiseplan demo --quick", "No such option"),
        ("torchrun --nproc-per-node 2 -m noiseplan \\\n  design lost.py:recipe --rho 1", "no file lost.py"),
        ("noiseplan certify mine.json\n```\n```text\nCertificate rho 2 ...", r"Got:\s+Certificate +rho 1 "),
    ],
)
def test_a_wrong_command_or_output_fails(page_of, run, block, message):
    with pytest.raises(Exception, match=message):
        follow(page_of(f"{SAVES_A_PLAN}```sh\n{block}\n```\n"), run)


def test_wrong_names_are_found(page_of):
    page = page_of(
        "`noiseplan show --json --fast`, `noiseplan plot`, `python -m benchmarks.accuracy.rule`,\n"
        "`python -m benchmarks.accuracy`, [a](../examples/federated) and examples/lost.py."
    )
    assert [*unknown_words(page)] == ["--fast", "plot"]
    assert [*missing_programs(page)] == ["benchmarks.accuracy", "examples/lost.py"]
