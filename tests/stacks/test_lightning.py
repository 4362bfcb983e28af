from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pathkernel as pk
from tests.loops import replayed

L = pytest.importorskip("lightning.pytorch")

from pathkernel import lightning as pkl  # noqa: E402

pytestmark = [
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
    pytest.mark.filterwarnings("ignore:.*LeafSpec.*is deprecated"),
]

X = torch.randn(22, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long()
DATA = TensorDataset(X, Y, torch.arange(100, 122))
QUERIES = DATA[:3]


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 2))

    @pkl.loss
    def losses(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1], reduction="none")

    def training_step(self, batch):
        loss = self.losses(batch).mean()
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("validation", self.losses(batch).mean())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class OneCycle(Model):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.5, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class DrawsAtTheStart(Model):
    def on_train_start(self):
        torch.rand(1)


class Reduced(Model):
    @pkl.loss
    def losses(self, batch):
        losses = super().losses(batch)
        return losses.mean() if self.training else losses


class Penalised(Model):
    @pkl.regularizer
    def penalty(self):
        return 0.1 * self.net[0].weight.square().sum()

    def training_step(self, batch):
        return self.losses(batch).mean() + self.penalty()


class Inheriting(Model):
    @pkl.loss
    def losses(self, batch):
        return 2 * super().losses(batch)


class Manual(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.zero_grad()
        self.manual_backward(self.losses(batch).sum())
        for optimizer in self.optimizers():
            self.clip_gradients(optimizer, 0.5, "norm")
            optimizer.step()

    def configure_optimizers(self):
        return torch.optim.Adam(self.net[0].parameters()), torch.optim.SGD(self.net[3].parameters(), lr=0.1)


class Seeded(Model):
    """Lightning's checkpoints leave out the random-number state."""

    def on_train_batch_start(self, batch, batch_idx):
        torch.manual_seed(self.global_step)


def trainer(*callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"max_epochs": 3, "accelerator": "cpu", "enable_checkpointing": False} | quiet | options
    return L.Trainer(callbacks=list(callbacks), **options)


def fit(kind, *callbacks, loader=None, checkpoint=None, **options):
    torch.manual_seed(1)
    model, fitter = kind(), trainer(*callbacks, **options)
    fitter.fit(model, loader or DataLoader(DATA, 4, shuffle=True), DataLoader(DATA, 8), ckpt_path=checkpoint)
    return model


def same_weights(one, other):
    return all(map(torch.equal, one.parameters(), other.parameters()))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Model, {}),
        (Model, {"accumulate_grad_batches": 4, "gradient_clip_val": 0.1, "val_check_interval": 3}),
        (Model, {"reload_dataloaders_every_n_epochs": 1, "limit_train_batches": 5}),
        (Model, {"precision": "bf16-mixed"}),
        (OneCycle, {"accumulate_grad_batches": 2}),
        (DrawsAtTheStart, {}),
        (Penalised, {}),
        (Inheriting, {}),
        (Reduced, {"accumulate_grad_batches": 3}),
        (Manual, {}),
    ],
)
def test_training_is_unchanged_and_its_parts_add_up(tmp_path, kind, options):
    model = fit(kind, pkl.Record(tmp_path), **options)
    assert same_weights(model, fit(kind, **options))
    run = pk.load(tmp_path, kind(), kind.losses, regularizer=getattr(kind, "penalty", None))
    why = run.explain(QUERIES)
    assert run.complete
    assert same_weights(run.model(), model)
    torch.testing.assert_close(why.prediction, -model.eval().losses(QUERIES).detach())
    assert why.relative_residual.max() < (0.01 if "precision" in options else 1e-5)


