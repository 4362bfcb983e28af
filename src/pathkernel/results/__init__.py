"""What questions return: plain data with a source of examples, which can be pickled and saved."""

from pathkernel.results.audit import Audit
from pathkernel.results.effects import Effects, average
from pathkernel.results.explanation import Explanation
from pathkernel.results.findings import LabelSummary
from pathkernel.results.machine import KernelMachine
from pathkernel.results.saving import Saveable, load_result
from pathkernel.results.scores import Scores
from pathkernel.results.similarity import Similarity
from pathkernel.results.subject import Display, Subject
from pathkernel.results.verification import Experiment, Verification

__all__ = [
    "Audit",
    "Display",
    "Effects",
    "Experiment",
    "Explanation",
    "KernelMachine",
    "LabelSummary",
    "Saveable",
    "Scores",
    "Similarity",
    "Subject",
    "Verification",
    "average",
    "load_result",
]
