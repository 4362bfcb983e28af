"""Finds, in a forward pass, the tensors that the loss is a convex function of. Gauss-Newton linearises up to them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from pathkernel.core.batches import leaves
from pathkernel.core.calling import results_of
from pathkernel.core.torch_private import is_loss, operation
from pathkernel.gradients.graph import first_reached

_TRANSPARENT = {"log", "view", "unsafe_view", "squeeze", "unsqueeze", "transpose", "permute", "clone", "select"}
_TRANSPARENT |= {"to_copy"}


@contextmanager
def module_results(model: nn.Module) -> Iterator[list[Any]]:
    """What the model and its parts return, since a loss may call the parts itself."""
    with results_of(module for module in model.modules() if not is_loss(module)) as results:
        yield results


def logits_of(losses: Tensor, returned: Any, squashed: Sequence[tuple[Tensor, Tensor]]) -> list[Tensor]:
    """The tensors in ``returned`` that the losses are made from, taken before any final softmax or sigmoid.

    ``squashed`` has the input and the result of each of those. After them, a likelihood has little or no curvature.
    """
    before = {result.grad_fn: logits for logits, result in squashed}

    def unsquashed(output: Tensor) -> Tensor:
        node = output.grad_fn
        while node is not None:
            if node in before:
                return before[node]
            if operation(node).partition(".")[0] not in _TRANSPARENT:
                break
            node = node.next_functions[0][0]
        return output

    outputs = first_reached(losses, [leaf for leaf in leaves(returned) if isinstance(leaf, Tensor)])
    return first_reached(losses, list(map(unsquashed, outputs)))
