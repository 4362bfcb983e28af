"""The page for scores of queries by training examples: contributions, effects and similarity."""

from collections.abc import Sequence
from pathlib import Path

from pathkernel.core.errors import PathKernelError
from pathkernel.report import charts, layout, words
from pathkernel.report.content import Check, Query
from pathkernel.report.page import Destination, write_page


def write_scores(
    path: Destination,
    queries: Sequence[Query],
    *,
    examples: int,
    output: str = "the output",
    steps: int | None = None,
    check: Check | None = None,
    title: str | None = None,
    notes: Sequence[str] = (),
) -> Path:
    """Writes one self-contained page to ``path``, and returns the path.

    ``examples`` and ``steps`` are the size of the training set and the length of training. ``output`` names the
    explained number in a sentence, such as "the log-likelihood of the label". ``check`` adds a plot of predicted
    against real changes, and may stand without queries. ``notes`` are sentences on how the scores were made.
    """
    if not queries and check is None:
        raise PathKernelError("There is nothing to report. Give at least one query.")
    return write_page(
        path,
        "scores",
        scripts=["scores.js"],
        title=title or words.title(queries),
        queries=queries,
        examples=examples,
        output=output,
        steps=steps,
        check=check,
        notes=notes,
        words=words,
        charts=charts,
        layout=layout,
    )
