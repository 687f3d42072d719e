"""Writes a table encoder as ONNX nodes, so that a file takes raw columns."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from fastnn._data.cells import get_category_key, get_numeric_value
from fastnn._data.encoder import TableEncoder
from fastnn._data.encodings import MISSING_VALUE_KEYS, CategoryEncoding, NumberFeature
from fastnn._graph.operators.base import require
from fastnn._io.onnx.writer import INT64, ML_DOMAIN, OnnxValue, OnnxWriter
from fastnn._types import FLOAT32, FLOAT64, DType

Key = TypeVar("Key", int, float, str)

TEXT = np.dtype(object)
STRING_OPSET = 20  # has StringSplit and StringConcat
PADDING_WORD = "\x1b"


def describe_columns(encoder: TableEncoder, number_dtype: DType) -> list[OnnxValue]:
    """One input per column that the model reads, or one matrix if it was fitted on numbers only."""
    is_text = [isinstance(column.encoding, CategoryEncoding) for column in encoder.columns]
    if not encoder.columns or (encoder.schema is None and not any(is_text)):
        return [OnnxValue("x", number_dtype, (len(encoder.encodings),))]
    inputs = []
    for column in encoder.columns:
        dtype = TEXT
        if not isinstance(column.encoding, CategoryEncoding):
            dtype = number_dtype if column.encoding.kind == "number" else FLOAT64
        name = str(column.name) if encoder.schema else ""
        inputs.append(OnnxValue(name or f"x_{column.source_index}", dtype, (1,)))
    return inputs


def split_columns(writer: OnnxWriter, inputs: Sequence[OnnxValue]) -> list[OnnxValue]:
    return [
        value
        if value.shape == (1,)
        else OnnxValue(
            writer.add("Slice", value.name, [index], [index + 1], [1]), value.dtype, (1,)
        )
        for value in inputs
        for index in range(value.shape[0])
    ]


def write_encoder(
    writer: OnnxWriter, encoder: TableEncoder, inputs: Sequence[OnnxValue]
) -> list[OnnxValue]:
    """Return the graph's inputs, from all fitted columns or from those that the model reads."""
    sources = columns = split_columns(writer, inputs)
    if len(columns) == len(encoder.encodings):
        sources = [columns[column.source_index] for column in encoder.columns]
    require(len(sources) == len(encoder.columns), f"expected {len(encoder.encodings)} columns")
    features: dict[int, str] = {}  # by first position
    categories = []
    for (_, name, encoding, positions, index_offset), source in zip(
        encoder.columns, sources, strict=True
    ):
        if isinstance(encoding, CategoryEncoding):
            write_lookup = _write_text_lookup if source.dtype == TEXT else _write_number_lookup
            index = write_lookup(writer, encoding, source.name)
            if encoding.is_one_hot:
                is_level = writer.add("Equal", index, list(range(len(positions))))
                features[positions[0]] = writer.add_cast(is_level, FLOAT32)
            else:
                categories.append(writer.add("Add", index, [index_offset]))
            continue
        require(source.dtype != TEXT, f"the column {name!r:.80} must be given as numbers")
        value = writer.add_cast(source.name, FLOAT64)
        for position, feature in zip(positions, encoding.features, strict=False):
            features[position] = _write_interpolation(writer, feature, value)
        if encoding.has_missing_flag:
            features[positions[-1]] = writer.add_cast(writer.add("IsNaN", value), FLOAT32)
    if not features:
        features[0] = writer.add("ConstantOfShape", writer.add("Shape", columns[0].name))
    matrix = writer.add("Concat", *map(features.__getitem__, sorted(features)), axis=1)
    outputs = [OnnxValue(matrix, FLOAT32, (encoder.feature_count,))]
    if categories:
        outputs.append(
            OnnxValue(writer.add("Concat", *categories, axis=1), INT64, (len(categories),))
        )
    return outputs


def _write_interpolation(writer: OnnxWriter, feature: NumberFeature, value: str) -> str:
    add, knots = writer.add, np.array(feature.knots)
    if feature.period:
        period = np.array(feature.period, FLOAT64)
        value = add("Mod", add("Add", add("Mod", value, period, fmod=1), period), period, fmod=1)
    fractions = writer.add_cast(add("Div", add("Sub", value, knots[:-1]), np.diff(knots)), FLOAT32)
    steps = np.diff(feature.outputs).astype(FLOAT32)[:, None]
    mapped = add("Add", add("MatMul", add("Clip", fractions, 0.0, 1.0), steps), feature.outputs[0])
    return add("Where", add("IsNaN", value), 0.0, mapped)


