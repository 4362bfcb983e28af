"""Optimizers as linear filters: one small rule for each."""

from pathkernel.optimizers.filter import SPARSE_ROWS, Filter, Rule, Settings
from pathkernel.optimizers.rates import MOST_RATE, rate_cap, usual_rate
from pathkernel.optimizers.registry import (
    NEED_A_RULE,
    find_rule,
    optimizer_class,
    optimizer_name,
    register_optimizer,
    rule_for,
    stepping_class,
)
from pathkernel.optimizers.rules import ELEMENTWISE, SCALAR, SIGN_ONLY

__all__ = [
    "ELEMENTWISE",
    "MOST_RATE",
    "NEED_A_RULE",
    "SCALAR",
    "SIGN_ONLY",
    "SPARSE_ROWS",
    "Filter",
    "Rule",
    "Settings",
    "find_rule",
    "optimizer_class",
    "optimizer_name",
    "rate_cap",
    "register_optimizer",
    "rule_for",
    "stepping_class",
    "usual_rate",
]
