import copy

import pytest
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn, optim
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import pathkernel as pk
from pathkernel.gradients.jacobians import Formed
from pathkernel.gradients.rewrites import Differentiable
from tests.gradients.test_routes import Cube
from tests.loops import fresh, full_batch
from tests.models import MODELS, Apply, classify, labelled, raw, regress
from tests.training import OPTIMIZERS, Job, assert_same_state, penalty, relative_error


def outputs(job, model):
    with torch.no_grad():
        return -job.loss(model.eval(), job.queries).reshape(3, -1).sum(1)


def assert_matches_finite_differences(job, path):
    """Along random directions in the examples' weights, by plain training with no pathkernel in it."""
    values = job.record(path).effects(job.queries, curvature="exact").values
    for direction in torch.randn(2, job.examples, dtype=torch.float64):
        up, down = (outputs(job, job.train(1 + step * direction)) for step in (1e-6, -1e-6))
        assert relative_error(values @ direction, (up - down) / 2e-6) < 1e-4


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_exact_effects_are_the_derivative_for_every_optimizer(name, tmp_path):
    assert_matches_finite_differences(Job(optimizer=OPTIMIZERS[name], clip=0.7, regularizer=penalty), tmp_path)


@pytest.mark.parametrize("optimizer", ["momentum", "adamw"])
@pytest.mark.parametrize("case", [name for name in MODELS if name != "parametrized"])
def test_exact_effects_are_the_derivative_for_every_model(case, optimizer, tmp_path):
    # Adam turns a gradient that is all rounding into noise of 1e-10, which finite differences would magnify.
    make = {"momentum": OPTIMIZERS["momentum"], "adamw": lambda p: optim.AdamW(p, lr=0.01, eps=1e-5)}[optimizer]
    assert_matches_finite_differences(Job(case, make, accumulate=1 + (case != "cnn_batch_norm"), clip=1.0), tmp_path)


@pytest.mark.parametrize("case", ["transformer", "cnn_batch_norm", "language_model"])
def test_retraining_is_plain_training_with_zero_weights(case, tmp_path):
    job = Job(case, clip=0.5, regularizer=penalty, epochs=7)
    run = job.record(tmp_path)
    assert_same_state(run.retrain(drop=[]), job.trained)
    weights = torch.ones(job.examples).double().index_fill(0, torch.tensor([1, 6]), 0)
    assert_same_state(run.retrain(drop=[1, 6]), job.train(weights))


def test_gauss_newton_follows_its_definition(tmp_path):
    model, optimizer, (x, y) = fresh(optimizer=lambda p: optim.SGD(p, lr=0.3))
    path, names = [], [name for name, _ in model.named_parameters()]
    with pk.record(tmp_path, model, optimizer, classify) as rec:
        for _ in range(6):
            path.append(nn.utils.parameters_to_vector(model.parameters()).detach())
            full_batch(rec, optimizer, (x, y), 1)

    def logits(vector):
        parts = vector.split([p.numel() for p in model.parameters()])
        values = {name: part.view_as(p) for name, part, p in zip(names, parts, model.parameters(), strict=True)}
        return torch.func.functional_call(model, values, x).flatten()

    def losses(flat):
        return F.cross_entropy(flat.view(10, 3), y, reduction="none")

    jacobian = torch.autograd.functional.jacobian
    psi, expected = -jacobian(lambda v: losses(logits(v)), nn.utils.parameters_to_vector(model.parameters()))[:3], 0
    for vector in reversed(path):
        j, hessian = (
            jacobian(logits, vector),
            torch.autograd.functional.hessian(lambda z: losses(z).mean(), logits(vector)),
        )
        expected = expected - 0.3 / 10 * psi @ jacobian(lambda v: losses(logits(v)), vector).T
        psi = psi - 0.3 * psi @ j.T @ hessian @ j
    found = pk.load(tmp_path, model, classify).effects((x[:3], y[:3]), curvature="gauss-newton")
    torch.testing.assert_close(found.values, expected)


