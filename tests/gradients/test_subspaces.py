"""Coordinates in a query's subspace, against whole gradients."""

import pytest
import torch

from pathkernel.gradients.factors import Dense, Lookup, Outer
from pathkernel.gradients.subspaces import Subspace

SHAPE = torch.Size((5, 3))
KINDS = {
    "span": lambda where: Outer(torch.randn(2, 1, 5), torch.tensor(where).float()[:, None], SHAPE),
    "rows": lambda where: Lookup(torch.tensor(where), torch.randn(2, 3, 3), SHAPE),
}


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_coordinates_are_orthonormal_and_tell_when_a_gradient_leaves(make):
    here, elsewhere = [[1, 1, 4], [0, 2, 3]], [[1, 1, 4], [0, 2, 4]]
    subspace, gradient, other = Subspace.around(make(here)), make(here), make(elsewhere)
    coordinates, outside = subspace.coordinates(gradient)
    assert not outside
    assert subspace.coordinates(other)[1]
    torch.testing.assert_close(subspace.gradient(coordinates).dense(), gradient.dense())
    torch.testing.assert_close(subspace.products(coordinates, other), other.dot(gradient.dense()))
    tensor = torch.randn(SHAPE)
    projected = subspace.project(tensor)
    whole = subspace.gradient(projected).dense()
    assert not subspace.coordinates(Dense(whole))[1]
    torch.testing.assert_close(projected.flatten(1).square().sum(1), (whole * tensor).sum((1, 2)))
    torch.testing.assert_close(projected.flatten(1).norm(dim=1), whole.flatten(1).norm(dim=1))
