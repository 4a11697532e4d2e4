"""`show FOLDER`: the guarantee of a saved model, or of a tuning."""

import os
from pathlib import Path

from noiseplan.cli import report
from noiseplan.errors import NoiseplanError
from noiseplan.privacy.spent import statement
from noiseplan.privacy.spent.statement import Statement
from noiseplan.study.report.plans import guarantee, meaning, plan_json


def holds_statements(path: Path) -> bool:
    return os.path.isdir(path) or path.name.endswith(statement.NAME)


def show(path: Path, as_json: bool) -> None:
    files = sorted(path.glob(f"*{statement.NAME}")) if path.is_dir() else [path]
    if (path / "tuning.json").exists() and not (files and as_json):  # A model may have spent more.
        _show_tuning(path, as_json)
        if not files:
            return
        print("\nThe model in this folder:")
    if not files:
        raise NoiseplanError(
            f"{path} holds no {statement.NAME} and no tuning. Name the folder of a saved model, "
            "or a plan's file. In your own loop, call optimizer.save_statement(folder)."
        )
    found = {file: statement.load(file) for file in files}
    if as_json:  # Of several checkpoints, the one that has spent most leads.
        each = {file: one.model_dump(mode="json") | {"path": str(file)} for file, one in found.items()}
        leading = max(found, key=lambda file: found[file].amount)
        report.print_json(each[leading] | {"statements": list(each.values())})
        return
    for number, (file, one) in enumerate(found.items()):
        print("\n" * (number > 0), end="")
        report.print_rows(*[("File", file.name)] * (len(found) > 1), *_rows(one))


def _rows(one: Statement) -> list[tuple[str, str]]:
    steps = f"{one.steps_taken:,} taken, of {one.steps_planned:,} planned"
    steps += f"; {one.steps_repeated:,} of them repeated after a resume" if one.steps_repeated else ""
    steps += f"; and {one.earlier_runs:,} earlier runs that tuned or standardised" if one.earlier_runs else ""
    return [
        ("Guarantee", f"{guarantee(one)}, for each {one.privacy_unit}"),
        ("Meaning", meaning(one, one.privacy_unit)),
        ("Steps", steps),
        *report.listed("Not covered", one.not_covered),
        *report.listed("Assumes", one.assumptions),
    ]


def _show_tuning(folder: Path, as_json: bool) -> None:
    from noiseplan.advice.tuning.journal import Journal  # It imports torch.

    journal = Journal(folder)
    plan, trials = journal.whole_plan(), journal.setup.request["number of trials"]
    finished, before = len(journal.results()), journal.setup.request["number of earlier runs"]
    not_covered = ["A second run of the final plan."]
    not_covered += [f"The {before:,} runs that the tuning's budget listed as spent."] if before else []
    if as_json:
        counts = {"trials": trials, "trials_started": journal.started, "trials_finished": finished}
        report.print_json(plan_json(plan) | counts | {"not_covered": not_covered})
        return
    state = f"{journal.started} of {trials} trials started, and {finished} finished"
    report.print_certificate(
        plan.certificate,
        plan.steps + sum(len(run.sigmas) for run in plan.earlier),
        plan.privacy_unit,
        ("Tuning", f"{state}. The certificate is for all of them, their scores and one final run."),
        *report.listed("Not covered", not_covered),
    )
