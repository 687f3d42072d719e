"""`compile_model`, and the `CompiledModel` that it returns."""

from __future__ import annotations

import copy
import io
from collections.abc import Callable
from functools import partial
from typing import NoReturn, Self

import numpy as np

from fastnn._data.tables import convert_numeric
from fastnn._inference.calibration import CalibrationReport, calibrate_model
from fastnn._inference.definition import ModelDefinition, OutputHead
from fastnn._inference.files import FILE_KIND, restore_model, save_model
from fastnn._inference.head import (
    compute_predictions,
    compute_probabilities,
    compute_scores,
    has_probabilities,
    split_outputs,
)
from fastnn._inference.optimization import optimize_definition
from fastnn._inference.quantization import (
    PRECISIONS,
    Precision,
    QuantizedModel,
    find_reducible_layers,
    quantize_model,
)
from fastnn._inference.runner import ModelRunner
from fastnn._inference.sources import is_torch_module, load_definition
from fastnn._io.container import FileLike, read_model_file
from fastnn._ops.scalars import validate_choice, validate_float
from fastnn._types import FLOAT32, FLOAT64, Array


def as_arguments(data: object) -> tuple[object, ...]:
    """A tuple holds one array per input of the model."""
    return data if isinstance(data, tuple) else (data,)


def load_source(source: object, example_input: object) -> ModelDefinition:
    has_example = example_input is not None and is_torch_module(source)
    examples = as_arguments(example_input) if has_example else ()
    return load_definition(source, [convert_numeric("example_input", x) for x in examples])


def compile_model(
    source: object,
    *,
    precision: Precision = "float32",
    calibration_data: object = None,
    max_relative_error: float = 0.03,
    example_input: object = None,
) -> CompiledModel:
    """Compile a trained dense network for fast prediction.

    Parameters
    ----------
    source : model, path or binary file object
        A `Network`; an estimator of `fastnn.sklearn`, or scikit-learn's `MLPClassifier` or
        `MLPRegressor`, alone or in a pipeline behind scalers and PCA; a PyTorch module in
        evaluation mode; or an ONNX model as a path, a binary file object or a `ModelProto`.
    precision : {"float32", "float64", "bf16", "int8"}
        "bf16" and "int8" apply to linear layers with at least 16 inputs and 16 outputs. Everything
        else then runs in float32.
    calibration_data : array, table or tuple of arrays, optional
        Typical input rows. The error against float32 is measured on them and reported as
        `calibration`, and layers stay in float32 until it is at most `max_relative_error`.
    max_relative_error : float
        The limit of the output's root mean square error, over its standard deviation.
    example_input : array or tuple of arrays, optional
        A batch that gives a PyTorch module's input shapes and types, where its first layer does
        not. The default is `calibration_data`.

    Returns
    -------
    CompiledModel
        It shares no memory with `source`.

    Raises
    ------
    TypeError
        If `source` is not one of these kinds.
    ValueError
        If `source` is not fitted, is malformed, or contains an unsupported step, operator or
        attribute, which the message names.

    Examples
    --------
    >>> model = fastnn.compile_model("model.onnx", precision="int8", calibration_data=x[:1000])
    >>> scores = model(x)
    """
    validate_choice("precision", precision, PRECISIONS)
    max_relative_error = validate_float("max_relative_error", max_relative_error)
    definition = optimize_definition(
        load_source(source, calibration_data if example_input is None else example_input),
        FLOAT64 if precision == "float64" else FLOAT32,
        # A scaler in front of an int8 layer gives its inputs the common range that they need.
        folds_into_consumers=precision in ("float32", "float64"),
    )
    if calibration_data is not None:
        arguments = as_arguments(calibration_data)
        return CompiledModel(
            *calibrate_model(
                definition,
                precision,
                lambda model: ModelRunner(model).run_model(arguments),
                max_relative_error,
            )
        )
    layers = find_reducible_layers(definition) if precision in ("bf16", "int8") else []
    return CompiledModel(quantize_model(definition, precision, {node.output for node in layers}))


