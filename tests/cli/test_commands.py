import csv
import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from pathkernel.sklearn import PathKernelClassifier
from tests.cli.conftest import run
from tests.sklearn.data import customers, reviews, stripes


def test_help_answers_without_the_heavy_libraries():
    traced = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "pathkernel.cli", "audit", "--help"],
        capture_output=True,
        text=True,
        check=True,
        env=os.environ | {"TERM": "dumb"},
    )
    imported = {line.rpartition("|")[2].strip() for line in traced.stderr.splitlines()}
    assert "--target" in traced.stdout
    assert "typer" in imported
    assert not imported & {"torch", "pandas", "sklearn"}


def test_the_demo_adds_up_finds_its_wrong_labels_and_overwrites_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("pathkernel-demo").mkdir()
    Path("pathkernel-demo/report.html").write_text("from before")
    facts = run("demo", "--json").json
    assert facts["largest_relative_residual"] < 1e-5
    assert facts["found"] >= 0.9 * facts["planted"]
    assert facts["found"] >= 0.6 * facts["flagged"]
    assert Path("pathkernel-demo/report.html").read_text() == "from before"
    assert "data:image" in Path(facts["report"]).read_text("utf-8")
    described = run("info", "pathkernel-demo-2/run", "--json").json
    assert (described["run"]["examples"], described["run"]["steps"], described["model"]) == (1500, 240, None)


def test_audit_finds_wrong_labels_under_their_spreadsheet_rows(tmp_path):
    table, wrong = customers(1000), list(range(5, 1000, 20))
    truth = table["tier"][wrong]
    table.loc[wrong, "tier"] = [{"gold": "silver", "silver": "gold"}[tier] for tier in truth]
    (tmp_path / "data.csv").write_text("Customers\n" + table.to_csv(index=False, sep=";", decimal=","), "cp1252")
    printed = run("audit", tmp_path / "data.csv", "--target", "tier", "--out", tmp_path / "out").out
    assert "Classification of 'tier'" in printed
    assert "identifiers (--keep uses one): customer_id" in printed
    found = pd.read_csv(tmp_path / "out/audit.csv")
    assert list(found) == ["row", "label", "suggested", "score", "flagged", "probability", "issue", *table]
    assert found["customer_id"].tolist() == table["customer_id"][found["row"] - 3].tolist()
    assert found["city"].tolist() == table["city"][found["row"] - 3].tolist()
    assert (found["row"][:50] - 3).isin(wrong).sum() >= 45
    assert 35 <= found["flagged"].sum() <= 65
    worst = found[found["flagged"]][:5]
    assert worst["suggested"].tolist() == truth[worst["row"] - 3].tolist()


FORMULAS = ["=1+1", "@SUM(A1)", "+1+cmd", "-2+3", " =A1"]
MARKUP = "</script><img src=x onerror=alert(1)> \x1b[31m[bold]red[/bold] {{7*7}}"


@pytest.fixture(scope="module")
def odd_text(tmp_path_factory):
    """An audit of texts, labels and column names that look like formulas, HTML and terminal codes."""
    folder = tmp_path_factory.mktemp("odd")
    texts, moods = reviews(60)
    texts[:6] = [*FORMULAS, MARKUP]
    labels = np.where(moods == "happy", "=happy()", "<b>upset</b>\x1b[31m[bold]")
    table = pd.DataFrame({"=text": texts, "label": labels, "score": -1.5})
    table.to_csv(folder / "data.csv", index=False, quoting=csv.QUOTE_ALL)
    return folder, run("audit", folder / "data.csv", "--target", "label", "--out", folder / "out")


