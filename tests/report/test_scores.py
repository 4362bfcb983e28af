import numpy as np
import pytest
from PIL import Image

from pathkernel.core.errors import PathKernelError
from pathkernel.report import Check, Query, Tokens, View, Waterfall, rank, write_scores
from tests.report.conftest import boxes, texts

MARKUP = '</script><img src=x onerror="document.title=1"> & {{ 7 * 7 }}'
SCORES = np.array([0.5, -2.0, 3.0, 0.0, -0.25])
IDS = ["a", "b", "c", "d", "e"]
VIEWS = {
    "gallery": lambda j: View(images=(Image.new("L", (8, 8), 50 * j),), label=f"class {j}"),
    "list": lambda j: View(texts=(f"text {j}",), label=f"class {j}"),
    "rows": lambda j: View(values={"age": str(j), "city": "Kano"}, label=f"class {j}"),
}


def query(form="list", kinds=("contributions",), **extras):
    rankings = [rank(kind, SCORES, IDS, VIEWS[form], over_time=lambda j: [SCORES[j], 0]) for kind in kinds]
    return Query(VIEWS[form](2), rankings, **extras)


@pytest.fixture
def page(tmp_path, browse):
    return lambda *queries, **options: browse(write_scores(tmp_path / "page.html", queries, examples=5, **options))


@pytest.mark.parametrize("form", VIEWS)
def test_examples_are_listed_for_then_against_strongest_first(page, form):
    shown = page(query(form))
    assert texts(shown, f".{form} .entry .id") == ["c", "a", "b", "e"]
    assert texts(shown, ".entry .score") == ["+3.00", "+0.500", "−2.00", "−0.250"]
    assert len(boxes(shown, ".entry .spark")) == 4
    decoded = shown.execute_script("return [...document.images].map(image => image.naturalWidth)")
    assert decoded == [8] * 5 * (form == "gallery")


def test_only_effects_speak_of_what_would_happen(page):
    (account,) = texts(page(query(waterfall=Waterfall(-2, 3.5, -2.25))), "header .finding")
    assert account == (
        "Training took the output from −2.00 to −0.750. Example c (labelled class 2) pushed it up the most (+3.00); "
        "example b (labelled class 1) pushed it down the most (−2.00)."
    )
    (what_if,) = texts(page(query(kinds=["effects"])), "header .finding")
    assert what_if.startswith("Without example c (labelled class 2), the output would be about 3.00 lower;")


def test_one_query_holds_several_lists(page):
    shown = page(query(kinds=["contributions", "similarity", "effects"]))
    assert texts(shown, "h3") == ["What happened in training", "Most similar", "What dropping an example would do"]


def test_the_waterfall_is_legible_when_for_and_against_dwarf_their_sum(page):
    shown = page(query(waterfall=Waterfall(initial=1, supporting=402, opposing=-400, regularization=1, residual=1e-9)))
    initial, examples, decay, _, prediction, supporting, opposing, _ = boxes(shown, ".bars rect")
    unit = prediction["width"] / 4
    assert unit > 40
    assert [initial["width"], examples["width"], decay["width"]] == pytest.approx([unit, 2 * unit, unit], abs=0.5)
    assert [examples["left"], decay["right"]] == pytest.approx([initial["right"], prediction["right"]], abs=0.5)
    assert opposing["width"] / supporting["width"] == pytest.approx(400 / 402, abs=0.002)
    assert "401 times their sum" in texts(shown, "figcaption")[0]


def test_many_layers_are_folded_without_losing_their_sum(page):
    values = texts(page(query(by_layer={f"layer {index}": index for index in range(1, 21)})), ".bars b")
    assert (len(values), sum(map(float, values))) == (8, 210)


def test_exact_predictions_lie_on_the_diagonal(page):
    shown = page(check=Check([1.0, -2.0, 0.5], [1.0, -2.0, 0.5], ["top", "top", "random"]))
    (diagonal,) = boxes(shown, ".square .link")
    points = boxes(shown, ".square circle")
    across = [(point["x"] + point["width"] / 2 - diagonal["left"]) / diagonal["width"] for point in points]
    up = [(diagonal["bottom"] - point["y"] - point["height"] / 2) / diagonal["height"] for point in points]
    assert up == pytest.approx(across, abs=0.01)
    assert across[1] < across[2] < across[0]
    assert "in 3 of 3 cases. The correlation is 1.00" in texts(shown, ".finding")[0]


def test_tokens_keep_their_spacing_and_take_their_sign(page):
    shown = page(Query(View(texts=(Tokens(["un", "happy", " end"], [-2.0, 1.0, 0.0]),)), []))
    assert texts(shown, ".text") == ["unhappy end"]
    assert (texts(shown, "mark.down"), texts(shown, "mark.up")) == (["un"], ["happy"])


@pytest.mark.parametrize("seen", [View((), (MARKUP, Tokens([MARKUP], [1])), {}, MARKUP), View(values={MARKUP: MARKUP})])
def test_users_text_stays_text(page, seen):
    ranking = rank("effects", [1.0], [MARKUP], lambda _: seen, note=MARKUP)
    hostile = Query(seen, [ranking], name=MARKUP, summary=MARKUP, by_layer={MARKUP: 1.0})
    shown = page(hostile, hostile, title=MARKUP, output=MARKUP, notes=[MARKUP], check=Check([1], [1], [MARKUP]))
    assert shown.title == MARKUP
    assert shown.execute_script("return [document.images.length, document.scripts.length]") == [0, 1]
    assert set(texts(shown, ".text, dd, .id, .note, .legend li")) == {MARKUP}


def test_scores_that_are_all_zero_still_make_a_page(page):
    nothing = rank("contributions", np.zeros(5), IDS, VIEWS["list"])
    shown = page(Query(View(), [nothing], waterfall=Waterfall(0, 0, 0), by_layer={"a": 0}, over_time=np.zeros(4)))
    assert "No training example moved it." in texts(shown, ".finding")[0]


def test_keys_move_between_queries(page):
    shown = page(query(), query(), query())
    for key, expected in [("j", "query-0"), ("j", "query-1"), ("j", "query-2"), ("k", "query-1")]:
        shown.switch_to.active_element.send_keys(key)
        assert shown.switch_to.active_element.get_attribute("id") == expected


@pytest.mark.parametrize("system", ["light", "dark"])
def test_the_page_follows_the_system_theme_until_switched(page, system):
    def is_dark():
        return (
            int(shown.find_element("tag name", "body").value_of_css_property("background-color")[5:].split(",")[0]) < 99
        )

    shown = page(query())
    shown.execute_cdp_cmd(
        "Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": system}]}
    )
    assert is_dark() == (system == "dark")
    shown.find_element("id", "theme").send_keys(" ")
    assert is_dark() != (system == "dark")


def test_right_to_left_and_long_labels_do_not_garble_a_sentence(page):
    views = [View(label="שלום עולם"), View(label="long " * 99)]
    shown = page(Query(View(), [rank("effects", [1.0, -1.0], [7, 8], views.__getitem__)]))
    assert texts(shown, "header .finding bdi") == ["שלום עולם"]
    assert len(texts(shown, "header .finding")[0]) < 220


def test_bad_scores_are_refused(tmp_path):
    with pytest.raises(PathKernelError, match="finite score"):
        rank("effects", [np.nan], ["a"], VIEWS["list"])
    with pytest.raises(PathKernelError, match="nothing to report"):
        write_scores(tmp_path / "page.html", [], examples=5)
