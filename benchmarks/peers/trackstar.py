"""bergson's index (TrackStar): a random two-sided sketch of each layer's gradient, preconditioned layer by layer."""

import math
from time import process_time

import torch
import torch.nn.functional as F
from bergson import GradientProcessor
from bergson.collector.collector import HookCollectorBase
from bergson.config import InversionConfig
from bergson.hessians.preconditioner import DensePreconditioner

from benchmarks.peers.bergson_layers import batches, gradients, products, rewritten

DAMPINGS = (0.1, 1.0, 10.0, 100.0)  # in mean eigenvalues; the first is its default
NUMBERS = 6144  # for each example: in half precision, the 12 kB of pathkernel's vectors


class SketchIndex:
    """It keeps its vectors in memory in single precision, as bergson's Attributor does."""

    def __init__(self, model, loss, data, modules=None):
        self.model, self.modules = model, modules
        side = math.ceil(math.sqrt(NUMBERS / len(HookCollectorBase.discover_targets(model, modules))))
        self.processor = GradientProcessor(projection_dim=side, include_bias=True)
        parts = [self.sketch(loss, batch) for batch in data]
        self.vectors = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        self.processor.hessians = {name: each.T @ each / len(each) for name, each in self.vectors.items()}

    def sketch(self, function, batch):
        return gradients(self.model, function, batch, self.processor, self.modules)

    def preconditioner(self, damping, power=-1.0):
        inversion = InversionConfig(damping_factor=damping)
        return DensePreconditioner.from_processor(self.processor, inversion_cfg=inversion, power=power)

    def effects(self, queries, preconditioner):
        """`queries` are sketches of outputs."""
        return -products(preconditioner.apply(queries), self.vectors)

    def cosines(self, queries, damping):
        """`queries` are sketches of losses."""
        half = self.preconditioner(damping, -0.5)
        sides = [half.apply(each) for each in (queries, self.vectors)]
        first, second = (F.normalize(torch.cat([side[name] for name in queries], 1)) for side in sides)
        return first @ second.T


def trials(workload, checkpoints, queries):
    start = process_time()
    index = SketchIndex(rewritten(checkpoints[-1]), workload.loss, batches(workload.data))
    sketches = index.sketch(workload.output, queries)
    building = process_time() - start
    for damping in DAMPINGS:
        start = process_time()
        scores = index.effects(sketches, index.preconditioner(damping))
        yield f"damping {damping:g}", scores, building + process_time() - start
        yield f"cosine, damping {damping:g}", -index.cosines(sketches, damping), building + process_time() - start