def test_users_text_is_no_formula_in_the_csv_and_no_code_in_the_terminal(odd_text):
    folder, outcome = odd_text
    header, *rows = csv.reader(io.StringIO((folder / "out/audit.csv").read_text("utf-8-sig")))
    assert header[7:] == ["'=text", "label (original)", "score (original)"]
    assert {f"'{formula}" for formula in FORMULAS} <= {row[7] for row in rows}
    assert {cell for row in rows for cell in (*row[1:3], *row[8:])} == {
        "'=happy()",
        "<b>upset</b>\x1b[31m[bold]",
        "-1.5",
    }
    assert "[bold]" in outcome.out
    assert "\x1b" not in outcome.out


def test_users_text_is_no_markup_in_the_report(odd_text, browse):
    page = browse(odd_text[0] / "out/report.html")
    shown = page.execute_script("return document.body.innerText")
    assert "</script><img src=x onerror=alert(1)>" in shown
    assert "<b>upset</b>" in shown
    assert page.execute_script("return document.querySelectorAll('img[src=x]').length") == 0


def test_info_repeats_what_fit_found(fitted):
    facts = run("info", fitted / "model", "--json").json
    assert facts["model"]["held_out"]["accuracy"] > 0.93
    assert (facts["model"]["classes"], facts["run"]["examples"]) == (["gold", "silver"], 200)
    assert "held-out examples: accuracy" in run("info", fitted / "model").out
    assert {file.suffix for file in (fitted / "model").rglob("*.*")} <= {".json", ".safetensors", ".parquet", ".lock"}


def test_predictions_are_the_estimators_whatever_the_files_form(fitted, tmp_path):
    new = customers(40, seed=1)
    expected = PathKernelClassifier.load(fitted / "model").predict_proba(new).max(1)
    facts = run("predict", fitted / "model", fitted / "new.csv", "--json").json
    assert facts["accuracy"] > 0.85
    np.testing.assert_allclose([row["probability"] for row in facts["predictions"]], expected, atol=1e-6)
    new.loc[0, "city"] = "Oslo"
    changed = new.drop(columns=["tier", "customer_id"]).iloc[:, ::-1].rename(columns=str.upper)
    changed.to_csv(tmp_path / "new.csv", index=False, sep=";", decimal=",")
    piped = pd.read_csv(io.StringIO(run("predict", fitted / "model", tmp_path / "new.csv").out))
    np.testing.assert_allclose(piped["probability"][1:], expected[1:], atol=1e-6)
    assert piped.loc[0, ["row", "unfamiliar", "reason"]].tolist() == [2, True, "city is new"]


def test_explain_lists_training_rows_and_really_drops_them(fitted, tmp_path, browse):
    arguments = ["explain", fitted / "model", fitted / "new.csv", "--rows", "3,5-6", "--top", 4]
    answers = run(*arguments, "--out", tmp_path / "why", "--json").json["explanations"]
    model, tiers = PathKernelClassifier.load(fitted / "model"), customers()["tier"]
    assert [answer["row"] for answer in answers] == [3, 5, 6]
    for answer in answers:
        assert torch.tensor(sum(answer["parts"].values())).sigmoid() == pytest.approx(answer["probability"], abs=1e-4)
        for entry in (*answer["for"], *answer["against"], *answer["similar"]):
            assert entry["label"] == tiers[entry["row"] - 2]
        assert answer["for"][0]["label"] == answer["similar"][0]["label"] == answer["prediction"]
    dropping = answers[0]["dropping"]
    retrained = model.run_.retrain(drop=[row - 2 for row in dropping["rows"]])
    after = model.output(retrained, model.queries(customers(40, seed=1)[1:2])).item()
    assert dropping["after"] == pytest.approx(after, rel=1e-4)
    assert dropping["after"] < dropping["before"]
    shown = browse(tmp_path / "why/report.html").execute_script("return document.body.textContent")
    assert all(words in shown for words in ("Row 3", "Most similar", "Training again without the 4", "São Paulo"))


