"""What a fit says about itself must hold for new rows."""

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier

from pathkernel.core.errors import PathKernelError
from pathkernel.sklearn import PathKernelClassifier, PathKernelRegressor


def fitted(X, y, *, kind=PathKernelClassifier, steps=40, **arguments):
    return kind(steps=steps, record=False).fit(X, y, **arguments)


@pytest.mark.parametrize("jitter", [0, 1e-4], ids=["copies", "near copies"])
def test_random_labels_in_triplicate_are_not_predicted(jitter):
    random = np.random.default_rng(0)
    X = np.tile(random.normal(size=(90, 3)), (3, 1)) + jitter * random.normal(size=(270, 3))
    held_out = fitted(X, np.tile(random.integers(2, size=90), 3), steps=150).held_out_
    assert held_out["accuracy"] < 0.65
    assert held_out["copies"] >= 170


def test_copies_do_not_make_all_new_rows_unfamiliar():
    X = np.random.default_rng(0).normal(size=(400, 12))
    model = PathKernelClassifier(steps=1, calibrate=False, record=False).fit(np.tile(X[:200], (3, 1)), [0, 1] * 300)
    assert np.mean(model.unfamiliar(X[200:]) != "") < 0.1


def test_rows_that_coincide_by_chance_are_no_copies():
    X = pd.DataFrame(np.random.default_rng(0).choice(list("abcde"), (300, 3)), columns=list("xyz"))
    held_out = fitted(X, X["x"] < "c", steps=60).held_out_
    assert (held_out["copies"], held_out["accuracy"]) == (0, 1)


def test_groups_are_held_out_together():
    random = np.random.default_rng(0)
    patients = np.repeat(np.arange(40), 6)
    X = pd.DataFrame({"patient_id": patients, "x": random.normal(size=240)}).astype({"patient_id": str})
    y = random.integers(2, size=40)[patients]
    order = random.permutation(240)
    mixed = fitted(X.iloc[order], y[order]).held_out_
    apart = fitted(X.iloc[order], y[order], groups=patients[order]).held_out_
    assert mixed["accuracy"] > 0.9 > 0.7 > apart["accuracy"]
    assert (mixed["repeated_ids"], apart["repeated_ids"]) == (["patient_id"], [])


def test_a_rule_that_changes_over_time_is_noticed_and_can_be_measured():
    random = np.random.default_rng(0)
    days = random.permutation(500)
    X = pd.DataFrame({"x": random.normal(size=500), "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")})
    y = (X["x"] > 0) ^ (days >= 400)
    shuffled = fitted(X, y, steps=60).held_out_
    assert shuffled["latest"]["by"] == "day"
    assert shuffled["accuracy"] > 0.8 > 0.3 > shuffled["latest"]["accuracy"]
    assert fitted(X, y, time=X["day"]).held_out_["accuracy"] < 0.3
    assert "latest" not in fitted(X, X["x"] > 0).held_out_


def test_a_trend_in_the_order_of_the_rows_is_noticed():
    random = np.random.default_rng(0)
    walk = random.normal(size=300).cumsum()
    X = np.stack([np.linspace(0, 1, 300), random.normal(size=300)], 1)
    held_out = fitted(X, walk + 30 * np.sin(9 * X[:, 0]), kind=PathKernelRegressor).held_out_
    assert held_out["latest"]["by"] is None
    assert held_out["latest"]["rmse"] > 2 * held_out["rmse"]


def test_weights_move_the_probabilities_as_repeating_rows_would(tmp_path):
    X, y = np.tile([[0.0], [1.0]], (100, 1)), np.arange(200) % 8 < 2  # a quarter is True, whatever X is
    assert fitted(X, y, sample_weight=np.where(y, 9, 1)).predict_proba(X[:1])[0, 1] == pytest.approx(0.75, abs=0.07)
    model = PathKernelClassifier(steps=40, calibrate=False, class_weight={True: 9}).fit(X, y)
    model.save(tmp_path)
    loaded = PathKernelClassifier.load(tmp_path)
    assert loaded.class_weight == {True: 9}
    why = loaded.explain(X[:1], [True])
    assert why.prediction.item() == pytest.approx(np.log(3), abs=0.2)
    assert why.residual.abs().item() < 1e-3


def test_each_class_has_its_recall_and_its_confusions():
    y = np.repeat(["a", "b", "c"], [60, 60, 20])
    X = (y == "a")[:, None] * 5 + np.random.default_rng(0).normal(size=(140, 1))
    held_out = fitted(X, y, steps=15).held_out_
    assert [each["rows"] for each in held_out["classes"]] == [60, 60, 20]
    assert [each["recall"] for each in held_out["classes"]] == pytest.approx([1, 1, 0], abs=0.15)
    worst = held_out["confusions"][0]
    assert (worst["label"], worst["predicted"], worst["rows"] >= 17) == ("c", "b", True)


def test_intervals_hold_for_cheap_and_dear_alike_and_are_never_negative():
    random = np.random.default_rng(0)
    X = random.normal(size=(5000, 2))
    y = 1000 * np.exp(0.8 * X[:, 0] + random.normal(0, 0.25, 5000))
    model = fitted(X[:1000], y[:1000], kind=PathKernelRegressor, steps=60)
    low, high = model.predict_interval(X[1000:])
    inside = (low <= y[1000:]) & (y[1000:] <= high)
    for fifth in np.array_split(model.predict(X[1000:]).argsort(), 5):
        assert inside[fifth].mean() == pytest.approx(0.9, abs=0.06)
    assert low.min() >= 0


def test_a_small_table_with_useless_columns_is_learned_as_well_as_by_boosting():
    X = np.random.default_rng(0).normal(size=(2300, 20))
    y = X[:, 0] ** 2 + X[:, 1] > 0.7
    model = fitted(X[:300], y[:300], steps=50)
    boosting = HistGradientBoostingClassifier(max_iter=40).fit(X[:300], y[:300])
    assert model.score(X[300:], y[300:]) > boosting.score(X[300:], y[300:]) - 0.01
    muted = model.held_out_["muted"]
    assert len(muted) > 10
    changed = X[:5].copy()
    changed[:, [int(name[1:]) for name in muted]] = 9
    np.testing.assert_array_equal(model.predict_proba(changed), model.predict_proba(X[:5]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"groups": [1] * 20}, "one group"),
        ({"groups": [1, 2]}, "each of the 20 rows"),
        ({"time": [3] * 20}, "all rows have one time"),
        ({"time": list("ab") * 10}, "dates or numbers"),
        ({"sample_weight": [-1] * 20}, "not negative"),
    ],
)
def test_what_cannot_be_held_out_or_weighted_is_refused(arguments, message):
    with pytest.raises(PathKernelError, match=message):
        fitted(np.arange(20.0)[:, None], np.arange(20) % 2, **arguments)