@pytest.mark.parametrize("own_generator", [False, True])
def test_a_loader_that_starts_before_the_optimizer_exists_shuffles_as_ever(tmp_path, own_generator):
    class Both(DrawsAtTheStart, OneCycle):
        pass

    def trained(*callbacks):
        generator = torch.Generator().manual_seed(0) if own_generator else None
        loader = DataLoader(DATA, 4, shuffle=True, num_workers=1, generator=generator)
        return fit(Both, *callbacks, loader=loader, max_epochs=2)

    assert same_weights(trained(pkl.Record(tmp_path)), trained())


def test_the_average_of_a_callback_is_recorded(tmp_path):
    model = fit(Model, pkl.Record(tmp_path), L.callbacks.EMAWeightAveraging(decay=0.8), max_epochs=2)
    replica = replayed(tmp_path, Model(), Model.losses)
    torch.testing.assert_close(replica.average, model.state_dict())


@pytest.mark.parametrize(
    "name", ["_intercept_loaders", "_trainer_of", "_count_training_loaders", "_averaged_model", "_Followed"]
)
def test_each_use_of_lightnings_private_names_is_reached(tmp_path, monkeypatch, name):
    spy = Mock(wraps=getattr(pkl, name))
    monkeypatch.setattr(pkl, name, spy)
    fit(Model, pkl.Record(tmp_path), L.callbacks.EMAWeightAveraging(), max_epochs=1, limit_val_batches=0)
    assert spy.called


@pytest.mark.parametrize("width", [8, 1])
def test_mixed_precision_replays_exactly_where_a_weight_is_used_many_times(tmp_path, width):
    class Recurrent(Model):
        def __init__(self):
            super().__init__()
            self.cell = nn.GRUCell(width, 4)

        @pkl.loss
        def losses(self, batch):
            state = None
            for values in batch[0].repeat(1, 4).view(len(batch[0]), -1, width).unbind(1):
                state = self.cell(values, state)
            return F.cross_entropy(self.net(state), batch[1], reduction="none")

    model = fit(Recurrent, pkl.Record(tmp_path), precision="bf16-mixed", max_epochs=1, limit_val_batches=0)
    replica = replayed(tmp_path, Recurrent(), Recurrent.losses)
    assert same_weights(replica.model, model)
    assert replica.drift.worst == 0


def test_loss_scaling_is_followed_through_the_steps_that_it_skips(tmp_path):
    def options():
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)  # overflows at first
        return {"plugins": L.plugins.MixedPrecision("16-mixed", "cpu", scaler), "gradient_clip_val": 0.5}

    model = fit(Model, pkl.Record(tmp_path), **options())
    assert same_weights(model, fit(Model, **options()))
    run = pk.load(tmp_path, Model(), Model.losses)
    assert 0 < run.steps < 18
    assert same_weights(run.model(), model)


