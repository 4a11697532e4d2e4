import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

import noiseplan as npl
from noiseplan.privacy.notes import DesignNotes

SAMPLES = Path(__file__).parents[1] / "privacy" / "samples"
PLAIN, BANDED = SAMPLES / "format1-plain.json", SAMPLES / "format1-banded.json"
TWO_STEPS = "import noiseplan as npl\nrecipe = npl.Linear([0, 1 / 3])\n"


def answer(outcome):
    status, out, err = outcome
    assert status == 0, err
    return json.loads(out)


def refused(outcome, message):
    status, out, err = outcome
    assert (status, out, len(err.strip().splitlines())) == (2, "", 1)
    assert message in err


def test_certify_a_column_saved_by_a_spreadsheet(run):
    Path("sigmas.csv").write_bytes(b"\xef\xbb\xbfsigma\r\n" + b"1.0\r\n\r\n" * 100)
    result = answer(run("certify", "sigmas.csv", "--sample-rate", 0.08, "--delta", 1e-5, "--json"))
    assert (result["steps"], result["bound"]) == (100, "pld")
    assert 5.6134 <= result["epsilon"] <= 5.63
    text = run("certify", "sigmas.csv", "--sample-rate", 0.08, "--delta", 1e-5)[1]
    assert 0 <= float(text.split()[2]) - result["epsilon"] < 1e-4  # rounded up


@pytest.mark.parametrize(
    ("flags", "rho"),
    [
        ("--sampling any-batches", 4.5),
        ("--sampling any-batches --selection-rho 0.25", 4.75),
        ("--sampling fixed-order --batch-size 5 --records 10 --bands 2", 1),
    ],
)
def test_certify_other_samplings(run, flags, rho):
    Path("sigmas").write_bytes(b"\xef\xbb\xbf1\n2\n1\n")
    assert answer(run("certify", "sigmas", *flags.split(), "--json"))["rho"] == rho


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--delta 1e-5", "Say how the batches were drawn"),
        ("--sample-rate 0.1", "Give a delta"),
        ("--sample-rate nan --delta 1e-5", "--sample-rate is"),
        ("--sample-rate 5 --delta 1e-5", "--sample-rate is"),
        ("--sample-rate 0.1 --delta 0", "delta must be"),
        ("--sample-rate 0.1 --delta 1e-5 --bands 0", "bands must be"),
        ("--sample-rate 0.1 --delta 1e-5 --records 7", "either"),
        ("--sample-rate 0.1 --sampling fixed-order", "is for Poisson"),
        ("--sampling any-batches --bands 2", "separation"),
    ],
)
def test_certify_refuses_bad_flags(run, flags, message):
    Path("sigmas").write_text("1\n2\n")
    refused(run("certify", "sigmas", *flags.split()), message)


def test_certify_a_plan(run):
    epsilon = npl.Plan.load(PLAIN).epsilon
    assert answer(run("certify", PLAIN, "--json"))["epsilon"] == epsilon
    assert (
        answer(run("certify", PLAIN, "--sample-rate", 0.05, "--delta", 1e-5, "--json"))["epsilon"] == epsilon
    )
    stricter = answer(run("certify", PLAIN, "--delta", 1e-8, "--json"))
    assert stricter["delta"] == 1e-8
    assert stricter["epsilon"] > 1.2 * epsilon


@pytest.mark.parametrize(
    "flags",
    [
        "--sample-rate 0.25",
        "--sampling poisson",
        "--batch-size 9",
        "--records 9",
        "--bands 1",
        "--selection-rho 0",
    ],
)
def test_flags_that_contradict_a_plan_are_refused(run, flags):
    refused(run("certify", BANDED, *flags.split()), "contradicts the plan")


@pytest.mark.parametrize("command", ["show", "certify"])
def test_bad_files(run, command):
    Path("cut.json").write_text(PLAIN.read_text()[:500])
    refused(run(command, "cut.json"), "truncated")
    refused(run(command, "[bold]absent"), "[bold]absent")


