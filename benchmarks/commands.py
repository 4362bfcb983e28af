"""The commands' held-out quality on public data, beside the usual baselines.

python -m benchmarks.commands quality DATA
python -m benchmarks.commands images FOLDER      # with train/CLASS/*.jpg and test/CLASS/*.jpg
"""

import argparse
import contextlib
import io
import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold, ShuffleSplit
from sklearn.pipeline import make_pipeline

from benchmarks.data import read_table
from pathkernel.cli import main

# name: training file, test file (or the number of folds of five to test on), target
SETS = {
    "penguins": ("penguins/penguins.csv", 5, "species"),
    "bank-marketing": ("bank-marketing/bank.csv", 5, "y"),
    "adult": ("adult/train.csv", "adult/test.csv", "income"),
    "uci-concrete": ("uci-concrete/data.csv", 5, "compressive_strength"),
    "sms-spam": ("sms-spam/sms.csv", 3, "label"),
    "banking77": ("banking77/train.csv", "banking77/test.csv", "category"),
}


def command(*arguments):
    """What the command prints with --json."""
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.suppress(SystemExit):
        main([*map(str, arguments), "--json"])
    return json.loads(printed.getvalue())


def splits(data, name, scratch):
    """Pairs of files. Those that come with a data set are used unedited."""
    train, test, _ = SETS[name]
    if isinstance(test, str):
        yield data / train, data / test
        return
    table, files = read_table(data / train), (scratch / f"{name}-train.csv", scratch / f"{name}-test.csv")
    for rows in list(KFold(5, shuffle=True, random_state=2024).split(table))[:test]:
        for part, file in zip(rows, files, strict=True):
            table.iloc[part].to_csv(file, index=False)
        yield files


def baseline(train, test, target):
    """Accuracy or RMSE of gradient boosting or, for text, of TF-IDF with logistic regression and a tuned penalty."""
    y, truth = train.pop(target), test.pop(target).to_numpy()
    if "text" in train:
        model = make_pipeline(TfidfVectorizer(), LogisticRegression(max_iter=300))
        search = GridSearchCV(
            model, {"logisticregression__C": [1, 10, 100]}, cv=ShuffleSplit(1, test_size=0.2, random_state=0)
        )
        return np.mean(search.fit(train["text"], y).predict(test["text"]) == truth)
    types = {name: pd.CategoricalDtype(train[name].dropna().unique()) for name in train.select_dtypes(exclude="number")}
    model = (HistGradientBoostingRegressor if y.dtype == float else HistGradientBoostingClassifier)(random_state=0)
    predicted = model.fit(train.astype(types), y).predict(test.astype(types))
    return np.sqrt(np.mean((predicted - truth) ** 2)) if y.dtype == float else np.mean(predicted == truth)


def calibration_error(predictions, truth):
    """The mean gap between stated probability and accuracy, over ten bins of equal size."""
    gaps = (predictions["prediction"] == truth).to_numpy(float) - predictions["probability"].to_numpy()
    return np.mean([abs(part.mean()) for part in np.array_split(gaps[predictions["probability"].argsort()], 10)])


def quality(data, scratch, names):
    print("| Data | pathkernel | Baseline | Uncertainty |\n|---|---|---|---|")
    for name in names:
        target, ours, theirs, predicted, truth = SETS[name][2], [], [], [], []
        for fold, (train, test) in enumerate(splits(data, name, scratch)):
            folder = scratch / f"{name}-{fold}"
            command("fit", train, "--target", target, "--out", folder)
            found = command("predict", folder, test)
            ours.append(found)
            predicted += found["predictions"]
            truth += read_table(test)[target].tolist()
            theirs.append(baseline(read_table(train), read_table(test), target))
        mean = pd.DataFrame(ours).select_dtypes("number").mean()
        if "rmse" in mean:
            cells = f"RMSE {mean['rmse']:.2f} | {np.mean(theirs):.2f} | 90% intervals hold {mean['coverage_90']:.1%}"
        else:
            error = calibration_error(pd.DataFrame(predicted), np.array(truth))
            cells = f"{mean['accuracy']:.1%} | {np.mean(theirs):.1%} | calibration error {error:.1%}"
        print(f"| {name} | {cells} |", flush=True)


def images(folder, scratch, encoder):
    fitted = command("fit", folder / "train", "--out", scratch / "model", *(["--encoder", encoder] if encoder else []))
    found = command("predict", scratch / "model", folder / "test")
    print(f"Fitted on {fitted['examples']} images. Accuracy on {found['examples']} others: {found['accuracy']:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["quality", "images"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--encoder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.part == "quality":
            quality(options.data, Path(folder), options.sets)
        else:
            images(options.data, Path(folder), options.encoder)
