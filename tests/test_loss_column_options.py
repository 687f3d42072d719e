"""Per-output weights, missing targets and per-column quantiles in the pointwise losses."""

import numpy as np
import pytest
from helpers import assert_close, draw_normal, to_float64

from fastnn import reference
from fastnn._graph import ExecutionPlan, Graph, ParameterSpec

pytestmark = pytest.mark.usefixtures("isa")

SHAPES = [(5, 1), (300, 3), (19, 7), (9, 70), (3, 1100)]
REFERENCE_FUNCTIONS = {
    "squared_error": reference.squared_error,
    "absolute_error": reference.absolute_error,
    "sigmoid_cross_entropy": reference.sigmoid_cross_entropy,
    "binary_hinge": reference.binary_hinge_loss,
}


def evaluate_loss_node(kind, scores, targets, row_weights, output_weights, quantiles, **attributes):
    """Returns the mean loss and its gradient."""
    graph = Graph()
    arrays = {"scores": scores, "targets": targets, "row_weights": row_weights}
    inputs = [graph.add_input(name, scores.shape[1:]) for name in ("scores", "targets")]
    inputs += [graph.add_input("row_weights", (), "float64"), None]
    for name, array in {"output_weights": output_weights, "quantiles": quantiles}.items():
        arrays[name] = array
        spec = ParameterSpec(scores.shape[1:], trainable=False)
        inputs.append(None if array is None else graph.add_parameter(name, spec))
    graph.outputs = [graph.add_node("loss", *inputs, kind=kind, **attributes)]
    plan = ExecutionPlan(graph, scores.dtype, gradients=("scores",))
    (loss,), tape = plan.forward(arrays)
    return loss, plan.backward(tape, [np.ones((), scores.dtype)])["scores"]


def compute_expected(function, scores, targets, element_weights, row_weights):
    """Evaluates `function` on each element as a row of its own."""
    is_present = ~np.isnan(targets)
    weights = element_weights * is_present * row_weights[:, None] / row_weights.sum()
    return function(
        to_float64(scores).ravel(),
        np.where(is_present, to_float64(targets), 1).ravel(),
        sample_weight=weights.ravel(),
        reduction="sum",
    )


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", REFERENCE_FUNCTIONS)
def test_output_weights_and_missing_targets(dtype, kind, shape):
    scores, targets = draw_normal(shape, dtype), (draw_normal(shape, seed=1) > 0).astype(dtype)
    targets.flat[::4] = np.nan
    scores.flat[0] = np.inf  # has no target
    row_weights, output_weights = np.arange(shape[0]) % 3 / 2, (1 + np.arange(shape[1])) % 4 / 2
    loss, grad = evaluate_loss_node(
        kind,
        scores,
        targets,
        row_weights,
        output_weights.astype(dtype),
        None,
        parameter=float(kind == "binary_hinge"),
        masks_missing_targets=True,
    )
    expected_loss, expected_grad = compute_expected(
        REFERENCE_FUNCTIONS[kind], scores, targets, output_weights, row_weights
    )
    assert_close(loss, expected_loss, dtype)
    assert_close(grad.ravel(), expected_grad, dtype)


@pytest.mark.parametrize("shape", SHAPES)
def test_one_quantile_per_column(dtype, shape):
    scores, targets = draw_normal((2, *shape), dtype)
    quantiles = np.linspace(0.1, 0.9, shape[1]).astype(dtype)
    loss, grad = evaluate_loss_node("quantile", scores, targets, np.ones(shape[0]), None, quantiles)
    errors = to_float64(scores) - targets
    slopes = np.where(errors > 0, 1 - to_float64(quantiles), -to_float64(quantiles))
    assert_close(loss, (slopes * errors).sum(1).mean(), dtype)
    assert_close(grad, slopes / shape[0], dtype)


@pytest.mark.parametrize(("target", "masks_missing_targets"), [(np.nan, False), (np.inf, True)])
def test_only_masked_nan_targets_are_accepted(dtype, target, masks_missing_targets):
    scores, targets = draw_normal((2, 4, 3), dtype)
    targets[2, 1] = target
    with pytest.raises(ValueError, match="target"):
        evaluate_loss_node(
            "squared_error",
            scores,
            targets,
            np.ones(4),
            np.ones(3, dtype),
            None,
            masks_missing_targets=masks_missing_targets,
        )
