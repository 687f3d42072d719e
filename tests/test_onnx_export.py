"""export_onnx and skl2onnx, by running their files in ONNX Runtime. Also compiled networks."""

import io

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same
from inference_helpers import (
    TARGETS,
    DenseModel,
    X,
    assert_relatively_close,
    assert_same_predictions,
    create_mlp,
    export_to_bytes,
    fit_briefly,
    reload_model,
    run_onnx_runtime,
)
from sklearn import neural_network
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import fastnn
from fastnn import layers, preprocessing
from fastnn._ops.activation_table import ACTIVATIONS

pytest.importorskip("onnxruntime")
skl2onnx = pytest.importorskip("skl2onnx")

X32 = X.astype(np.float32)
INDICES = np.random.default_rng(0).integers(0, 9, (len(X), 2))
MANY_CLASSES = (np.abs(X[:, 15]) * 5).astype(int) % 13
TABULAR_OPTIONS = {"n_members": 2, "epochs": 30, "progress": False, "random_state": 0}
LAYERS = {
    **{name: [layers.Linear(9), layers.Activation(name)] for name in ACTIVATIONS},
    "slope": [
        layers.Linear(9),
        layers.Activation("leaky_relu", 0.3),
        layers.Activation("elu", 2.0),
    ],
    "norms": [
        layers.BatchNorm(),
        layers.Linear(9),
        layers.RMSNorm(),
        layers.BatchNorm(),
        layers.LayerNorm(),
    ],
    "residual": [
        layers.Residual([layers.LayerNorm(), layers.Dropout(0.5), layers.Linear(20)]),
        layers.Scale(),
    ],
    "branches": [
        layers.Concatenate(
            [
                layers.Sequential([layers.Columns(0, 18), layers.PeriodicEmbedding()]),
                layers.Sequential([layers.Columns(18, 20), layers.Embedding(9, 4)]),
            ]
        )
    ],
}
LOSSES = {
    "hinge": ({"loss": "hinge"}, TARGETS["multiclass"]),
    "dates": ({}, np.datetime64("2024-01-01") + MANY_CLASSES % 3),
    "binary": ({"loss": "sigmoid_cross_entropy"}, TARGETS["binary"] > 0),
    "multilabel": ({"loss": "sigmoid_cross_entropy"}, TARGETS["multilabel"]),
    "signed multilabel": ({"loss": "binary_hinge"}, 2 * TARGETS["multilabel"] - 1),
    "masks": ({"loss": "sigmoid_cross_entropy"}, (X[:, :6] > 0).reshape(-1, 2, 3).astype(int)),
    "fractions": ({"loss": "sigmoid_cross_entropy"}, 1 / (1 + X[:, :2] ** 2)),
    "prices": ({"loss": "squared_error"}, 3e5 + 5e4 * X[:, 0]),
    "images": ({"loss": "squared_error"}, X[:, :6].reshape(-1, 2, 3)),
    "poisson": ({"loss": "poisson"}, MANY_CLASSES[:, None]),
    "tree": ({"loss": "hierarchical_softmax", "batch_norm": "after"}, MANY_CLASSES + 100),
}


def check_network(network, x):
    model = reload_model(fastnn.compile_model(network))
    outputs = run_onnx_runtime(export_to_bytes(network), x.reshape(len(x), -1))
    expected = network.predict(x)
    assert_relatively_close(model(x), network.scores(x))
    if "predictions" in outputs:
        assert_relatively_close(model.predict(x), expected)
        assert_relatively_close(outputs["predictions"], expected)
        return
    assert_same(model.predict(x), expected)
    assert outputs["label"].astype(str).tolist() == expected.astype(str).tolist()
    if hasattr(model, "predict_proba"):
        assert list(outputs) == ["label", "probabilities"]
        assert_relatively_close(model.predict_proba(x), network.predict_proba(x))
        assert_relatively_close(outputs["probabilities"], network.predict_proba(x))
    else:
        assert_relatively_close(outputs["scores"], network.scores(x))


