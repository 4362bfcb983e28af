"""Products of a batch's curvature with many directions, and of its examples' gradients with the same directions."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from torch import Tensor

from pathkernel.gradients.general import differentiable_gradients, or_zeros, pull_pairs
from pathkernel.gradients.jacobians import Formed, Handle, Image, Implicit, Jacobian, entering, handles, leaving

Images = list[tuple[str, Image]]


class Curvature(ABC):
    """Of ``(weights * values).sum()``."""

    formed = False  # whether directions need no memory in the graph

    def __init__(self, values: Tensor, weights: Tensor) -> None:
        self._scales = weights.new_ones(values.shape[:1] + (1,) * (values.ndim - 1), requires_grad=True)

    def __call__(self, directions: Mapping[str, Tensor]) -> tuple[Tensor, Images]:
        """Each example's gradient times each of K directions, ``(K, B)``; and the curvature's images, by input."""
        count, (scores, images) = len(next(iter(directions.values()))), self._apply(directions)
        return or_zeros([scores], [self._scales], count)[0].reshape(count, -1), images

    @abstractmethod
    def _apply(self, directions: Mapping[str, Tensor]) -> tuple[Tensor | None, Images]: ...


class Hessian(Curvature):
    def __init__(self, values: Tensor, weights: Tensor, inputs: Mapping[str, Tensor]) -> None:
        super().__init__(values, weights)
        self._handles = handles(values, inputs, exact=True)
        self._targets = [handle.target for handle in self._handles]
        self._gradients = differentiable_gradients([values], self._targets, [self._scales * weights])

    def _apply(self, directions: Mapping[str, Tensor]) -> tuple[Tensor | None, Images]:
        pairs = entering(self._handles, self._gradients, directions)
        scores, *images = pull_pairs(pairs, [self._scales, *self._targets])
        return scores, leaving(self._handles, images)


class GaussNewton(Curvature):
    """With the model linearised up to its ``outputs``. ``formed`` is their Jacobian, if that is at hand."""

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
        self._jacobian: Jacobian = formed or Implicit(outputs, handles(values, inputs, exact=False))
        with _ending_at(outputs):
            slopes = differentiable_gradients([values], [*outputs, *inputs.values()], [self._scales * weights])
        # A parameter that the loss uses beside the outputs, such as a learned noise level, counts as one of them.
        direct = {name: slope for name, slope in zip(inputs, slopes[len(outputs) :], strict=True) if slope is not None}
        self._direct = [Handle(name, inputs[name]) for name in direct]
        self._slopes = [*slopes[: len(outputs)], *direct.values()]

    def _apply(self, directions: Mapping[str, Tensor]) -> tuple[Tensor | None, Images]:
        tangents = [*self._jacobian.push(directions), *(directions.get(each.name) for each in self._direct)]
        ends = [self._scales, *self._outputs, *(each.target for each in self._direct)]
        with _ending_at(self._outputs):
            scores, *bent = pull_pairs(list(zip(self._slopes, tangents, strict=True)), ends)
        count = len(self._outputs)
        return scores, self._jacobian.pull(bent[:count]) + leaving(self._direct, bent[count:])


@contextmanager
def _ending_at(outputs: Sequence[Tensor]) -> Iterator[None]:
    """Backward passes stop at ``outputs``. That gives partial derivatives where one output is made from another."""
    with ExitStack() as hooks:
        for node in {output.grad_fn for output in outputs} - {None}:
            hooks.enter_context(node.register_hook(lambda gradients, _: (None,) * len(gradients)))  # type: ignore[union-attr]
        yield
