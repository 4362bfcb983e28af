"""When two spellings mean the same: of a value, and of a column's name."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from numbers import Real
from typing import Any

from pathkernel.core.errors import PathKernelError

COMMON_COUNT = 5
COMMON_SHARE = 0.1  # of the rows that hold any spelling of the value
MOST_LISTED = 20


def cased_spelling(value: Any) -> str:
    """One form for values that differ only in spacing, a closing full stop or Unicode form."""
    if isinstance(value, Real) and not isinstance(value, bool):
        return repr(float(value)).removesuffix(".0")
    text = " ".join(unicodedata.normalize("NFKC", str(value)).split())
    return text.removesuffix(".") or text


def spelling(value: Any) -> str:
    """One form for values that differ only in case, spacing, a closing full stop or Unicode form.

    >>> spelling(" New  York."), spelling("ＮＥＷ YORK"), spelling(3) == spelling(3.0)
    ('new york', 'new york', True)
    """
    return cased_spelling(value).casefold()


def rival_cases(counts: Mapping[Any, int]) -> list[list[str]]:
    """The groups of values that differ only in case and are each too common to be slips, commonest first.

    >>> rival_cases({"AA": 40, "Aa": 50, "aa.": 30, "red": 99, "Red": 2})
    [['Aa', 'AA', 'aa']]
    """
    groups: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    for value, count in counts.items():
        groups[spelling(value)][cased_spelling(value)] += count
    rivals = []
    for forms in groups.values():
        least = max(COMMON_COUNT, COMMON_SHARE * sum(forms.values()))
        common = sorted(form for form, count in forms.items() if count >= least)
        if len(common) > 1:
            rivals.append(sorted(common, key=forms.__getitem__, reverse=True))
    return rivals


def words_of(name: Any) -> list[str]:
    """
    >>> words_of("customerID"), words_of("order_date"), words_of("#")
    (['customer', 'id'], ['order', 'date'], [''])
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name))
    return re.findall(r"[a-z]+", spaced.lower()) or [""]


def find_column(name: str, columns: Collection[str]) -> str | None:
    """The column with this name, or else the only one that is spelled alike or that is nested under another name.

    >>> find_column("Label", ["text", "label"]), find_column("label", ["data.text", "meta.label"])
    ('label', 'meta.label')
    """
    if name in columns:
        return name
    wanted = spelling(name).replace("_", " ")
    forms = {column: spelling(column).replace("_", " ") for column in columns}
    alike = [column for column, form in forms.items() if form == wanted]
    nested = [column for column, form in forms.items() if form.endswith(f".{wanted}")]
    found = alike or nested
    return found[0] if len(found) == 1 else None


def column_named(name: str, columns: Iterable[str]) -> str:
    """As `find_column`, but a column that is not there is an error."""
    columns = list(columns)
    found = find_column(name, columns) or name
    require_columns([found], columns)
    return found


def require_columns(wanted: Iterable[str], present: Collection[str]) -> None:
    """
    >>> require_columns(["specis"], ["island", "Species"])
    Traceback (most recent call last):
    pathkernel.core.errors.PathKernelError: There is no column 'specis'. Did you mean 'Species'?
    """
    for name in wanted:
        if name not in present:
            raise PathKernelError(f"There is no column {name!r}. {suggestion(name, present) or list_columns(present)}")


def suggestion(name: str, known: Iterable[str]) -> str:
    """A question that offers the nearest of the ``known`` names, or nothing if none is near."""
    forms = {spelling(other): other for other in known}
    nearest = difflib.get_close_matches(spelling(name), forms, n=1)
    return f"Did you mean {forms[nearest[0]]!r}?" if nearest else ""


def list_columns(columns: Collection[str]) -> str:
    if list(columns) == numbered(len(columns)):
        return f"The file has no header, so its columns are named by number, from 1 to {len(columns)}."
    return f"The columns are {quoted(columns, MOST_LISTED)}."


def numbered(count: int) -> list[str]:
    """The names of a file's columns where it has no header."""
    return [str(number) for number in range(1, count + 1)]


def quoted(names: Iterable[str], most: int = 5) -> str:
    """
    >>> quoted(["a", "b", "c"], 2)
    "'a', 'b' and 1 more"
    """
    names = list(names)
    listed = ", ".join(repr(name[:40]) for name in names[:most])
    return listed if len(names) <= most else f"{listed} and {len(names) - most:,} more"
