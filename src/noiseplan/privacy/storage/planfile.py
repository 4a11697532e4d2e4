"""The plan file: versioned JSON with a checksum. See docs/plan-format.md."""

import json
import os
from dataclasses import asdict, fields, replace
from typing import Any, Literal

import numpy as np
from pydantic import ValidationError

from noiseplan.errors import NoiseplanError
from noiseplan.files import read_text, write_text
from noiseplan.privacy.budget import Budget, budget_json
from noiseplan.privacy.certificate import Certificate
from noiseplan.privacy.geometry import Geometry
from noiseplan.privacy.notes import DesignNotes, LayerRate, Record
from noiseplan.privacy.runs import PrivacyUnit, Run, checked_run
from noiseplan.privacy.sampling import SAMPLINGS, Sampling
from noiseplan.privacy.storage.sealed import checksum, whole_numbers
from noiseplan.privacy.strategy import Strategy

FORMAT, VERSION = "noiseplan", 3
ADDED_IN = {
    "geometry": 2,
    "learning_rate": 2,
    "earlier": 3,
    "count_is_public": 3,
    "layer_rates": 3,
    "clip_quantile": 3,
}
"""Each is written only if the plan has it. With none, the file is of format 1, which any release opens."""
_RESTORE = "Restore the original file, or design the plan again."


class _Sampling(Record):
    kind: Literal[*SAMPLINGS]  # type: ignore[valid-type]
    batch_size: int
    records: int | None = None

    def built(self) -> Sampling:
        kind, sizes = SAMPLINGS[self.kind], self.model_dump(exclude={"kind"}, exclude_none=True)
        if list(sizes) != (names := [field.name for field in fields(kind)]):
            raise NoiseplanError(f"{self.kind} takes exactly sampling.{' and sampling.'.join(names)}.")
        return kind(**sizes)


class _EarlierRun(Record):
    label: str
    sampling: _Sampling
    bands: int
    noise_multipliers: list[float]

    def built(self, unit: PrivacyUnit) -> Run:
        run = checked_run(self.noise_multipliers, self.sampling.built(), self.bands, 0.0, unit)
        return replace(run, label=self.label)


class _Budget(Record):
    epsilon: float | None
    delta: float | None
    rho: float | None
    selection_rho: float


class _Claims(Record):
    epsilon: float | None
    delta: float | None
    rho: float | None
    bound: str
    adjacency: str
    assumptions: list[str]


class _Correlation(Record):
    kind: Literal["toeplitz", "banded"]
    bands: int
    values: list[float] | list[list[float]]


class Document(Record):
    """A plan file, less its checksum."""

    format: str
    version: int
    privacy_unit: PrivacyUnit
    certificate: _Claims
    budget: _Budget
    sampling: _Sampling
    clip: float
    smooth_clip: bool
    loss_reduction: Literal["mean", "sum"]
    lr_scale: float
    notes: DesignNotes
    steps: int
    noise_multipliers: list[float]
    correlation: _Correlation
    geometry: Geometry | None = None
    learning_rate: float | None = None
    earlier: list[_EarlierRun] = []  # noqa: RUF012
    count_is_public: bool = False
    layer_rates: list[LayerRate] = []  # noqa: RUF012
    clip_quantile: float | None = None

    def arguments(self) -> dict[str, Any]:
        """What Plan() takes."""
        if self.steps != len(self.noise_multipliers):
            raise NoiseplanError(
                f"It states {self.steps} steps but has {len(self.noise_multipliers)} multipliers."
            )
        stated = self.correlation
        if len({len(band) if isinstance(band, list) else 1 for band in stated.values}) != 1:
            raise NoiseplanError("The correlation's bands are missing or differ in length.")
        correlation = Strategy(np.array(stated.values), self.steps)
        if _describe(correlation) != (stated.kind, stated.bands):
            raise NoiseplanError(
                f"The correlation's values are not the {stated.bands} {stated.kind} bands stated."
            )
        plain = ("noise_multipliers", "clip", "smooth_clip", "loss_reduction", "lr_scale", "notes")
        return {name: getattr(self, name) for name in (*plain, *ADDED_IN)} | {
            "sampling": self.sampling.built(),
            "earlier": tuple(run.built(self.privacy_unit) for run in self.earlier),
            "layer_rates": tuple(self.layer_rates),
            "budget": Budget(**self.budget.model_dump()),
            "correlation": correlation,
            "privacy_unit": self.privacy_unit,
        }

    def check_claims(self, actual: Certificate) -> None:
        """Refuse a file that promises more than its noise gives, beyond what differs between machines."""
        slack = {"rho": 1e-12, "epsilon": 1e-3}
        for name in ("adjacency", "delta", *slack):
            stated, true = getattr(self.certificate, name), getattr(actual, name)
            comparable = name in slack and None not in (stated, true)
            if stated < true * (1 - slack[name]) if comparable else stated != true:
                raise NoiseplanError(
                    f"Its certificate states {name} {stated}, but certifying again gives {true}. {_RESTORE}"
                )


