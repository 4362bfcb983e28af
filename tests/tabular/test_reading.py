import csv
import gzip
import json
import lzma
import unicodedata

import numpy as np
import openpyxl
import pandas as pd
import pytest

from pathkernel.core.errors import PathKernelError
from pathkernel.sklearn import PathKernelClassifier
from pathkernel.tabular.files import read_grid
from pathkernel.tabular.formats.grid import MOST_BYTES
from pathkernel.tabular.reading import read_labelled, read_new
from pathkernel.tabular.style import Style, Task
from tests.sklearn.data import customers

CLEAN = customers(30)
TEXT = CLEAN.to_csv(index=False)
HEADER, *LINES = TEXT.splitlines()


def read(tmp_path, content, *, name="data.csv", style=None, **options):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_labelled(tmp_path / name, style=style or Style(), **{"target": "tier"} | options)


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
    "dates without marks": CLEAN.to_csv(index=False, date_format="%Y%m%d"),
    "date serials": with_column("joined", lambda day: (day - pd.Timestamp("1899-12-30")).days).to_csv(index=False),
    "Unix time": with_column("joined", lambda day: int(day.timestamp())).to_csv(index=False),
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
    data = read_labelled(tmp_path / name, target="tier")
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
    assert read_grid(tmp_path / "new.csv", ["text"], Style()).cells["text"].tolist() == ["Well, yes; no", "Quoted, too"]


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
        (TEXT, {"name": "data.json"}, "not valid JSON"),
        (CLEAN.to_json(date_format="iso"), {"name": "data.json"}, "orient='records'"),
        (TEXT, {"name": "data.csv.gz"}, "not a readable .gz"),
        (TEXT, {"style": Style(encoding="ascii")}, "is not ascii text"),
        (TEXT, {"style": Style(encoding="latin-99")}, "no encoding 'latin-99'"),
        (TEXT, {"style": Style(types={"city": "number"})}, "'city' should hold numbers"),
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
        file.truncate(MOST_BYTES + 1)
    for name, message in {"long.parquet": "more than 500,000 rows", "huge.csv": "limit of 500 MB"}.items():
        with pytest.raises(PathKernelError, match=message):
            read_grid(tmp_path / name, [], Style())


def learned(data):
    """The accuracy on every other row, of a model that saw the rest."""
    model = PathKernelClassifier(calibrate=False, record=False).fit(data.table[::2], data.rows.labels[::2])
    return model.score(data.table[1::2], data.rows.labels[1::2])


def table_of(**columns):
    return pd.DataFrame(columns).to_csv(index=False)


def test_common_spellings_that_differ_in_case_are_different_values(tmp_path):
    genes = ["AA", "Aa", "aa"] * 21
    assert learned(read(tmp_path, table_of(gene=genes, tier=[gene == "Aa" for gene in genes]))) == 1
    assert read(tmp_path, table_of(x=range(63), tier=genes)).rows.labels.tolist() == genes


@pytest.mark.parametrize("labels", [["Spam", "spam", "Spam", "ham"], ["Y", "y", "Y", "N"]])
def test_a_word_is_one_label_however_often_its_case_differs(tmp_path, labels):
    data = read(tmp_path, table_of(x=range(80), tier=labels * 20))
    assert set(data.rows.labels) == {labels[0], labels[-1]}


@pytest.mark.parametrize(
    ("labels", "is_class"),
    [
        (["EU", "APAC", "NA"], True),
        (["K", "Cl", "Na"], True),
        (["MALE", "FEMALE", "NA"], False),
        (["0", "1", "NA"], False),
        (["Europe", "Asia", "NA"], False),
    ],
)
def test_na_is_a_class_among_its_like_or_when_the_user_says_so(tmp_path, labels, is_class):
    content = table_of(x=range(30), tier=labels * 10)
    data = read(tmp_path, content)
    assert (labels[2] in data.rows.labels) == is_class
    assert is_class or labels[0] == "0" or "--type 'tier=category'" in data.notes[0]
    assert read(tmp_path, content, style=Style(types={"tier": "category"})).rows.labels.tolist() == labels * 10
    new = read_new(
        tmp_path / "data.csv", {"x": "number"}, target="tier", classes=labels, style=Style(), fallback=Style()
    )
    assert new.rows.labels.tolist() == labels * 10


