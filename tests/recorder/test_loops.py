import copy
import gc
import random
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.nn.utils.rnn import PackedSequence, pack_sequence, pad_packed_sequence
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)

import pathkernel as pk
from tests.loops import followed, fresh, full_batch, step
from tests.models import MODELS, classify
from tests.training import assert_adds_up, assert_same_state, relative_error


def assert_examples_are(run, data):
    assert run.ids == list(range(len(data[0])))
    for id_ in run.ids:
        torch.testing.assert_close(run.example(id_)[0][0], data[0][id_])


def over(make_loader, transform=lambda batch: batch):
    def loop(rec, model, optimizer, data):
        loader = make_loader(data)
        for _ in range(3):
            for batch in rec.batches(loader):
                step(rec, optimizer, transform(batch))

    return loop


class Stream(IterableDataset):
    def __init__(self, data):
        self.data, self.order = data, torch.arange(len(data[0]))

    def __iter__(self):
        yield from zip(*(part[self.order] for part in self.data), strict=True)
        self.order = torch.randperm(len(self.order))


LOADERS = {
    "shuffled": lambda data: DataLoader(TensorDataset(*data), 4, shuffle=True),
    "workers": lambda data: DataLoader(TensorDataset(*data), 4, shuffle=True, num_workers=1),
    "persistent": lambda data: DataLoader(
        TensorDataset(*data), 4, shuffle=True, num_workers=1, persistent_workers=True
    ),
    "repeats": lambda data: DataLoader(TensorDataset(*data), 8, sampler=WeightedRandomSampler([1.0] * 10, 30)),
    "reshuffled_stream": lambda data: DataLoader(Stream(data), 4),
    "batch_sampler": lambda data: DataLoader(
        TensorDataset(*data), None, sampler=BatchSampler(RandomSampler(range(10)), 4, False)
    ),
    "list": lambda data: list(zip(*(part.split(4) for part in data), strict=True)),
}


@pytest.mark.parametrize("name", LOADERS)
def test_ids_are_the_indices_in_the_dataset(name, tmp_path):
    run, _ = followed(tmp_path, over(LOADERS[name], lambda batch: (batch[0] + 0, batch[1].clone())))
    assert_examples_are(run, fresh()[2])


def test_batches_fetched_ahead_keep_their_ids(tmp_path):
    def loop(rec, model, optimizer, data):
        for x, y in reversed(list(rec.batches(LOADERS["shuffled"](data)))):
            step(rec, optimizer, (x + 0, y))

    assert_examples_are(followed(tmp_path, loop)[0], fresh()[2])


def test_a_copied_batch_is_known_among_those_fetched_ahead(tmp_path):
    def loop(rec, model, optimizer, data):
        loader = DataLoader(TensorDataset(*data, torch.ones(10)), 5, shuffle=True)
        for batch in list(rec.batches(loader)):
            step(rec, optimizer, [part.clone() for part in batch])

    assert_examples_are(followed(tmp_path, loop)[0], fresh()[2])


Pair = namedtuple("Pair", "x y")


@dataclass
class Record:
    x: torch.Tensor
    y: np.ndarray
    items: list


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda x, y: {"x": x, "meta": {"y": y, "text": ["é<b>" * 20] * len(x)}}, lambda b: (b["x"], b["meta"]["y"])),
        (Pair, lambda b: (b.x, b.y)),
        (lambda x, y: Record(x, y.numpy(), [None] * len(x)), lambda b: (b.x[: len(b.items)], torch.from_numpy(b.y))),
        (lambda x, y: (x.T, y), lambda b: (b[0].T, b[1])),
        (lambda x, y: (x, tuple(map(str, y.tolist()))), lambda b: (b[0], torch.tensor(list(map(int, b[1]))))),
        (lambda x, y: (x.clone(), y), lambda b: (b[0].mul_(2), b[1])),
    ],
    ids=["dict", "namedtuple", "dataclass", "time_first", "strings", "written_to"],
)
def test_the_form_of_a_batch_does_not_matter(pack, unpack, tmp_path):
    def loop(rec, model, optimizer, data):
        for ids in torch.arange(10).repeat(2).split(4):
            step(rec, optimizer, pack(data[0][ids], data[1][ids]), [f"row {id_}" for id_ in ids.tolist()])

    def loss(model, batch):
        return classify(model, unpack(batch))

    run, why = followed(tmp_path, loop, loss=loss, queries=lambda data: pack(data[0][:3], data[1][:3]))
    assert run.ids == [f"row {id_}" for id_ in range(10)]
    assert why.contributions.shape == (3, 10)


