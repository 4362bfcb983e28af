import json
import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.metrics import average_precision_score, f1_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pathkernel as pk
from pathkernel.audit import passes
from pathkernel.audit.models import audit_models
from pathkernel.core.batches import take
from pathkernel.results.audit import Audit
from tests.models import Apply
from tests.training import Job

SIZE = 600
WRONG = torch.arange(SIZE) % 20 == 7
NAMES = ["ant", "bee", "cat"]


def network(outputs, *after, inputs=8):
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, outputs), *after)


def recorded(path, model, loss, data, *, size=SIZE, epochs=8, ids=lambda rows: rows, rate=1e-2, **options):
    optimizer = torch.optim.Adam(model.parameters(), rate)
    with pk.record(path / "run", model, optimizer, loss) as rec:
        for rows in (rows.tolist() for _ in range(epochs) for rows in torch.randperm(size).split(64)):
            optimizer.zero_grad()
            result = rec.loss(take(data, rows), ids=ids(rows))
            (result[0] if isinstance(result, tuple) else result).mean().backward()
            optimizer.step()
    return pk.load(path / "run", model, loss, **options)


def blobs(classes):
    """Inputs, true classes, and labels of which those in WRONG are wrong."""
    true = torch.randint(classes, (SIZE,))
    inputs = 5 * F.one_hot(true, 8) + torch.randn(SIZE, 8)
    return inputs, true, torch.where(WRONG, (true + torch.randint(1, classes, (SIZE,))) % classes, true)


def cross_entropy(model, batch, **options):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none", **options)


def squared_error(model, batch):
    return (model(batch[0])[:, 0] - batch[1]) ** 2


def with_outputs(model, batch):
    logits = model[2:](model[:2](batch[0]))  # the model itself is never called
    return F.cross_entropy(logits, batch[1], reduction="none"), logits


def with_detached_outputs(model, batch):
    logits = model(batch[0])
    return F.cross_entropy(logits, batch[1], reduction="none"), logits.detach()


def by_name(model, batch):
    return cross_entropy(model, (batch[0], torch.tensor([NAMES.index(name) for name in batch[1]])))


class Masked(nn.Module):
    def forward(self, logits):
        return {"hidden": logits[:, :2], "logits": logits.masked_fill(torch.arange(4) == 3, -torch.inf)}


def same(labels):
    return labels


# Each is: classes, model, loss, and how the batch states the labels.
CLASSIFIERS = {
    "logits": (3, lambda: network(3), cross_entropy, same),
    "unused outputs": (3, lambda: network(5), cross_entropy, same),
    "smoothed and weighted": (
        3,
        lambda: network(3),
        lambda m, b: cross_entropy(m, b, label_smoothing=0.1, weight=torch.tensor([0.7, 1, 1.3])),
        same,
    ),
    "named outputs, one masked": (
        3,
        lambda: network(4, Masked()),
        lambda m, b: F.cross_entropy(m(b[0])["logits"], b[1], reduction="none"),
        same,
    ),
    "returned outputs": (3, lambda: network(3), with_outputs, same),
    "detached outputs": (3, lambda: network(3), with_detached_outputs, same),
    "probabilities": (
        3,
        lambda: network(3, nn.Softmax(1)),
        lambda m, b: F.nll_loss(m(b[0]).log(), b[1], reduction="none"),
        same,
    ),
    "strings": (3, lambda: network(3), by_name, lambda labels: [NAMES[label] for label in labels]),
    "one logit": (
        2,
        lambda: network(1, nn.Flatten(0)),
        lambda m, b: F.binary_cross_entropy_with_logits(m(b[0]), b[1], reduction="none"),
        torch.Tensor.float,
    ),
    "one probability": (
        2,
        lambda: network(1, nn.Sigmoid()),
        lambda m, b: F.binary_cross_entropy(m(b[0])[:, 0], b[1], reduction="none"),
        torch.Tensor.float,
    ),
    "signs": (2, lambda: network(1), lambda m, b: F.softplus(-b[1] * m(b[0])[:, 0]), lambda labels: 2 * labels - 1),
}


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_wrong_labels_are_flagged_corrected_and_contradicted(tmp_path, name):
    classes, build, loss, stated = CLASSIFIERS[name]
    inputs, true, labels = blobs(classes)
    audit = recorded(tmp_path, build(), loss, (inputs, stated(labels))).audit()
    assert list(audit.index) == list(range(SIZE))
    assert list(audit.label) == np.asarray(stated(labels)).tolist()
    assert average_precision_score(WRONG.numpy(), audit.score) > 0.97
    assert f1_score(WRONG.numpy(), audit.flagged) > 0.9
    assert audit.score[audit.flagged].min() > audit.score[~audit.flagged].max()
    found = audit[audit.flagged & WRONG.numpy()]
    assert list(found.suggested) == np.asarray(stated(true))[found.index].tolist()
    for row in found.itertuples():
        assert list(audit.label[list(row.evidence)]) == [row.suggested] * 3


