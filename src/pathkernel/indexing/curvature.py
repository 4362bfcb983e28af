"""The passes over a sample of the data that give an index its basis and its curvature."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from pathkernel.core.errors import PathKernelError
from pathkernel.core.ids import Id
from pathkernel.core.progress import progress
from pathkernel.gradients import ExampleGradients
from pathkernel.gradients.matmul import add_inner_products
from pathkernel.indexing.basis import Basis, Gradients
from pathkernel.indexing.corpus import Corpus, spread
from pathkernel.indexing.evaluator import DRAWS, Evaluator
from pathkernel.indexing.fitting import PLAIN, RARE_FIRST, BasisFit, nan_gradient
from pathkernel.indexing.path import ModelPath, is_large
from pathkernel.indexing.roots import losses_and_logits, root_values

_LEAST_DIMENSIONS, _MOST_DIMENSIONS = 2048, 4096
_BASIS_EXAMPLES = 1024
_ROWS_AT_ONCE = 1024
_MOST_ROUNDS = 8
# The damping, as a share of the curvature that one example adds. Averaging along a path damps too.
_DAMPING_ON_A_PATH, _DAMPING_ALONE = 1.0, 3.0


class CurvatureRows:
    """Per-example gradients whose second moment is the loss's Gauss-Newton matrix."""

    def __init__(self, path: ModelPath, loss: Evaluator, corpus: Corpus) -> None:
        self._path, self._loss, self._corpus = path, loss, corpus
        self._gradients = ExampleGradients(path.trained)
        self._is_large = is_large(path.model)
        self._has_tokens = False
        self._batches_per_example = len(corpus.groups) / len(corpus.ids)

    def basis(self) -> Basis:
        """The leading Kronecker directions at the middle model."""
        fit = BasisFit(self._path.trained, self._path.memory)
        numbers = self._sample(_BASIS_EXAMPLES)
        rough = spread(len(numbers), -(-len(numbers) // 4)) if fit.needs_rough_pass else []
        self._path.go_to(self._path.middle)
        with progress("Finding the leading directions", len(rough) + len(numbers)) as advance:
            for chosen in ([numbers[place] for place in rough], numbers):
                fit.restart()
                for gradients, _ in self._rows(chosen, self._path.middle, advance):
                    fit.add(gradients)
        return fit.basis(dimensions_for(len(self._corpus.ids)), RARE_FIRST if self._has_tokens else PLAIN)

    def inverse(self, basis: Basis) -> Tensor:
        """``(H + λ)⁻¹ / N`` in ``basis``, for the Gauss-Newton matrix H, averaged over examples and models."""
        examples = len(self._corpus.ids)
        rows = min(max(3 * examples, _LEAST_DIMENSIONS), _MOST_DIMENSIONS * (2 if self._is_large else 8))
        # Few examples are each met several times, so that the randomness of the roots averages out.
        rounds = min(max(1, rows // (examples * len(self._path))), 1 if self._is_large else _MOST_ROUNDS)
        plans = [self._sample(share * rows, number) for number, share in enumerate(self._path.shares)]
        curvature = basis.zeros(basis.dimensions, basis.dimensions)
        with progress("Finding the curvature", rounds * sum(map(len, plans))) as advance:
            for number, (share, plan) in enumerate(zip(self._path.shares, plans, strict=True)):
                self._path.go_to(number)
                count = rounds * sum(len(self._corpus.groups[each]) for each in plan)
                vectors = (basis.leading(*each) for each in self._rows(plan * rounds, number, advance))
                for block in in_blocks(vectors, _ROWS_AT_ONCE):
                    columns = block.T.contiguous()
                    add_inner_products(curvature, columns, columns, share / count)
        strength = _DAMPING_ON_A_PATH if len(self._path) > 1 else _DAMPING_ALONE
        seen = min(examples, rows)
        # With fewer weights than examples, the data settles the weights without help.
        strength *= min(1.0, sum(each.numel() for each in self._path.trained.values()) / seen)
        damping = strength * float(curvature.trace()) / seen
        return _damped_inverse(curvature, damping) / examples

    def _sample(self, examples: float, shift: int = 0) -> list[int]:
        """The numbers of batches from all over the data that hold about that many examples."""
        total = len(self._corpus.groups)
        numbers = spread(total, math.ceil(examples * self._batches_per_example))
        return [(number + shift) % total for number in numbers]

    def _rows(self, numbers: Sequence[int], model: int, advance: Callable[[], None]) -> Iterator[tuple[Gradients, int]]:
        generator = torch.Generator(self._path.device).manual_seed(model)
        for ids, batch in self._corpus.read_each(numbers, view=model):
            done = 0
            for chunk in self._loss.chunks(batch, len(ids)):
                losses, logits = losses_and_logits(self._path.model, partial(self._loss.raw, chunk, model))
                self._has_tokens = losses.ndim == 2 and any(each.ndim == 3 for each in logits)
                values = root_values(losses, logits, generator)
                if chunk.repeated:
                    values = values.sum()[None] / math.sqrt(DRAWS)
                named = ids[done : done + len(values)]
                check_examples(losses.detach().reshape(len(values), -1), named, "loss")
                yield self._gradients(values), len(values)
                done += len(values)
            advance()


def dimensions_for(examples: int) -> int:
    """More than two leading directions for each example add nothing."""
    return min(max(2 * examples, _LEAST_DIMENSIONS), _MOST_DIMENSIONS)


def in_blocks(parts: Iterator[Tensor], rows: int) -> Iterator[Tensor]:
    """Joins small matrices until they have ``rows`` rows, since large products are the efficient ones."""
    held: list[Tensor] = []
    for part in parts:
        held.append(part)
        if sum(map(len, held)) >= rows:
            yield torch.cat(held)
            held = []
    if held:
        yield torch.cat(held)


def check_examples(rows: Tensor, ids: Sequence[Id], what: str) -> None:
    broken = (~rows.isfinite()).any(1).nonzero()
    if len(broken):
        raise PathKernelError(
            f"The {what} of example {ids[int(broken[0])]!r} is NaN or infinite. Look for missing values in it, and "
            "for a logarithm or a square root of zero in the loss."
        )


def _damped_inverse(curvature: Tensor, damping: float) -> Tensor:
    """The damping bounds the condition number. Single precision copes with it once the diagonal is scaled to one."""
    matrix = curvature.cpu()
    matrix.diagonal().add_(damping)
    scales = matrix.diagonal().rsqrt()
    matrix.mul_(scales).mul_(scales[:, None])
    factor, failed = torch.linalg.cholesky_ex(matrix)
    if failed:
        factor, failed = torch.linalg.cholesky_ex(matrix.double())
    if failed:
        raise nan_gradient()
    return torch.cholesky_inverse(factor).to(matrix.dtype).mul_(scales).mul_(scales[:, None])
