"""Which optimizers have a rule. A run names its optimizers, and only registered classes are ever built."""

import inspect

from torch.optim import Optimizer

from pathkernel.core.errors import PathKernelError
from pathkernel.optimizers.filter import Rule
from pathkernel.optimizers.rules import STOCK

_RULES = dict(STOCK)
NEED_A_RULE = "explain, kernel_machine, weights, effects, valuation, similar and path_kernel"


def register_optimizer(kind: type[Optimizer], rule: Rule) -> None:
    """States how an optimizer of your own moves the weights, so that its steps can be shared among examples.

    Call it before ``record``, and again before ``load``. Recording checks the rule against the first steps. Torch's
    optimizers need none, and nor do subclasses that leave ``step`` alone.

    Args:
        kind: The optimizer's class.
        rule: ``rule(settings, state, parameter, gradient)`` returns the ``Filter`` of the step that is about to be
            taken, and changes none of its arguments. ``settings`` is the parameter's group, and ``state`` is the
            optimizer's state for it before the step.

    Examples:
        >>> import pathkernel as pk, torch
        >>> class Doubled(torch.optim.SGD):
        ...     def step(self):
        ...         super().step()
        ...         super().step()
        >>> pk.register_optimizer(Doubled, lambda settings, *_: pk.Filter(rate=2 * settings["lr"]))
    """
    _RULES[kind] = rule


def stepping_class(kind: type) -> type:
    """The class that takes the steps of ``kind``: a base with a rule whose ``step`` it inherits, or else itself."""
    step = inspect.unwrap(kind.step)  # type: ignore[attr-defined]  # torch wraps it for each class
    for base in kind.__mro__:
        if base in _RULES and inspect.unwrap(base.step) is step:
            return base
    return kind


def find_rule(kind: type) -> Rule | None:
    return _RULES.get(stepping_class(kind))


def rule_for(kind: type) -> Rule:
    rule = find_rule(kind)
    if rule is not None:
        return rule
    name = kind.__name__
    if name == "LBFGS":
        raise PathKernelError(
            "LBFGS cannot be recorded: its step is not linear in the gradients, so examples have no share of it. "
            "Train with another of torch's optimizers, or use pk.build_index."
        )
    raise PathKernelError(
        f"There is no rule for the optimizer {kind.__module__}.{name}, and {NEED_A_RULE} need one. "
        f"State it with pk.register_optimizer({name}, rule), or ask run.index()."
    )


def optimizer_name(kind: type) -> str:
    kind = stepping_class(kind)
    return f"torch.optim.{kind.__name__}" if kind in STOCK else kind.__name__


def optimizer_class(name: str) -> type[Optimizer]:
    for kind in reversed(_RULES):
        if optimizer_name(kind) == name:
            return kind
    if name.startswith("torch.optim."):
        raise PathKernelError(f"This run was trained with {name}, which this version of torch lacks. Upgrade torch.")
    raise PathKernelError(f"This run was trained with {name}. Call pk.register_optimizer({name}, rule) before loading.")
