"""bergson's EK-FAC at the final model, in all dimensions, without its refinement by further solver steps."""

import logging
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import torch
from bergson import GradientProcessor
from bergson.config import InversionConfig
from bergson.hessians.eigenvectors import LambdaCollector, eigendecompose_owned
from bergson.hessians.kfac import CovarianceCollector
from bergson.hessians.preconditioner import FactoredPreconditioner

from benchmarks.peers.bergson_layers import batches, gradients, products, rewritten

logging.disable(logging.INFO)  # it reports each file that it writes, in the middle of the table

DAMPINGS = (0.01, 0.1, 1.0, 10.0, 100.0, 1000.0)  # in mean eigenvalues; its default is 0.1


class AllPositions(CovarianceCollector):
    """Its mask has one length for all layers, which a convolutional network does not."""

    def collection_mask(self, module):
        return slice(None)

    def forward_hook(self, module, inputs):
        super().forward_hook(module, inputs.flatten(0, 1))

    def backward_hook(self, module, slopes):
        super().backward_hook(module, slopes.flatten(0, 1))


def collect(collector, workload, model):
    """Backward passes with labels that are drawn from the model."""
    for inputs, _ in batches(workload.data):
        with collector:
            logits = model(inputs)
            labels = torch.distributions.Categorical(logits=logits.detach()).sample()
            workload.loss(lambda _, logits=logits: logits, (None, labels)).sum().backward()
        model.zero_grad()
    collector.teardown()


def fit(workload, model, folder):
    shared = {"model": model, "path": folder, "processor": GradientProcessor(include_bias=True), "dtype": torch.float32}
    collect(factors := AllPositions(**shared), workload, model)
    examples, eigenvectors = len(workload.data[0]), []
    for side, sums, shapes in (
        ("activation", factors.A_cov_dict, factors.A_shapes),
        ("gradient", factors.S_cov_dict, factors.S_shapes),
    ):
        path = str(Path(folder, f"eigen_{side}_sharded"))
        found = eigendecompose_owned(sums, shapes, None, examples, path, torch.float32, factors.num_positions)
        eigenvectors.append(found[0])
    collect(LambdaCollector(**shared, num_documents=examples, eigenvectors=tuple(eigenvectors)), workload, model)


def trials(workload, checkpoints, queries):
    """All dampings share one pass over the data, and each is given the seconds of them all."""
    start, model = process_time(), rewritten(checkpoints[-1])
    asked, solved = gradients(model, workload.output, queries), []
    with TemporaryDirectory() as folder:
        fit(workload, model, folder)
        for damping in DAMPINGS:
            inversion = InversionConfig(damping_factor=damping)
            peer = FactoredPreconditioner.from_path(folder, inversion_cfg=inversion, ev_correction=True)
            solved.append(peer.apply(asked))
    stacked = {name: torch.cat([each[name] for each in solved]) for name in asked}
    parts = [products(stacked, gradients(model, workload.loss, batch)) for batch in batches(workload.data)]
    for damping, scores in zip(DAMPINGS, torch.cat(parts, 1).chunk(len(DAMPINGS)), strict=True):
        yield f"damping {damping:g}", -scores, process_time() - start
