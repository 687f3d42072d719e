"""Makes regression independent of the target's unit.

The optimizer trains an output layer that predicts standardized targets. The loss is still computed
in the target's unit, and its gradient is scaled to that of the standardized problem. The public
output layer has the unit folded in.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from fastnn._data.columns import iterate_chunks, read_rows
from fastnn._data.dataset import DataSource
from fastnn._graph import Graph, Operator
from fastnn._graph.operators.base import Inputs, check_optional, require_value
from fastnn._graph.values import Attributes, Value
from fastnn._training.losses import Loss, add_constant
from fastnn._types import FLOAT64, Array

ROBUST_LOSSES = ("absolute_error", "huber", "quantile")
ROBUST_SAMPLE_SIZE = 4096  # rows
CONSTANT_SCALE = 1e-3  # of a constant target, relative to its value
NORMAL_QUANTILES = (0.1587, 0.5, 0.8413)  # the mean, and one standard deviation to each side


class Rescale(Operator):
    """`x * scale + shift` per column. Backward multiplies by `gradient_scale`, not by `scale`."""

    name = "rescale"
    input_names = ("x", "scale", "shift", "gradient_scale")
    required_input_count = 4
    backward_reads = ("gradient_scale",)
    differentiable_inputs: ClassVar[tuple[str, ...]] = ("x",)

    def infer_output(self, inputs: Inputs, attributes: Attributes) -> Value:
        x = require_value("x", inputs[0], batched=True)
        for name, value in zip(self.input_names[1:], inputs[1:], strict=True):
            check_optional(name, value, (x.size,))
        return x


class Moments(NamedTuple):
    """Each column's total weight, mean, and weighted sum of squared deviations, in float64."""

    weight: Array
    mean: Array
    squares: Array

    @classmethod
    def measure(cls, values: Array, weights: Array | None) -> Moments:
        """NaN counts as absent."""
        values = values.astype(FLOAT64)
        is_present = ~np.isnan(values)
        weights = is_present if weights is None else is_present * weights[:, None]
        # Deviations from a value of the column are exactly 0 if it is constant.
        origin = np.nan_to_num(values[(weights > 0).argmax(axis=0), np.arange(values.shape[1])])
        values = np.where(weights > 0, values - origin, 0)
        total = weights.sum(axis=0, dtype=FLOAT64)
        mean = (weights * values).sum(axis=0) / np.where(total > 0, total, 1)
        return cls(total, origin + mean, (weights * (values - mean) ** 2).sum(axis=0))

    def merge(self, other: Moments | None) -> Moments:
        if other is None:
            return self
        total, difference = self.weight + other.weight, other.mean - self.mean
        fraction = other.weight / np.where(total > 0, total, 1)
        squares = self.squares + other.squares + difference**2 * self.weight * fraction
        return Moments(total, self.mean + difference * fraction, squares)

    @property
    def variance(self) -> Array:
        return np.asarray(self.squares / np.where(self.weight > 0, self.weight, 1))


def measure_targets(data: DataSource, earlier: Moments | None = None) -> Moments:
    for piece in data.iterate_pieces():
        for index in iterate_chunks(piece.rows, 8 * piece.targets.width):
            values = read_rows(piece.targets.values, index).reshape(-1, piece.targets.width)
            earlier = Moments.measure(values, piece.get_weights(index)).merge(earlier)
    assert earlier is not None
    return earlier


def estimate_center_and_scale(
    loss: Loss, moments: Moments, data: DataSource | None, is_pooled: bool
) -> tuple[Array, Array]:
    """Return a value per output. With `data`, a robust loss gets robust estimates.

    With `is_pooled`, the outputs have one unit, as an image's pixels do.
    """
    center, scale = moments.mean, np.sqrt(moments.variance)
    if loss.name == "poisson":
        center = np.where(center > 0, center, 1)  # the outputs are logarithms
        return np.log(center), np.where((scale > 0) & (scale < center), scale / center, 1)
    if is_pooled:
        scale = np.full_like(scale, np.sqrt(np.mean(scale**2)))
    elif data is not None and loss.name in ROBUST_LOSSES:
        low, center, high = _compute_quantiles(data)
        scale = np.where(high > low, (high - low) / 2, scale)
        center = np.where(np.isnan(center), moments.mean, center)
    scale = np.where(scale > 0, scale, np.where(center == 0, 1, CONSTANT_SCALE * abs(center)))
    return np.repeat(center, loss.outputs_per_target), np.repeat(scale, loss.outputs_per_target)


def _compute_quantiles(data: DataSource) -> Array:
    sample = data.draw_sample(ROBUST_SAMPLE_SIZE)
    index = sample.create_order()
    values = read_rows(sample.targets.values, index).reshape(len(index), -1).astype(FLOAT64)
    order, weights = values.argsort(axis=0), sample.get_weights(index)
    values = np.take_along_axis(values, order, 0)
    totals = (~np.isnan(values) * (1 if weights is None else weights[order])).cumsum(axis=0)
    positions = [(totals >= level * totals[-1]).argmax(axis=0) for level in NORMAL_QUANTILES]
    return np.take_along_axis(values, np.array(positions), 0)


@dataclass(frozen=True)
class TargetScaling:
    """The public layer `prefix` computes `trained * scale + shift`, with float64 per output."""

    prefix: str
    shift: Array
    scale: Array

    @property
    def names(self) -> tuple[str, str]:
        return f"{self.prefix}.weight", f"{self.prefix}.bias"

    def write_public(self, trained: Mapping[str, Array], public: Mapping[str, Array]) -> None:
        weight, bias = self.names
        np.multiply(trained[weight], self.scale, out=public[weight])
        np.add(trained[bias] * self.scale, self.shift, out=public[bias])

    def write_trained(self, trained: Mapping[str, Array], public: Mapping[str, Array]) -> None:
        weight, bias = self.names
        np.divide(public[weight], self.scale, out=trained[weight])
        np.divide(public[bias] - self.shift, self.scale, out=trained[bias])

    def compute_constants(self, loss: Loss) -> dict[str, Array]:
        """Return the inputs of a `Rescale` node that follow `x`, by name."""
        if loss.name == "poisson":
            loss_unit = np.exp(self.shift) * self.scale**2
        elif loss.name == "squared_error":
            loss_unit = self.scale**2
        elif loss.name == "huber":
            loss_unit = self.scale * np.minimum(self.scale, loss.parameter)
        else:
            loss_unit = self.scale
        if (weights := loss.get_output_weights()) is not None:  # these alone balance the outputs
            loss_unit = np.mean(weights * loss_unit)
        arrays = {"scale": self.scale, "shift": self.shift, "gradient": self.scale / loss_unit}
        return {f"target.{name}": array for name, array in arrays.items()}


def add_rescale_node(graph: Graph, scores: str, constants: Mapping[str, Array]) -> str:
    """Return the scores in the target's unit. Only the shapes of `constants` are read."""
    names = [add_constant(graph, {}, name, array) for name, array in constants.items()]
    return graph.add_node("rescale", scores, *names)
