"""What bergson's index and its EK-FAC share. Its command line takes only language models, so these use its parts.

Its hooks follow linear layers on sequences. Other linear layers and convolutions are rewritten in that form, which
leaves the model's function as it is. Only the command line starts an experiment tracker.
"""

import copy

import torch
import torch.nn.functional as F
from bergson import GradientProcessor
from bergson.collector.gradient_collectors import TraceCollector
from torch import nn

BATCH = 128


class OnSequences(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.linear = linear

    def forward(self, x):
        # The hooks' results are views, which an in-place activation may not write to.
        return self.linear(x) if x.ndim == 3 else self.linear(x[:, None])[:, 0].clone()


class OnPatches(nn.Module):
    def __init__(self, convolution):
        super().__init__()
        self.geometry = {name: getattr(convolution, name) for name in ("kernel_size", "padding", "stride")}
        self.linear = nn.Linear(convolution.weight[0].numel(), convolution.out_channels)
        self.linear.weight, self.linear.bias = nn.Parameter(convolution.weight.flatten(1)), convolution.bias

    def forward(self, images):
        features = self.linear(F.unfold(images, **self.geometry).mT).mT
        side = round(features.shape[2] ** 0.5)
        return features.unflatten(2, (side, side)).clone()


def rewritten(model):
    """A copy in which every weight matrix is a linear layer on sequences."""
    model = copy.deepcopy(model).eval()
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear | nn.Conv2d):
                setattr(parent, name, OnSequences(child) if isinstance(child, nn.Linear) else OnPatches(child))
    return model


def batches(data):
    return zip(*(part.split(BATCH) for part in data), strict=True)


def gradients(model, function, batch, processor=None, modules=None):
    """For each layer, the gradients of `function(model, batch)` by example, as `processor` projects them."""
    processor = processor or GradientProcessor(include_bias=True)
    collector = TraceCollector(
        model=model, processor=processor, target_modules=modules, device="cpu", dtype=torch.float32
    )
    with collector:
        function(model, batch).sum().backward()
    model.zero_grad()
    return {name: torch.cat(parts) for name, parts in collector.mod_grads.items()}


def products(queries, examples):
    return sum(queries[name] @ examples[name].T for name in queries)
