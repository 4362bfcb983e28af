"""Products of a batch's curvature with many directions, and of its examples' gradients with the same directions.

These are the two terms that one step adds in docs/method.md, "Effects".
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from torch import Tensor

from pathkernel.gradients.general import differentiable_gradients, example_scales, or_zeros, pull_back
from pathkernel.gradients.jacobians import (
    EntryPoint,
    Formed,
    Images,
    Implicit,
    Jacobian,
    entering,
    entry_points,
    leaving,
)


class CurvatureProduct(ABC):
    """Of ``(weights * values).sum()``."""

    formed = False  # whether directions need no memory in the graph

    def __init__(self, values: Tensor, weights: Tensor) -> None:
        self._scales = example_scales(values, weights)

    def __call__(self, directions: Mapping[str, Tensor]) -> tuple[Tensor, Images]:
        """Each example's gradient times each of K directions, ``(K, B)``; and the curvature's images, by input."""
        count = len(next(iter(directions.values())))
        scores, images = self._apply(directions)
        return or_zeros(scores, self._scales, count).reshape(count, -1), images

    @abstractmethod
    def _apply(self, directions: Mapping[str, Tensor]) -> tuple[Tensor | None, Images]: ...


class Hessian(CurvatureProduct):
    """``H u``, by differentiating the gradient again."""

    def __init__(self, values: Tensor, weights: Tensor, inputs: Mapping[str, Tensor]) -> None:
        super().__init__(values, weights)
        self._entries = entry_points(values, inputs, exact=True)
        self._targets = [entry.target for entry in self._entries]
        self._gradients = differentiable_gradients([values], self._targets, [self._scales * weights])

    def _apply(self, directions: Mapping[str, Tensor]) -> tuple[Tensor | None, Images]:
        cotangents = entering(self._entries, directions)
        scores, *images = pull_back(self._gradients, [self._scales, *self._targets], cotangents)
        return scores, leaving(self._entries, images)


class GaussNewton(CurvatureProduct):
    """``Jᵀ ∇²ℓ J u``, with the model linearised up to its ``outputs``. ``formed`` is J, if that is at hand."""

    def __init__(
        self,
        values: Tensor,
        weights: Tensor,
        inputs: Mapping[str, Tensor],
        outputs: Sequence[Tensor],
        formed: Formed | None = None,
    ) -> None:
        super().__init__(values, weights)
        self.formed, self._outputs = formed is not None, outputs
        self._jacobian: Jacobian = formed or Implicit(outputs, entry_points(values, inputs, exact=False))
        with ending_at(outputs):
            slopes = differentiable_gradients([values], [*outputs, *inputs.values()], [self._scales * weights])
        self._slopes = slopes[: len(outputs)]
        # A parameter that the loss uses beside the outputs, such as a learned noise level, counts as one of them.
        self._direct = []
        for name, slope in zip(inputs, slopes[len(outputs) :], strict=True):
            if slope is not None:
                self._direct.append(EntryPoint(name, inputs[name]))
                self._slopes.append(slope)

    def _apply(self, directions: Mapping[str, Tensor]) -> tuple[Tensor | None, Images]:
        tangents = self._jacobian.push(directions) + entering(self._direct, directions)
        ends = [self._scales, *self._outputs, *(entry.target for entry in self._direct)]
        with ending_at(self._outputs):
            scores, *cotangents = pull_back(self._slopes, ends, tangents)
        count = len(self._outputs)
        return scores, self._jacobian.pull(cotangents[:count]) + leaving(self._direct, cotangents[count:])


@contextmanager
def ending_at(outputs: Sequence[Tensor]) -> Iterator[None]:
    """Backward passes stop at ``outputs``. That gives partial derivatives where one output is made from another."""

    def drop(gradients: Sequence[Tensor | None], _: object) -> tuple[None, ...]:
        return (None,) * len(gradients)

    with ExitStack() as hooks:
        for node in {output.grad_fn for output in outputs}:
            if node is not None:
                hooks.enter_context(node.register_hook(drop))
        yield
