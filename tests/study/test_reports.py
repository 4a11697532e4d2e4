import csv
import json
import pickle
import re
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest

import noiseplan as npl
from noiseplan.cli.study import print_study

BUDGET = npl.Budget(rho=1)
PLAN, MODEL = "=$\\frac$<b>&_日本", " @<script>alert(1)</script>"


@pytest.fixture(scope="module")
def study():
    model = npl.Linear([0, 1 / 3])
    plans = {PLAN: npl.design(model, BUDGET)}
    return npl.compare(model, BUDGET, plans=plans, transfer={MODEL: npl.Linear([0, 1])})


class Page(HTMLParser):
    def __init__(self, study, folder):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        study.save(folder / "report.html")
        self.feed((folder / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, text):
        self.texts.append((self.tags[-1:], text))


def test_names_stay_text_in_the_page_and_its_charts(study, tmp_path):
    page = Page(study, tmp_path)
    assert not {"script", "b"} & set(page.tags)
    for found in ((["td"], MODEL), (["td"], PLAN), (["text"], PLAN)):
        assert found in page.texts


def test_a_factor_on_the_rate_is_not_shown_as_the_advised_rate(study, tmp_path, capsys, monkeypatch):
    plans = study.plans | {PLAN: replace(study.plans[PLAN], lr_scale=3, learning_rate=0.07)}
    study = replace(study, plans=plans, lr_scales=study.lr_scales | {PLAN: 5})
    cells = [text for tags, text in Page(study, tmp_path).texts if tags in (["th"], ["td"]) and text.strip()]
    assert "\xd73, tested at \xd75" in cells
    monkeypatch.setenv("COLUMNS", "300")
    print_study(study)
    assert re.search(r"lr_scale .* x3, tested at x5 ", capsys.readouterr().out, re.DOTALL)


def test_the_page_is_whole_in_order_and_needs_nothing_else(make_recipe, tmp_path):
    recipe = make_recipe(sampling=npl.Poisson(batch_size=16, records=640), steps=6)
    study = npl.compare(
        recipe,
        npl.Budget(epsilon=2, delta=1e-5),
        ["correlated"],
        repeats=2,
        perturb=False,
        transfer={"same": recipe},
        options=npl.Options(bands=2, paths=2),
    )
    page = Page(study, tmp_path)
    sections = [
        "verdict",
        "certificate",
        "attacks",
        "noise",
        "survival",
        "comparison",
        "propagation",
        "transfer",
        "notes",
    ]
    ids = [value for name, value in page.attributes if name == "id"]
    assert [each for each in ids if each in sections] == sections
    assert len(set(ids)) == len(ids)
    assert page.tags.count("svg") == 9
    assert all(value.startswith("#") for name, value in page.attributes if name.endswith(("href", "src")))
    text = "".join(text for _, text in page.texts)
    for plan in study.plans.values():
        assert all(assumption in text for assumption in plan.certificate.assumptions)
    assert "For correlated: Each record is put independently in one of 2 groups" in text
    assert study.propagation.verdict in text
    stated = float(text.split("not used finds at most ")[1].split("%")[0])
    assert 0 <= stated - 100 * study.plans[study.best].certificate.attack_rate(0.01) < 0.01


def test_csv_cells_are_not_formulas_and_numbers_stay_numbers(study, tmp_path):
    study.save(tmp_path / "rows.CSV")
    with open(tmp_path / "rows.CSV", newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert (len(rows), rows[1]["scenario"], rows[1]["method"]) == (len(study.rows), f"'{MODEL}", f"'{PLAN}")
    assert float(rows[1]["gain"]) == pytest.approx(-1 / 3)


def keys(value, path=""):
    if isinstance(value, list):
        return {key for item in value for key in keys(item, path)}
    if isinstance(value, dict):
        return {key for name, item in value.items() for key in keys(item, f"{path}.{name}")}
    return {path}


def test_json_keeps_every_key_of_version_1(tmp_path):
    npl.compare(npl.Linear([0, 1 / 3]), BUDGET).save(tmp_path / "study.json")
    now, sample = (
        json.loads(path.read_text())
        for path in (tmp_path / "study.json", Path(__file__).parent / "samples" / "study-1.json")
    )
    assert keys(now) >= keys(sample)
    assert (now["version"], now["rows"][0]["gain"]) == (1, pytest.approx(0.2))


def test_a_study_that_the_first_release_pickled_opens_and_reports(tmp_path):
    """Never regenerate the sample."""
    study = pickle.loads((Path(__file__).parent / "samples" / "study-1.pickle").read_bytes())
    study.save(tmp_path / "study.json")
    saved = json.loads((tmp_path / "study.json").read_text())
    assert (list(saved["plans"]), len(saved["rows"])) == (["uniform", "auto"], 4)
    assert [window["stop"] for window in saved["propagation"]["windows"]] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("name", "message"), [("report.pdf", "ends in"), ("absent/report.csv", "Cannot write")]
)
def test_bad_paths(study, tmp_path, name, message):
    with pytest.raises(npl.NoiseplanError, match=message):
        study.save(tmp_path / name)
