"""A network as a description and tensors, in the current model format."""

from __future__ import annotations

import math
from dataclasses import fields
from typing import Any

import numpy as np

from fastnn._data.labels import LabelEncoder
from fastnn._data.tables import ColumnSchema
from fastnn._graph import Graph
from fastnn._graph.training import COUNTER_NAMES
from fastnn._io.container import (
    FileLike,
    ModelFile,
    add_prefix,
    read_model_file,
    write_model_file,
)
from fastnn._io.network_migration import migrate_network
from fastnn._io.tensor_stream import validate_shape
from fastnn._network.features import FeaturePipeline
from fastnn._network.model import DataStatistics, NetworkModel, get_averaged_names, lower_network
from fastnn._network.settings import Settings, validate_dtype
from fastnn._network.task import Task
from fastnn._ops.hierarchical.tree import Tree
from fastnn._ops.scalars import validate_float, validate_integer
from fastnn._training import ParameterStore
from fastnn._training.early_stopping import Checkpoint
from fastnn._training.history import History
from fastnn._training.losses import TREE_LOSS, get_loss_info
from fastnn._training.parameters import AVERAGE_PREFIX, copy_arrays
from fastnn._training.target_scaling import Moments, TargetScaling
from fastnn._types import FLOAT64, Array, DType
from fastnn.preprocessing import dump_step, restore_step

KIND = "Network"
MAX_STEP_COUNT = 1000  # of preprocessing
MAX_HISTORY_COLUMNS = 1000
STATISTICS_TENSORS = ("target_moments", "class_totals", "trained_hashes")


def save_model(model: NetworkModel, file: FileLike) -> None:
    with model.parameters.lock.get_for_reading():
        model.parameters.synchronize()
        write_model_file(file, KIND, *_describe_model(model))


def load_model(file: FileLike) -> NetworkModel:
    return read_model_file(file, KIND, _restore_model)


def _describe_model(model: NetworkModel) -> tuple[dict[str, Any], dict[str, Array]]:
    store, features, task, history = model.parameters, model.features, model.task, model.history
    tensors = store.public | model.moments
    for prefix, arrays in (("trained.", store.arrays), (AVERAGE_PREFIX, store.averages)):
        tensors |= {prefix + n: a for n, a in arrays.items() if a is not store.public[n]}
    if isinstance(scaling := store.reparameterization, TargetScaling):
        tensors["target_scaling"] = np.stack([scaling.shift, scaling.scale])
    if model.loss.tree:
        tensors["tree"] = model.loss.tree.children
    steps = []
    for index, step in enumerate(features.steps):
        step_description, arrays = dump_step(step, resumable=index in features.open_steps)
        steps.append(step_description)
        tensors |= add_prefix(f"preprocessing{index}.", arrays)
    tensors["history"] = np.array([v[: history.epoch_count] for v in history.columns.values()])
    statistics = {f.name: getattr(model.statistics, f.name) for f in fields(DataStatistics)}
    for name in STATISTICS_TENSORS:
        if (value := statistics.pop(name)) is not None:
            tensors[name] = np.asarray(value)
    checkpoint = model.checkpoint._asdict() if model.checkpoint else None
    if checkpoint:
        tensors |= add_prefix("best.", checkpoint.pop("arrays") or {})
    description = {
        "settings": model.settings.to_json(),
        "dtype": model.dtype.name,
        "seed": model.seed,
        "graph": model.graph.to_json(),
        "row_shape": features.row_shape,
        "feature_names": features.schema and features.schema.to_json(),
        "preprocessing": steps,
        "open_steps": features.open_steps,
        "task": {
            "classes": task.labels and task.labels.to_json(),
            "target_shape": task.target_shape,
            "output_shape": task.output_shape,
            "target_names": task.schema and task.schema.to_json(),
            "label_values": None if task.label_values is None else task.label_values.tolist(),
            "predicts_values": task.predicts_values,
            "has_common_unit": task.has_common_unit,
        },
        "counters": dict(zip(COUNTER_NAMES, model.counters.tolist(), strict=True)),
        "epoch_key": model.epoch_key,
        "history": list(history.columns),
        "checkpoint": checkpoint,
        "statistics": statistics,
    }
    return description, tensors


def _restore_model(content: ModelFile) -> NetworkModel:
    if content.format_version == 1:
        migrate_network(content)
    description = content.description
    settings = Settings.from_json(description["settings"])
    features = _restore_features(content, np.dtype(validate_dtype(description["dtype"])))
    task = _restore_task(settings, description["task"])
    graph = lower_network(settings, features.width, task.output_count)
    store = _restore_parameters(content, settings, graph, features.dtype)
    if content.format_version > 1:
        stored = Graph.from_json(description["graph"])
        if (stored.nodes, stored.values, stored.outputs) != (
            graph.nodes,
            graph.values,
            graph.outputs,
        ):
            raise ValueError("its graph does not match its settings")
    tree = Tree(content.tensors.pop("tree")) if task.loss == TREE_LOSS else None
    if tree and tree.n_classes != task.output_count:
        raise ValueError(f"its tree has {tree.n_classes} classes, not {task.output_count}")
    seed = validate_integer("seed", description["seed"], 0, 2**64 - 1)
    model = NetworkModel(settings, task, features, graph, store, seed, tree)
    _restore_progress(content, model)
    model.statistics = _restore_statistics(content, task, model.history.epoch_count)
    content.check_consumed()
    return model


