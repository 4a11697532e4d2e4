"""The short account of a model's privacy that is saved beside it. It holds nothing of the records."""

import os
from pathlib import Path
from typing import Literal

from noiseplan.errors import NoiseplanError
from noiseplan.files import blame, make_folder
from noiseplan.privacy.assumptions import OMITTED_TUNING
from noiseplan.privacy.attempts import repeated_steps
from noiseplan.privacy.certificate import runs_of
from noiseplan.privacy.notes import Record
from noiseplan.privacy.runs import PrivacyUnit
from noiseplan.privacy.spent.progress import BEFORE_MARKS, Progress
from noiseplan.privacy.storage import sealed

NAME = "privacy.json"
FORMAT = "noiseplan statement"


class Statement(Record):
    format: Literal["noiseplan statement"] = "noiseplan statement"
    version: Literal[1] = 1
    epsilon: float | None
    delta: float | None
    rho: float | None
    privacy_unit: PrivacyUnit
    adjacency: Literal["add-remove", "zero-out", "replace-one"]
    steps_taken: int
    """A step that was taken twice counts twice."""
    steps_repeated: int
    steps_planned: int
    earlier_runs: int
    """That chose the plan's settings, and are included in the guarantee."""
    plan: str
    """The plan's fingerprint."""
    assumptions: list[str]
    not_covered: list[str]

    @property
    def amount(self) -> float:
        """For telling which of two has spent more."""
        return self.epsilon or self.rho or 0


def statement_of(progress: Progress) -> Statement:
    plan, spent, attempts = progress.plan, progress.certificate(), progress.all_attempts()
    unit = plan.privacy_unit
    not_covered = [
        "The starting weights, and whatever data trained them.",
        f"Other runs on the same {unit}s, and choices or preprocessing that read them.",
        f"Losses, metrics and counts measured on private {unit}s, and checkpoints of an unfinished run.",
    ]
    if unit == "record":
        not_covered.append("A person with several records, who has a weaker guarantee.")
    if progress.is_open_ended:
        not_covered.append("The choice of when to stop, if the run's own results decided it.")
    if runs_of(plan.certificate)[-1].omitted_runs:
        not_covered.insert(0, OMITTED_TUNING)
    if BEFORE_MARKS in progress.attempts:
        not_covered.insert(0, "Any steps that an earlier release took after the checkpoint that was resumed.")
    if progress.is_seeded:
        not_covered.insert(
            0, "The run had an insecure_seed: anyone who knows or guesses it can undo the noise."
        )
    return Statement(
        epsilon=spent.epsilon,
        delta=spent.delta,
        rho=spent.rho,
        privacy_unit=unit,
        adjacency=spent.adjacency,  # type: ignore[arg-type]
        steps_taken=sum(end - start for start, end in attempts),
        steps_repeated=repeated_steps(attempts),
        steps_planned=max(end for _, end in attempts) if progress.is_open_ended else plan.steps,
        earlier_runs=len(plan.earlier),
        plan=plan.fingerprint,
        assumptions=list(spent.assumptions),
        not_covered=not_covered,
    )


def check_replaceable(path: Path) -> None:
    if path.exists() and not (path.is_file() and FORMAT.encode() in path.read_bytes()):
        raise NoiseplanError(
            f"{path} is no privacy statement, and would be lost. Move it, or save elsewhere."
        )


def save(statement: Statement | None, path: Path) -> None:
    """None is for weights of which nothing is known. An earlier statement must not stay beside them."""
    check_replaceable(path)
    if statement is None:
        path.unlink(missing_ok=True)
        return
    make_folder(path.parent)
    sealed.write(path, statement)


def save_in(folder: str | os.PathLike[str], progress: Progress) -> None:
    save(statement_of(progress), Path(folder, NAME))


def load(path: Path) -> Statement:
    with blame(path):
        return sealed.read(Statement, path)


def restate(statement: Statement | None, path: Path) -> None:
    """For weights that stay the best, and so were chosen by later steps. They may be another run's."""
    if statement and path.is_file():
        old = load(path)
        if old.plan == statement.plan and old.amount < statement.amount:
            save(statement, path)