def test_soft_labels_are_read_from_the_loss(tmp_path):
    inputs, _, labels = blobs(3)
    soft = 0.55 * F.one_hot(labels) + 0.45 * torch.rand(SIZE, 3).softmax(1)
    audit = recorded(tmp_path, network(3), cross_entropy, (inputs, soft)).audit()
    assert list(audit.label) == labels.tolist()
    assert average_precision_score(WRONG.numpy(), audit.score) > 0.97


def test_under_mixup_the_labels_are_the_datasets(tmp_path):
    (inputs, _, labels), model = blobs(3), network(3)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    loader = DataLoader(TensorDataset(inputs, F.one_hot(labels).float()), 60, shuffle=True)
    with pk.record(tmp_path, model, optimizer, cross_entropy) as rec:
        for _ in range(3):
            for batch in rec.batches(loader):
                share = float(torch.rand(()))
                optimizer.zero_grad()
                rec.loss([share * part + (1 - share) * part.flip(0) for part in batch]).mean().backward()
                optimizer.step()
    audit = pk.load(tmp_path, model, cross_entropy).audit()
    assert list(audit.label) == labels.tolist()
    assert f1_score(WRONG.numpy(), audit.flagged) > 0.9


def test_a_loss_that_sorts_its_rows_still_gives_each_example_its_own_label(tmp_path):
    def sorting(model, batch):
        order = batch[0][:, 7].argsort()
        return cross_entropy(model, (batch[0][order], batch[1][order]))[order.argsort()]

    inputs, _, labels = blobs(3)
    audit = recorded(tmp_path, network(3), sorting, (inputs, labels), size=200, epochs=2).audit()
    assert list(audit.label) == labels[:200].tolist()
    assert f1_score(WRONG[:200].numpy(), audit.flagged) > 0.8


def test_ignored_examples_are_never_doubted(tmp_path):
    inputs, _, labels = blobs(3)
    labels[:50] = -100
    audit = recorded(tmp_path, network(3), cross_entropy, (inputs, labels)).audit()
    assert (audit.score[:50] == audit.score.min()).all()
    assert not audit.flagged[:50].any()
    assert f1_score(WRONG[50:].numpy(), audit.flagged[50:]) > 0.9


@pytest.mark.parametrize(("share", "epochs"), [(0, 10), (0.1, 10), (0.1, 80), (0.3, 10)])
def test_flags_follow_the_amount_of_noise_even_once_it_is_memorised(tmp_path, share, epochs):
    pixels, true = (torch.tensor(part[:1000]) for part in load_digits(return_X_y=True))
    wrong = torch.rand(1000) < share
    labels = torch.where(wrong, (true + torch.randint(1, 10, (1000,))) % 10, true)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    audit = recorded(tmp_path, model, cross_entropy, (pixels.float() / 8 - 1, labels), size=1000, epochs=epochs).audit()
    assert f1_score(wrong.numpy(), audit.flagged) > 0.85 if share else audit.flagged.mean() <= 0.01


def test_few_of_a_weak_models_own_errors_are_flagged(tmp_path):
    labels = torch.randint(8, (2000,))
    inputs = 1.6 * F.one_hot(labels) + torch.randn(2000, 8)
    audit = recorded(tmp_path, network(8), cross_entropy, (inputs, labels), size=2000, epochs=4).audit()
    assert audit.summary.accuracy < 0.7
    assert audit.flagged.mean() < 0.02


@pytest.mark.parametrize(("weight", "rate"), [(1, 1e-5), (9, 1e-2)], ids=["hardly trained", "weighted"])
def test_a_short_or_weighted_training_is_no_reason_to_flag(tmp_path, weight, rate):
    labels = (torch.rand(SIZE) < 0.15).long()
    inputs = 1.5 * F.one_hot(labels, 8) + torch.randn(SIZE, 8)
    loss = partial(cross_entropy, weight=torch.tensor([1.0, weight]))
    assert recorded(tmp_path, network(2), loss, (inputs, labels), epochs=2, rate=rate).audit().flagged.mean() <= 0.02