def write(path: str | os.PathLike[str], certificate: Certificate, **plan: Any) -> None:
    kind, bands = _describe(plan["correlation"])
    plan.update(
        sampling=plan["sampling"].as_json(),
        budget=budget_json(plan["budget"]),
        steps=len(plan["noise_multipliers"]),
        noise_multipliers=plan["noise_multipliers"].tolist(),
        correlation={"kind": kind, "bands": bands, "values": plan["correlation"].values.tolist()},
        earlier=[
            {
                "label": run.label,
                "sampling": run.sampling.as_json(),
                "bands": run.bands,
                "noise_multipliers": run.sigmas.tolist(),
            }
            for run in plan["earlier"]
        ],
    )
    unused = {name for name in ADDED_IN if not plan[name]}
    version = _version(set(ADDED_IN) - unused, plan["privacy_unit"])
    plan.update(format=FORMAT, version=version, certificate=asdict(certificate))
    content = Document(**plan).model_dump(mode="json", exclude=unused)
    content["checksum"] = checksum(content)
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
    write_text(path, "{\n" + ",\n".join(lines) + "\n}\n")


def read(path: str | os.PathLike[str]) -> Document:
    content = _parse(read_text(path))
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise NoiseplanError(
            "It is JSON, but not a noiseplan plan. Write one with plan.save or `noiseplan design`."
        )
    version = content.get("version")
    if isinstance(version, int) and version > VERSION:
        raise NoiseplanError(
            f"It has format version {version}, newer than the {VERSION} that this release reads. "
            "Upgrade noiseplan."
        )
    needed = _version(set(content), content.get("privacy_unit"))
    if version != needed or content.pop("checksum", None) != checksum(content):
        raise NoiseplanError(
            f"It was edited or damaged after it was saved: its checksum does not match. {_RESTORE}"
        )
    try:
        return Document.model_validate(content, strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        raise NoiseplanError(
            f"{'.'.join(map(str, first['loc']))} is invalid: {first['msg']}. {_RESTORE}"
        ) from error


def _version(keys: set[str], privacy_unit: object) -> int:
    """The oldest format that can hold the plan. Format 1 knows no users."""
    return max([2 if privacy_unit == "user" else 1, *(ADDED_IN[key] for key in keys & set(ADDED_IN))])


def _describe(correlation: Strategy) -> tuple[str, int]:
    return "toeplitz" if correlation.is_toeplitz else "banded", correlation.bands


def _parse(text: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(dict(pairs)) < len(pairs):  # a person would read the first and Python the last
            raise NoiseplanError(f"It was edited after it was saved: a key appears twice. {_RESTORE}")
        return dict(pairs)

    try:
        return whole_numbers(json.loads(text, object_pairs_hook=unique))
    except (ValueError, RecursionError) as error:
        if not text.strip() or (text.lstrip().startswith("{") and text.count("{") > text.count("}")):
            raise NoiseplanError(f"It is truncated: it ends before the plan does. {_RESTORE}") from error
        raise NoiseplanError(f"It is not a plan: it is not valid JSON ({error}). {_RESTORE}") from error
