"""Models whose plain evaluation would give kernels and error bars that are zero, random or tied to the batch."""

import copy
from contextlib import nullcontext

import pandas as pd
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import pathkernel as pk
from pathkernel.core.evaluation import Evaluation
from pathkernel.uncertainty import Posterior
from pathkernel.uncertainty.likelihoods import Gaussian
from tests.kernels.naive import Lambda, jacobian

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
X, Y = torch.randn(2, 12, 4, generator=torch.Generator().manual_seed(0))
ANSWERS = {
    "kernel": lambda model: pk.tangent_kernel(model)(X),
    "posterior": lambda model: pk.posterior(model, (X, Y[:, :2]), Gaussian()).predict(X).parts,
    "ensemble": lambda model: pk.ensemble([model], Gaussian(1.0)).predict(X).mean,
}
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
each_answer = pytest.mark.parametrize("answer", ANSWERS.values(), ids=ANSWERS)


def around(middle):
    torch.manual_seed(0)
    return Lambda(lambda first, last, x: last(middle(first(x).tanh())), nn.Linear(4, 6), nn.Linear(6, 2))


def attend(h, *dropout, **options):
    h = h.view(len(h), 1, 3, 2)
    return F.scaled_dot_product_attention(h, h, h, None, *dropout, **options).flatten(1)


@each_answer
@pytest.mark.parametrize("convert", [lambda model: torch.jit.script(model), lambda model: torch.jit.trace(model, X)])
@needs_torchscript
def test_torchscript_gives_the_answers_of_its_source(convert, answer):
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
    scripted = convert(copy.deepcopy(model))
    assert_close(answer(scripted), answer(model), rtol=1e-4, atol=1e-5)
    assert all(weight.grad is None for weight in scripted.parameters())


@needs_torchscript
def test_torchscript_has_no_infinite_width_kernel():
    with pytest.raises(pk.PathKernelError, match="TorchScript"):
        pk.ntk(torch.jit.script(nn.Linear(4, 2)))


@each_answer
@pytest.mark.parametrize(
    ("noisy", "plain"),
    [
        (F.dropout, torch.clone),
        (lambda h: F.dropout(h, 0.001, True), torch.clone),
        (lambda h: torch.dropout(h, 0.5, True), torch.clone),
        (lambda h: F.dropout1d(h[..., None])[..., 0], torch.clone),
        (lambda h: attend(h, 0.5), attend),
        (lambda h: attend(h, dropout_p=0.5), attend),
        (lambda h: h if torch.rand(()) < 2 else -h, torch.clone),
    ],
)
def test_functional_dropout_is_off(noisy, plain, answer):
    expected, model = answer(around(plain)), around(noisy)
    before = torch.get_rng_state()
    assert_close(answer(model), expected, rtol=1e-4, atol=1e-5)
    assert torch.equal(torch.get_rng_state(), before)


OWN = torch.Generator()
REFUSED = {
    "noise": (lambda h: h + torch.randn_like(h), "random"),
    "own generator": (lambda h: h + torch.randn(h.shape, generator=OWN), "random"),
    "centring": (lambda h: h - h.mean(0), "others in its batch"),
    "batch statistics": (lambda h: F.batch_norm(h, None, None, training=True), "others in its batch"),
    "position in the batch": (lambda h: h + torch.arange(len(h))[:, None], "others in its batch"),
    "two late rows": (lambda h: h if len(h) < 10 else h.index_add(0, torch.tensor([9]), h[7:8]), "others in its batch"),
}


@each_answer
@pytest.mark.parametrize(("middle", "message"), REFUSED.values(), ids=REFUSED)
def test_an_output_that_is_no_function_of_its_example_is_refused(middle, message, answer):
    with pytest.raises(pk.PathKernelError, match=message):
        answer(around(middle))


