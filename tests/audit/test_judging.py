"""The statistical model, on generated data whose wrong labels are known."""

from itertools import product

import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.metrics import f1_score

from pathkernel.audit.classes import judge_classes, mistake_pattern
from pathkernel.audit.mixture import worth_checking
from pathkernel.audit.ridge import radial_ridge
from pathkernel.audit.values import judge_values


def judged(points, labels):
    predict = radial_ridge(torch.tensor(points), width=1, landmarks=60)
    if labels.dtype.kind == "f":
        return judge_values(predict, labels)
    return judge_classes(predict(np.eye(labels.max() + 1)[labels]), labels)


def overlapping(share, *, similar=False, rows=3000, apart=2.5):
    """Four classes, of which about one example in ten looks like another class."""
    random = np.random.default_rng(0)
    true = random.integers(4, size=rows)
    points = random.normal(size=(rows, 4)) + apart * np.eye(4)[true]
    others = (true + (1 if similar else random.integers(1, 4, rows))) % 4
    return points, true, np.where(random.random(rows) < share, others, true)


@pytest.mark.parametrize(("share", "similar"), [(0.1, False), (0.3, False), (0.15, True)])
def test_probabilities_and_the_count_come_true(share, similar):
    points, true, labels = overlapping(share, similar=similar)
    found, wrong = judged(points, labels), labels != true
    low, high = found.summary.interval
    assert low <= wrong.sum() <= high < 2 * low
    for least, most in [(0, 0.25), (0.75, 1)] + [(0.25, 0.75)] * (not similar):  # docs/audit.md states that limit
        near = (least <= found.probabilities) & (found.probabilities <= most)
        assert wrong[near].mean() == pytest.approx(found.probabilities[near].mean(), abs=0.1)
    assert (found.probabilities[found.suggested != labels] > 0.5).all()
    assert (found.suggested == true)[wrong & (found.probabilities > 0.9)].mean() > 0.85


def test_flags_rise_with_the_noise():
    counts = [judged(*overlapping(share, rows=1000)[::2]).flagged.sum() for share in (0, 0.05, 0.15, 0.3)]
    assert counts[0] <= 10
    assert all(np.diff(counts) > 20)


@pytest.mark.parametrize("apart", [0, 0.4, 0.8, 1.5])
def test_right_labels_that_are_hard_to_predict_are_hardly_flagged(apart):
    found = judged(*overlapping(0, rows=1500, apart=apart)[::2])
    assert found.flagged.mean() <= 0.02
    if apart < 0.5:
        assert found.summary.cannot_judge
        assert np.isnan(found.probabilities).all()


def test_a_rare_class_that_is_seldom_predicted_is_not_flagged_but_others_are():
    points, true, labels = overlapping(0.05, apart=4)
    labels[:25] = 4
    found = judged(points, labels)
    assert [each.judged for each in found.summary.classes] == [True] * 4 + [False]
    assert not found.flagged[:25].any()
    assert f1_score((labels != true)[25:], found.flagged[25:]) > 0.9


def test_two_classes_of_which_one_is_rare_and_overlooked_cannot_be_judged():
    random = np.random.default_rng(0)
    points = random.normal(size=(2000, 3))
    labels = (random.random(2000) < expit(1.2 * points[:, 0] - 4.5)).astype(int)
    assert "rare" in judged(points, labels).summary.cannot_judge


@pytest.mark.parametrize("kind", ["proportional", "by a column", "skewed", "counts"])
def test_a_spread_that_varies_is_no_error(kind):
    random = np.random.default_rng(0)
    points, errors = random.normal(size=(1500, 2)), random.normal(size=1500)
    values = {
        "proportional": np.exp(points[:, 0] + 0.2 * errors),
        "by a column": 3 * points[:, 0] + errors * np.where(points[:, 1] > 0.5, 1, 0.2),
        "skewed": 2 * points[:, 0] + random.exponential(size=1500),
        "counts": random.poisson(np.exp(points[:, 0])).astype(float),
    }[kind]
    assert judged(points, values).flagged.mean() <= 0.02


def test_a_small_error_on_a_cheap_item_and_a_huge_one_are_both_found():
    random = np.random.default_rng(0)
    points = random.normal(size=(800, 2))
    true = 100 * np.exp(points[:, 0])
    values = true * np.exp(0.05 * random.normal(size=800))
    cheap = np.argsort(true)[100]
    values[cheap] *= 2  # by far less than the errors of the dearest
    values[0] *= 1e6
    found = judged(points, values)
    assert set(np.argsort(-found.log_odds)[:2]) == {0, cheap}
    assert found.flagged[[0, cheap]].all()
    np.testing.assert_allclose(found.suggested[[0, cheap]], true[[0, cheap]], rtol=0.1)


def test_no_set_has_a_better_expected_f1_than_the_flags():
    chances = np.array([0.95, 0.3, 0.8, 0.1, 0.45, 0.9])
    sets = np.array(list(product([0, 1], repeat=6)))
    likelihoods = np.where(sets, chances, 1 - chances).prod(1)
    f1 = 2 * (sets @ sets.T) / np.maximum(sets.sum(1)[:, None] + sets.sum(1), 1)
    assert worth_checking(chances).tolist() == sets[(f1 @ likelihoods).argmax()].tolist()


def test_the_pattern_of_mistakes_pools_uniform_noise_and_keeps_pairs_apart():
    generator = np.random.default_rng(0)
    uniform, paired = (1 - np.eye(10)) / 9, np.roll(np.eye(10), 1, axis=1)
    found = [mistake_pattern(generator.multinomial(300, 0.9 * np.eye(10) + 0.1 * each)) for each in (uniform, paired)]
    np.testing.assert_allclose(found[0], uniform, rtol=0.4)
    np.testing.assert_allclose(found[1], paired, atol=0.5)
