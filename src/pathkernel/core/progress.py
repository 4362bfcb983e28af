"""Progress of long work: shown on a terminal, silent elsewhere."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.filesize import decimal
from rich.markup import escape
from rich.progress import Progress


@contextmanager
def progress(description: str, total: int, *, memory: int | None = None) -> Iterator[Callable[..., None]]:
    """Yields ``advance(count=1)``. ``memory`` is the estimate in bytes to announce before the work starts."""
    if not sys.stderr.isatty():
        yield lambda count=1: None
        return
    if memory is not None:
        description = f"{description} (needs about {decimal(memory)} of memory)"
    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(escape(description), total=total)
        bar.refresh()
        yield lambda count=1: bar.advance(task, count)
