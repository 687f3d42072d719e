"""Raw tables encode alike from every library, and from CSV files as people save them."""

import datetime
import io
import json
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import assert_same

from fastnn._data.encoder import TableEncoder

ROW_COUNT = 40
DAYS = [datetime.date(2023, 1, 5) + datetime.timedelta(11 * row) for row in range(ROW_COUNT)]
COLUMNS = {
    "mass": [None if row % 7 == 0 else row * 1.5 for row in range(ROW_COUNT)],
    "count": [row % 5 for row in range(ROW_COUNT)],
    "flag": [None if row % 9 == 0 else row % 2 == 0 for row in range(ROW_COUNT)],
    "island": [["Dream", "Biscoe", "Île", None][row % 4] for row in range(ROW_COUNT)],
    "city": [f"city {row % 13}" for row in range(ROW_COUNT)],
    "day": DAYS,
    "time": [datetime.datetime(2024, 3, 1) + datetime.timedelta(hours=5 * r) for r in range(40)],
    "delay": [datetime.timedelta(hours=7 * row) if row else None for row in range(ROW_COUNT)],
    "constant": [1] * ROW_COUNT,
    "identifier": [f"row-{row}" for row in range(ROW_COUNT)],
    "empty": [None] * ROW_COUNT,
}
FRAME = pd.DataFrame(COLUMNS)
RECORDS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]
ENCODER = TableEncoder.fit(FRAME)
EXPECTED = ENCODER.encode(FRAME)
each_reader = pytest.mark.parametrize(
    "read_csv", [pd.read_csv, pl.read_csv], ids=["pandas", "polars"]
)


def write_csv(**columns):
    return io.BytesIO(FRAME.assign(**columns).to_csv(index=False).encode())


def encode_column(fitted, given, **options):
    return TableEncoder.fit({"a": fitted}, **options).encode({"a": given})


def test_encodings_follow_the_column_types():
    encodings = dict(zip(COLUMNS, ENCODER.encodings, strict=True))
    assert [name for name in COLUMNS if not encodings[name]] == ["constant", "identifier", "empty"]
    assert encodings["island"].levels == ("", "biscoe", "dream", "île")
    assert [feature.period / 86400 for feature in encodings["day"].features] == [0, 7, 365.2425]
    assert [feature.period / 86400 for feature in encodings["time"].features] == [0, 1, 7]
    assert (ENCODER.continuous_count, ENCODER.category_count, ENCODER.index_count) == (9, 1, 14)


@pytest.mark.parametrize("unit", [1, 1e-200, 1e200])
def test_numbers_are_ranked_scaled_and_clipped(unit):
    fitted, given = np.array([0, 1, 2, 3, 4, np.nan]), np.array([2, 10, 1e100, -np.inf, np.nan])
    (features,) = encode_column(fitted * unit, given * unit)
    expected = [[0, 0], [0.4 + 1.2, 0], [1.9, 0], [-1.9, 0], [0, 1]]
    np.testing.assert_allclose(features, expected, rtol=1e-3)


def test_extreme_numbers_stay_finite():
    values = np.array([-1.7e308, 0, 5e-324, 1e-323, 1, 1.7e308, np.inf])
    encoder = TableEncoder.fit(values[:, None])
    rows = [encoder.encode({0: value})[0][0] for value in values.tolist()]
    assert np.isfinite(rows).all()
    assert_same(np.array(rows), encoder.encode(values[:, None])[0])


