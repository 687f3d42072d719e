"""The hierarchical softmax's interface. `fastnn` and its reference add the arithmetic."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from fastnn import init
from fastnn._ops.docstrings import fill_docstring
from fastnn._ops.hierarchical import tree as class_tree
from fastnn._ops.hierarchical import validation as checks
from fastnn._ops.outputs import copy_to_output
from fastnn._ops.scalars import validate_integer

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

    from fastnn._ops.hierarchical.validation import Batch, Layer
    from fastnn._ops.optimizers import Optimizer
    from fastnn._types import Array, Reduction


class TreeGradients(NamedTuple):
    """`dw[i]` and `db[i]` belong to node `nodes[i]`, and every other node's gradient is 0."""

    dx: Array
    nodes: Array
    dw: Array
    db: Array


class TreeLayer(ABC):
    Tree = class_tree.Tree

    def __init__(
        self,
        n_features: int,
        n_classes: int | None = None,
        *,
        counts: ArrayLike | None = None,
        tree: class_tree.Tree | ArrayLike | None = None,
        dtype: DTypeLike = np.float32,
    ) -> None:
        """The tree is balanced, or Huffman-coded from `counts`, or `tree`. Weights start at 0."""
        features = validate_integer("n_features", n_features, 1)
        if counts is not None and tree is not None:
            raise TypeError("give counts or tree, not both")
        if counts is not None:
            if n_classes is not None:
                n_classes = validate_integer("n_classes", n_classes, 2, class_tree.MAX_CLASSES)
            self.tree = self.Tree.huffman(class_tree.convert_counts(counts, n_classes))
        elif tree is not None:
            self.tree = tree if isinstance(tree, self.Tree) else self.Tree(tree)
        elif n_classes is not None:
            self.tree = self.Tree.balanced(n_classes)
        else:
            raise TypeError("give n_classes, counts or tree")
        if n_classes not in (None, self.tree.n_classes):
            raise ValueError(f"n_classes is {n_classes}, but the tree has {self.tree.n_classes}")
        self.bias = init.bias(self.tree.n_classes - 1, dtype=dtype)
        self.weights = np.zeros((len(self.bias), features), self.bias.dtype)

    @classmethod
    def from_arrays(
        cls, tree: class_tree.Tree | ArrayLike, weights: ArrayLike, bias: ArrayLike
    ) -> Self:
        """Create a layer with existing weights. C-ordered arrays of one dtype are not copied.

        Parameters
        ----------
        tree : Tree or array_like of shape (n_classes - 1, 2)
            A tree, or its `children`.
        weights : array_like of shape (n_classes - 1, n_features)
            One row per node.
        bias : array_like of shape (n_classes - 1,)
            One value per node.

        Returns
        -------
        HierarchicalSoftmax
            The layer.

        Raises
        ------
        TypeError, ValueError
            If an array has the wrong type or shape.
        """
        layer = cls.__new__(cls)
        tree = tree if isinstance(tree, cls.Tree) else cls.Tree(tree)
        layer.tree, layer.weights, layer.bias = checks.validate_layer(tree, weights, bias)
        return layer

    @property
    def params(self) -> list[Array]:
        """`[weights, bias]`, from which to make the layer's optimizer."""
        return [self.weights, self.bias]

    def _validate_state(self) -> Layer:
        return checks.validate_layer(self.tree, self.weights, self.bias)

    @fill_docstring
    def loss(
        self,
        x: ArrayLike,
        labels: ArrayLike,
        *,
        sample_weight: ArrayLike | None = None,
        reduction: Reduction = "mean",
        need_grad: bool = True,
        out: Array | None = None,
    ) -> tuple[Any, Any]:
        """Compute the cross-entropy and its gradients.

        Parameters
        ----------
        x : array_like of shape (rows, n_features)
            The features.
        labels : array_like of shape (rows,)
            Class indices.
        $sample_weight
        $reduction
        out : ndarray of shape (rows, n_features), optional
            Receives `dx`.

        Returns
        -------
        loss : float, or ndarray of shape (rows,) with reduction="none"
            The cross-entropy.
        grads : tuple (dx, nodes, dw, db), or None
            `dw[i]` and `db[i]` belong to the visited node `nodes[i]`.

        $raises
        """
        layer = self._validate_state()
        batch = checks.prepare_batch(layer, x, labels, sample_weight, reduction)
        if not need_grad:
            if out is not None:
                raise ValueError("out is for dx, which need_grad=False leaves out")
            return self._compute_loss(layer, batch, None, None)[0], None
        inputs = {"x": x, "labels": labels, "sample_weight": sample_weight}
        dx = checks.prepare_result(layer, out, batch.x.shape, **inputs)
        loss, grads = self._compute_loss(layer, batch, dx, None)
        return loss, TreeGradients(copy_to_output(out, dx), *grads)

    def update(self, optimizer: Optimizer, grads: TreeGradients) -> None:
        """Take one optimizer step on the listed nodes. Other nodes and their moments stay.

        Parameters
        ----------
        optimizer : fastnn.optim.Optimizer
            Created from `params` alone.
        grads : tuple (dx, nodes, dw, db)
            As `loss` returns them.

        Raises
        ------
        TypeError, ValueError
            If `optimizer` or `grads` does not belong to this layer. Nothing is written then.
        """
        layer = self._validate_state()
        checks.check_optimizer(layer, optimizer)
        self._update_nodes(optimizer, *checks.validate_node_gradients(layer, grads))
        optimizer._steps += 1

    @fill_docstring
    def step(
        self,
        x: ArrayLike,
        labels: ArrayLike,
        optimizer: Optimizer,
        *,
        sample_weight: ArrayLike | None = None,
        reduction: Reduction = "mean",
        out: Array | None = None,
    ) -> tuple[Any, Array]:
        """Run `loss` and `update` in one call, without storing `dw`.

        Parameters
        ----------
        x : array_like of shape (rows, n_features)
            The features.
        labels : array_like of shape (rows,)
            Class indices.
        optimizer : fastnn.optim.Optimizer
            Created from `params` alone.
        $sample_weight
        reduction : {"mean", "sum", "none"}, default "mean"
            As for `loss`.
        out : ndarray of shape (rows, n_features), optional
            Receives `dx`.

        Returns
        -------
        loss : float, or ndarray of shape (rows,) with reduction="none"
            The cross-entropy, before the update.
        dx : ndarray of shape (rows, n_features)
            Its gradient with respect to `x`.

        $raises
        """
        layer = self._validate_state()
        checks.check_optimizer(layer, optimizer)
        batch = checks.prepare_batch(layer, x, labels, sample_weight, reduction)
        batch = checks.Batch(checks.copy_if_aliased(layer, batch.x), *batch[1:])
        inputs = {"x": x, "labels": labels, "sample_weight": sample_weight}
        dx = checks.prepare_result(layer, out, batch.x.shape, **inputs)
        loss, _ = self._compute_loss(layer, batch, dx, optimizer)
        optimizer._steps += 1
        return loss, copy_to_output(out, dx)

    @fill_docstring
    def probabilities(self, x: ArrayLike, *, log: bool = False, out: Array | None = None) -> Array:
        """Compute every class's probability.

        Parameters
        ----------
        x : array_like of shape (rows, n_features)
            The features.
        log : bool, default False
            Return logarithms of the probabilities.
        $out

        Returns
        -------
        ndarray of shape (rows, n_classes)
            The probabilities, or their logarithms.

        $raises
        """
        layer = self._validate_state()
        rows = checks.prepare_features(layer, x)
        result = checks.prepare_result(layer, out, (len(rows), layer.tree.n_classes), x=x)
        self._compute_probabilities(layer, rows, bool(log), result)
        return copy_to_output(out, result)

    def top_k(self, x: ArrayLike, k: int = 1, *, log: bool = False) -> tuple[Array, Array]:
        """Find each row's `k` most probable classes, exactly.

        Parameters
        ----------
        x : array_like of shape (rows, n_features)
            The features.
        k : int, default 1
            From 1 to `n_classes`.
        log : bool, default False
            Return logarithms of the probabilities.

        Returns
        -------
        classes, probabilities : ndarray of shape (rows, k)
            In order of falling probability. Ties go to the lower class index.

        Raises
        ------
        TypeError, ValueError
            If `x` or `k` is invalid.
        """
        layer = self._validate_state()
        rows = checks.prepare_features(layer, x)
        shape = (len(rows), validate_integer("k", k, 1, layer.tree.n_classes))
        classes, values = np.empty(shape, np.int64), np.empty(shape, rows.dtype)
        self._find_top_k(layer, rows, bool(log), classes, values)
        return classes, values

    def __repr__(self) -> str:
        return f"<HierarchicalSoftmax of {self.tree.n_classes} classes>"

    @abstractmethod
    def _compute_loss(
        self, layer: Layer, batch: Batch, dx: Array | None, optimizer: Optimizer | None
    ) -> tuple[Any, Any]:
        """The loss and, given `dx`, the nodes' gradients, unless `optimizer` applies them."""

    @abstractmethod
    def _update_nodes(self, optimizer: Optimizer, nodes: Array, dw: Array, db: Array) -> None: ...

    @abstractmethod
    def _compute_probabilities(self, layer: Layer, x: Array, log: bool, result: Array) -> None: ...

    @abstractmethod
    def _find_top_k(
        self, layer: Layer, x: Array, log: bool, classes: Array, values: Array
    ) -> None: ...
