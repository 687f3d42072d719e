"""Interprets single table cells: numbers, dates, durations and categories, also as text."""

from __future__ import annotations

import datetime
import math
import re
import unicodedata
from typing import Literal, TypeAlias

import numpy as np

from fastnn._data.tables import is_missing, is_number_type
from fastnn._types import Array

NumberKind: TypeAlias = Literal["number", "date", "duration"]

SECONDS_PER_DAY = 86400.0
EPOCH = datetime.datetime(1970, 1, 1)

_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf(inity)?|nan)", re.IGNORECASE)
# Decimal commas, digit groups, currencies and percentages, whose reading depends on a locale.
_FORMATTED_NUMBER = re.compile(
    r"[(+-]?[$€£¥]?\s*[+-]?(\d{1,3}([.,'\u2019\s]\d{2,3})*[.,'\u2019\s]\d{3}|\d*)"
    r"([.,]?\d+)?(?<=\d)(e[+-]?\d+)?\s*[%$€£¥]?[)-]?",
    re.IGNORECASE,
)
_DURATION = re.compile(
    r"(?:(-?\d+) days?,? \+?)?(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?|(-?\d+) days?"
)
_YEAR_FIRST_DATE = re.compile(
    r"\d{4}(([-/.])\d\d?\2\d\d?([t\s].*)?|-(0[1-9]|1[0-2]))", re.IGNORECASE
)
_YEAR_LAST_DATE = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d)(,?\s.*)?")
_MONTH = (
    r"(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t(ember)?)?"
    r"|oct(ober)?|nov(ember)?|dec(ember)?)\.?"
)
_DAY = r"\d\d?(st|nd|rd|th|\.)?"
_NAMED_MONTH_DATE = re.compile(
    rf"([a-z]{{3,9}},?\s)?({_DAY}[-/\s]?{_MONTH},?[-/\s]?(\d{{4}}|\d\d)|{_MONTH}[-/\s]{_DAY},?[-/\s]\d{{4}}"
    rf"|{_MONTH}[-\s]\d{{4}})(,?\s.*)?",
    re.IGNORECASE,
)
MAX_QUANTITY_LENGTH = 80  # characters; bounds the time of the patterns above


class AmbiguousDateError(ValueError):
    """A date such as 01/02/2024, where the order of day and month is unknown."""


