"""The command line. Results go to stdout; progress and errors go to stderr."""

import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from noiseplan.cli import files, ledger, report, script, statements
from noiseplan.cli.flags import Delta, DesignFlags, Epsilon, Rho, RunFlags, grouped
from noiseplan.cli.study import print_study, print_verdict
from noiseplan.errors import NoiseplanError
from noiseplan.privacy.budget import Budget
from noiseplan.privacy.plan import Plan
from noiseplan.study.report.plans import plan_json
from noiseplan.study.result import as_json as study_json

app = typer.Typer(
    help="Design and certify the noise of differentially private training.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # they print local variables, which can hold private data
)

Json = Annotated[bool, Option("--json", help="Print one JSON object instead of text.")]
_METHODS = "auto, uniform, learning-rate, decay, geometric, linearized, pb-amd, nonlinear or correlated"

# What `design` and `compare` both take.
Target = Annotated[
    str,
    Argument(metavar="FILE.py:NAME", help="A Recipe, Federated or Linear, or a function that returns one."),
]
Reports = Annotated[
    list[Path] | None, Option("--report", help="Write a .html, .json or .csv report. Repeatable.")
]


@app.command()
def demo(as_json: Json = False) -> None:
    """Train on handwritten digits with one call of fit, and with tuned Opacus."""
    from noiseplan.demo import run

    with script.stdout_to_stderr():
        result = run(progress=True)
    if as_json:
        report.print_json(report.demo_json(result))
    else:
        report.print_demo(result)


@app.command()
@grouped
def design(
    target: Target,
    flags: DesignFlags,
    output: Annotated[Path, Option("--output", "-o", help="Where to write the plan.")] = Path("plan.json"),
    method: Annotated[str, Option(help=f"{_METHODS}.")] = "auto",
    reports: Reports = None,
    as_json: Json = False,
) -> None:
    """Design a plan for a recipe, and save it. --report also tests it, as `compare` does."""
    asked = flags.arguments()
    file, name = script.split_target(target)
    output, reports = files.fixed(output), [files.fixed(path) for path in reports or []]
    files.check_writable(output, reports, inputs=[file, *(flags.spent or [])])
    with script.stdout_to_stderr():
        model = script.load_all({target: (file, name)})[target]
        from noiseplan import planner

        start, leader = time.perf_counter(), files.is_leader()
        plan = planner.design(model, method=method, **asked, progress=leader)
        seconds = time.perf_counter() - start
        if leader:
            files.save_plan(plan, output)  # before the study, which may be stopped
        if reports:
            from noiseplan.study.comparison import examine

            study = examine(model, plan, seconds, flags.floor, asked["options"], progress=leader)
    if not leader:
        return
    for path in reports:
        study.save(path)
    if as_json:
        report.print_json(plan_json(plan) | {"path": str(output)})
        return
    report.print_plan(plan)
    if reports:
        print("\nTested on fresh runs:")
        print_verdict(study)
    print(f"\nSaved to {', '.join(map(str, [output, *reports]))}")


