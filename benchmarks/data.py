"""Readers of the public data sets that the benchmarks use."""

import gzip
import io
import tarfile
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")  # Debian's package dataset-fashion-mnist


def idx_images(folder, split, count=None):
    """Images (N, 1, 28, 28) in [0, 1] and labels of MNIST or Fashion-MNIST. `split` is "train" or "t10k"."""

    def read(name, header, size):
        with gzip.open(Path(folder) / f"{split}-{name}-ubyte.gz") as file:
            raw = file.read(header + count * size if count else -1)
        return torch.from_numpy(np.frombuffer(raw, np.uint8, offset=header).copy())

    return read("images-idx3", 16, 784).view(-1, 1, 28, 28) / 255, read("labels-idx1", 8, 1).long()


@cache
def cifar_files(data):
    """For each split, each image's file and the name of its class, in the original order."""
    found = {"train": {}, "test": {}}
    with tarfile.open(data / "cifar10" / "images.tar.gz") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            split, name, file = member.name.split("/")
            found[split][file] = archive.extractfile(member).read(), name
    return {split: [images[file] for file in sorted(images)] for split, images in found.items()}


@cache
def cifar_images(data, split, count=None):
    """The first images, roughly standardised, and their true classes."""
    files, names = zip(*cifar_files(data)[split], strict=True)
    pixels = torch.tensor(np.stack([np.asarray(Image.open(io.BytesIO(file))) for file in files[:count]]))
    return pixels.permute(0, 3, 1, 2) / 64 - 2, torch.tensor(np.unique(names, return_inverse=True)[1][:count])


def cifar10n(data, labels, count=None):
    """The first training images, with that column of CIFAR-10N's labels."""
    column = pd.read_csv(data / "cifar10n" / "train_labels.csv")[labels]
    return cifar_images(data, "train", count)[0], torch.tensor(column.values[:count])


def read_table(path):
    table = pd.read_csv(path, sep=";" if path.name == "bank.csv" else ",", skipinitialspace=True)
    return table.assign(income=table["income"].str.rstrip(".")) if "income" in table else table
