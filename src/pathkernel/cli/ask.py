"""``pathkernel ask``: the training texts behind what an indexed model does with a text."""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pathkernel.cli.index import NOTE, require_transformers
from pathkernel.cli.terminal import Result, printable, table
from pathkernel.core.errors import PathKernelError
from pathkernel.indexing.files import IndexFolder
from pathkernel.tabular.spelling import spelling

ANSWER = "=>"
PAIR = "||"


@dataclass(frozen=True)
class AskOptions:
    answer: str | None = None
    by: str | None = None
    top: int = 5
    report: Path | None = None
    model: str | None = None
    device: str | None = None
    json: bool = False


def ask(folder: Path, text: str | None, options: AskOptions) -> None:
    """Answers about ``text``, or else about each line that is typed or piped in."""
    if text is None and (options.report or options.answer):
        raise PathKernelError(
            f"--report and --answer go with one text. Give it, or type lines as: text {ANSWER} answer"
        )
    if options.report is not None and options.report.exists():
        raise PathKernelError(f"{options.report} exists. Choose another name for the report.")
    asker = Asker(folder, options)
    if text is not None:
        asker.about(text, options.answer).show(json=options.json)
        return
    failed = False
    for line in _lines():
        question, marked, answer = line.rpartition(ANSWER)
        try:
            result = asker.about(question.strip(), answer.strip() or None) if marked else asker.about(line, None)
        except PathKernelError as error:
            print(f"Error: {printable(str(error))}", file=sys.stderr)
            failed = True
            continue
        if options.json:
            print(json.dumps(result.facts), flush=True)
        else:
            result.show(json=False)
    if failed and not sys.stdin.isatty():
        sys.exit(1)


def _lines() -> Iterator[str]:
    typed = sys.stdin.isatty()
    if typed:
        print(f"Type a text, or: text {ANSWER} answer. An empty line ends.", file=sys.stderr)
    while True:
        try:
            line = input("> " if typed else "").strip()
        except (EOFError, KeyboardInterrupt):
            return
        if line:
            yield line
        elif typed:
            return


class Asker:
    """Holds the model and the index between questions."""

    def __init__(self, folder: Path, options: AskOptions) -> None:
        require_transformers()
        from pathkernel.transformers import load_index

        self._options = options
        self._index = load_index(folder, options.model, device=options.device)
        self._text = self._index.text
        unnamed: dict[str, Any] = {"unit": "id", "rows": self._index.ids, "form": "texts"}
        self._file = IndexFolder(self._index.path).read_note(NOTE) or unnamed
        self._by = options.by or ("similar" if self._text.causal else "effects")

    def about(self, text: str, answer: str | None) -> Result:
        if not text.strip():
            raise PathKernelError("The text is empty. Give one to ask about.")
        question, given = self._question(text), answer is not None
        if answer is None and not (self._text.causal and self._file["form"] == "texts"):
            found = self._index.answer(question)
            if found == "":
                raise PathKernelError(
                    "The model answers nothing to this text. Give the answer to trace, with --answer."
                )
        else:
            found = answer if answer is None or self._text.causal else self._label(answer)
        is_value = self._text.task == "regression" and not given
        query = [(question, None if is_value else found)]
        scores = self._index.similar(query) if self._by == "similar" else self._index.effects(query)
        listed = scores.top(self._options.top)
        if self._by == "similar":
            listed = listed[listed["direction"] == "for"]
        examples = [self._example(*fields) for fields in listed[["direction", "id", "score"]].itertuples(index=False)]
        facts = {"text": text, "answer": found, "by": self._by, "examples": examples}
        message = [self._heading(found, given), self._table(examples)]
        if self._options.report is not None:
            facts["report"] = str(scores.report(self._options.report, top=self._options.top))
            message.append(f"Wrote {self._options.report}, which shades the words that count.")
        return Result(facts, message)

    def _question(self, text: str) -> Any:
        if self._file["form"] == "chats":
            return [{"role": "user", "content": text}]
        if self._file["form"] == "pairs":
            first, marked, second = text.partition(PAIR)
            if not marked:
                raise PathKernelError(f"This model reads pairs of texts. Write them as: first {PAIR} second")
            return first.strip(), second.strip()
        return text

    def _label(self, answer: str) -> Any:
        """A class by its name or its number, or a value."""
        if self._text.task == "regression":
            try:
                return float(answer)
            except ValueError:
                raise PathKernelError(f"The model predicts a number, and {answer!r:.40} is none.") from None
        names = self._text.config.id2label
        known = {str(number): name for number, name in names.items()} | {
            spelling(name): name for name in names.values()
        }
        if self._text.classes is None:
            return [known.get(spelling(part), part) for part in answer.split(";")]
        return answer if answer in names.values() else known.get(spelling(answer), answer)

    def _example(self, direction: str, id_: int, score: float) -> dict[str, Any]:
        view = self._index.subject.display.view(self._index.example(id_))
        words = " ".join(map(str, view.texts))
        for marker in self._text.markers:
            words = words.replace(self._text.tokenizer.id_to_token(marker) or "", "")
        place = {self._file["unit"]: self._file["rows"][id_]}
        return {**place, "direction": direction, "score": score, "text": words.strip(), "label": view.label}

    def _heading(self, answer: Any, given: bool) -> str:
        about = "this text" if answer is None else f"the answer {answer!r}"
        start = "" if given or answer is None else f"The model answers {answer!r}. "
        about = "that" if start else about
        if self._by == "similar":
            return f"{start}The training texts that teach {about} most nearly, where a copy scores 1:"
        output = "value" if self._text.task == "regression" and not given else "log-probability"
        return f"{start}The training texts most for and against {about}, by their effect on its {output}:"

    def _table(self, examples: list[dict[str, Any]]) -> Any:
        unit, causal = self._file["unit"], self._text.causal
        rows = []
        for each in examples:
            label = each["label"] or ""
            shown = [f"{each['text']} {label.strip()}".strip()] if causal else [label, each["text"]]
            rows.append([each[unit], f"{each['score']:+.3g}", *shown])
        return table([unit.capitalize(), "Score", *([] if causal else ["Label"]), "Text"], rows)
