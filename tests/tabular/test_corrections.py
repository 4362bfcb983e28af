import gzip
import json
import zipfile

import openpyxl
import pandas as pd
import pytest
from openpyxl.chart import BarChart, Reference
from openpyxl.comments import Comment
from openpyxl.formatting.rule import FormulaRule
from openpyxl.styles import Font
from openpyxl.workbook.defined_name import DefinedName
from openpyxl.worksheet.table import Table

from pathkernel.core.errors import PathKernelError
from pathkernel.tabular.cells import all_text
from pathkernel.tabular.corrections import apply
from pathkernel.tabular.decisions import read_decisions, row_fingerprints
from pathkernel.tabular.files import read_grid
from pathkernel.tabular.style import Style
from tests.sklearn.data import stripes

HEADER = "row,decision,label\n"
TEXT = "text,kind,refund\nHello,spam,-$2.25\nLunch?,ham,$1\nWIN,spam,$0\nSee you,ham,$3\n"


@pytest.fixture
def correct(tmp_path):
    """Applies typed decisions to a file's content, and gives the copy's."""

    def corrected(content, decisions, *, name="data.csv", header=HEADER, target="kind", **options):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        (tmp_path / "decisions.csv").write_text(header + decisions, "utf-8")
        apply(tmp_path / name, tmp_path / "decisions.csv", target=target, out=tmp_path / f"out-{name}", **options)
        return (tmp_path / f"out-{name}").read_bytes()

    return corrected


MESSY = (
    'sep=;\r\nA title\r\n\r\ntext; kind ;refund\r\n"two\r\nlines; ""Zoë""";  {}  ;-$2,25\r\n'
    '{}\r\n=A1;"{}";007\nshort row{}\r\nMüller;ham\r\nTotal;;9'
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_a_text_table_keeps_every_other_byte(correct, encoding):
    mark = "\ufeff" if encoding == "utf-16-be" else ""
    before = mark + MESSY.format("spam", "gone;spam;1\r\n", "ham", "")
    after = mark + MESSY.format("ham", "", "spam", ";ham")
    decisions = "4,relabel,HAM\n5,drop,\n7,Relabel,spam\n8,relabel,ham\n9,keep,ham\n"
    assert correct(before.encode(encoding), decisions) == after.encode(encoding)


def test_a_label_is_quoted_where_it_must_be(correct):
    found = correct(TEXT, '2,relabel,"odd, ""very"""\n', new_labels=True)
    assert found.decode() == TEXT.replace("Hello,spam", 'Hello,"odd, ""very"""')


def test_labels_are_read_as_the_audit_read_them(correct):
    assert correct("x,kind\n1,a; b\n2,b; a\n3,a; b\n", "3,keep,a; b\n", name="sets.csv").count(b"b; a") == 1
    grades = "x,kind\n" + "1,4\n2,5\n" * 3
    assert b"1,4.5\n" in correct(grades, "2,relabel,4.5\n", task="regression")
    versions = "x,kind\n1,1.1\n2,1.10\n3,1.2\n"
    assert b"1,1.10\n" in correct(versions, "2,relabel,1.10\n", name="versions.csv", task="classification")


def test_a_compressed_file_without_a_header_is_corrected(correct):
    found = correct(gzip.compress(b'"a\tx\nb\ty\nc\ty'), "1,relabel,y\n3,drop\n", name="data.tsv.gz", target="2")
    assert gzip.decompress(found) == b'"a\ty\nb\ty\n'


@pytest.mark.parametrize(
    ("cells", "label", "expected"),
    [
        (["1,5 kg", "2,25 kg", "7 kg"], "3.75", "3,75 kg"),
        (["$1,200.50", "-$2.25", "$3.00"], "-8", "-$8.00"),
        (["$1,618,000", "$46,380", "$900"], "$463,800", "$463,800"),
        (["$1,618,000", "$46,380", "$900"], "191560", "$191,560"),
        (["1.618.000", "46.380,5", "900"], "463.800", "463.800"),
    ],
)
def test_a_number_is_written_as_its_column_writes_numbers(correct, cells, label, expected):
    content = "x;kind\n" + "".join(f"a;{cell}\n" for cell in cells)
    assert correct(content, f'4,relabel,"{label}"\n').decode() == content.replace(cells[2], expected)


@pytest.mark.parametrize("dropped", [[2], [4], [5], [4, 5], [2, 4, 5]])
@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("data.json", lambda records: json.dumps({"about": "[x]", "rows": records}, indent=1)),
        ("data.jsonl", lambda records: "".join(json.dumps(record) + "\r\n" for record in records)),
    ],
)
def test_json_keeps_its_layout_and_types(correct, name, write, dropped):
    records = {row: {"text": 'a "kind": 0 é', "meta": {"kind": row % 2, "n": 1.50}} for row in range(2, 6)}
    decisions = "3,relabel,0\n" + "".join(f"{row},drop,\n" for row in dropped)
    found = correct(write(list(records.values())), decisions, name=name)
    records[3]["meta"]["kind"] = 0
    assert found.decode() == write([record for row, record in records.items() if row not in dropped])


