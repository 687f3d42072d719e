"""compile_model's sources in scikit-learn, its inputs, and its reduced precisions."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from helpers import assert_same, draw_normal
from inference_helpers import (
    TARGETS,
    DenseModel,
    X,
    assert_relatively_close,
    assert_same_predictions,
    compute_relative_error,
    create_mlp,
    fit_briefly,
    reload_model,
)
from sklearn import decomposition, neural_network, preprocessing
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import fastnn
from fastnn._inference.quantization import round_to_bf16

PRECISIONS = ["float64", "float32", "bf16", "int8"]
STEPS = {
    "standard": lambda: [preprocessing.StandardScaler()],
    "standard without mean": lambda: [preprocessing.StandardScaler(with_mean=False)],
    "standard without std": lambda: [preprocessing.StandardScaler(with_std=False)],
    "min max": lambda: [preprocessing.MinMaxScaler((-1, 2))],
    "min max clip": lambda: [preprocessing.MinMaxScaler(clip=True)],
    "max abs": lambda: [preprocessing.MaxAbsScaler(), "passthrough"],
    "robust": lambda: [preprocessing.RobustScaler(with_centering=False)],
    "whiten": lambda: [preprocessing.StandardScaler(), decomposition.PCA(18, whiten=True)],
    "narrow pca": lambda: [decomposition.PCA(3), preprocessing.MinMaxScaler()],
    "nested": lambda: [
        make_pipeline(decomposition.TruncatedSVD(9), decomposition.IncrementalPCA())
    ],
    "fastnn": lambda: [fastnn.preprocessing.Standardize(), fastnn.preprocessing.PCA(12)],
}


def count_nodes(model):
    return len(model.get_model_definition().graph.nodes)


@pytest.mark.parametrize("task", TARGETS)
@pytest.mark.parametrize("activation", ["relu", "tanh", "logistic", "identity"])
def test_mlp_predictions_are_preserved(task, activation):
    mlp = fit_briefly(create_mlp(neural_network, task, activation=activation), X, TARGETS[task])
    model = fastnn.compile_model(mlp)
    assert_same_predictions(model, mlp, X)
    assert_same_predictions(reload_model(model), mlp, X[:1])
    assert_same_predictions(fastnn.compile_model(mlp, precision="float64"), mlp, X, 1e-12)
    assert model(X).shape == (len(X), mlp.n_outputs_)
    assert hasattr(model, "predict_proba") == hasattr(mlp, "predict_proba")


def test_poisson_regressor_and_single_class():
    poisson = create_mlp(neural_network, "regression", loss="poisson")
    single = create_mlp(neural_network, "binary")
    for mlp in (fit_briefly(poisson, X, abs(X[:, 0])), fit_briefly(single, X, ["a"] * len(X))):
        assert_same_predictions(reload_model(fastnn.compile_model(mlp)), mlp, -X)


@pytest.mark.parametrize("steps", STEPS)
def test_pipeline_predictions_are_preserved(steps):
    pipeline = make_pipeline(*STEPS[steps](), create_mlp(neural_network, "multiclass"))
    fit_briefly(pipeline, X, TARGETS["multiclass"])
    assert_same_predictions(fastnn.compile_model(pipeline), pipeline, 1.5 * X)


def test_scaler_and_pca_fold_into_the_first_layer():
    pipeline = make_pipeline(*STEPS["whiten"](), create_mlp(neural_network, "regression"))
    fit_briefly(pipeline, X, TARGETS["regression"])
    assert count_nodes(fastnn.compile_model(pipeline)) == 5  # three layers and two activations


def test_search_and_target_scaler_are_unwrapped():
    regressor = TransformedTargetRegressor(
        create_mlp(neural_network, "regression"), transformer=preprocessing.StandardScaler()
    )
    search = GridSearchCV(regressor, {"regressor__alpha": [0.1]}, cv=2)
    fit_briefly(search, X, 1e5 * TARGETS["regression"] + 3e5)
    assert_same_predictions(fastnn.compile_model(search), search, X)


@pytest.mark.parametrize(
    ("offset", "scale"), [(1e7, 1), (2010, 5), (0.01, 1e-9), (1e60, 1e59), (0, 1e-50)]
)
@pytest.mark.parametrize("steps", ["standard", "min max", "whiten"])
def test_features_beyond_float32_are_scaled_in_float64(offset, scale, steps):
    x = X.copy()
    x[:, 0] = offset + scale * draw_normal(len(X), seed=5)
    pipeline = make_pipeline(*STEPS[steps](), create_mlp(neural_network, "regression"))
    model = fastnn.compile_model(fit_briefly(pipeline, x, TARGETS["regression"]))
    assert_same_predictions(reload_model(model), pipeline, x)
    x[3, 0] = np.inf
    with pytest.raises(ValueError, match="got inf in row 3, column 0"):
        model(x)


def test_unsupported_sources_are_refused_by_name():
    class ShiftedScaler(preprocessing.StandardScaler):
        def transform(self, x):
            return super().transform(x) + 1

    for step in (preprocessing.Normalizer(), ShiftedScaler()):
        pipeline = make_pipeline(step, create_mlp(neural_network, "regression"))
        with pytest.raises(ValueError, match=type(step).__name__):
            fastnn.compile_model(fit_briefly(pipeline, X, X[:, 0]))
    with pytest.raises(ValueError, match="Ridge"):
        fastnn.compile_model(Ridge().fit(X, X[:, 0]))
    with pytest.raises(NotFittedError):
        fastnn.compile_model(neural_network.MLPClassifier())
    with pytest.raises(TypeError, match="got int"):
        fastnn.compile_model(3)
    with pytest.raises(ValueError, match="precision"):
        fastnn.compile_model(DenseModel.from_sizes(3, 2), precision="int4")
    with pytest.raises(ValueError, match="not finite in float32"):
        fastnn.compile_model(DenseModel(np.full((2, 2), 1e300)))


def test_columns_are_matched_by_name():
    frame = pd.DataFrame(X[:, :3], columns=["a", "b", "c"])
    pipeline = make_pipeline(
        preprocessing.StandardScaler(), create_mlp(neural_network, "regression")
    )
    model = reload_model(fastnn.compile_model(fit_briefly(pipeline, frame, X[:, 0])))
    expected = model.predict(X[:, :3])
    assert_relatively_close(expected, pipeline.predict(frame))
    assert_same(model.predict(frame[["c", "a", "b"]]), expected)
    assert_same(model.predict(pl.DataFrame({name: frame[name].values for name in "bca"})), expected)
    assert_same(model.predict(dict(frame.iloc[0])), expected[:1])
    assert_same(model.predict(frame[["c", "a", "b"]].to_dict("records")), expected)
    for invalid in (frame[["a", "c"]], {"a": 1, "c": 2}):
        with pytest.raises(ValueError, match="'b'"):
            model.predict(invalid)
    with pytest.raises(ValueError, match="row 0, column 'b'"):
        model.predict(frame.assign(b=np.nan))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_every_array_layout_gives_the_result_of_a_clean_copy(precision):
    model = fastnn.compile_model(DenseModel.from_sizes(20, 32, 3), precision=precision)
    x = np.round(X[:9]).astype(np.float32)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    layouts = [np.asfortranarray(x), np.repeat(x, 2, axis=0)[::2], unaligned, x.tolist()]
    layouts += [x.astype(dtype) for dtype in (">f4", "f2", "f8", "i2", object)]
    for layout in (*layouts, x.reshape(9, 4, 5)):
        assert_same(model(layout), model(x))
    assert model(x[:0]).shape == (0, 3)
    for invalid in (x[0], x[:, :19], x.T, 3.0):
        with pytest.raises(ValueError, match=r"must have shape \(rows, 20\)"):
            model(invalid)
    for invalid in (x.astype(complex), np.ma.masked_less(x, 0)):
        with pytest.raises(TypeError):
            model(invalid)
    with pytest.raises(TypeError, match="takes 1 input"):
        model(x, x)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_sparse_input(precision):
    source, x = DenseModel.from_sizes(20, 32, 3), X * (X > 2)
    model = fastnn.compile_model(source, precision=precision)
    tolerance = 1e-5 if precision.startswith("float") else 0.03
    assert_relatively_close(model(scipy.sparse.csc_array(x)), source.compute_output(x), tolerance)
    x[5, 7] = np.nan
    with pytest.raises(ValueError, match="row 5, column 7"):
        model(scipy.sparse.csr_array(x))


def test_long_input_is_processed_in_chunks():
    source, x = DenseModel.from_sizes(4096, 3), draw_normal((2500, 4096), np.float32)
    model = fastnn.compile_model(source)
    assert_same(model(x.astype(np.float64)), model(x))
    x[2400, 1] = np.nan
    with pytest.raises(ValueError, match="row 2400, column 1"):
        model(x)


def test_overflow_raises():
    with pytest.raises(FloatingPointError, match="not finite in float32"):
        fastnn.compile_model(DenseModel(np.full((2, 2), 1e30)))([[1e30, 1e30]])


@pytest.mark.parametrize("precision", PRECISIONS)
def test_model_is_immutable_and_thread_safe(precision):
    source, x = DenseModel.from_sizes(200, 300, 5), draw_normal((400, 200), np.float32)
    model = fastnn.compile_model(source, precision=precision)
    expected = model(x)
    for weight in (*source.weights, *model.get_model_definition().parameters.values()):
        weight[...] = 0
    with pytest.raises(AttributeError, match="immutable"):
        model.precision = "int8"
    assert not hasattr(model, "predict")
    row_counts = [1, 400, 3, 50] * 10
    with ThreadPoolExecutor(4) as pool:
        for count, y in zip(row_counts, pool.map(lambda n: model(x[:n]), row_counts), strict=True):
            assert_same(y, expected[:count])
    assert_same(reload_model(model)(x), expected)


def test_bf16_rounds_to_nearest_even():
    values = np.array([[1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8 - 2**-20, 3.4e38]], np.float32)
    assert round_to_bf16(values).dequantize().tolist() == [
        [1, 1 + 2**-6, -1 - 2**-7, 2.0**128 - 2.0**120]
    ]


@pytest.mark.parametrize(
    ("precision", "low", "high"), [("bf16", 1e-4, 0.006), ("int8", 0.005, 0.035)]
)
def test_reduced_precision_error(isa, precision, low, high):
    source, x = DenseModel.from_sizes(400, 500, 300, 10), draw_normal((100, 400), np.float32)
    model = fastnn.compile_model(source, precision=precision)
    assert low < compute_relative_error(model(x), source.compute_output(x)) < high
    assert model.calibration is None


def test_int8_resolves_features_of_different_units():
    units = 10.0 ** np.linspace(-4, 4, 64)
    first, last = DenseModel.from_sizes(64, 64, 4).weights
    source, x = DenseModel(first / units[:, None], last), draw_normal((300, 64)) * units
    model = fastnn.compile_model(source, precision="int8")
    assert compute_relative_error(model(x), source.compute_output(x)) < 0.03


def test_calibration_keeps_only_the_inaccurate_layer_in_float32():
    first, second, third, last = DenseModel.from_sizes(64, 65, 66, 67, 4).weights
    first[:, 0] *= 1000  # an outlier among the second layer's inputs
    second[0] /= 1000
    source, x = DenseModel(first, second, third, last), draw_normal((300, 64))
    expected = source.compute_output(x)
    assert compute_relative_error(fastnn.compile_model(source, precision="int8")(x), expected) > 0.2

    model = fastnn.compile_model(
        source, precision="int8", calibration_data=x, max_relative_error=0.05
    )
    report = model.calibration
    assert [layer.precision for layer in report.layers] == ["int8", "float32", "int8"]
    assert report.layers[1].relative_error > 0.2
    assert report.relative_error == pytest.approx(
        compute_relative_error(model(x), expected), rel=0.01
    )
    assert report.max_error == pytest.approx(abs(model(x) - expected).max(), rel=0.01)
    assert reload_model(model).calibration == report

    exact = fastnn.compile_model(source, precision="int8", calibration_data=x, max_relative_error=0)
    assert_relatively_close(exact(x), expected)
    with pytest.raises(ValueError, match="at least one row"):
        fastnn.compile_model(source, precision="int8", calibration_data=x[:0])


def test_calibration_reports_label_agreement():
    pipeline = make_pipeline(preprocessing.StandardScaler(), create_mlp(neural_network, "binary"))
    fit_briefly(pipeline, X, TARGETS["binary"])
    model = fastnn.compile_model(pipeline, precision="int8", calibration_data=X)
    assert model.calibration.label_agreement == np.mean(model.predict(X) == pipeline.predict(X))
    assert model.calibration.label_agreement > 0.98


def test_model_file_is_not_mistaken_for_onnx(tmp_path):
    fastnn.Network(4).fit(X, TARGETS["multiclass"], epochs=0).save(path := tmp_path / "model")
    with pytest.raises(ValueError, match=r"with Network\.load or CompiledModel\.load"):
        fastnn.compile_model(path)