def test_a_time_keeps_both_its_instant_and_its_local_hour(tmp_path):
    random = np.random.default_rng(0)
    hours, offsets = random.choice([3, 9, 15, 21], 200), random.choice(["+06:00", "-06:00", "Z", "+1200"], 200)
    when = [f"2024-03-05T{hour:02}:00:00{offset}" for hour, offset in zip(hours, offsets, strict=True)]
    data = read(tmp_path, table_of(when=when, tier=np.isin(hours, [9, 15])))
    assert data.table["when"].tolist() == [pd.Timestamp(text) for text in when]
    assert learned(data) == 1


@pytest.mark.parametrize("form", ["%H:%M:%S", "%I:%M %p", "workbook"])
def test_times_of_day_are_learned(tmp_path, form):
    times = pd.Series(pd.date_range("2024-01-01", periods=200, freq="7min"))
    table = pd.DataFrame({"at": times.dt.strftime(form), "n": range(200), "tier": times.dt.hour.between(7, 17)})
    if form == "workbook":
        book = openpyxl.Workbook()
        for row in [list(table), *table.assign(at=times.dt.time).to_numpy().tolist()]:
            book.active.append(row)
        book.save(tmp_path / "data.xlsx")
        data = read_labelled(tmp_path / "data.xlsx", target="tier")
    else:
        data = read(tmp_path, table.to_csv(index=False))
    assert data.table["at"].tolist() == (times - times[0]).tolist()
    assert learned(data) > 0.95


def test_a_count_is_a_date_only_by_its_name_or_its_type(tmp_path):
    content = table_of(salary=[45292, 45293] * 6, tier=["a", "b"] * 6)
    assert read(tmp_path, content).table["salary"].iloc[0] == 45292
    declared = read(tmp_path, content, style=Style(types={"Salary": "date"}))
    assert declared.table["salary"].iloc[0] == pd.Timestamp("2024-01-01", tz="UTC")


def test_a_declared_type_reaches_the_model(tmp_path):
    data = read(tmp_path, TEXT, style=Style(types={"customer_id": "category", "city": "text"}))[:20]
    model = PathKernelClassifier(steps=1, calibrate=False, record=False).fit(data.table, data.rows.labels)
    assert (model.columns_["customer_id"], model.columns_["city"]) == ("category", "text")


def test_web_addresses_are_text(tmp_path):
    hosts = ["news", "news", "free-gift", "free-gift"] * 20
    urls = [f"http://{host}{n}.example/p{n}" for n, host in enumerate(hosts)]
    assert learned(read(tmp_path, table_of(page=urls, day=["mon", "tue", "wed", "thu", "fri"] * 16, tier=hosts))) == 1


@pytest.mark.parametrize("joiner", ["; ", "|", ", ", list])
def test_several_labels_in_a_cell_are_a_set(tmp_path, joiner):
    sets = [["bug", "bill"], ["bill", "bug"], ["bug", "bill"], ["bug"], ["bill"]] * 4
    records = [{"x": x, "tier": tags if joiner is list else joiner.join(tags)} for x, tags in enumerate(sets)]
    data = read(tmp_path, json.dumps(records), name="data.json")
    assert pd.factorize(data.rows.labels)[0].tolist() == [0, 0, 0, 1, 2] * 4
    assert "several labels" in data.notes[0]


