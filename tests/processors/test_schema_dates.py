"""The formats of dates and times admit only what Python can hold."""

import calendar
import datetime
import itertools

import pydantic
import pytest

from tests.processors.schema_language import SchemaLanguage


def language_of(annotation):
    return SchemaLanguage(pydantic.TypeAdapter(annotation).json_schema())


def test_a_date_is_one_of_the_calendar():
    language = language_of(datetime.date)
    leap_years = [year for year in range(10_000) if language.has(f"{year:04}-02-29")]
    assert leap_years == list(filter(calendar.isleap, range(1, 10_000)))
    for year, month, day in itertools.product((0, 1, 2023, 2024), range(14), range(33)):
        exists = year > 0 and 1 <= month <= 12 and 1 <= day <= calendar.monthrange(year, month)[1]
        assert language.has(f"{year:04}-{month:02}-{day:02}") == exists


@pytest.mark.parametrize(
    ("annotation", "wanted", "invalid"),
    [
        (datetime.time, ["23:59:59.5Z", "00:00:00-09:30"], ["14:14:60Z", "10:00:00", "1\u0660:00:00Z"]),
        (datetime.datetime, ["2024-02-29t10:00:00z"], ["2023-02-29T10:00:00Z", "2024-01-01T10:00:60Z"]),
        (dict[datetime.date, int], [{"2024-02-29": 1}], [{"2023-02-29": 1}, {"0000-01-01": 1}]),
    ],
)
def test_times_and_keys(annotation, wanted, invalid):
    assert list(filter(language_of(annotation).has, wanted + invalid)) == wanted


def test_a_leap_second_that_the_schema_asks_for_is_kept():
    for keywords in ({"const": "23:59:60Z"}, {"pattern": ":60Z$"}):
        assert SchemaLanguage({"type": "string", "format": "time"} | keywords).has("23:59:60Z")
