"""Runs, checkpoints, bases and final weights; and data in all its forms."""

import copy

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

import pathkernel as pk
from pathkernel.replay.replica import Replica
from tests.indexing.jobs import correlation, digits, perceptron, relative_error, rows, train
from tests.models import MODELS, Apply, classify


def record(folder, data, epochs, ids=None):
    model = perceptron()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with pk.record(folder, model, optimizer, classify) as rec:
        for _ in range(epochs):
            for chosen in torch.randperm(len(data[0])).split(32):
                optimizer.zero_grad()
                named = chosen if ids is None else [ids[row] for row in chosen]
                rec.loss(rows(data, chosen), ids=named).mean().backward()
                optimizer.step()
    return model


def test_a_runs_index_needs_no_replay_and_is_built_once(job, index, tmp_path, monkeypatch):
    names = [f"digit {row:03}" for row in range(200)]
    record(tmp_path, job.data, 8, names)
    first, second = (pk.load(tmp_path, perceptron(), classify) for _ in range(2))
    monkeypatch.delattr(Replica, "play")
    found = first.index()
    assert (found.source, found.ids) == ("run", names)
    assert correlation(found.effects(job.test).values, index.effects(job.test).values) > 0.6
    assert found.similar(rows(job.data, [7])).top(1).id[0] == "digit 007"
    written = {file: file.stat().st_mtime_ns for file in found.path.iterdir()}
    assert second.index().effects(job.test).values.equal(found.effects(job.test).values)
    assert written == {file: file.stat().st_mtime_ns for file in found.path.iterdir()}


def test_a_run_that_cannot_be_opened_for_replay_is_indexed_from_its_folder(job, tmp_path, monkeypatch):
    model = record(tmp_path / "run", job.data, 8)
    expected = pk.load(tmp_path / "run", model, classify).index().effects(job.test).values
    monkeypatch.delattr(Replica, "play")
    assert pk.build_index(tmp_path / "index", model, classify, tmp_path / "run").source == "run"
    assert pk.load_index(tmp_path / "index", model, classify).effects(job.test).values.equal(expected)
    with pytest.raises(pk.PathKernelError, match="did not come from this run"):
        pk.build_index(tmp_path / "other", perceptron(), classify, tmp_path / "run")


def test_examples_and_tokens_count_as_the_loop_weighted_them(tmp_path):
    case = MODELS["language_model"]
    model, (x, y) = case.model(), case.data(12)
    x[1], y[1] = x[0], y[0]
    x[3], y[3, :3] = x[2], y[2, :3]
    y[3, 3:] = (y[2, 3:] + 1) % 7
    weights = torch.ones(12, 5)
    weights[1], weights[2:4, 3:], weights[4] = 3, 0, 0
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pk.record(tmp_path, model, optimizer, case.loss) as rec:
        for _ in range(3):
            optimizer.zero_grad()
            (rec.loss((x, y), ids=range(12)) * weights).mean().backward()
            optimizer.step()
    values = pk.load(tmp_path, model, case.loss).index().effects(case.data(4)).values
    assert relative_error(values[:, 1], 3 * values[:, 0]) < 1e-3
    assert relative_error(values[:, 3], values[:, 2]) < 1e-3
    assert not values[:, 4].any()


def test_examples_count_as_often_as_a_weighted_sampler_draws_them(job, index, tmp_path):
    weights = 1.0 + torch.arange(200) % 3
    loader = DataLoader(TensorDataset(*job.data), 64, sampler=WeightedRandomSampler(weights, 200))
    found = pk.build_index(tmp_path, job.model, classify, loader, checkpoints=job.checkpoints).effects(job.test)
    assert relative_error(found.values, index.effects(job.test).values * weights / weights.mean()) < 1e-3


def test_half_precision_and_nested_batches_give_the_same_ranks(job, index, tmp_path):
    def nested(batch):
        return batch[0].bfloat16(), {"label": batch[1]}

    def loss(model, batch):
        return F.cross_entropy(model(batch[0]).float(), batch[1]["label"], reduction="none")

    model = copy.deepcopy(job.model).bfloat16()
    pk.build_index(tmp_path, model, loss, nested(job.data), checkpoints=job.checkpoints)
    found = pk.load_index(tmp_path, model, loss).effects(nested(job.test))
    assert correlation(found.values, index.effects(job.test).values) > 0.98


