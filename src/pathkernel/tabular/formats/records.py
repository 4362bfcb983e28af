"""JSON: an object on each line, a list of objects, or an object that holds such a list."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from pathkernel.core.errors import PathKernelError
from pathkernel.tabular.formats.grid import Changes, Grid, check_cells, column_names
from pathkernel.tabular.formats.textfiles import Passage, TextFile, format_suffix
from pathkernel.tabular.style import Style

LINE_SUFFIXES = (".jsonl", ".ndjson")
LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
GAP = re.compile(r"[\s,:]*")
DECODER = json.JSONDecoder()


class Member(NamedTuple):
    """A JSON value, and where it stands in the text."""

    value: Any
    start: int
    end: int


def member_at(text: str, position: int) -> Member:
    """The next value from ``position`` on, in valid JSON."""
    start = skip_gap(text, position)
    value, end = DECODER.raw_decode(text, start)
    return Member(value, start, end)


def skip_gap(text: str, position: int) -> int:
    gap = GAP.match(text, position)
    return gap.end() if gap else position


def members_of(text: str, container: Member) -> Iterator[Member]:
    """The items of a list, or the keys and values of an object in turn."""
    position = skip_gap(text, skip_gap(text, container.start) + 1)
    while text[position] not in "]}":
        member = member_at(text, position)
        yield member
        position = skip_gap(text, member.end)


def fields_of(text: str, record: Member) -> dict[str, Member]:
    members = members_of(text, record)
    return {key.value: value for key, value in zip(members, members, strict=True)}


def on_lines(text: str, path: Path) -> dict[int, Member]:
    """Line n is row n + 1, as it would be under a header."""
    records = {}
    for number, line in enumerate(LINE.finditer(text), 1):
        if not line[0].strip():
            continue
        try:
            record = {**json.loads(line[0])}
        except (ValueError, TypeError):
            raise PathKernelError(f"Line {number} of {path} is not a JSON object. Put one on each line.") from None
        records[number + 1] = Member(record, *line.span())
        check_cells(len(records), len(record))
    return records


def is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def in_list(text: str, path: Path) -> dict[int, Member] | None:
    """The records of the longest list at the top of the document, or None if the text has an object on each line."""
    try:
        document = Member(json.loads(text), 0, len(text))
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" or format_suffix(path) in LINE_SUFFIXES:
            return None
        raise PathKernelError(f"{path} is not valid JSON ({error}). Correct it.") from None
    candidates = [document]
    if isinstance(document.value, dict):
        if format_suffix(path) in LINE_SUFFIXES:
            return None
        candidates = list(fields_of(text, document).values())
    lists = [member for member in candidates if is_list_of_objects(member.value)]
    if lists:
        longest = max(lists, key=lambda member: len(member.value))
        return dict(enumerate(members_of(text, longest), 2))
    if all(isinstance(member.value, dict | list) for member in candidates):
        raise PathKernelError(
            f"{path} has no list of objects. Write an object for each row (pandas: orient='records')."
        )
    return None


def flattened(record: Mapping[str, Any], whole: Collection[str], keys: tuple[str, ...] = ()) -> Iterator[Any]:
    """Each value of a nested record, under the keys that lead to it. Objects that are wanted ``whole`` stay so."""
    for key, value in record.items():
        if isinstance(value, dict) and ".".join((*keys, key)) not in whole:
            yield from flattened(value, whole, (*keys, key))
        else:
            yield (*keys, key), value


@dataclass(frozen=True, kw_only=True)
class JsonGrid(Grid):
    file: TextFile
    records: dict[int, Member]
    are_lines: bool
    keys: dict[str, tuple[str, ...]]

    @classmethod
    def read(cls, path: Path, wanted: Collection[str], style: Style) -> "JsonGrid":
        file = TextFile.read(path, style.encoding)
        listed = in_list(file.text, path)
        records = on_lines(file.text, path) if listed is None else listed
        rows = [dict(flattened(record.value, wanted)) for record in records.values()]
        keys = list({key: None for row in rows for key in row})
        check_cells(len(rows), len(keys))
        names = column_names(map(".".join, keys), path)
        values = [[row.get(key) for key in keys] for row in rows]
        return cls(
            path=path,
            cells=pd.DataFrame(values, index=list(records), columns=names, dtype=object),
            notes=file.notes(style.encoding),
            style=Style(encoding=file.encoding),
            file=file,
            records=records,
            are_lines=listed is None,
            keys=dict(zip(names, keys, strict=True)),
        )

    def write(self, changes: Changes, out: Path) -> None:
        passages = list(self._removals(changes.dropped))
        for number, cell in changes.cells.items():
            member = self.records[number]
            for key in self.keys[changes.column]:
                fields = fields_of(self.file.text, member) if isinstance(member.value, dict) else {}
                if key not in fields:
                    raise PathKernelError(f"Row {number} of {self.path} has no {changes.column!r} to change. Add it.")
                member = fields[key]
            passages.append((member.start, member.end, json.dumps(cell, ensure_ascii=self.file.text.isascii())))
        self.file.write(sorted(passages), out)

    def _removals(self, dropped: Collection[int]) -> Iterator[Passage]:
        """In a list, a record goes with the comma after it; those after the last one kept, with the comma before."""
        last_kept = max(number for number in self.records if number not in dropped)
        for number in dropped:
            record = self.records[number]
            if self.are_lines:
                yield record.start, record.end, ""
            elif number < last_kept:
                yield record.start, self.records[number + 1].start, ""
            else:
                yield self.records[number - 1].end, record.end, ""