def _restore_features(content: ModelFile, dtype: DType) -> FeaturePipeline:
    description = content.description
    row_shape = validate_shape("row_shape", description["row_shape"])
    if not row_shape or 0 in row_shape or len(description["preprocessing"]) > MAX_STEP_COUNT:
        raise ValueError(
            f"row_shape is empty, or there are over {MAX_STEP_COUNT} preprocessing steps"
        )
    steps, width = [], math.prod(row_shape)
    for index, step_description in enumerate(description["preprocessing"]):
        steps.append(restore_step(step_description, content.pop_prefixed(f"preprocessing{index}.")))
        if steps[-1].n_features_in_ != width:
            raise ValueError(f"preprocessing step {index} does not fit its input")
        width = steps[-1].n_features_out_
    schema = _restore_schema("feature_names", description["feature_names"], math.prod(row_shape))
    open_steps = tuple(index for index in range(len(steps)) if index in description["open_steps"])
    return FeaturePipeline(row_shape, dtype, schema, tuple(steps), open_steps, width)


def _restore_schema(name: str, names: object, count: int) -> ColumnSchema | None:
    schema = None if names is None else ColumnSchema.from_json(names)
    if schema and len(schema.names) != count:
        raise ValueError(f"{name} must have {count} names, got {len(schema.names)}")
    return schema


def _restore_task(settings: Settings, description: dict[str, Any]) -> Task:
    labels = description["classes"] and LabelEncoder.from_json(description["classes"])
    count, family = len(labels.classes) if labels else 0, get_loss_info(settings.loss_name).family
    is_valid = {"classes": count > 1, "binary": count in (0, 2), "values": not count}
    if not is_valid.get(family, count != 1):
        raise ValueError(f"its {count} classes do not fit loss {settings.loss_name!r}")
    target_shape = validate_shape("target_shape", description["target_shape"])
    label_values = description["label_values"]
    if label_values not in (None, [-1, 1], [False, True]):
        raise ValueError(f"label_values must be two labels, got {label_values!r:.80}")
    return Task(
        *(settings.loss_name, labels or None, target_shape),
        validate_shape("output_shape", description["output_shape"]),
        _restore_schema(
            "target_names", description["target_names"], count or math.prod(target_shape)
        ),
        label_values and np.array(label_values),
        bool(description["predicts_values"]),
        bool(description["has_common_unit"]),
    )


def _restore_parameters(
    content: ModelFile, settings: Settings, graph: Graph, dtype: DType
) -> ParameterStore:
    def pop(prefix: str, name: str) -> Array:
        return content.pop_tensor(prefix + name, graph.parameters[name].shape, dtype)

    public, scaling = {name: pop("", name) for name in graph.parameters}, None
    if "target_scaling" in content.tensors and get_loss_info(settings.loss_name).family == "values":
        output_count = graph.values[graph.outputs[0]].size
        values = content.pop_tensor("target_scaling", (2, output_count), FLOAT64)
        if not (np.isfinite(values).all() and (values[1] > 0).all()):
            raise ValueError("target_scaling must be finite, with positive scales")
        scaling = TargetScaling(graph.nodes[-1].sources[1].removesuffix(".weight"), *values)
    derived = {name: public[name] for name in (scaling.names if scaling else ())}
    averages = {
        name: pop(AVERAGE_PREFIX, name) if name in derived else public[name]
        for name in get_averaged_names(settings, graph)
    }
    arrays = public | {name: pop("trained.", name) for name in derived | averages}
    return ParameterStore(arrays, averages, scaling, derived)


def _restore_progress(content: ModelFile, model: NetworkModel) -> None:
    description = content.description

    def pop_all(prefix: str, shapes: dict[str, tuple[int, ...]]) -> dict[str, Array]:
        return {
            n: content.pop_tensor(prefix + n, shape, model.dtype) for n, shape in shapes.items()
        }

    if any(name.startswith(("first.", "second.")) for name in content.tensors):
        model.moments = copy_arrays(pop_all("", model.get_moment_shapes()))
    model.counters[:] = [float(description["counters"][name]) for name in COUNTER_NAMES]
    for name in ("steps", "rows"):
        validate_float(name, description["counters"][name], 0.0, 2.0**53)
    model.epoch_key = str(description["epoch_key"])
    names = description["history"]
    if not (len(set(names)) == len(names) <= MAX_HISTORY_COLUMNS and "loss" in names):
        raise ValueError(f"history must list distinct names, with 'loss', got {names!s:.200}")
    table = content.pop_tensor("history", (len(names), None), FLOAT64)
    model.history = History({str(n): row.tobytes() for n, row in zip(names, table, strict=True)})
    if stored := description["checkpoint"]:
        shapes = {name: array.shape for name, array in model.parameters.get_state().items()}
        has_arrays = any(name.startswith("best.") for name in content.tensors)
        model.checkpoint = Checkpoint(
            *(str(stored["key"]), float(stored["best_value"]), float(stored["reference_value"])),
            validate_integer("stalled_epochs", stored["stalled_epochs"], 0),
            pop_all("best.", shapes) if has_arrays else None,
        )


def _restore_statistics(content: ModelFile, task: Task, epoch_count: int) -> DataStatistics:
    def pop(name: str, shape: tuple[int | None, ...], dtype: type) -> Array | None:
        return content.pop_tensor(name, shape, dtype) if name in content.tensors else None

    stored = content.description["statistics"]
    moments = pop("target_moments", (3, math.prod(task.target_shape)), np.float64)
    return DataStatistics(
        validate_integer("warmup_rows", stored["warmup_rows"], 0),
        None if moments is None else Moments(*moments),
        validate_float("weighted_rows", stored["weighted_rows"]),
        validate_float("total_weight", stored["total_weight"]),
        pop("class_totals", (len(task.labels.classes) if task.labels else 0,), np.float64),
        pop("trained_hashes", (None,), np.uint32),
        bool(stored["has_unstratified_split"]),
        str(stored["loss_key"]),
        validate_integer(
            "first_comparable_epoch", stored["first_comparable_epoch"], 0, epoch_count
        ),
    )