@app.command()
@grouped
def compare(
    target: Target,
    flags: DesignFlags,
    methods: Annotated[
        list[str] | None, Option("--method", help=f"{_METHODS}. Repeat it, or use commas.")
    ] = None,
    plans: Annotated[list[Path] | None, Option("--plan", help="A saved plan to compare. Repeatable.")] = None,
    repeats: Annotated[int, Option(help="Paired runs of each plan.")] = 8,
    tune_rate: Annotated[bool, Option(help="Give every plan the same search for a learning rate.")] = True,
    perturb: Annotated[bool, Option(help="Test under other rates, decay, labels and features.")] = True,
    transfer: Annotated[
        list[str] | None,
        Option(metavar="FILE.py:NAME", help="Another model to test under, or a dict of them. Repeatable."),
    ] = None,
    private_data: Annotated[
        str | None,
        Option(metavar="FILE.py:NAME", help="Also evaluate on these records: OUTSIDE THE CERTIFICATE."),
    ] = None,
    folder: Annotated[
        Path, Option(help="Keeps finished cells and plans, so that a stopped study resumes.")
    ] = Path("noiseplan-cells"),
    output: Annotated[Path | None, Option("--output", "-o", help="Where to write the best plan.")] = None,
    reports: Reports = None,
    as_json: Json = False,
) -> None:
    """Test whether plans beat uniform noise on one certificate, and whether that survives a wrong model."""
    asked = flags.arguments()
    sources = {each: script.split_target(each) for each in (target, *(transfer or []), private_data) if each}
    saved = {str(path): Plan.load(path) for path in plans or []}
    output, reports = output and files.fixed(output), [files.fixed(path) for path in reports or []]
    folder, leader = files.fixed(folder), files.is_leader()
    inputs = [*(file for file, _ in sources.values()), *(plans or []), *(flags.spent or [])]
    files.check_writable(output, reports, inputs, folder)
    with script.stdout_to_stderr():
        loaded = script.load_all(sources)
        others: dict[str, Any] = {}
        for each in transfer or []:
            others |= loaded[each] if isinstance(loaded[each], dict) else {each: loaded[each]}
        if private_data and loaded[private_data] is None:
            raise NoiseplanError(f"{private_data} is None. Name the private records, or a function for them.")
        from noiseplan.study import comparison

        study = comparison.compare(
            loaded[target],
            methods=[name.strip() for listed in methods for name in listed.split(",")] if methods else None,
            plans=saved,
            repeats=repeats,
            tune_rate=tune_rate,
            perturb=perturb,
            transfer=others,
            private_data=loaded[private_data] if private_data else None,
            folder=folder,
            progress=leader,
            **asked,
        )
    if not leader:
        return
    if output:
        files.save_plan(study.plans[study.best], output)
    for path in reports:
        study.save(path)
    if as_json:
        report.print_json(study_json(study))
        return
    print_study(study)
    if written := [str(path) for path in (output, *reports) if path]:
        print(f"\nSaved to {', '.join(written)}")


@app.command()
def survey(
    max_epochs: Annotated[int, Option(help="The limit on compute, in passes over the records.")],
    target: Annotated[str | None, Argument(metavar="[FILE.py:NAME]", help="A Recipe.")] = None,
    records: Annotated[int | None, Option(help="Instead of a recipe: for SGD with momentum 0.9.")] = None,
    epsilon: Epsilon = None,
    delta: Delta = None,
    rho: Rho = None,
    as_json: Json = False,
) -> None:
    """Lay out batch sizes and epochs against the noise that survives, and recommend one choice."""
    budget = Budget(epsilon=epsilon, delta=delta, rho=rho)
    if (target is None) == (records is None):
        raise NoiseplanError("Give either a recipe, as FILE.py:NAME, or --records.")
    with script.stdout_to_stderr():
        model: Any = script.load_all({target: script.split_target(target)})[target] if target else records
        from noiseplan.advice import survey as surveying

        found = surveying.survey(model, budget, max_epochs=max_epochs)
    if as_json:
        report.print_json(asdict(found))
    else:
        report.print_survey(found)


@app.command()
def show(
    file: Annotated[Path, Argument(help="A plan, or the folder of a saved model or of a tuning.")],
    as_json: Json = False,
) -> None:
    """Explain a plan's schedule, design and certificate, or the guarantee of what a folder holds."""
    if statements.holds_statements(file := file.expanduser()):
        statements.show(file, as_json)
        return
    plan = Plan.load(file)
    if as_json:
        report.print_json(plan_json(plan))
    else:
        report.print_plan(plan)
        report.print_attacks(plan.certificate)


@app.command()
@grouped
def certify(
    file: Annotated[Path, Argument(help="A plan, or a column of noise multipliers, one for each step.")],
    more: Annotated[
        list[Path] | None, Argument(help="Further runs on the same records, to certify together with it.")
    ] = None,
    *,
    flags: RunFlags,
    delta: Delta = None,
    as_json: Json = False,
) -> None:
    """Bound the privacy that a plan or a schedule spends. --delta restates a plan at another delta."""
    ledger.certify_files([file, *(more or [])], flags, delta, as_json)


def main() -> None:
    try:
        with report.plain_warnings():
            app(prog_name="noiseplan")
    except NoiseplanError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
