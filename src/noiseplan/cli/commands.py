"""The command line. Results go to stdout; progress and errors go to stderr."""

import math
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from noiseplan.arguments import Positive, checked
from noiseplan.cli import files, ledger, report, script, statements
from noiseplan.cli.flags import RunFlags, SamplingName
from noiseplan.cli.study import print_study, print_verdict
from noiseplan.cli.survey import print_survey
from noiseplan.errors import NoiseplanError
from noiseplan.options import Options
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
Delta = Annotated[float | None, Option(help="The delta of (epsilon, delta).")]
_SELECTION = "The zCDP charge of earlier choices that read the private data."
_METHODS = "auto, uniform, learning-rate, decay, geometric, linearized, pb-amd, nonlinear or correlated"

# What `design` and `compare` both take.
Target = Annotated[
    str,
    Argument(metavar="FILE.py:NAME", help="A Recipe, Federated or Linear, or a function that returns one."),
]
Epsilon = Annotated[float | None, Option(help="The budget, with --delta.")]
Rho = Annotated[float | None, Option(help="The budget in zCDP, instead of --epsilon.")]
SelectionRho = Annotated[float, Option(help=_SELECTION)]
Spent = Annotated[
    list[Path] | None,
    Option(help="A plan already run on these records, which comes out of the budget. Repeatable."),
]
Objective = Annotated[str, Option(help="loss or tracking.")]
Floor = Annotated[float | None, Option(help="The least zCDP charge of a step.")]
Seed = Annotated[int, Option(help="Seeds the design, never the training noise.")]
Bands = Annotated[int | None, Option(help="Bands of correlated noise; chosen for you by default.")]
PathCount = Annotated[int | None, Option(help="Simulated runs for each estimate of a design.")]
FreshPaths = Annotated[bool, Option("--fresh-paths", help="New paths at each pb-amd update.")]
DesignBatchSize = Annotated[int | None, Option(help="Public records in each simulated batch.")]
Memory = Annotated[float | None, Option(help="Memory for the simulations.")]
NoiseMemory = Annotated[float | None, Option(help="Memory for correlated noise in training.")]
UseGeometry = Annotated[bool, Option(help="Let auto clip and add noise in a geometry that suits each layer.")]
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
def design(
    target: Target,
    epsilon: Epsilon = None,
    delta: Delta = None,
    rho: Rho = None,
    selection_rho: SelectionRho = 0.0,
    spent: Spent = None,
    output: Annotated[Path, Option("--output", "-o", help="Where to write the plan.")] = Path("plan.json"),
    method: Annotated[str, Option(help=f"{_METHODS}.")] = "auto",
    objective: Objective = "loss",
    floor: Floor = None,
    seed: Seed = 0,
    bands: Bands = None,
    paths: PathCount = None,
    fresh_paths: FreshPaths = False,
    design_batch_size: DesignBatchSize = None,
    memory_gib: Memory = None,
    noise_memory_gib: NoiseMemory = None,
    geometry: UseGeometry = True,
    reports: Reports = None,
    as_json: Json = False,
) -> None:
    """Design a plan for a recipe, and save it. --report also tests it, as `compare` does."""
    earlier = [Plan.load(path) for path in spent or []]
    budget = Budget(epsilon=epsilon, delta=delta, rho=rho, selection_rho=selection_rho, spent=earlier)
    options = _options(bands, paths, fresh_paths, design_batch_size, memory_gib, noise_memory_gib, geometry)
    file, name = script.split_target(target)
    output, reports = files.fixed(output), [files.fixed(path) for path in reports or []]
    files.check_writable(output, reports, inputs=[file, *(spent or [])])
    with script.stdout_to_stderr():
        model = script.load_all({target: (file, name)})[target]
        from noiseplan import planner

        start, leader = time.perf_counter(), files.is_leader()
        plan = planner.design(model, budget, method, objective, floor, seed, options=options, progress=leader)
        seconds = time.perf_counter() - start
        if leader:
            files.save_plan(plan, output)  # before the study, which may be stopped
        if reports:
            from noiseplan.study.comparison import examine

            study = examine(model, plan, seconds, floor, options, progress=leader)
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
def compare(
    target: Target,
    epsilon: Epsilon = None,
    delta: Delta = None,
    rho: Rho = None,
    selection_rho: SelectionRho = 0.0,
    spent: Spent = None,
    methods: Annotated[
        list[str] | None, Option("--method", help=f"{_METHODS}. Repeat it, or use commas.")
    ] = None,
    plans: Annotated[list[Path] | None, Option("--plan", help="A saved plan to compare. Repeatable.")] = None,
    objective: Objective = "loss",
    floor: Floor = None,
    seed: Seed = 0,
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
    bands: Bands = None,
    paths: PathCount = None,
    fresh_paths: FreshPaths = False,
    design_batch_size: DesignBatchSize = None,
    memory_gib: Memory = None,
    noise_memory_gib: NoiseMemory = None,
    geometry: UseGeometry = True,
    reports: Reports = None,
    as_json: Json = False,
) -> None:
    """Test whether plans beat uniform noise on one certificate, and whether that survives a wrong model."""
    earlier = [Plan.load(path) for path in spent or []]
    budget = Budget(epsilon=epsilon, delta=delta, rho=rho, selection_rho=selection_rho, spent=earlier)
    options = _options(bands, paths, fresh_paths, design_batch_size, memory_gib, noise_memory_gib, geometry)
    sources = {each: script.split_target(each) for each in (target, *(transfer or []), private_data) if each}
    saved = {str(path): Plan.load(path) for path in plans or []}
    output, reports = output and files.fixed(output), [files.fixed(path) for path in reports or []]
    folder, leader = files.fixed(folder), files.is_leader()
    inputs = [*(file for file, _ in sources.values()), *(plans or []), *(spent or [])]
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
            budget,
            [name.strip() for listed in methods for name in listed.split(",")] if methods else None,
            objective,
            floor,
            seed,
            plans=saved,
            repeats=repeats,
            tune_rate=tune_rate,
            perturb=perturb,
            transfer=others,
            private_data=loaded[private_data] if private_data else None,
            folder=folder,
            options=options,
            progress=leader,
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
        print_survey(found)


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
def certify(
    file: Annotated[Path, Argument(help="A plan, or a column of noise multipliers, one for each step.")],
    more: Annotated[
        list[Path] | None, Argument(help="Further runs on the same records, to certify together with it.")
    ] = None,
    sample_rate: Annotated[float | None, Option(help="The Poisson rate: batch size / records.")] = None,
    delta: Delta = None,
    sampling: Annotated[SamplingName | None, Option(help="How the batches are drawn.")] = None,
    batch_size: Annotated[int | None, Option(help="Records in a batch, with --sampling.")] = None,
    records: Annotated[int | None, Option(help="Records in the data set, with --sampling.")] = None,
    bands: Annotated[int | None, Option(help="Bands of correlated noise.")] = None,
    selection_rho: Annotated[float | None, Option(help=_SELECTION)] = None,
    as_json: Json = False,
) -> None:
    """Bound the privacy that a plan or a schedule spends. --delta restates a plan at another delta."""
    flags = RunFlags(sampling, sample_rate, batch_size, records, bands, selection_rho)
    ledger.certify_files([file, *(more or [])], flags, delta, as_json)


def _options(
    bands: int | None,
    paths: int | None,
    fresh_paths: bool,
    batch_size: int | None,
    memory_gib: float | None,
    noise_memory_gib: float | None,
    geometry: bool,
) -> Options:
    limits: dict[str, Any] = {
        name: math.ceil(min(checked(f"--{name.replace('_', '-')}-gib", gib, Positive), 2**30) * 2**30)
        for name, gib in (("memory", memory_gib), ("noise_memory", noise_memory_gib))
        if gib is not None
    }
    return Options(
        paths=paths, fresh_paths=fresh_paths, batch_size=batch_size, bands=bands, geometry=geometry, **limits
    )


def main() -> None:
    try:
        with report.plain_warnings():
            app(prog_name="noiseplan")
    except NoiseplanError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