@pytest.mark.parametrize("answer", ["kernel", "posterior"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_forward_without_gradients_is_refused(mode, answer):
    with pytest.raises(pk.PathKernelError, match="no gradient"):
        ANSWERS[answer](Lambda(mode()(lambda layer, x: layer(x)), nn.Linear(4, 2)))


def test_an_output_of_another_model_is_refused():
    model = nn.Linear(4, 1)
    with pytest.raises(pk.PathKernelError, match="from the model that it is given"):
        pk.tangent_kernel(model, output=lambda _, x: model(x))(X)


def test_a_backbone_under_no_grad_counts_as_frozen():
    model = Lambda(lambda body, head, x: head(torch.no_grad()(body)(x)), nn.Linear(4, 6), nn.Linear(6, 1))
    features = model.layers[0](X).detach()
    assert_close(pk.tangent_kernel(model)(X), features @ features.T + 1)


@each_answer
@pytest.mark.parametrize("inside", [False, True])
def test_the_callers_autocast_changes_nothing(inside, answer):
    def forward(net, x):
        with torch.autocast("cpu") if inside else nullcontext():
            return net(x).float()

    model = Lambda(forward, around(torch.clone))
    expected = answer(model)
    with torch.autocast("cpu"):
        assert_close(answer(model), expected)


def test_autocast_does_not_keep_the_casts_of_an_earlier_call():
    model = nn.Linear(4, 2, bias=False)
    evaluate = Evaluation(model, nn.Module.__call__)
    with torch.autocast("cpu"):
        before = evaluate(X)
        model.weight.data *= 2
        assert torch.equal(evaluate(X), 2 * before)


def test_autocast_inside_a_model_gives_its_own_gradients():
    model = Lambda(torch.autocast("cpu")(lambda net, x: net(x).float()), around(torch.clone))
    rows = jacobian(model, model(X)).flatten(1)
    assert_close(pk.tangent_kernel(model)(X), rows @ rows.T, rtol=0.03, atol=0.05)


FRAME = pd.DataFrame(X.numpy(), columns=list("abcd"))
FITTED = {
    "process": lambda x: pk.GaussianProcess(pk.ntk(nn.Linear(4, 1))).fit(x, X[:, 0]),
    "posterior": lambda x: pk.posterior(nn.Linear(4, 1), (x, X[:, 0]), Gaussian()),
    "ensemble": lambda x: pk.ensemble([FITTED["process"](x), FITTED["posterior"](x)]),
}


@pytest.mark.parametrize("fit", FITTED.values(), ids=FITTED)
def test_columns_are_matched_by_name(fit):
    fitted = fit(FRAME)
    expected = fitted.predict(X).mean
    for same in FRAME, FRAME[list("dbca")], FRAME.assign(note="text").iloc[:, ::-1], pd.DataFrame(X.numpy()):
        assert_close(fitted.predict(same).mean, expected)
    for other in FRAME.rename(columns={"a": "e"}), FRAME[list("abcc")], FRAME[list("abc")]:
        with pytest.raises(pk.PathKernelError, match="columns"):
            fitted.predict(other)
    numbered = fit(pd.DataFrame(X.numpy()))
    assert_close(numbered.predict(pd.DataFrame(X.numpy())[[2, 0, 1, 3]]).mean, numbered.predict(X).mean)


def test_a_posterior_keeps_its_columns_across_batches_calibration_and_saving():
    model, targets = nn.Linear(4, 2), pd.DataFrame(Y[:, :2].numpy() * [1, 9], columns=["u", "v"])
    expected = pk.posterior(model, (FRAME, targets), Gaussian()).calibrated((FRAME, targets)).predict(X).parts
    batches = [(FRAME[:5], targets[:5]), (FRAME.iloc[5:, ::-1], targets.iloc[5:, ::-1])]
    state = safetensors.torch.load(safetensors.torch.save(pk.posterior(model, batches, Gaussian()).state_dict()))
    restored = Posterior.from_state_dict(state, model, Gaussian())
    found = restored.calibrated((FRAME.iloc[:, ::-1], targets.iloc[:, ::-1])).predict(FRAME.iloc[:, ::-1])
    assert_close(found.parts, expected, rtol=1e-4, atol=1e-5)
    del state["columns"]  # as in a state that was saved without them
    assert_close(Posterior.from_state_dict(state, model, Gaussian()).predict(FRAME).mean, expected[0])


def test_a_kernel_refuses_frames_whose_columns_differ():
    kernel = pk.tangent_kernel(nn.Linear(4, 1))
    assert_close(kernel(FRAME, pd.DataFrame(X.numpy())), kernel(X))
    with pytest.raises(pk.PathKernelError, match="same columns"):
        kernel(FRAME, FRAME.iloc[:, ::-1])