def closure(rec, model, optimizer, data):
    def evaluate():
        optimizer.zero_grad()
        rec.loss(data, range(10)).mean().backward()

    optimizer.step(evaluate)
    optimizer.step(closure=evaluate)
    optimizer.step(evaluate)


def zeroing_in_place(rec, model, optimizer, data):
    for _ in range(4):
        losses = rec.loss(data, range(10))
        model.zero_grad(set_to_none=False)
        losses.sum().backward()
        optimizer.step()


def never_clearing(rec, model, optimizer, data):
    for _ in range(20):
        rec.loss(data, range(10)).mean().backward()
        optimizer.step()
    optimizer.step()


def two_losses_and_two_backwards(rec, model, optimizer, data):
    for _ in range(3):
        optimizer.zero_grad()
        one, other = rec.loss(data, range(10)), rec.loss((data[0].flip(1), data[1]), range(10))
        one.mean().backward(retain_graph=True)
        (one[:4].sum() + other.mean()).backward()
        optimizer.step()


def validating(rec, model, optimizer, data):
    held_out = (data[0].flip(1), data[1])
    for number in range(18):
        step(rec, optimizer, data, range(10))
        model.train(number % 2 == 0)
        with torch.set_grad_enabled(number % 3 == 0):
            rec.loss(held_out, range(100, 110))
        model(held_out[0])
        model.train()


def unfreezing(rec, model, optimizer, data):
    first, *others = optimizer.param_groups[0]["params"]
    optimizer.param_groups[0]["params"] = others
    first.requires_grad_(False)
    full_batch(rec, optimizer, data, 18)
    optimizer.add_param_group({"params": [first.requires_grad_()], "lr": 0.003})
    full_batch(rec, optimizer, data, 3)


def adversarial(rec, model, optimizer, data):
    for _ in range(3):
        x = data[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(rec.loss((x, data[1]), range(10)).sum(), x)
        step(rec, optimizer, (data[0] + 0.1 * slope.sign(), data[1]), range(10))


def swapping_weights_out_and_back(rec, model, optimizer, data):
    for _ in range(4):
        step(rec, optimizer, data, range(10))
        kept = {name: value.clone() for name, value in model.state_dict().items()}
        model.load_state_dict({name: torch.zeros_like(value) for name, value in kept.items()})
        model.load_state_dict(kept)


def one_cycle(rec, model, optimizer, data):
    schedule = optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=8)
    for _ in range(8):
        step(rec, optimizer, data, range(10))
        schedule.step()


def scheduling_attributes(rec, model, optimizer, data):
    for number in range(5):
        for module in model.modules():
            for key in {"p", "momentum"} & vars(module).keys():
                setattr(module, key, number / 10)
        step(rec, optimizer, data, range(10))


def changing_the_loader(rec, model, optimizer, data):
    for epoch in range(2):
        loader = DataLoader(TensorDataset(*data), 5)
        for collate in (
            default_collate,
            lambda rows: [part.flip(1) if part.ndim > 1 else part for part in default_collate(rows)],
        ):
            loader.collate_fn = collate
            batches = iter(rec.batches(loader))
            torch.rand(epoch + 1)
            for batch in batches:
                step(rec, optimizer, batch)


@pytest.mark.parametrize("case", ["transformer", "cnn_batch_norm"])
@pytest.mark.parametrize(
    "loop",
    [
        *(closure, zeroing_in_place, never_clearing, two_losses_and_two_backwards, validating, unfreezing),
        *(swapping_weights_out_and_back, one_cycle, scheduling_attributes, changing_the_loader),
    ],
)
def test_unusual_loops_replay_and_add_up(loop, case, tmp_path):
    run, _ = followed(tmp_path, loop, case=case)
    assert run.ids == list(range(10))


