"""The binary tree of a hierarchical softmax."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from fastnn._ops.arrays import make_shape_error
from fastnn._ops.inputs import convert_indices, convert_input, convert_per_class
from fastnn._ops.loss_validation import check_elements
from fastnn._ops.scalars import validate_integer

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from fastnn._types import Array

MAX_CLASSES = 2**30  # classes and nodes are numbered together, in 32 bits


class Tree:
    """An immutable binary tree whose leaves are the classes. It holds no weights.

    Parameters
    ----------
    children : array_like of shape (n_classes - 1, 2)
        Row i is node i, and lists its two children: a class by its index, or an earlier node j as
        `n_classes + j`. The last node is the root. The first two columns of a SciPy linkage matrix
        have this form.

    Raises
    ------
    TypeError, ValueError
        If `children` does not describe such a tree.
    """

    def __init__(self, children: ArrayLike) -> None:
        given = convert_input("children", children)
        if given.ndim != 2 or given.shape[1] != 2 or not 0 < len(given) < MAX_CLASSES:
            raise make_shape_error(
                "children", given, "(classes - 1, 2)", f"2 to {MAX_CLASSES} classes"
            )
        given = convert_indices("children", given)
        classes = len(given) + 1
        unknown = (given < 0) | (given >= np.arange(classes, 2 * classes - 1)[:, None])
        check_elements("children", given, unknown, "is neither a class nor an earlier node")
        self._children = given.astype(np.int32)
        order = np.arange(given.size, dtype=np.int32).reshape(given.shape)
        self._parent_edges = np.zeros(given.size, np.int32)
        self._parent_edges[given] = order
        check_elements("children", given, self._parent_edges[given] != order, "appears twice")
        self._depths = _compute_depths(self._parent_edges, classes)
        self._max_depth = int(self._depths.max())

    @classmethod
    def balanced(cls, n_classes: int) -> Tree:
        """Build a tree whose depths differ by at most 1. Adjacent classes share most ancestors.

        Parameters
        ----------
        n_classes : int
            From 2 to 2**30.

        Returns
        -------
        Tree
            The tree.

        Raises
        ------
        TypeError, ValueError
            If `n_classes` is invalid.
        """
        classes = validate_integer("n_classes", n_classes, 2, MAX_CLASSES)
        return cls(np.arange(2 * classes - 2).reshape(-1, 2))

    @classmethod
    def huffman(cls, counts: ArrayLike) -> Tree:
        """Build the tree of minimum mean depth.

        Parameters
        ----------
        counts : array_like of shape (n_classes,) or mapping
            Each class's frequency, finite and at least 0. A mapping or a pandas Series is matched
            by class index, and omitted classes have count 0.

        Returns
        -------
        Tree
            The tree.

        Raises
        ------
        TypeError, ValueError
            If a count or a key is invalid.
        """
        counts = convert_counts(counts, None)
        if counts.ndim != 1 or not 2 <= len(counts) <= MAX_CLASSES:
            raise make_shape_error("counts", counts, "(classes,)", f"2 to {MAX_CLASSES} classes")
        is_invalid = ~((counts >= 0) & (counts < np.inf))
        check_elements("counts", counts, is_invalid, "must be finite and at least 0")
        classes, order = len(counts), np.argsort(counts, kind="stable")
        labels = order.tolist()
        # Nodes are created in order of weight, so two queues replace a heap.
        leaves = [*(counts[order] / max(float(counts.max()), 1.0)).tolist(), math.inf]
        nodes = [math.inf] * classes
        children: list[int] = []
        leaf = node = 0
        for new_node in range(classes - 1):
            weight = 0.0
            for _ in range(2):
                if leaves[leaf] <= nodes[node]:
                    weight += leaves[leaf]
                    children.append(labels[leaf])
                    leaf += 1
                else:
                    weight += nodes[node]
                    children.append(classes + node)
                    node += 1
            nodes[new_node] = weight
        return cls(np.reshape(children, (-1, 2)))

    @classmethod
    def from_nested(cls, pairs: Any) -> Tree:
        """Build a tree from nested pairs.

        Parameters
        ----------
        pairs : tuple or list
            Nested pairs of class indices, such as `((0, 2), (1, (3, 4)))`.

        Returns
        -------
        Tree
            The tree.

        Raises
        ------
        TypeError, ValueError
            Unless each class occurs exactly once.
        """
        children: list[int] = []  # until the classes are counted, node j is -1 - j
        finished: list[int] = []
        seen: set[int] = set()
        pending = [(pairs, False)]
        while pending:
            item, is_expanded = pending.pop()
            if is_expanded:
                children += finished[-2:]
                finished[-2:] = [-(len(children) // 2)]
            elif not isinstance(item, (tuple, list)):
                finished.append(validate_integer("a class in pairs", item, 0, MAX_CLASSES - 1))
            elif len(item) != 2:
                raise ValueError(f"pairs must nest two items at a time, got {len(item)}")
            elif id(item) in seen:
                raise ValueError("pairs holds the same pair twice")
            else:
                seen.add(id(item))
                pending += [(item, True), (item[1], False), (item[0], False)]
        numbers = np.array(children, np.int64).reshape(-1, 2)
        classes = len(numbers) + 1
        missing = np.setdiff1d(np.arange(classes), numbers)
        if missing.size:
            raise ValueError(f"pairs must hold each class once, and lacks {missing[0]}")
        return cls(np.where(numbers < 0, classes - 1 - numbers, numbers))

    @property
    def n_classes(self) -> int:
        """The number of leaves."""
        return len(self._depths)

    @property
    def children(self) -> Array:
        """A copy of the one array from which `Tree(children)` rebuilds the tree."""
        return self._children.copy()

    @property
    def depths(self) -> Array:
        """A copy of each class's path length, of shape (n_classes,)."""
        return self._depths.copy()

    def get_native_arrays(self) -> tuple[Array, Array, Array, int]:
        """Return the tree in the form that the kernels' `parse_class_tree` takes."""
        return self._children, self._parent_edges, self._depths, self._max_depth

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.children,)

    def __repr__(self) -> str:
        return f"<Tree of {self.n_classes} classes, {self._max_depth} deep>"


def convert_counts(counts: object, class_count: int | None) -> Array:
    """Keyed counts are matched by class index. Without `class_count`, the largest key decides."""
    if hasattr(type(counts), "columns"):
        from fastnn._data.tables import read_frame

        keys = read_frame("counts", counts)[:, 0].to_list()
    elif hasattr(counts, "items"):
        keys = [key for key, _ in counts.items()]
    else:
        return convert_input("counts", counts)
    if class_count is None:
        indices = [validate_integer("a key of counts", key, 0, MAX_CLASSES - 1) for key in keys]
        class_count = max(indices, default=0) + 1
    return convert_per_class("counts", counts, class_count, 0.0)


def _compute_depths(parent_edges: Array, classes: int) -> Array:
    """Pointer jumping, so that a chain takes only log2(classes) iterations."""
    root = len(parent_edges)
    ancestors = np.append(classes + parent_edges // 2, np.int32(root))
    distance: Array = (np.arange(root + 1) != root).astype(np.int32)
    while ancestors.min() != root:
        distance += distance[ancestors]
        ancestors = ancestors[ancestors]
    return distance[:classes].copy()