def test_memorised_random_labels_cannot_be_judged(tmp_path):
    data = torch.randn(200, 8), torch.randint(2, (200,))
    audit = recorded(tmp_path, network(2), cross_entropy, data, size=200, epochs=40).audit()
    assert "cannot judge" in repr(audit)
    assert (audit.summary.expected, audit.flagged.sum()) == (None, 0)
    assert list(audit.suggested) == list(audit.label)


@pytest.mark.parametrize("liked", [True, False], ids=["clicks", "ratings"])
def test_a_recommenders_label_is_not_its_item(tmp_path, liked):
    users, items = torch.randint(30, (2, SIZE))
    labels = (users % 2 == items % 2).float() if liked else 1 + (users % 3) + torch.rand(SIZE)
    model = Apply(lambda m, pair: (m.u(pair[0]) * m.i(pair[1])).sum(1), u=nn.Embedding(30, 4), i=nn.Embedding(30, 4))
    compare = F.binary_cross_entropy_with_logits if liked else F.l1_loss

    def loss(model, batch):
        return compare(model(batch[:2]), batch[2], reduction="none")

    assert list(recorded(tmp_path, model, loss, (users, items, labels), epochs=2).audit().label) == labels.tolist()


def test_a_ranking_loss_has_no_label(tmp_path):
    model = Apply(lambda m, pair: (m.u(pair[0]) * m.i(pair[1])).sum(1), u=nn.Embedding(30, 4), i=nn.Embedding(30, 4))

    def loss(model, batch):
        return F.softplus(model(batch[::2]) - model(batch[:2]))

    assert recorded(tmp_path, model, loss, tuple(torch.randint(30, (3, SIZE))), epochs=1).audit().label.isna().all()


def test_a_default_of_float64_changes_no_flag(tmp_path):
    inputs, _, labels = blobs(3)
    run = recorded(tmp_path, network(3).double(), cross_entropy, (inputs.double(), labels))
    expected = run.audit()
    torch.set_default_dtype(torch.float64)
    try:
        found = run.audit()
    finally:
        torch.set_default_dtype(torch.float32)
    assert list(found.flagged) == list(expected.flagged)


def test_a_large_models_batches_are_cut_to_the_budget(tmp_path):
    sizes = []
    model = nn.Sequential(nn.Embedding(2000, 4), nn.Linear(4, 2000))

    def loss(model, tokens):
        sizes.append(len(tokens))
        return F.cross_entropy(model(tokens).mT, tokens, reduction="none")

    run = recorded(tmp_path, model, loss, torch.randint(2000, (64, 50)), size=64, epochs=1)
    sizes.clear()
    run.audit(memory="8MB")  # the logits of a batch take 26 MB
    assert max(sizes) <= 5


@pytest.mark.parametrize("values", [False, True], ids=["classes", "losses"])
def test_the_final_model_alone_is_enough(tmp_path, values):
    inputs, _, labels = line(4) if values else blobs(3)
    loss = OTHER_LOSSES["singular at constant outputs"][1] if values else cross_entropy
    run = recorded(tmp_path, network(4), loss, (inputs, labels), epochs=20)
    model = run.model().train()
    assert f1_score(WRONG.numpy(), audit_models(run.subject, loss, [model], memory=10**9).flagged) > 0.85
    assert model.training


def test_a_duplicate_with_another_label_is_the_first_evidence(tmp_path):
    inputs, true, labels = blobs(3)
    inputs[7], labels[7] = inputs[0], (true[0] + 1) % 3
    run = recorded(tmp_path, network(3), cross_entropy, (inputs, labels), ids=lambda rows: [f"n{row}" for row in rows])
    assert run.audit().loc["n7", "evidence"][0] == "n0"


def test_wide_features_still_find_the_duplicate(tmp_path):
    inputs, true, labels = blobs(3)
    inputs = torch.cat([inputs, 0.1 * torch.randn(SIZE, 400)], 1)
    inputs[7], labels[7] = inputs[0], (true[0] + 1) % 3
    assert recorded(tmp_path, nn.Linear(408, 3), cross_entropy, (inputs, labels)).audit().evidence[7][0] == 0