def test_a_short_run_and_its_beginning_each_have_an_index(job, tmp_path):
    record(tmp_path, job.data, 1)
    whole, part = (pk.load(tmp_path, perceptron(), classify, steps=steps).index() for steps in (None, 3))
    assert "too short" in whole.reason
    assert whole.effects(rows(job.test, [0])).verify(k=20, random=1).correlation > 0.9
    assert (len(whole.ids), len(part.ids)) == (200, 96)


def test_a_stand_in_path_is_closer_to_the_real_one_than_the_final_weights_are(tmp_path):
    (data, test), checkpoints = digits(300), []
    model = train(perceptron(16), data, epochs=30, checkpoints=checkpoints)
    real = pk.build_index(tmp_path / "real", model, classify, data, checkpoints=checkpoints[1:12:3])
    stand_in = pk.build_index(tmp_path / "stand-in", model, classify, data)
    model.name_or_path = "someone/pretrained"
    alone = pk.build_index(tmp_path / "alone", model, classify, data)
    assert (real.source, stand_in.source, alone.source) == ("checkpoints", "stand-in path", "final weights")
    assert "give the base" in alone.reason
    expected, found, plain = (F.normalize(each.effects(test).values) for each in (real, stand_in, alone))
    assert correlation(found, expected) > correlation(plain, expected) + 0.05


def test_a_stand_in_that_does_not_recover_is_left_out(tmp_path):
    """A few examples cannot teach again what the model knew before it met them."""
    model, x = nn.Sequential(nn.Linear(20, 8), Apply(lambda _, x: x.cos()), nn.Linear(8, 4)), torch.randn(256, 20)
    model[0].weight.data *= 20
    model[2].weight.data *= 20
    index = pk.build_index(tmp_path, model, classify, (x, model(x).argmax(1)))
    assert index.source == "final weights"
    assert "did not recover" in index.reason


def test_a_fine_tuned_model_is_drawn_back_to_its_base(job, tmp_path):
    encoder = copy.deepcopy(job.model[:2])
    model = Apply(lambda m, x: m.head(m.body(x)), body=copy.deepcopy(encoder), head=nn.Linear(8, 10))
    train(model, job.data, epochs=2)
    start = {f"body.{name}": each for name, each in encoder.state_dict().items()}
    start |= {"head.weight": torch.zeros(10, 8), "head.bias": model.head.bias.data}
    line = [
        {name: start[name].lerp(each, share) for name, each in model.state_dict().items()} for share in (1 / 3, 2 / 3)
    ]
    found = pk.build_index(tmp_path / "base", model, classify, job.data, base=encoder)
    expected = pk.build_index(tmp_path / "line", model, classify, job.data, checkpoints=line)
    assert found.source == "stand-in path"
    assert relative_error(found.effects(job.test).values, expected.effects(job.test).values) < 1e-3


def test_an_adapter_on_a_quantised_base_is_drawn_towards_zero(job, tmp_path):
    def forward(m, x):
        return m.head((F.linear(x, m.codes.float() * m.scale) + m.lora_B(m.lora_A(x))).tanh())

    codes = nn.Parameter((job.model[0].weight.data * 100).round().to(torch.int8), requires_grad=False)
    adapter = {"lora_A": nn.Linear(64, 2, bias=False), "lora_B": nn.Linear(2, 8, bias=False)}
    model = Apply(forward, codes=codes, scale=0.01, head=copy.deepcopy(job.model[2]).requires_grad_(False), **adapter)
    index = pk.build_index(tmp_path, model, classify, job.data)
    assert "from zero" in index.reason
    assert index.similar(rows(job.data, [4])).values.argmax() == 4
    with torch.no_grad():
        model.head.weight.add_(1)
    with pytest.raises(pk.PathKernelError, match="frozen weights changed"):
        index.effects(job.test)


def test_checkpoints_may_be_modules_state_dicts_or_files(job, index, tmp_path):
    module = perceptron()
    module.load_state_dict(job.checkpoints[0])
    save_file({f"module.{name}": each for name, each in job.checkpoints[1].items()}, tmp_path / "a.safetensors")
    torch.save(job.checkpoints[2], tmp_path / "b.pt")
    given = [module, str(tmp_path / "a.safetensors"), tmp_path / "b.pt", job.model]
    found = pk.build_index(tmp_path / "index", job.model, classify, job.data, checkpoints=given)
    assert found.effects(job.test).values.equal(index.effects(job.test).values)


