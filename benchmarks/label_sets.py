"""Tables, texts and images with known true labels, and ways to spoil those labels.

The method was developed on `DEVELOPMENT`. `HELD_BACK` was chosen at the same time, and first run once it was fixed.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from PIL import Image
from sklearn import datasets
from sklearn.feature_extraction.text import TfidfVectorizer

from benchmarks.data import FASHION_MNIST, cifar_images, idx_images, read_table


@dataclass(frozen=True)
class LabelSet:
    """``given`` holds real noisy labels, where the set has some."""

    X: pd.DataFrame
    true: np.ndarray
    given: np.ndarray | None = None

    @property
    def regression(self):
        return self.true.dtype.kind == "f"


def classes(labels):
    return np.unique(labels, return_inverse=True)[1]


def numbered(inputs):
    return pd.DataFrame(inputs).add_prefix("x")


def bundled(load, _):
    inputs, target = load(return_X_y=True)
    return LabelSet(numbered(inputs), target)


def from_file(name, target, rows, data):
    table = read_table(data / name)
    table = table.sample(min(rows, len(table)), random_state=0).reset_index(drop=True)
    true = table.pop(target).to_numpy()
    return LabelSet(table, true if true.dtype.kind == "f" else classes(true))


def clusters(_):
    options = {"n_informative": 6, "n_classes": 4, "class_sep": 1.5, "flip_y": 0, "random_state": 0}
    inputs, true = datasets.make_classification(1500, 20, **options)
    return LabelSet(numbered(inputs), true)


def moons(_):
    """Two curved classes, beside eight columns of noise."""
    inputs, true = datasets.make_moons(800, noise=0.2, random_state=0)
    return LabelSet(numbered(np.hstack([inputs, np.random.default_rng(0).normal(size=(800, 8))])), true)


def prices(_):
    """The spread grows in proportion to the price."""
    random = np.random.default_rng(0)
    inputs = random.normal(size=(2000, 5))
    logarithm = 0.7 * inputs[:, 0] + 0.4 * np.tanh(2 * inputs[:, 1]) + 0.2 * inputs[:, 2] + random.normal(0, 0.15, 2000)
    return LabelSet(numbered(inputs), 1000 * np.exp(logarithm))


def hausa(data):
    table = pd.read_csv(data / "hausa-news/train.csv")
    both = classes(table[["label", "noisy_label"]].to_numpy().ravel()).reshape(-1, 2)
    return LabelSet(table[["text"]], both[:, 0], both[:, 1])


def intents(chosen, rows, data):
    table = pd.read_csv(data / "banking77/train.csv")
    table = table[table["category"].isin(sorted(set(table["category"]))[chosen])].sample(rows, random_state=0)
    return LabelSet(table[["text"]].reset_index(drop=True), classes(table["category"]))


def pictures(pixels):
    arrays = (255 * pixels).round().byte().permute(0, 2, 3, 1).squeeze(3).numpy()
    return pd.DataFrame({"image": pd.Series([Image.fromarray(array) for array in arrays], dtype=object)})


def grey_images(folder, count):
    pixels, true = idx_images(folder, "train", count)
    return LabelSet(pictures(pixels), true.numpy())


def cifar10n(data):
    pixels, true = cifar_images(data, "train", 3000)
    given = pd.read_csv(data / "cifar10n/train_labels.csv")["random_label1"].to_numpy()[:3000]
    return LabelSet(pictures((pixels + 2) * 64 / 255), true.numpy(), given)


DEVELOPMENT = {
    "wine": partial(bundled, datasets.load_wine),
    "cancer": partial(bundled, datasets.load_breast_cancer),
    "clusters": clusters,
    "digits": partial(bundled, datasets.load_digits),
    "adult": partial(from_file, "adult/train.csv", "income", 5000),
    "sms": partial(from_file, "sms-spam/sms.csv", "label", 2500),
    "intents": partial(intents, slice(20), 1500),
    "hausa": hausa,
    "fashion": lambda _: grey_images(FASHION_MNIST, 1500),
    "concrete": partial(from_file, "uci-concrete/data.csv", "compressive_strength", 2000),
    "prices": prices,
}
HELD_BACK = {
    "iris": partial(bundled, datasets.load_iris),
    "penguins": partial(from_file, "penguins/penguins.csv", "species", 1000),
    "moons": moons,
    "bank": partial(from_file, "bank-marketing/bank.csv", "y", 5000),
    "sst2": partial(from_file, "sst2/train.csv", "label", 3000),
    "banking": partial(intents, slice(20, None), 2500),
    "mnist": lambda data: grey_images(data / "mnist", 1500),
    "cifar10n": cifar10n,
    "energy": partial(from_file, "uci-energy/data.csv", "heating_load", 1000),
    "power": partial(from_file, "uci-power-plant/data.csv", "energy_output", 3000),
    "diabetes": partial(bundled, datasets.load_diabetes),
}


def noises(labelled):
    if labelled.given is not None:
        return ["real"]
    return (
        ["clean", "swapped 5", "shifted 10"]
        if labelled.regression
        else ["clean", "uniform 10", "uniform 30", "similar 15"]
    )


def spoiled(labelled, noise, seed=0):
    """The labels, of which the percentage that ``noise`` names are wrong."""
    if noise in ("clean", "real"):
        return labelled.true if noise == "clean" else labelled.given
    true, random = labelled.true, np.random.default_rng(seed + 1)
    kind, percent = noise.split()
    wrong = random.random(len(true)) < int(percent) / 100
    if kind == "swapped":
        others = random.permutation(true)
    elif kind == "shifted":
        others = true + true.std() * random.uniform(1, 3, len(true)) * random.choice([-1, 1], len(true))
    elif kind == "uniform":
        others = (true + random.integers(1, true.max() + 1, len(true))) % (true.max() + 1)
    else:
        others = nearest_class(labelled)[true]
    return np.where(wrong, others, true)


def nearest_class(labelled):
    """For each class, the one with the nearest mean. Of two classes, only the smaller is mistaken for the other."""
    sizes = np.bincount(labelled.true)
    if len(sizes) == 2:
        return np.full(2, sizes.argmax())
    if "text" in labelled.X:
        points = TfidfVectorizer().fit_transform(labelled.X["text"]).toarray()
    elif "image" in labelled.X:
        points = np.stack([np.ravel(image) for image in labelled.X["image"]])
    else:
        numbers = labelled.X.select_dtypes("number")
        points = ((numbers - numbers.mean()) / numbers.std()).fillna(0).to_numpy()
    means = np.stack([points[labelled.true == each].mean(0) for each in range(len(sizes))])
    distances = np.linalg.norm(means[:, None] - means, axis=2)
    np.fill_diagonal(distances, np.inf)
    return distances.argmin(1)
