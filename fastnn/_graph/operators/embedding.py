"""Embedding lookup."""

from __future__ import annotations

from fastnn._graph.operators.base import Inputs, Operator, require, require_value
from fastnn._graph.values import Attributes, Value
from fastnn._ops.embedding_validation import IndexRangeError


class Embedding(Operator):
    """`table[indices]`. Float indices must be whole numbers."""

    name = "embedding"
    input_names = ("indices", "table")
    required_input_count = 2
    backward_reads = ("indices",)
    differentiable_inputs = sparse_gradients = ("table",)

    def infer_output(self, inputs: Inputs, attributes: Attributes) -> Value:
        indices = require_value("indices", inputs[0], ("index", "float"))
        table = require_value("table", inputs[1], batched=False)
        require(len(table.shape) == 2, f"table must be a matrix, got shape {table.shape}")
        return Value((*indices.shape, table.width), indices.batched)

    def get_max_sparse_rows(self, inputs: Inputs, attributes: Attributes) -> int:
        return require_value("indices", inputs[0], ("index", "float")).size

    def describe_failure(self, inputs: Inputs, attributes: Attributes, detail: int) -> Exception:
        row_count = require_value("table", inputs[1]).shape[0]
        if detail == -(2**63):
            return ValueError("an embedding's indices must be whole numbers, and not NaN")
        return IndexRangeError(
            f"index {detail} is out of range for an embedding of {row_count} rows"
        )
