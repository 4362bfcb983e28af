"""A random square root of a loss's Gauss-Newton matrix, for any loss.

With logits z, the matrix is ``Jᵀ Λ J``, where J is the Jacobian of z and Λ is the loss's Hessian by z. For a random r
with covariance Λ, the gradient of ``r · z`` has that matrix as its second moment.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from pathkernel.core.batches import leaves
from pathkernel.core.torch_private import MissingInTorch, operation, saved
from pathkernel.gradients.curvature import ending_at
from pathkernel.gradients.logits import logits_of, module_results
from pathkernel.gradients.rewrites import Differentiable

_LANCZOS_STEPS = 12


def losses_and_logits(model: nn.Module, compute: Callable[[], Tensor]) -> tuple[Tensor, list[Tensor]]:
    """The losses that ``compute`` returns, and those results of the model's parts that they are made from."""
    with Differentiable(dict) as mode, module_results(model) as returned:
        losses = compute()
    candidates = [leaf for leaf in leaves(returned) if isinstance(leaf, Tensor) and leaf.is_floating_point()]
    # A model may return its losses beside its logits.
    candidates = [each for each in candidates if each.shape != losses.shape or not each.equal(losses)]
    return losses, logits_of(losses, candidates, mode.squashed)


def root_values(losses: Tensor, logits: Sequence[Tensor], generator: torch.Generator) -> Tensor:
    """One value for each row of ``losses``, whose gradient is a random square root of that row's curvature.

    A loss without curvature in its logits, such as an absolute error, gets the empirical Fisher matrix instead.
    """
    count = len(losses)
    logits = [each for each in logits if each.numel() % count == 0]
    try:
        roots = _softmax_roots(losses, logits, generator)
    except MissingInTorch:
        roots = []
    roots = roots or _lanczos_roots(losses, logits, generator)
    if not roots:
        return (losses * _signs(losses, generator)).reshape(count, -1).sum(1)
    values = []
    for each, root in zip(logits, roots, strict=True):
        terms = each * root
        if count in terms.shape:  # sequences may come time first
            terms = terms.movedim(terms.shape.index(count), 0)
        values.append(terms.reshape(count, -1).sum(1))
    return torch.stack(values).sum(0)


def _softmax_roots(losses: Tensor, logits: Sequence[Tensor], generator: torch.Generator) -> list[Tensor]:
    """Where the loss weighs log-probabilities by w, ``Λ = Σw (diag(p) - p pᵀ)``, which has a closed root."""
    nodes = _softmaxes_between(losses, logits)
    if not nodes:
        return []
    edges: list[Any] = [GradientEdge(node, 0) for node in nodes]
    slopes = torch.autograd.grad(losses.sum(), edges, retain_graph=True)
    cotangents = []
    for node, slope in zip(nodes, slopes, strict=True):
        axis = saved(node, "dim")
        axis = axis if axis < slope.ndim else axis - 2**64  # it is stored unsigned
        weights = slope.sum(axis, keepdim=True).neg_().clamp_(min=0)
        cotangent = saved(node, "result").detach().mul(0.5).exp_().mul_(weights.sqrt_())
        cotangents.append(cotangent.mul_(_signs(cotangent, generator)))
    return list(torch.autograd.grad(edges, logits, cotangents, retain_graph=True, materialize_grads=True))


def _softmaxes_between(losses: Tensor, logits: Sequence[Tensor]) -> list[Any]:
    """The log-softmax nodes through which ``losses`` depend on ``logits``. Empty if there is another way too."""
    ends = {each.grad_fn for each in logits}
    found: list[Any] = []
    pending: list[Any] = [losses.grad_fn]
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if node in ends:
            return []
        if operation(node) == "log_softmax":
            found.append(node)
        else:
            pending += [source for source, _ in node.next_functions]
    return found if logits else []


def _lanczos_roots(losses: Tensor, logits: Sequence[Tensor], generator: torch.Generator) -> list[Tensor]:
    """``Λ^½ s`` for random signs s, from products with Λ alone. Negative curvature counts as none."""
    if not logits:
        return []
    product = _hessian_product(losses, logits)
    start = torch.cat([_signs(each, generator).flatten() for each in logits])
    start = start.to(torch.promote_types(start.dtype, torch.float32))
    basis = (start / start.norm())[None]
    projected = torch.zeros(_LANCZOS_STEPS, _LANCZOS_STEPS, dtype=torch.float64)
    try:
        for step in range(_LANCZOS_STEPS):
            image = product(basis[-1])
            overlaps = basis @ image
            projected[step, : step + 1] = overlaps.cpu()
            rest = image - overlaps @ basis
            rest -= (basis @ rest) @ basis  # once is not enough where eigenvalues lie close
            if step + 1 == _LANCZOS_STEPS or not rest.norm() > 1e-3 * image.norm():
                break
            basis = torch.cat([basis, (rest / rest.norm())[None]])
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # the loss has no second derivative
        return []
    if not projected.isfinite().all():
        return []
    values, vectors = torch.linalg.eigh(projected[: len(basis), : len(basis)])
    if values[-1] <= 0:
        return []
    weights = vectors @ (values.clamp(min=0).sqrt() * vectors[0])
    return _unflatten(start.norm() * (weights.to(basis) @ basis), logits)


def _hessian_product(losses: Tensor, logits: Sequence[Tensor]) -> Callable[[Tensor], Tensor]:
    """Products with Λ, on all logits as one flat vector."""
    slopes: list[Tensor] = []

    def product(direction: Tensor) -> Tensor:
        with ending_at(logits):
            if not slopes:
                slopes.extend(torch.autograd.grad(losses.sum(), logits, create_graph=True, materialize_grads=True))
            pairs = zip(slopes, _unflatten(direction, logits), strict=True)
            along = torch.stack([(slope * part).sum() for slope, part in pairs]).sum()
            images = torch.autograd.grad(along, logits, retain_graph=True, materialize_grads=True)
        return torch.cat([image.flatten() for image in images]).to(direction.dtype)

    return product


def _unflatten(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = flat.split([each.numel() for each in like])
    return [part.view(each.shape).to(each.dtype) for part, each in zip(parts, like, strict=True)]


def _signs(like: Tensor, generator: torch.Generator) -> Tensor:
    bits = torch.randint(2, like.shape, generator=generator, dtype=torch.int8, device=generator.device)
    return bits.mul_(2).sub_(1).to(like)