def normalize_text(text: str) -> str:
    """Strip a text, and replace full-width characters, special spaces and the Unicode minus."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).replace("\u2212", "-")
    return text.strip()


def is_empty(value: object) -> bool:
    """Return whether a cell is missing or holds only whitespace."""
    return not value.strip() if isinstance(value, str) else is_missing(value)


def detect_kind(value: object) -> NumberKind | None:
    """Return the kind of quantity that a non-empty cell resembles, or None for a category."""
    if isinstance(value, str):
        text = normalize_text(value)
        if len(text) > MAX_QUANTITY_LENGTH:
            return None
        if _NUMBER.fullmatch(text):
            return "number"
        if _is_date_text(text):
            return "date"
        if _FORMATTED_NUMBER.fullmatch(text):
            return "number"
        return "duration" if _DURATION.fullmatch(text) else None
    if isinstance(value, (datetime.date, np.datetime64)) or hasattr(value, "to_timestamp"):
        return "date"
    if isinstance(value, (datetime.timedelta, datetime.time, np.timedelta64)):
        return "duration"
    return "number" if is_number_type(type(value)) and not _is_boolean(value) else None


def _is_boolean(value: object) -> bool:
    return isinstance(value, (bool, np.bool_))


def _is_date_text(text: str) -> bool:
    if match := _YEAR_LAST_DATE.fullmatch(text):
        # A version number, such as 1.2.10, is no date.
        return not (match[2] == "." and len(match[4]) == 2 and len(match[1] + match[3]) < 4)
    return bool(_YEAR_FIRST_DATE.fullmatch(text) or _NAMED_MONTH_DATE.fullmatch(text))


def detect_day_first(value: object) -> bool | None:
    """Return True for 13/02/2024, False for 02/13/2024, and None if `value` shows no order."""
    match = _YEAR_LAST_DATE.fullmatch(normalize_text(value)) if isinstance(value, str) else None
    if match is None or (int(match[1]) > 12) == (int(match[3]) > 12):
        return None
    return int(match[1]) > 12


def parse_quantity(value: object, kind: NumberKind, day_first: bool | None = None) -> float:
    """Return a number, seconds since 1970 (UTC) or seconds. An empty cell gives NaN.

    Raises ValueError if the cell is not of this kind.
    """
    if isinstance(value, str):
        text = normalize_text(value)
        if not text:
            return math.nan
        if len(text) <= MAX_QUANTITY_LENGTH:
            if kind == "number" and _NUMBER.fullmatch(text):
                return float(text)
            if kind == "date" and _is_date_text(text):
                return _get_timestamp(_parse_date(text, day_first))
            if kind == "duration" and (match := _DURATION.fullmatch(text)):
                days, hours, minutes, seconds, only_days = (float(g or 0) for g in match.groups())
                return (days + only_days) * SECONDS_PER_DAY + hours * 3600 + minutes * 60 + seconds
    elif np.asarray(value, object).ndim == 0 and is_missing(value):
        return math.nan
    elif kind == "number" and is_number_type(type(value)):
        return float(value)  # type: ignore[arg-type]
    elif kind == detect_kind(value):
        if hasattr(value, "to_timestamp"):  # a pandas Period counts as its start
            value = value.to_timestamp()
        if isinstance(value, datetime.date):
            return _get_timestamp(value)
        if isinstance(value, datetime.timedelta):
            return value.total_seconds()
        if isinstance(value, datetime.time):
            return value.hour * 3600 + value.minute * 60 + value.second + value.microsecond / 1e6
        return float(convert_to_seconds(np.asarray(value)))
    raise ValueError(f"is not a {kind}")


def convert_to_seconds(values: Array) -> Array:
    """Convert datetime64 or timedelta64 of any unit to float64 seconds. NaT gives NaN."""
    if values.dtype.kind == "M":
        values = values.astype("datetime64[us]") - np.datetime64(0, "us")
    return np.asarray(values.astype("timedelta64[us]") / np.timedelta64(1, "s"))


def _get_timestamp(value: datetime.date) -> float:
    if not isinstance(value, datetime.datetime):
        return (value - EPOCH.date()).days * SECONDS_PER_DAY
    if value.tzinfo is None:
        value = value.replace(tzinfo=datetime.UTC)
    return value.timestamp()


def _parse_date(text: str, day_first: bool | None) -> datetime.datetime:
    try:
        return datetime.datetime.fromisoformat(text)
    except ValueError:
        from dateutil import parser

    is_day_first = False
    if (match := _YEAR_LAST_DATE.fullmatch(text)) and int(match[1]) != int(match[3]):
        shown = detect_day_first(text)
        if shown is None and day_first is None:
            raise AmbiguousDateError("could be day-month or month-day")
        if None not in (shown, day_first) and shown != day_first:
            raise AmbiguousDateError("has another order of day and month than other dates")
        is_day_first = bool(shown or day_first)
    try:
        # Without `tzinfos`, abbreviations such as CET would depend on the local time zone.
        date: datetime.datetime = parser.parse(
            text, default=EPOCH, dayfirst=is_day_first, tzinfos=_get_zone_offset
        )
    except (ValueError, OverflowError):
        raise ValueError("is not a date") from None
    return date


def _get_zone_offset(name: str | None, offset: int | None) -> int | None:
    if name and offset is None:
        raise ValueError(f"the time zone {name} has no offset")
    return offset


def get_category_key(value: object) -> str:
    """Return the text by which a category is matched. It is empty for a missing value."""
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, str):
        text = value.strip()
        return text.lower() if text.isascii() else unicodedata.normalize("NFC", text.casefold())
    if is_missing(value):
        return ""
    if isinstance(value, (float, np.floating)) and float(value).is_integer():
        return str(int(value))
    return str(value).lower()


def get_numeric_value(key: str) -> float | None:
    """Return the number that a category key spells, with "true" as 1 and "false" as 0."""
    if len(key) <= MAX_QUANTITY_LENGTH and _NUMBER.fullmatch(key):
        number = float(key)
        return number if abs(number) < 2**53 else None
    return {"true": 1.0, "false": 0.0}.get(key)
