"""The plan file: versioned JSON with a checksum. See docs/plan-format.md."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import ValidationError

from noiseplan.errors import NoiseplanError
from noiseplan.files import write_text
from noiseplan.privacy.assumptions import PrivacyUnit
from noiseplan.privacy.budget import Budget, budget_json
from noiseplan.privacy.certificate import Certificate
from noiseplan.privacy.geometry import Geometry
from noiseplan.privacy.notes import DesignNotes, Record
from noiseplan.privacy.sampling import SAMPLINGS
from noiseplan.privacy.strategy import Strategy

FORMAT, VERSION = "noiseplan", 2
MAX_BYTES = 2**30
ADDED_IN_2 = ("geometry", "learning_rate")
"""Each is written only if the plan has it. With none, the file is of format 1, which any release opens."""
_RESTORE = "Restore the original file, or design the plan again."


class _Sampling(Record):
    kind: Literal[*SAMPLINGS]  # type: ignore[valid-type]
    batch_size: int
    records: int | None = None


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
        sampling = SAMPLINGS[self.sampling.kind]
        sizes = self.sampling.model_dump(exclude={"kind"}, exclude_none=True)
        if list(sizes) != (names := [field.name for field in fields(sampling)]):
            raise NoiseplanError(f"{sampling.kind} takes exactly sampling.{' and sampling.'.join(names)}.")
        plain = ("noise_multipliers", "clip", "smooth_clip", "loss_reduction", "lr_scale", "notes")
        return {name: getattr(self, name) for name in (*plain, *ADDED_IN_2)} | {
            "sampling": sampling(**sizes),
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
    )
    unused = {name for name in ADDED_IN_2 if plan[name] is None}
    version = _version(set(ADDED_IN_2) - unused, plan["privacy_unit"])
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


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        if Path(path).stat().st_size > MAX_BYTES:
            raise NoiseplanError(
                f"It is past the limit of {MAX_BYTES // 2**20:,} MiB. Check that it is the right file."
            )
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise NoiseplanError(f"{error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise NoiseplanError("It is not UTF-8 text. Save it as UTF-8.") from error


@contextmanager
def blame(path: str | os.PathLike[str]) -> Iterator[None]:
    """Name the file in any error about its content."""
    try:
        yield
    except NoiseplanError as error:
        raise NoiseplanError(f"Cannot load {path}: {error}") from error


def checksum(content: dict[str, Any]) -> str:
    """Of the content, not the bytes: layout, key order and 1.0 against 1 make no difference."""
    text = json.dumps(_whole_numbers(content), sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def _whole_numbers(value: Any) -> Any:
    """JSON does not tell 1.0 from 1, and tools that save a file again write either."""
    if isinstance(value, float):
        return int(value) if value.is_integer() else value
    if isinstance(value, dict):
        return {key: _whole_numbers(item) for key, item in value.items()}
    return list(map(_whole_numbers, value)) if isinstance(value, list) else value


def _version(keys: set[str], privacy_unit: object) -> int:
    """The oldest format that can hold the plan. Format 1 knows no users."""
    return 2 if keys & set(ADDED_IN_2) or privacy_unit == "user" else 1


def _describe(correlation: Strategy) -> tuple[str, int]:
    return "toeplitz" if correlation.is_toeplitz else "banded", correlation.bands


def _parse(text: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(dict(pairs)) < len(pairs):  # a person would read the first and Python the last
            raise NoiseplanError(f"It was edited after it was saved: a key appears twice. {_RESTORE}")
        return dict(pairs)

    try:
        return _whole_numbers(json.loads(text, object_pairs_hook=unique))
    except (ValueError, RecursionError) as error:
        if not text.strip() or (text.lstrip().startswith("{") and text.count("{") > text.count("}")):
            raise NoiseplanError(f"It is truncated: it ends before the plan does. {_RESTORE}") from error
        raise NoiseplanError(f"It is not a plan: it is not valid JSON ({error}). {_RESTORE}") from error
