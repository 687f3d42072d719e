"""Model definitions from scikit-learn's MLPs, and from pipelines that end in a supported model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeAlias

import numpy as np
from sklearn import decomposition, preprocessing
from sklearn.base import BaseEstimator
from sklearn.compose import TransformedTargetRegressor
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from fastnn._data.tables import ColumnSchema
from fastnn._graph import Graph, ParameterSpec
from fastnn._inference.definition import AffineMap, Clip, ModelDefinition, OutputHead
from fastnn._inference.optimization import GraphRewriter
from fastnn._types import FLOAT64, Array

Steps: TypeAlias = list[AffineMap | Clip]
DefinitionLoader: TypeAlias = Callable[[object], ModelDefinition]

TRANSFORMER_NAMES = (
    "StandardScaler, MinMaxScaler, MaxAbsScaler, RobustScaler, PCA, IncrementalPCA, TruncatedSVD "
    "and the steps of fastnn.preprocessing"
)


def _behaves_as(estimator: object, method: str, *classes: type) -> bool:
    """A subclass that overrides `method` computes something else."""
    return any(
        isinstance(estimator, cls) and getattr(type(estimator), method) is getattr(cls, method)
        for cls in classes
    )


def convert_estimator(
    estimator: BaseEstimator, load_definition: DefinitionLoader
) -> ModelDefinition:
    """`load_definition` converts a nested estimator."""
    if isinstance(estimator, Pipeline):
        return _convert_pipeline(estimator, load_definition)
    if _behaves_as(estimator, "predict", MLPClassifier, MLPRegressor):
        return _convert_mlp(estimator)
    if _behaves_as(estimator, "predict", TransformedTargetRegressor):
        check_is_fitted(estimator)
        return _invert_target_scaling(load_definition(estimator.regressor_), estimator.transformer_)
    if hasattr(estimator, "best_estimator_"):
        return load_definition(estimator.best_estimator_)
    raise ValueError(f"{type(estimator).__name__} is not a fitted dense network")


def _get_schema(estimator: object) -> ColumnSchema | None:
    names = getattr(estimator, "feature_names_in_", None)
    return None if names is None else ColumnSchema.from_names("x", names)


def _convert_mlp(mlp: MLPClassifier | MLPRegressor) -> ModelDefinition:
    check_is_fitted(mlp)
    graph, arrays = Graph(), {}
    x = graph.add_input("x", mlp.coefs_[0].shape[:1])
    for index, layer in enumerate(zip(mlp.coefs_, mlp.intercepts_, strict=True)):
        names = f"dense{index}.weight", f"dense{index}.bias"
        for name, array in zip(names, layer, strict=True):
            arrays[graph.add_parameter(name, ParameterSpec(array.shape))] = array
        if index and mlp.activation != "identity":
            x = graph.add_node("activation", x, function=mlp.activation)
        x = graph.add_node("linear", x, *names)
    graph.outputs, link, has_one_output = [x], mlp.out_activation_, graph.values[x].width == 1
    if isinstance(mlp, MLPRegressor):
        head = OutputHead("regression", link, flat=has_one_output)
    elif link == "softmax" or has_one_output:
        head = OutputHead("binary" if has_one_output else "multiclass", link, mlp.classes_)
    else:
        head = OutputHead("multilabel", link)
    return ModelDefinition(graph, arrays, head, _get_schema(mlp))


def _iterate_steps(step: object) -> Iterator[object]:
    if isinstance(step, Pipeline):
        for _, inner in step.steps:
            yield from _iterate_steps(inner)
    elif step not in (None, "passthrough"):
        yield step


def _convert_pipeline(pipeline: Pipeline, load_definition: DefinitionLoader) -> ModelDefinition:
    *transformers, final = list(_iterate_steps(pipeline)) or [None]
    definition = load_definition(final)
    if not transformers:
        return definition
    if definition.encoder is not None:
        raise ValueError(f"{type(final).__name__} encodes its own input, so no step may precede it")
    steps = [step for transformer in transformers for step in convert_transformer(transformer)]
    steps += definition.preprocessing
    return replace(definition, schema=_get_schema(transformers[0]), preprocessing=steps)


def _make_scaling(width: int, center: Array | None, scale: Array | None) -> AffineMap:
    return AffineMap(
        np.zeros(width) if center is None else center.astype(FLOAT64),
        np.ones(width) if scale is None else scale.astype(FLOAT64),
    )


def convert_transformer(step: BaseEstimator) -> Steps:
    if hasattr(step, "get_affine_map"):
        return [step.get_affine_map()]

    def is_a(*classes: type) -> bool:
        if is_match := _behaves_as(step, "transform", *classes):
            check_is_fitted(step)
        return is_match

    width = getattr(step, "n_features_in_", 0)
    if is_a(preprocessing.StandardScaler):
        center = step.mean_ if step.with_mean else None
        return [_make_scaling(width, center, step.scale_ if step.with_std else None)]
    if is_a(preprocessing.RobustScaler):
        return [_make_scaling(width, step.center_, step.scale_)]
    if is_a(preprocessing.MaxAbsScaler):
        return [_make_scaling(width, None, step.scale_), *[Clip(-1, 1)] * step.clip]
    if is_a(preprocessing.MinMaxScaler):
        scale = 1 / step.scale_.astype(FLOAT64)
        clips = [Clip(*step.feature_range)] * step.clip
        return [_make_scaling(width, -step.min_ * scale, scale), *clips]
    if is_a(decomposition.PCA, decomposition.IncrementalPCA, decomposition.TruncatedSVD):
        matrix, scale = step.components_.T.astype(FLOAT64), np.ones(len(step.components_))
        if getattr(step, "whiten", False):
            deviations = np.sqrt(step.explained_variance_)
            scale = np.maximum(deviations, np.finfo(deviations.dtype).eps)
        return [_make_scaling(width, getattr(step, "mean_", None), scale)._replace(matrix=matrix)]
    raise ValueError(
        f"the step {type(step).__name__} is not supported; the supported steps are "
        f"{TRANSFORMER_NAMES}. Run it outside the compiled model: for example, compile "
        "pipeline[-1], and call that on pipeline[:-1].transform(x)"
    )


def _invert_target_scaling(
    definition: ModelDefinition, transformer: BaseEstimator
) -> ModelDefinition:
    steps = [step for step in convert_transformer(transformer) if isinstance(step, AffineMap)]
    if steps[0].matrix is not None or definition.head.link != "identity":
        raise ValueError(
            "TransformedTargetRegressor is supported with a scaler and an identity link"
        )
    source = definition.graph
    rewriter = GraphRewriter(source, dict(definition.parameters))
    rewriter.graph = source.with_nodes(source.nodes)
    scaled = rewriter.add_node("multiply", source.outputs[0], rewriter.add_constant(steps[0].scale))
    rewriter.graph.outputs = [
        rewriter.add_node("add", scaled, rewriter.add_constant(steps[0].center))
    ]
    return replace(definition, graph=rewriter.graph, parameters=rewriter.arrays)