def _add_lookup(
    writer: OnnxWriter, keys: str, key_type: str, indices: Mapping[Key, int], default: int
) -> str:
    attributes = {f"keys_{key_type}": list(indices), "values_int64s": list(indices.values())}
    return writer.add(
        f"{ML_DOMAIN}.LabelEncoder", keys, output=None, default_int64=default, **attributes
    )


def _write_number_lookup(writer: OnnxWriter, encoding: CategoryEncoding, source: str) -> str:
    """Whole numbers are matched as int64, and the others as float32."""
    add, value, unknown = writer.add, writer.add_cast(source, FLOAT64), len(encoding.levels)
    numbers = [number for number in map(get_numeric_value, encoding.levels) if number is not None]
    integers = {int(n): encoding.find_index(n) for n in [0.0, *numbers] if n.is_integer()}
    floats = {float(np.float32(n)): encoding.find_index(n) for n in [0.0, *numbers]}
    truncated = writer.add_cast(value, INT64)
    index = add(
        "Where",
        add("Equal", writer.add_cast(truncated, FLOAT64), value),
        _add_lookup(writer, truncated, "int64s", integers, unknown),
        _add_lookup(writer, writer.add_cast(value, FLOAT32), "floats", floats, unknown),
    )
    return add("Where", add("IsNaN", value), [encoding.find_index(None)], index)


def _iterate_spellings(level: str) -> Iterator[str]:
    """The spellings that the file's ASCII case conversion does not reduce to `level`."""
    yield level
    if (number := get_numeric_value(level)) is not None:
        yield from (str(number), str(number).removesuffix(".0"))
    unfolded = {level, level.replace("ss", "\u00df"), level.upper().lower()}
    unfolded |= {level.replace("ss", "\u00df", 1), "\u00df".join(level.rsplit("ss", 1))}
    for text in sorted(unfolded):
        for cased in (text, text.upper(), text.title(), text.capitalize()):
            yield from (cased, unicodedata.normalize("NFD", cased))


def _write_text_lookup(writer: OnnxWriter, encoding: CategoryEncoding, source: str) -> str:
    """ONNX cannot strip spaces, so the text is split into words, padded, and joined again."""
    add, unknown = writer.add, len(encoding.levels)
    require(writer.opset >= STRING_OPSET, f"text columns need opset {STRING_OPSET}")
    word_count = 1 + max(len(level.split(" ")) for level in encoding.levels)

    def add_word_lookup(text: str, indices: Mapping[str, int]) -> str:
        words = add("StringSplit", text, maxsplit=word_count)
        writer.nodes[-1].output.append(writer.create_name("word_count"))
        key, space = add("Slice", words, [0], [1], [1]), np.array([" "], object)
        for index in range(1, word_count):
            word = add("Slice", words, [index], [index + 1], [1])
            key = add("StringConcat", add("StringConcat", key, space), word)
        padded = {_pad_words(spelling, word_count): index for spelling, index in indices.items()}
        return _add_lookup(writer, key, "strings", padded, unknown)

    exact = {
        level: i for i, level in enumerate(encoding.levels) if level != get_category_key(level)
    }
    keys = [level for level in encoding.levels if level not in exact]
    spellings = [text for key in keys for text in _iterate_spellings(key)]
    # Where two spellings have the same words, the later wins.
    indices = {
        _pad_words(text.encode().lower().decode(), word_count): encoding.find_index(
            get_category_key(text)
        )
        for text in (*sorted(MISSING_VALUE_KEYS), *spellings, *keys)
    }
    padding = np.array([f" {PADDING_WORD}" * word_count], object)
    text = add("StringConcat", add("Reshape", source, [-1]), padding)
    lowered = add("StringNormalizer", text, case_change_action="LOWER", locale="C")
    index = add_word_lookup(lowered, indices)
    if not exact:
        return index
    exact_index = add_word_lookup(text, exact)
    return add("Where", add("Equal", exact_index, [unknown]), index, exact_index)


def _pad_words(text: str, word_count: int) -> str:
    return " ".join([*filter(None, text.split(" ")), *[PADDING_WORD] * word_count][:word_count])
