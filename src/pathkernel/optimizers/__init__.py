"""Optimizers as linear filters: one small rule for each."""

from pathkernel.optimizers.filter import Filter, Rule, Settings
from pathkernel.optimizers.registry import optimizer_class, optimizer_name, register_optimizer, rule_for
from pathkernel.optimizers.rules import ELEMENTWISE, SCALAR

__all__ = [
    "ELEMENTWISE",
    "SCALAR",
    "Filter",
    "Rule",
    "Settings",
    "optimizer_class",
    "optimizer_name",
    "register_optimizer",
    "rule_for",
]
