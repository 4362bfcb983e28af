"""An id leads to the user's own example and its label, whatever happens between the dataset and the loss."""

import queue
import random
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler, Subset, TensorDataset, default_collate

import pathkernel as pk
from pathkernel.store.recording import Recording
from tests.loops import Unrecorded, fresh, step
from tests.models import classify
from tests.training import assert_same_state

_seeded = torch.Generator().manual_seed(0)
X, Y = torch.randn(24, 4, generator=_seeded).double(), torch.arange(24) % 3
IMAGES = torch.rand(24, 2, 4, 4, generator=_seeded)
TOKENS = [torch.randint(1, 50, (2 + number % 5,), generator=_seeded) for number in range(24)]


def refused(match):
    return pytest.raises(pk.PathKernelError, match=match)


def recorded(path, batches, change=lambda batch: batch, *, model=None, loss=classify, epochs=2):
    """`batches(rec)` gives an epoch. Checks that recording leaves the training as it is."""
    trained = []
    for records in (False, True):
        torch.manual_seed(0)
        np.random.seed(0)
        trained.append(model() if model else fresh()[0])
        optimizer = optim.SGD(trained[-1].parameters(), lr=0.1)
        rec = pk.record(path, trained[-1], optimizer, loss) if records else Unrecorded(trained[-1], loss)
        for _ in range(epochs):
            for batch in batches(rec):
                step(rec, optimizer, change(batch))
    rec.close()
    assert_same_state(*trained)
    return Recording(path)


def shuffled(dataset=None, size=6, **options):
    loader = DataLoader(dataset or TensorDataset(X, Y), size, shuffle=True, **options)
    return lambda rec: rec.batches(loader)


def assert_rows_are(recording, inputs):
    """In every pass, not only the first."""
    assert recording.ids == list(range(len(inputs)))
    for number in range(recording.steps):
        (forward,) = recording.forwards(number)
        torch.testing.assert_close(forward.batch()[0], inputs[forward.ids])
        assert torch.equal(forward.batch()[1], Y[forward.ids])


def sorted_rows(batch):
    order = batch[0][:, 0].argsort()
    return batch[0][order], batch[1][order]


def sorting_in_place(samples):
    samples.sort(key=lambda sample: sample[0][0])
    return default_collate(samples)


def prefetched(batches, ahead=3):
    box = queue.Queue(ahead)
    threading.Thread(
        target=lambda: [*(box.put([each + 0 for each in batch]) for batch in batches), box.put(0)], daemon=True
    ).start()
    yield from iter(box.get, 0)


class SortingReads(TensorDataset):
    """As for an HDF5 file, which wants its indices in order."""

    def __getitem__(self, index):
        return super().__getitem__(sorted(index) if isinstance(index, list) else index)

    def __getitems__(self, indices):
        return [self[index] for index in sorted(indices)]


def in_sorted_reads(rec):
    return rec.batches(DataLoader(SortingReads(X, Y), None, sampler=BatchSampler(RandomSampler(X), 6, False)))


def with_validation_between(rec):
    for batch in shuffled()(rec):
        list(rec.batches(DataLoader(TensorDataset(-X, Y), 12)))
        yield batch


def in_any_order(batches):
    listed = list(batches)
    for position in torch.randperm(len(listed)):
        yield [part.clone() for part in listed[position]]


@pytest.mark.parametrize(
    ("batches", "change"),
    [
        (shuffled(collate_fn=lambda samples: sorted_rows(default_collate(samples))), list),
        (shuffled(collate_fn=sorting_in_place), list),
        (shuffled(collate_fn=sorting_in_place, num_workers=1), lambda batch: [part.flip(0) for part in batch]),
        (shuffled(), sorted_rows),
        (shuffled(SortingReads(X, Y)), list),
        (shuffled(SortingReads(X, Y), collate_fn=sorting_in_place), list),
        (in_sorted_reads, list),
        (with_validation_between, lambda batch: [part + 0 for part in batch]),
        (lambda rec: in_any_order(shuffled(size=2)(rec)), list),
        (lambda rec: in_any_order(shuffled()(rec)), sorted_rows),
        (lambda rec: prefetched(list(shuffled()(rec))), list),
        (lambda rec: prefetched(iter(shuffled(size=2)(rec))), list),
    ],
    ids=[
        "collate",
        "in_place",
        "worker",
        "loop",
        "reads",
        "reads_collate",
        "sampler",
        "validation",
        "list",
        "list_sorted",
        "thread_on_a_list",
        "thread",
    ],
)
def test_ids_follow_the_rows(batches, change, tmp_path):
    recording = recorded(tmp_path, batches, change)
    assert_rows_are(recording, X)
    assert recording.dataset_size == 24