class CompiledModel:
    """A trained model, prepared for prediction. It is immutable, and threads may share it.

    Create one with `compile_model` or `CompiledModel.load`, which prepare the constructor's
    arguments. It can be pickled.

    Its methods take `x` of shape (rows, features): an array of any real dtype and layout, a SciPy
    sparse matrix, or a pandas, polars or pyarrow table. If the source was fitted on a table,
    columns are matched by name, a dict is one row, and a list of dicts several. Several inputs
    are separate arguments.

    Parameters
    ----------
    model : QuantizedModel
        The optimized graph, with its weights in their final precision.
    calibration : CalibrationReport, optional
        The value of the `calibration` attribute.

    Raises
    ------
    ValueError
        If the graph has an operator that prediction does not support.
    """

    __slots__ = ("_calibration", "_head", "_runner", "_try_predict", "_try_scores")
    _calibration: CalibrationReport | None
    _head: OutputHead
    _runner: ModelRunner
    _try_predict: Callable[[object], Array | None]
    _try_scores: Callable[[object], Array | None]

    def __init__(self, model: QuantizedModel, calibration: CalibrationReport | None = None) -> None:
        runner, head = ModelRunner(model), model.definition.head
        takes_arrays = model.definition.encoder is None
        outputs_scores = takes_arrays and head.tree is None and head.output_shape is None
        for name, value in (
            ("_calibration", calibration),
            ("_head", head),
            ("_runner", runner),
            ("_try_predict", runner.predictor.try_predict if takes_arrays else _return_none),
            ("_try_scores", runner.predictor.try_predict if outputs_scores else _return_none),
        ):
            object.__setattr__(self, name, value)

    def __call__(self, x: object, /, *other_inputs: object) -> Array | tuple[Array, ...]:
        """Compute the source's raw output.

        Parameters
        ----------
        x, *other_inputs : array or table of shape (rows, features)

        Returns
        -------
        ndarray of shape (rows, outputs), or a tuple of them if the source has several outputs
            A network's or an estimator's scores before any softmax, a PyTorch module's result, or
            an ONNX model's float output.

        Raises
        ------
        ValueError
            If an input has the wrong shape or columns, or holds NaN or infinity.
        FloatingPointError
            If an output is not finite.
        """
        if not other_inputs and (output := self._try_scores(x)) is not None:
            return output
        first, *others = self._runner.run_model((x, *other_inputs))
        return (first, *others) if others else compute_scores(self._head, first)

    @property
    def predict(self) -> Callable[..., Array]:
        """`predict(x)` returns the source's predictions: class labels, or regression values.

        The result has shape (rows,), or (rows, outputs) for several labels or values per row. The
        attribute exists only if the source is a classifier or a regressor.
        """
        if self._head.task == "raw":
            raise AttributeError("the source has no predict; call the model for its raw output")
        return self._predict

    @property
    def predict_proba(self) -> Callable[..., Array | list[Array]]:
        """`predict_proba(x)` returns probabilities of shape (rows, classes), ordered as `classes`.

        Several multiclass outputs give a list of them. The attribute exists only if the source has
        probabilities.
        """
        if not has_probabilities(self._head):
            raise AttributeError("the source has no predict_proba; call the model for its output")
        return self._predict_proba

    def _predict(self, x: object, /, *other_inputs: object) -> Array:
        return self._apply_head(compute_predictions, x, other_inputs)

    def _predict_proba(self, x: object, /, *other_inputs: object) -> Array | list[Array]:
        result = self._apply_head(compute_probabilities, x, other_inputs)
        return split_outputs(self._head, result) if self._head.output_classes else result

    def _apply_head(
        self, finish: Callable[[OutputHead, Array], Array], x: object, others: tuple[object, ...]
    ) -> Array:
        if not others and (output := self._try_predict(x)) is not None:
            return finish(self._head, output)
        return self._runner.run_model((x, *others), partial(finish, self._head))[0]

    @property
    def precision(self) -> Precision:
        """The `precision` that the model was compiled with."""
        return self._runner.model.precision

    @property
    def classes(self) -> Array | list[Array] | None:
        """A copy of a classifier's labels, of shape (classes,). None for other models.

        Several multiclass outputs give a list of them.
        """
        if self._head.output_classes:
            return list(map(np.copy, self._head.output_classes))
        return None if self._head.classes is None else np.copy(self._head.classes)

    @property
    def calibration(self) -> CalibrationReport | None:
        """The error against float32 and each layer's precision, if calibration data were given.

        Its attributes are `relative_error`, `max_error`, `label_agreement` and `layers`.
        """
        return self._calibration

    def get_model_definition(self) -> ModelDefinition:
        """Return a copy of the graph and its weights, in floating point, for `export_onnx`."""
        return copy.deepcopy(self._runner.model.dequantize())

    def save(self, file: FileLike) -> None:
        """Write the model to a file that opens on any CPU, with only fastnn installed.

        Parameters
        ----------
        file : path or binary file object
            A path is replaced atomically.

        Raises
        ------
        OSError
            If the file cannot be written. An existing file is then unchanged.
        """
        save_model(file, self._runner.model, self._calibration)

    @classmethod
    def load(cls, file: FileLike) -> Self:
        """Read a model that `save` wrote. No code from the file is run.

        Parameters
        ----------
        file : path or binary file object

        Returns
        -------
        CompiledModel

        Raises
        ------
        ValueError
            If the file is not a compiled model, is corrupt, or exceeds a size limit.
        """
        return read_model_file(file, FILE_KIND, lambda content: cls(*restore_model(content)))

    def __reduce__(self) -> tuple[Callable[[bytes], CompiledModel], tuple[bytes]]:
        self.save(stream := io.BytesIO())
        return _load_bytes, (stream.getvalue(),)

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError(f"a CompiledModel is immutable: cannot change {name!r}")

    __delattr__ = __setattr__

    def __repr__(self) -> str:
        graph = self._runner.definition.graph
        count = sum(graph.values[name].size for name in graph.parameters)
        return f"<CompiledModel: {self._head.task}, {count:,} parameters, {self.precision}>"


def _return_none(x: object) -> None:
    return None


def _load_bytes(content: bytes) -> CompiledModel:
    return CompiledModel.load(io.BytesIO(content))
