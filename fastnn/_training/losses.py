"""The losses that a graph can be trained on, and their lowering to nodes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from fastnn._graph import Graph, ParameterSpec
from fastnn._graph.training import LossFunction
from fastnn._ops.hierarchical.tree import Tree
from fastnn._ops.scalars import FLOAT_MAX, FLOAT_MIN
from fastnn._types import Array

TARGETS, ROW_WEIGHTS = "targets", "row_weights"  # a training graph's additional inputs
TREE_WEIGHT, TREE_BIAS = "nodes.weight", "nodes.bias"
TREE_LOSS, CUSTOM_LOSS = "hierarchical_softmax", "custom"
MIN_FUSED_CLASS_COUNT = 1000


class LossParameter(NamedTuple):
    name: str
    default: float
    low: float = 0.0
    high: float = FLOAT_MAX


class LossInfo(NamedTuple):
    # One class per row; a yes or no per output; numbers; or whatever a function takes.
    family: Literal["classes", "binary", "values", "custom"]
    parameter: LossParameter | None = None
    link: Literal["identity", "exp", "softmax", "logistic"] | None = None


_MARGIN = LossParameter("margin", 1.0)
_SMOOTHING = LossParameter("label_smoothing", 0.0, high=1.0)

LOSSES = {
    "cross_entropy": LossInfo("classes", _SMOOTHING, "softmax"),
    "hinge": LossInfo("classes", _MARGIN),
    "squared_hinge": LossInfo("classes", _MARGIN),
    TREE_LOSS: LossInfo("classes", None, "softmax"),
    "sigmoid_cross_entropy": LossInfo("binary", _SMOOTHING, "logistic"),
    "binary_hinge": LossInfo("binary", _MARGIN),
    "squared_binary_hinge": LossInfo("binary", _MARGIN),
    "squared_error": LossInfo("values", None, "identity"),
    "absolute_error": LossInfo("values", None, "identity"),
    "huber": LossInfo("values", LossParameter("delta", 1.0, FLOAT_MIN), "identity"),
    "poisson": LossInfo("values", None, "exp"),
    "quantile": LossInfo("values", LossParameter("quantile", 0.5, high=1.0), "identity"),
}


def get_loss_info(name: str) -> LossInfo:
    return LossInfo("custom") if name == CUSTOM_LOSS else LOSSES[name]


@dataclass(frozen=True)
class Loss:
    """`gain` times the loss `name`, with validated `options`.

    The options are the loss's parameter, "output_weight" (one per target column) and
    "mask_missing" (NaN targets are skipped). With a list of quantiles, each target column has
    consecutive outputs, one per quantile.
    """

    name: str
    options: Mapping[str, Any] = field(default_factory=dict)
    gain: float = 1.0
    tree: Tree | None = None
    function: LossFunction | None = None

    @property
    def parameter(self) -> Any:
        parameter = get_loss_info(self.name).parameter
        if parameter is None:
            return float(self.name == "poisson")  # selects half the deviance
        return self.options.get(parameter.name, parameter.default)

    @property
    def outputs_per_target(self) -> int:
        return int(np.size(self.parameter))

    def get_output_weights(self) -> Array | None:
        weights = self.options.get("output_weight")
        return None if weights is None else np.repeat(weights, self.outputs_per_target)


class TargetSpec(NamedTuple):
    """What a row of the targets is: a class index, or `width` numbers."""

    holds_labels: bool
    width: int


def add_constant(graph: Graph, constants: dict[str, Array], name: str, value: Array) -> str:
    constants[name] = value
    return graph.add_parameter(name, ParameterSpec(value.shape, trainable=False))


def _is_fusible(graph: Graph, scores: str, loss: Loss) -> bool:
    """Return whether `linear_cross_entropy`, which stores no scores, can replace the last layer."""
    if loss.name != "cross_entropy" or graph.values[scores].size < MIN_FUSED_CLASS_COUNT:
        return False
    node = graph.nodes[-1]
    is_dense = graph.values[node.sources[0]].element_type == "float"
    return node.operator == "linear" and node.output == scores and is_dense


def add_loss(
    graph: Graph,
    constants: dict[str, Array],
    scores: str,
    loss: Loss,
    target_spec: TargetSpec,
    reduction: Literal["mean", "none"] = "mean",
) -> None:
    """Make the loss the output of `graph`, which gains an input. `constants` gains arrays."""
    if target_spec.holds_labels:
        targets = graph.add_input(TARGETS, (), "index")
    else:
        targets = graph.add_input(TARGETS, (target_spec.width,))
    weights = ROW_WEIGHTS if ROW_WEIGHTS in graph.inputs else None
    if loss.tree is not None:
        inputs: tuple[str | None, ...] = (scores, TREE_WEIGHT, TREE_BIAS, targets, weights)
        graph.outputs = [graph.add_node(TREE_LOSS, *inputs, max_depth=loss.tree.depths.max())]
        return
    if loss.name == CUSTOM_LOSS:
        graph.outputs = [graph.add_node("custom_loss", scores, targets, weights)]
        return

    if weights and target_spec.holds_labels and _is_fusible(graph, scores, loss):
        linear = graph.nodes[-1]  # fusion removes it, as nothing reads it
        attributes = {**linear.attributes, "parameter": loss.parameter, "gain": loss.gain}
        inputs = (*linear.inputs, targets, weights)
        graph.outputs = [graph.add_node("linear_cross_entropy", *inputs, **attributes)]
        return

    parameter, output_weights, quantiles = loss.parameter, None, None
    if loss.name == "sigmoid_cross_entropy" and parameter:
        targets = graph.add_node("affine", targets, scale=1 - parameter, shift=parameter / 2)
        parameter = 0.0
    if np.ndim(parameter):
        zeros = add_constant(graph, constants, "loss.zeros", np.zeros(len(parameter)))
        targets = graph.add_node("reshape", targets, shape=(target_spec.width, 1))
        targets = graph.add_node("add", targets, zeros)  # repeats each target
        levels = np.tile(parameter, target_spec.width)
        quantiles, parameter = add_constant(graph, constants, "loss.quantiles", levels), 0.5
    if (values := loss.get_output_weights()) is not None:
        output_weights = add_constant(graph, constants, "loss.output_weights", values)
    output = graph.add_node(
        "loss",
        *(scores, targets, weights, None, output_weights, quantiles),
        kind=loss.name,
        parameter=parameter,
        reduction=reduction,
        gain=loss.gain,
        masks_missing_targets=loss.options.get("mask_missing", False),
    )
    graph.outputs = [output]
