import copy

import pandas as pd
import pytest
import safetensors.torch
import torch
from sklearn.datasets import load_digits
from sklearn.linear_model import BayesianRidge
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import pathkernel as pk
from pathkernel.uncertainty import Posterior, kronecker
from pathkernel.uncertainty.likelihoods import Categorical, Gaussian, HeteroscedasticGaussian
from tests.uncertainty import naive
from tests.uncertainty.naive import MODELS, TASKS, latent_variance, mean_diagonal, mlp, trained

FORMS = [(12, "exact", "function space"), (70, "exact", "weight space"), (70, "kronecker", "kronecker")]
each_form = pytest.mark.parametrize(("count", "method", "form"), FORMS)


@pytest.mark.parametrize(("likelihood", "outputs", "targets"), TASKS.values(), ids=TASKS)
@pytest.mark.parametrize(("count", "form"), [(9, "function space"), (60, "weight space")])
def test_the_exact_posterior_inverts_the_gauss_newton_matrix(likelihood, outputs, targets, count, form):
    model, data, queries = mlp(outputs).double(), (torch.randn(count, 3).double(), targets(count)), torch.randn(5, 3)
    fitted = pk.posterior(model, data, likelihood, prior_std=0.8)
    covariance = naive.covariance(model, likelihood, data, queries.double(), 0.8)
    expected = likelihood.predict(model(queries.double()).detach(), covariance, likelihood.stated_noise)
    assert fitted.form == form
    assert_close(fitted.predict(queries).parts, expected.parts, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize(("model", "inputs"), MODELS.values(), ids=MODELS)
@pytest.mark.parametrize("count", [5, 45])
def test_any_module_has_an_exact_posterior(model, inputs, count):
    model, data, queries = model().double(), (inputs(count), torch.randint(3, (count,))), inputs(4)
    found = pk.posterior(model, data, Categorical(), prior_std=0.8).predict(queries)
    assert_close(found.logit_variance, mean_diagonal(naive.covariance(model, Categorical(), data, queries, 0.8)))


@pytest.mark.parametrize(("model", "inputs"), MODELS.values(), ids=MODELS)
def test_the_kronecker_form_is_near_the_exact_one_for_any_module(model, inputs):
    model, data, queries = model().double(), (inputs(45), torch.randint(3, (45,))), inputs(20)
    found = pk.posterior(model, data, Categorical(), prior_std=0.1, method="kronecker").predict(queries)
    expected = mean_diagonal(naive.covariance(model, Categorical(), data, queries, 0.1))
    assert_close(found.logit_variance, expected, rtol=0.5, atol=0)


def test_the_kronecker_form_is_that_of_whole_gradients_in_its_eigenbasis():
    features = nn.Sequential(nn.Conv1d(2, 3, 2), nn.Tanh(), nn.Linear(4, 2), nn.Tanh(), nn.Flatten(), nn.Linear(6, 4))
    model = nn.Sequential(*features, nn.Tanh(), nn.Linear(4, 1)).double()
    x, queries = torch.randn(50, 2, 5).double(), torch.randn(6, 2, 5).double()
    factored = {}
    for layer in 2, 5, 7:  # the first of them meets each example at three positions
        inputs = model[:layer](x)
        outputs = model[layer](inputs)
        (deltas,) = torch.autograd.grad(model[layer + 1 :](outputs).sum(), outputs)
        factored[f"{layer}.weight"] = deltas.flatten(0, -2), inputs.detach().flatten(0, -2)
    variance, values, energies = naive.kronecker_variance(model, x, queries, 0.3**2 / 2**2, factored)
    fitted = pk.posterior(model, (x, torch.randn(50)), Gaussian(0.3), prior_std=2, method="kronecker")
    assert_close(fitted.predict(queries).model_uncertainty, 0.3**2 * variance)
    found = fitted._curvature.spectrum(fitted._network.weights)
    assert_close([each.sort().values for each in found], [values.sort().values, energies.sort().values])


@pytest.mark.parametrize(("count", "form"), [(9, "function space"), (60, "weight space")])
def test_the_evidence_gets_the_spectrum_of_the_gauss_newton_matrix(count, form):
    model, x = mlp(1).double(), torch.randn(count, 3).double()
    rows, weights = naive.jacobian(model, x)[:, 0], nn.utils.parameters_to_vector(model.parameters()).detach()
    fitted = pk.posterior(model, (x, torch.randn(count)), Gaussian(1.0))
    values, energies = fitted._curvature.spectrum(fitted._network.weights)
    assert fitted.form == form
    assert_close(values.flip(0), torch.linalg.svdvals(rows).square())
    assert_close((values * energies).sum(), (rows.T @ rows @ weights).square().sum())


@pytest.mark.parametrize("right_multiplied", [False, True])
def test_the_kronecker_form_is_exact_where_the_curvature_is_a_kronecker_product(right_multiplied):
    class Projection(nn.Linear):
        def forward(self, x):
            return x @ self.weight if right_multiplied else super().forward(x)

    model, mixing = Projection(3, 3, bias=False).double(), torch.randn(3, 3).double()
    data, queries = (torch.randn(40, 3).double() @ mixing, torch.randn(40, 3)), torch.randn(5, 3).double()
    found = pk.posterior(model, data, Gaussian(0.3), prior_std=2, method="kronecker").predict(queries)
    assert_close(latent_variance(found), mean_diagonal(naive.covariance(model, Gaussian(0.3), data, queries, 2)))


def test_the_kronecker_form_does_not_depend_on_which_way_round_a_weight_is_stored():
    class Transposed(nn.Linear):
        def forward(self, x):
            return x @ self.weight

    plain, transposed = nn.Linear(4, 3, bias=False).double(), Transposed(3, 4, bias=False).double()
    transposed.weight.data = plain.weight.data.T.contiguous()
    x, y = torch.randn(40, 4).double(), torch.randint(3, (40,))
    expected, found = (pk.posterior(model, (x, y), Categorical(), method="kronecker") for model in (plain, transposed))
    assert_close(found.predict(x).logit_variance, expected.predict(x).logit_variance)


def test_a_side_too_wide_for_a_basis_is_exact_on_one_hot_inputs(monkeypatch):
    monkeypatch.setattr(kronecker, "_WIDEST_BASIS", 4)
    model, words = nn.Linear(9, 2, bias=False).double(), torch.eye(9).double()
    data = words[torch.randint(8, (50,))], torch.randn(50, 2)
    found = pk.posterior(model, data, Gaussian(0.3), prior_std=2, method="kronecker").predict(words)
    assert_close(latent_variance(found), mean_diagonal(naive.covariance(model, Gaussian(0.3), data, words, 2)))


def test_random_probes_of_many_classes_agree_with_the_full_information(monkeypatch):
    model, data = mlp(12), (torch.randn(3000, 3), torch.randint(12, (3000,)))
    full = pk.posterior(model, data, Categorical(), method="kronecker").predict(data[0][:20])
    monkeypatch.setattr("pathkernel.uncertainty.fitting._PROBES", 6000)
    probed = pk.posterior(model, data, Categorical(), method="kronecker").predict(data[0][:20])
    assert not torch.equal(probed.logit_variance, full.logit_variance)
    assert_close(probed.logit_variance, full.logit_variance, rtol=0.05, atol=0)


def test_the_evidence_of_a_linear_model_matches_scikit_learn():
    x = torch.randn(200, 8).double()
    y = x @ torch.randn(8).double() + 2 * torch.randn(200)
    model = nn.Linear(8, 1, bias=False).double()
    model.weight.data = torch.linalg.lstsq(x, y[:, None]).solution.T
    reference = BayesianRidge(fit_intercept=False, tol=1e-9).fit(x.numpy(), y.numpy())
    fitted = pk.posterior(model, (x, y), Gaussian())
    assert fitted.prior_std == pytest.approx(reference.lambda_**-0.5, rel=0.03)
    assert fitted.predict(3 * x).stddev.numpy() == pytest.approx(reference.predict(3 * x.numpy(), True)[1], rel=2e-3)


@pytest.mark.parametrize("method", ["exact", "kronecker"])
def test_each_target_gets_its_own_noise(method):
    model, x, noise = mlp(2), torch.randn(2000, 3), torch.tensor([0.01, 5.0])
    y = model(x).detach() + noise * torch.randn(2000, 2)
    found = pk.posterior(model, (x, y), Gaussian(), method=method).predict(x[:1]).noise[0].sqrt()
    assert_close(found.float(), noise, rtol=0.06, atol=0)


@pytest.mark.parametrize("method", ["exact", "kronecker"])
def test_noise_that_varies_is_told_from_inputs_that_are_new(method):
    def draw(count):
        x = 2 * torch.rand(count, 1) - 1
        return x, (3 * x).sin() + (0.25 + 0.2 * x) * torch.randn(count, 1)

    data, (x, y), likelihood = draw(400), draw(2000), HeteroscedasticGaussian()
    fitted = pk.posterior(trained(mlp(2, 1, 16), likelihood, data), data, likelihood, method=method)
    low, high = fitted.predict(x).interval(0.9)
    assert 0.86 < ((low < y[:, 0]) & (y[:, 0] < high)).double().mean() < 0.94
    at = fitted.predict(torch.tensor([[-0.7], [0.7], [-3.0]]))
    assert_close(at.noise[:2].sqrt().float(), torch.tensor([0.11, 0.39]), rtol=0.25, atol=0)
    assert at.model_uncertainty[2] > 20 * at.model_uncertainty[0]


def test_unseen_digits_are_the_uncertain_ones():
    x, y = (torch.tensor(part) for part in load_digits(return_X_y=True))
    x, seen, train = x.float() / 16, y < 5, torch.arange(len(y)) % 2 == 0
    data = x[seen & train], y[seen & train]
    fitted = pk.posterior(trained(mlp(5, 64, 32), Categorical(), data), data, Categorical(), method="kronecker")
    prediction = fitted.predict(x[~train])
    assert roc_auc_score(~seen[~train], prediction.model_uncertainty) > 0.9
    assert (prediction.mode == y[~train])[seen[~train]].double().mean() > 0.97


def test_held_out_data_corrects_overconfidence():
    model, x = nn.Linear(3, 3), torch.randn(4000, 3)
    truth = torch.distributions.Categorical(logits=3 * model(x).detach())
    y = truth.sample()
    for weight in model.parameters():
        weight.data *= 12
    fitted = pk.posterior(model, (x[:2000], y[:2000]), Categorical())
    assert (fitted.predict(x).probs - truth.probs).abs().mean() > 0.1
    assert (fitted.calibrated((x[2000:], y[2000:])).predict(x).probs - truth.probs).abs().mean() < 0.015


def test_held_out_data_corrects_the_noise():
    model, x = nn.Linear(3, 1), torch.randn(2000, 3)
    fitted = pk.posterior(model, (x, model(x) + 0.1 * torch.randn(2000, 1)), Gaussian())
    calibrated = fitted.calibrated((x, model(x) + 0.5 * torch.randn(2000, 1)))
    assert float(calibrated.predict(x[:1]).stddev) == pytest.approx(0.5, rel=0.05)


@each_form
def test_the_form_of_the_data_and_the_budget_do_not_matter(count, method, form):
    model, x, y = mlp(1).double(), torch.randn(count, 3).double(), torch.randn(count).double()
    expected = pk.posterior(model, (x, y), Gaussian(), method=method).predict(x)
    for data in [
        (x, y[:, None]),
        (pd.DataFrame(x.numpy()), pd.Series(y.numpy())),
        (x.tolist(), y.tolist()),
        TensorDataset(x, y),
        DataLoader(TensorDataset(x, y), batch_size=11, shuffle=True),
        zip(x.split(23), y.split(23), strict=True),
    ]:
        fitted = pk.posterior(model, data, Gaussian(), method=method, memory="40kB")
        assert fitted.form == form
        assert_close(fitted.predict(x.numpy()).parts, expected.parts)


def test_a_model_may_overwrite_its_input_and_squeeze_its_output():
    class Careless(nn.Linear):
        def forward(self, x):
            return super().forward(x.mul_(2)).squeeze()

    careless, plain, x, y = Careless(3, 4), nn.Linear(3, 4), torch.randn(9, 3), torch.randint(4, (9,))
    plain.load_state_dict(careless.state_dict())
    expected = pk.posterior(plain, (2 * x, y), Categorical()).predict(2 * x[:1])
    assert_close(pk.posterior(careless, (x, y), Categorical()).predict(x[:1]).parts, expected.parts)


def test_the_activations_of_frozen_layers_count_against_the_budget():
    model, rows = nn.Sequential(mlp(2, width=5000).requires_grad_(False), nn.Linear(2, 1)), []
    model.register_forward_hook(lambda module, inputs, outputs: rows.append(len(outputs)))
    pk.posterior(model, (torch.randn(200, 3), torch.randn(200)), Gaussian(), memory="2MB").predict(torch.randn(200, 3))
    assert max(rows) * 2 * 5000 * 4 <= 2e6


def test_inputs_may_be_several_or_named():
    model, a, b, y = nn.Bilinear(2, 3, 1), torch.randn(9, 2), torch.randn(9, 3), torch.randn(9)
    several = pk.posterior(model, (a, b, y), Gaussian()).predict((a, b))
    named = pk.posterior(model, {"input1": a, "input2": b, "labels": y}, Gaussian()).predict({"input1": a, "input2": b})
    assert_close(several.mean.float(), model(a, b)[:, 0])
    assert_close(several.parts, named.parts)


@each_form
def test_a_state_round_trips_through_safetensors(count, method, form):
    model, x, y = mlp(3), torch.randn(count, 3), torch.randint(3, (count,))
    fitted = pk.posterior(model, (x, y), Categorical(), method=method).calibrated((x, y))
    state = safetensors.torch.load(safetensors.torch.save(fitted.state_dict()))
    restored = Posterior.from_state_dict(state, model, Categorical())
    assert restored.form == form
    assert_close(restored.predict(x).parts, fitted.predict(x).parts)
    with pytest.raises(pk.PathKernelError, match="other weights"):
        Posterior.from_state_dict(state, mlp(3), Categorical())
    with pytest.raises(pk.PathKernelError, match="incomplete"):
        Posterior.from_state_dict({key: state[key] for key in state if "values" not in key}, model, Categorical())


@each_form
def test_the_default_dtype_does_not_matter(count, method, form):
    model, x, y = mlp(3), torch.randn(count, 3), torch.randint(3, (count,))

    def answers():
        process = pk.GaussianProcess(pk.tangent_kernel(model), task="classification").fit(x, y)
        fitted = pk.posterior(model, (x, y), Categorical(), method=method)
        return process.predict(x).probs, fitted.predict(x).probs, pk.ntk(model)(x)

    expected = answers()
    torch.set_default_dtype(torch.float64)
    try:
        assert_close(answers(), expected, rtol=1e-4, atol=1e-5)
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_model_and_the_posterior_leave_each_other_alone():
    model, x, y = naive.convolutional(), torch.randn(20, 1, 4, 4), torch.randint(3, (20,))
    before, seed = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    fitted = pk.posterior(model, TensorDataset(x, y), Categorical())
    expected = fitted.predict(x).parts
    assert model.training
    assert torch.equal(torch.get_rng_state(), seed)
    assert_close(model.state_dict(), before)
    trained(model, Categorical(), (x, y), steps=3)
    assert_close(fitted.predict(x).parts, expected)


@each_form
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_frozen_model_in_an_evaluation_block_gives_the_same_posterior(mode, count, method, form):
    model, x, y = mlp(3), torch.randn(count, 3), torch.randint(3, (count,))
    expected = pk.posterior(model, (x, y), Categorical(), method=method).predict(x)
    with mode():
        found = pk.posterior(model.requires_grad_(False), (x + 0, y), Categorical(), method=method).predict(x + 0)
    assert_close(found.parts, expected.parts)


@each_form
@pytest.mark.parametrize("noise", [None, 0.0])
@pytest.mark.parametrize("case", ["duplicates", "unscaled", "constant", "perfect fit", "zero weights"])
def test_degenerate_data_gives_a_proper_distribution(case, noise, count, method, form):
    model, x, y = mlp(1), torch.randn(count, 3), torch.randn(count)
    if case == "duplicates":
        x = x[:2].repeat(count // 2, 1)
    elif case == "unscaled":
        x, y = x * torch.tensor([1e-6, 1, 1e6]), 1e6 * y
    elif case == "constant":
        y = torch.full_like(y, 3.0)
    else:
        if case == "zero weights":
            nn.utils.vector_to_parameters(torch.zeros(31), model.parameters())
        y = model(x).detach()[:, 0]
    prediction = pk.posterior(model, (x, y), Gaussian(noise), method=method).predict(x)
    assert_close(prediction.mean.float(), model(x)[:, 0])
    assert prediction.log_prob(y).isfinite().all()
    assert (prediction.model_uncertainty >= 0).all()
    error = (prediction.mean - y).square().mean().sqrt()
    if noise is None:
        assert error <= prediction.stddev.mean() <= 2 * error + 1e-3
    else:
        assert prediction.noise.max() < 1e-8 * (1 + prediction.model_uncertainty.max() + x.square().max())


def test_without_noise_the_training_inputs_are_certain_and_others_are_not():
    model, x = mlp(1, width=50), torch.randn(12, 3)
    variance = pk.posterior(model, (x[:8], model(x[:8])), Gaussian(noise=0)).predict(x).variance
    assert variance[:8].max() < 1e-6 * variance[8:].min()


def test_a_small_budget_takes_the_kronecker_form_unless_told_to_be_exact():
    model, data = mlp(1, width=30), (torch.randn(200, 3), torch.randn(200))
    assert pk.posterior(model, data, Gaussian(), memory="100kB").form == "kronecker"
    with pytest.raises(pk.PathKernelError, match="Raise `memory`"):
        pk.posterior(model, data, Gaussian(), memory="100kB", method="exact")


X, Y = torch.ones(4, 3), torch.zeros(4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": X}, r"\(inputs, targets\)"),
        ({"data": []}, "no examples"),
        ({"data": (X, Y[:3])}, "4 inputs"),
        ({"data": (X, Y / 0)}, "targets are NaN"),
        ({"data": (X * torch.nan, Y)}, "missing values"),
        ({"likelihood": "regression"}, "not a likelihood"),
        ({"likelihood": Gaussian}, "not a likelihood"),
        ({"likelihood": Categorical(), "model": mlp(2), "data": (X, Y + 2)}, "from 0 to 1"),
        ({"model": nn.Sequential(mlp(4), nn.Unflatten(1, (2, 2)))}, "one row for each example"),
        ({"model": nn.Tanh()}, "no weights"),
        ({"prior_std": 0}, "positive"),
        ({"method": "kfac"}, "'kronecker'"),
    ],
)
def test_bad_input_is_refused_by_name(change, message):
    with pytest.raises(pk.PathKernelError, match=message):
        pk.posterior(**{"model": mlp(1), "data": (X, Y), "likelihood": Gaussian(), **change})


def test_inputs_may_be_whole_numbers_in_one_dimension():
    model, x, y = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1)), torch.arange(9), torch.randn(9)
    column = x[:, None].float()
    expected = pk.posterior(model, (column, y), Gaussian()).predict(column)
    assert_close(pk.posterior(model, (x.numpy(), y), Gaussian()).predict(x.tolist()).variance, expected.variance)
    assert_close(pk.ensemble([model], Gaussian(1)).predict(x).mean, expected.mean)
    with pytest.raises(pk.PathKernelError, match="fails on these examples"):
        pk.posterior(model, (torch.ones(9, 2), y), Gaussian())


def test_a_model_may_hold_results_of_its_last_pass():
    model, x = nn.utils.spectral_norm(nn.Linear(2, 1)), torch.randn(9, 2)
    targets = model(x).detach()
    assert_close(pk.posterior(model, (x, targets), Gaussian(1)).predict(x).mean.float(), targets[:, 0])