def line(noise):
    inputs = torch.randn(SIZE, 8)
    true = inputs @ torch.linspace(-1, 1, 8) + 3
    return inputs, true, true + 0.2 * torch.randn(SIZE) + noise * WRONG * torch.randn(SIZE).sign()


@pytest.mark.parametrize(
    "loss", [squared_error, lambda m, b: (m(b[0])[:, 0] - b[1]).abs()], ids=["squared", "absolute"]
)
def test_wrong_values_are_flagged_and_corrected(tmp_path, loss):
    inputs, true, values = line(3)
    audit = recorded(tmp_path, network(1), loss, (inputs, values), epochs=20).audit()
    assert f1_score(WRONG.numpy(), audit.flagged) > 0.9
    assert (audit.suggested - true.numpy())[WRONG.numpy()].abs().mean() < 0.5  # the labels are off by 3
    for row in audit[audit.flagged].itertuples():
        assert len(row.evidence) == 3
        assert not audit.flagged[list(row.evidence)].any()


def gaussian(model, batch):
    mean, log_scale = model(batch[0]).unbind(1)
    return -torch.distributions.Normal(mean, log_scale.exp()).log_prob(batch[1]) - 10


def correlated(model, batch):
    outputs = model(batch[0])
    return (outputs[:, 0] - batch[1]) ** 2 + 0 * outputs.detach().view(-1, 2, 2).inverse().sum((1, 2))


OTHER_LOSSES = {
    "negative": (2, gaussian),
    "singular at constant outputs": (4, correlated),
    "per token": (4, lambda m, b: (m(b[0]) - b[1][:, None]) ** 2),
    "on another scale": (1, lambda m, b: (3 * m(b[0])[:, 0] + 3 - b[1]) ** 2),
}


@pytest.mark.parametrize("name", OTHER_LOSSES)
def test_wrong_values_are_found_under_any_other_loss(tmp_path, name):
    outputs, loss = OTHER_LOSSES[name]
    inputs, true, values = line(4)
    audit = recorded(tmp_path, network(outputs), loss, (inputs, values), epochs=20).audit()
    assert average_precision_score(WRONG.numpy(), audit.score) > 0.95
    assert f1_score(WRONG.numpy(), audit.flagged) > 0.8
    if name == "singular at constant outputs":
        assert audit.suggested.isna().all()
        assert "only rare or hard" in repr(audit)
    else:
        assert (audit.suggested - true.numpy()).abs().mean() < 0.3


@pytest.mark.parametrize("epochs", [1, 20])
def test_clean_values_are_hardly_flagged(tmp_path, epochs):
    inputs, _, values = line(0)
    assert recorded(tmp_path, network(1), squared_error, (inputs, values), epochs=epochs).audit().flagged.mean() <= 0.01


@pytest.mark.parametrize("labels", [[0], [0, 0, 0], [0, 1], [0, 1, 1]])
def test_a_tiny_run_gives_finite_scores(tmp_path, labels):
    data = torch.randn(len(labels), 8), torch.tensor(labels)
    audit = recorded(tmp_path, network(2), cross_entropy, data, size=len(labels), epochs=1).audit()
    assert list(audit.label) == labels
    assert np.isfinite(audit.score).all()


def test_a_run_without_steps_is_refused(tmp_path):
    with pytest.raises(pk.PathKernelError, match="trained on no example"):
        recorded(tmp_path, network(2), cross_entropy, (), epochs=0).audit()


def test_the_answer_depends_on_neither_the_budget_nor_the_callers_generator(tmp_path):
    inputs, _, labels = blobs(3)
    model = network(3, nn.Dropout(0.1))
    first = recorded(tmp_path, model, cross_entropy, (inputs, labels)).audit()
    state = torch.manual_seed(1).get_state()
    with torch.no_grad():
        second = pk.load(tmp_path / "run", model, cross_entropy, memory=1).audit()
    columns = ["suggested", "flagged", "probability"]
    pd.testing.assert_frame_equal(second[columns], first[columns], atol=1e-3)  # batches of another size round otherwise
    assert torch.equal(state, torch.get_rng_state())


def centred(model, batch):
    return cross_entropy(model, (batch[0] - batch[0].mean(0), batch[1]))


def pooling():
    return nn.Sequential(nn.Conv2d(2, 8, 2, padding=1), nn.Tanh(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 3))