def test_rows_that_are_sorted_and_rescaled_keep_their_ids(tmp_path):
    def loss(model, batch):
        return model(batch).square().sum(1)

    recording = recorded(tmp_path, shuffled(list(X)), lambda x: 2 * x[x[:, 0].argsort()] + X[0], loss=loss)
    for number in range(recording.steps):
        (forward,) = recording.forwards(number)
        torch.testing.assert_close(forward.batch(), 2 * X[forward.ids] + X[0])


def test_a_collate_function_may_leave_out_damaged_samples(tmp_path):
    dataset = [None if number % 7 == 3 else pair for number, pair in enumerate(zip(X, Y, strict=True))]
    batches = shuffled(dataset, collate_fn=lambda samples: default_collate(list(filter(None, samples))))
    recording = recorded(tmp_path, batches)
    assert recording.ids == [number for number in range(24) if number % 7 != 3]
    assert all(torch.equal(example[0][0], X[id_]) for id_, example in recording.singly())


def test_rows_that_are_sorted_unseen_are_found_out_in_the_next_epoch(tmp_path):
    recorded(tmp_path / "in order", shuffled(range(24)), lambda rows: (X[rows], Y[rows]))
    with pytest.warns(RuntimeWarning, match="the recorded ids are wrong"), refused("not a run"):
        recorded(tmp_path / "sorted", shuffled(range(24)), lambda rows: (X[rows.sort()[0]], Y[rows.sort()[0]]))


def test_a_loss_that_sorts_must_put_its_losses_back(tmp_path):
    with refused("loss reorders the examples"):
        recorded(tmp_path, shuffled(), loss=lambda model, batch: classify(model, sorted_rows(batch)))
    recorded(tmp_path, shuffled(), loss=lambda model, batch: classify(model, sorted_rows(batch)).mean()).check_what_if()


def by_length(samples):
    return sorted(samples, key=lambda sample: -len(sample[0]))


def tokenised(samples):
    rows = by_length([(torch.tensor(list(map(int, text.split()))), label) for text, label in samples])
    return pad_sequence([row for row, _ in rows], batch_first=True), torch.tensor([label for _, label in rows])


def padded(pad):
    def collate(samples):
        rows, labels = zip(*by_length(samples), strict=True)
        return pad(rows), torch.tensor(labels)

    return collate


SEQUENCES = list(zip(TOKENS, Y.tolist(), strict=True))
TEXTS = [(" ".join(map(str, row.tolist())), label) for row, label in SEQUENCES]


@pytest.mark.parametrize(
    ("dataset", "collate", "rows"),
    [
        (SEQUENCES, padded(pad_sequence), lambda x: x.T),
        (SEQUENCES, padded(lambda rows: pad_sequence(rows, True, padding_side="left")), lambda x: x),
        (SEQUENCES, padded(pack_sequence), lambda x: pad_packed_sequence(x, batch_first=True)[0]),
        (TEXTS, tokenised, lambda x: x),
    ],
    ids=["time_first", "left_padded", "packed", "texts"],
)
def test_sequences_that_are_sorted_by_length_keep_their_ids(dataset, collate, rows, tmp_path):
    def loss(model, batch):
        return F.cross_entropy(model(rows(batch[0])), batch[1], reduction="none")

    batches = shuffled(dataset, 8, collate_fn=collate)
    recording = recorded(tmp_path, batches, model=lambda: nn.EmbeddingBag(50, 3), loss=loss)
    for number in range(recording.steps):
        (forward,) = recording.forwards(number)
        for id_, row in zip(forward.ids, rows(forward.batch()[0]), strict=True):
            assert torch.equal(row[row > 0], TOKENS[id_])


def test_probing_a_collate_function_leaves_its_own_generator_alone(tmp_path):
    def batches(rec):
        generator = np.random.default_rng(0)

        def collate(samples):
            return torch.tensor(generator.normal(size=(len(samples), 4))), torch.tensor([y for _, y in samples])

        return rec.batches(DataLoader(TEXTS, 6, collate_fn=collate))

    recorded(tmp_path, batches)


@pytest.mark.parametrize(
    "change",
    [
        lambda batch: (2 * batch[0] + 1, batch[1]),
        lambda batch: (batch[0] + torch.randn_like(batch[0]), 2 - batch[1]),
        lambda batch: (batch[0] * (torch.rand(6, 4) < 0.7), F.one_hot(batch[1], 3) * 0.85 + 0.05),
    ],
    ids=["normalised", "relabelled", "erased_and_smoothed"],
)
def test_a_transform_of_each_row_is_neither_sorting_nor_mixing(change, tmp_path):
    loader = DataLoader(TensorDataset(X, Y), 6)
    recording = recorded(tmp_path, lambda rec: rec.batches(loader), change)
    recording.check_what_if()
    for number in range(recording.steps):
        (forward,) = recording.forwards(number)
        assert (forward.ids, forward.mixture) == (list(range(number % 4 * 6, number % 4 * 6 + 6)), None)


