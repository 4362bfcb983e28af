import pickle
import shutil

import pandas as pd
import pytest
import torch

import pathkernel as pk
from tests.training import OPTIMIZERS, Job

QUESTIONS = {
    "explain": lambda run, queries: run.explain(queries),
    "kernel_machine": lambda run, queries: run.kernel_machine(queries),
    "effects": lambda run, queries: run.effects(queries),
    "valuation": lambda run, queries: run.valuation(queries),
    "similar": lambda run, queries: run.similar(queries, steps=1),
    "similar among training examples": lambda run, queries: run.similar(steps=1),
}


@pytest.fixture
def recorded(tmp_path):
    job = Job(optimizer=OPTIMIZERS["momentum"], epochs=1)
    return job, job.record(tmp_path / "run")


@pytest.mark.parametrize("question", QUESTIONS)
def test_a_saved_or_pickled_result_is_the_same_result(question, recorded, tmp_path):
    job, run = recorded
    result = QUESTIONS[question](run, job.queries)
    page = result.report(tmp_path / "page.html").read_text()
    for again in (pk.load_result(result.save(tmp_path / "result")), pickle.loads(pickle.dumps(result))):
        assert type(again) is type(result) is getattr(pk, type(result).__name__)
        assert repr(again) == repr(result)
        pd.testing.assert_frame_equal(again.to_frame(), result.to_frame(), check_exact=True)
        pd.testing.assert_frame_equal(again.by_group(job.data[1]), result.by_group(job.data[1]))
        assert again.report(tmp_path / "again.html").read_text() == page


def test_a_verification_can_be_saved(recorded, tmp_path):
    job, run = recorded
    check = run.effects(job.queries).verify(1, queries=[0], random=1)
    again = pk.load_result(check.save(tmp_path / "check"))
    assert repr(again) == repr(check)
    pd.testing.assert_frame_equal(again.to_frame(), check.to_frame())


def test_scores_outlive_their_run_and_never_show_another_runs_examples(recorded, tmp_path):
    job, run = recorded
    why = run.explain(job.queries)
    path, pickled = why.save(tmp_path / "why"), pickle.dumps(why)
    shutil.move(tmp_path / "run", tmp_path / "moved")
    for again in (pk.load_result(path), pickle.loads(pickled)):
        pd.testing.assert_frame_equal(again.top(), why.top())
        with pytest.raises(pk.PathKernelError, match="source=run"):
            again.report(tmp_path / "why.html")
    assert pk.load_result(path, source=job.load(tmp_path / "moved")).report(tmp_path / "why.html").exists()
    other = Job(epochs=1).record(tmp_path / "run")
    with pytest.raises(pk.PathKernelError, match="not the training examples"):
        pk.load_result(path).report(tmp_path / "why.html")
    with pytest.raises(pk.PathKernelError, match="not the training examples"):
        pk.load_result(path, source=other)


def test_what_needs_the_model_is_refused_after_loading(recorded, tmp_path):
    job, run = recorded
    with pytest.raises(pk.PathKernelError, match="before saving"):
        pk.load_result(run.effects(job.queries).save(tmp_path / "effects")).verify()
    with pytest.raises(pk.PathKernelError, match="before saving"):
        pk.load_result(run.explain(job.queries).save(tmp_path / "why")).tokens([0])


def test_a_damaged_file_or_a_pickle_is_refused(recorded, tmp_path):
    job, run = recorded
    path = run.explain(job.queries).save(tmp_path / "why")
    whole = path.read_bytes()
    flipped = whole[:-1] + bytes([whole[-1] ^ 1])
    for content, message in (
        (whole[:-9], "not a whole result"),
        (flipped, "altered"),
        (pickle.dumps(1), "not a whole"),
    ):
        path.write_bytes(content)
        with pytest.raises(pk.PathKernelError, match=message):
            pk.load_result(path)


def test_a_kernel_machine_lists_its_products(recorded):
    job, run = recorded
    machine = run.kernel_machine(job.queries)
    torch.testing.assert_close(torch.tensor(machine.to_frame().to_numpy()).T, machine.coefficients * machine.kernel)
    pd.testing.assert_frame_equal(machine.top(2), run.explain(job.queries).top(2))