@pytest.mark.parametrize("coupled", [False, True])
def test_a_formed_jacobian_gives_what_passes_for_each_query_give(coupled, tmp_path, monkeypatch):
    norm = nn.BatchNorm2d(3, track_running_stats=False) if coupled else nn.GroupNorm(1, 3)
    layers = nn.Conv2d(2, 3, 3), norm, nn.Tanh(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 3)
    model, data, made, make = nn.Sequential(*layers).double(), labelled(2, 9, 9)(8), [], Formed.where_cheaper
    monkeypatch.setattr(Formed, "where_cheaper", lambda *given: made.append(make(*given)) or made[-1])
    together = gauss_newton_of(tmp_path, model, classify, data)
    assert {each is None for each in made} == {coupled}
    made.clear()
    singly = pk.load(tmp_path, model, classify).effects(data, curvature="gauss-newton", memory=1).values
    assert not any(made)
    torch.testing.assert_close(together, singly, rtol=1e-9, atol=1e-12)


def test_gradient_checkpointing_does_not_change_gauss_newton(tmp_path):
    body, data = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3, track_running_stats=False)), labelled(2, 3, 3)(6)
    plain = Apply(lambda m, x: m.body(x).flatten(1), body=body).double()
    saving = Apply(lambda m, x: checkpoint(m.body, x, use_reentrant=False).flatten(1), body=copy.deepcopy(body))
    found = [gauss_newton_of(tmp_path / str(n), model, classify, data) for n, model in enumerate((plain, saving))]
    torch.testing.assert_close(*found)


def test_gauss_newton_is_exact_for_a_linear_model_with_a_learned_noise(tmp_path):
    def loss(model, batch):
        mean = model.layer(batch[0])[:, 0]
        return (mean - batch[1]) ** 2 * (-2 * model.log_noise).exp() / 2 + model.log_noise, mean

    model, data = Apply(None, layer=nn.Linear(4, 1), log_noise=raw()).double(), MODELS["regression"].data(10)
    optimizer = optim.SGD(model.parameters(), lr=0.05)
    with pk.record(tmp_path, model, optimizer, loss) as rec:
        for _ in range(8):
            optimizer.zero_grad()
            rec.loss(data, range(10))[0].mean().backward()
            optimizer.step()
    run = pk.load(tmp_path, model, loss)
    torch.testing.assert_close(*(run.effects(data, curvature=name).values for name in ("exact", "gauss-newton")))


def gauss_newton_of(path, model, loss, data):
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    with pk.record(path, model, optimizer, loss) as rec:
        full_batch(rec, optimizer, data, 6)
    return pk.load(path, model, loss).effects(data, curvature="gauss-newton").values


@pytest.mark.parametrize(
    ("forward", "loss"),
    [
        (lambda m, x: m.net(x).log_softmax(1), lambda m, b: F.nll_loss(m(b[0]), b[1], reduction="none")),
        (lambda m, x: F.softmax(m.net(x), 1), lambda m, b: F.nll_loss(m(b[0]).log(), b[1], reduction="none")),
        (None, lambda m, b: classify(m.net, b)),
    ],
    ids=["log_softmax", "softmax", "parts"],
)
def test_gauss_newton_finds_the_logits(forward, loss, tmp_path):
    net, _, data = fresh()
    found = gauss_newton_of(tmp_path / "a", Apply(forward, net=copy.deepcopy(net)), loss, data)
    torch.testing.assert_close(found, gauss_newton_of(tmp_path / "b", net, classify, data))


def test_gauss_newton_takes_outputs_that_are_made_from_each_other(tmp_path):
    def loss(model, batch):
        code, logits = model(batch[0])
        return (
            F.cross_entropy(logits, batch[1], reduction="none") + code.square().sum(1) + model.layer.bias.pow(4).sum()
        )

    model = Apply(lambda m, x: (code := m.layer(x), 2 * code), layer=nn.Linear(4, 3)).double()
    found = gauss_newton_of(tmp_path, model, loss, data := fresh()[2])
    torch.testing.assert_close(found, pk.load(tmp_path, model, loss).effects(data, curvature="exact").values)


def test_a_loss_without_curvature_in_the_outputs_has_no_gauss_newton(tmp_path):
    job = Job("gaussian_mixture")
    with pytest.raises(pk.PathKernelError, match="linear in the model's outputs"):
        job.record(tmp_path).effects(job.queries, curvature="gauss-newton")


