"""The copy from which a failed epoch is undone."""

from __future__ import annotations

import numpy as np

from fastnn._data.dataset import Dataset, DataSource
from fastnn._dispatch import kernels
from fastnn._ops.hierarchical.softmax import HierarchicalSoftmax
from fastnn._training.losses import TREE_BIAS, TREE_WEIGHT
from fastnn._training.model import TrainableModel
from fastnn._training.parameters import MAX_PACKED_SIZE, merge_packed
from fastnn._types import Array

ROWS_PER_ACCESS = 8  # a table with fewer rows per access is copied whole


class Snapshot:
    """Saves the arrays that an epoch writes. Of a large sparse parameter, only the rows in use."""

    def __init__(self, model: TrainableModel) -> None:
        self.layout, self.moments = model.parameters.layout, model.moments
        self._dtype, self._graph, self._tree = model.dtype, model.graph, model.loss.tree
        self._path_finder: HierarchicalSoftmax | None = None
        store = model.parameters
        arrays = merge_packed(store.arrays) | merge_packed(model.moments)
        self._sparse: dict[str, list[Array]] = {}
        for name, spec in model.graph.parameters.items():
            if spec.sparse and model.graph.values[name].size >= MAX_PACKED_SIZE:
                names = [n for n in (name, f"first.{name}", f"second.{name}") if n in arrays]
                owner = TREE_WEIGHT if name == TREE_BIAS else name
                self._sparse.setdefault(owner, []).extend(map(arrays.pop, names))
        self._dense = [*arrays.values(), *merge_packed(store.averages).values()]
        self._dense_copies = [(array, np.empty_like(array)) for array in self._dense]
        self._sparse_copies: list[tuple[Array, Array | slice, Array]] = []

    def save(self, data: DataSource) -> None:
        for array, saved in self._dense_copies:
            saved[...] = array
        if self._sparse:
            self._sparse_copies = []
            for name, arrays in self._sparse.items():
                rows = self._find_accessed_rows(name, data)
                self._sparse_copies += [(array, rows, array[rows].copy()) for array in arrays]

    def restore(self) -> None:
        for array, saved in self._dense_copies:
            array[...] = saved
        for array, rows, saved in self._sparse_copies:
            array[rows] = saved

    def are_arrays_finite(self) -> bool:
        """Check the present values of what `save` copied."""
        arrays = self._dense
        if self._sparse:
            arrays = arrays + [array[rows] for array, rows, _ in self._sparse_copies]
        return kernels[self._dtype].are_finite(arrays)

    def _find_accessed_rows(self, name: str, data: DataSource) -> Array | slice:
        """Return a superset of the rows that an epoch on `data` updates."""
        table_rows = self._graph.values[name].shape[0]
        if not isinstance(data, Dataset):
            return slice(None)
        if self._tree and name == TREE_WEIGHT:
            if data.row_count * ROWS_PER_ACCESS > table_rows:
                return slice(None)
            if self._path_finder is None:
                self._path_finder = HierarchicalSoftmax(1, tree=self._tree)
            labels = data.targets.read(data.create_order())
            features = np.zeros((len(labels), 1), np.float32)
            return np.asarray(self._path_finder.loss(features, labels)[1].nodes)
        source = next(node.sources[0] for node in self._graph.nodes if name in node.sources)
        for node in reversed(self._graph.nodes):
            if node.output == source and node.operator in ("slice", "reshape"):
                source = node.sources[0]
        column = data.features.get(source)
        if column is None or data.row_count * column.width * ROWS_PER_ACCESS > table_rows:
            return slice(None)
        values = column.read(data.create_order())
        return np.asarray(values[(values >= 0) & (values < table_rows)], np.int64)