def test_parquet_keeps_its_types_and_partitions(correct, tmp_path):
    kinds = pd.Categorical(["low", "high", "low"], ["low", "mid", "high"], ordered=True)
    table = pd.DataFrame({"n": pd.array([1, None, 3], "Int8"), "kind": kinds}, index=pd.Index([*"abc"], name="id"))
    table.to_parquet(tmp_path / "data.parquet")
    correct(None, "2,relabel,high\n3,drop,\n", name="data.parquet")
    table.loc["a", "kind"] = "high"
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out-data.parquet"), table.drop(index="b"))
    pd.DataFrame({"n": [1, 2, 3], "kind": [*"aab"]}).to_parquet(tmp_path / "parts", partition_cols=["kind"])
    decisions = pd.DataFrame({"row": [2], "decision": "relabel", "label": "b"})
    apply(tmp_path / "parts", decisions, target="kind", out=tmp_path / "new")
    assert sorted(pd.read_parquet(tmp_path / "new/kind=b")["n"]) == [1, 3]


def replace_in(path, part, old, new):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    assert old in parts[part]
    parts[part] = parts[part].replace(old, new)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)


@pytest.fixture
def workbook(tmp_path):
    book = openpyxl.Workbook()
    summary, sheet = book.active, book.create_sheet("My data")
    summary["A1"], summary["A2"], summary["A3"] = "=SUM('My data'!A2:A7)", "='My data'!A7", "=A1+A2"
    sheet.append(["n", "kind", "twice"])
    for row in range(2, 8):
        sheet.append([10 * row, "ab"[row % 2], f"=A{row}*2"])
    sheet["B4"].font, sheet["A7"].number_format, sheet.row_dimensions[7].height = Font(bold=True), "0.00", 33
    sheet["A2"].comment, sheet["A6"].comment = Comment("goes", ""), Comment("stays", "")
    sheet["B2"].hyperlink = "#Sheet!A1"
    sheet.add_table(Table(displayName="Rows", ref="A1:C7"))
    sheet.conditional_formatting.add("A2:A7", FormulaRule(["$A2>30"], font=Font(italic=True)))
    book.defined_names["numbers"] = DefinedName("numbers", attr_text="'My data'!$A$2:$A$7")
    chart = BarChart()
    chart.add_data(Reference(sheet, 1, 2, 1, 7))
    summary.add_chart(chart)
    path, part = tmp_path / "data.xlsx", "xl/worksheets/sheet2.xml"
    book.save(path)
    for row in range(2, 8):  # as Excel stores a formula that was filled down, with its results
        shared = '<f t="shared" ref="C2:C7" si="0">A2*2</f>' if row == 2 else '<f t="shared" si="0"/>'
        replace_in(path, part, f"<f>A{row}*2</f><v></v>".encode(), f"{shared}<v>{20 * row}</v>".encode())
    return path