def test_show_explains_the_plan(run):
    plain, banded = run("show", PLAIN)[1], run("show", BANDED)[1]
    for words in ("█", "adding or removing one record", "Timing helps a little."):
        assert words in plain
    assert answer(run("show", PLAIN, "--json"))["notes"]["gain"]["estimate"] == 0.05
    for words in (
        "rho 0.5 ",
        "3 bands",
        "learning rate by 2, or let make_private(..., scale_lr=True)",
        "0.1-zCDP",
    ):
        assert words in banded
    assert answer(run("show", BANDED, "--json"))["fingerprint"] == npl.Plan.load(BANDED).fingerprint


def test_text_from_a_file_stays_text(run):
    verdict = "[/bold] :smile: \x1b[2J"
    notes = DesignNotes(
        method="m", requested="m", objective="o", floor=0, seed=0, evidence="none", verdict=verdict
    )
    npl.Plan([2], sampling=npl.AnyBatches(batch_size=1), budget=npl.Budget(rho=1), clip=1, notes=notes).save(
        "p"
    )
    assert "[/bold] :smile:  [2J" in run("show", "p")[1]


@pytest.mark.parametrize("command", ["show", "certify"])
def test_reading_a_plan_imports_no_torch(command):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "noiseplan", command, PLAIN],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "epsilon 1.99" in done.stdout
    assert "numpy" in imported
    assert "torch" not in imported


def test_design_from_a_talkative_script_with_a_neighbour(run):
    Path("project").mkdir()
    Path("project/neighbour.py").write_text("FACTOR = 1 / 3\n")
    Path("project/train.py").write_text(
        "import argparse, os, neighbour, noiseplan as npl\n"
        "argparse.ArgumentParser().parse_args()\n"
        "print('loading'); os.write(1, b'from C'); os.chdir('project')\n"
        "def recipe(): return npl.Linear([0, neighbour.FACTOR])\n"
        "if __name__ == '__main__': raise RuntimeError\n"
    )
    output = Path("out.json").absolute()
    outcome = run(
        "design", "project/train.py:recipe", "--rho", 1, "--method", "linearized", "-o", "out.json", "--json"
    )
    plan = npl.Plan.load(output)
    assert answer(outcome)["fingerprint"] == plan.fingerprint
    assert plan.charges == pytest.approx([0.25, 0.75])
    assert "loading" in outcome[2]


def test_design_passes_its_flags_on(run):
    Path("train.py").write_text(TWO_STEPS)
    flags = "--rho 1.5 --selection-rho 0.5 --floor 0.4 --seed 7 --objective tracking --method linearized"
    assert "Saved to" in run("design", "train.py:recipe", *flags.split())[1]
    plan = npl.Plan.load("plan.json")
    assert plan.charges == pytest.approx([0.4, 0.6])
    assert (plan.notes.seed, plan.notes.objective, plan.rho) == (7, "tracking", pytest.approx(1.5))


def test_only_rank_0_writes_and_prints(run, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    Path("train.py").write_text(TWO_STEPS)
    assert run("design", "train.py:recipe", "--rho", 1) == (0, "", "")
    assert not Path("plan.json").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train.py:recipe --epsilon nan --delta 1e-5", "epsilon must be"),
        ("train.py:recipe --epsilon 1", "needs a delta"),
        ("train.py:recipe", "either epsilon and delta, or rho"),
        ("train.py:recipe --rho 1 -o absent/plan.json", "Cannot write"),
        ("train.py:recipe --rho 1 -o .", "Cannot write"),
        ("train.py:recipe --rho 1 -o train.py", "the recipe itself"),
        ("train.py:recipe --rho 1 --memory-gib -1", "--memory-gib"),
        ("train.py --rho 1", "FILE.py:NAME"),
        ("other.py:recipe --rho 1", "no file other.py"),
    ],
)
def test_design_checks_its_arguments_before_it_runs_the_script(run, words, message):
    Path("train.py").write_text("raise RuntimeError('ran')")
    refused(run("design", *words.split()), message)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("other = 1", "defines no 'recipe'"),
        ("\nimport not_installed", "line 2. ModuleNotFoundError"),
        ("def recipe(:", "SyntaxError"),
        ("def recipe():\n    return 1 / 0", "line 2. ZeroDivisionError"),
        ("raise SystemExit(0)", "SystemExit"),
        ("recipe = 3", "Recipe"),
    ],
)
def test_design_names_what_is_wrong_with_a_script(run, source, message):
    Path("train.py").write_text(source)
    refused(run("design", "train.py:recipe", "--rho", 1), message)
    assert not Path("plan.json").exists()


