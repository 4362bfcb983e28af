"""Other thread counts, devices and compilers than the recording's."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pathkernel as pk
from tests.loops import fresh, full_batch
from tests.models import MODELS, classify
from tests.training import OPTIMIZERS, Job, assert_adds_up, assert_same_state, penalty, relative_error

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    case=st.sampled_from(sorted(MODELS)),
    optimizer=st.sampled_from(sorted(OPTIMIZERS)),
    rate=st.floats(0.1, 2),
    decay=st.sampled_from([0.0, 0.01, 0.4]),
    batch=st.integers(4, 9),
    batches=st.integers(1, 3),
    accumulate=st.integers(1, 2),
    clip=st.none() | st.floats(0.05, 2),
    regularizer=st.sampled_from([None, penalty]),
    memory=st.sampled_from([1, "100kB", None]),
    seed=st.integers(0, 99),
)
def test_random_runs_replay_and_add_up(tmp_path_factory, optimizer, rate, decay, batches, memory, seed, **options):
    def make(parameters):
        made = OPTIMIZERS[optimizer](parameters)
        made.param_groups[0].update(lr=made.defaults["lr"] * rate, weight_decay=decay)
        return made

    torch.manual_seed(seed)
    job = Job(optimizer=make, examples=options["batch"] * batches, epochs=2, **options)
    run = job.record(tmp_path_factory.mktemp("run"))
    assert_same_state(run.retrain(drop=[]), job.train())
    why = run.explain(job.queries, memory=memory)
    assert why.drift == 0
    assert_adds_up(why, 1e-9)


def test_another_thread_count_drifts_by_rounding(tmp_path):
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 16, 3), torch.nn.GELU(), torch.nn.Flatten(), torch.nn.Linear(3136, 3)
    )
    data, optimizer = (torch.randn(64, 3, 16, 16), torch.randint(3, (64,))), torch.optim.AdamW(model.parameters())
    with pk.record(tmp_path, model, optimizer, classify) as rec:
        full_batch(rec, optimizer, data, 20)
    run, queries = pk.load(tmp_path, model, classify), (torch.randn(2, 3, 16, 16), data[1][:2])
    expected = run.explain(queries)
    torch.set_num_threads(2)
    try:
        why = pk.load(tmp_path, model, classify).explain(queries)
    finally:
        torch.set_num_threads(1)
    assert expected.drift == 0 <= why.drift < 1e-3
    assert relative_error(why.contributions, expected.contributions) < 1e-3
    assert_adds_up(why, 1e-4)


def test_a_compiled_model_is_followed(tmp_path):
    model, optimizer, data = fresh("transformer")
    untrained, compiled = copy.deepcopy(model), torch.compile(model, backend="aot_eager")
    with pk.record(tmp_path, compiled, optimizer, classify) as rec:
        full_batch(rec, optimizer, data, 4)
    for given_model in (untrained, compiled):
        assert_adds_up(pk.load(tmp_path, given_model, classify).explain(data), 1e-8)


def test_a_compiler_that_draws_its_own_masks_is_refused_by_name(tmp_path):
    def backend(graph, inputs):  # as the default backend does, without its minute of compiling
        return lambda *arguments: (torch.rand(1), graph(*arguments))[1]

    model, optimizer, data = fresh("transformer")
    compiled = torch.compile(model, backend=backend)
    with (
        pytest.raises(pk.PathKernelError, match=r"torch\.compile"),
        pk.record(tmp_path, compiled, optimizer, classify) as rec,
    ):
        full_batch(rec, optimizer, data, 2)


@needs_gpu
@pytest.mark.parametrize(("optimizer", "dtype"), [("momentum", torch.float64), ("adamw_fused", torch.float32)])
@pytest.mark.parametrize("case", MODELS)
def test_runs_on_a_gpu_add_up(case, optimizer, dtype, tmp_path):
    job = Job(case, OPTIMIZERS[optimizer], dtype=dtype, device="cuda", clip=1.0)
    run = job.record(tmp_path)
    why = run.explain(job.queries)
    assert why.contributions.is_cpu
    assert_adds_up(why, 1e-8 if dtype == torch.float64 else 1e-3)  # cuDNN convolves in TF32
    assert run.effects(job.queries).values.is_cpu


@needs_gpu
@pytest.mark.parametrize(("recorded_on", "explained_on"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_run_moves_between_devices(recorded_on, explained_on, tmp_path):
    job = Job("grouped", device=recorded_on)
    expected = job.record(tmp_path).explain(job.queries)
    why = pk.load(tmp_path, job.trained.to(explained_on), job.loss).explain(job.queries)
    torch.testing.assert_close(why.contributions, expected.contributions, rtol=1e-6, atol=1e-8)
