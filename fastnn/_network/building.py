"""Creates a model to suit the first data that a network sees, and adapts it to later data."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace

import numpy as np

from fastnn._data.columns import convert_rows, read_rows
from fastnn._data.dataset import Dataset, DataSource
from fastnn._network.batches import Batch
from fastnn._network.evaluation import evaluate_model
from fastnn._network.features import INPUT, FeaturePipeline
from fastnn._network.model import (
    DataStatistics,
    NetworkModel,
    get_averaged_names,
    lower_network,
)
from fastnn._network.settings import Settings
from fastnn._network.task import Task
from fastnn._ops.hierarchical.tree import Tree
from fastnn._ops.sparse import is_sparse
from fastnn._training import Loss, ParameterStore
from fastnn._training.losses import TREE_LOSS, get_loss_info
from fastnn._training.model import INIT_STREAM, derive_seed
from fastnn._training.target_scaling import (
    ROBUST_LOSSES,
    Moments,
    TargetScaling,
    estimate_center_and_scale,
    measure_targets,
)
from fastnn._types import FLOAT32, FLOAT64, Array, DType
from fastnn.layers import Embedding
from fastnn.layers._builder import initialize_parameters
from fastnn.preprocessing import PCA, Step

# Statistics from a first `partial_fit`, or from a first `fit` on fewer than MIN_FIT_ROWS rows, are
# refined by later calls until these have brought WARMUP_ROWS rows.
MIN_FIT_ROWS, WARMUP_ROWS = 32, 1000
MAX_FLOAT32_INDEX_COUNT = 2**24
MAX_MEASURED_VALUES = 2**22  # of the targets


def create_pipeline(
    settings: Settings, task: Task, first: Batch, steps: Sequence[Step]
) -> FeaturePipeline:
    """Return the pipeline, whose open steps are not fitted yet."""
    schema = first.schema
    for step in steps:  # from here on, the steps get plain arrays and cannot check names
        if step.schema and schema:
            step.schema.check_equal(INPUT, schema)
        schema = schema or step.schema
        if isinstance(step, PCA):
            break
    open_steps = tuple(index for index, step in enumerate(steps) if not step.is_fitted)
    row_shape, dtype = tuple(map(int, first.x.shape[1:])), _choose_dtype(settings, task, first)
    return FeaturePipeline(row_shape, dtype, schema, tuple(map(copy, steps)), open_steps)


def _choose_dtype(settings: Settings, task: Task, first: Batch) -> DType:
    if settings.dtype or settings.precision:
        return np.dtype(settings.dtype or FLOAT32)
    dtype, layer = first.x.dtype, settings.hidden[0] if settings.hidden else None
    if isinstance(layer, Embedding):
        return FLOAT32 if layer.index_count <= MAX_FLOAT32_INDEX_COUNT else FLOAT64
    if dtype.itemsize > (4 if dtype.kind == "f" else 2):
        return FLOAT64
    if get_loss_info(task.loss).family != "values" or task.has_common_unit or is_sparse(first.y):
        return FLOAT32
    # float32 must resolve the targets' spread beside their mean, and hold their squares.
    index = slice(0, 4096) if isinstance(first.rows, int) else first.rows[:4096]
    values = read_rows(convert_rows("y", first.y), index)
    with np.errstate(all="ignore"):  # infinite targets are refused later
        moments = Moments.measure(values.reshape(len(values), -1), None)
    std = np.sqrt(moments.variance)
    is_extreme = (abs(moments.mean) > 1e4 * std) | (std > 1e12) | (std < 1e-12)
    return FLOAT64 if (is_extreme & (std > 0)).any() else FLOAT32


def create_model(
    settings: Settings,
    task: Task,
    features: FeaturePipeline,
    tree: Tree | str,
    seed: int,
    data: DataSource,
    is_incremental: bool,
) -> NetworkModel:
    """`data` holds the training rows."""
    is_warming_up = data.row_count < (WARMUP_ROWS if is_incremental else MIN_FIT_ROWS)
    warmup_rows = data.row_count if is_warming_up else 0
    if features.steps:
        if is_incremental:
            _check_pca_rows(features, data.row_count)
        features.steps = features.fit_steps(data)
        features.width = features.steps[-1].n_features_out_
        features.open_steps = features.open_steps if is_warming_up else ()
    graph = lower_network(settings, features.width, task.output_count)
    for node in graph.nodes:
        index_count = graph.values[node.sources[-1]].shape[0] if node.operator == "embedding" else 0
        if index_count > MAX_FLOAT32_INDEX_COUNT and features.dtype == FLOAT32:
            raise ValueError(f"an Embedding of {index_count} rows needs dtype='float64'")
    rng = np.random.default_rng(derive_seed(seed, INIT_STREAM))
    arrays = initialize_parameters(graph, features.dtype, rng)

    scaling = moments = None
    if get_loss_info(task.loss).family == "values":
        loss, moments = Loss(task.loss, settings.loss_options), _measure_sample(task, data)
        is_robust = task.loss in ROBUST_LOSSES and data.row_count >= MIN_FIT_ROWS
        estimate = estimate_center_and_scale(
            loss, moments, data if is_robust else None, task.has_common_unit
        )
        scaling = TargetScaling(graph.nodes[-1].sources[1].removesuffix(".weight"), *estimate)
        is_constant = not moments.squares.any()  # a placeholder, whose unit is still unknown
        warmup_rows = warmup_rows or int(is_constant)
        moments = None if is_robust and not is_constant else moments
    averages = {name: arrays[name] for name in get_averaged_names(settings, graph)}
    store = ParameterStore(arrays, averages, scaling)
    class_tree = _create_tree(tree, task.output_count, data) if task.loss == TREE_LOSS else None
    model = NetworkModel(settings, task, features, graph, store, seed, class_tree)
    if warmup_rows and (features.open_steps or moments):
        model.statistics = DataStatistics(warmup_rows, moments)
    return model


def _check_pca_rows(features: FeaturePipeline, row_count: int) -> None:
    """The first piece fixes the number of components, which its rows must not limit."""
    for step in map(features.steps.__getitem__, features.open_steps):
        is_open = isinstance(step, PCA) and not isinstance(step.n_components, (int, np.integer))
        if is_open and row_count < min(features.width, WARMUP_ROWS):
            raise ValueError(
                f"{step!r} cannot choose its components from a first piece of {row_count} rows "
                f"with {features.width} features; give an integer n_components, or more rows"
            )


def _measure_sample(
    task: Task, data: DataSource, value_count: int = MAX_MEASURED_VALUES
) -> Moments:
    if isinstance(data, Dataset):
        data = data.draw_sample(max(256, value_count // task.output_count))
    return measure_targets(data)


def sum_class_weights(data: DataSource, class_count: int) -> Array:
    totals = np.zeros(class_count)
    for piece in data.iterate_pieces():
        totals += piece.sum_class_weights(class_count)
    return totals


def _create_tree(tree: Tree | str, class_count: int, data: DataSource) -> Tree:
    if isinstance(tree, Tree):
        if tree.n_classes != class_count:
            raise ValueError(f"tree has {tree.n_classes} classes, but y has {class_count}")
        return tree
    if tree == "balanced":
        return Tree.balanced(class_count)
    counts = np.ones(class_count)  # so that classes yet to come get short paths too
    for piece in data.iterate_pieces():
        counts += Dataset({}, piece.targets, rows=piece.rows).sum_class_weights(class_count)
    return Tree.huffman(counts)


def adapt_model(
    model: NetworkModel, data: DataSource, is_incremental: bool, undo: list[Callable[[], None]]
) -> None:
    """Update preprocessing and target scaling for later data. `undo` gains the inverse changes."""
    statistics = model.statistics
    if statistics.warmup_rows and (is_incremental or data.row_count > statistics.warmup_rows):
        _continue_warmup(model, data, undo)
    elif not is_incremental and isinstance(model.parameters.reparameterization, TargetScaling):
        _adapt_to_new_unit(model, model.parameters.reparameterization, data, undo)


def _continue_warmup(model: NetworkModel, data: DataSource, undo: list[Callable[[], None]]) -> None:
    features, moments = model.features, model.statistics.target_moments
    model.parameters.absorb_user_writes()
    row_count = model.statistics.warmup_rows + data.row_count
    steps, old = features.fit_steps(data), vars(features).copy()
    undo.append(lambda: model.parameters.update(vars(features).update, old))
    open_steps = features.open_steps if row_count < WARMUP_ROWS else ()
    model.parameters.update(vars(features).update, steps=steps, open_steps=open_steps)
    if moments and isinstance(scaling := model.parameters.reparameterization, TargetScaling):
        moments = measure_targets(data, moments)
        estimate = estimate_center_and_scale(model.loss, moments, None, model.task.has_common_unit)
        if _is_outside_tolerance(
            scaling, *estimate, 0.1, 1 / 1.1, 1.1
        ):  # each change costs a new plan
            keeps_predictions = model.parameters.has_user_values or _has_positive_r2(model, data)
            _set_scaling(model, scaling, *estimate, keeps_predictions, undo)
    if row_count >= WARMUP_ROWS:
        row_count, moments = 0, None
    model.statistics = replace(model.statistics, warmup_rows=row_count, target_moments=moments)


def _adapt_to_new_unit(
    model: NetworkModel, scaling: TargetScaling, data: DataSource, undo: list[Callable[[], None]]
) -> None:
    """Rescale for targets that the first fit's unit does not suit at all."""
    for value_count in (1024, MAX_MEASURED_VALUES):  # a small sample rules out most data
        moments = _measure_sample(model.task, data, value_count)
        estimate = estimate_center_and_scale(model.loss, moments, data, model.task.has_common_unit)
        if not _is_outside_tolerance(scaling, *estimate, 5, 0.03, 10):
            return
    _set_scaling(model, scaling, *estimate, _has_positive_r2(model, data), undo)


def _has_positive_r2(model: NetworkModel, data: DataSource) -> bool:
    """Return whether R2 is positive, in which case a new unit must preserve the predictions."""
    return model.parameters.read(evaluate_model, model, data.draw_sample(1024))["r2"] > 0


def _is_outside_tolerance(
    scaling: TargetScaling, shift: Array, scale: Array, offset: float, low: float, high: float
) -> bool:
    """Is the center more than `offset` scales away, or the scales' ratio outside the range?"""
    ratio, distance = scale / scaling.scale, abs(shift - scaling.shift) / scaling.scale
    return bool(((distance > offset) | (ratio < low) | (ratio > high)).any())


def _set_scaling(
    model: NetworkModel,
    old: TargetScaling,
    shift: Array,
    scale: Array,
    keeps_predictions: bool,
    undo: list[Callable[[], None]],
) -> None:
    store, state = model.parameters, model.parameters.copy_state()

    def restore() -> None:
        store.set_reparameterization(old)
        store.restore_state(state)
        model.clear_caches()

    undo.append(restore)
    model.clear_caches()
    store.set_reparameterization(replace(old, shift=shift, scale=scale), keeps_predictions)