def test_a_file_may_hold_a_tied_weight_under_either_name(tmp_path):
    def tied():
        model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7))
        model[1].weight = model[0].weight
        return model

    case, early, late = MODELS["language_model"], tied(), tied()
    save_file({"1.weight": early[0].weight.data, "1.bias": early[1].bias.data}, tmp_path / "early.safetensors")
    data = case.data(8)
    one = pk.build_index(tmp_path / "one", late, case.loss, data, checkpoints=[tmp_path / "early.safetensors"])
    other = pk.build_index(tmp_path / "other", late, case.loss, data, checkpoints=[early])
    assert one.effects(data).values.equal(other.effects(data).values)


BAD_PATHS = {
    r"its 0.weight is \(9, 64\)": lambda job: {"checkpoints": [perceptron(9)]},
    "it has weight, which the model lacks": lambda job: {"checkpoints": [nn.Linear(2, 2)]},
    "it lacks 2.weight": lambda job: {"checkpoints": [perceptron()[:1]]},
    "holds no tensors, but 'model'": lambda job: {"checkpoints": [{"model": job.checkpoints[0]}]},
    "deepcopy": lambda job: {"checkpoints": [job.model.state_dict()] * 3},
    "NaN or infinite weights": lambda job: {"checkpoints": [{**job.checkpoints[0], "0.bias": torch.ones(8) / 0}]},
    "cannot be read": lambda job: {"checkpoints": ["absent.safetensors"]},
    "none of the model's weights": lambda job: {"base": nn.Linear(2, 2)},
    "trained in place": lambda job: {"base": job.model},
}


@pytest.mark.parametrize("message", BAD_PATHS)
def test_bad_checkpoints_are_refused_before_anything_is_written(job, message, tmp_path):
    with pytest.raises(pk.PathKernelError, match=message):
        pk.build_index(tmp_path / "index", job.model, classify, job.data, **BAD_PATHS[message](job))
    assert not (tmp_path / "index").exists()


