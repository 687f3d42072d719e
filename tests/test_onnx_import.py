"""ONNX files as skl2onnx writes them, unsupported content, and malformed files."""

import io
import os

import numpy as np
import pytest
from fresh_python import get_python_output, linux_only, posix_only
from helpers import draw_normal
from inference_helpers import (
    TARGETS,
    X,
    assert_relatively_close,
    assert_same_predictions,
    create_mlp,
    fit_briefly,
    reload_model,
    run_onnx_runtime,
)
from sklearn import neural_network, preprocessing
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline

import fastnn

onnx = pytest.importorskip("onnx")
skl2onnx = pytest.importorskip("skl2onnx")

from onnx import TensorProto, helper, numpy_helper, parser  # noqa: E402

WEIGHT = draw_normal((4, 3), np.float32)


def parse_graph(body, inputs="float[N, 4] x", outputs="float[N, M] y", opset=17):
    header = f'<ir_version: 8, opset_import: ["": {opset}]>'
    model = parser.parse_model(f"{header} network ({inputs}) => ({outputs}) {{ {body} }}")
    model.graph.initializer.append(numpy_helper.from_array(WEIGHT, "w"))
    return model


def write_external_model(directory, **fields):
    model = parse_graph("y = MatMul(x, w)")
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in fields.items():
        tensor.external_data.add(key=key, value=str(value))
    directory.mkdir(exist_ok=True)
    (directory / "model.onnx").write_bytes(model.SerializeToString())
    return directory / "model.onnx"


@pytest.mark.parametrize("task", TARGETS)
@pytest.mark.parametrize(("dtype", "zipmap"), [(np.float32, True), (np.float64, False)])
def test_skl2onnx_pipeline(tmp_path, task, dtype, zipmap):
    mlp = create_mlp(neural_network, task, activation="relu" if zipmap else "tanh")
    steps = (
        preprocessing.StandardScaler(),
        PCA(15, whiten=True),
        preprocessing.MinMaxScaler(clip=True),
    )
    pipeline = fit_briefly(make_pipeline(*steps, mlp), X, TARGETS[task])
    options = {id(mlp): {"zipmap": zipmap}} if hasattr(mlp, "classes_") else None
    onnx.save(skl2onnx.to_onnx(pipeline, X[:1].astype(dtype), options=options), tmp_path / "m.onnx")
    model = reload_model(fastnn.compile_model(tmp_path / "m.onnx"))
    assert_same_predictions(model, pipeline, X)
    # skl2onnx reshapes a regressor's output to one column, even if it has several.
    assert_relatively_close(
        model(X), pipeline.predict_proba(X) if options else pipeline.predict(X).reshape(-1, 1)
    )


def test_skl2onnx_column_transformer_on_integer_input():
    x = np.round(X).astype(np.int64)
    columns = make_column_transformer(
        (preprocessing.RobustScaler(), [7, 2, 3]), (preprocessing.StandardScaler(), [10, 11])
    )
    pipeline = fit_briefly(
        make_pipeline(columns, create_mlp(neural_network, "binary")), x, TARGETS["binary"]
    )
    source = skl2onnx.to_onnx(pipeline, x[:1].astype(np.float32))
    assert_same_predictions(
        fastnn.compile_model(io.BytesIO(source.SerializeToString())), pipeline, x
    )


@pytest.mark.parametrize(
    "body",
    [
        "h = MatMul(x, w) t = Transpose(w) g = Relu(h) r = MatMul(g, t) y = Add(x, r)",
        "h = Gemm<alpha = 0.5>(x, w) s = Sigmoid(h) y = Mul(s, h)",
        "h = MatMul(x, w) y = LogSoftmax(h)",
        """s = Shape(x) i = Constant<value_ints = [0]>() n = Gather(s, i)
           r = Constant<value_ints = [2, -1]>() t = Concat<axis = 0>(n, r) h = Reshape(x, t)
           y = ReduceMean<axes = [1], keepdims = 0>(h)""",
    ],
)
def test_graph_agrees_with_onnx_runtime(body):
    source, x = parse_graph(body), draw_normal((7, 4), np.float32)
    assert_relatively_close(
        fastnn.compile_model(source)(x), run_onnx_runtime(source.SerializeToString(), x)["y"]
    )


