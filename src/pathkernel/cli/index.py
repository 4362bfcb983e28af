"""``pathkernel index``: the texts that a Hugging Face model was trained on, made ready for questions."""

import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from shlex import quote

from rich.filesize import decimal

from pathkernel.cli.terminal import Result
from pathkernel.core.errors import PathKernelError
from pathkernel.indexing.files import IndexFolder
from pathkernel.tabular.style import Style
from pathkernel.tabular.text_examples import read_labelled_texts, read_texts

NOTE = "file"


@dataclass(frozen=True)
class IndexOptions:
    text: Sequence[str] = ()
    target: str | None = None
    base: str | None = None
    tokenizer: str | None = None
    max_length: int | None = None
    device: str | None = None
    memory: str | None = None


def index(model: str, data: Path, out: Path, options: IndexOptions, style: Style) -> Result:
    require_transformers()
    from pathkernel.transformers.chats import is_chat
    from pathkernel.transformers.index_data import BadExample, text_and_answer
    from pathkernel.transformers.index_opening import TextModel
    from pathkernel.transformers.losses import MULTI_LABEL

    if not data.exists():
        raise PathKernelError(f"There is no file {data}. Check the path.")
    opened = TextModel(model, options.tokenizer, options.device)
    if opened.is_causal:
        found = read_texts(data, options.text, options.target, style)
    else:
        task = opened.task()
        classes = None if task == "regression" else opened.config.id2label
        found = read_labelled_texts(data, options.text, options.target, style, classes, task == MULTI_LABEL)
    try:
        with announcing() as caught:
            settings = {"base": options.base, "max_length": options.max_length, "memory": options.memory}
            built = opened.build(out, found.examples, **settings)  # type: ignore[arg-type]
    except BadExample as error:
        place = f"{found.unit.capitalize()} {found.rows[error.position]} of {data}"
        raise PathKernelError(f"{place} cannot be indexed. {error.problem}") from None
    first, answer = text_and_answer(found.examples[0])
    form = "texts" if answer is None else "answers"
    if not isinstance(first, str):
        form = "chats" if is_chat(first) else "pairs"
    folder = IndexFolder(built.path)
    folder.write_note(NOTE, {"name": data.name, "unit": found.unit, "rows": found.rows, "form": form})
    notes = [f"Read the model in {opened.location}.", *found.notes, *(str(warning.message) for warning in caught)]
    facts = {
        "out": str(out),
        "examples": len(found.rows),
        "source": built.source,
        "bytes": folder.size(),
        "notes": notes,
    }
    summary = f"Indexed {len(found.rows):,} examples, from {built.reason}. {out} takes {decimal(folder.size())}."
    closing = f'It holds the texts, so guard it as you do them. Next: pathkernel ask {quote(str(out))} "a text"'
    return Result(facts, [*notes, summary, closing])


def require_transformers() -> None:
    if find_spec("transformers") is None:
        raise PathKernelError("This command needs the `transformers` extra: install '.[transformers]'.")


@contextmanager
def announcing() -> Iterator[list[warnings.WarningMessage]]:
    """Prints the size of the index before the work starts, and collects the warnings."""
    logger, handler = logging.getLogger("pathkernel"), logging.StreamHandler(sys.stderr)
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", RuntimeWarning)
            yield caught
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
