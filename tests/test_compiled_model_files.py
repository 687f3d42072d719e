"""Saving and loading compiled models. test_model_container.py covers the container itself."""

import copy
import io
import pickle

import numpy as np
import pytest
from fresh_python import get_python_output
from helpers import assert_same, draw_normal
from inference_helpers import (
    TARGETS,
    DenseModel,
    X,
    assert_relatively_close,
    create_mlp,
    fit_briefly,
)
from sklearn import neural_network

import fastnn
from fastnn import _dispatch
from fastnn._io.container import read_model_file, write_model_file


@pytest.fixture(scope="module")
def classifier():
    mlp = fit_briefly(create_mlp(neural_network, "multiclass"), X, TARGETS["multiclass"])
    return fastnn.compile_model(mlp, precision="int8")


@pytest.mark.parametrize(("precision", "weight_bytes"), [("float32", 4), ("bf16", 2), ("int8", 1)])
def test_file_opens_on_every_instruction_set(tmp_path, precision, weight_bytes):
    x, path = draw_normal((30, 300), np.float32), tmp_path / "model.safetensors"
    model = fastnn.compile_model(DenseModel.from_sizes(300, 200), precision=precision)
    model.save(path)
    assert 0 < path.stat().st_size - weight_bytes * 300 * 200 < 3000
    active = _dispatch.active
    try:
        for isa in _dispatch.available:
            _dispatch.use(isa)
            loaded = fastnn.CompiledModel.load(path)
            assert loaded.precision == precision
            # Only a CPU with bf16 instructions rounds the inputs too.
            assert_relatively_close(loaded(x), model(x), 0.01 if precision == "bf16" else 1e-6)
    finally:
        _dispatch.use(active)


def test_loading_imports_no_other_framework(tmp_path, classifier):
    classifier.save(tmp_path / "model")
    code = f"""
        import sys, fastnn
        label = fastnn.CompiledModel.load({str(tmp_path / "model")!r}).predict({X[:1].tolist()})
        print(ascii(label.item()), {{"sklearn", "torch", "onnx", "scipy"}} & sys.modules.keys())
    """
    assert get_python_output(code) == f"{classifier.predict(X[:1]).item()!a} set()"


def test_pickle_and_copy(classifier):
    for duplicate in (pickle.loads(pickle.dumps(classifier)), copy.deepcopy(classifier)):
        assert_same(duplicate.predict_proba(X), classifier.predict_proba(X))
        assert duplicate.classes.tolist() == ["ant", "bee", "émeu"]


def test_damaged_file_is_refused(classifier):
    classifier.save(stream := io.BytesIO())
    content = bytearray(stream.getvalue())
    content[-100] ^= 1
    for damaged, message in ((content, "checksum"), (content[:-50], "truncated")):
        with pytest.raises(ValueError, match=message):
            fastnn.CompiledModel.load(io.BytesIO(damaged))


def get_tensor(content, prefix):
    return next(array for name, array in content.tensors.items() if name.startswith(prefix))


def replace_last_node(content, operator, attributes):
    node = content.description["graph"]["nodes"][-1]
    node[0], node[3] = operator, attributes


CORRUPTIONS = {
    "overflow the kernel": lambda content: get_tensor(content, "levels.").fill(127),
    "out of bounds": lambda content: content.tensors["class_order"].fill(3),
    "cannot contain": lambda content: replace_last_node(
        content, "int8_linear", {"out_features": 3}
    ),
    "unknown operator": lambda content: replace_last_node(content, "eval", {}),
    "unknown precision": lambda content: content.description.update(precision="int4"),
    "has no link": lambda content: content.description["head"].update(link="exp"),
    "lacks": lambda content: content.description.update(precision="float32"),
    "unexpected tensors": lambda content: content.tensors.update(extra=np.zeros(1)),
    "invalid output_shape": lambda content: content.description["head"].update(
        output_shape=[-1, 2]
    ),
}


@pytest.mark.parametrize("message", CORRUPTIONS)
def test_inconsistent_file_is_refused(tmp_path, classifier, message):
    classifier.save(path := tmp_path / "model")
    content = read_model_file(path, "CompiledModel", lambda content: content)
    CORRUPTIONS[message](content)
    write_model_file(path, content.kind, content.description, content.tensors)
    with pytest.raises(ValueError, match=message):
        fastnn.CompiledModel.load(path)