def test_contributions_are_those_of_the_same_loop_written_by_hand(tmp_path):
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1, "max_epochs": 1, "limit_val_batches": 0}
    fit(Seeded, pkl.Record(tmp_path / "lightning"), loader=DataLoader(DATA, 4), **options)
    torch.manual_seed(1)
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    with pk.record(tmp_path / "plain", model, optimizer, Model.losses) as rec:
        for number, rows in enumerate(torch.arange(22).split(4)):
            torch.manual_seed(number // 2)
            (rec.loss(DATA[rows], ids=rows).mean() / 2).backward()
            if number % 2:
                rec.clip_grad_norm_(0.1)
                optimizer.step()
                optimizer.zero_grad()
    ours, plain = (pk.load(tmp_path / name, model, Model.losses).explain(QUERIES) for name in ("lightning", "plain"))
    torch.testing.assert_close(ours.contributions, plain.contributions)


@pytest.mark.parametrize(("ids", "first"), [(None, 0), (lambda batch: batch[2], 100)])
def test_ids_name_the_rows_of_the_dataset(tmp_path, ids, first):
    fit(Model, pkl.Record(tmp_path, ids=ids))
    run = pk.load(tmp_path, Model(), Model.losses)
    assert run.ids == list(range(first, first + 22))
    assert torch.equal(torch.cat([run.example(id_)[0] for id_ in run.ids]), X)


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
def test_a_resumed_run_explains_as_an_unbroken_one(tmp_path):
    class Crash(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 15:
                raise MemoryError

    def saver():
        return L.callbacks.ModelCheckpoint(tmp_path / "checkpoints", "saved")

    loader, broken = DataLoader(DATA, 4), tmp_path / "broken"
    fit(Seeded, pkl.Record(tmp_path / "whole"), loader=loader)
    with pytest.raises(MemoryError):
        fit(Seeded, pkl.Record(broken), Crash(), saver(), loader=loader, enable_checkpointing=True)
    with pytest.warns(RuntimeWarning, match="first 15 steps"):
        pk.load(broken, Model(), Model.losses)
    resuming = {"checkpoint": tmp_path / "checkpoints/saved.ckpt", "enable_checkpointing": True}
    fit(Seeded, pkl.Record(broken), saver(), loader=loader, **resuming)
    whole, resumed = (pk.load(path, Model(), Model.losses).explain(QUERIES) for path in (tmp_path / "whole", broken))
    torch.testing.assert_close(resumed.contributions, whole.contributions)


def test_a_search_for_the_learning_rate_is_not_recorded(tmp_path):
    class Tuned(Model):
        lr = 0.1

    model, loader = Tuned(), DataLoader(DATA, 4)
    fitter = trainer(pkl.Record(tmp_path / "run"), default_root_dir=tmp_path, gradient_clip_val=1.0)
    L.tuner.Tuner(fitter).lr_find(model, loader, num_training=5, update_attr=False)
    assert not (tmp_path / "run").exists()
    fitter.fit(model, loader)
    fitter.validate(model, loader, verbose=False)
    assert same_weights(pk.load(tmp_path / "run", Model(), Model.losses).model(), model)


def test_a_quick_trial_leaves_the_folder_free_and_a_run_is_never_overwritten(tmp_path):
    fit(Model, pkl.Record(tmp_path), fast_dev_run=True)
    fit(Model, pkl.Record(tmp_path), max_epochs=1)
    with pytest.raises(pk.PathKernelError, match="ckpt_path"):
        fit(Model, pkl.Record(tmp_path))
    assert pk.load(tmp_path, Model(), Model.losses).steps == 6


class Unmarked(Model):
    def losses(self, batch):
        return self.net(batch[0])[:, 0]


class TwoLoaders(Model):
    def training_step(self, batch):
        return self.losses(batch[0]).mean()


class SecondOrder(Model):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters())


class OwnLoader(DataLoader):
    def __iter__(self):
        return super().__iter__()


class ExtraTerm(Model):
    def training_step(self, batch):
        return self.losses(batch).mean() + self.net[0].weight.square().sum()


@pytest.mark.parametrize(
    ("kind", "options", "named"),
    [
        (Model, {"gradient_clip_val": 1.0, "gradient_clip_algorithm": "value"}, "gradient_clip_algorithm"),
        (Unmarked, {}, "Unmarked has no method marked"),
        (TwoLoaders, {"loader": [DataLoader(DATA, 4), DataLoader(DATA, 4)]}, "several training loaders"),
        (ExtraTerm, {}, "regularizer"),
        (SecondOrder, {}, "BFGS"),
        (Model, {"loader": OwnLoader(DATA, 4)}, "iterates in its own way"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(tmp_path, kind, options, named):
    with pytest.raises(pk.PathKernelError, match=named):
        fit(kind, pkl.Record(tmp_path), **options)
    fit(Model, pkl.Record(tmp_path), max_epochs=1)  # the folder is still free


def test_a_sharding_strategy_is_refused_by_name(tmp_path):
    fitter = trainer(strategy=L.strategies.ModelParallelStrategy(), devices=1)
    with pytest.raises(pk.PathKernelError, match="ModelParallelStrategy"):
        pkl.Record(tmp_path).setup(fitter, Model(), "fit")