def test_a_workbook_keeps_its_formats_and_its_formulas_follow_their_rows(correct, workbook):
    correct(None, "2,drop,\n5,drop,\n4,relabel,b\n6,relabel,=new\n", name="data.xlsx", new_labels=True)
    out = workbook.with_name("out-data.xlsx")
    results = pd.read_excel(out, "My data", engine="openpyxl").to_numpy().tolist()
    assert results == [[30, "b", 60], [40, "b", 80], [60, "=new", 120], [70, "b", 140]]
    book = openpyxl.load_workbook(out)
    summary, sheet = book.worksheets
    assert [cell.value for cell in sheet["C"][1:]] == ["=A2*2", "=A3*2", "=A4*2", "=A5*2"]
    assert [cell.value for cell in summary["A"]] == ["=SUM('My data'!A2:A5)", "='My data'!A5", "=A1+A2"]
    assert (sheet["B3"].font.b, sheet["A5"].number_format, sheet.row_dimensions[5].height) == (True, "0.00", 33)
    assert [cell.comment and cell.comment.text for cell in sheet["A"]] == [None, None, None, "stays", None]
    assert (sheet["B4"].data_type, sheet["B2"].hyperlink, sheet.tables["Rows"].ref) == ("s", None, "A1:C5")
    (formatting,) = sheet.conditional_formatting
    assert (formatting.sqref, formatting.rules[0].formula) == ("A2:A5", ["$A2>30"])
    assert book.defined_names["numbers"].attr_text == "'My data'!$A$2:$A$5"
    with zipfile.ZipFile(workbook) as before, zipfile.ZipFile(out) as after:
        assert before.namelist() == after.namelist()
        assert before.read("xl/styles.xml") == after.read("xl/styles.xml")
        assert b"'My data'!$A$2:$A$5" in after.read("xl/charts/chart1.xml")
        boxes = after.read("xl/drawings/commentsDrawing1.vml")
        assert (boxes.count(b"ObjectType"), boxes.count(b":Row>3<")) == (1, 1)


def test_a_change_that_would_spoil_other_cells_is_refused(correct, workbook):
    with pytest.raises(PathKernelError, match="='My data'!A7 reads a row that is to be dropped"):
        correct(None, "7,drop,\n", name="data.xlsx")
    book = openpyxl.load_workbook(workbook)
    book["My data"].merge_cells("B3:B4")
    book.save(workbook)
    with pytest.raises(PathKernelError, match=r"Row 4 .* unmerge"):
        correct(None, "3,relabel,a\n", name="data.xlsx")
    assert sorted(path.name for path in workbook.parent.iterdir()) == ["data.xlsx", "decisions.csv"]


def test_a_folder_is_copied_with_files_moved_and_left_out(tmp_path):
    photos = tmp_path / "photos"
    for number, (image, label) in enumerate(zip(*stripes(6), strict=True)):
        (photos / "train" / label).mkdir(parents=True, exist_ok=True)
        image.save(photos / "train" / label / f"{number // 2}.png")
    (photos / "LICENSE.pdf").write_text("free")
    rows = ["/once/elsewhere/train/across/0.png", "photos\\train\\down\\1.png"]
    apply(photos, pd.DataFrame({"decision": ["relabel", "drop"], "label": "Down"}, index=rows), out=tmp_path / "new")

    def contents(folder):
        return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*.*")}

    expected = contents(photos)
    expected["train/down/0-2.png"] = expected.pop("train/across/0.png")
    del expected["train/down/1.png"]
    assert contents(tmp_path / "new") == expected
    escape = pd.DataFrame({"decision": ["relabel"], "label": "../up"}, index=rows[:1])
    with pytest.raises(PathKernelError, match="cannot be the name of a class's folder"):
        apply(photos, escape, out=tmp_path / "other", new_labels=True)
    with pytest.raises(PathKernelError, match="would become part of the data"):
        apply(photos, escape, out=photos / "new")


