"""The scikit-learn estimators on public tables, as jobs for the speed benchmark."""

from dataclasses import dataclass, field, replace

import pandas as pd

from benchmarks.data import read_table
from benchmarks.speed.floors import Passes, Work
from pathkernel.sklearn import PathKernelClassifier, PathKernelRegressor
from pathkernel.sklearn.training import batches_per_epoch, loss


@dataclass(frozen=True)
class Table:
    """Plain training is `fit` with `record=False`."""

    name: str
    kind: type
    X: pd.DataFrame
    y: pd.Series
    test: pd.DataFrame
    settings: dict = field(default_factory=dict)
    device = "cpu"

    def shortened(self, steps):
        rows = 256 * max(2, steps // 5)
        return replace(self, X=self.X[:rows], y=self.y[:rows], settings={"steps": steps, "calibrate": False})

    def fit(self, folder, clock):
        with clock:
            estimator = self.kind(record=bool(folder), **self.settings).fit(self.X, self.y)
        if folder:
            estimator.save(folder)
        return estimator.network_

    def opened(self, folder, count):
        estimator = self.kind.load(folder)
        return lambda: estimator.run_, estimator.queries(self.test[: max(1, count)]), estimator.output

    def work(self, folder):
        """Of the recorded training, without the trials that choose its length."""
        estimator, rows = self.kind.load(folder), len(self.X)
        passes = Passes.count(estimator.network_, loss, estimator.queries(self.X[:2]))
        return Work(passes, rows, estimator.run_.steps, rows / batches_per_epoch(rows))


def labelled(name, kind, train, target, test=None):
    X = train.drop(columns=target)
    return Table(name, kind, X, train[target], X if test is None else test[X.columns])


def adult(data):
    train, test = (read_table(data / "adult" / f"{split}.csv") for split in ("train", "test"))
    return labelled("table", PathKernelClassifier, train, "income", test)


def power_plant(data):
    return labelled("regressor", PathKernelRegressor, read_table(data / "uci-power-plant/data.csv"), "energy_output")


def sms_spam(data):
    return labelled("text classifier", PathKernelClassifier, read_table(data / "sms-spam/sms.csv"), "label")
