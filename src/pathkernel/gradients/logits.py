"""Finds, in a forward pass, the tensors that the loss is a convex function of. Gauss-Newton linearises up to them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from pathkernel.core.batches import leaves
from pathkernel.gradients.graph import first_reached

_TRANSPARENT = (
    "Log",
    "View",
    "UnsafeView",
    "Squeeze",
    "Unsqueeze",
    "Transpose",
    "Permute",
    "Clone",
    "Select",
    "ToCopy",
)


@contextmanager
def module_results(model: nn.Module) -> Iterator[list[Any]]:
    """What the model and its parts return, since a loss may call the parts itself."""
    found: list[Any] = []
    with ExitStack() as hooks:
        for module in model.modules():
            if not isinstance(module, nn.modules.loss._Loss):
                hooks.enter_context(module.register_forward_hook(lambda _, __, result: found.append(result)))
        yield found


def logits_of(losses: Tensor, returned: Any, squashed: Sequence[tuple[Tensor, Tensor]]) -> list[Tensor]:
    """The tensors in ``returned`` that the losses are made from, taken before any final softmax or sigmoid.

    ``squashed`` has the input and the result of each of those. After them, a likelihood has little or no curvature.
    """
    before = {result.grad_fn: logits for logits, result in squashed}

    def unsquashed(output: Tensor) -> Tensor:
        node = output.grad_fn
        while node is not None and node not in before and node.name().partition("Backward")[0] in _TRANSPARENT:
            node = node.next_functions[0][0]
        return output if node is None else before.get(node, output)

    outputs = first_reached(losses, [leaf for leaf in leaves(returned) if isinstance(leaf, Tensor)])
    return first_reached(losses, list(map(unsquashed, outputs)))
