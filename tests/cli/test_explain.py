import numpy as np
import pandas as pd
import pytest
import torch

from pathkernel.cli import explain
from pathkernel.sklearn import PathKernelClassifier
from pathkernel.sklearn.reasons import find_reasons
from tests.cli.conftest import run
from tests.report.conftest import boxes, click, texts
from tests.sklearn.data import customers, reviews


def test_every_reason_holds_when_really_retrained(fitted, tmp_path, browse):
    arguments = ["explain", fitted / "model", fitted / "new.csv", "--rows", 3, "--top", 3]
    (answer,) = run(*arguments, "--out", tmp_path / "why", "--json").json["explanations"]
    model = PathKernelClassifier.load(fitted / "model")
    query, rows = model.queries(customers(40, seed=1)[1:2]), [reason["row"] for reason in answer["reasons"]]

    def without(rows):
        return model.output(model.run_.retrain(drop=[row - 2 for row in rows]), query).item()

    alone, together = [without([row]) for row in rows], without(rows)
    assert rows == answer["dropping"]["rows"] != []
    assert [reason["without"] for reason in answer["reasons"]] == pytest.approx(alone, rel=1e-4)
    assert alone == sorted(alone)
    assert max(*alone, together) < without([])
    assert answer["dropping"]["after"] == pytest.approx(together, rel=1e-4)
    assert not set(rows) & {entry["row"] for entry in answer["against"]}
    page = browse(tmp_path / "why/report.html", 390)
    (opening,) = texts(page, "header .finding")
    assert opening.startswith(f"The model predicts that the tier of row 3 is {answer['prediction']}, with a probab")
    assert f"Its given label is the same. The main reason{'s are' if rows[1:] else ' is'} row {rows[0]}" in opening
    assert texts(page, "h1") == ["The predicted tier for row 3 of new.csv"]
    assert texts(page, ".reasons .id") == list(map(str, rows))
    shown = [float(text.removeprefix("over ").removesuffix("%")) for text in texts(page, ".reasons .score")]
    assert shown == pytest.approx((100 * torch.tensor(alone).sigmoid()).tolist(), abs=0.051)
    assert all(box["right"] <= 390 for box in boxes(page, ".reasons :is(.score, .label)"))
    assert "og-odds" not in texts(page, "body")[0]
    click(page, ".account summary")
    assert "Log-odds restate a probability" in texts(page, ".account")[0]


def test_a_mislabelled_reason_is_found_and_marked(tmp_path, monkeypatch, browse):
    words, moods = reviews(80)
    table = pd.DataFrame({"text": [*words, "awful dreadful useless zebra"], "mood": [*moods, "happy"]})
    table.to_csv(tmp_path / "train.csv", index=False)
    (tmp_path / "new.csv").write_text("text\nawful dreadful useless zebra\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(explain, "MOST_CHECKED_SINGLY", 0)
    run("fit", "train.csv", "--target", "mood", "--out", "model")
    facts = run("explain", "model", "new.csv", "--top", 2, "--out", "why", "--json").json
    (answer,) = facts["explanations"]
    strongest = answer["for" if answer["prediction"] == "happy" else "against"][0]
    assert (strongest["row"], strongest["doubtful"]) == (82, True)
    assert "checked together" in facts["notes"][0]
    page = browse(tmp_path / "why/report.html")
    assert "trained on this very example, as row 82, labelled happy, which may be wrong" in texts(page, ".finding")[0]
    click(page, ".account summary")
    assert texts(page, ".account .doubt + .id") == ["82"]
    assert texts(page, ".reasons .score") == []


def test_reasons_for_a_number_are_in_its_own_units(tmp_path, monkeypatch):
    x = np.random.default_rng(0).uniform(-1, 1, 60)
    pd.DataFrame({"x": x, "y": 1000 + 50 * x}).to_csv(tmp_path / "train.csv", index=False)
    (tmp_path / "new.csv").write_text("x\n-0.9\n")
    monkeypatch.chdir(tmp_path)
    run("fit", "train.csv", "--target", "y", "--out", "model")
    (answer,) = run("explain", "model", "new.csv", "--top", 2, "--json").json["explanations"]
    assert answer["dropping"]["before"] == pytest.approx(answer["prediction"], abs=0.01)
    assert answer["prediction"] < answer["dropping"]["after"] < 1000


def test_reasons_that_do_not_hold_together_are_cut_back():
    outputs = {(): 5, (0,): 4, (1,): 3, (1, 0): 6}
    found = find_reasons(np.array([2, 1]), lambda rows: outputs[tuple(rows)], 1, top=2, singly=True)
    assert (found.rows, found.after, found.tried) == ([1], 3, 2)
