"""Which optimizers have a rule. A run names its optimizers, and only registered classes are ever built."""

from torch.optim import Optimizer

from pathkernel.core.errors import PathKernelError
from pathkernel.optimizers.filter import Rule
from pathkernel.optimizers.rules import STOCK

_RULES = dict(STOCK)
_NO_FILTER = {
    "LBFGS": "its step is not linear in the gradients, so examples have no share of it",
    "Muon": "it orthogonalises the update, so an example's share of it is not unique",
}


def register_optimizer(kind: type[Optimizer], rule: Rule) -> None:
    """Lets runs use optimizers of class ``kind``. Call it before ``record``, and again before ``load``.

    ``rule(settings, state, parameter, gradient)`` returns the ``Filter`` of the step that is about to be taken,
    and changes none of its arguments. Recording checks it against the optimizer's first steps.

    >>> import pathkernel as pk, torch
    >>> class Logged(torch.optim.SGD): ...
    >>> pk.register_optimizer(Logged, lambda settings, state, parameter, gradient: pk.Filter(rate=settings["lr"]))
    """
    _RULES[kind] = rule


def rule_for(kind: type) -> Rule:
    if kind in _RULES:
        return _RULES[kind]
    name, stock = kind.__name__, ", ".join(known.__name__ for known in STOCK)
    if name in _NO_FILTER:
        raise PathKernelError(f"{name} cannot be recorded: {_NO_FILTER[name]}. Train with one of {stock}.")
    raise PathKernelError(
        f"There is no rule for the optimizer {kind.__module__}.{name}. Train with torch's {stock}, "
        f"or state its rule with pk.register_optimizer({name}, rule)."
    )


def optimizer_name(kind: type) -> str:
    return f"torch.optim.{kind.__name__}" if kind in STOCK else kind.__name__


def optimizer_class(name: str) -> type[Optimizer]:
    for kind in reversed(_RULES):
        if optimizer_name(kind) == name:
            return kind
    raise PathKernelError(f"This run was trained with {name}. Call pk.register_optimizer({name}, rule) before loading.")
