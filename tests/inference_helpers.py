"""Small models for the tests of compile_model and export_onnx."""

import io
import warnings
from itertools import pairwise

import numpy as np
from helpers import draw_normal
from sklearn.exceptions import ConvergenceWarning

import fastnn
from fastnn._graph import Graph, ParameterSpec
from fastnn._inference.definition import ModelDefinition

X = draw_normal((200, 20)) * np.linspace(0.5, 4, 20) + np.linspace(-3, 3, 20)
TARGETS = {
    "multiclass": np.array(["ant", "bee", "émeu"])[X[:, 8:11].argmax(axis=1)],
    "binary": np.where(X[:, 10] > 0, 7, -2),
    "multilabel": (X[:, 9:12] > 0).astype(int),
    "regression": X[:, 0] - X[:, 1],
    "multioutput": X[:, :3] * 2,
}


class DenseModel:
    """A ReLU network with given weights, as a source for compile_model."""

    def __init__(self, *weights):
        self.weights = weights

    @classmethod
    def from_sizes(cls, *sizes):
        return cls(
            *(draw_normal((k, n), np.float32, k) * (2 / k) ** 0.5 for k, n in pairwise(sizes))
        )

    def compute_output(self, x):
        for index, weight in enumerate(self.weights):
            x = (np.maximum(x, 0) if index else np.asarray(x, float)) @ weight
        return x

    def get_model_definition(self):
        graph, arrays = Graph(), {}
        x = graph.add_input("x", self.weights[0].shape[:1])
        for index, weight in enumerate(self.weights):
            arrays[name := graph.add_parameter(f"w{index}", ParameterSpec(weight.shape))] = weight
            x = graph.add_node("linear", graph.add_node("activation", x) if index else x, name)
        graph.outputs = [x]
        return ModelDefinition(graph, arrays)


def fit_briefly(estimator, x, y):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        return estimator.fit(x, y)


def create_mlp(module, task, **options):
    is_regression = task in ("regression", "multioutput")
    mlp_class = module.MLPRegressor if is_regression else module.MLPClassifier
    return mlp_class(
        hidden_layer_sizes=(24, 18), max_iter=15, learning_rate_init=0.01, random_state=0, **options
    )


def assert_relatively_close(actual, expected, tolerance=1e-5):
    """Equal shapes, and errors below `tolerance` times the largest expected magnitude."""
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def assert_same_predictions(model, source, x, tolerance=1e-5):
    if hasattr(model, "predict_proba"):
        assert_relatively_close(model.predict_proba(x), source.predict_proba(x), tolerance)
    if model.classes is not None or hasattr(model, "predict_proba"):
        np.testing.assert_array_equal(model.predict(x), source.predict(x))
    else:
        assert_relatively_close(model.predict(x), source.predict(x), tolerance)


def compute_relative_error(actual, expected):
    return np.sqrt(np.mean((actual - expected) ** 2) / expected.var(axis=0).mean())


def reload_model(model):
    model.save(stream := io.BytesIO())
    return fastnn.CompiledModel.load(io.BytesIO(stream.getvalue()))


def export_to_bytes(source, **options):
    fastnn.export_onnx(source, stream := io.BytesIO(), **options)
    return stream.getvalue()


def run_onnx_runtime(content, *inputs):
    """Returns the outputs by name, after ONNX's own check of the model."""
    import onnx
    import onnxruntime

    onnx.checker.check_model(content, full_check=True)
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    feeds = {value.name: array for value, array in zip(session.get_inputs(), inputs, strict=True)}
    names = [value.name for value in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))
