import pytest

import pathkernel as pk
from tests.indexing.jobs import trained_on_digits
from tests.models import classify


@pytest.fixture(scope="session")
def job():
    return trained_on_digits()


@pytest.fixture(scope="session")
def index(job, tmp_path_factory):
    """Shared, so do not write to its folder."""
    return pk.build_index(tmp_path_factory.mktemp("index"), job.model, classify, job.data, checkpoints=job.checkpoints)