@pytest.mark.parametrize("name", LAYERS)
def test_every_layer(name):
    x = np.hstack([X32[:, :18], INDICES], dtype=np.float32)
    network = fastnn.Network(LAYERS[name], seed=0).fit(
        x, TARGETS["multiclass"], epochs=2, progress=False
    )
    check_network(network, x)
    imported = fastnn.compile_model(io.BytesIO(export_to_bytes(network)))
    assert_same_predictions(imported, network, x)


@pytest.mark.parametrize("name", LOSSES)
def test_every_output_head(name):
    options, y = LOSSES[name]
    check_network(
        fastnn.Network([12], seed=0, **options).fit(X32, y, epochs=3, progress=False), X32
    )


@pytest.mark.parametrize("hidden", [(), (12,)])
@pytest.mark.parametrize("name", [name for name in LOSSES if name != "dates"])
def test_every_output_head_is_imported_again(name, hidden):
    options, y = LOSSES[name]
    network = fastnn.Network(hidden, seed=0, **options).fit(X32, y, epochs=3, progress=False)
    imported = reload_model(fastnn.compile_model(io.BytesIO(export_to_bytes(network))))
    assert_same_predictions(imported, network, X32)


@pytest.mark.parametrize("step", ["Center", "MaxAbs", "Standardize", "PCA"])
def test_every_preprocessing_step(step):
    steps = [preprocessing.Standardize(), getattr(preprocessing, step)()]
    x = X32.reshape(-1, 4, 5) + np.float32(1e4)
    network = fastnn.Network([12], preprocessing=steps, batch_norm=True, seed=0)
    check_network(network.fit(x, TARGETS["multiclass"], epochs=2, progress=False), x)


@pytest.mark.parametrize("task", TARGETS)
@pytest.mark.parametrize("module", [neural_network, fastnn.sklearn], ids=["sklearn", "fastnn"])
def test_pipeline_survives_export_and_import(tmp_path, module, task):
    pipeline = make_pipeline(MinMaxScaler(clip=True), create_mlp(module, task))
    x = X + 1e7
    fit_briefly(pipeline, x, TARGETS[task])
    fastnn.export_onnx(pipeline, path := tmp_path / "model.onnx", input_dtype="float64")
    outputs = run_onnx_runtime(path.read_bytes(), x)
    if "label" in outputs:
        assert outputs["label"].tolist() == pipeline.predict(x).tolist()
        assert_relatively_close(outputs["probabilities"], pipeline.predict_proba(x))
    else:
        assert_relatively_close(outputs["predictions"], pipeline.predict(x))
    for source in (pipeline, path):
        assert_same_predictions(fastnn.compile_model(source), pipeline, x)


def test_compiled_model_is_exported_in_float32():
    source = DenseModel.from_sizes(20, 30, 2)
    content = export_to_bytes(fastnn.compile_model(source, precision="bf16"))
    assert_relatively_close(
        run_onnx_runtime(content, X32)["output"], source.compute_output(X32), 0.01
    )


def test_failed_export_leaves_the_file_unchanged(tmp_path):
    (path := tmp_path / "model.onnx").write_text("earlier")
    with pytest.raises(ValueError, match="call fit"):
        fastnn.export_onnx(fastnn.Network([3]), path)
    with pytest.raises(ValueError, match="input_dtype"):
        fastnn.export_onnx(DenseModel.from_sizes(2, 2), path, input_dtype="int8")
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize("task", TARGETS)
@pytest.mark.parametrize(
    ("x", "zipmap", "opset"), [(X32, True, None), (X, False, 15)], ids=["float32", "float64"]
)
def test_skl2onnx_gives_the_outputs_that_it_gives_for_scikit_learn(task, x, zipmap, opset):
    results = []
    for module, steps in (
        (neural_network, [StandardScaler()]),
        (fastnn.sklearn, [StandardScaler(), preprocessing.PCA(10)]),
    ):
        pipeline = fit_briefly(make_pipeline(*steps, create_mlp(module, task)), x, TARGETS[task])
        options = {"zipmap": False} if hasattr(pipeline, "classes_") and not zipmap else None
        converted = skl2onnx.to_onnx(pipeline, x[:1], options=options, target_opset=opset)
        results.append([value.name for value in converted.graph.output])
    assert results[0] == results[1]
    *labels, values = run_onnx_runtime(converted.SerializeToString(), x).values()
    if not labels:
        assert_relatively_close(values, pipeline.predict(x).reshape(len(x), -1))
        return
    assert labels[0].tolist() == pipeline.predict(x).tolist()
    if zipmap:
        values = [[row[label] for label in pipeline.classes_] for row in values]
    assert_relatively_close(values, pipeline.predict_proba(x))