@pytest.mark.parametrize("curvature", ["exact", "gauss-newton"])
def test_effects_survive_a_saturated_loss_and_autocast(curvature, tmp_path):
    model, optimizer, data = fresh(dtype=torch.float32, optimizer=lambda p: optim.Adam(p, lr=0.3, betas=(0.9, 0.9)))
    with pk.record(tmp_path, model, optimizer, classify) as rec:
        for _ in range(100):
            optimizer.zero_grad()
            with torch.autocast("cpu"):
                losses = rec.loss(data, range(10))
            losses.mean().backward()
            optimizer.step()
    assert losses.max() < 1e-3
    assert pk.load(tmp_path, model, classify).effects(data, curvature=curvature).values.isfinite().all()


def test_a_bias_before_batch_norm_does_not_drown_the_rest_in_float32(tmp_path):
    effects, contributions = [], []
    for dtype in (torch.float32, torch.float64):
        torch.manual_seed(0)
        job = Job("cnn_batch_norm", lambda p: optim.AdamW(p), dtype=dtype, examples=24, batch=8)
        run = job.record(tmp_path / str(dtype))
        effects.append(run.effects(job.queries, curvature="gauss-newton").values)
        contributions.append(run.explain(job.queries).contributions)
    assert relative_error(*effects) < 0.02
    assert relative_error(*contributions) < 0.05  # that bias really takes steps of noise


@pytest.mark.parametrize("curvature", ["exact", "gauss-newton"])
@pytest.mark.parametrize("case", ["cnn_batch_norm", "language_model", "bag"])
def test_budgets_do_not_change_effects(case, curvature, tmp_path):
    job = Job(case, OPTIMIZERS["momentum"], clip=1.0)
    run = job.record(tmp_path)
    roomy, tight = (run.effects(job.queries, None, "fresh", curvature=curvature, memory=size) for size in (None, 1))
    torch.testing.assert_close(tight.values, roomy.values)


def test_fresh_effects_are_the_mean_over_the_path(tmp_path):
    job = Job(examples=6, batch=6, epochs=4)
    fresh_effects = job.record(tmp_path).effects(job.queries, retraining="fresh", curvature="exact")
    each = [job.load(tmp_path, steps=steps).effects(job.queries, curvature="exact").values for steps in range(1, 5)]
    torch.testing.assert_close(fresh_effects.values, torch.stack(each).mean(0))


def test_the_curvature_is_chosen_by_how_retraining_responds(tmp_path):
    calm = Job("regression", OPTIMIZERS["sgd"], examples=40, batch=10, epochs=8)
    assert calm.record(tmp_path / "calm").effects(calm.queries).curvature == "exact"
    wild = Job("reused", lambda p: optim.AdamW(p, lr=0.2), examples=40, batch=4, epochs=12)
    run = wild.record(tmp_path / "wild")
    with pytest.warns(RuntimeWarning, match="chaotic"):
        chosen, exact = run.effects(wild.queries), run.effects(wild.queries, curvature="exact")
    assert "gauss-newton" in repr(chosen)
    assert exact.values.abs().max() > 10 * chosen.values.abs().max()


def test_verification_retrains_for_real(tmp_path):
    job = Job("regression", OPTIMIZERS["sgd"], examples=60, batch=20, epochs=5)
    check = job.record(tmp_path / "run").effects(job.queries).verify(2, queries=[2], random=3)
    table = check.to_frame()
    assert table.dropped.tolist() == ["most for", "most against", "random", "random", "random"]
    weights = torch.ones(60).double().index_fill(0, torch.tensor(table.ids[0]), 0)
    assert table.real[0] == pytest.approx(float((outputs(job, job.train(weights)) - outputs(job, job.train()))[2]))
    assert table.real[0] < 0 < table.real[1]
    assert check.correlation > 0.95
    assert f"{check.correlation:.2f}" in check.report(tmp_path / "check.html").read_text()
    assert len(check.plot(Figure().subplots()).collections) == 3


def test_valuation_is_the_mean_effect(tmp_path):
    job = Job("cnn_batch_norm", OPTIMIZERS["momentum"])
    run = job.record(tmp_path / "run")
    expected = run.effects(job.queries, retraining="fresh").values.mean(0, keepdim=True)
    for validation in (job.queries, DataLoader(TensorDataset(*job.queries), 2)):
        value = run.valuation(validation)
        torch.testing.assert_close(value.values, expected)
    assert "mean over 3 validation" in value.report(tmp_path / "value.html").read_text()
    assert len(value.verify(1, random=1).to_frame()) == 3


