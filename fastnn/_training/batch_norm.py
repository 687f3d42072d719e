"""Measures batch norm's statistics with the present weights.

The running averages that training keeps describe the weights of earlier steps. Where a layer's
input is far from 0, one step moves its mean by several standard deviations.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from fastnn._data.columns import RowIndex
from fastnn._data.dataset import Dataset, DataSource
from fastnn._dispatch import kernels
from fastnn._graph import ExecutionPlan, Graph, Node, set_evaluation_mode
from fastnn._native.runtime import empty
from fastnn._ops.linear import linear
from fastnn._ops.scalars import FLOAT_MIN
from fastnn._training.losses import ROW_WEIGHTS
from fastnn._training.model import STEPS, TrainableModel
from fastnn._types import FLOAT64, Array

# The sample is a sixteenth of the rows, within these limits. It costs 2% of an epoch, and its means
# have a standard error of at most 3% of a standard deviation.
MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS = 1024, 8192
MAX_BATCH_VALUES, MIN_BATCH_ROWS = 2**19, 256
MAX_LOADED_VALUES = 2**22  # of a sample of out-of-core rows


class StatisticsMeter:
    """A forward pass without dropout that leaves each batch's statistics in `buffer`.

    All statistics are one array of shape (2, channels): the means and the variances.
    """

    def __init__(self, model: TrainableModel, csr_inputs: tuple[str, ...]) -> None:
        self.nodes = [node for node in model.graph.nodes if node.operator == "batch_norm"]
        widths = [model.graph.values[node.output].size for node in self.nodes]
        decays = [node.attributes["decay"] for node in self.nodes]
        self.decay = decays[0] if len(set(decays)) == 1 else np.repeat(decays, widths)
        self.buffer = np.zeros((2, sum(widths)), model.dtype)
        self.positions = {
            name: (kind, slice(stop - width, stop))
            for node, width, stop in zip(self.nodes, widths, accumulate(widths), strict=True)
            for kind, name in enumerate(node.sources[3:5])
        }
        self.views = {name: self.buffer[position] for name, position in self.positions.items()}
        # An ExecutionPlan takes no CSR input, so the products with those are its inputs instead.
        self.csr_inputs = csr_inputs
        self.csr_nodes = [node for node in model.graph.nodes if node.inputs[0] in csr_inputs]
        graph = self._build_graph(set_evaluation_mode(model.graph))
        widest = max(value.size for value in graph.values.values() if value.batched)
        self.plan = ExecutionPlan(graph, model.dtype)
        graph = self.plan.graph
        self.source_names = (*graph.inputs, *graph.parameters)
        self.output_sizes = [graph.values[name].size for name in graph.outputs]
        self.batch_size = max(MIN_BATCH_ROWS, MAX_BATCH_VALUES // widest)

    def measure(self, model: TrainableModel, data: Dataset) -> Array:
        row_count = data.row_count
        if row_count <= self.batch_size:
            index = slice(row_count) if isinstance(data.rows, int) else data.rows
            return self._measure_batch(model, data, index, row_count)[0]
        order = data.create_order()
        kernels[model.dtype].shuffle(order, 0, row_count, 0)  # each batch must represent all rows
        indices = np.array_split(order, -(-row_count // self.batch_size))
        results = [self._measure_batch(model, data, index, len(index)) for index in indices]
        batches, totals = zip(*results, strict=True)
        pooled: Array = np.average(batches, 0, totals)
        pooled[1] += np.average([(batch[0] - pooled[0]) ** 2 for batch in batches], 0, totals)
        return pooled

    def _measure_batch(
        self, model: TrainableModel, data: Dataset, index: RowIndex, row_count: int
    ) -> tuple[Array, float]:
        """Return the rows' statistics and their total weight."""
        weights = data.get_weights(index)
        arrays: dict[str, Any] = {**model.parameters.effective, **self.views, ROW_WEIGHTS: weights}
        for name, column in data.features.items():
            if name not in self.csr_inputs:
                arrays[name] = column.read(index)
        for node in self.csr_nodes:
            name, weight, bias = node.sources[0], arrays[node.sources[1]], node.inputs[2]
            rows = data.features[name].values[index].astype(model.dtype)
            arrays[node.output] = linear(rows, weight, arrays.get(bias or ""), need_grad=False)[0]
        buffers = list(map(arrays.__getitem__, self.source_names))
        buffers += [empty((row_count, size), model.dtype) for size in self.output_sizes]
        program = self.plan.forward_program
        program.run(
            row_count, buffers, empty((program.get_arena_size(row_count) // 8,), FLOAT64), 0
        )
        total = row_count if weights is None else float(weights.sum())
        # Without Bessel's correction, the variances of batches and of repeated rows add up.
        statistics = self.buffer.astype(FLOAT64)
        statistics[1] *= 1 - (1 / total if weights is None else np.square(weights / total).sum())
        return statistics, total

    def read(self, model: TrainableModel) -> Array:
        statistics = np.empty(self.buffer.shape)
        for name, position in self.positions.items():
            statistics[position] = model.parameters.arrays[name]
        return statistics

    def write(self, model: TrainableModel, statistics: Array) -> None:
        for name, position in self.positions.items():
            model.parameters.arrays[name][...] = statistics[position]

    def _build_graph(self, evaluation_graph: Graph) -> Graph:
        graph = evaluation_graph.with_nodes([])
        graph.add_input(ROW_WEIGHTS, (), "float64")
        for node in evaluation_graph.nodes:
            if node.inputs[0] in self.csr_inputs:
                graph.add_input(node.output, evaluation_graph.values[node.output].shape)
            else:
                graph.append(_make_measuring(node) if node.operator == "batch_norm" else node)
        upstream = graph.get_dependencies(node.sources[0] for node in self.nodes)
        return graph.extract([node.output for node in self.nodes if node.output not in upstream])


def _make_measuring(node: Node) -> Node:
    attributes = {**node.attributes, "training": True, "decay": 0.0}
    return replace(node, inputs=(*node.inputs[:5], ROW_WEIGHTS), attributes=attributes)


class Recalibration:
    """Create it before training, and call `apply` whenever the weights are to be used.

    If `is_incremental`, the data is one of many pieces, and may be too small to replace the earlier
    statistics. Those are then moved by as much as training moves the statistics of this piece.
    """

    def __init__(self, model: TrainableModel, data: DataSource, is_incremental: bool) -> None:
        self._model, self._data = model, data
        self._first_step = float(model.counters[STEPS])
        self._prepared: tuple[StatisticsMeter, Dataset] | None = None
        self._before: tuple[Array, Array] | None = None
        if is_incremental and self._first_step and 1 < data.row_count < MIN_SAMPLE_ROWS:
            meter, sample = self._prepare()
            model.parameters.absorb_user_writes()
            try:
                self._before = meter.read(model), meter.measure(model, sample)
            except FloatingPointError:
                data.check_finite()
                raise

    def apply(self) -> None:
        model = self._model
        meter, sample = self._prepare()
        model.parameters.absorb_user_writes()
        statistics = meter.measure(model, sample)
        if self._before:
            (prior, old), steps = self._before, float(model.counters[STEPS])
            fraction = meter.decay ** (steps - self._first_step)
            fraction = np.minimum(fraction, self._first_step / steps)
            mean, variance, prior_variance = statistics[0], statistics[1], prior[1]
            mean_offset, old_variance = prior[0] - old[0], old[1]
            # A few rows say little about how the variance has grown, so the ratio is shrunk to 1.
            damping = prior_variance * (8 / sample.row_count) + FLOAT_MIN
            moved_variance = prior_variance * (variance + damping) / (old_variance + damping)
            spread = moved_variance - variance + (1 - fraction) * np.square(mean_offset)
            mean += fraction * mean_offset
            # The same rows need no blend.
            np.add(variance, fraction * spread, variance, where=prior_variance != old_variance)
        model.parameters.write(meter.write, model, statistics)

    def apply_after_interrupt(self) -> None:
        """Like `apply`, on few rows, and not at all if they would have to be read first."""
        data = self._data
        if self._prepared or (isinstance(data, Dataset) and not data.is_out_of_core):
            meter, sample = self._prepare()
            self._prepared = meter, sample.draw_sample(MIN_SAMPLE_ROWS)
            self.apply()

    def _prepare(self) -> tuple[StatisticsMeter, Dataset]:
        model, row_count = self._model, self._data.row_count // 16
        if self._prepared:
            sample = self._prepared[1]
        else:
            sample = self._data.draw_sample(min(max(row_count, MIN_SAMPLE_ROWS), MAX_SAMPLE_ROWS))
            if sample.is_out_of_core:  # read it once
                sample = sample.draw_sample(
                    max(MIN_BATCH_ROWS, MAX_LOADED_VALUES // sample.row_width)
                )
                sample = sample.load_rows(sample.create_order())
        csr_inputs = model.find_csr_inputs(sample)
        key = StatisticsMeter, csr_inputs, kernels[model.dtype]
        if key not in model.cache:  # a callback may have changed the graph
            model.cache[key] = StatisticsMeter(model, csr_inputs)
        self._prepared = model.cache[key], sample
        return self._prepared
