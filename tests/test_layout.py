"""What import-linter cannot see of the layout, and the auditor's list in CONTRIBUTING.md."""

import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src" / "noiseplan"


def test_no_package_holds_more_than_16_modules():
    counts = Counter(path.parent for path in SOURCE.rglob("*.py"))
    assert not [folder for folder, count in counts.items() if count > 16]


def test_the_auditors_list_names_real_files_at_about_their_size():
    text = (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8")
    listed = re.findall(r"`([\w/]+\.py)` \((\d+)\)", text)
    assert listed
    for name, stated in listed:
        lines = len((SOURCE / name).read_text(encoding="utf-8").splitlines())
        assert abs(lines - int(stated)) <= max(10, lines // 10), f"{name} has {lines} lines"
