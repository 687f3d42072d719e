"""A tabular model takes raw rows after compilation, saving and export."""

import runpy

import numpy as np
import pandas as pd
import polars as pl
import pytest
from fresh_python import ROOT, get_python_output
from helpers import assert_same
from inference_helpers import export_to_bytes, reload_model
from numpy.testing import assert_allclose
from test_tabular import QUICK, SIGNAL, X_TEST, X

import fastnn
from fastnn.sklearn import TabularClassifier, TabularRegressor

ROWS = X_TEST[:50].assign(city=[" CITY 3", "Atlantis", *X_TEST["city"][2:50]])
TARGETS = {
    "regression": (TabularRegressor, 3e5 + 5e4 * SIGNAL),
    "multiclass": (
        TabularClassifier,
        np.array(["low", "mid", "high"])[np.digitize(SIGNAL, [-1, 1])],
    ),
    "multilabel": (TabularClassifier, np.c_[SIGNAL > 0, SIGNAL > 1].astype(int)),
    "boolean multilabel": (TabularClassifier, np.c_[SIGNAL > 0, SIGNAL > 1]),
}


@pytest.fixture(scope="module", params=TARGETS)
def model(request):
    estimator, y = TARGETS[request.param]
    return estimator(**QUICK).fit(X, y)


def predict_values(model, rows, is_classifier):
    return model.predict_proba(rows) if is_classifier else model.predict(rows)


def test_compiled_model_takes_raw_rows(model, tmp_path):
    is_classifier = hasattr(model, "classes_")
    fastnn.compile_model(model).save(tmp_path / "model")
    served = fastnn.CompiledModel.load(tmp_path / "model")
    actual = predict_values(served, pl.from_pandas(ROWS.iloc[:, ::-1]), is_classifier)
    assert_allclose(actual, predict_values(model, ROWS, is_classifier), rtol=1e-5, atol=1e-6)
    for index, row in enumerate(ROWS[:5].to_dict("records")):
        assert_same(predict_values(served, row, is_classifier), actual[index : index + 1])
    if is_classifier:
        assert_same(served.predict(ROWS), model.predict(ROWS))


def test_serving_needs_no_table_library(tmp_path):
    model = TabularRegressor(**QUICK).fit(X, SIGNAL)
    fastnn.compile_model(model).save(tmp_path / "model")
    row = {"size": None, "city": "city 4", "day": "2023-02-01", "delay": "5:00", "is_member": True}
    code = f"""
        import sys, fastnn
        print(fastnn.CompiledModel.load({str(tmp_path / "model")!r}).predict({row!r})[0])
        assert not {{"sklearn", "pandas", "narwhals", "scipy"}} & sys.modules.keys()
    """
    assert float(get_python_output(code)) == pytest.approx(model.predict(row)[0], abs=1e-5)


def create_onnx_inputs():
    columns = {
        "size": ROWS["size"].astype(np.float32),
        "city": ROWS["city"].astype(object),
        "day": (ROWS["day"] - pd.Timestamp(0)).dt.total_seconds(),
        "delay": ROWS["delay"].dt.total_seconds(),
        "is_member": ROWS["is_member"].astype(str).astype(object),
    }
    return {name: column.to_numpy()[:, None] for name, column in columns.items()}