def test_demo_prints_both_results(run, monkeypatch):
    """Of the printing only: the demo's own test trains."""
    from noiseplan import demo

    plan = npl.Plan.load(PLAIN)
    result = demo.DemoResult(
        plan=plan,
        uniform_plan=plan,
        accuracy=[0.8, 0.9],
        uniform_accuracy=[0.7, 0.75],
        learning_rate=0.5,
        uniform_learning_rate=0.25,
        records={"private": 1200},
        gain=demo.Estimate(0.125, -0.01, 0.26, 0.06),
    )
    monkeypatch.setattr(demo, "run", lambda progress: result)
    out = run("demo")[1]
    assert all(words in out for words in ("+12.5 points", "-1.0 to +26.0", "not charged to its"))
    rows = [line.split() for line in out.splitlines()]
    assert ["tuned", "Opacus", "72.5%"] in [row[:3] for row in rows]
    assert ["one", "fit", "call", "85.0%"] in [row[:4] for row in rows]
    assert answer(run("demo", "--json"))["accuracy"] == [0.8, 0.9]


RECIPE = """
import torch, noiseplan as npl
features = torch.randn(100, 3)
data = torch.utils.data.TensorDataset(features, features.argmax(1))
def recipe(public_data=data):
    model = torch.nn.Linear(3, 3)
    return npl.Recipe(
        model, torch.nn.CrossEntropyLoss(), torch.optim.SGD(model.parameters(), 0.5), public_data=public_data,
        steps=4, clip=1, sampling=npl.FixedOrder(batch_size=10, records=20),
    )
blind, nothing = recipe(None), None
"""


def test_compare_with_a_saved_plan_transfer_models_and_every_report(run):
    Path("train.py").write_text(
        TWO_STEPS + "print('ran')\nflat = npl.Linear([0, 1])\nothers = {'[bold]half': npl.Linear([0, 0.5])}"
    )
    run("design", "train.py:recipe", "--rho", 1, "--floor", 0.4, "-o", "old.json")
    words = "compare train.py:recipe --rho 1 --method linearized,decay --plan old.json -o best.json"
    words += " --transfer train.py:flat --transfer train.py:others"
    status, out, err = run(*words.split(), "--report", "r.json", "--report", "r.csv", "--report", "r.html")
    assert (status, err.count("ran")) == (0, 1)
    assert ["old.json", "0.9722", "+12.5%", "better"] in [line.split() for line in out.splitlines()]
    assert "[bold]half" in out
    assert 'Under "train.py:flat", linearized loses to uniform noise' in out
    assert "Use linearized" in out.splitlines()[-3]
    assert npl.Plan.load("best.json").charges == pytest.approx([0.25, 0.75])
    assert answer(run(*words.split(), "--json")) == json.loads(Path("r.json").read_text())
    assert all("old.json" in Path(name).read_text() for name in ("r.csv", "r.html"))


