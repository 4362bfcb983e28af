"""The size of a run with augmentation: python -m benchmarks.disk DATA

It records `resnet` on all of CIFAR-10 for 30 epochs, and opens a late step to show that its views can be made again.
"""

import argparse
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.audit import accuracy
from benchmarks.data import cifar10n, cifar_images
from benchmarks.speed.runs import bytes_in
from benchmarks.workloads import resnet


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds cifar10 and cifar10n")
    data = parser.parse_args().data
    job = resnet(cifar10n(data, "aggre_label"), cifar_images(data, "test"))
    with TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        model = job.record(folder)
        run = job.load(folder)
        run.model(run.steps - 1)
        print(f"{run.steps:,} steps, {bytes_in(folder) / 1e9:.2f} GB, test accuracy {accuracy(model, job.test):.1f}%")


if __name__ == "__main__":
    main()