def test_fingerprints_tie_decisions_to_the_rows_that_were_reviewed(correct, tmp_path):
    (tmp_path / "data.csv").write_text(TEXT)
    marks = row_fingerprints(all_text(read_grid(tmp_path / "data.csv", ["kind"], Style()).cells), "kind")
    options = {"decisions": f"3,drop,,{marks[1]}\n5,keep,,\n", "header": "row,decision,label,fingerprint\n"}
    with pytest.raises(PathKernelError, match=r"made for other data .* row 3 is not what was reviewed"):
        correct(TEXT.replace("Hello,spam,-$2.25\n", "") + "Bye,ham,$1\n", **options)
    with pytest.raises(PathKernelError, match="the same --target"):
        correct(TEXT, target="text", **options)
    assert b"Lunch" not in correct(TEXT.replace("WIN", "WIN!"), **options)


def test_labels_that_were_corrected_in_an_audits_table_are_applied(correct):
    header = "row,label,suggested,score,flagged,text,kind,refund\n"
    lines = "4,spam,spam,0,False,WIN,spam,$0\n2,ham,ham,9,True,Hello,spam,'-$2.25\n"
    with pytest.raises(PathKernelError, match="row 4 holds other values"):
        correct(TEXT.replace("WIN,spam,$0", "FREE,spam,$9"), lines, header=header)
    with pytest.raises(PathKernelError, match="If that is a correction, write it under 'label'"):
        correct(TEXT, lines.replace("WIN,spam", "WIN,ham"), header=header)
    assert correct(TEXT, lines, header=header).decode() == TEXT.replace("Hello,spam", "Hello,ham")


def test_decisions_are_read_as_a_spreadsheet_saves_them(tmp_path):
    content = (
        "My review\r\n Row ;Decision;LABEL;note\r\n7.0; Relabel ;'=ham;\r\n;;;\r\n9;;;later\r\n12;DROP\r\n12;drop\r\n"
    )
    (tmp_path / "decisions.csv").write_bytes(content.encode("utf-16"))
    found = read_decisions(tmp_path / "decisions.csv")[["decision", "label"]]
    assert found.to_dict("index") == {
        7: {"decision": "relabel", "label": "=ham"},
        12: {"decision": "drop", "label": ""},
    }


@pytest.mark.parametrize(
    ("decisions", "options", "message"),
    [
        ("1,drop,", {}, r"no data in row 1 \(its rows are 2 to 5"),
        ("2,drop,\ncats/1.png,drop,", {}, "no data in row cats/1.png"),
        ("2,delete,", {}, "Write keep, relabel or drop"),
        ("2,relabel,", {}, "gives no label"),
        ("2,,spam", {}, "change nothing"),
        ("2,relabel,5 kg", {"target": "refund"}, "the labels are numbers"),
        (",drop,", {}, "has no row"),
        ("2,relabel,hamm", {}, r"Did you mean 'ham'\? If it is a new class, pass --new-labels"),
        ("2,keep,ham", {}, "is keep, but its label is 'spam'"),
        ("2,keep,\n2,drop,", {}, "two different decisions"),
        ("2,drop\n3,drop\n4,drop\n5,drop", {}, "drop every row"),
        ("2,relabel,lots", {"target": "refund"}, "the labels are numbers"),
        ("2,drop,", {"header": "a,b,c\n"}, "first line must be row,decision,label"),
        ("2,drop,", {"target": None}, "--target"),
        ("2,relabel,猫", {"encoding": "cp1252", "new_labels": True}, "cannot hold '猫'"),
    ],
)
def test_bad_decisions_name_their_cause_and_write_nothing(correct, tmp_path, decisions, options, message):
    with pytest.raises(PathKernelError, match=message):
        correct(TEXT, decisions, **options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.csv", "decisions.csv"]


def test_nothing_is_overwritten_or_written_under_another_formats_name(correct, tmp_path):
    correct(TEXT, "2,drop,")
    for name, message in {"data.csv": "exists", "out-data.csv": "exists", "new.xlsx": "format of data.csv"}.items():
        with pytest.raises(PathKernelError, match=message):
            apply(tmp_path / "data.csv", tmp_path / "decisions.csv", target="kind", out=tmp_path / name)
    assert (tmp_path / "data.csv").read_text() == TEXT