def test_traced_batch_size_is_not_required():
    body = "s = Constant<value_ints = [1, 4]>() h = Reshape(x, s) y = MatMul(h, w)"
    x = draw_normal((5, 2, 2), np.float32)
    assert_relatively_close(
        fastnn.compile_model(parse_graph(body, "float[1, 2, 2] x"))(x), x.reshape(5, 4) @ WEIGHT
    )


def test_several_inputs_and_outputs():
    body = "y = MatMul(x, w) e = Gather(w, i) z = Add(y, e)"
    model = fastnn.compile_model(
        parse_graph(body, "float[N, 4] x, int64[N] i", "float[N, 3] y, float[N, 3] z")
    )
    x, indices = draw_normal((3, 4)), [3, 0, 3]
    assert_relatively_close(model(x, indices), (x @ WEIGHT, x @ WEIGHT + WEIGHT[indices]))
    with pytest.raises(ValueError, match=r"integer indices, got 0\.5"):
        model(x, [0.5, 1, 2])
    with pytest.raises(IndexError, match="index 4"):
        model(x, [4, 1, 2])
    with pytest.raises(ValueError, match="equal row counts"):
        model(x, [0])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("h = Conv(x, w) y = Softsign(h)", "unsupported operators: Conv, Softsign"),
        ("y = custom.Relu(x)", "custom.Relu"),
        ("y = Relu<slope = 0.1>(x)", "attribute 'slope'"),
        ("y = Gemm<transA = 1>(x, w)", "transA=1"),
        ("y = Softmax<axis = 0>(x)", "axis=0 is the batch axis"),
        ("y = ReduceMean(x)", "batch axis"),
        ("y = Cast<to = 10>(x)", "FLOAT16"),
        ("y = MatMul(x, x)", "B must be a constant"),
        ("t = Transpose(w) y = MatMul(x, t)", "does not fit"),
        ("h = MatMul(x, w) y = Add(h, w)", "extends along the batch axis"),
        ("y = Relu(h) h = Relu(y)", "'h' is undefined"),
        ("y = Relu(x) y = Tanh(x)", "defined twice"),
        ("y = Relu(x, x)", "input size"),
        ('y = LeakyRelu<alpha = "big">(x)', "alpha"),
        ("y = ArgMax<axis = 1>(x)", "ArgMax"),
        ("y = Identity(w)", "is a constant"),
        ("s = Shape(x) t = Mul(s, s) y = Reshape(x, t)", "arithmetic on the batch size"),
        ("s = Constant<value_ints = [-1, 2]>() h = Reshape(x, s) y = Relu(h)", "across the batch"),
    ],
)
def test_unsupported_content_is_refused_by_name(body, message):
    with pytest.raises(ValueError, match=message):
        fastnn.compile_model(parse_graph(body))


def test_unknown_opset_and_input_shape_are_refused():
    with pytest.raises(ValueError, match="opset is 999"):
        fastnn.compile_model(parse_graph("y = Relu(x)", opset=999))
    with pytest.raises(ValueError, match="fixed length"):
        fastnn.compile_model(parse_graph("y = Relu(x)", "float[N, K] x"))