@pytest.mark.parametrize(
    ("build", "loss", "shape", "largest"),
    [
        (lambda: network(3), cross_entropy, (8,), SIZE),
        (lambda: network(3), centred, (8,), 64),
        (pooling, cross_entropy, (2, 2, 2), SIZE),
    ],
)
def test_joining_and_rearranging_batches_changes_no_score(tmp_path, monkeypatch, build, loss, shape, largest):
    inputs, _, labels = blobs(3)
    sizes = []

    def watched(model, batch):
        sizes.append(len(batch[1]))
        return loss(model, batch)

    run = recorded(tmp_path, build().double(), watched, (inputs.view(-1, *shape).double(), labels))
    found = run.audit()
    assert max(sizes) == largest
    monkeypatch.setattr(passes, "can_split", lambda *_: False)
    pd.testing.assert_frame_equal(found, run.audit())


@pytest.fixture
def audit(tmp_path):
    inputs, _, labels = blobs(3)
    data = inputs, labels, [f"text {row}" for row in range(SIZE)]
    return recorded(tmp_path, network(3), cross_entropy, data, epochs=3).audit()


def test_an_audit_reads_well_and_works_as_a_dataframe(audit):
    headline, _, _, _, _, first, *_ = repr(audit).splitlines()
    assert headline.startswith(f"About {audit.probability.sum():.0f} of 600 labels")
    assert int(first.split()[0]) == audit.score.idxmax()
    assert type(audit[audit.flagged]) is pd.DataFrame
    del audit["score"]
    assert "600 rows" in repr(audit)
    with pytest.raises(pk.PathKernelError, match="lost rows or columns"):
        audit.report("unwritten.html")


def test_an_audit_can_be_saved_and_pickled(audit, tmp_path):
    for twin in (pk.load_result(audit.save(tmp_path / "audit.safetensors")), pickle.loads(pickle.dumps(audit))):
        assert type(twin) is Audit
        assert twin.summary == audit.summary
        pd.testing.assert_frame_equal(twin, audit)
        assert "text 599" in twin.report(tmp_path / "twin.html").read_text("utf-8")


def test_the_report_shows_each_example_beside_its_own_findings(audit, tmp_path):
    page = audit.report(tmp_path / "audit.html", render=lambda example: example[2][0], classes=NAMES).read_text("utf-8")
    data = json.loads(page.partition('type="application/json">')[2].partition("</script>")[0])
    ranked = audit.top(SIZE)
    assert data["ids"] == [str(id_) for id_ in ranked.index]
    assert data["cells"] == [[f"text {id_}"] for id_ in ranked.index]
    assert data["labels"] == [NAMES[label] for label in ranked.label]
    assert [tuple(ranked.index[rows]) for rows in data["evidence"]] == list(ranked.evidence)


def small_audit(path, seed, wrong):
    """Two classes of 200 examples in all, of which the first ``wrong`` are flipped."""
    torch.manual_seed(seed)
    inputs, labels = torch.randn(200, 8), torch.arange(200) % 2
    inputs[:, :2] += 4 * F.one_hot(labels)
    labels[:wrong] = 1 - labels[:wrong]
    return recorded(path / str(seed), network(2), cross_entropy, (inputs, labels), size=200, epochs=40).audit()


def test_a_few_wrong_labels_in_a_small_set_are_flagged(tmp_path):
    for seed in range(3):
        assert f1_score(np.arange(200) < 6, small_audit(tmp_path, seed, 6).flagged) > 0.7


def test_a_small_clean_set_is_hardly_flagged(tmp_path):
    assert np.mean([small_audit(tmp_path, seed, 0).flagged for seed in range(3)]) <= 0.01


def test_the_disk_budget_does_not_change_the_audit(tmp_path):
    job = Job(examples=60, batch=6, epochs=6)
    roomy, tight = (job.record(tmp_path / str(disk), disk=disk).audit() for disk in (None, 1))
    assert roomy["score"].equals(tight["score"])


def test_a_model_written_for_one_example_is_not_given_several(tmp_path):
    (x, true, labels), model = blobs(3), Apply(lambda m, x: m.net(x[0])[None], net=network(3))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    with pk.record(tmp_path, model, optimizer, cross_entropy) as rec:
        for row in [*range(60)] * 2:
            optimizer.zero_grad()
            rec.loss((x[row : row + 1], labels[row : row + 1]), ids=[row]).mean().backward()
            optimizer.step()
    audit = pk.load(tmp_path, model, cross_entropy).audit()
    assert (audit.suggested == true[:60].numpy()).mean() > 0.95
    assert WRONG[audit.score.idxmax()]
