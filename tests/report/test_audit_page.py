import csv
import time

import numpy as np
import pytest
from PIL import Image

from pathkernel.core.errors import PathKernelError
from pathkernel.report import Doubts, View, write_audit
from tests.report.test_scores import MARKUP, texts

SIZE = 120
DOUBTS = Doubts(
    ids=np.arange(SIZE),
    scores=np.arange(SIZE) - 100.0,
    flagged=np.arange(SIZE) >= 110,
    labels=["even", "odd"] * (SIZE // 2),
    suggested=["odd"] * SIZE,
    evidence=[[] if j < 110 else [j - 100, 3] for j in range(SIZE)],
)


@pytest.fixture
def page(tmp_path, browse):
    def open_page(doubts=DOUBTS, show=lambda j: View(texts=(f"Text number {j}.",))):
        return browse(write_audit(tmp_path / "audit.html", doubts, show))

    return open_page


@pytest.fixture
def export(tmp_path, chromium):
    def rows():
        chromium.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(tmp_path)})
        chromium.find_element("id", "export").send_keys(" ")
        file, deadline = tmp_path / "labels-to-check.csv", time.monotonic() + 30
        while not (file.exists() and file.stat().st_size) and time.monotonic() < deadline:
            time.sleep(0.02)
        with file.open(encoding="utf-8-sig", newline="") as lines:
            return list(csv.reader(lines))

    return rows


def listed(page):
    return page.execute_script("return [...document.querySelectorAll('.row > .id')].map(cell => +cell.textContent)")


def press(page, *keys):
    for key in keys:
        page.switch_to.active_element.send_keys(key)


def test_the_most_doubtful_come_first_a_page_at_a_time(page):
    shown = page()
    assert texts(shown, ".finding")[0].startswith("10 of 120 labels (8.3%) look wrong.")
    assert listed(shown) == list(range(119, 69, -1))
    assert len(texts(shown, ".flag")) == 10
    shown.find_element("id", "next").click()
    assert listed(shown) == list(range(69, 19, -1))


def test_columns_sort_as_numbers_and_ties_keep_the_most_doubtful_first(page):
    shown = page()
    shown.find_element("css selector", "[data-sort=ids] button").send_keys(" ")
    assert listed(shown) == list(range(50))
    for first in (118, 119):
        shown.find_element("css selector", "[data-sort=labels] button").send_keys(" ")
        assert listed(shown)[:3] == [first, first - 2, first - 4]


def test_filters_combine(page):
    shown = page()
    shown.find_element("css selector", "option[value=flagged]").click()
    shown.find_element("css selector", "option[value=even]").click()
    assert listed(shown) == [118, 116, 114, 112, 110]
    shown.find_element("id", "search").send_keys("NUMBER 114")
    assert listed(shown) == [114]
    press(shown, "j")
    assert texts(shown, "#status") == ["No example matches"]


def test_evidence_opens_below_its_row(page):
    shown = page()
    shown.find_element("css selector", ".opener").send_keys(" ")
    assert texts(shown, ".evidence .text") == ["Text number 19.", "Text number 3."]
    press(shown, " ")
    assert texts(shown, ".evidence") == []


def test_rows_ticked_by_keyboard_survive_a_filter_and_are_exported(page, export):
    shown = page()
    press(shown, "j", "j", " ", "/", "number 7.")
    shown.find_element("id", "tick-all").send_keys(" ")
    header, *rows = export()
    assert header == ["id", "label", "suggested", "score", "flagged", "evidence"]
    assert rows[0] == ["118", "even", "odd", "18", "true", "18, 3"]
    assert [int(row[0]) for row in rows[1:]] == list(range(117, 0, -10))


def test_users_text_stays_text_on_the_page_and_in_the_export(page, export):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t1"]
    harmless = ["-1.5", 'a "quoted",\nƙalma', MARKUP]
    names = formulas + harmless
    doubts = Doubts(names, -np.arange(len(names)), [True] * len(names), labels=names, suggested=names)
    shown = page(doubts, lambda _: View((), (MARKUP,), {MARKUP: MARKUP}))
    assert set(texts(shown, ".text, dd, dt")) == {MARKUP}
    assert shown.execute_script("return document.images.length") == 0
    expected = [f"'{formula}" for formula in formulas] + harmless
    assert [row[:3] for row in export()[1:]] == [[name] * 3 for name in expected]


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
    assert shown.execute_script("return document.querySelectorAll('*').length") < 2000
    assert (tmp_path / "audit.html").stat().st_size < 5e6


def test_columns_without_content_are_left_out(page):
    shown = page(Doubts([7], [0.0], [False]), lambda _: View(label="own"))
    assert texts(shown, ".finding")[0].startswith("No label stands out")
    assert texts(shown, ".row td") == ["", "7", "", "own", "0.00"]


@pytest.mark.parametrize("doubts", [Doubts([], [], []), Doubts([1], [1, 2], [0, 0]), Doubts([1], [np.nan], [0])])
def test_a_malformed_audit_is_refused_and_writes_nothing(tmp_path, doubts):
    with pytest.raises(PathKernelError, match="An audit report needs"):
        write_audit(tmp_path / "audit.html", doubts, lambda _: View())
    assert not list(tmp_path.iterdir())
