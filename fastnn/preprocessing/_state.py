"""A fitted step as JSON and arrays, for model files.

    {"kind": "PCA", "params": {...}, "shape": [28, 28], "names": null, "samples": 60000}

`shape` is one sample's, `names` are a table's columns, and `samples` is the total weight. All
arrays are float64, and `ARRAY_NAMES` lists them. A step computes
((x - mean) - mean_residue) @ components.T / scale, with those that it has.

A resumable step also has "progress" (the row count, and PCA's dtypes) and the array "moments". A
resumable PCA has "scatter", the matrix or its factor, in place of the arrays that follow from it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from math import inf, prod
from typing import Any

import numpy as np

from fastnn._data.tables import ColumnSchema
from fastnn._io.tensor_stream import validate_shape
from fastnn._ops.scalars import validate_choice, validate_integer
from fastnn._types import FLOAT64, Array, Shape
from fastnn.preprocessing._maps import Projection, Rescaling
from fastnn.preprocessing._moments import Moments
from fastnn.preprocessing._pca import PCA, make_deferred_state
from fastnn.preprocessing._samples import Layout
from fastnn.preprocessing._scalers import Center, MaxAbs, Standardize, get_pooled_axes
from fastnn.preprocessing._scatter import Scatter
from fastnn.preprocessing._step import FittedState, Params, Step

ARRAY_NAMES: dict[type[Step], tuple[str, ...]] = {
    Center: ("mean", "mean_residue"),
    Standardize: ("mean", "mean_residue", "scale"),
    MaxAbs: ("scale",),
    PCA: ("mean", "mean_residue", "components", "variance", "variance_ratio", "scale"),
}
STEP_TYPES = {step_type.__name__: step_type for step_type in ARRAY_NAMES}


def dump_step(step: Step, resumable: bool = False) -> tuple[dict[str, Any], dict[str, Array]]:
    """Convert a fitted step to data that a model file can hold.

    Parameters
    ----------
    step : Center, Standardize, MaxAbs or PCA
    resumable : bool, default False
        Include the running statistics that `partial_fit` needs, if the step has them.

    Returns
    -------
    description : dict
        JSON-serializable.
    arrays : dict of ndarray
        Copies of the fitted arrays, in float64 and in their own shapes.

    Raises
    ------
    TypeError
        If `step` is of another class, or of a subclass.
    NotFittedError
        Before a fit.
    """
    if type(step) not in ARRAY_NAMES:
        raise TypeError(f"only {', '.join(STEP_TYPES)} can be saved, got {type(step).__name__}")
    state = step._get_state()
    schema, moments, scatter = state.layout.schema, state.moments, state.scatter
    description: dict[str, Any] = {
        "kind": type(step).__name__,
        "params": dict(state.params),
        "shape": list(state.layout.shape),
        "names": schema.to_json() if schema else None,
        "samples": step.n_samples_seen_,
    }
    arrays = {} if resumable and scatter else dict(state.get_map().arrays)
    if resumable and moments:
        dtypes = [scatter.data_dtype.name, scatter.sum_dtype.name] if scatter else []
        description["progress"] = [moments.row_count, *dtypes]
        arrays["moments"] = np.array(moments[2:])
    if resumable and scatter:
        matrix = scatter.matrix
        arrays["scatter"] = (
            scatter.compute_canonical_factor() if matrix is None else np.tril(matrix)
        )
    return description, {name: array.copy() for name, array in arrays.items()}


def restore_step(description: Any, arrays: Mapping[str, Array]) -> Step:
    """Rebuild a step from the results of `dump_step`.

    Parameters
    ----------
    description : dict
    arrays : mapping of str to ndarray
        With the names and shapes that `dump_step` gave them. They are copied.

    Returns
    -------
    Center, Standardize, MaxAbs or PCA

    Raises
    ------
    ValueError
        If `description` or `arrays` is malformed, or they are inconsistent.
    """
    try:
        return _restore_step(description, arrays)
    except (TypeError, ValueError) as error:
        raise ValueError(f"the saved preprocessing step is invalid: {error!s:.300}") from None


def _restore_step(description: Any, arrays: Mapping[str, Array]) -> Step:
    is_resumable = isinstance(description, Mapping) and "progress" in description
    keys = ["kind", "params", "shape", "names", "samples", *["progress"] * is_resumable]
    _check_keys("the description", description, keys)
    step_type = STEP_TYPES[validate_choice("kind", description["kind"], STEP_TYPES)]
    weight = description["samples"]
    if type(weight) not in (int, float) or not 0 < weight < inf:
        raise ValueError("samples must be a positive number")
    layout = _restore_layout(description["shape"], description["names"])
    _check_keys("params", description["params"], step_type._parameter_names)
    step = step_type(**description["params"])
    params = step._validate_params(layout.shape)

    shapes, feature_count = _get_shapes(step_type, layout.shape, params, arrays), prod(layout.shape)
    if is_resumable:
        row_count, *dtype_names = description["progress"]
        row_count = validate_integer("the row count", row_count, 1)
        is_wide = row_count < feature_count
        if step_type is PCA:
            shapes = {"scatter": (row_count - 1 if is_wide else feature_count, feature_count)}
        shapes["moments"] = (4, feature_count)
    arrays = _copy_arrays(arrays, shapes)
    moments = Moments(row_count, weight, *arrays.pop("moments")) if is_resumable else None
    if moments and step_type is PCA:
        data_dtype, sum_dtype = (
            np.dtype(validate_choice("dtype", name, ("float32", "float64"))) for name in dtype_names
        )
        matrix, blocks = (None, (arrays["scatter"],)) if is_wide else (arrays["scatter"], ())
        scatter = Scatter(matrix, blocks, data_dtype, sum_dtype)
        step._state = make_deferred_state(layout, params, moments, scatter)
    else:
        fitted = (Projection if step_type is PCA else Rescaling)(layout.shape, arrays)
        step._state = FittedState(layout, params, weight, fitted, moments)
    return step


def _restore_layout(shape: object, names: object) -> Layout:
    layout = Layout(
        validate_shape("shape", shape), None if names is None else ColumnSchema.from_json(names)
    )
    if not layout.shape or (layout.schema and (len(layout.schema.names),) != layout.shape):
        raise ValueError("shape must have an axis, and names one element per feature")
    return layout


def _get_shapes(
    step_type: type[Step], shape: Shape, params: Params, arrays: Mapping[str, Array]
) -> dict[str, Shape]:
    if step_type is not PCA:
        axes = get_pooled_axes(shape, params)
        pooled = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
        return dict.fromkeys(ARRAY_NAMES[step_type], pooled)
    count = params["n_components"]
    if not isinstance(count, int):
        count = min(max(np.size(arrays.get("scale", 0)), 1), prod(shape))
    others = {"mean": shape, "mean_residue": shape, "components": (count, prod(shape))}
    return dict.fromkeys(ARRAY_NAMES[PCA], (count,)) | others


def _copy_arrays(arrays: Mapping[str, Array], shapes: dict[str, Shape]) -> dict[str, Array]:
    _check_keys("arrays", arrays, shapes)
    for name, shape in shapes.items():
        array = arrays[name]
        if not (isinstance(array, np.ndarray) and (array.dtype, array.shape) == (FLOAT64, shape)):
            raise ValueError(f"{name} must be a float64 array of shape {shape}")
        if not np.isfinite(array).all() or (name == "scale" and array.min() <= 0):
            raise ValueError(f"{name} must be finite, and a scale must be positive")
    return {name: np.array(arrays[name], order="C") for name in shapes}


def _check_keys(name: str, mapping: object, keys: Iterable[str]) -> None:
    if not (isinstance(mapping, Mapping) and mapping.keys() == set(keys)):
        raise ValueError(f"{name} must have exactly the keys {list(keys)}")
