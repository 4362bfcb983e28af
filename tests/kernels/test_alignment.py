import pytest
import torch

from pathkernel.core.errors import PathKernelError
from pathkernel.kernels import alignment


def test_equals_the_cosine_of_centred_features():
    x, y = torch.randn(2, 20, 3, dtype=torch.float64) + 5
    u, v = x - x.mean(0), y - y.mean(0)
    expected = (u.T @ v).norm() ** 2 / ((u.T @ u).norm() * (v.T @ v).norm())
    assert alignment(x @ x.T, (y @ y.T).numpy()) == pytest.approx(float(expected))


def test_scale_and_a_shared_constant_do_not_count():
    x = torch.randn(20, 3)
    assert alignment(x @ x.T, 7 * x @ x.T + 100) == pytest.approx(1)
    assert alignment(x @ x.T, 7 * x @ x.T + 100, centered=False) < 0.5


def test_integer_targets_are_classes_and_others_are_values():
    labels = torch.arange(12) % 3
    same_class = (labels[:, None] == labels).float()
    assert alignment(same_class, labels) == pytest.approx(1)
    assert alignment(same_class, labels.float()) == pytest.approx(0.5**0.5)


@pytest.mark.parametrize(
    ("other", "message"), [(torch.eye(4), "shapes"), (torch.ones(3), "constant"), (torch.eye(3) / 0, "not finite")]
)
def test_what_cannot_be_aligned_is_refused(other, message):
    with pytest.raises(PathKernelError, match=message):
        alignment(torch.eye(3), other)


def test_targets_may_be_a_column_strings_or_far_from_zero():
    x = torch.randn(20, 3)
    gram, values, classes = x @ x.T, x[:, 0], x.argmax(1)
    assert alignment(gram, values[:, None] + 1e4) == pytest.approx(alignment(gram, values), abs=1e-3)
    assert alignment(gram, ["abc"[index] for index in classes]) == pytest.approx(alignment(gram, classes))
