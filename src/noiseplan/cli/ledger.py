"""`certify`: reads plans and columns of multipliers, and prints the certificate of one or of all together."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from noiseplan.cli import report
from noiseplan.cli.flags import RunFlags
from noiseplan.cli.multipliers import parse_multipliers
from noiseplan.files import blame, read_text
from noiseplan.privacy.certificate import Certificate, runs_of
from noiseplan.privacy.ledger import certify, compose
from noiseplan.privacy.plan import Plan
from noiseplan.study.report.plans import attack_json, attack_row, certificate_json, guarantee

_ONE_RUN = (
    "The column is taken for one run of independent noise. Correlated noise needs --bands, and several runs "
    "need a file each: otherwise this certificate can be too low."
)


def certify_files(paths: Sequence[Path], flags: RunFlags, delta: float | None, as_json: bool) -> None:
    """The flags describe each column. Where there is none, they must agree with each plan."""
    columns = [_column(path) for path in paths]
    certificates = []
    for path, column in zip(paths, columns, strict=True):
        if column is None:
            plan = Plan.load(path)
            if not any(columns):
                flags.check_agree(plan)
            certificates.append(plan.certificate if delta in (None, plan.delta) else compose([plan], delta))
        else:
            bands, selection = 1 if flags.bands is None else flags.bands, flags.selection_rho or 0.0
            certificates.append(
                certify(column, flags.to_sampling(), delta, bands=bands, selection_rho=selection)
            )
    total = compose(certificates, delta) if paths[1:] else certificates[0]
    runs = runs_of(total)
    steps, unit = sum(len(run.sigmas) for run in runs), runs[0].privacy_unit
    if as_json and paths[1:]:
        each = [{"path": str(path)} | _json(one) for path, one in zip(paths, certificates, strict=True)]
        report.print_json(asdict(total) | attack_json(total) | {"steps": steps, "runs": each})
    elif as_json:
        report.print_json(_json(total))
    else:
        rows = []
        if paths[1:]:
            alone = [
                f"{path}: alone, {guarantee(one)}" for path, one in zip(paths, certificates, strict=True)
            ]
            rows = [attack_row(total, unit), *((f"Run {n}", text) for n, text in enumerate(alone, 1))]
        rows += [("Note", _ONE_RUN)] if any(columns) and flags.bands is None else []
        report.print_certificate(total, steps, unit, *rows)


def _column(path: Path) -> list[float] | None:
    """None for a plan."""
    with blame(path):
        text = read_text(path)
        return None if text.lstrip().startswith("{") else parse_multipliers(text)


def _json(certificate: Certificate) -> dict[str, Any]:
    run = runs_of(certificate)[-1]
    return certificate_json(certificate, run.sampling, len(run.sigmas), run.bands)