def test_compare_on_private_data_says_so(run):
    Path("train.py").write_text(RECIPE)
    words = "compare train.py:recipe --rho 1 --method decay --repeats 2 --no-perturb --no-tune-rate"
    out = run(*words.split(), "--private-data", "train.py:data")[1]
    for part in (
        "Accuracy, on private data (outside the certificate)",
        "Outside the cert",
        "Propagation check",
    ):
        assert part in out
    assert "recipe's own learning rate" in out
    assert "Transfer" not in out
    refused(run(*words.split(), "--private-data", "train.py:nothing"), "is None")
    refused(run("compare", "train.py:blind", "--rho", 1), "no public data")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("compare --report r.txt", "ends in"),
        ("compare --report absent/r.html", "with --report"),
        ("compare --plan absent.json", "Cannot load"),
        (f"compare --plan {PLAIN.name} --report {PLAIN.name}", "another file of this command"),
        ("compare --transfer other.py:recipe", "no file other.py"),
        ("design --report plan.json", "another file of this command"),
        ("design -o loop", "Cannot write"),
        ("design -o loop/plan.json", "Cannot write"),
        ("design -o pipe", "a device"),
        (f"design -o {'x' * 400}", "Cannot write"),
        ("compare --report loop/r.html", "with --report"),
        ("compare --plan loop", "Cannot load"),
        ("compare -o out --folder out", "Change -o or --folder"),
        ("compare -o out --folder here/out/cells", "Change -o or --folder"),
        ("compare -o noiseplan-cells", "Change -o or --folder"),
        ("compare --report r.csv --folder r.csv", "Change --report or --folder"),
    ],
)
def test_reports_and_plans_are_checked_before_the_script_runs(run, words, message):
    Path("train.py").write_text("raise RuntimeError('ran')")
    Path(PLAIN.name).write_text(PLAIN.read_text())
    Path("loop").symlink_to("loop")
    Path("here").symlink_to(".")
    os.mkfifo("pipe")
    refused(run(*words.split(), "train.py:recipe", "--rho", 1), message)


@pytest.mark.parametrize("folder", ["loop", "loop/cells", "train.py"])
def test_a_folder_that_cannot_be_made_is_refused(run, folder):
    Path("train.py").write_text(TWO_STEPS)
    Path("loop").symlink_to("loop")
    refused(run("compare", "train.py:recipe", "--rho", 1, "-o", "out", "--folder", folder), "Cannot write in")


def test_design_reports_on_the_plan_that_it_saved(run):
    Path("train.py").write_text(TWO_STEPS + "both = [recipe, npl.Linear([0, 1])]")
    out = run("design", "train.py:both", "--rho", 1, "--report", "r.json")[1]
    study = json.loads(Path("r.json").read_text())
    assert study["plans"]["the designed plan"]["fingerprint"] == npl.Plan.load("plan.json").fingerprint
    assert study["rows"][0]["design_seconds"] > 0
    assert 'Under "model 2", the designed plan loses to uniform noise' in out


def test_a_design_without_public_data_reports_that_nothing_was_measured(run):
    Path("train.py").write_text(RECIPE)
    assert run("design", "train.py:blind", "--rho", 1, "--no-geometry", "--report", "r.html")[0] == 0
    page = Path("r.html").read_text()
    assert "no run could be simulated" in page
    assert (page.count("<svg"), 'id="comparison"' in page) == (4, False)


def test_design_and_show_say_where_a_geometry_spends_unless_it_is_turned_off(run):
    Path("train.py").write_text(RECIPE.replace("batch_size=10, records=20", "batch_size=500, records=2000"))
    words = "design train.py:blind --rho 1"
    assert answer(run(*words.split(), "--json"))["geometry"]["layers"][0]["width"] == 4
    out = run("show", "plan.json")[1]
    assert "the model (width 4, measured)" in out
    assert "with a geometry (chosen by auto)" in out
    assert answer(run(*words.split(), "--no-geometry", "--json"))["geometry"] is None
    assert "geometry" not in run("show", "plan.json")[1].lower()


SLOW_LEARNER = """
import torch, noiseplan as npl
torch.manual_seed(0)
model, inputs = torch.nn.Linear(4, 2), torch.randn(40, 4)
recipe = npl.Recipe(
    model, torch.nn.CrossEntropyLoss(), torch.optim.SGD(model.parameters(), lr=0.01), steps=2, clip=1,
    sampling=npl.AnyBatches(batch_size=200), public_data=list(zip(inputs, inputs[:, :2].argmax(1))),
)
"""


