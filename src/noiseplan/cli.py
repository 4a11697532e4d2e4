"""The command line. Results go to stdout; progress and errors go to stderr."""

import os
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from noiseplan.errors import NoiseplanError
from noiseplan.options import Options
from noiseplan.privacy import certificate, checks, planfile
from noiseplan.privacy.budget import Budget
from noiseplan.privacy.plan import Plan
from noiseplan.terminal import report, script
from noiseplan.terminal.flags import RunFlags, SamplingName
from noiseplan.terminal.multipliers import parse_multipliers

app = typer.Typer(
    help="Design and certify the noise of differentially private training.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # they print local variables, which can hold private data
)

Json = Annotated[bool, Option("--json", help="Print one JSON object instead of text.")]
Delta = Annotated[float | None, Option(help="The delta of (epsilon, delta).")]
_SELECTION = "The zCDP charge of earlier choices that read the private data."


@app.command()
def demo(as_json: Json = False) -> None:
    """Design a plan for handwritten digits, and train with it and with uniform noise."""
    from noiseplan.demo import run

    with script.stdout_to_stderr():
        result = run(progress=True)
    if as_json:
        report.print_json(report.demo_json(result))
    else:
        report.print_demo(result)


@app.command()
def design(
    target: Annotated[
        str, Argument(metavar="FILE.py:NAME", help="A Recipe or Linear, or a function that returns one.")
    ],
    epsilon: Annotated[float | None, Option(help="The budget, with --delta.")] = None,
    delta: Delta = None,
    rho: Annotated[float | None, Option(help="The budget in zCDP, instead of --epsilon.")] = None,
    selection_rho: Annotated[float, Option(help=_SELECTION)] = 0.0,
    output: Annotated[Path, Option("--output", "-o", help="Where to write the plan.")] = Path("plan.json"),
    method: Annotated[
        str,
        Option(
            help="auto, uniform, learning-rate, decay, geometric, linearized, pb-amd, "
            "nonlinear or correlated."
        ),
    ] = "auto",
    objective: Annotated[str, Option(help="loss or tracking.")] = "loss",
    floor: Annotated[float | None, Option(help="The least zCDP charge of a step.")] = None,
    seed: Annotated[int, Option(help="Seeds the design, never the training noise.")] = 0,
    bands: Annotated[int | None, Option(help="Bands of correlated noise; chosen for you by default.")] = None,
    paths: Annotated[int | None, Option(help="Simulated runs for each estimate.")] = None,
    fresh_paths: Annotated[bool, Option("--fresh-paths", help="New paths at each pb-amd update.")] = False,
    design_batch_size: Annotated[int | None, Option(help="Public records in each simulated batch.")] = None,
    memory_gib: Annotated[float | None, Option(help="Memory for the design's simulations.")] = None,
    noise_memory_gib: Annotated[float | None, Option(help="Memory for correlated noise in training.")] = None,
    as_json: Json = False,
) -> None:
    """Design a plan for a recipe, and save it."""
    leader = os.environ.get("RANK", "0") == "0"
    budget = Budget(epsilon=epsilon, delta=delta, rho=rho, selection_rho=selection_rho)
    limits: dict[str, Any] = {
        name: int(min(checks.positive(f"--{name.replace('_', '-')}-gib", gib), 2**30) * 2**30)
        for name, gib in (("memory", memory_gib), ("noise_memory", noise_memory_gib))
        if gib is not None
    }
    options = Options(
        paths=paths, fresh_paths=fresh_paths, batch_size=design_batch_size, bands=bands, **limits
    )
    file, name = script.split_target(target)
    output = Path(os.path.abspath(output))  # the script may change directory
    if leader:
        _check_output(output, file)
    with script.stdout_to_stderr():
        model = script.load_model(file, name)
        from noiseplan import planner

        plan = planner.design(model, budget, method, objective, floor, seed, options=options, progress=leader)
    if not leader:
        return
    plan.save(output)
    if as_json:
        report.print_json(report.plan_json(plan) | {"path": str(output)})
    else:
        report.print_plan(plan)
        print(f"\nSaved to {output}")


@app.command()
def show(file: Annotated[Path, Argument(help="A plan.")], as_json: Json = False) -> None:
    """Plot a plan's schedule, and explain its design and its certificate."""
    plan = Plan.load(file)
    if as_json:
        report.print_json(report.plan_json(plan))
    else:
        report.print_plan(plan)


@app.command()
def certify(
    file: Annotated[Path, Argument(help="A plan, or a column of noise multipliers, one for each step.")],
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
    with planfile.blame(file):
        text = planfile.read_text(file)
        column = None if text.lstrip().startswith("{") else parse_multipliers(text)
    if column is None:
        plan = Plan.load(file)
        flags.check_agree(plan)
        drawn, steps, bands, result = plan.sampling, plan.steps, plan.bands, plan.certificate
        unit, selection = plan.privacy_unit, plan.budget.selection_rho
        if delta not in (None, plan.delta):
            result = certificate.certify(
                plan.noise_multipliers, drawn, delta, bands=bands, selection_rho=selection, privacy_unit=unit
            )
    else:
        drawn, steps, bands = flags.to_sampling(), len(column), 1 if bands is None else bands
        unit = "record"
        result = certificate.certify(column, drawn, delta, bands=bands, selection_rho=selection_rho or 0.0)
    if as_json:
        report.print_json(report.certificate_json(result, drawn, steps, bands))
    else:
        report.print_certificate(result, steps, unit)


def _check_output(output: Path, script_file: Path) -> None:
    """Find out now, and not after the design, that the plan cannot be saved."""
    try:
        if output.is_dir() or (output.exists() and output.samefile(script_file)):
            raise NoiseplanError(
                f"Cannot write {output}: it is a folder or the recipe itself. Name a file with -o."
            )
        tempfile.TemporaryFile(dir=output.parent).close()
    except OSError as error:
        raise NoiseplanError(
            f"Cannot write {output}: {error.strerror}. Choose another path with -o."
        ) from error


def main() -> None:
    try:
        app(prog_name="noiseplan")
    except NoiseplanError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
