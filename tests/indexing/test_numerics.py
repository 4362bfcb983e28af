"""The index's parts against naive versions in float64."""

import copy

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import pathkernel as pk
from pathkernel.gradients import Dense, ExampleGradients
from pathkernel.gradients.factors import Lookup, Outer, Sum
from pathkernel.gradients.kronecker import Factor, LowRankFactor, add_to_factors, transform
from pathkernel.indexing.basis import Basis
from pathkernel.indexing.fitting import BasisFit
from pathkernel.indexing.roots import losses_and_logits, root_values
from tests.indexing.jobs import flat, gradients_by_example, relative_error
from tests.models import MODELS

CPU = torch.device("cpu")


def random(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def forms(height=9, width=7, positions=5):
    shape = torch.Size((height, width))
    outer = Outer(random(3, positions, height), random(3, positions, width), shape)
    lookup = Lookup(torch.randint(height, (3, positions)), random(3, positions, width), shape)
    dense = Dense(random(3, height, width))
    return [outer, lookup, dense, Sum([outer, lookup]), Sum([lookup, dense])]


@pytest.mark.parametrize("sizes", [(1, 7), (9, 1), (4, 4), (None, 3), (2, None)])
def test_every_order_of_a_transform_gives_the_plain_product(sizes):
    left, right = (None if size is None else random(size, side) for size, side in zip(sizes, (9, 7), strict=True))
    for gradient in forms():
        expected = gradient.dense() if left is None else left @ gradient.dense()
        torch.testing.assert_close(transform(gradient, left, right), expected if right is None else expected @ right.T)


def test_factors_are_the_gradients_own_second_moments():
    for gradient in [*forms(), *forms(positions=12)]:
        factors = Factor(9, torch.float64, CPU), Factor(7, torch.float64, CPU)
        add_to_factors(*factors, gradient)
        for factor, matrices in zip(factors, (gradient.dense(), gradient.dense().mT), strict=True):
            values, vectors = factor.eigen()
            torch.testing.assert_close(vectors.T * values @ vectors, (matrices @ matrices.mT).sum(0))


def test_a_low_rank_factor_finds_the_leading_eigenvectors():
    rows = random(2000, 300) / torch.arange(1, 301) @ torch.linalg.qr(random(300, 300)).Q
    factor = LowRankFactor(300, 32, torch.float64, CPU)
    for part in (rows[:500], rows):
        factor.restart()
        factor.add(part, part)
    values, vectors = factor.eigen()
    exact_values, exact_vectors = torch.linalg.eigh(rows.T @ rows)
    torch.testing.assert_close(values[:8], exact_values.flip(0)[:8], rtol=0.01, atol=0)
    assert (vectors[:8] * exact_vectors.T.flip(0)[:8]).sum(1).abs().min() > 0.99
    assert factor.trace() == pytest.approx(float(exact_values.sum()))


def test_the_leading_directions_are_those_with_the_largest_products():
    row_scales, column_scales = 0.8 ** torch.arange(20.0), 0.9 ** torch.arange(30.0)
    scales = torch.outer(row_scales, column_scales).double()
    fit = BasisFit({"weight": random(20, 30)}, 10**9)
    fit.add({"weight": Dense(torch.diag(scales.flatten()).view(600, 20, 30))})
    basis = fit.basis(50)
    images = basis.leading({"weight": Dense(torch.eye(600).double().view(600, 20, 30))}, 600).norm(dim=1)
    assert set((images > 1e-6).nonzero()[:, 0].tolist()) == set(scales.flatten().topk(50).indices.tolist())


def test_sketches_estimate_the_cosines_of_whitened_gradients():
    def gradients(count):
        shared = Outer(random(count, 2, 90) + 2, random(count, 2, 120) + 2, torch.Size((90, 120)))
        return {"wide": shared, "thin": Dense(random(count, 4, 900))}

    fit = BasisFit({"wide": random(90, 120), "thin": random(4, 900)}, 10**9)
    fit.add(gradients(500))
    basis, found = fit.basis(100), gradients(30)
    whole = F.normalize(flat({name: each.dense() for name, each in basis.whitened(found).items()}))
    sketches = F.normalize(basis.sketch(found, 30))
    assert (sketches @ sketches.T - whole @ whole.T).std() < 0.025
    raw = F.normalize(found["wide"].dense().flatten(1))
    assert (raw @ raw.T).median() > 0.5 > 0.1 > (whole @ whole.T).median().abs()  # whitening takes the common part out


HEADS = {
    "cross entropy": lambda z, y: F.cross_entropy(z, y, torch.arange(1.0, 5).double(), reduction="none"),
    "smoothed": lambda z, y: F.cross_entropy(z, y, reduction="none", label_smoothing=0.2),
    "last axis": lambda z, y: -z.log_softmax(-1).gather(1, y[:, None])[:, 0],
    "by hand": lambda z, y: z.logsumexp(1) - z.gather(1, y[:, None])[:, 0],
    "squares": lambda z, y: (z - y[:, None]) ** 2,
    "logistic": lambda z, y: F.binary_cross_entropy_with_logits(z, F.one_hot(y, 4).double(), reduction="none"),
    "poisson": lambda z, y: z.exp() - y[:, None] * z,
}


@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
def test_roots_have_the_gauss_newton_matrix_as_their_second_moment(head):
    """By the bias, that matrix is the loss's Hessian in the logits."""
    model, x, y = nn.Linear(3, 4).double(), random(2, 3), torch.tensor([1, 3])
    many = x.repeat_interleave(4000, 0), y.repeat_interleave(4000)
    losses, logits = losses_and_logits(model, lambda: head(model(many[0]), many[1]))
    roots = ExampleGradients({"bias": model.bias})(root_values(losses, logits, torch.Generator().manual_seed(0)))
    for row, found in enumerate(roots["bias"].dense().chunk(2)):
        hessian = torch.autograd.functional.hessian(lambda z: head(z[None], y[row, None]).sum(), model(x[row]))  # noqa: B023
        assert relative_error(found.T @ found / len(found), hessian) < 0.06


def test_a_loss_without_curvature_gets_the_empirical_fisher_matrix():
    model, x = nn.Linear(3, 1).double(), random(5, 3)
    losses, logits = losses_and_logits(model, lambda: model(x)[:, 0].abs())
    roots = ExampleGradients({"weight": model.weight})(root_values(losses, logits, torch.Generator()))
    torch.testing.assert_close(roots["weight"].dense()[:, 0].abs(), x.abs())


@pytest.mark.parametrize("name", MODELS)
def test_effects_are_the_formula_on_one_backward_pass_for_each_example(name, tmp_path):
    case = MODELS[name]
    early, late, data, queries = case.model().eval(), case.model().eval(), case.data(10), case.data(3)
    before = copy.deepcopy(late.state_dict())
    index = pk.build_index(tmp_path, late, case.loss, data, checkpoints=[early])
    basis = Basis.restore(load_file(tmp_path / "basis.safetensors"), CPU)

    def averaged(batch):
        found = [gradients_by_example(model, case.loss, batch) for model in (early, late)]
        return basis.leading({key: Dense((2 * found[0][key] + found[1][key]) / 3) for key in found[0]}, len(batch[0]))

    expected = averaged(queries) @ load_file(tmp_path / "curvature.safetensors")["inverse"] @ averaged(data).T
    assert relative_error(index.effects(queries).values, expected) < 2e-3
    assert relative_error(index.effects(tuple(part[:1] for part in queries)).values, expected[:1]) < 2e-3
    torch.testing.assert_close(late.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in late.parameters())


def test_effects_are_leave_one_out_changes_in_least_squares(tmp_path):
    x = random(400, 5)
    y = x @ random(5) + random(400)

    def fitted(kept):
        return torch.linalg.lstsq(x[kept], y[kept, None]).solution.T

    model = nn.Linear(5, 1, bias=False).double()
    model.weight.data = fitted(slice(None))
    index = pk.build_index(tmp_path, model, lambda m, batch: (m(batch[0])[:, 0] - batch[1]) ** 2, (x, y))
    queries = random(4, 5)
    found = index.effects((queries,), lambda m, batch: m(batch[0])[:, 0]).values
    without = torch.cat([fitted(torch.arange(400) != row) for row in range(400)])
    assert index.source == "final weights"
    assert relative_error(found, queries @ (model.weight.data - without).T) < 0.03