@pytest.mark.parametrize(("encoding", "word"), [("cp1252", "Muñoz"), ("big5", "這個商品品質很好，非常滿意")])
def test_an_encoding_that_was_guessed_is_named_and_can_be_set(tmp_path, encoding, word):
    content = table_of(name=[word, "Lee"] * 6, tier=["a", "b"] * 6).encode(encoding)
    guessed = read(tmp_path, content)
    assert "--encoding" in guessed.notes[0]
    assert guessed.rows.cells["name"].iloc[0] in guessed.notes[0]
    given = read(tmp_path, content, style=Style(encoding=encoding))
    assert (given.rows.cells["name"].iloc[0], given.notes) == (word, [])


RECORDS = json.loads(CLEAN.to_json(orient="records", date_format="iso"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("data.json", json.dumps(RECORDS, indent=2)),
        ("data.json", "\n".join(map(json.dumps, RECORDS))),
        ("data.json", json.dumps({"version": 1, "tags": [], "data": RECORDS})),
        ("data.csv.gz", gzip.compress(TEXT.encode())),
        ("data.json.xz", lzma.compress(json.dumps(RECORDS).encode())),
    ],
    ids=["list", "lines", "wrapped", "gzip", "xz"],
)
def test_json_and_compressed_files_read_alike(tmp_path, name, content):
    data = read(tmp_path, content, name=name)
    assert_clean(data)
    assert data.rows.names == list(range(2, 32))


def test_nested_records_become_columns(tmp_path):
    records = [{"data": {"x": x}, "meta": {"tier": "ab"[x % 2]}} for x in range(12)]
    pd.DataFrame(records).to_parquet(tmp_path / "data.parquet")
    (tmp_path / "data.json").write_text(json.dumps(records))
    for name in ("data.json", "data.parquet"):
        data = read_labelled(tmp_path / name, target="tier")
        assert (data.target, data.table["data.x"].tolist()) == ("meta.tier", list(range(12)))


@pytest.mark.parametrize("labels", [["neg", "pos"], ["2", "1"]])
def test_a_file_without_a_header_names_its_columns_by_number(tmp_path, labels):
    content = "".join(f"review number {n},{label}\n" for n, label in enumerate(labels * 6))
    data = read(tmp_path, content, target="2")
    assert (data.rows.names, data.rows.labels.tolist()) == (list(range(1, 13)), labels * 6)
    with pytest.raises(PathKernelError, match="no header, so its columns are named by number, from 1 to 2"):
        read(tmp_path, content, target="label")
    with pytest.raises(PathKernelError, match="The columns are 'text', 'label'"):
        read(tmp_path, "text,label\n" + content, target="2")


def test_a_folder_of_parquet_parts_is_one_table(tmp_path):
    CLEAN.to_parquet(tmp_path / "parts", partition_cols=["tier"])
    (tmp_path / "parts/_SUCCESS").touch()
    data = read_labelled(tmp_path / "parts", target="tier")
    found = zip(data.table["customer_id"], data.rows.labels, strict=True)
    assert dict(found) == CLEAN.set_index("customer_id")["tier"].to_dict()


def test_a_workbook_is_read_as_its_owner_sees_it(tmp_path):
    book = openpyxl.Workbook()
    book.active.title, book.active.sheet_state = "Old", "hidden"
    book.create_sheet("New")
    book.create_sheet("Copy")
    for sheet in book:
        for row in [["x", "tier"], *([x, f"{sheet.title} {x // 6}"] for x in range(12))]:
            sheet.append(row)
    book["New"].merge_cells("B2:B7")
    book.active = 1
    book.save(tmp_path / "data.xlsx")
    data = read_labelled(tmp_path / "data.xlsx", target="tier")
    assert data.rows.labels.tolist() == ["New 0"] * 6 + ["New 1"] * 6
    assert data.notes == ["Sheet 'New' was read, and not 'Copy'. --sheet chooses another."]
    assert read_labelled(tmp_path / "data.xlsx", target="tier", style=Style(sheet="old")).rows.labels[0] == "Old 0"
