import pytest

from noiseplan import NoiseplanError
from noiseplan.cli.multipliers import parse_multipliers


@pytest.mark.parametrize(
    "text",
    [
        "1.5\n2\n0.75",
        "noise_multiplier\n1.5\n2\n0.75\n",
        "My schedule\n\nsigma_1 (std / clip)\n1.5\n\n  2.\t\n\n.75\n\n",
        "\u03c3\n+1.5\n2e0\n7.5E-01\n",
        '"sigma";\n"1.5";\n\n"2";\n"0.75";\n',
        "My schedule,\n,\nsigma,\n1.5,\n2,\n0.75,\n",
        "1.5\n\t\n2\n \n0.75\n",
        '"sigma",""\n"1.5",""\n"2",""\n"0.75",""\n',
        "#sigma\n1.5\n# phase 2\n2,,\n0.75\n",
    ],
)
def test_untidy_files_read_like_a_clean_one(text):
    assert parse_multipliers(text) == [1.5, 2, 0.75]


@pytest.mark.parametrize(
    "row",
    [
        "1.2.3",
        "O.8",
        "l5",
        "1.5x",
        "NaN",
        "inf",
        "n/a",
        "#N/A",
        "sigma=1.5",
        "1_0",
        "-",
        ",5",
        "0",
        "-1",
        "1e999",
    ],
)
def test_a_bad_first_value_is_not_a_header(row):
    with pytest.raises(NoiseplanError, match="Line 1 "):
        parse_multipliers(f"{row}\n2\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sigma\n1,5\n2,5\n", "Line 2 .* decimal comma"),
        ("step,sigma\n1,1.5\n", "Line 2 .* only the column"),
        ("1.5 2 0.75\n", "not a single number"),
        ("1.5\n\nsigma\n2\n", "Line 3 .* not a number"),
        ("sigma\n", "no multipliers"),
        ("", "no multipliers"),
    ],
)
def test_doubtful_files_are_refused(text, message):
    with pytest.raises(NoiseplanError, match=message):
        parse_multipliers(text)


@pytest.mark.parametrize("row", [",", ";;", '""', "''", '"",""', '" ";', " , ", "\t"])
@pytest.mark.parametrize("line", [2, 3, 4])
def test_an_emptied_cell_is_named_wherever_it_is(row, line):
    rows = ["sigma\t", "1\t", "2\t", "3\t", "", "# the end"]
    rows[line - 1] = row
    with pytest.raises(NoiseplanError, match=f"Line {line} has an empty cell"):
        parse_multipliers("\n".join(rows))


@pytest.mark.parametrize("piece", ["1", "1.", "1,", "1e", "1 ", ", ", '"', "a1", ".1"])
def test_a_huge_row_is_refused_in_a_short_message(piece):
    """A pattern that backtracks would take hours on these."""
    with pytest.raises(NoiseplanError, match=r"^Line 2 .{,200}$"):
        parse_multipliers(f"1\n{piece * 1_000_000}x\n")
