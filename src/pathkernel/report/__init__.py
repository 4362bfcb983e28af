"""Self-contained HTML pages, from plain data. This layer knows nothing about runs.

`view` turns an example into something to show. `write_scores` writes the page for contributions, effects and
similarity, from `Query` objects that hold `Ranking` lists. `write_audit` writes the list of doubtful labels.
"""

from pathkernel.report.audit import Doubts, Finding, Source, write_audit
from pathkernel.report.content import Check, Entry, Query, Ranking, Waterfall, rank
from pathkernel.report.scores import write_scores
from pathkernel.report.views import Render, Tokens, View, view

__all__ = [
    "Check",
    "Doubts",
    "Entry",
    "Finding",
    "Query",
    "Ranking",
    "Render",
    "Source",
    "Tokens",
    "View",
    "Waterfall",
    "rank",
    "view",
    "write_audit",
    "write_scores",
]
