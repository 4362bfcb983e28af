"""Compares each rule with plain autograd, on a tiny sample, the first time that a process uses it on a device.

The rules read what autograd's nodes have saved, and torch may change that in any release. A rule that fails here is
never used, so its parameters take the general route.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from pathkernel.core.torch_private import Node, aten, operation
from pathkernel.gradients.layers import Operands

Draw = Callable[..., Tensor]
"""``draw(*shape)`` is a random tensor that requires a gradient."""
Sample = Callable[[Draw], list[Tensor]]
"""Results of one operator, with two rows each, that between them take every branch of its rule."""
Tangent = Callable[[Tensor | None, Tensor | None, Tensor | None], list[Tensor]]
"""From the tangents of a layer's input, weight and bias to the terms of its output's. A term may need broadcasting."""

_TOLERANCE = 1e-2  # a GPU may multiply in TensorFloat-32
_EPS = 0.5  # large, so that a rule which misreads it fails


@cache
def layer_rule_holds(name: str, rule: Callable[[Node], Operands], device: torch.device) -> bool:
    """Whether the per-example gradients of ``rule`` are those of one backward pass for each row."""

    def agrees(output: Tensor, draw: Draw) -> bool:
        node, delta = output.grad_fn, draw(*output.shape).detach()
        first_row = torch.stack([delta[0], torch.zeros_like(delta[1])])
        operands = list(rule(node))
        for operand in operands:
            with torch.no_grad():
                found = operand.gradient(delta, _two_examples).dense()
            for row, cotangent in zip(found, (first_row, delta - first_row), strict=True):
                if not _close(row, _pull(output, operand.slot, cotangent)):
                    return False
        return bool(operands)

    return _holds(name, agrees, device)


@cache
def tangent_rule_holds(name: str, rule: Callable[[Node], Tangent], device: torch.device) -> bool:
    """Whether ``δ · (J v) = (Jᵀ δ) · v``, where ``rule`` states ``J v`` and autograd gives ``Jᵀ δ``."""

    def agrees(output: Tensor, draw: Draw) -> bool:
        delta = draw(*output.shape).detach()
        for slot in range(3):
            gradient = _pull(output, slot, delta)
            tangents: list[Tensor | None] = [None] * 3
            tangents[slot] = gradient
            with torch.no_grad():
                terms = rule(output.grad_fn)(*tangents)
            if not _close((sum(terms) * delta).sum(), gradient.square().sum()):
                return False
        return True

    return _holds(name, agrees, device)


@contextmanager
def plain_autograd(device: torch.device) -> Iterator[Draw]:
    """Sets the caller's modes aside. The samples' numbers come from a generator of their own."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return values.to(device).requires_grad_()

    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        yield draw


def _holds(name: str, agrees: Callable[[Tensor, Draw], bool], device: torch.device) -> bool:
    try:
        with plain_autograd(device) as draw:
            outputs = SAMPLES[name](draw)
            return all(operation(output.grad_fn) == name and agrees(output, draw) for output in outputs)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # a changed name can fail in any way
        return False


def _pull(output: Tensor, slot: int, cotangent: Tensor) -> Tensor:
    node: Node = output.grad_fn
    edge = torch.autograd.graph.GradientEdge(*node.next_functions[slot])
    return torch.autograd.grad(output, [edge], cotangent, retain_graph=True)[0]


def _two_examples(tensor: Tensor, leading: int) -> Tensor:
    return tensor.detach().reshape(2, -1, *tensor.shape[leading:])


def _close(found: Tensor, expected: Tensor) -> bool:
    return found.shape == expected.shape and bool((found - expected).norm() <= _TOLERANCE * expected.norm())


def _convolutions(draw: Draw) -> list[Tensor]:
    return [
        F.conv2d(draw(2, 2, 5, 6), draw(3, 2, 2, 3), draw(3), stride=(2, 1), padding=(1, 2), dilation=(1, 2)),
        F.conv2d(draw(2, 2, 2, 2), draw(16, 2, 2, 2), draw(16)),
        F.conv_transpose1d(draw(2, 4, 3), draw(4, 1, 2), draw(2), stride=2, output_padding=1, groups=2),
    ]


def _embeddings(draw: Draw) -> list[Tensor]:
    table = draw(4, 3)
    indices = torch.tensor([[0, 1, 1], [3, 0, 2]], device=table.device)
    return [F.embedding(indices, table), F.embedding(indices, table, padding_idx=1)]


def _batch_norms(draw: Draw, *, native: bool) -> list[Tensor]:
    outputs = []
    for training in (True, False):
        inputs, weight, bias = draw(2, 3, 2, 2), draw(3), draw(3)
        mean, variance = draw(3).detach(), draw(3).detach().exp()
        if native:
            outputs.append(aten("native_batch_norm")(inputs, weight, bias, mean, variance, training, 0.1, _EPS)[0])
        else:
            outputs.append(F.batch_norm(inputs, mean, variance, weight, bias, training, eps=_EPS))
    return outputs


SAMPLES: dict[str, Sample] = {
    "addmm": lambda draw: [torch.addmm(draw(4), draw(2, 3), draw(3, 4))],
    "mm": lambda draw: [draw(2, 3).mm(draw(3, 4))],
    "mv": lambda draw: [draw(2, 3).mv(draw(3))],
    "convolution": _convolutions,
    "embedding": _embeddings,
    "native_layer_norm": lambda draw: [F.layer_norm(draw(2, 3, 4), (4,), draw(4), draw(4), _EPS)],
    "native_group_norm": lambda draw: [F.group_norm(draw(2, 6, 2), 3, draw(6), draw(6), _EPS)],
    "native_batch_norm": lambda draw: _batch_norms(draw, native=True),
    "cudnn_batch_norm": lambda draw: _batch_norms(draw, native=False),
    "add": lambda draw: [draw(2, 3).add(draw(3), alpha=2), draw(3) + draw(2, 3)],
    "sub": lambda draw: [draw(2, 3).sub(draw(3), alpha=2), draw(3) - draw(2, 3)],
    "mul": lambda draw: [draw(2, 3) * draw(3), draw(3) * draw(2, 3)],
    "expand": lambda draw: [draw(3).expand(2, 3)],
}