def test_gradients_with_respect_to_inputs_are_not_training(tmp_path):
    assert followed(tmp_path, adversarial)[0].steps == 3


def test_random_numbers_from_numpy_and_python_replay(tmp_path):
    def loss(model, batch):
        return classify(model, (batch[0] * (random.random() + np.random.randn()), batch[1]))

    def loop(rec, model, optimizer, data):
        random.seed(0)
        np.random.seed(0)
        full_batch(rec, optimizer, data, 4)

    followed(tmp_path, loop, loss=loss)


def test_a_batch_of_one_may_be_squeezed(tmp_path):
    loop = over(lambda data: DataLoader(TensorDataset(*data), 3))
    followed(
        tmp_path, loop, loss=lambda *both: classify(*both).squeeze(), queries=lambda data: (data[0][:1], data[1][:1])
    )


def test_a_loss_may_take_gradients_itself(tmp_path):
    def loss(model, batch):
        x = batch[0].clone().requires_grad_()
        losses = classify(model, (x, batch[1]))
        return losses + torch.autograd.grad(losses.sum(), x, create_graph=True)[0].square().sum(1)

    followed(tmp_path, over(LOADERS["shuffled"]), loss=loss)


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda x: x.transpose(0, 1), lambda x: x.transpose(0, 1)),
        (list, torch.stack),
        (lambda x: pack_sequence(list(x)), lambda x: pad_packed_sequence(x, batch_first=True)[0]),
    ],
    ids=["time_first", "list", "packed"],
)
def test_sequences_need_not_be_batch_first(pack, unpack, tmp_path):
    def packed(data):
        return pack(data[0]), data[1]

    def loop(rec, model, optimizer, data):
        for _ in range(3):
            step(rec, optimizer, packed(data), range(10))

    run, _ = followed(tmp_path, loop, loss=lambda m, b: classify(m, (unpack(b[0]), b[1])), queries=packed, case="gru")
    if not isinstance(run.example(4)[0], PackedSequence):
        assert torch.equal(unpack(run.example(4)[0]), fresh("gru")[2][0][4:5])


def test_a_loss_may_return_its_outputs(tmp_path):
    def loss(model, batch):
        logits = model(batch[0])
        return F.cross_entropy(logits, batch[1], reduction="none"), logits

    def loop(rec, model, optimizer, data):
        for _ in range(3):
            optimizer.zero_grad()
            losses, logits = rec.loss(data, range(10))
            assert logits.shape == (10, 3)
            losses.mean().backward()
            optimizer.step()

    followed(tmp_path, loop, loss=loss)


def mixed_precision(dtype, scale, clip=True):
    def loop(rec, model, optimizer, data):
        scaler = torch.amp.GradScaler("cpu", init_scale=scale, growth_interval=3)
        for _ in range(12):
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
                loss = rec.loss(data, range(10)).mean()
            scaler.scale(loss).backward()
            if clip:
                scaler.unscale_(optimizer)
                rec.clip_grad_norm_(0.3)
            scaler.step(optimizer)
            scaler.update()

    return loop


@pytest.mark.parametrize(("fused", "clip"), [(False, True), (True, True), (True, False), (False, False)])
def test_steps_that_the_scaler_skips_are_not_steps(fused, clip, tmp_path):
    options = {"dtype": torch.float32, "optimizer": lambda p: optim.AdamW(p, lr=0.01, fused=fused)}
    run, _ = followed(tmp_path, mixed_precision(torch.float16, 2.0**21, clip), tolerance=1e-3, **options)
    assert 0 < run.steps < 12


@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 2.0**10), (torch.float32, 1000.0)])
def test_mixed_precision_gives_nearly_the_same_contributions(dtype, scale, tmp_path):
    _, mixed = followed(tmp_path / "a", mixed_precision(dtype, scale), dtype=torch.float32, tolerance=3e-3)
    _, plain = followed(tmp_path / "b", mixed_precision(torch.float32, 1.0), dtype=torch.float32, tolerance=1e-5)
    assert relative_error(mixed.contributions, plain.contributions) < 0.03


