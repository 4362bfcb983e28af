import csv
import unicodedata

import numpy as np
import pandas as pd
import pytest

from pathkernel.cli.data import read_labelled
from pathkernel.cli.options import Task, Training
from pathkernel.core.errors import PathKernelError
from pathkernel.tabular import files
from pathkernel.tabular.style import Style
from tests.sklearn.data import customers, stripes

CLEAN = customers(30)
TEXT = CLEAN.to_csv(index=False)
HEADER, *LINES = TEXT.splitlines()


def read(tmp_path, content, *, name="data.csv", style=None, **options):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_labelled(tmp_path / name, Training(**{"target": "tier"} | options), style or Style())


def with_column(name, form):
    return CLEAN.assign(**{name: CLEAN[name].map(form, na_action="ignore")})


def assert_clean(data):
    table = data.table.rename(columns=str.lower)
    assert data.rows.labels.tolist() == CLEAN["tier"].tolist()
    assert table["city"].tolist() == CLEAN["city"].tolist()
    assert table["joined"].dt.date.tolist() == CLEAN["joined"].dt.date.tolist()
    np.testing.assert_array_equal(table[["weight", "income"]], CLEAN[["weight", "income"]])
    assert len(table.columns) == 5


VARIANTS = {
    "clean": TEXT,
    "byte-order mark": TEXT.encode("utf-8-sig"),
    "Windows": TEXT.replace("\n", "\r\n").encode("cp1252"),
    "UTF-16 with tabs": CLEAN.to_csv(index=False, sep="\t").encode("utf-16"),
    "old Mac": TEXT.replace("\n", "\r"),
    "separate accents": unicodedata.normalize("NFD", TEXT),
    "decimal commas": CLEAN.to_csv(index=False, sep=";", decimal=","),
    "all quoted": CLEAN.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "spaces after commas": TEXT.replace(",", ", "),
    "title": "Tier\n\n" + TEXT,
    "notes above": "Target:,tier,,,,\nExported; by hand, in May\n" + TEXT,
    "separator hint": "sep=;\n" + CLEAN.to_csv(index=False, sep=";"),
    "empty rows": TEXT.replace("gold\n", "gold\n\n,,,,,\n  \n"),
    "trailing separator": TEXT.replace("\n", ",\n"),
    "units row": "\n".join([HEADER, ",,,kg,EUR,", *LINES]),
    "totals row": TEXT + "Total,,,1800,99999,30\n",
    "totals row without gaps": TEXT + "Total,3,30,1800,99999,30\n",
    "repeated header": "\n".join([HEADER, *LINES[:9], HEADER, *LINES[9:]]),
    "padded with zeros": with_column("weight", "{:07.2f}".format).to_csv(index=False),
    "header in capitals": "\n".join([HEADER.upper(), *LINES]),
    "question marks": CLEAN.to_csv(index=False, na_rep="?"),
    "NA": CLEAN.to_csv(index=False, na_rep="NA"),
    "dashes": CLEAN.to_csv(index=False, na_rep="-"),
    "label spellings": TEXT.replace("gold\n", " GOLD \n", 1).replace("silver\n", "Silver.\n", 1),
    "currency and thousands": with_column("income", "${:,.2f}".format).to_csv(index=False),
    "units": with_column("weight", "{} kg".format).to_csv(index=False),
    "day first": CLEAN.to_csv(index=False, date_format="%d.%m.%Y"),
    "month first": CLEAN.to_csv(index=False, date_format="%m/%d/%y"),
    "month names": CLEAN.to_csv(index=False, date_format="%d %b %Y"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, variant):
    assert_clean(read(tmp_path, VARIANTS[variant]))


@pytest.mark.parametrize("name", ["data.XLSX", "data.parquet", "data.jsonl"])
def test_every_format_reads_alike(tmp_path, name):
    CLEAN.to_parquet(tmp_path / "data.parquet")
    CLEAN.to_json(tmp_path / "data.jsonl", orient="records", lines=True, date_format="iso")
    with (tmp_path / "data.XLSX").open("wb") as file, pd.ExcelWriter(file, engine="openpyxl") as book:
        pd.DataFrame({"About": ["See the next sheet."]}).to_excel(book, sheet_name="Notes")
        CLEAN.to_excel(book, sheet_name="Data", index=False, startcol=1)
    data = read_labelled(tmp_path / name, Training("tier"), Style())
    assert_clean(data)
    assert data.rows.names == list(range(2, 32))


def test_rows_are_numbered_as_a_spreadsheet_shows_them(tmp_path):
    lines = ["A title", "", "text,tier", '"two\nlines",a', "", "unlabelled,", *["one line,a", "another,b"] * 5]
    data = read(tmp_path, "\n".join(lines))
    assert data.rows.names == [4, *range(7, 17)]
    assert data.rows.cells["text"].iloc[0] == "two\nlines"
    assert data.notes == ["Left out for having no label: 1 (first: row 6)."]


def column_of(*cells, separator=";"):
    return f"x{separator}tier\n" + "".join(f"{cell}{separator}{tier}\n" for cell in cells for tier in "ababab")


@pytest.mark.parametrize(
    ("content", "option", "style", "value"),
    [
        (column_of("1,234", "2,500"), "--decimal", Style(decimal="comma"), 1.234),
        (column_of("1.234", "2.500"), "--decimal", Style(decimal="comma"), 1234),
        (
            column_of("01/02/2024", "03/04/2024"),
            "--dates",
            Style(dates="day-first"),
            pd.Timestamp("2024-02-01", tz="UTC"),
        ),
    ],
)
def test_an_ambiguous_column_is_refused_until_an_option_settles_it(tmp_path, content, option, style, value):
    with pytest.raises(PathKernelError, match=f"'x' can be read in two ways, as with .* in row 2. Pass {option}"):
        read(tmp_path, content)
    assert read(tmp_path, content, style=style).table["x"].iloc[0] == value


def test_other_columns_settle_an_ambiguous_one(tmp_path):
    assert read(tmp_path, "x;y;tier\n" + "1.234;0,5;a\n2.500;1,5;b\n" * 5).table["x"].iloc[0] == 1234
    assert read(tmp_path, "x;y;tier\n" + "1.234;0.5;a\n2.500;1.5;b\n" * 5).table["x"].iloc[0] == 1.234


@pytest.mark.parametrize(
    "cells",
    [("01234", "00077"), ("5 kg", "300 g"), ("1st", "2nd"), ("1.2.3", "2.0.1"), ("1a", "1"), ("5k", "7k", "300")],
)
def test_codes_that_only_look_like_numbers_stay_text(tmp_path, cells):
    assert read(tmp_path, column_of(*cells)).table["x"].unique().tolist() == list(cells)


def test_brackets_and_closing_points_are_read_and_stand_ins_are_missing(tmp_path):
    numbers = [f"{number}." for number in range(20)]
    found = read(tmp_path, column_of("(1.50)", "1.8e300", *numbers)).table["x"].unique()
    np.testing.assert_array_equal(found, [-1.5, np.nan, *range(20)])


def test_a_label_that_counts_as_missing_is_named(tmp_path):
    notes = read(tmp_path, TEXT.replace("gold", "NA", 2)).notes
    assert notes[0].startswith("Left out for having no label or 'NA': 2")


def test_a_category_called_total_is_no_sum(tmp_path):
    assert len(read(tmp_path, "brand,litres,tier\n" + "Shell,5,a\nTotal,,b\n" * 6).table) == 12


def test_a_stray_word_among_numbers_is_named(tmp_path):
    data = read(tmp_path, with_column("weight", lambda w: "about 70" if w == CLEAN["weight"][1] else w).to_csv())
    assert np.isnan(data.table["weight"].iloc[1])
    assert "'about 70' in row 3" in data.notes[0]


@pytest.mark.parametrize(
    ("labels", "task", "expected"),
    [
        (["1", "2.0", "1.0", "3"], None, ["1", "2", "1", "3"]),
        (["1a", "1", "2a", "2"], None, ["1a", "1", "2a", "2"]),
        (["1a", "2a", "1a", "2a"], None, ["1a", "2a", "1a", "2a"]),
        (["1.1", "1.10", "1.1", "1.10"], None, ["1.1", "1.10", "1.1", "1.10"]),
        ([str(10**18), str(10**18 + 1)] * 2, None, [str(10**18), str(10**18 + 1)] * 2),
        (["+", "-", "None", "+"], None, ["+", "-", "None", "+"]),
        (["1.5", "2", "7", "3"], None, [1.5, 2, 7, 3]),
        (["1", "2", "7", "3"], Task.REGRESSION, [1, 2, 7, 3]),
        (["1.5", "2", "7", "3"], Task.CLASSIFICATION, ["1.5", "2", "7", "3"]),
    ],
)
def test_the_task_is_inferred_and_can_be_set(tmp_path, labels, task, expected):
    content = "x,tier\n" + "".join(f"{x},{label}\n" for x, label in enumerate(labels * 3))
    assert read(tmp_path, content, task=task).rows.labels[:4].tolist() == expected


def test_unquoted_tab_separated_text_keeps_its_quotes(tmp_path):
    data = read(tmp_path, "text\ttier\n" + '"Hi" she said\ta\n"never closed\tb\n' * 5, name="data.tsv")
    assert data.table["text"].tolist() == ['"Hi" she said', '"never closed'] * 5


def test_a_file_of_one_column_keeps_its_commas(tmp_path):
    (tmp_path / "new.csv").write_text('text\nWell, yes; no\n"Quoted, too"\n')
    assert files.read_cells(tmp_path / "new.csv", ["text"])["text"].tolist() == ["Well, yes; no", "Quoted, too"]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (TEXT, {"target": "teir"}, "no column 'teir'. Did you mean 'tier'"),
        (TEXT, {"target": None}, "--target. The columns are 'customer_id'"),
        (TEXT, {"target": "joined"}, "do not look like classes"),
        (TEXT, {"task": Task.REGRESSION}, "in row 2, which is no number"),
        (TEXT.replace("gold", "Silver"), {}, "only one class"),
        (TEXT.replace("gold", "").replace("silver", "NA"), {}, "'tier' is empty"),
        (TEXT.replace("gold\n", "gold,oops\n", 1), {}, "has 7 cells, but the header has 6"),
        (TEXT.replace(",gold", ',"gold', 1), {}, "unmatched quote"),
        (TEXT.replace("income", "weight"), {}, "are named 'weight'"),
        ("\n".join([HEADER, *LINES[:8]]), {}, "at least 10"),
        ("tier\na\nb\n", {}, "no column to learn from"),
        ("x,tier\n" + "1,a\n1,b\n" * 9, {}, "Add a column to learn from"),
        ("row,label,suggested,score,flagged,x,tier\n2,a,a,0,False,1,a\n", {}, "give the answer away"),
        (HEADER, {}, "no rows of data"),
        ("", {}, "no rows of data"),
        (TEXT, {"name": "data.xlsx"}, "not a readable .xlsx"),
        (TEXT, {"name": "data.parquet"}, "not a readable .parquet"),
        (TEXT, {"name": "data.jsonl"}, "Line 1 .* not a JSON object"),
        (TEXT, {"name": "data.pdf"}, "Cannot read .pdf"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_bad_input_names_its_cause(tmp_path, content, options, message):
    with pytest.raises(PathKernelError, match=message):
        read(tmp_path, content, **options)


def test_input_past_the_limits_is_refused(tmp_path):
    with pytest.raises(PathKernelError, match="limit is 4,000"):
        read(tmp_path, "".join(f"x{n}," for n in range(4000)) + "tier\n" + "1," * 4000 + "a\n")
    pd.DataFrame({"tier": np.zeros(500_001)}).to_parquet(tmp_path / "long.parquet")
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(files.MOST_BYTES + 1)
    for name, message in {"long.parquet": "more than 500,000 rows", "huge.csv": "limit of 500 MB"}.items():
        with pytest.raises(PathKernelError, match=message):
            files.read_cells(tmp_path / name, [])


def test_folders_of_splits_are_not_taken_for_classes(tmp_path):
    for number, (image, label) in enumerate(zip(*stripes(16), strict=True)):
        folder = tmp_path / ("train" if number < 12 else "test") / label
        folder.mkdir(parents=True, exist_ok=True)
        image.save(folder / f"{number}.jfif")
    with pytest.raises(PathKernelError, match=r"splits, not classes\. Give .*train\.$"):
        read_labelled(tmp_path, Training(), Style())
    assert read_labelled(tmp_path / "train", Training(), Style()).rows.labels.tolist() == ["across"] * 6 + ["down"] * 6
