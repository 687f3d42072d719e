"""The model behind an MLP estimator."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from fastnn._data.tables import ColumnSchema
from fastnn._graph import Graph
from fastnn._network.features import FeaturePipeline
from fastnn._network.model import NetworkModel, lower_network
from fastnn._network.settings import Settings
from fastnn._network.task import Task
from fastnn._training import ParameterStore
from fastnn._types import FLOAT32, FLOAT64, Array, DType
from fastnn.sklearn._options import Options

# The settings that give the arrays their shape and meaning, with the parameters behind them.
_FIXED_PARAMETERS = {"hidden": "hidden_layer_sizes", "batch_norm": "batch_norm", "loss": "loss"}


@dataclass(frozen=True)
class BatchNormFolding:
    """Public weights with batch norm folded in, so that `coefs_` describe the whole model."""

    settings: Settings

    @property
    def names(self) -> list[str]:
        layers = range(len(self.settings.hidden) + 1)
        return [f"dense{layer}.{part}" for layer in layers for part in ("weight", "bias")]

    def write_public(self, trained: Mapping[str, Array], public: Mapping[str, Array]) -> None:
        for weight, bias, scale, shift in self._iterate_layers(trained):
            if self.settings.batch_norm == "before":
                np.multiply(trained[weight], scale, out=public[weight])
                public[bias][...] = trained[bias] * scale + shift
            else:
                np.multiply(trained[weight], scale[:, None], out=public[weight])
                public[bias][...] = trained[bias] + np.einsum("i,ij", shift, trained[weight])

    def write_trained(self, trained: Mapping[str, Array], public: Mapping[str, Array]) -> None:
        for layer in range(len(self.settings.hidden)):
            gamma = trained[f"norm{layer}.gamma"]
            gamma[gamma == 0] = 1  # else no weights could give the public ones
        for weight, bias, scale, shift in self._iterate_layers(trained):
            if self.settings.batch_norm == "before":
                np.divide(public[weight], scale, out=trained[weight])
                trained[bias][...] = (public[bias] - shift) / scale
            else:
                np.divide(public[weight], scale[:, None], out=trained[weight])
                trained[bias][...] = public[bias] - np.einsum("i,ij", shift, trained[weight])

    def _iterate_layers(
        self, arrays: Mapping[str, Array]
    ) -> Iterator[tuple[str, str, Array, Array]]:
        """Yield each layer's names, with the affine map that follows it, or else precedes it."""
        is_before = self.settings.batch_norm == "before"
        for layer in range(len(self.settings.hidden) + 1):
            weight, norm = f"dense{layer}.weight", f"norm{layer if is_before else layer - 1}"
            scale = np.ones(arrays[weight].shape[is_before])
            shift = np.zeros_like(scale)
            if f"{norm}.gamma" in arrays:
                variance = arrays[f"{norm}.running_var"].astype(FLOAT64)
                scale = arrays[f"{norm}.gamma"] / np.sqrt(variance + self.settings.norm_eps)
                shift = arrays[f"{norm}.beta"] - arrays[f"{norm}.running_mean"] * scale
            yield weight, f"dense{layer}.bias", scale, shift


class EstimatorModel(NetworkModel):
    # A key of the data that early stopping last split, and the indices of the validation rows.
    last_split: tuple[tuple[int, int, int], Array] | None = None

    def get_prediction_arrays(self) -> Mapping[str, Array]:
        """Not the folded ones, so `to_network` predicts bitwise identically."""
        return self.parameters.arrays

    def check_compatible(self, settings: Settings) -> None:
        for field, parameter in _FIXED_PARAMETERS.items():
            if getattr(self.settings, field) != getattr(settings, field):
                raise ValueError(
                    f"{parameter} cannot change while training continues; start again with fit and "
                    "warm_start=False"
                )

    def copy_as_network(self, batch_size: int, schema: ColumnSchema | None) -> NetworkModel:
        """Return a model with `Network`'s conventions and a fresh optimizer."""
        old = self.settings
        settings = replace(old, l1=old.l1 / batch_size, l2=old.l2 / batch_size)
        features, seed = replace(self.features, schema=schema), (self.seed + 1) % 2**64
        with self.parameters.lock.get_for_reading():
            store = ParameterStore(self.parameters.copy_state())
            model = NetworkModel(settings, self.task, features, self.graph, store, seed)
            model.history, model.statistics = copy(self.history), self.statistics
        return model


def create_model(
    options: Options,
    settings: Settings,
    task: Task,
    input_width: int,
    input_dtype: DType,
    random: np.random.RandomState,
) -> EstimatorModel:
    """Draw Glorot's uniform weights and biases, in the order that scikit-learn draws them."""
    is_single = input_dtype.kind == "f" and input_dtype.itemsize == 4
    data_dtype = FLOAT32 if is_single or settings.precision else FLOAT64
    # A line search compares losses that float32 cannot tell apart.
    dtype = FLOAT64 if options.solver == "lbfgs" else data_dtype
    graph = _lower_network(options, task.loss, input_width, task.output_count)
    gain = 2.0 if options.activation == "logistic" else 6.0
    arrays: dict[str, Array] = {}
    for name, spec in graph.parameters.items():
        if name.endswith(".weight"):
            bound = math.sqrt(gain / sum(spec.shape))
        if name.startswith("norm"):
            arrays[name] = np.full(spec.shape, spec.initializer_value, dtype)
        else:
            drawn = random.uniform(-bound, bound, spec.shape)
            arrays[name] = drawn.astype(data_dtype, copy=False).astype(dtype, copy=False)
    # Dropout's seed reuses bits, since a draw of its own would shift the split and the batches.
    seed = int(drawn.view(np.uint64)[0])
    folding = BatchNormFolding(settings) if settings.batch_norm and settings.hidden else None
    store, features = ParameterStore(arrays, None, folding), FeaturePipeline((input_width,), dtype)
    loss_gain = 0.5 if task.loss == "squared_error" else 1.0
    return EstimatorModel(settings, task, features, graph, store, seed, loss_gain=loss_gain)


@lru_cache(16)
def _lower_network(options: Options, loss: str, input_width: int, output_count: int) -> Graph:
    return lower_network(options.get_settings(loss), input_width, output_count)
