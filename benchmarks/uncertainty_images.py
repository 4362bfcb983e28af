"""The posterior of a 200-200 tanh network on Fashion-MNIST, with MNIST as the unfamiliar data.

python -m benchmarks.uncertainty_images DATA_FOLDER [--decay 1e-4] [--peer]

--peer needs laplace-torch. It predicts slowly, so every method is then scored on the first 500 images of each test set.
"""

import argparse
from pathlib import Path

import pandas as pd
import torch
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader

import pathkernel as pk
from benchmarks.data import FASHION_MNIST, idx_images
from benchmarks.networks import perceptron

ANCHORS = "Target: AUROC 0.95, NLL no worse than plain. Published: plain 0.874, Kronecker Laplace 0.932, VaLLA 0.949."
TRAINING, EPOCHS, PEER_IMAGES = 55_000, 12, 500
LIKELIHOOD = pk.likelihoods.Categorical()


def train(x, y, decay):
    torch.manual_seed(0)
    model = perceptron(784, 200, 200, 10, activation=nn.Tanh)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3, weight_decay=decay, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(x)).split(128):
            optimizer.zero_grad()
            LIKELIHOOD(model, (x[rows], y[rows])).mean().backward()
            optimizer.step()
        schedule.step()
    return model


def plain(model):
    return lambda x: (model(x).detach().softmax(1), None, None)


def ours(predictor):
    def predict(x):
        prediction = predictor.predict(x)
        return prediction.probs, prediction.model_uncertainty, prediction.logit_variance

    return predict


def peer(model, x, y, weights, structure):
    """laplace-torch with the prior that the evidence picks, and its default probit link."""
    from laplace import Laplace

    laplace = Laplace(model, "classification", subset_of_weights=weights, hessian_structure=structure)
    laplace.fit(DataLoader(range(len(x)), batch_size=1000, collate_fn=lambda rows: (x[rows], y[rows])))
    laplace.optimize_prior_precision(pred_type="glm", method="marglik", prior_structure="scalar")

    def predict(x):
        # Its public call gives no variance, and would compute these moments once more.
        moments = [laplace._glm_predictive_distribution(block) for block in x.split(10 if weights == "all" else 100)]
        mean, covariance = map(torch.cat, zip(*moments, strict=True))
        variance = covariance.diagonal(dim1=1, dim2=2)
        return (mean / (1 + torch.pi / 8 * variance).sqrt()).softmax(1), None, variance.mean(1)

    return predict


def quality(prediction, labels):
    """Of a prediction for the familiar images, which have `labels`, and then the unfamiliar ones."""
    probs, information, variance = prediction
    scores = {"entropy": torch.special.entr(probs).sum(1), "information": information, "variance": variance}
    is_unfamiliar = torch.arange(len(probs)) >= len(labels)
    return {
        "nll": float(-probs[range(len(labels)), labels].log().mean()),
        "accuracy": float((probs[: len(labels)].argmax(1) == labels).double().mean()),
        **{f"auroc {name}": None if s is None else roc_auc_score(is_unfamiliar, s) for name, s in scores.items()},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds mnist/, as idx files")
    parser.add_argument("--decay", type=float, default=1e-4, help="the network's weight decay")
    parser.add_argument("--peer", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    sources = (FASHION_MNIST, "train"), (FASHION_MNIST, "t10k"), (options.data / "mnist", "t10k")
    (x, y), (test, labels), (digits, _) = ((x.flatten(1), y) for x, y in (idx_images(*source) for source in sources))
    data, held_out = (x[:TRAINING], y[:TRAINING]), (x[TRAINING:], y[TRAINING:])
    model = train(*data, options.decay)
    methods = {
        "plain network": lambda: plain(model),
        "posterior": lambda: ours(pk.posterior(model, data, LIKELIHOOD)),
        "posterior, calibrated": lambda: ours(pk.posterior(model, data, LIKELIHOOD).calibrated(held_out)),
    }
    if options.peer:
        methods["laplace-torch, all layers"] = lambda: peer(model, *data, "all", "kron")
        methods["laplace-torch, last layer"] = lambda: peer(model, *data, "last_layer", "kron")
    rows = slice(PEER_IMAGES if options.peer else None)
    images = torch.cat([test[rows], digits[rows]])
    results = {name: quality(fit()(images), labels[rows]) for name, fit in methods.items()}
    print(ANCHORS, pd.DataFrame(results, dtype=float).round(4).to_string(na_rep=""), sep="\n")


if __name__ == "__main__":
    main()
