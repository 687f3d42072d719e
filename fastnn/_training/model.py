"""A graph with everything that its training resumes from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np

from fastnn._data.columns import CHUNK_SIZE, RowIndex, iterate_chunks
from fastnn._data.dataset import Dataset
from fastnn._dispatch import kernels
from fastnn._graph import Graph, NonFiniteError, Predictor
from fastnn._graph.training import COUNTER_NAMES
from fastnn._ops.hierarchical.softmax import HierarchicalSoftmax
from fastnn._training.early_stopping import Checkpoint
from fastnn._training.history import History
from fastnn._training.losses import TREE_BIAS, TREE_WEIGHT, Loss
from fastnn._training.optimizer import OptimizerOptions
from fastnn._training.parameters import ParameterStore, copy_arrays
from fastnn._types import Array, DType, Shape

STEPS, ROWS, WEIGHT, LOSS, PENALTY = range(len(COUNTER_NAMES))
INIT_STREAM, SPLIT_STREAM, SHUFFLE_STREAM, DROPOUT_STREAM, SAMPLING_STREAM = range(5)

# Packing takes about a millisecond of planning, and one pass over the weights.
PACKING_WORK, CALL_OVERHEAD_WORK = 2e8, 1e7


@lru_cache(64)
def derive_seed(seed: int, stream: int) -> int:
    """Return the seed of one of a model's independent random streams."""
    return int(np.random.SeedSequence([stream, seed]).generate_state(1, np.uint64)[0])


@dataclass(slots=True)
class CachedPredictor:
    layout: object
    live: Predictor
    version: object = None  # of the weights that `work` and `packed` belong to
    work: float = 0.0
    packed: Predictor | None = None


