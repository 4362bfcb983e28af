"""A loss that is one number is split into the losses that its author would have written for each example."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import pathkernel as pk
from pathkernel.core.reductions import trace, unreduced
from tests.loops import Unrecorded, followed, fresh, full_batch, replayed
from tests.models import classify
from tests.training import assert_same_state, penalty

B, T, C = 4, 6, 3
CLASS_WEIGHTS = torch.tensor([0.3, 1.0, 2.1])


def tokens(model, batch, **options):
    return F.cross_entropy(model(batch[0]).transpose(1, 2), batch[1], reduction="none", **options)


def flat(model, batch, **options):
    return F.cross_entropy(model(batch[0]).view(-1, C), batch[1].view(-1), **options)


def squares(model, batch):
    return (model(batch[0]) - batch[0]).square().sum((1, 2))


def selected(model, batch):
    kept = batch[1] >= 0
    return F.cross_entropy(model(batch[0])[kept], batch[1][kept])


def masked(model, batch):
    mask = batch[1].view(-1) >= 0
    return (flat(model, batch, reduction="none") * mask).sum() / mask.sum()


def accumulated(model, batch):
    total = 0.0
    total += flat(model, batch, reduction="sum")
    total += 0.5 * model(batch[0]).square().sum()
    total /= len(batch[0])
    return total


def paired(model, batch):
    """As DPO scores the chosen and the rejected answer in one pass."""
    chosen, rejected = model(torch.cat([batch[0], -batch[0]]))[..., 0].sum(1).chunk(2)
    return -F.logsigmoid(chosen - rejected).mean()


def chunked(model, batch):
    def part(inputs, labels):
        return F.cross_entropy(model(inputs), labels, reduction="sum")

    pairs = zip(batch[0].view(-1, C).split(5), batch[1].view(-1).split(5), strict=True)
    return torch.stack([checkpoint(part, *pair, use_reentrant=False) for pair in pairs]).sum() / 7


def reordered(model, batch):
    order = batch[0][:, 0, 0].argsort()
    return flat(model, (batch[0][order], batch[1][order]))


# Each reduced loss, and what it gives for each example alone, summed over tokens.
CASES = {
    "tokens": (flat, tokens),
    "sum": (lambda m, b: flat(m, b, reduction="sum") / 17, tokens),
    "class_weights": (lambda m, b: flat(m, b, weight=CLASS_WEIGHTS), tokens),
    "smoothing": (lambda m, b: flat(m, b, label_smoothing=0.1), lambda m, b: tokens(m, b, label_smoothing=0.1)),
    "module": (lambda m, b: nn.CrossEntropyLoss()(m(b[0]).transpose(1, 2), b[1]), tokens),
    "time_first": (
        lambda m, b: F.nll_loss(m(b[0].transpose(0, 1)).log_softmax(2).flatten(0, 1), b[1].T.flatten()),
        tokens,
    ),
    "shifted": (
        lambda m, b: F.cross_entropy(m(b[0])[:, :-1].reshape(-1, C), b[1][:, 1:].reshape(-1)),
        lambda m, b: tokens(m, (b[0][:, :-1], b[1][:, 1:])),
    ),
    "selected": (selected, lambda m, b: tokens(m, b).sum(1)),
    "masked": (masked, lambda m, b: tokens(m, b).sum(1)),
    "chunked": (chunked, lambda m, b: tokens(m, b).sum(1)),
    "reordered": (reordered, lambda m, b: tokens(m, b).sum(1)),
    "one_by_one": (
        lambda m, b: sum(F.cross_entropy(m(b[0][row]), b[1][row], reduction="sum") for row in range(B)) / B,
        lambda m, b: tokens(m, b).sum(1),
    ),
    "mse": (lambda m, b: F.mse_loss(m(b[0]), b[0]), lambda m, b: squares(m, b) / (T * C)),
    "root": (lambda m, b: F.mse_loss(m(b[0]), b[0]).sqrt(), lambda m, b: (squares(m, b) / (T * C)).sqrt()),
    "bce": (
        lambda m, b: F.binary_cross_entropy_with_logits(m(b[0]), b[0].sigmoid()),
        lambda m, b: F.binary_cross_entropy_with_logits(m(b[0]), b[0].sigmoid(), reduction="none").mean((1, 2)),
    ),
    "batchmean": (
        lambda m, b: F.kl_div(m(b[0]).log_softmax(2), b[0].softmax(2), reduction="batchmean"),
        lambda m, b: F.kl_div(m(b[0]).log_softmax(2), b[0].softmax(2), reduction="none").sum((1, 2)),
    ),
    "negated": (lambda m, b: -0.5 * torch.mean(-squares(m, b)), lambda m, b: squares(m, b) / 2),
    "two_terms": (accumulated, lambda m, b: tokens(m, b).sum(1) + 0.5 * m(b[0]).square().sum((1, 2))),
    "two_means": (
        lambda m, b: F.mse_loss(m(b[0]), b[0]) + 0.1 * m(b[0]).abs().sum((1, 2)).mean(),
        lambda m, b: squares(m, b) / (T * C) + 0.1 * m(b[0]).abs().sum((1, 2)),
    ),
    "small_term_first": (
        lambda m, b: 0.01 * m(b[0]).square().mean() + F.cross_entropy(m(b[0][:, 0]), b[1][:, 0]),
        lambda m, b: 0.01 * m(b[0]).square().mean((1, 2)) + tokens(m, b)[:, 0],
    ),
    "flooded": (
        lambda m, b: (F.cross_entropy(m(b[0][:, 0]), b[1][:, 0]) - 5).abs() + 5,
        lambda m, b: (tokens(m, b)[:, 0] - 5).abs() + 5,
    ),
    "squared_norm": (lambda m, b: (m(b[0]) - b[0]).norm(2).pow(2) / len(b[0]), squares),
    "paired": (paired, lambda m, b: -F.logsigmoid((m(b[0]) - m(-b[0]))[..., 0].sum(1))),
    "penalty": (lambda m, b: flat(m, b) + 0.1 * m.weight.square().sum() + m.bias.norm(), tokens),
}


def sequences():
    labels = torch.randint(C, (B, T))
    labels[0, 2:] = labels[2, 5:] = -100
    return nn.Linear(C, C), (torch.randn(B, T, C), labels)


@pytest.mark.parametrize("name", CASES)
def test_each_examples_loss_and_the_gradient_are_found(name):
    (reduced, by_hand), (model, batch) = CASES[name], sequences()
    torch.testing.assert_close(unreduced(reduced)(model, batch), by_hand(model, batch))
    traced, parameters = trace(reduced, model, batch), list(model.parameters())
    split = traced.split(B, time_first=False)
    expected = torch.autograd.grad(traced.result, parameters, retain_graph=True, materialize_grads=True)
    found = torch.autograd.grad((split.losses * split.weights(torch.ones(()))).sum() + traced.penalty(), parameters)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("name", CASES)
def test_training_and_its_replay_keep_every_bit(name, tmp_path):
    loss, (plain, batch) = CASES[name][0], sequences()
    model = copy.deepcopy(plain)

    def train(rec, optimizer):
        for _ in range(4):
            optimizer.zero_grad()
            (rec.loss(batch, range(B)) / 3).backward()
            optimizer.step()

    train(Unrecorded(plain, loss), optim.Adam(plain.parameters(), lr=0.1))
    optimizer = optim.Adam(model.parameters(), lr=0.1)
    with pk.record(tmp_path, model, optimizer, loss) as rec:
        train(rec, optimizer)
    assert_same_state(model, plain)
    assert_same_state(replayed(tmp_path, nn.Linear(C, C), loss).model, plain)


@pytest.mark.parametrize("case", ["mlp", "cnn_batch_norm"])
def test_answers_are_those_of_the_loss_for_each_example(case, tmp_path):
    def loop(rec, model, optimizer, data):
        for rows in torch.arange(10).repeat(2).split(4):
            optimizer.zero_grad()
            rec.loss((data[0][rows], data[1][rows]), rows).mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()

    def reduced(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], label_smoothing=0.1)

    def by_hand(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], label_smoothing=0.1, reduction="none")

    (run, why), (other, expected) = (
        followed(tmp_path / f.__name__, loop, loss=f, case=case) for f in (reduced, by_hand)
    )
    queries = tuple(part[:2] for part in fresh(case)[2])
    torch.testing.assert_close(why.prediction, expected.prediction)
    torch.testing.assert_close(why.contributions, expected.contributions)
    torch.testing.assert_close(run.retrain(drop=[3]).state_dict(), other.retrain(drop=[3]).state_dict())
    torch.testing.assert_close(*(each.effects(queries, curvature="exact").values for each in (run, other)))


def train_in_fours(rec, optimizer, data):
    for rows in torch.arange(10).repeat(2).split(4):
        optimizer.zero_grad()
        total = rec.loss((data[0][rows], data[1][rows]), rows).mean()
        (total + rec.regularizer() if getattr(rec, "regularized", False) else total).backward()
        optimizer.step()


@pytest.mark.parametrize("case", ["mlp", "cnn_batch_norm"])
def test_a_penalty_inside_the_loss_is_the_regulariser(case, tmp_path):
    runs = []
    for loss, regularizer in [(lambda m, b: classify(m, b).mean() + penalty(m), None), (classify, penalty)]:
        model, optimizer, data = fresh(case)
        with pk.record(tmp_path / str(len(runs)), model, optimizer, loss, regularizer=regularizer) as rec:
            rec.regularized = regularizer is not None
            train_in_fours(rec, optimizer, data)
        runs.append(pk.load(tmp_path / str(len(runs)), model, loss, regularizer=regularizer))
    found, expected = (run.explain(data) for run in runs)
    for part in ("prediction", "contributions", "regularization"):
        torch.testing.assert_close(getattr(found, part), getattr(expected, part))
    torch.testing.assert_close(*(run.retrain(drop=[3]).state_dict() for run in runs))
    torch.testing.assert_close(*(run.effects(data, curvature="exact").values for run in runs))


def test_other_labels_change_the_divisor_of_class_weights(tmp_path):
    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], weight=CLASS_WEIGHTS.double())

    run, _ = followed(tmp_path, lambda rec, _, *others: train_in_fours(rec, *others), loss=loss)
    plain, optimizer, (x, y) = fresh()
    y[3] = (y[3] + 1) % C
    train_in_fours(Unrecorded(plain, loss), optimizer, (x, y))
    torch.testing.assert_close(run.retrain(relabel={3: int(y[3])}).state_dict(), plain.state_dict())


def test_a_loss_that_is_no_sum_is_explained_and_has_no_what_ifs(tmp_path):
    def loss(model, batch):
        return classify(model, batch).mean().sqrt()

    run, why = followed(tmp_path, lambda rec, _, *others: train_in_fours(rec, *others), loss=loss)
    queries = tuple(part[:3] for part in fresh()[2])
    torch.testing.assert_close(why.prediction, -classify(run.model(), queries).sqrt().detach())
    with pytest.raises(pk.PathKernelError, match="no weighted sum"):
        run.retrain(drop=[3])


def test_a_loss_without_trained_weights_or_autograd_is_split_too():
    model, batch = sequences()
    expected = tokens(model, batch).detach()
    with torch.no_grad():
        torch.testing.assert_close(unreduced(flat)(model, batch), expected)
    torch.testing.assert_close(unreduced(flat)(model.requires_grad_(False), batch), expected)
    torch.testing.assert_close(unreduced(flat)(model, (batch[0][:1], batch[1][:1])), expected[:1])


def test_inputs_that_the_loss_makes_from_texts_belong_to_the_examples():
    def loss(model, batch):
        inputs = torch.tensor([[float(len(text))] * C for text in batch])
        return model(inputs).square().mean()

    model, texts = nn.Linear(C, C), ["a", "bb", "cccc", "ddd"]
    expected = model(torch.tensor([1.0, 2, 4, 3])[:, None].expand(B, C)).square().mean(1)
    torch.testing.assert_close(unreduced(loss)(model, texts), expected)


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        context.save_for_backward(values)
        return values.square().sum()

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient * context.saved_tensors[0]


@pytest.mark.parametrize(
    ("loss", "match"),
    [
        (lambda m, b: m(b[0]).norm(), "reduced to one number by norm"),
        (lambda m, b: flat(m, b) + Fused.apply(m(b[0])), "custom autograd Function"),
        (lambda m, b: m(b[0][:, :B]).mean(0).square().sum(), "cannot be traced"),  # with an axis as long as the batch
        (lambda m, b: m(torch.randn(B, C)).mean(), "regularizer="),
    ],
)
def test_a_number_without_parts_is_refused(loss, match):
    with pytest.raises(pk.PathKernelError, match=match):
        unreduced(loss)(*sequences())


def test_a_reduction_inside_compiled_code_is_split_in_the_replay(tmp_path):
    class WithLoss(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = fresh()[0]

        def forward(self, x, y):
            return F.cross_entropy(self.net(x), y)

    data, found = fresh()[2], []
    for name, wrap in [("compiled", lambda model: torch.compile(model, backend="aot_eager")), ("eager", lambda m: m)]:
        model = WithLoss()
        optimizer = optim.SGD(model.parameters(), lr=0.1)
        with pk.record(tmp_path / name, wrap(model), optimizer, lambda model, batch: model(*batch)) as rec:
            full_batch(rec, optimizer, data, 4)
        found.append(pk.load(tmp_path / name, model, lambda model, batch: model(*batch)).explain(data))
    torch.testing.assert_close(found[0].contributions, found[1].contributions)
    torch.testing.assert_close(found[0].prediction, -classify(model.net, data).detach())


def test_examples_that_a_mask_picks_from_a_larger_batch_are_refused(tmp_path):
    model, optimizer, data = fresh()
    rec = pk.record(tmp_path, model, optimizer, lambda m, batch: classify(m, batch)[batch[2]].mean())
    with pytest.raises(pk.PathKernelError, match="mask picks the 4 examples"), rec:
        rec.loss((*data, torch.arange(10) < 4), ids=range(4))