def test_regression_gives_intervals_and_explanations_in_the_targets_units(tmp_path):
    customers(300).to_parquet(tmp_path / "train.parquet")
    customers(300, seed=1).to_excel(tmp_path / "new.xlsx", index=False)
    printed = run("fit", tmp_path / "train.parquet", "--target", "weight", "--out", tmp_path / "model").out
    assert "Regression of 'weight'" in printed
    facts = run("predict", tmp_path / "model", tmp_path / "new.xlsx", "--out", tmp_path / "new.csv", "--json").json
    found = pd.read_csv(tmp_path / "new.csv")
    assert found["weight"].between(found["low_90"], found["high_90"]).mean() == pytest.approx(0.9, abs=0.07)
    assert facts["rmse"] < 6
    explained = run("explain", tmp_path / "model", tmp_path / "new.xlsx", "--rows", 2, "--out", tmp_path / "why")
    assert f"Row 2: Predicted {found['prediction'][0]}" in explained.out


def test_a_folder_of_images_is_audited_fitted_and_explained_after_it_is_gone(tmp_path):
    photos, (images, labels) = tmp_path / "photos", stripes(60)
    labels[0] = "down"
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        (photos / label).mkdir(parents=True, exist_ok=True)
        image.save(photos / label / f"{number}.png")
    for litter in ("broken.jpg", "._0.png", "notes.txt"):
        (photos / "down" / litter).write_text("not an image")
    facts = run("audit", photos, "--out", tmp_path / "audit", "--json").json
    assert facts["examples"] == 60
    assert "(1 in all)" in facts["notes"][0]
    assert "broken.jpg" in facts["notes"][0]
    worst = pd.read_csv(tmp_path / "audit/audit.csv").iloc[0]
    assert worst[["row", "label", "suggested"]].tolist() == [str(photos / "down/0.png"), "down", "across"]
    assert run("fit", photos, "--out", tmp_path / "model").status == 0
    shutil.rmtree(photos)
    stripes(2, seed=1)[0][0].save(tmp_path / "new.jpg")
    facts = run("explain", tmp_path / "model", tmp_path / "new.jpg", "--out", tmp_path / "why", "--json").json
    assert facts["explanations"][0]["prediction"] == "across"
    assert (tmp_path / "why/report.html").read_text("utf-8").count("data:image") > 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit train.csv --target tier --out model", "model already exists"),
        ("audit train.csv --target tier --out new.csv", "new.csv already exists"),
        ("audit absent.csv --target tier --out out", "There is no file absent.csv"),
        ("audit train.csv --target tier --keep citi --out out", "Did you mean 'city'"),
        ("audit train.csv --target tier --out train.csv/out", "train.csv"),
        ("fit train.csv --target tier --time city --out out", "dates or numbers"),
        ("fit train.csv --target tier --group tier --out out", "names the target"),
        ("fit train.csv --target tier --weight income --out out", "no weight of zero or more"),
        ("fit train.csv --target weight --balance --out out", "--balance is for classes"),
        ("audit train.csv --target tier --test absent.csv --out out", "absent.csv"),
        ("audit model --out out", "has no images"),
        ("predict model new.csv --out train.csv", "train.csv already exists"),
        ("predict model new.csv --out out.xlsx", "Give --out out.csv"),
        ("predict model absent.jpg", "There is no file or folder absent.jpg"),
        ("predict model model", "Give a table's file"),
        ("predict model model/rows.parquet", "There is no column 'city'"),
        ("predict . new.csv", "holds no fitted model"),
        ("explain model train.csv", "Choose some with --rows"),
        ("explain model new.csv --rows 1", "Choose rows from 2 to 41"),
        ("explain model new.csv --rows first", "such as 2,7,10-12"),
        ("info .", "is not a run"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(fitted, monkeypatch, arguments, message):
    def files():
        return {path: path.is_file() and path.stat().st_mtime_ns for path in fitted.rglob("*")}

    monkeypatch.chdir(fitted)
    before, outcome = files(), run(*arguments.split())
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (1, "", 1)
    assert message in outcome.err
    assert files() == before


def test_a_wrong_option_exits_with_2():
    assert run("fit", "data.csv", "--out", "out", "--task", "guess").status == 2
