"""Runs a model on input in any supported form, a bounded chunk of rows at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from fastnn._data.tables import (
    ColumnSchema,
    convert_numeric,
    describe_column,
    format_names,
    is_out_of_core,
)
from fastnn._graph import Predictor, Value
from fastnn._graph.execution import get_array_dtype
from fastnn._inference.quantization import QuantizedModel, create_predictor
from fastnn._ops.sparse import SparseMatrix, copy_csr_arrays, is_sparse, validate_sparse
from fastnn._types import Array

if TYPE_CHECKING:
    from fastnn._graph.training import CsrArrays

MAX_CHUNK_SIZE = 2**22  # input elements that are converted at a time
# An array, a SciPy CSR matrix, or an array on disk: each has a shape, and slices of rows.
Rows: TypeAlias = SparseMatrix


class ModelRunner:
    def __init__(self, model: QuantizedModel) -> None:
        self.model, self.definition = model, model.definition
        self.predictor = create_predictor(model)
        graph = model.definition.graph
        self.inputs = [graph.values[name] for name in graph.inputs]
        self.dtypes = [get_array_dtype(value, model.dtype) for value in self.inputs]
        self.names = graph.inputs if len(graph.inputs) > 1 else ["x"]
        input_size = sum(value.size for value in self.inputs)
        self.chunk_rows = max(1, min(self.predictor.max_call_rows, MAX_CHUNK_SIZE // input_size))

    @cached_property
    def sparse_predictor(self) -> Predictor | None:
        """None unless only linear layers read the input."""
        try:
            return create_predictor(self.model, sparse_input=True)
        except ValueError:
            return None

    def run_model(
        self, arguments: Sequence[object], finish: Callable[[Array], Array] | None = None
    ) -> list[Array]:
        """Return the outputs. `finish` maps each chunk of the first, so only its result grows."""
        sources = self._convert_arguments(arguments)
        row_count, chunk_rows, predictor = sources[0].shape[0], self.chunk_rows, self.predictor
        if len(sources) == 1 and is_sparse(sources[0]) and self.sparse_predictor:
            predictor = self.sparse_predictor
            chunk_rows = predictor.max_call_rows
        results: list[Array] = []
        for start in range(0, max(row_count, 1), chunk_rows):
            rows = slice(start, start + chunk_rows)
            chunks = sources if row_count <= chunk_rows else [source[rows] for source in sources]
            outputs = self._run_chunk(predictor, chunks, start)
            if finish:
                outputs[0] = finish(outputs[0])
            if row_count <= chunk_rows:
                return outputs
            results = results or [np.empty((row_count, *y.shape[1:]), y.dtype) for y in outputs]
            for result, output in zip(results, outputs, strict=True):
                result[rows] = output
        return results

    def _convert_arguments(self, arguments: Sequence[object]) -> list[Rows]:
        encoder = self.definition.encoder
        expected_count = len(self.inputs) if encoder is None else 1
        if len(arguments) != expected_count:
            raise TypeError(f"the model takes {expected_count} inputs, got {len(arguments)}")
        if encoder is not None:
            return list(encoder.encode(arguments[0]))
        sources = list(map(self._convert_argument, self.names, arguments, self.inputs))
        if len(sources) > 1 and len(counts := {source.shape[0] for source in sources}) > 1:
            raise ValueError(f"the inputs must have equal row counts, got {sorted(counts)}")
        return sources

    def _convert_argument(self, name: str, argument: object, value: Value) -> Rows:
        schema = self.definition.schema
        rows: Rows = argument
        if schema is not None and isinstance(rows, (Mapping, list)):
            rows = _read_records(name, rows, schema)
        if type(rows) is not np.ndarray and is_sparse(rows):
            rows = validate_sparse(name, rows)
        elif type(rows) is np.ndarray or not is_out_of_core(rows):
            rows = convert_numeric(name, rows, schema)
        shape = rows.shape
        is_flattened = len(value.shape) == 1 < len(shape) and math.prod(shape[1:]) == value.size
        if not (shape and (shape[1:] == value.shape or is_flattened)):
            expected = ", ".join(map(str, ("rows", *value.shape)))
            raise ValueError(f"{name} must have shape ({expected}), got {shape}")
        return rows

    def _run_chunk(self, predictor: Predictor, chunks: Sequence[Rows], start: int) -> list[Array]:
        inputs: list[Array | CsrArrays] = []
        for name, chunk, dtype in zip(self.names, chunks, self.dtypes, strict=True):
            if predictor is not self.predictor:
                with np.errstate(over="ignore"):
                    values, indices, indptr = copy_csr_arrays(chunk, dtype)
                inputs.append((values, indices, indptr))
            else:
                inputs.append(
                    _cast_array(name, chunk.toarray() if is_sparse(chunk) else chunk, dtype)
                )
        try:
            return predictor.predict(*inputs)
        except FloatingPointError:
            for name, chunk in zip(self.names, chunks, strict=True):
                self._check_finite(name, chunk, start)
            raise FloatingPointError(
                f"an output is not finite in {self.model.dtype}: the input is far outside the "
                "range that the model was trained on"
            ) from None

    def _check_finite(self, name: str, chunk: Rows, first_row: int) -> None:
        if is_sparse(chunk):
            entries = chunk.tocoo()
            is_invalid = ~np.isfinite(entries.data)
            rows, columns, values = (
                a[is_invalid] for a in (entries.row, entries.col, entries.data)
            )
        else:
            matrix = np.asarray(chunk).reshape(chunk.shape[0], -1)
            rows, columns = np.nonzero(~np.isfinite(matrix))
            values = matrix[rows, columns]
        if len(rows):
            column = describe_column(self.definition.schema, int(columns[0]))
            raise ValueError(
                f"{name} must be finite, got {values[0]} in row {first_row + rows[0]}, {column}"
            ) from None


def _read_records(name: str, records: Mapping[Any, Any] | list[Any], schema: ColumnSchema) -> Rows:
    """Convert a mapping by column name, or a list of them, to rows. Other lists are unchanged."""
    if isinstance(records, list):
        if not (records and all(isinstance(record, Mapping) for record in records)):
            return records
        return np.concatenate([_read_records(name, record, schema) for record in records])
    if missing := [column for column in schema.names if column not in records]:
        raise ValueError(f"{name} lacks the columns {format_names(missing)}")
    return np.atleast_2d(np.array([records[column] for column in schema.names], object).T)


def _cast_array(name: str, chunk: Rows, dtype: np.dtype) -> Array:
    array = np.asarray(chunk)
    if array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned:
        return array
    with np.errstate(over="ignore", invalid="ignore"):
        converted = array.astype(dtype, order="C")
    if dtype.kind == "i" and array.dtype.kind != "i" and not np.array_equal(converted, array):
        raise ValueError(f"{name} must hold integer indices, got {array[converted != array][0]}")
    return converted
