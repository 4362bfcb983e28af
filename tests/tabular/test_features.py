import datetime

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from pathkernel.core.errors import PathKernelError
from pathkernel.sklearn import PathKernelClassifier, PathKernelRegressor
from pathkernel.tabular.bitmaps import open_image
from tests.sklearn.data import customers, reviews, stripes

QUICK = {"calibrate": False, "record": False}


@pytest.fixture(scope="module")
def model():
    X = customers().assign(planet="Earth", serial=range(200), token=[f"k{n * 7919:x}" for n in range(200)])
    return PathKernelClassifier(**QUICK).fit(X.drop(columns="tier"), X["tier"])


def test_a_mixed_table_is_learned_without_its_identifiers(model):
    assert model.columns_ == {"city": "category", "joined": "date", "weight": "number", "income": "number"}
    assert list(model.ignored_) == ["planet", "customer_id", "serial", "token"]
    new = customers(seed=1)
    assert model.score(new, new["tier"]) > 0.93


def test_an_identifier_is_used_if_kept_or_if_nothing_else_is_there():
    X = customers()
    assert "customer_id" in PathKernelClassifier(keep=["customer_id"], steps=1, **QUICK).fit(X, X["tier"]).columns_
    line = pd.DataFrame({"x": range(100)})
    assert PathKernelRegressor(**QUICK).fit(line, line["x"]).score(line, line["x"]) > 0.99


def test_columns_are_matched_by_name_and_categories_by_spelling(model):
    new = customers(seed=1)
    changed = new.assign(city=" " + new["city"].str.upper(), extra=1).iloc[:, ::-1]
    np.testing.assert_array_equal(model.predict_proba(changed), model.predict_proba(new))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda X: X.rename(columns={"weight": "wieght"}), "no column 'weight'. Did you mean 'wieght'"),
        (lambda X: X.assign(weight="heavy"), "'weight' held numbers"),
        (lambda X: X.assign(weight=np.inf), "'weight' contains infinity"),
        (lambda X: X[:0], "at least one row"),
    ],
)
def test_bad_columns_are_named(model, change, message):
    with pytest.raises(PathKernelError, match=message):
        model.predict(change(customers()))


def test_unfamiliar_rows_get_a_reason_and_others_do_not(model):
    new = customers(seed=1)
    new.loc[0, "city"], new.loc[1, "weight"], new.loc[2, "weight"] = "Oslo", 700, np.nan
    reasons = model.unfamiliar(new)
    assert reasons[:3].tolist() == ["city is new", "weight is out of range", "weight is missing"]
    assert (reasons[3:] != "").mean() < 0.05
    assert np.isfinite(model.predict_proba(new)).all()


def test_an_odd_combination_of_usual_numbers_is_unfamiliar():
    x = np.random.default_rng(0).uniform(-1, 1, 200)
    model = PathKernelRegressor(steps=1, **QUICK).fit(np.c_[x, x], x)
    assert model.unfamiliar([[0.9, 0.9], [0.9, -0.9]]).tolist() == ["", "unusual numbers"]


def test_the_day_of_the_week_is_learned_from_dates():
    days = pd.DataFrame({"day": [datetime.date(2020, 1, 1) + datetime.timedelta(n) for n in range(400)]})
    weekend = np.array([day.weekday() > 4 for day in days["day"]])
    assert PathKernelClassifier(**QUICK).fit(days[::2], weekend[::2]).score(days[1::2], weekend[1::2]) == 1


def test_texts_are_learned_and_foreign_ones_are_unfamiliar():
    model = PathKernelClassifier(**QUICK).fit(*reviews())
    assert model.score(*reviews(seed=1)) > 0.97
    assert model.predict(["LOVELY!", "dredful"]).tolist() == ["happy", "upset"]
    assert model.unfamiliar([reviews()[0][0], "Jeg skjønner ikke"]).tolist() == ["", "unusual text"]


def test_images_are_learned_and_noise_is_unfamiliar():
    model = PathKernelClassifier(**QUICK).fit(*stripes())
    images, labels = stripes(20, seed=1)
    assert model.score(images, labels) == 1
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8))
    assert model.unfamiliar([stripes()[0][0], noise]).tolist() == ["", "unusual content"]


def test_images_are_read_as_a_viewer_shows_them(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was on its side
    Image.new("RGB", (40, 20)).save(tmp_path / "turned.jpg", exif=exif)
    Image.new("RGBA", (4, 4)).save(tmp_path / "clear.png")
    Image.fromarray(np.full((4, 4), 0x4000, np.uint16)).save(tmp_path / "deep.png")
    assert open_image(tmp_path / "turned.jpg", 64).size == (20, 40)
    with Image.open(tmp_path / "turned.jpg") as opened:
        assert open_image(opened, 64).size == (20, 40)
    assert open_image(tmp_path / "clear.png", 64).getpixel((0, 0)) == (255, 255, 255)
    assert open_image(tmp_path / "deep.png", 64).getpixel((0, 0)) == (64, 64, 64)