def test_momentum_from_before_the_recording_is_unattributed(tmp_path):
    model, optimizer, data = fresh(optimizer=lambda p: optim.SGD(p, lr=0.1, momentum=0.9))
    classify(model, data).mean().backward()
    optimizer.step()
    with pk.record(tmp_path, model, optimizer, classify) as rec:
        for _ in range(3):
            optimizer.zero_grad()
            (0 * rec.loss(data, range(10))).sum().backward()
            optimizer.step()
    why = pk.load(tmp_path, model, classify).explain(data)
    assert not why.contributions.any()
    torch.testing.assert_close(why.unattributed, why.prediction - why.initial)


@pytest.mark.parametrize("best_step", [2, 16, 19])
def test_the_run_ends_at_the_weights_that_the_user_holds(best_step, tmp_path):
    model, optimizer, data = fresh()
    with pk.record(tmp_path, model, optimizer, classify) as rec:
        full_batch(rec, optimizer, data, best_step)
        best = copy.deepcopy(model.state_dict())
        full_batch(rec, optimizer, data, 20 - best_step)
        last = copy.deepcopy(model)
        model.load_state_dict(best)
    run = pk.load(tmp_path, model, classify)
    assert run.steps == best_step
    torch.testing.assert_close(run.explain(data).prediction, -classify(model, data).detach())
    assert_same_state(pk.load(tmp_path, model, classify, steps=20).model(), last)
    negated = copy.deepcopy(model)  # with the same norm
    negated[0].weight.data.neg_()
    for other in (last, negated, fresh()[0], MODELS["mlp"].model().double()):
        assert pk.load(tmp_path, other, classify).steps == 20


def test_other_weights_at_the_end_are_reported(tmp_path):
    model, optimizer, data = fresh()
    rec = pk.record(tmp_path, model, optimizer, classify)
    full_batch(rec, optimizer, data, 3)
    last = copy.deepcopy(model)
    model.load_state_dict(MODELS["mlp"].model().state_dict())
    with pytest.warns(UserWarning, match="changed after the last step"):
        rec.close()
    assert_same_state(pk.load(tmp_path, model, classify).model(), last)


@pytest.mark.parametrize("make", [lambda p: optim.SGD(p, lr=0.1), lambda p: optim.Adagrad(p, lr=0.1)])
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_sparse_gradients_add_up(make, tmp_path):
    model = nn.Sequential(nn.Embedding(7, 3, sparse=True), nn.Flatten()).double()
    optimizer, data = make(model.parameters()), (torch.randint(7, (10, 1)), torch.randint(3, (10,)))
    with pk.record(tmp_path, model, optimizer, classify) as rec:
        full_batch(rec, optimizer, data, 18)
    assert_adds_up(pk.load(tmp_path, model, classify).explain(data))


class Shrinking(optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter -= group["lr"] * parameter.grad / (1 + parameter.grad.abs())


def test_a_registered_rule_is_checked_and_followed(tmp_path):
    def loop(rec, model, optimizer, data):
        full_batch(rec, optimizer, data, 5)

    pk.register_optimizer(Shrinking, lambda settings, state, p, gradient: pk.Filter(rate=2 * settings["lr"]))
    with pytest.raises(pk.PathKernelError, match="not the one that its rule states"):
        followed(tmp_path, loop, optimizer=lambda p: Shrinking(p, 0.1))
    pk.register_optimizer(Shrinking, lambda settings, state, p, g: pk.Filter(rate=settings["lr"] / (1 + g.abs())))
    followed(tmp_path, loop, optimizer=lambda p: Shrinking(p, 0.1))


@pytest.mark.parametrize("reduce", [lambda losses: losses, torch.mean])
def test_a_step_leaves_no_tensor_behind(reduce, tmp_path):
    def alive():
        return sum(type(value) is torch.Tensor for value in gc.get_objects())

    model, optimizer, data = fresh()
    loader, counts = DataLoader(TensorDataset(*data), 2), []
    gc.collect()
    gc.disable()  # on a GPU, a cycle holds memory for too long
    try:
        with pk.record(tmp_path, model, optimizer, lambda *both: reduce(classify(*both))) as rec:
            for _ in range(3):
                for x, y in rec.batches(loader):
                    step(rec, optimizer, (x + 1, y))
                counts.append(alive())
    finally:
        gc.enable()
    assert counts[2] <= counts[1]
