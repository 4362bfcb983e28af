import csv
import dataclasses

import numpy as np
import pytest
from PIL import Image

from pathkernel.core.errors import PathKernelError
from pathkernel.report import Doubts, Finding, Source, View, write_audit
from tests.report.conftest import boxes, click, download, press, texts, wait_for
from tests.report.test_scores import MARKUP

ENTER, ESCAPE = "\ue007", "\ue00c"
SIZE = 120
DOUBTS = Doubts(
    ids=np.arange(SIZE),
    scores=np.arange(SIZE) - 100.0,
    flagged=np.arange(SIZE) >= 110,
    labels=["even", "odd"] * (SIZE // 2),
    suggested=["odd"] * SIZE,
    evidence=[[] if j < 110 else [j - 100, 3] for j in range(SIZE)],
)
TEXTS = [f"Text number {j}." for j in range(SIZE)]
TEXTS[20:23] = ["A small Café for Weiß", "café, small", "word " * 300 + "needle"]
SOURCE = Source(
    columns=["ticket", "body", "label"],
    cells=[[f"T-{9000 + j}", TEXTS[j], DOUBTS.labels[j]] for j in range(SIZE)],
    texts=["body"],
    target="label",
    fingerprints=[f"x{j}" for j in range(SIZE)],
    command="pathkernel apply data.csv",
)


@pytest.fixture
def page(tmp_path, browse):
    def open_page(doubts=DOUBTS, show=lambda j: View(texts=(TEXTS[j],)), width=1280, **options):
        return browse(write_audit(tmp_path / "audit.html", doubts, show, **options), width)

    return open_page


def lines_of(file):
    with file.open(encoding="utf-8-sig", newline="") as lines:
        return list(csv.reader(lines))


def listed(page):
    return page.execute_script("return [...document.querySelectorAll('.row > .id')].map(cell => +cell.textContent)")


def decided(page):
    return texts(page, ".controls [aria-pressed=true]")


def current(page):
    return page.execute_script("return +document.activeElement.closest('.row').querySelector('.id').textContent")


def choose(page, value):
    page.find_element("css selector", f"option[value='{value}']").click()


def test_the_most_doubtful_come_first_a_page_at_a_time(page):
    shown = page()
    assert texts(shown, ".finding")[0].startswith("10 of 120 labels (8.3%) look wrong.")
    assert listed(shown) == list(range(119, 69, -1))
    assert len(texts(shown, ".flag")) == 10
    click(shown, "#next")
    assert listed(shown) == list(range(69, 19, -1))


def test_the_page_says_what_the_number_beside_a_row_means(page):
    assert "It is not a probability" in texts(page(), "#meaning")[0]
    shown = page(dataclasses.replace(DOUBTS, probability=[*np.arange(119) / 119, np.nan]))
    assert texts(shown, "#meaning")[0].startswith("Chance wrong is how likely")
    assert texts(shown, ".score b")[:3] == ["cannot judge", "over 99%", "98%"]


def test_columns_sort_as_numbers_and_ties_keep_the_most_doubtful_first(page):
    shown = page()
    click(shown, "[data-sort=ids] button")
    assert listed(shown) == list(range(50))
    for first in (118, 119):
        click(shown, "[data-sort=labels] button")
        assert listed(shown)[:3] == [first, first - 2, first - 4]


def test_filters_combine_and_say_what_they_hide(page):
    shown = page()
    choose(shown, "flagged")
    choose(shown, "even")
    assert listed(shown) == [118, 116, 114, 112, 110]
    press(shown, "/NUMBER 15")
    assert texts(shown, "#status") == ["No example matches"]
    click(shown, "#hidden-matches")
    assert listed(shown) == [15]


def test_search_finds_ids_row_numbers_phrases_accents_and_late_words(page):
    shown = page(source=SOURCE)
    expected = {
        "t-9007": [7],
        "row 11": [11],
        "#1": [1],
        "11": [11],
        "needle": [22],
        "weiss": [20],
        '"small cafe"': [20],
    }
    for query, rows in (expected | {"cafe": [21, 20], "small CAFÉ": [20, 21]}).items():
        shown.execute_script("byId('search').value = arguments[0]; byId('search').oninput()", query)
        assert listed(shown) == rows, query


def test_enter_and_escape_leave_the_search_and_j_goes_on_from_the_rows_in_view(page):
    shown = page()
    press(shown, f"/number{ENTER}j")
    assert current(shown) == 118
    press(shown, f"/{ESCAPE}")
    assert shown.find_element("id", "search").get_attribute("value") == "number"
    shown.execute_script("document.querySelectorAll('.row')[30].scrollIntoView()")
    press(shown, "3")
    assert (current(shown), decided(shown)) == (89, [])
    press(shown, "j")
    assert current(shown) == 88


def test_the_first_evidence_shows_and_the_rest_opens(page):
    shown = page()
    assert texts(shown, ".row:first-child .words") == ["Text number 19.", ""]
    click(shown, ".opener")
    assert texts(shown, ".row:first-child .words") == ["Text number 19.", "Text number 3."]


def test_a_findings_rows_are_tagged_and_listed_group_by_group(page):
    copies = Finding("Copies", "Some rows repeat.", [[5, 90], [60, 7]], tag="copy", table=[["class"], [MARKUP]])
    shown = page(findings=[Finding("Predictability", "Good."), copies])
    assert texts(shown, ".summary td") == [MARKUP]
    click(shown, "[data-finding]")
    assert listed(shown) == [5, 90, 60, 7]
    assert texts(shown, ".tag") == ["copy"] * 4
    assert texts(shown, ".evidence .name") == ["id 90", "id 5", "id 7", "id 60"]


def test_thinning_duplicates_keeps_the_least_doubtful_and_leaves_conflicts_to_a_person(page):
    shown = page(findings=[Finding("Copies", "", [[90, 6], [61, 8], [31, 10]])])
    click(shown, "[data-finding]")
    click(shown, ".row:last-child .keep")
    choose(shown, "thin")
    assert (texts(shown, "[data-decision=keep] .id"), texts(shown, "[data-decision=drop] .id")) == (
        ["6", "10"],
        ["90", "31"],
    )
    assert "2 are left to you, as their labels conflict" in texts(shown, "#message")[0]


def test_equal_scores_are_not_shown_as_a_ranking(page):
    shown = page(Doubts([3, 4], [0, 0], [False, False], labels=[2117000.0, 0.5]), classes=[])
    assert "not ranked" in texts(shown, "#meaning")[0]
    assert (texts(shown, ".score"), texts(shown, "figure")) == (["", ""], [])
    assert texts(shown, ".given") == ["2\u202f117\u202f000", "0.5"]


def test_keys_decide_rows_and_undo_goes_back(page):
    shown = page()
    press(shown, f"j1234new{ENTER}4ev{ENTER}")
    assert decided(shown) == ["Keep", "Relabel as odd", "Drop", "Relabel as new", "Relabel as even"]
    assert texts(shown, "#tally") == ["5 of 10 flagged reviewed: 1 kept, 3 relabelled, 1 dropped"]
    press(shown, "uu")
    assert (len(decided(shown)), current(shown)) == (3, 116)


def test_decisions_and_filters_outlive_the_tab_but_belong_to_their_data(page):
    shown = page()
    choose(shown, "flagged")
    click(shown, ".row:nth-child(2) .drop")
    shown.get("about:blank")
    shown = page(dataclasses.replace(DOUBTS, scores=-DOUBTS.scores))
    assert (listed(shown), texts(shown, "[data-decision=drop] .id")) == (list(range(110, 120)), ["118"])
    assert decided(page(show=lambda j: View(texts=("Other data",)))) == []


def test_deciding_all_touches_only_what_is_listed_and_undecided(page):
    shown = page()
    click(shown, ".row:nth-child(2) .keep")
    choose(shown, "flagged")
    shown.find_element("css selector", "#bulk [value=relabel]").click()
    assert texts(shown, "[data-decision=relabel] .id") == ["116", "114", "112", "110"]
    click(shown, "#undo")
    assert decided(shown) == ["Keep"]


def test_decisions_are_saved_with_the_rows_own_columns_and_load_again(page, tmp_path):
    def load(content):
        (tmp_path / "typed.csv").write_bytes(content)
        shown.execute_script("say('')")
        shown.find_element("id", "file").send_keys(str(tmp_path / "typed.csv"))
        wait_for(lambda: texts(shown, "#message") != [""])
        return texts(shown, "#message")[0]

    shown = page(source=SOURCE)
    press(shown, "j32")
    saved = download(shown, "#save", tmp_path / "decisions.csv")
    assert lines_of(saved) == [
        ["row", "decision", "label", "fingerprint", "ticket", "body", "label (original)"],
        ["118", "relabel", "odd", "x118", "T-9118", "Text number 118.", "even"],
        ["119", "drop", "", "x119", "T-9119", "Text number 119.", "odd"],
    ]
    assert texts(shown, "code") == [SOURCE.command]
    press(shown, "uu")
    assert "made for other data" in load(saved.read_bytes().replace(b"x119", b"x0"))
    assert decided(shown) == []
    assert load(saved.read_bytes()) == "Loaded 2 decisions from typed.csv."
    load('\ufeffRow;Decision;Label\r\n117; Relabel;"EVEN"\r\n;;\r\n116;keep'.encode())
    assert decided(shown) == ["Drop", "Relabel as odd", "Relabel as even", "Keep"]


def test_the_export_holds_the_listed_rows_and_no_others(page, tmp_path):
    shown = page(source=SOURCE)
    press(shown, "j3/#118")
    assert lines_of(download(shown, "#export", tmp_path / "labels-to-check.csv")) == [
        ["id", "label", "suggested", "score", "flagged", "evidence", "reviewed", "ticket", "body", "label (original)"],
        ["118", "even", "odd", "18", "true", "18, 3", "", "T-9118", "Text number 118.", "even"],
    ]


def test_users_text_stays_text_on_the_page_and_in_the_export(page, tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t1", "＝1"]
    harmless = ["-1.5", 'a "quoted",\nƙalma', MARKUP]
    names = formulas + harmless
    doubts = Doubts(names, -np.arange(len(names)), [True] * len(names), labels=names, suggested=names[::-1])
    shown = page(doubts, lambda _: View((), (MARKUP,), {MARKUP: MARKUP}), finding=MARKUP, classes=names)
    click(shown, ".other")
    assert set(texts(shown, ".text, dd, dt, .finding")) == {MARKUP}
    assert shown.execute_script("return document.images.length") == 0
    press(shown, ESCAPE)
    expected = [f"'{formula}" for formula in formulas] + harmless
    _, *lines = lines_of(download(shown, "#export", tmp_path / "labels-to-check.csv"))
    assert [line[:2] for line in lines] == [[name] * 2 for name in expected]


def test_on_a_phone_all_parts_of_a_row_show_together(page):
    labels = ["a label that goes on and on " * 4, "שלום עולם"] * (SIZE // 2)
    shown = page(dataclasses.replace(DOUBTS, labels=labels, suggested=labels[::-1]), width=390, source=SOURCE)
    parts = boxes(shown, ".row:first-child :is(.text, td > .label, .evidence, .score, .controls)")
    assert len(parts) == 6
    assert all(part["width"] > 40 and part["left"] >= 0 and part["right"] <= 390 for part in parts)
    assert max(part["bottom"] for part in parts) - min(part["top"] for part in parts) < 600
    assert shown.execute_script("return document.documentElement.scrollWidth") <= 390


def test_printing_keeps_the_headings_and_the_decisions(page):
    shown = page()
    press(shown, "j3")
    shown.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": "print"})
    assert texts(shown, "#listing th") == ["Id", "Example", "Label", "Suggested", "Score", "Decision"]
    assert texts(shown, ".row:first-child .decision") == ["Drop"]


def test_each_of_fifty_thousand_rows_gets_its_own_picture(page, tmp_path):
    greys = np.random.default_rng(0).integers(0, 256, 50_000)
    pictures = [View(images=(Image.new("L", (16, 16), grey),)) for grey in range(256)]
    ids = np.arange(len(greys))
    shown = page(Doubts(ids, ids, ids > 49_000, evidence=[[j // 2] for j in ids]), lambda j: pictures[greys[j]])
    shown.find_element("id", "page").send_keys("\b700\n")
    assert listed(shown) == list(range(15_049, 14_999, -1))
    drawn = shown.execute_script("""return Promise.all(sheets).then(() =>
        [...document.querySelectorAll("canvas")].map(it => it.getContext("2d").getImageData(8, 8, 1, 1).data[0]))""")
    np.testing.assert_allclose(drawn, [greys[seen] for j in listed(shown) for seen in (j, j // 2)], atol=6)
    assert shown.execute_script("return document.querySelectorAll('*').length") < 3000
    assert (tmp_path / "audit.html").stat().st_size < 5e6


def test_columns_without_content_are_left_out(page):
    shown = page(Doubts([7], [0.0], [False]), lambda _: View(label="own"))
    assert texts(shown, ".finding")[0].startswith("No label stands out")
    assert texts(shown, ".row td")[:5] == ["7", "", "own", "", "0.00"]


@pytest.mark.parametrize("doubts", [Doubts([], [], []), Doubts([1], [1, 2], [0, 0]), Doubts([1], [np.nan], [0])])
def test_a_malformed_audit_is_refused_and_writes_nothing(tmp_path, doubts):
    with pytest.raises(PathKernelError, match="An audit report needs"):
        write_audit(tmp_path / "audit.html", doubts, lambda _: View())
    assert not list(tmp_path.iterdir())
