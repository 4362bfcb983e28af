"""Per-example gradients kept as factors give the inner products of the dense ones."""

import pytest
import torch

from pathkernel.gradients.factors import Lookup


@pytest.mark.parametrize("length", [3, 40])
def test_a_table_may_be_looked_up_by_an_expanded_tensor(length):
    """As a transformer's positions are."""
    lookup = Lookup(torch.arange(length).expand(2, -1), torch.randn(2, length, 4), torch.Size((50, 4)))
    rows = lookup.dense().flatten(1)
    torch.testing.assert_close(lookup.gram(lookup), rows @ rows.T)