def test_onnx_model_takes_raw_columns(model, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    fastnn.export_onnx(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    actual = session.run(None, create_onnx_inputs())[-1]
    expected = predict_values(model, ROWS, hasattr(model, "classes_"))
    assert_allclose(actual.reshape(expected.shape), expected, rtol=1e-4, atol=1e-5)


def test_onnx_file_is_imported_again(model, tmp_path):
    pytest.importorskip("onnx")
    is_classifier = hasattr(model, "classes_")
    fastnn.export_onnx(model, tmp_path / "model.onnx")
    served = reload_model(fastnn.compile_model(tmp_path / "model.onnx"))
    expected = predict_values(model, ROWS, is_classifier)
    assert_allclose(predict_values(served, ROWS, is_classifier), expected, rtol=1e-5, atol=1e-6)
    if is_classifier:
        assert_same(served.predict(ROWS), model.predict(ROWS))


def test_modified_onnx_file_is_not_read_from_its_description(tmp_path):
    onnx = pytest.importorskip("onnx")
    fastnn.export_onnx(TabularRegressor(**QUICK).fit(X, SIGNAL), tmp_path / "model.onnx")
    modified = onnx.load(tmp_path / "model.onnx")
    next(node for node in modified.graph.node if node.op_type == "Sub").op_type = "Add"
    with pytest.raises(ValueError, match="unsupported operators"):
        fastnn.compile_model(modified)


@pytest.fixture(scope="module")
def multioutput_model():
    y = pd.DataFrame({"level": TARGETS["multiclass"][1], "sign": np.where(SIGNAL > 0, 7, -7)})
    return TabularClassifier(**QUICK).fit(X, y)


def check_multioutput(served, model):
    assert served.predict(ROWS).tolist() == model.predict(ROWS).tolist()
    assert [c.tolist() for c in served.classes] == [["high", "low", "mid"], [-7, 7]]
    for actual, expected in zip(served.predict_proba(ROWS), model.predict_proba(ROWS), strict=True):
        assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


def test_several_multiclass_outputs_are_compiled(multioutput_model):
    check_multioutput(reload_model(fastnn.compile_model(multioutput_model)), multioutput_model)


def test_several_multiclass_outputs_are_exported(multioutput_model, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, path = multioutput_model, tmp_path / "model.onnx"
    fastnn.export_onnx(model, path)
    names = ["label_0", "label_1", "probabilities_0", "probabilities_1"]
    outputs = onnxruntime.InferenceSession(path).run(names, create_onnx_inputs())
    assert np.stack(outputs[:2], axis=1).tolist() == model.predict(ROWS).tolist()
    assert_allclose(np.hstack(outputs[2:]), np.hstack(model.predict_proba(ROWS)), 1e-4, 1e-5)
    check_multioutput(fastnn.compile_model(path), model)


def test_frequent_spellings_that_differ_in_case_are_separate_categories():
    onnxruntime = pytest.importorskip("onnxruntime")
    genotypes = np.append(np.tile(["AA", "Aa", "aa", "Other"], 100), "OTHER")
    y = np.append(np.tile([0.0, 1, 2, 3], 100), 3)
    model = TabularRegressor(**QUICK).fit(pd.DataFrame({"genotype": genotypes}), y)
    rows = np.array(["AA", " Aa ", "aa", "aA", "other", "OTHER"], object)
    expected = model.predict({"genotype": rows})
    assert expected.round().tolist() == [0, 1, 2, 2, 3, 3]
    served = reload_model(fastnn.compile_model(model))
    assert_allclose([served.predict({"genotype": row})[0] for row in rows], expected, atol=1e-5)
    session = onnxruntime.InferenceSession(export_to_bytes(model))
    assert_allclose(session.run(None, {"genotype": rows[:, None]})[0], expected, atol=1e-5)


def test_float64_precision_resolves_a_target_with_a_large_mean():
    model = TabularRegressor(**QUICK).fit(X, 1.7e9 + SIGNAL)
    served = fastnn.compile_model(model, precision="float64")
    assert_allclose(served.predict(ROWS), model.predict(ROWS), rtol=0, atol=1e-4)


def test_example_serves_a_csv_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    X.assign(price=SIGNAL)[:600].to_csv("houses.csv", index=False)
    monkeypatch.setattr("sys.argv", ["serve_table.py", "houses.csv", "price"])
    runpy.run_path(str(ROOT / "examples/serve_table.py"), run_name="__main__")
    assert "Test R2: 0.9" in capsys.readouterr().out
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
