import numpy as np
import pytest
import torch
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from pathkernel.audit import neighbours, ridge


@pytest.mark.parametrize("block", [1000, 16])
def test_left_out_predictions_are_those_of_refitting_without_each_row(monkeypatch, block):
    monkeypatch.setattr(ridge, "BLOCK", block)
    monkeypatch.setattr(ridge, "PENALTIES", torch.tensor([0.3], dtype=torch.float64))
    random = np.random.default_rng(0)
    points, targets = random.normal(3, 1, (40, 5)), random.normal(size=(40, 2))
    penalty = 0.3 * np.square(points - points.mean(0)).sum() / 5
    expected = cross_val_predict(Ridge(penalty), points, targets, cv=LeaveOneOut())
    np.testing.assert_allclose(ridge.LeftOutRidge(torch.tensor(points))(targets), expected, atol=1e-4)


def test_left_out_kernel_predictions_are_those_of_refitting_without_each_row():
    points, targets = torch.randn(30, 4), np.random.default_rng(0).normal(size=(30, 2))
    gram = ridge.radial_kernel(points, points, width=1)
    model = KernelRidge(alpha=0.5, kernel="precomputed")
    expected = cross_val_predict(model, gram.double().numpy() + 1, targets, cv=LeaveOneOut())
    np.testing.assert_allclose(ridge.LeftOutKernelRidge(gram, 0.5)(targets), expected, atol=1e-4)


def test_more_features_than_rows_do_not_leak_the_label():
    targets = np.random.default_rng(0).normal(size=(60, 1))
    assert ridge.explained_share(ridge.LeftOutRidge(torch.randn(60, 300))(targets), targets) < 0.2


def test_the_nearest_points_are_those_of_a_full_sort():
    points = torch.randn(50, 3) + 1000
    distances = (points[:, None] - points).norm(dim=2).fill_diagonal_(torch.inf)
    found, lengths = neighbours.neighbourhoods(points, 4, seed=0)
    assert found.tolist() == distances.argsort()[:, :4].tolist()
    np.testing.assert_allclose(lengths, distances.sort().values[:, :4], rtol=1e-5)


def test_splitting_many_points_keeps_near_twins_together(monkeypatch):
    monkeypatch.setattr(neighbours, "LEAF", 60)
    points = torch.randn(200, 8).repeat(2, 1) + 1e-3 * torch.randn(400, 8)
    found, _ = neighbours.neighbourhoods(points, 3, seed=0)
    assert np.mean(found[:, 0] == (np.arange(400) + 200) % 400) > 0.97
