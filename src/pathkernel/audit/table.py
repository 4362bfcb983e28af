"""Where run.py still finds the result."""

from pathkernel.results.audit import Audit

__all__ = ["Audit"]