class TrainableModel:
    """`graph` is in training mode, and its one output is the scores, or the features of a tree.

    After assigning to `graph`, `loss` or `bf16`, or changing the reparameterization or the
    optimizer's moment kinds, call `clear_caches`.
    """

    def __init__(
        self,
        graph: Graph,
        dtype: DType,
        parameters: ParameterStore,
        loss: Loss,
        optimizer: OptimizerOptions,
        seed: int,
        bf16: bool = False,
    ) -> None:
        self.graph, self.dtype, self.parameters = graph, dtype, parameters
        self.loss, self.optimizer, self.seed, self.bf16 = loss, optimizer, seed, bf16
        self.moments: dict[str, Array] = {}  # "first.<name>" and "second.<name>"
        self.counters = np.zeros(len(COUNTER_NAMES))  # all but the steps cover one epoch
        self.epoch_key = ""  # identifies the epoch and the data that the counters cover
        self.history = History()
        self.checkpoint: Checkpoint | None = None  # of a fit with early stopping, until it ends
        self.clear_caches()

    def clear_caches(self) -> None:
        self.cache: dict[object, Any] = {}
        # A version of the weights, and the predictor of the scores that will serve it from now on.
        self.current_predictor: tuple[object, Predictor | None] = None, None
        self.has_batch_norm = any(node.operator == "batch_norm" for node in self.graph.nodes)

    def __getstate__(self) -> dict[str, Any]:
        with self.parameters.lock.get_for_reading():
            names = ("parameters", "counters", "history")
            state = vars(self) | {name: copy(getattr(self, name)) for name in names}
            return state | {
                "cache": None,
                "current_predictor": None,
                "moments": copy_arrays(self.moments),
            }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.clear_caches()
        # joblib may deliver read-only, memory-mapped arrays.
        self.moments, self.counters = copy_arrays(self.moments), np.array(self.counters)

    def copy_without_optimizer(self) -> Self:
        """Return an independent copy, with a fresh optimizer and other dropout masks."""
        result = object.__new__(type(self))
        with self.parameters.lock.get_for_reading():
            vars(result).update(vars(self))
            result.parameters, result.history = copy(self.parameters), copy(self.history)
        result.clear_caches()
        result.seed = (self.seed + 1) % 2**64
        result.reset_optimizer()
        return result

    def reset_optimizer(self) -> None:
        self.moments, self.counters, self.epoch_key = {}, np.zeros_like(self.counters), ""

    def get_moment_shapes(self) -> dict[str, Shape]:
        return {
            f"{kind}.{name}": spec.shape
            for kind in self.optimizer.moment_kinds
            for name, spec in self.graph.parameters.items()
            if spec.trainable
        }

    def match_moments(self) -> None:
        """Give the optimizer the arrays that its options need, and keep the existing ones."""
        shapes = self.get_moment_shapes()
        if shapes.keys() != self.moments.keys():
            zero = np.zeros((), self.dtype)
            zeros = {name: np.broadcast_to(zero, shape) for name, shape in shapes.items()}
            self.moments = copy_arrays(
                {name: self.moments.get(name, zeros[name]) for name in zeros}
            )

    def get_prediction_arrays(self) -> Mapping[str, Array]:
        return self.parameters.public

    def get_tree_layer(self) -> HierarchicalSoftmax | None:
        if self.loss.tree is None:
            return None
        arrays = self.parameters.public
        return HierarchicalSoftmax.from_arrays(
            self.loss.tree, arrays[TREE_WEIGHT], arrays[TREE_BIAS]
        )

    def find_csr_inputs(self, data: Dataset) -> tuple[str, ...]:
        """Return the very sparse inputs that only linear layers read."""
        names: tuple[str, ...] = ()
        for name, column in data.features.items():
            if column.is_very_sparse:
                readers = {node.operator for node in self.graph.nodes if name in node.sources}
                names += (name,) * (readers == {"linear"})
        return names

    def get_predictor(
        self, row_count: int, csr_inputs: tuple[str, ...] = (), output: str = ""
    ) -> Predictor:
        """Return a predictor of `output` or of the scores. Call it within `parameters.read`.

        It reads the live arrays, until weights that no user can write have predicted enough rows
        to amortize a packed copy. Both give bitwise identical results.
        """
        store, key = self.parameters, (csr_inputs, output, kernels[self.dtype])
        version, cached = store.version, self.cache.get(key)
        if cached is None or cached.layout is not store.layout:
            cached = CachedPredictor(
                store.layout, self._create_predictor(csr_inputs, output, False)
            )
            self.cache[key] = cached
        if cached.version is not version or version is None:
            cached = self.cache[key] = CachedPredictor(cached.layout, cached.live, version)
        cached.work += row_count * cached.live.row_work + CALL_OVERHEAD_WORK
        if version is None or cached.work < PACKING_WORK:
            return cached.live
        if cached.packed is None and not store.has_views:
            cached.packed = self._create_predictor(csr_inputs, output, True)
        predictor: Predictor = cached.packed or cached.live
        if not (csr_inputs or output):
            self.current_predictor = version, predictor
        return predictor

    def _create_predictor(self, csr_inputs: tuple[str, ...], output: str, packs: bool) -> Predictor:
        graph = self.graph
        if csr_inputs or output or self.loss.tree:
            graph = graph.with_nodes(graph.nodes, input_types=dict.fromkeys(csr_inputs, "csr"))
            outputs = [graph.add_node("identity", output)] if output else graph.outputs
            graph = graph.extract(outputs, keeps_inputs=True)
        return Predictor(graph, self.get_prediction_arrays(), self.dtype, packs_weights=packs)

    def iterate_scores(self, data: Dataset, output: str = "") -> Iterator[tuple[RowIndex, Array]]:
        """Yield chunks of rows with their scores, or with the graph's value `output`."""
        csr_inputs = () if output in self.graph.inputs else self.find_csr_inputs(data)
        predictor = self.parameters.read(self.get_predictor, data.row_count, csr_inputs, output)
        columns = [(data.features[name], name in csr_inputs) for name in self.graph.inputs]
        width = self.graph.values[output or self.graph.outputs[0]].size
        for column, as_csr in columns:
            is_gathered = not (as_csr or isinstance(data.rows, int))
            width += column.width if is_gathered else column.get_staged_width(as_csr)
        # Fewer rows would not amortize reading the weights.
        min_rows = min(256, predictor.row_work // width, predictor.max_call_rows)
        max_rows = min(predictor.max_call_rows, 256 if self.loss.tree else CHUNK_SIZE)
        for index in iterate_chunks(data.rows, width, max(1, min_rows), max_rows):
            inputs = [c.read_csr(index) if as_csr else c.read(index) for c, as_csr in columns]
            try:
                scores = predictor.predict(*inputs)[0]
            except NonFiniteError:
                data.check_finite()
                raise FloatingPointError(
                    f"the scores are not finite in {self.dtype}: x is far larger than the "
                    "training data, or a weight is not finite"
                ) from None
            yield index, scores
