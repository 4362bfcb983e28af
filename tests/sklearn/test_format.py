"""Folders that `pathkernel fit` wrote in version 0.1.0, from generated rows, with that version's answers."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pathkernel.sklearn import PathKernelClassifier, PathKernelRegressor
from tests.cli.conftest import run

STORED = Path(__file__).parent / "format_1"
ESTIMATORS = {"classifier": PathKernelClassifier, "regressor": PathKernelRegressor}


@pytest.fixture(params=ESTIMATORS)
def stored(request, tmp_path):
    """A copy of the folder, and the answers that are expected of it."""
    folder = shutil.copytree(STORED / request.param, tmp_path / request.param)
    return folder, json.loads((STORED / "expected.json").read_text())[request.param]


def test_a_folder_of_format_1_predicts_and_explains_the_same(stored):
    folder, expected = stored
    model = ESTIMATORS[folder.name].load(folder)
    X = pd.read_csv(STORED / "new.csv", parse_dates=["joined"])
    predictions = model.predict_proba(X) if folder.name == "classifier" else model.predict(X, return_std=True)
    np.testing.assert_allclose(predictions, expected["predictions"], rtol=1e-5)
    assert model.unfamiliar(X).tolist() == expected["unfamiliar"]
    contributions = np.array(expected["contributions"])
    np.testing.assert_allclose(model.explain(X[:2]).contributions, contributions, atol=0.01 * abs(contributions).max())
    assert len(model.audit()) == 48


def test_the_commands_read_a_folder_of_format_1(stored):
    folder, expected = stored
    found = run("predict", folder, STORED / "new.csv", "--json").json["predictions"]
    rows = pd.DataFrame(expected["command"])
    pd.testing.assert_frame_equal(pd.DataFrame(found)[rows.columns], rows, rtol=1e-4)
    assert "held-out examples" in run("info", folder).out
