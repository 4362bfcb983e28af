"""Dates and times as people and programs write them."""

import datetime
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from pathkernel.tabular.cells import as_text
from pathkernel.tabular.spelling import words_of
from pathkernel.tabular.style import DateOrder

TIME = r"([t ,]+\d{1,2}:\d\d.*)?"
DAY_AND_MONTH = re.compile(rf"(\d{{1,2}})([-/.])(\d{{1,2}})\2(\d{{4}}|\d\d){TIME}")
PLAIN_DATE = re.compile(
    rf"(\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[- ][a-z]{{3,9}}[- ]\d{{2,4}}|[a-z]{{3,9}} \d\d?, \d{{4}}){TIME}"
)
COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])")
COUNT = re.compile(r"[1-9]\d{4,12}([.,]\d+)?")
OFFSET = re.compile(r":\d\d(?:\.\d+)? ?([-+])(\d\d):?(\d\d)?$")
CLOCK = re.compile(r"(?:(\d+) days?,? )?(\d{1,3}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))? ?(?:([ap])\.?m\.?)?")

DATE_NAMES = {"date", "datetime", "timestamp", "datum", "fecha", "dob", "birthday", "created", "updated", "joined"}
DATE_ENDINGS = {"at", "on", "when", "ts", "dt"}
SPREADSHEET_EPOCH = datetime.datetime(1899, 12, 30)
UNIX_EPOCH = datetime.datetime(1970, 1, 1)
COUNTS_OF_TIME = [  # the range of a count, where it starts, and its unit in seconds
    (10_000, 80_000, SPREADSHEET_EPOCH, 24 * 3600),
    (3e8, 4e9, UNIX_EPOCH, 1),
    (3e11, 4e12, UNIX_EPOCH, 1e-3),
]


def as_dates(cells: Sequence[Any], order: DateOrder) -> pd.Series:
    """NaT where a cell is no date. Times keep their offset from UTC, and are in UTC where they state none.

    >>> cells = ["13/01/2024", "01/13/2024", "2024-01-02", "may", "20240105", 45297]
    >>> as_dates(cells, DateOrder.DAY_FIRST).dt.day.tolist()
    [13.0, nan, 2.0, nan, 5.0, 6.0]
    """
    texts = [unambiguous(cell, order) for cell in cells]
    instants = pd.to_datetime(pd.Series(texts, dtype=object), format="mixed", errors="coerce", utc=True)
    offsets = [offset_in(text) for text in texts]
    if not any(offsets):
        return instants
    local = []
    for instant, offset in zip(instants, offsets, strict=True):
        local.append(None if pd.isna(instant) else instant.tz_convert(datetime.timezone(offset)))
    return pd.Series(local, dtype=object)


def unambiguous(cell: Any, order: DateOrder) -> str | None:
    """The cell as a text that can be read in one way only."""
    if isinstance(cell, datetime.date):
        return cell.isoformat()
    text = as_text(cell)
    match = DAY_AND_MONTH.fullmatch(text.lower())
    if match:
        return year_first(match, order)
    if PLAIN_DATE.fullmatch(text.lower()) or COMPACT_DATE.fullmatch(text):
        return text
    return counted_date(text)


def year_first(match: re.Match[str], order: DateOrder) -> str | None:
    day, _, month, year, time = match.groups("")
    if order == DateOrder.MONTH_FIRST:
        day, month = month, day
    if len(year) == 2:
        year = ("20" if year < "69" else "19") + year
    return f"{year}-{month}-{day}{time}".upper() if int(month) <= 12 else None


def counted_date(text: str) -> str | None:
    """The date of a spreadsheet's serial number, or of Unix time."""
    if COUNT.fullmatch(text):
        count = float(text.replace(",", "."))
        for low, high, epoch, unit in COUNTS_OF_TIME:
            if low <= count < high:
                return (epoch + datetime.timedelta(seconds=round(count * unit))).isoformat()
    return None


def may_be_counted(name: Any) -> bool:
    """Only a column's name tells a count of days or seconds from any other number."""
    words = words_of(name)
    return words == ["day"] or bool(DATE_NAMES & {words[0], words[-1]}) or words[-1] in DATE_ENDINGS


def offset_in(text: str | None) -> datetime.timedelta:
    match = OFFSET.search(text or "")
    if not match:
        return datetime.timedelta()
    sign, hours, minutes = match.groups("0")
    offset = datetime.timedelta(hours=int(hours), minutes=int(minutes))
    return -offset if sign == "-" else offset


def wall_clock(dates: pd.Series) -> pd.Series:
    """The time that a clock showed where each date was written."""
    if dates.dtype == object:
        dates = dates.map(lambda date: pd.Timestamp(date).tz_localize(None), na_action="ignore")
    return pd.to_datetime(dates).dt.tz_localize(None)


def as_times(cells: Sequence[Any], _: None = None) -> pd.Series:
    """Times of day, and durations, as the time since midnight. NaT where a cell is neither.

    >>> (as_times(["08:30", "12:15 am", "1:00:00 PM", "30:00", "3:1"]) / pd.Timedelta(hours=1)).tolist()
    [8.5, 0.25, 13.0, 30.0, nan]
    """
    return pd.to_timedelta(pd.Series([seconds_in(as_text(cell)) for cell in cells], dtype=float), unit="s")


def seconds_in(text: str) -> float:
    match = CLOCK.fullmatch(text.lower())
    if not match:
        return np.nan
    days, hours, minutes, seconds = (float(part or 0) for part in match.groups()[:4])
    half = match[5]
    if half:
        hours = hours % 12 + 12 * (half == "p")
    return ((24 * days + hours) * 60 + minutes) * 60 + seconds
