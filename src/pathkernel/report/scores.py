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
    finding: str | None = None,
    output_meaning: str | None = None,
    noun: str = "example",
    notes: Sequence[str] = (),
) -> Path:
    """Writes one self-contained page that shows each query with its lists of training examples.

    Args:
        path: The HTML file to write.
        queries: What to show of each.
        examples: The size of the training set.
        output: The explained number's name in a sentence, such as "the log-likelihood of the label".
        steps: The length of training.
        check: Adds a plot of predicted against real changes. It may stand without queries.
        title: The page's heading.
        finding: The opening sentences. By default, they say what stands out.
        output_meaning: A sentence that explains the output, for the exact account.
        noun: What a training example's number counts, such as "row".
        notes: Sentences on how the scores were made.

    Returns:
        The path.

    Raises:
        PathKernelError: There is neither a query nor a check.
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
        output_meaning=output_meaning,
        noun=noun,
        finding=finding or (queries and words.overview(queries, output)),
        steps=steps,
        check=check,
        notes=notes,
        words=words,
        charts=charts,
        layout=layout,
    )