class Prefetcher:
    def __init__(self, start):
        self.start = start

    def __iter__(self):
        return prefetched(self.start(), ahead=100)


def reshuffling(dataset, shuffle):
    def batches(rec):
        shuffle(dataset)
        return rec.batches(DataLoader(dataset, 24))

    return batches


def shuffle_tensors(dataset):
    order = torch.randperm(24)
    dataset.tensors = tuple(tensor[order] for tensor in dataset.tensors)


class Opaque(Dataset):
    def __init__(self, x):
        self.read = lambda index: (x[index], Y[index])

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return self.read(index)


def one_then_another(make):
    other = X.clone()
    other[5] += 1

    def batches(rec):
        for x in (X, other):
            yield from rec.batches(DataLoader(make(x), 24))

    return batches


def listed_loader(rec):
    dataset = TensorDataset(X, Y)
    return rec.batches(list(DataLoader(dataset, 6, shuffle=True)))


def with_a_second_loader(rec):
    for batch in shuffled(size=24)(rec):
        yield batch
        yield X + 1, Y * 0


@pytest.mark.parametrize(
    ("batches", "change", "match"),
    [
        (shuffled(size=12), lambda batch: sorted_rows((batch[0].sin(), batch[1])), "reorders the rows"),
        (lambda rec: rec.batches(Prefetcher(lambda: DataLoader(TensorDataset(X, Y), 6))), list, "innermost"),
        (listed_loader, list, r"list\(rec.batches\(loader\)\)"),
        (reshuffling(list(zip(X, Y, strict=True)), random.shuffle), list, "shuffled or refilled"),
        (reshuffling(TensorDataset(X, Y), shuffle_tensors), list, "shuffled or refilled"),
        (reshuffling(Subset(TensorDataset(X, Y), [*range(24)]), lambda s: random.shuffle(s.indices)), list, "shuffled"),
        (one_then_another(lambda x: TensorDataset(x, Y)), list, "two different datasets"),
        (one_then_another(Opaque), list, "two different datasets"),
        (with_a_second_loader, list, "examples in this batch are unknown"),
    ],
    ids=["changed", "thread", "list", "shuffled_list", "tensors", "subset", "alike", "alike_opaque", "second"],
)
def test_loops_that_hide_their_examples_are_refused(batches, change, match, tmp_path):
    model, optimizer, _ = fresh()

    def train():
        with pk.record(tmp_path, model, optimizer, classify) as rec:
            for _ in range(2):
                for batch in batches(rec):
                    step(rec, optimizer, change(batch))

    with refused(match):
        train()


def test_a_list_of_batches_may_be_reshuffled(tmp_path):
    listed = list(zip(X.split(6), Y.split(6), strict=True))

    def batches(rec):
        yield from rec.batches(listed)
        yield from rec.batches([listed[position] for position in torch.randperm(4)])

    recording = recorded(tmp_path, batches)
    assert_rows_are(recording, X)
    assert recording.dataset_size is None


def test_labels_may_be_corrected_between_epochs(tmp_path):
    dataset = TensorDataset(X, Y.clone())

    def batches(rec):
        dataset.tensors[1].copy_(Y)
        yield from rec.batches(DataLoader(dataset, 12))
        dataset.tensors[1].copy_(2 - Y)
        yield from rec.batches(DataLoader(dataset, 12))

    assert recorded(tmp_path, batches).steps == 8


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrent, self.head = nn.GRU(2, 3), nn.Linear(3, 3)

    def forward(self, x):
        return self.head(self.recurrent(x)[0])


def train_time_first(path, loss):
    series, model = torch.randn(6, 24, 2), TimeFirst()
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    with pk.record(path, model, optimizer, loss) as rec:
        for rows in torch.arange(24).split(6):
            step(rec, optimizer, (series[:, rows], Y[rows]), rows)
    return series


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_square_time_first_batch_gives_each_example_its_own_slice(reduction, tmp_path):
    series = train_time_first(
        tmp_path, lambda m, batch: F.cross_entropy(m(batch[0])[-1], batch[1], reduction=reduction)
    )
    recording = Recording(tmp_path)
    for id_, (x, y) in [(7, recording.example(7)), *recording.singly()]:
        assert torch.equal(x, series[:, id_ : id_ + 1])
        assert y.tolist() == [Y[id_]]