def test_only_the_scripts_own_warnings_show_their_source(run, monkeypatch):
    shown = []
    monkeypatch.setattr(
        warnings, "showwarning", lambda *told: shown.append(warnings.formatwarning(*told[:4]))
    )
    Path("train.py").write_text(f"import warnings; warnings.warn('Mine.'){SLOW_LEARNER}")
    assert run("design", "train.py:recipe", "--rho", 1, "--method", "uniform")[0] == 0
    assert "train.py:1: UserWarning: Mine." in shown[0]
    assert shown[-1].startswith("Warning: The recipe's learning rate, 0.01, is")
    assert shown[-1].count("\n") == 1


@pytest.mark.filterwarnings("ignore:The recipe's learning rate")
def test_compare_saves_the_rate_that_it_tested(run):
    Path("train.py").write_text(SLOW_LEARNER)
    command = "compare train.py:recipe --rho 1 --method decay --repeats 2 --no-perturb -o best.json"
    run(*command.split(), "--report", "study.json")
    study = json.loads(Path("study.json").read_text())
    assert npl.Plan.load("best.json").lr_scale == study["lr_scales"][study["best"]] > 1


def test_certify_several_runs(run):
    plans = [npl.Plan.load(path) for path in (PLAIN, BANDED, PLAIN)]
    total = npl.compose(plans, delta=1e-6)
    result = answer(run("certify", PLAIN, BANDED, PLAIN, "--delta", 1e-6, "--json"))
    assert (result["epsilon"], result["adjacency"], result["steps"]) == (total.epsilon, "zero-out", 36)
    assert result["attack_rates"]["0.01"] == total.attack_rate(0.01)
    assert [(each["path"], each["bands"]) for each in result["runs"][:2]] == [
        (str(PLAIN), 1),
        (str(BANDED), 3),
    ]
    text = run("certify", PLAIN, BANDED, PLAIN, "--delta", 1e-6)[1]
    assert 0 <= float(text.split()[2]) - total.epsilon < 1e-4
    assert f"Run 2        {BANDED}: alone, epsilon" in text
    refused(run("certify", PLAIN, "absent.json"), "Cannot load absent.json")
    refused(run("certify", BANDED, PLAIN, "--bands", 3), "contradicts the plan")


def test_certify_a_plan_with_a_column(run):
    Path("sigmas").write_text("2\n2\n")
    flags = "--sampling", "any-batches"
    assert answer(run("certify", BANDED, "sigmas", *flags, "--json"))["rho"] == pytest.approx(4 * 0.5 + 1)
    assert "Correlated noise needs --bands" in run("certify", "sigmas", *flags)[1]
    refused(run("certify", PLAIN, "sigmas", *flags), "mix add-remove and replace-one")


def test_design_and_compare_with_what_is_left(run):
    Path("train.py").write_text(TWO_STEPS)
    answer(run("design", "train.py:recipe", "--rho", 0.25, "-o", "first.json", "--json"))
    left = "train.py:recipe", "--rho", 1, "--spent", "first.json"
    assert answer(run("design", *left, "-o", "second.json", "--json"))["rho"] == pytest.approx(0.75)
    assert answer(run("certify", "first.json", "second.json", "--json"))["rho"] == pytest.approx(1)
    study = answer(run("compare", *left, "--plan", "second.json", "--json"))
    assert [plan["rho"] for plan in study["plans"].values()] == pytest.approx([0.75, 0.75])
    refused(run("compare", *left, "--plan", "first.json"), "design it again")
    refused(run("design", *left, "-o", "first.json"), "Cannot write")
    refused(
        run("design", *left, "--spent", "second.json", "--spent", "second.json"), "already spend rho 1.75"
    )


def test_show_says_what_an_attacker_can_do(run):
    npl.design(npl.Linear([0, 1]), npl.Budget(rho=0.5)).save("plan.json")
    result = answer(run("show", "plan.json", "--json"))  # one Gaussian, shifted by its standard deviation
    assert (result["attack_rates"]["0.01"], result["advantage"]) == pytest.approx((0.0923622, 0.3829249))
    text = run("show", "plan.json")[1]
    assert "finds at most 9.24% of those that were" in text
    assert "69.2% of the time (an advantage of 38.3%)" in text
    assert text.splitlines()[-1] == f"      50% |{'█' * 66:78}| 84.2%"
