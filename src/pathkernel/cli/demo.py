"""The whole library in one short run, on data that comes with scikit-learn."""

from collections import OrderedDict
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import pathkernel as pk
from pathkernel.cli.outputs import unused
from pathkernel.cli.terminal import Result, table
from pathkernel.core.progress import progress
from pathkernel.sklearn.storage import new_folder

TRAINING_IMAGES, PLANTED, QUERIES, EPOCHS = 1500, 45, 6, 10


def loss(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    images, labels = batch
    return F.cross_entropy(model(images), labels, reduction="none")


def small_cnn() -> nn.Module:
    layers = OrderedDict(
        conv1=nn.Conv2d(1, 16, 3, padding=1),
        pool=nn.Sequential(nn.GELU(), nn.AvgPool2d(2)),
        conv2=nn.Conv2d(16, 32, 3, padding=1),
        flatten=nn.Sequential(nn.GELU(), nn.Flatten()),
        linear=nn.Linear(512, 10),
    )
    return nn.Sequential(layers)


def shuffled_digits() -> tuple[Tensor, Tensor]:
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    return torch.tensor(digits.images).float()[order, None] / 4 - 1, torch.tensor(digits.target)[order]


def train(model: nn.Module, data: TensorDataset, folder: Path) -> None:
    loader = DataLoader(data, batch_size=64, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, EPOCHS)
    with pk.record(folder, model, optimizer, loss) as rec, progress("Training", EPOCHS) as advance:
        for _ in range(EPOCHS):
            for batch in rec.batches(loader):
                optimizer.zero_grad()
                rec.loss(batch).mean().backward()
                optimizer.step()
            schedule.step()
            advance()


def with_wrong_labels(labels: Tensor) -> Tensor:
    planted = torch.randperm(len(labels))[:PLANTED]
    return labels.index_add(0, planted, torch.randint(1, 10, (PLANTED,))) % 10


def demo(out: Path, seed: int) -> Result:
    torch.manual_seed(seed)
    images, labels = shuffled_digits()
    given, model, out = with_wrong_labels(labels[:TRAINING_IMAGES]), small_cnn(), unused(out)
    with new_folder(out) as draft:
        train(model, TensorDataset(images[:TRAINING_IMAGES], given), draft / "run")
        run = pk.load(draft / "run", model, loss)
        # The first epoch teaches what any digit would, and credits whichever examples happened to come first.
        why = run.explain((images[-QUERIES:], labels[-QUERIES:]), since=run.steps // EPOCHS)
        why.report(draft / "report.html")
        audit = run.audit()
        audit.report(draft / "audit.html")
    accuracy = (model(images[TRAINING_IMAGES:]).argmax(1) == labels[TRAINING_IMAGES:]).float().mean().item()
    flagged, wrong = torch.tensor(audit["flagged"].tolist()), given != labels[:TRAINING_IMAGES]
    found, residual = int((flagged & wrong).sum()), float(why.relative_residual.max())
    totals = why.totals()
    totals["other"] = totals[["regularization", "unattributed", "residual"]].sum(axis=1)  # to fit 80 columns
    totals = totals[["initial", "for", "against", "other", "prediction"]].map("{:.4g}".format)
    totals.insert(0, "digit", labels[-QUERIES:].tolist())
    facts = {"accuracy": accuracy, "largest_relative_residual": residual, "planted": PLANTED, "found": found}
    return Result(
        facts | {"flagged": int(flagged.sum()), "report": str(out / "report.html"), "audit": str(out / "audit.html")},
        [
            f"Trained a small CNN on {TRAINING_IMAGES:,} digits, {PLANTED} of them with a wrong label planted.",
            f"It reads {accuracy:.1%} of the other digits right.",
            f"How the log-likelihood of {QUERIES} of those changed after the first epoch, in parts:",
            table(list(totals.columns), totals.to_numpy().tolist()),
            "Other is weight decay, and the momentum that the first epoch left.",
            f"The parts add up: what is left over is at most {residual:.0e} of their summed sizes.",
            f"The audit flags {int(flagged.sum())} labels, and {found} of the {PLANTED} planted ones are among them.",
            f"Open {out / 'report.html'} for the examples behind each prediction,",
            f"and {out / 'audit.html'} for the doubtful labels.",
        ],
    )
