import gc
import pickle

import numpy as np
import pytest
import torch
from sklearn.datasets import load_iris
from sklearn.utils.estimator_checks import parametrize_with_checks

from pathkernel.core.errors import FormatError, PathKernelError
from pathkernel.sklearn import PathKernelClassifier, PathKernelRegressor
from tests.sklearn.data import customers


@parametrize_with_checks(
    [PathKernelClassifier(steps=10, calibrate=False), PathKernelRegressor(steps=20, calibrate=False)],
    expected_failed_checks=lambda _: {
        "check_sample_weight_equivalence_on_dense_data": "columns are scaled without regard to the weights"
    },
)
@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")  # scikit-learn's own, for an infinite label
def test_scikit_learns_checks_pass(estimator, check):
    check(estimator)


@pytest.fixture(scope="module", params=["tier", "weight"])
def fitted(request):
    X = customers()
    estimator = PathKernelClassifier if request.param == "tier" else PathKernelRegressor
    y = X.pop(request.param)
    return estimator(steps=20).fit(X, y), X


def answers(model, X):
    predicted = model.predict_proba(X) if hasattr(model, "classes_") else model.predict(X, return_std=True)
    return np.asarray(predicted), model.unfamiliar(X.assign(city="Oslo")), model.explain(X[:2]).contributions


def test_a_saved_estimator_gives_the_same_answers_and_holds_no_pickle(fitted, tmp_path):
    model, X = fitted
    model.save(tmp_path / "first")
    (tmp_path / "first").rename(tmp_path / "moved")
    for found, expected in zip(answers(type(model).load(tmp_path / "moved"), X), answers(model, X), strict=True):
        np.testing.assert_array_equal(found, expected)
    assert {file.suffix for file in tmp_path.rglob("*.*")} <= {".json", ".safetensors", ".lock"}


def test_a_pickled_estimator_carries_its_run(fitted):
    model, X = fitted
    twin = pickle.loads(pickle.dumps(model))
    folder = twin._recording.path
    assert folder != model._recording.path
    assert torch.equal(twin.explain(X[:2]).contributions, model.explain(X[:2]).contributions)
    del twin
    gc.collect()
    assert not folder.exists()


def test_saving_overwrites_nothing(fitted, tmp_path):
    (tmp_path / "model.json").write_text("mine")
    with pytest.raises(PathKernelError, match="already exists"):
        fitted[0].save(tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("name", ["model.json", "model.safetensors"])
def test_a_damaged_folder_is_refused(fitted, tmp_path, name):
    fitted[0].save(tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:500])
    with pytest.raises(FormatError, match="damaged"):
        type(fitted[0]).load(tmp_path)


def test_the_seed_alone_decides_the_model():
    X, y = load_iris(return_X_y=True)
    state = torch.get_rng_state()
    options = [{}, {"record": False}, {"random_state": 1}]
    with torch.no_grad():
        found = [PathKernelClassifier(steps=5, calibrate=False, **each).fit(X, y).predict_proba(X) for each in options]
    assert np.array_equal(found[0], found[1])
    assert not np.allclose(found[0], found[2])
    assert torch.equal(torch.get_rng_state(), state)


def test_explaining_without_a_recording_names_the_fix():
    X, y = load_iris(return_X_y=True)
    with pytest.raises(PathKernelError, match="record=True"):
        PathKernelClassifier(steps=1, calibrate=False, record=False).fit(X, y).explain(X)