@pytest.mark.parametrize(
    "table",
    [
        pl.DataFrame(COLUMNS),
        pl.LazyFrame(COLUMNS).with_columns(
            pl.col("time").cast(pl.Datetime("ms", "UTC")).dt.convert_time_zone("Asia/Tokyo"),
            pl.col("delay").cast(pl.Duration("ns")),
            pl.col("island").cast(pl.Categorical),
        ),
        pa.table(COLUMNS),
        FRAME.convert_dtypes(),
        FRAME.convert_dtypes(dtype_backend="pyarrow"),
        FRAME.astype({"island": "category", "time": "datetime64[ns]"}),
        FRAME.assign(time=FRAME["time"].dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")),
        FRAME.assign(day=pd.PeriodIndex(DAYS, freq="D")),
        FRAME.astype(object),
        FRAME.to_numpy(),
        FRAME.to_records(index=False),
        COLUMNS,
        RECORDS,
        [list(record.values()) for record in RECORDS],
    ],
    ids=lambda table: type(table).__module__,
)
def test_table_types_agree(table):
    assert_same(ENCODER.encode(table), EXPECTED)
    assert_same(TableEncoder.fit(table).encode(table), EXPECTED)


@pytest.mark.parametrize(
    "records", [RECORDS, FRAME.to_dict("records"), json.loads(json.dumps(RECORDS, default=str))]
)
def test_single_rows_are_bitwise_identical(records):
    for index, record in enumerate(records):
        assert_same(ENCODER.encode_row(record), [array[index : index + 1] for array in EXPECTED])


def test_columns_are_matched_by_name():
    assert_same(ENCODER.encode(FRAME.iloc[:, ::-1].assign(y=0).drop(columns="constant")), EXPECTED)
    for table in (FRAME.drop(columns="mass"), {"count": 1}):
        with pytest.raises(ValueError, match=r"missing \['mass'"):
            ENCODER.encode(table)
    encoder = TableEncoder.fit(matrix := FRAME.to_numpy())
    assert_same(encoder.encode(pd.DataFrame(matrix).iloc[:, ::-1]), EXPECTED)
    assert [array.shape[0] for array in ENCODER.encode(FRAME[:0])] == [0, 0]


def test_categories_ignore_case_and_spaces():
    (features,) = encode_column(["Île", "b"] * 2, [" I\u0302LE ", "B\t", "unseen", None])
    assert features.tolist() == [[0, 1], [1, 0], [0, 0], [0, 0]]


def test_typographic_spellings_agree():
    assert encode_column(["New York", "b"] * 2, ["New\xa0York", "\uff42"])[0].tolist() == [
        [0, 1],
        [1, 0],
    ]
    assert_same(
        encode_column([-2, 0, 3], ["\u22121", "\uff12"]), encode_column([-2, 0, 3], [-1, 2])
    )


def test_numeric_categories_match_across_spellings():
    expected = [[1, 0, 0], [0, 1, 0], [0, 0, 1]]
    for fitted in (["", "007", "8"], [None, 7.0, 8.0]):
        for given in (["NA", "007", "8"], [np.nan, 7.0, 8.0], [None, " 7", "8.0"]):
            assert (
                encode_column(fitted * 2, given, categorical_features=["a"])[0].tolist() == expected
            )
    assert encode_column([False, True] * 2, [0, "TRUE"])[0].tolist() == [[1, 0], [0, 1]]
    assert TableEncoder.fit({"zip": ["01234", "99999"] * 2}).encodings[0].is_one_hot
    assert TableEncoder.fit(pd.DataFrame({"a": pd.Categorical([1, 2] * 2)})).encodings[0].is_one_hot


@each_reader
@pytest.mark.parametrize(
    "date_format",
    [
        "%Y-%m-%d",
        "%d/%m/%Y",
        "%m/%d/%y",
        "%d.%m.%Y",
        "%Y/%m/%d",
        "%d %b %Y",
        "%B %d, %Y",
        "%d-%b-%y",
    ],
)
def test_csv_spellings_agree(read_csv, date_format):
    file = write_csv(
        day=[day.strftime(date_format) for day in DAYS],
        island=" " + FRAME["island"].str.upper(),
        time=FRAME["time"].dt.strftime("%m/%d/%Y %I:%M %p").str.replace("/2024", "/24")
        if date_format == "%Y-%m-%d"
        else FRAME["time"],
        mass=FRAME["mass"].map(lambda mass: " " if np.isnan(mass) else f" {mass}"),
    )
    table = read_csv(file)
    if date_format == "%Y-%m-%d":
        with pytest.raises(
            ValueError, match=r"column 'time'.*'03/01/24 12:00 AM' could be day-month"
        ):
            TableEncoder.fit(table)
        return
    assert_same(ENCODER.encode(table), EXPECTED)
    assert_same(TableEncoder.fit(table).encode(table[3:4]), [array[3:4] for array in EXPECTED])


@each_reader
@pytest.mark.parametrize(
    ("valid", "invalid"),
    [
        ("1.5", "unknown"),
        ("1.5", "?"),
        ("1,5", "1,5"),
        ("12", "1,234"),
        ("$3.50", "$3.50"),
        ("12%", "12%"),
        ("2024-01-31", "never"),
        ("2024-01-31", "2024-02-31"),
        ("31/01/2024", "01/31/2024"),
    ],
)
def test_stray_text_is_refused_unless_categorical(read_csv, valid, invalid):
    table = read_csv(write_csv(mass=[valid] * (ROW_COUNT - 1) + [invalid]))
    with pytest.raises(ValueError, match=r"column 'mass'.*categorical_features") as error:
        TableEncoder.fit(table)
    assert repr(invalid) in str(error.value)
    assert TableEncoder.fit(table, ["mass"]).encode(table)[0].shape[0] == ROW_COUNT


@pytest.mark.parametrize(("name", "value"), [("mass", "n/a"), ("mass", DAYS[0]), ("day", 19000)])
def test_value_of_another_kind_is_refused_at_prediction(name, value):
    for rows in (RECORDS[0] | {name: value}, pl.DataFrame([RECORDS[0] | {name: value}])):
        with pytest.raises(ValueError, match=f"column '{name}' holds"):
            ENCODER.encode(rows)


def test_weights_are_repeat_counts():
    values, weights = np.arange(9.0)[:, None] ** 2, np.array([1, 5, 1, 1, 2, 1, 1, 1, 3])
    expected = TableEncoder.fit(values.repeat(weights, axis=0)).encodings
    assert TableEncoder.fit(values, weights=weights).encodings == expected


def test_serialization():
    description, arrays = ENCODER.dump()
    restored = TableEncoder.restore(json.loads(json.dumps(description)), arrays)
    for encoder in (restored, pickle.loads(pickle.dumps(ENCODER))):
        assert_same(encoder.encode(FRAME), EXPECTED)
    description["encodings"][0]["features"][0][1] = [0.0] * len(
        ENCODER.encodings[0].features[0].knots
    )
    with pytest.raises(ValueError, match="increasing"):
        TableEncoder.restore(description, arrays)


@pytest.mark.parametrize(
    "levels", [[0, np.inf], [-np.inf, np.inf], [0, 1, np.inf], [-np.inf, 0, 1, np.inf]], ids=str
)
def test_infinities_stay_distinct_in_a_column_of_few_values(levels):
    encoder = TableEncoder.fit(np.repeat(levels, 10)[:, None])
    (features,) = encoder.encode(np.array(levels)[:, None])
    assert np.isfinite(features).all() and np.diff(features[:, 0]).min() > 0.1
    rows = [encoder.encode({0: float(level)})[0][0] for level in levels]
    np.testing.assert_allclose(rows, features, atol=1e-6)


@pytest.mark.parametrize("make_table", [pd.DataFrame, pl.DataFrame], ids=["pandas", "polars"])
def test_integers_that_float64_would_merge_are_categories(make_table):
    offsets = np.arange(30) % 3
    table = make_table({"code": 2**60 + offsets, "nanoseconds": 2**60 + 10**9 * offsets})
    encoder = TableEncoder.fit(table)
    assert [encoding.kind for encoding in encoder.encodings] == ["category", "number"]
    assert len(np.unique(encoder.encode(table)[0][:, 1:], axis=0)) == 3