def test_a_reduced_loss_gives_the_same_index(job, index, tmp_path):
    def mean(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    pk.build_index(tmp_path, job.model, mean, job.data, checkpoints=job.checkpoints)
    again = pk.load_index(tmp_path, job.model, mean)
    for queries in (job.test, rows(job.test, [0])):
        assert relative_error(again.effects(queries).values, index.effects(queries).values) < 1e-3


def by_first_pixels(samples):
    return torch.utils.data.default_collate(sorted(samples, key=lambda sample: float(sample[0][:30].sum())))


FORMS = {
    "dataset": lambda dataset: dataset,
    "shuffled": lambda dataset: DataLoader(dataset, 48, shuffle=True, drop_last=True),
    "sorted": lambda dataset: DataLoader(dataset, 32, shuffle=True, collate_fn=by_first_pixels),
    "workers": lambda dataset: DataLoader(dataset, 50, num_workers=1),
    "list": lambda dataset: list(DataLoader(dataset, 30)),
    "examples": list,
    "stream": lambda dataset: iter(DataLoader(dataset, 30)),
}


@pytest.mark.parametrize("form", FORMS)
def test_ids_are_positions_in_the_data_whatever_its_form(job, form, tmp_path):
    data = FORMS[form](TensorDataset(*job.data))
    index = pk.build_index(tmp_path, job.model, classify, data, checkpoints=job.checkpoints[:1])
    assert index.ids == list(range(200))
    assert index.similar(job.data).values.argmax(1).tolist() == index.ids
    assert all(index.example(id_)[0][0].equal(job.data[0][id_]) for id_ in (0, 77, 199))


def test_queries_keep_their_numbers_whatever_their_form(job, index):
    dataset = TensorDataset(*rows(job.data, slice(10)))
    for queries in (DataLoader(dataset, 5, collate_fn=by_first_pixels), list(dataset)):
        assert index.similar(queries).values.argmax(1).tolist() == list(range(10))
        assert relative_error(index.effects(queries).values, index.effects(dataset).values) < 1e-4
    assert index.similar(dataset[4]).values.argmax(1).tolist() == [4]


def test_a_contrastive_loss_has_effects_but_no_gradient_of_one_example(tmp_path):
    def contrast(model, batch):
        return F.cross_entropy(model(batch[0]) @ model(batch[1]).T, torch.arange(len(batch[0])), reduction="none")

    data = torch.randn(2, 12, 3).unbind()
    pk.build_index(tmp_path, model := nn.Linear(3, 4), contrast, DataLoader(TensorDataset(*data), 6))
    index = pk.load_index(tmp_path, model, contrast)
    assert index.effects(data).values.all()
    with pytest.raises(pk.PathKernelError, match="no gradient of its own"):
        index.similar(data)
    with pytest.raises(pk.PathKernelError, match="one alone"):
        index.effects(rows(data, [0]))


def test_a_sampler_that_lists_a_part_of_the_dataset_is_followed(job, tmp_path):
    loader = DataLoader(TensorDataset(*job.data), 16, sampler=SubsetRandomSampler(range(1, 200, 5)))
    index = pk.build_index(tmp_path, job.model, classify, loader, checkpoints=job.checkpoints[:1])
    assert index.ids == list(range(1, 200, 5))
    assert index.similar(rows(job.data, [11])).top(1).id[0] == 11


def test_sequences_may_be_padded_sorted_and_time_first(tmp_path):
    def collate(samples):
        samples.sort(key=lambda sample: -len(sample[0]))
        return pad_sequence([sample[0] for sample in samples]), torch.tensor([sample[1] for sample in samples])

    def make():
        parts = {"embed": nn.Embedding(30, 4, padding_idx=0), "head": nn.Linear(4, 3)}
        return Apply(lambda m, x: m.head(m.embed(x).tanh().sum(0)), **parts)

    samples = [(torch.randint(1, 30, (3 + row % 4,)), row % 3) for row in range(20)]
    model, early = make(), make()
    index = pk.build_index(tmp_path, model, classify, DataLoader(samples, 10, collate_fn=collate), checkpoints=[early])
    assert [int(index.similar(collate([samples[row]])).values.argmax()) for row in range(20)] == index.ids
    assert index.effects(collate(samples[:3])).values.shape == (3, 20)


class Noisy(Dataset):
    def __init__(self, data):
        self.data = data

    def __len__(self):
        return len(self.data[0])

    def __getitem__(self, row):
        return self.data[0][row] + 0.05 * torch.randn(64), self.data[1][row]


def test_a_model_that_rewrites_its_weights_when_called_is_known_again(tmp_path):
    case = MODELS["language_model"]
    model, data = nn.Sequential(nn.Embedding(7, 4, max_norm=0.5), nn.Linear(4, 7)), case.data(8)
    built = pk.build_index(tmp_path, model, case.loss, data)
    assert (
        relative_error(pk.load_index(tmp_path, model, case.loss).effects(data).values, built.effects(data).values)
        < 1e-3
    )


def test_augmented_data_is_known_again(job, tmp_path):
    pk.build_index(tmp_path, job.model, classify, Noisy(job.data), checkpoints=job.checkpoints[:1])
    torch.manual_seed(5)
    index = pk.load_index(tmp_path, job.model, classify, data=Noisy(job.data))
    assert index.similar(rows(job.data, [3, 150])).values.argmax(1).tolist() == [3, 150]


def with_nan(data):
    return data[0].index_fill(0, torch.tensor(17), torch.nan), data[1]


BAD_DATA = {
    "has no example": lambda data: (rows(data, slice(0)), classify),
    "no example": lambda data: (DataLoader(TensorDataset(*rows(data, slice(0)))), classify),
    "with their labels": lambda data: (TensorDataset(data[0]), classify),
    "that the examples have labels": lambda data: ((data[0], torch.full_like(data[1], -100)), classify),
    "example 17 is NaN": lambda data: (with_nan(data), classify),
    "gradients are NaN": lambda data: (data, lambda m, batch: (0 * m(batch[0])[:, 0]).sqrt()),
    "broadcast": lambda data: (data, lambda m, batch: (m(batch[0])[:, :1] - batch[1]) ** 2),
    r"function loss\(model, batch\)": lambda data: (data, nn.CrossEntropyLoss()),
}


@pytest.mark.parametrize("message", BAD_DATA)
def test_bad_data_is_refused_and_the_folder_can_be_used_again(job, message, tmp_path):
    data, loss = BAD_DATA[message](job.data)
    with pytest.raises(pk.PathKernelError, match=message):
        pk.build_index(tmp_path, job.model, loss, data, checkpoints=job.checkpoints[:1])
    assert len(pk.build_index(tmp_path, job.model, classify, rows(job.data, slice(8)), base=perceptron()).ids) == 8