def test_a_state_with_as_many_layers_as_examples_is_sliced_by_example(tmp_path):
    model, x, state = nn.GRU(4, 3, 2, batch_first=True), torch.randn(2, 5, 4), torch.randn(2, 2, 3)
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    with pk.record(tmp_path, model, optimizer, lambda model, batch: model(*batch)[0].square().mean()) as rec:
        step(rec, optimizer, (x, state), range(2))
    torch.testing.assert_close(Recording(tmp_path).example(1), (x[1:], state[:, 1:]))


def test_square_time_first_losses_are_refused(tmp_path):
    with refused("time-first"):
        train_time_first(tmp_path, lambda model, batch: model(batch[0]).square().sum(-1))


def blended(values, partners, share):
    return share * values + (1 - share) * values[partners]


def mixup(batch, scale=lambda x: x):
    partners, share = torch.randperm(len(batch[0])), np.random.uniform(0.2, 0.8)
    return blended(scale(batch[0]), partners, share), blended(F.one_hot(batch[1], 3).float(), partners, share)


def cutmix_in_place(batch):
    x, y = batch
    x[:, :, :2, 1:3] = x.flip(0)[:, :, :2, 1:3]
    return x, blended(F.one_hot(y, 3).float(), torch.arange(len(y)).flip(0), 0.75)


def two_labels(batch):
    partners = torch.randperm(len(batch[0]))
    return blended(batch[0], partners, 0.7), batch[1], batch[1][partners]


def normalised(x):
    return (x - torch.tensor([0.4, 0.6]).view(2, 1, 1)) / torch.tensor([0.2, 0.3]).view(2, 1, 1)


def mixed_loss(model, batch):
    return sum(F.cross_entropy(model(batch[0]), labels, reduction="none") for labels in batch[1:])


def convolutional():
    return nn.Sequential(nn.Conv2d(2, 3, 4), nn.Flatten())


def train_mixed(path, images, collate, change):
    batches = shuffled(TensorDataset(images, Y), collate_fn=lambda samples: collate(default_collate(samples)))
    return recorded(path, batches, change, model=convolutional, loss=mixed_loss)


@pytest.mark.parametrize(
    ("collate", "change", "scale"),
    [
        (list, mixup, None),
        (list, cutmix_in_place, None),
        (list, two_labels, None),
        (list, lambda batch: mixup(batch, normalised), normalised),
        (mixup, list, None),
    ],
    ids=["mixup", "cutmix", "two_labels", "normalised", "collate"],
)
def test_mixing_is_undone_in_examples_and_followed_in_retraining(collate, change, scale, tmp_path):
    recording = train_mixed(tmp_path / "one", IMAGES, collate, change)
    for id_, (x, *labels) in recording.singly():
        torch.testing.assert_close(x[0], scale(IMAGES[id_]) if scale else IMAGES[id_], atol=1e-4, rtol=0)
        for label in labels:
            assert torch.equal(label[0], Y[id_] if label.ndim == 1 else F.one_hot(Y[id_], 3).float())
    other = IMAGES.clone()
    other[5] = 1 - other[5]
    train_mixed(tmp_path / "other", other, collate, change)
    runs = [pk.load(tmp_path / name, convolutional(), mixed_loss) for name in ("one", "other")]
    assert not torch.equal(runs[0].model()[0].weight, runs[1].model()[0].weight)
    assert_same_state(*(run.retrain(drop=[5]) for run in runs))


def test_the_shares_of_a_mixture_are_measured(tmp_path):
    for name, change, share in [("cutmix", cutmix_in_place, 0.75), ("mixup", two_labels, 0.7)]:
        (forward,) = train_mixed(tmp_path / name, IMAGES, list, change).forwards(0)
        rows = zip(forward.ids, forward.mixture.partners, forward.mixture.shares, strict=True)
        assert all(found == pytest.approx(1 if id_ == partner else share, abs=1e-4) for id_, partner, found in rows)


def test_mixing_that_cannot_be_undone_refuses_the_questions_that_it_would_spoil(tmp_path):
    recording = train_mixed(tmp_path / "loop", IMAGES, list, lambda batch: mixup(batch, torch.sin))
    assert torch.equal(recording.example(3)[0][0], IMAGES[3])
    for check in (recording.check_what_if, recording.check_views):
        with refused("mixup or CutMix"):
            check()

    def mixing_loss(model, batch):
        return mixed_loss(model, mixup(batch) if model.training else batch)

    batches = shuffled(TensorDataset(IMAGES, Y))
    recording = recorded(tmp_path / "loss", batches, model=convolutional, loss=mixing_loss)
    recording.check_views()
    with refused("unknown partners"):
        recording.check_what_if()
