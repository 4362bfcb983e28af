"""The command's audit on tables, texts and images, beside cleanlab: python -m benchmarks.labels DATA [SET ...]

Needs cleanlab. Each of its figures is the best of any of its models and rankings, chosen with the true labels.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import average_precision_score, f1_score

from benchmarks.label_sets import DEVELOPMENT, HELD_BACK, noises, spoiled
from pathkernel.sklearn.copies import Layout
from pathkernel.sklearn.labels import judge_rows
from pathkernel.tabular.features import Features

SETS = DEVELOPMENT | HELD_BACK
BINS = [0, 0.1, 0.3, 0.5, 0.7, 0.9, 1]


def audited(X, labels, seed=0):
    features = Features.fit(X, keep=(), encoder=None, seed=seed)
    return judge_rows(Layout(features(X), features), labels, seed)


def trial(labelled, noise, seeds):
    """A row of the table, and each example's probability beside whether it is wrong."""
    from benchmarks.peers import cleanlab

    labels = spoiled(labelled, noise)
    wrong = labels != labelled.true
    start = time.process_time()
    found = audited(labelled.X, labels)
    row = {"noise": noise, "wrong": wrong.sum(), "seconds": time.process_time() - start}
    row |= {"interval": found.summary.interval or "cannot judge", "flags": found.flagged.sum()}
    peer = cleanlab.attempts(labelled.X, labels).values()
    row["cleanlab seconds"] = sum(seconds for _, _, seconds in peer)
    if wrong.any():
        precisions = [max(average_precision_score(wrong, each) for each in rankings) for rankings, _, _ in peer]
        row |= {"AP": average_precision_score(wrong, found.log_odds), "cleanlab AP": max(precisions)}
        row |= {"F1": f1_score(wrong, found.flagged), "cleanlab F1": max(f1_score(wrong, each[1]) for each in peer)}
        row["best model's seconds"] = list(peer)[np.argmax(precisions)][2]
    else:
        row["cleanlab flags"] = min(flags.sum() for _, flags, _ in peer)
    if noise in ("uniform 10", "swapped 5"):
        counts = [row["flags"], *(audited(labelled.X, labels, seed).flagged.sum() for seed in range(1, seeds))]
        row["flags by seed"] = f"{min(counts)} to {max(counts)}"
    return row, pd.DataFrame({"probability": found.probabilities, "wrong": wrong, "real": noise == "real"})


def calibration(examples):
    groups = examples.groupby(["real", pd.cut(examples["probability"], BINS, include_lowest=True)], observed=True)
    return groups.agg(examples=("wrong", "size"), probability=("probability", "mean"), wrong=("wrong", "mean"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the public data sets")
    parser.add_argument("sets", nargs="*", default=list(SETS), help=f"any of: {', '.join(SETS)}")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")  # the peer's models that do not converge
    rows, examples = [], []
    for name in arguments.sets:
        labelled = SETS[name](arguments.data)
        for noise in noises(labelled):
            row, judged = trial(labelled, noise, arguments.seeds)
            rows.append({"set": name} | row)
            examples.append(judged)
    print(pd.DataFrame(rows).to_string(index=False, na_rep="", float_format="{:.3f}".format))
    print(calibration(pd.concat(examples)).to_string(float_format="{:.3f}".format))


if __name__ == "__main__":
    main()