def test_runs_can_be_averaged(tmp_path):
    one = Job()
    other = copy.copy(one)
    other.initial = MODELS["mlp"].model()
    each = [job.record(tmp_path / name).effects(one.queries) for name, job in (("a", one), ("b", other))]
    mean = pk.average(each)
    torch.testing.assert_close(mean.values, (each[0].values + each[1].values) / 2)
    reals = [effects.verify(1, queries=[0], random=1).to_frame().real[2] for effects in (mean, *each)]
    assert reals[0] == pytest.approx((reals[1] + reals[2]) / 2)
    with pytest.raises(pk.PathKernelError, match="same queries"):
        pk.average([each[0], one.load(tmp_path / "a").effects(one.data)])


def test_what_cannot_be_differentiated_twice_is_refused(tmp_path):
    model = Apply(lambda m, x: Cube.apply(m.layer(x)) + m.layer(x), layer=nn.Linear(4, 1)).double()
    data, optimizer = MODELS["regression"].data(10), optim.SGD(model.parameters(), lr=0.001)
    with pk.record(tmp_path, model, optimizer, regress) as rec:
        full_batch(rec, optimizer, data, 3)
    run = pk.load(tmp_path, model, regress)
    for options, match in [({}, "differentiable twice"), ({"retraining": "new"}, "'same', 'fresh'")]:
        with pytest.raises(pk.PathKernelError, match=match):
            run.effects(data, **options)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_the_rewritten_embedding_bag_is_torchs(mode):
    bag = nn.EmbeddingBag(7, 3, mode=mode, padding_idx=2)
    arguments = torch.tensor([1, 2, 4, 2, 6, 6]), torch.tensor([0, 3, 3, 4]), torch.rand(6) if mode == "sum" else None
    with Differentiable(dict):
        found = bag(*arguments)
    torch.testing.assert_close(found, bag(*arguments))


def test_a_gradient_near_adams_epsilon_does_not_swamp_the_default(tmp_path):
    job = Job("mlp", lambda p: optim.AdamW(p, lr=0.01), examples=40, batch=10, epochs=5)
    model, (x, y) = job.initial, job.data
    torch.manual_seed(1)
    first = torch.randperm(40)[:10]  # the job's first batch
    for _ in range(60):  # until the batch's gradient for one bias cancels to 1e-8
        (gradient,) = torch.autograd.grad(classify(model, (x[first], y[first])).mean(), model[2].bias)
        model[2].bias.data[0] -= 4 * (gradient[0] - 1e-8)
    run = job.record(tmp_path)
    exact, chosen = (run.effects(job.queries, curvature=name) for name in ("exact", "auto"))
    real = torch.stack([outputs(job, job.train()) - outputs(job, run.retrain([id_])) for id_ in first.tolist()], 1)
    assert "first step" in chosen.reason
    assert chosen.values[:, first].norm() < 3 * real.norm() < exact.values[:, first].norm() / 100


def test_exact_effects_follow_what_a_loss_detaches(tmp_path):
    def focal(model, batch):
        losses = classify(model, batch)
        return losses * (1 - (-losses).exp().detach()) ** 2

    job = Job(optimizer=OPTIMIZERS["momentum"])
    job.loss = focal
    assert_matches_finite_differences(job, tmp_path)


def test_a_teacher_under_no_grad_has_no_exact_effects(tmp_path):
    def distilled(model, batch):
        with torch.no_grad():
            teacher = model(2 * batch[0])
        return classify(model, batch) + (model(batch[0]) - teacher).square().mean(1)

    job = Job(optimizer=OPTIMIZERS["sgd"])
    job.loss = distilled
    run = job.record(tmp_path)
    assert run.effects(job.queries).reason == "because this loss has no exact derivative"
    with pytest.raises(pk.PathKernelError, match="under no_grad"):
        run.effects(job.queries, curvature="exact")


class Scaled(torch.autograd.Function):
    """The identity, whose backward multiplies by a factor."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.factor * gradient, None


def test_gradient_reversal_has_no_exact_effects_and_a_true_custom_function_has(tmp_path):
    job = Job(optimizer=OPTIMIZERS["sgd"], epochs=1)
    job.loss = lambda model, batch: classify(lambda x: model[1:](Scaled.apply(model[0](x), factor)), batch)
    factor = 1
    assert_matches_finite_differences(job, tmp_path / "true")
    factor = -0.5
    with pytest.raises(pk.PathKernelError, match="gradient reversal"):
        job.record(tmp_path / "reversed").effects(job.queries, curvature="exact")
