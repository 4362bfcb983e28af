import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import pathkernel as pk
from pathkernel.uncertainty.likelihoods import Bernoulli, Categorical, Gaussian, HeteroscedasticGaussian
from tests.uncertainty.naive import mlp


def test_the_spread_of_the_means_is_model_uncertainty_and_the_rest_is_noise():
    models, x = [mlp(2).double() for _ in range(4)], torch.randn(300, 3).double()
    means, widths = torch.stack([model(x).detach() for model in models]).unbind(2)
    prediction = pk.ensemble(models, HeteroscedasticGaussian()).predict(x)
    assert_close(prediction.mean, means.mean(0))
    assert_close(prediction.model_uncertainty, means.var(0, correction=0))
    assert_close(prediction.noise, F.softplus(widths).square().mean(0), atol=1e-5, rtol=0)
    assert_close(prediction.noise + prediction.model_uncertainty, prediction.variance)


@pytest.mark.parametrize(("likelihood", "outputs"), [(Categorical(), 4), (Bernoulli(), 1)])
def test_disagreement_about_classes_is_the_mutual_information(likelihood, outputs):
    models, x = [mlp(outputs).double() for _ in range(4)], torch.randn(7, 3).double()
    logits = torch.stack([model(x).detach() for model in models])
    probs = (F.pad(logits, (1, 0)) if outputs == 1 else logits).softmax(2)
    prediction = pk.ensemble(models, likelihood).predict(x)
    assert_close(prediction.log_prob(torch.ones(7, dtype=torch.long)), probs.mean(0)[:, 1].log())
    expected = torch.special.entr(probs.mean(0)).sum(1) - torch.special.entr(probs).sum(2).mean(0)
    assert_close(prediction.model_uncertainty, expected)
    assert_close(
        prediction.logit_variance, likelihood.latent(logits.flatten(0, 1)).view_as(logits).var(0, correction=0).mean(1)
    )


def test_an_ensemble_of_posteriors_adds_their_disagreement_to_their_own_uncertainty():
    x, y = torch.randn(20, 3), torch.randn(20, 2)
    members = [pk.posterior(mlp(2), (x, y), Gaussian()) for _ in range(2)]
    members.append(pk.GaussianProcess(pk.nngp(mlp(2))).fit(x, y))
    each, mixture = [member.predict(x) for member in members], pk.ensemble(members).predict(x)
    own = torch.stack([one.model_uncertainty for one in each]).mean(0)
    assert_close(mixture.model_uncertainty, own + torch.stack([one.mean for one in each]).var(0, correction=0))
    assert_close(mixture.log_prob(y).exp(), torch.stack([one.log_prob(y).exp() for one in each]).mean(0))


def test_intervals_of_a_mixture_hold_their_share_of_its_samples():
    prediction = pk.ensemble([mlp(1) for _ in range(3)], Gaussian(noise=0.05)).predict(torch.randn(4, 3))
    (low, high), samples = prediction.interval(0.8), prediction.sample((20_000,))
    for tail in (samples < low, samples > high):
        assert_close(tail.float().mean(0), torch.full((4,), 0.1), atol=0.01, rtol=0)
    with pytest.raises(pk.PathKernelError, match="between 0 and 1"):
        prediction.interval(80)


def test_members_predict_in_eval_mode_and_are_left_as_they_were():
    model, x = nn.Sequential(nn.Dropout(), nn.Linear(3, 1)), torch.randn(5, 3)
    prediction = pk.ensemble([model, model], Gaussian(noise=0)).predict(x)
    assert model.training
    assert not prediction.model_uncertainty.any()
    assert_close(prediction.interval()[0].float(), model.eval()(x)[:, 0])


@pytest.mark.parametrize(
    ("models", "likelihood", "message"),
    [
        ([], Gaussian(1), "at least one"),
        (mlp(1), Gaussian(1), "list of models"),
        ([mlp(1)], None, "not a likelihood"),
        ([mlp(1)], Gaussian(), "do not know their noise"),
        ([mlp(2), mlp(3)], Categorical(), "one task"),
        (["model.pt"], Categorical(), "torch.nn.Module"),
    ],
)
def test_bad_members_are_refused_by_name(models, likelihood, message):
    with pytest.raises(pk.PathKernelError, match=message):
        pk.ensemble(models, likelihood).predict(torch.ones(2, 3))


@pytest.mark.parametrize(
    ("last", "width", "likelihood"),
    [(torch.nn.Softmax(1), 2, pk.likelihoods.Categorical()), (torch.nn.Sigmoid(), 1, pk.likelihoods.Bernoulli())],
)
def test_probabilities_are_not_taken_for_logits(last, width, likelihood):
    model, x, y = torch.nn.Sequential(torch.nn.Linear(3, width), last), torch.randn(6, 3), torch.arange(6) % 2
    for predict in (
        lambda: pk.posterior(model, (x, y), likelihood),
        lambda: pk.ensemble([model], likelihood).predict(x),
    ):
        with pytest.raises(pk.PathKernelError, match="takes logits"):
            predict()
