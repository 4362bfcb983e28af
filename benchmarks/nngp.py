"""The NNGP's accuracy on MNIST: python -m benchmarks.nngp DATA

It repeats two rows of table 1 in Lee and others (2018). Every setting is the paper's, so nothing is chosen here.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F

import pathkernel as pk
from benchmarks.data import idx_images
from benchmarks.networks import perceptron


def standardised(folder, split):
    images, labels = idx_images(folder, split)
    x = images.flatten(1).double()
    return (x - x.mean(1, keepdim=True)) / x.std(1, keepdim=True, correction=0), labels


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds mnist/, as idx files")
    folder = parser.parse_args().data / "mnist"
    (x, y), (x_test, y_test) = standardised(folder, "train"), standardised(folder, "t10k")
    print("| Images | Depth | Accuracy | Published |\n|---|---|---|---|")
    for count, depth, weight, bias, published in ((1000, 20, 1.45, 0.28, 92.8), (10_000, 7, 0.61, 0.07, 97.7)):
        rows = torch.cat([(y == digit).nonzero()[: count // 10, 0] for digit in range(10)])
        kernel = pk.nngp(perceptron(784, *[8] * depth, 1), weight_std=weight**0.5, bias_std=bias**0.5)
        gram = kernel(x[rows])
        gram.diagonal().add_(1e-10)
        weights = torch.cholesky_solve(F.one_hot(y[rows]).double() - 0.1, torch.linalg.cholesky(gram))
        accuracy = 100 * ((kernel(x_test, x[rows]) @ weights).argmax(1) == y_test).double().mean()
        print(f"| {count} | {depth} | {accuracy:.2f}% | {published}% |", flush=True)


if __name__ == "__main__":
    main()
