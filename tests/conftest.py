import os

import pytest
import torch
from threadpoolctl import threadpool_limits

# The models are tiny, so threads only wait for each other.
torch.set_num_threads(1)
threadpool_limits(1)
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
