"""Measures the error of a reduced precision, and keeps in float32 the layers that cause it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from fastnn._inference.definition import ModelDefinition
from fastnn._inference.head import compute_predictions
from fastnn._inference.quantization import (
    Precision,
    QuantizedModel,
    find_reducible_layers,
    quantize_model,
)
from fastnn._types import FLOAT64, Array


@dataclass(frozen=True)
class LayerCalibration:
    """One linear layer of a calibration report.

    Attributes
    ----------
    inputs, outputs : int
        The layer's size.
    precision : str
        The precision that the layer runs in.
    relative_error : float
        The model's relative error with only this layer in the reduced precision.
    """

    inputs: int
    outputs: int
    precision: str
    relative_error: float


@dataclass(frozen=True)
class CalibrationReport:
    """A compiled model's error against float32, on the calibration data.

    Attributes
    ----------
    relative_error : float
        The root mean square error of the output, over the output's standard deviation across rows.
    max_error : float
        The largest absolute error of an output element.
    label_agreement : float or None
        For a classifier, the fraction of predicted labels that equal float32's.
    layers : tuple of LayerCalibration
        The layers that are large enough for a reduced precision, in execution order.
    """

    relative_error: float
    max_error: float
    label_agreement: float | None
    layers: tuple[LayerCalibration, ...]


def _compute_relative_error(actual: Array, expected: Array, is_per_column: bool) -> float:
    """Regression outputs have units of their own, so there the worst column counts."""
    errors = np.square(actual - expected).mean(axis=0)
    # With constant outputs, or a single row, their magnitude stands in for their spread.
    variances = np.where(np.ptp(expected, axis=0) > 0, expected.var(axis=0), expected[0] ** 2)
    if not is_per_column:
        errors, variances = errors.sum(keepdims=True), variances.sum(keepdims=True)
    return math.sqrt((errors / np.maximum(variances, np.finfo(np.float32).tiny ** 2)).max())


def calibrate_model(
    definition: ModelDefinition,
    precision: Precision,
    compute_outputs: Callable[[QuantizedModel], list[Array]],
    max_relative_error: float,
) -> tuple[QuantizedModel, CalibrationReport]:
    """`compute_outputs` runs a model on the calibration data."""
    head, values = definition.head, definition.graph.values
    layers = find_reducible_layers(definition) if precision in ("bf16", "int8") else []

    def run_model(names: Collection[str]) -> tuple[QuantizedModel, Array, Array]:
        model = quantize_model(definition, precision, names)
        outputs = compute_outputs(model)
        if not len(outputs[0]):
            raise ValueError("calibration_data must have at least one row")
        columns = [output.reshape(len(output), -1) for output in outputs]
        return model, outputs[0], np.concatenate(columns, axis=1, dtype=FLOAT64)

    def measure_error(matrix: Array) -> float:
        return _compute_relative_error(matrix, expected, head.task == "regression")

    _, expected_output, expected = run_model(())
    errors = {node.output: measure_error(run_model({node.output})[2]) for node in layers}
    names = sorted(errors, key=errors.__getitem__)
    while True:
        model, output, actual = run_model(set(names))
        if measure_error(actual) <= max_relative_error or not names:
            break
        names.pop()

    agreement = None
    if head.task not in ("raw", "regression"):
        is_equal = compute_predictions(head, output) == compute_predictions(head, expected_output)
        agreement = float(is_equal.mean())
    reports = tuple(
        LayerCalibration(
            values[node.sources[0]].width,
            values[node.output].width,
            precision if node.output in names else "float32",
            errors[node.output],
        )
        for node in layers
    )
    max_error = float(np.abs(actual - expected).max())
    return model, CalibrationReport(measure_error(actual), max_error, agreement, reports)