def create_table(row_count, seed):
    rng = np.random.default_rng(seed)
    cities = [f"City {index}" for index in range(12)] + [
        " New York",
        "Stra\u00dfe",
        "\u00c9vry",
        None,
    ]
    return pd.DataFrame(
        {
            "constant": 1.0,
            "year": np.where(
                rng.random(row_count) < 0.1, np.nan, rng.integers(1990, 2020, row_count)
            ),
            "city": rng.choice(np.array(cities, object), row_count),
            "label": rng.choice(["S", "M", "L"], row_count),
            "code": rng.choice([7, 8.5, 11], row_count),
            "day": pd.Timestamp("1968-01-01")
            + pd.to_timedelta(rng.integers(0, 30000, row_count), "h"),
        }
    )


@pytest.fixture(scope="module")
def table_classifier():
    table = create_table(300, 0)
    y = np.where(
        (table["year"] > 2005) ^ table["city"].isin([" New York", "Stra\u00dfe"]), "a", "b"
    )
    return fastnn.sklearn.TabularClassifier(categorical_features=["code"], **TABULAR_OPTIONS).fit(
        table, y
    )


def test_tabular_file_takes_raw_columns(table_classifier):
    table = create_table(100, 1)
    table.loc[:5, "city"] = [
        "  CITY 3 ",
        "new york",
        "STRASSE",
        "\u00c9VRY",
        "unseen",
        "City 3 b c d",
    ]
    table.loc[6, ["day", "code"]] = pd.NaT, 99
    seconds = (table["day"] - pd.Timestamp(0)).dt.total_seconds()
    columns = [
        table["year"].astype(np.float32),
        table["city"].fillna(""),
        table["label"],
        table["code"].astype(str),
        seconds,
    ]
    outputs = run_onnx_runtime(
        export_to_bytes(table_classifier), *(c.to_numpy()[:, None] for c in columns)
    )
    expected = table_classifier.predict_proba(table)
    assert_relatively_close(outputs["probabilities"], expected, 1e-4)
    assert outputs["label"].tolist() == table_classifier.predict(table).tolist()
    model = reload_model(fastnn.compile_model(table_classifier))
    assert_relatively_close(model.predict_proba(table), expected)
    assert_relatively_close(model.predict_proba(table.iloc[0].to_dict()), expected[:1])


def test_tabular_estimator_on_a_matrix():
    x = np.hstack([X32[:, :3], INDICES / 2], dtype=np.float32)
    x[::7, [0, 3]] = np.nan
    estimator = fastnn.sklearn.TabularRegressor(categorical_features=[3], **TABULAR_OPTIONS)
    expected = estimator.fit(x, X[:, 1] + INDICES[:, 0]).predict(x)
    content = skl2onnx.to_onnx(estimator, x[:1]).SerializeToString()
    assert_relatively_close(run_onnx_runtime(content, x)["variable"][:, 0], expected, 1e-4)
    estimator.set_params(categorical_features=None).fit(x, X[:, 1])
    assert_relatively_close(
        run_onnx_runtime(export_to_bytes(estimator), x)["predictions"], estimator.predict(x), 1e-4
    )
