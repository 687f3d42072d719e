"""The onnx package's node tests, for every operator that the importer supports."""

import warnings
from importlib import import_module

import numpy as np
import pytest

import fastnn

onnx = pytest.importorskip("onnx")

from fastnn._io.onnx.importer import CONVERTERS  # noqa: E402

MODULE_NAMES = {
    "BatchNormalization": "batch_normalization",
    "ReduceMean": "reducemean",
    "ReduceSum": "reducesum",
    "ai.onnx.ml.ArrayFeatureExtractor": "ai_onnx_ml.array_feature_extractor",
    "ai.onnx.ml.Binarizer": "ai_onnx_ml.binarizer",
}
WITHOUT_NODE_TESTS = {"ai.onnx.ml.Scaler", "ai.onnx.ml.ZipMap"}
# All their node tests have integer or boolean outputs, or move the batch axis. The models that
# PyTorch and skl2onnx write cover them.
ONLY_REFUSED = {"ArgMax", "Greater", "Shape", "Where"}


def collect_cases(operator):
    """Importing a module of node tests registers its cases."""
    from onnx.backend.test.case import node

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import_module(f"{node.__name__}.{MODULE_NAMES.get(operator, operator.lower())}")
    op_types = [operator.rpartition(".")[2]]
    return [
        case
        for case in node._NodeTestCases
        if [n.op_type for n in case.model.graph.node] == op_types
    ]


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def bind_constants(case, variable_count):
    """All but the first inputs become weights, and the statistics outputs are removed."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    inputs, outputs = ([as_array(value) for value in values] for values in case.data_sets[0])
    for value, array in list(zip(model.graph.input, inputs, strict=True))[variable_count:]:
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), value.name))
    if model.graph.node[0].op_type == "LayerNormalization":
        del model.graph.output[1:], outputs[1:]
    return model, inputs[:variable_count], outputs


@pytest.mark.parametrize("operator", sorted(CONVERTERS.keys() - WITHOUT_NODE_TESTS))
def test_node_gives_the_expected_output_or_is_refused(operator):
    cases, passed_count = collect_cases(operator), 0
    assert cases
    for case in cases:
        for variable_count in {1, len(case.model.graph.input)}:
            source, inputs, expected = bind_constants(case, variable_count)
            try:
                model = fastnn.compile_model(source)
            except ValueError:
                continue
            if not all(np.isfinite(array).all() for array in (*inputs, *expected)):
                with pytest.raises((ValueError, FloatingPointError), match="finite"):
                    model(*inputs)
                is_finite = np.isfinite(expected[0]).reshape(len(expected[0]), -1).all(axis=1)
                inputs, expected = ([a[is_finite] for a in arrays] for arrays in (inputs, expected))
            outputs = model(*inputs)
            for actual, array in zip(
                outputs if len(expected) > 1 else [outputs], expected, strict=True
            ):
                assert actual.shape == array.shape, case.name
                np.testing.assert_allclose(actual, array, case.rtol, 1e-6, err_msg=case.name)
            passed_count += 1
    assert bool(passed_count) == (operator not in ONLY_REFUSED)
