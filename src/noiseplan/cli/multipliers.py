"""Reads a column of noise multipliers. A row skipped by mistake would lower epsilon, so doubt is an error."""

import re

from noiseplan.errors import NoiseplanError
from noiseplan.privacy.checks import MAX_MULTIPLIER, MIN_MULTIPLIER

_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_PADDING = ",; \t\"'"  # spreadsheets pad rows with empty cells
_COMMENT = re.compile(r"#(\s|[a-z]{2}|$)")  # but not a spreadsheet's #N/A or #REF!
_STANDS_FOR_A_VALUE = {"nan", "inf", "infinity", "na", "n/a", "null", "none", "missing", "true", "false"}


def parse_multipliers(text: str) -> list[float]:
    """One number a row. Blank lines, `# comments` and rows of words above the first number are skipped."""
    values: list[float] = []
    empty: int | None = None  # the first row of empty cells below the header
    has_tabs = False  # if not, a line of tabs is only blank
    for line, row in enumerate(text.split("\n"), start=1):
        cell = row.strip().rstrip(_PADDING).lstrip("\"'").strip()
        if not cell:
            if row.strip() or (has_tabs and "\t" in row):
                empty = empty or line
            continue
        if _COMMENT.match(cell):
            continue
        has_tabs = row.endswith("\t")
        if _NUMBER.fullmatch(cell):
            if not MIN_MULTIPLIER <= float(cell) <= MAX_MULTIPLIER:
                raise NoiseplanError(
                    f"Line {line} has the multiplier {cell:.40}. "
                    f"Each must be between {MIN_MULTIPLIER:g} and {MAX_MULTIPLIER:g}."
                )
            values.append(float(cell))
        elif values or not _is_header(cell):
            raise NoiseplanError(f"Line {line} is {row.strip()[:40]!r}, {_diagnosis(cell)}")
        else:
            empty = None
    if not values:
        raise NoiseplanError(
            "It holds no multipliers. Give a plan, or a file with one multiplier on each row."
        )
    if empty:
        raise NoiseplanError(
            f"Line {empty} has an empty cell, and skipping a step would lower epsilon. Fill it in, or delete "
            "the line if it is not a step."
        )
    return values


def _is_header(cell: str) -> bool:
    """Words, and nothing that could be a mistyped or labelled value: not O.8, l5, NaN or sigma=1.5."""
    if not cell[0].isalpha() or cell.lower() in _STANDS_FOR_A_VALUE:
        return False
    return not re.search(r"(?<!\w)\d|^\w\d", cell)


def _diagnosis(cell: str) -> str:
    if re.fullmatch(r"\d+,\d+([eE][+-]?\d+)?", cell):
        return "which has a decimal comma or two columns. Write one multiplier on each row, as in 1.5."
    if len(re.split(r"[,;|\s]+", cell)) > 1 and re.search(r"\d", cell):
        return (
            "which is not a single number. Keep only the column of multipliers, and a header without numbers."
        )
    return "which is not a number. Correct it; a header goes above the first multiplier."
