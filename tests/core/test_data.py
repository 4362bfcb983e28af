import random

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

from pathkernel.core.data import Batches

X, Y = torch.arange(10.0).view(5, 2), torch.arange(5)
FORMS = {
    "batch": lambda: (X, Y),
    "arrays": lambda: [pd.DataFrame(X.numpy()), Y.numpy()],
    "dataset": lambda: TensorDataset(X, Y),
    "loader": lambda: DataLoader(TensorDataset(X, Y), 2),
    "list": lambda: [(X[:2], Y[:2]), (X[2:], Y[2:])],
    "iterator": lambda: zip(X.split(2), Y.split(2), strict=True),
}


class Augmented(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.tensor([index, random.random(), np.random.rand(), torch.rand(())])


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_all_its_examples_twice(form):
    batches = Batches(FORMS[form](), rows=3)
    for _ in range(2):
        assert [int(label) for _, labels in batches for label in labels] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("own_generator", [False, True])
def test_random_loaders_repeat_themselves_and_leave_the_generators_alone(own_generator):
    def draws():
        return random.random(), np.random.rand(), float(torch.rand(())), float(torch.rand((), generator=generator))

    def seed():
        random.seed(1), np.random.seed(1), torch.manual_seed(1), generator.manual_seed(1)

    generator = torch.Generator()
    batches = Batches(DataLoader(Augmented(), 2, shuffle=True, generator=generator if own_generator else None))
    seed()
    expected = draws()
    seed()
    first, second = torch.cat(list(batches)), torch.cat(list(batches))
    assert draws() == expected
    assert torch.equal(first, second)
    assert first[:, 1:].unique().numel() == 18