def test_external_data_inside_the_directory_is_read(tmp_path):
    (tmp_path / "weights").write_bytes(bytes(16) + WEIGHT.tobytes())
    path = write_external_model(tmp_path, location="weights", offset=16, length=WEIGHT.nbytes)
    assert_relatively_close(fastnn.compile_model(str(path))(np.eye(4)), WEIGHT)
    with path.open("rb") as stream, pytest.raises(ValueError, match="given by its path"):
        fastnn.compile_model(stream)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"location": "../outside"}, "outside the model's directory"),
        ({"location": "{parent}/outside"}, "outside the model's directory"),
        pytest.param({"location": "link"}, "outside the model's directory", marks=posix_only),
        pytest.param({"location": "fifo"}, "not a file", marks=posix_only),
        ({"location": "missing"}, "not a file"),
        ({"location": "inside", "offset": 4}, "does not hold"),
        ({"location": "inside", "offset": -4}, "does not hold"),
        ({"location": "inside", "length": 2**40}, "does not hold"),
    ],
)
def test_invalid_external_data_is_refused(tmp_path, fields, message):
    location = fields["location"].format(parent=tmp_path)
    path = write_external_model(tmp_path / "model", **{**fields, "location": location})
    for data_path in (tmp_path / "outside", path.with_name("inside")):
        data_path.write_bytes(WEIGHT.tobytes())
    if os.name == "posix":
        path.with_name("link").symlink_to(tmp_path / "outside")
        os.mkfifo(path.with_name("fifo"))
    with pytest.raises(ValueError, match=message):
        fastnn.compile_model(path)


def test_mutated_file_compiles_or_raises_value_error():
    body = """s = Constant<value_ints = [0, -1]>() r = Reshape(x, s)
              h = Gemm<beta = 2.0>(r, w) y = Softmax<axis = 1>(h)"""
    content, rng = parse_graph(body).SerializeToString(), np.random.default_rng(0)
    refused_count = 0
    for index in range(600):
        mutated = np.frombuffer(content, np.uint8).copy()
        mutated[rng.integers(len(content))] = rng.integers(256 if index % 2 else 16)
        try:
            fastnn.compile_model(io.BytesIO(mutated[: None if index % 5 else index // 5].tobytes()))
        except ValueError:
            refused_count += 1
    assert 200 < refused_count < 600


def create_oversized_models():
    def double_repeatedly(name, axis):
        return " ".join(
            f"{name}{i + 1} = Concat<axis = {axis}>({name}{i}, {name}{i})" for i in range(60)
        )

    declared = parse_graph("y = MatMul(x, w)")
    declared.graph.initializer[0].dims[:] = [4, 2**40]
    shared = parse_graph(
        " ".join(f"h{i + 1} = MatMul(h{i}, v)" for i in range(5000)),
        "float[N, 512] h0",
        "float[N, 512] h5000",
    )
    shared.graph.initializer.append(numpy_helper.from_array(np.zeros((512, 512), np.float32), "v"))
    labels = parse_graph(
        "y = Relu(x) i = ArgMax<axis = 1>(y) label = Gather(c, i)",
        outputs="float[N, 4] y, string[N] label",
    )
    strings = [b"a" * 200_000, *[b""] * 200_000]
    labels.graph.initializer.append(helper.make_tensor("c", TensorProto.STRING, [7], strings[:7]))
    labels.graph.initializer[-1].string_data.extend(strings)
    return [
        declared,
        shared,
        labels,
        parse_graph(f"c0 = Identity(w) {double_repeatedly('c', 1)} y = MatMul(x, c60)"),
        parse_graph(f"h0 = Relu(x) {double_repeatedly('h', 1)} y = Relu(h60)"),
        parse_graph("y = Relu(x)", "float[N, 100000, 100000] x"),
        parse_graph("c = Constant<value_float = 99.0>() y = Add(x, c)", "float[N, 60000000] x"),
    ]


@linux_only
@pytest.mark.no_sanitizer
def test_oversized_files_are_refused_under_a_memory_cap(tmp_path):
    for index, model in enumerate(models := create_oversized_models()):
        onnx.save(model, tmp_path / f"{index}.onnx")
    for size in (2**30, 2**33):
        with open(tmp_path / f"sparse{size}.onnx", "wb") as stream:
            stream.truncate(size)
    code = f"""
        import pathlib, resource, fastnn, onnx
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**29,) * 2)
        for path in pathlib.Path({str(tmp_path)!r}).iterdir():
            try:
                fastnn.compile_model(path)
            except ValueError as error:
                is_memory_error = "does not fit in memory" in str(error)
                print("refused", is_memory_error and "sparse" not in path.name)
    """
    assert get_python_output(code).splitlines() == ["refused False"] * (len(models) + 2)
