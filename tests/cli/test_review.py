"""From an audit, through its page and `apply`, to a new fit."""

import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.cli.conftest import run
from tests.report.conftest import click, download, press, texts
from tests.sklearn.data import customers, reviews, stripes

WRONG = [4, 17, 30]


def spoiled(labels):
    first, second = sorted(set(labels))
    labels = np.array(labels, object)
    labels[WRONG] = np.where(labels[WRONG] == first, second, first)
    return labels


def customers_file(folder, spoil):
    table = customers(120)
    table["tier"] = spoil(table["tier"])
    text = "My customers\r\n" + table.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n")
    (folder / "my data.csv").write_bytes(text.encode("cp1252"))
    return ["my data.csv", "--target", "tier"], [str(place + 3) for place in WRONG]


def reviews_file(folder, spoil):
    words, moods = reviews(60)
    pd.DataFrame({"text": words, "label": spoil(moods)}).to_json(folder / "data.jsonl", orient="records", lines=True)
    return ["data.jsonl", "--target", "label"], [str(place + 2) for place in WRONG]


def photos_folder(folder, spoil):
    images, labels = stripes(60)
    files = [Path("photos", label, f"{number}.png") for number, label in enumerate(spoil(labels))]
    for image, file in zip(images, files, strict=True):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        image.save(folder / file)
    return ["photos"], [str(files[place]) for place in WRONG]


def contents(path):
    return {file.relative_to(path): file.read_bytes() for file in (path, *path.rglob("*")) if file.is_file()}


@pytest.fixture(scope="module", params=[customers_file, reviews_file, photos_folder])
def audited(request, tmp_path_factory):
    """A folder with data that has three wrong labels, its audit, and the same data without them under ``right``."""
    folder = tmp_path_factory.mktemp("audited")
    (folder / "right").mkdir()
    request.param(folder / "right", list)
    arguments, wrong = request.param(folder, spoiled)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert run("audit", *arguments, "--out", "audit").status == 0
    return folder, arguments, wrong


@pytest.mark.parametrize("width", [1280, 390])
def test_wrong_labels_are_reviewed_applied_and_fitted(audited, browse, width, tmp_path, monkeypatch):
    folder, (data, *options), wrong = audited
    monkeypatch.chdir(folder)
    page = browse(folder / "audit/report.html", width)
    listed = texts(page, ".row > .id")
    assert set(wrong) <= set(listed[:10])
    choices = ["relabel" if name in wrong else "keep" for name in listed[:10]]
    if width > 390:
        press(page, "j" + "".join("2" if choice == "relabel" else "1" for choice in choices))
    else:
        for place, choice in enumerate(choices, 1):
            click(page, f".row:nth-child({place}) .{choice}")
    page.refresh()
    assert "7 kept, 3 relabelled, 0 dropped" in texts(page, "#tally")[0]
    assert page.execute_script("return document.documentElement.scrollWidth") <= width
    decisions = download(page, "#save", tmp_path / "decisions.csv")
    _, *command, out = shlex.split(texts(page, "code")[0].replace("decisions.csv", shlex.quote(str(decisions))))
    out = tmp_path / out
    assert run(*command, out, "--no-measure").status == 0
    assert contents(out) == contents(folder / "right" / data)
    assert run("fit", out, *options, "--out", tmp_path / "model", "--json").json["held_out"]["accuracy"] > 0.9
    again = run("apply", out, decisions, *options, "--out", tmp_path / f"again-{out.name}")
    assert "made for other data" in again.err


def gain_of(tmp_path, table, decisions):
    table.to_csv(tmp_path / "data.csv", index=False)
    decisions.to_csv(tmp_path / "decisions.csv", index=False)
    files = [tmp_path / "data.csv", tmp_path / "decisions.csv"]
    return run("apply", *files, "--target", "y", "--out", tmp_path / "out.csv", "--json").json["gain"]


def test_dropping_hard_rows_shows_no_gain(tmp_path):
    random = np.random.default_rng(0)
    x = random.normal(size=250).round(3)
    y = x + random.normal(size=250) > 0
    hard = np.flatnonzero(y != (x > 0))
    gain = gain_of(tmp_path, pd.DataFrame({"x": x, "y": y}), pd.DataFrame({"row": hard + 2, "decision": "drop"}))
    assert gain["rows"] == 250
    assert gain["corrected"]["after"] == pytest.approx(1 - len(hard) / 250, abs=0.03)
    assert gain["corrected"]["before"] == pytest.approx(gain["corrected"]["after"], abs=0.03)


def test_right_corrections_of_numbers_show_their_gain(tmp_path):
    x = np.random.default_rng(0).normal(size=100).round(3)
    wrong = np.flatnonzero(x > 0.5)
    decisions = pd.DataFrame({"row": wrong + 2, "decision": "relabel", "label": x[wrong]})
    gain = gain_of(tmp_path, pd.DataFrame({"x": x, "y": x + 10 * (x > 0.5)}), decisions)
    assert gain["corrected"]["before"] == pytest.approx(10 * len(wrong) / 100, rel=0.25)
    assert gain["corrected"]["after"] < 0.2 < gain["original"]["after"]
