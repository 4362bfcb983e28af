"""What `audit` finds besides wrong labels, and the options of `fit`."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tests.cli.conftest import run
from tests.sklearn.data import customers, stripes


def audited(table, folder, *options):
    table.to_csv(folder / "data.csv", index=False)
    facts = run("audit", folder / "data.csv", "--target", "label", "--out", folder / "out", "--json", *options).json
    return facts, pd.read_csv(folder / "out/audit.csv", index_col="row").sort_index()


def measurements(rows, seed=0):
    table = pd.DataFrame(np.random.default_rng(seed).normal(size=(rows, 6)).round(3)).add_prefix("f")
    return table.assign(label=np.where(table["f0"] + table["f1"] > 0, "yes", "no"))


def sentences(count, words):
    random = np.random.default_rng(0)
    vocabulary = ["".join(letters) for letters in random.choice(list("abcdefghijklmnop"), (150, 5))]
    return [" ".join(random.choice(vocabulary, words)) for _ in range(count)]


def test_names_and_addresses_hide_no_wrong_label(tmp_path):
    table, wrong = measurements(500), np.arange(500) % 7 == 0
    table["label"] = np.where(wrong ^ (table["label"] == "yes"), "yes", "no")
    facts, found = audited(table.assign(name=sentences(500, 2), address=sentences(500, 4)), tmp_path)
    low, high = facts["labels"]["interval"]
    assert low <= wrong.sum() <= high
    assert found["flagged"][wrong].mean() > 0.8
    assert wrong[found["flagged"]].mean() > 0.8
    assert facts["duplicates"] == facts["outliers"] == facts["giveaways"] == []


def test_random_labels_cannot_be_judged_even_in_triplicate(tmp_path):
    table = measurements(100).assign(label=np.random.default_rng(1).choice(["a", "b"], 100))
    facts, found = audited(pd.concat([table] * 3), tmp_path)
    assert facts["labels"]["cannot_judge"]
    assert (facts["flagged"], found["probability"].count(), len(facts["duplicates"])) == (0, 0, 100)
    assert "cannot judge" in (tmp_path / "out/report.html").read_text("utf-8")


def test_duplicates_outliers_giveaways_and_leaks_are_named_by_row(tmp_path):
    table, test = measurements(300), measurements(50, seed=1)
    table.iloc[10] = table.iloc[0]
    table.iloc[11] = table.iloc[1]
    table.loc[11, ["f2", "label"]] = table.loc[1, "f2"] + 0.001, {"yes": "no", "no": "yes"}[table.loc[1, "label"]]
    table.loc[20, "f3"] = 999
    test.iloc[5] = table.iloc[30]
    test.to_csv(tmp_path / "test.csv", index=False)
    facts, found = audited(table, tmp_path, "--test", tmp_path / "test.csv")
    assert facts["duplicates"] == [
        {"rows": [2, 12], "exact": True, "conflicting": False},
        {"rows": [3, 13], "exact": False, "conflicting": True},
    ]
    assert facts["outliers"] == [{"row": 22, "reason": "f3 is far out of range"}]
    assert facts["leaks"] == [{"test_row": 7, "rows": [32]}]
    assert list(found["issue"].dropna().index) == [2, 3, 12, 13, 22, 32]
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert all(words in page for words in ("labels conflict", "1 outlier", "1 test example leaked"))


@pytest.mark.parametrize("task", ["classes", "values"])
def test_a_column_that_gives_the_answer_away_is_named(tmp_path, task):
    table = measurements(200)
    if task == "classes":
        table["status"] = table["label"].map({"yes": "closed", "no": "open"})
    else:
        table["label"] = table["f0"] + table["f1"]
        table["status"] = 1.2 * table["label"]
    facts, _ = audited(table, tmp_path)
    assert facts["giveaways"] == ["status"]
    assert facts["flagged"] == 0
    assert "'status'" in facts["labels"]["cannot_judge"]


def test_an_outcome_of_chance_in_a_coarse_table_cannot_be_judged(tmp_path):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"sex": random.choice(["f", "m"], 450), "deck": random.choice(list("abc"), 450)})
    facts, found = audited(table.assign(label=random.random(450) < np.where(table["sex"] == "f", 0.8, 0.2)), tmp_path)
    assert "by chance" in facts["labels"]["cannot_judge"]
    assert not found["flagged"].any()
    assert found["suggested"].equals(found["label"])


def test_a_misspelt_label_has_no_probability_and_a_suggestion(tmp_path):
    table = measurements(200).replace({"yes": "billing", "no": "technical"})
    table.loc[3, "label"] = "biling"
    facts, found = audited(table, tmp_path)
    assert facts["misspellings"] == [{"label": "biling", "meant": "billing", "rows": [5]}]
    assert (found["suggested"][5], list(found.index[found["probability"].isna()])) == ("billing", [5])


def test_a_column_in_whose_tail_a_rare_class_lies_gives_nothing_away(tmp_path):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.random((800, 2)).round(2), columns=["debt", "age"])
    facts, _ = audited(table.assign(label=(table["debt"] > 0.9) & (random.random(800) < 0.5)), tmp_path)
    assert facts["giveaways"] == []


def test_texts_that_differ_in_case_or_by_a_word_are_near_duplicates(tmp_path):
    texts = sentences(200, 30)
    texts[7], texts[8] = texts[0].upper(), texts[1] + " thanks"
    facts, _ = audited(pd.DataFrame({"text": texts, "label": list("ab") * 100}), tmp_path)
    assert [(group["rows"], group["exact"]) for group in facts["duplicates"]] == [([2, 9], False), ([3, 10], False)]


def test_copied_blank_and_noisy_images_are_named(tmp_path):
    images, labels = stripes(40)
    images = [image.resize((8, 8)).resize((48, 48)) for image in images]
    noise = np.random.default_rng(0).integers(256, size=(200, 200, 3), dtype=np.uint8)
    images[2:8:2] = images[0], Image.new("RGB", (40, 40)), Image.fromarray(noise)
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        (tmp_path / "photos" / label).mkdir(parents=True, exist_ok=True)
        image.save(tmp_path / "photos" / label / f"{number}.png")
    facts = run("audit", tmp_path / "photos", "--out", tmp_path / "out", "--json").json
    assert [(each["row"][-5:], each["reason"]) for each in facts["broken_images"]] == [
        ("4.png", "blank"),
        ("6.png", "only noise"),
    ]
    assert [[row[-6:] for row in group["rows"]] for group in facts["duplicates"] if group["exact"]] == [
        ["/0.png", "/2.png"]
    ]


def test_fit_takes_groups_time_and_weights_from_columns(tmp_path):
    customers(150).assign(shop=np.arange(150) // 2, orders=1 + np.arange(150) % 3).to_csv(
        tmp_path / "a.csv", index=False
    )
    options = ["--group", "SHOP", "--time", "joined", "--ignore", "joined", "--weight", "orders", "--balance"]
    printed = run("fit", tmp_path / "a.csv", "--target", "tier", "--out", tmp_path / "model", *options).out
    assert "held-out examples, the latest by 'joined'" in printed
    assert "recall" in printed
    facts = run("info", tmp_path / "model", "--json").json["model"]
    assert list(facts["columns"]) == ["city", "weight", "income"]
    assert (facts["held_out"]["rows"], facts["held_out"]["by_group"]) == (30, True)
