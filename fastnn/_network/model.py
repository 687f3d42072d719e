"""The state of a fitted network, which is saved and from which training resumes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

from fastnn._graph import Graph, ParameterSpec, set_evaluation_mode
from fastnn._inference.definition import ModelDefinition, OutputHead
from fastnn._network.custom_loss import LossAdapter
from fastnn._network.features import INPUT, FeaturePipeline
from fastnn._network.settings import Settings
from fastnn._network.task import Task
from fastnn._ops.hierarchical.softmax import HierarchicalSoftmax
from fastnn._ops.hierarchical.tree import Tree
from fastnn._ops.scalars import is_bf16_requested
from fastnn._training import Loss, ParameterStore, TrainableModel
from fastnn._training.losses import CUSTOM_LOSS, TREE_BIAS, TREE_LOSS, TREE_WEIGHT
from fastnn._training.target_scaling import Moments
from fastnn._types import Array
from fastnn.layers import Layer, Linear
from fastnn.layers._builder import GraphBuilder


@dataclass(frozen=True, slots=True)
class DataStatistics:
    """What a fit learns about its data, and later fits need."""

    # The rows so far, while preprocessing and target scaling are still being estimated.
    warmup_rows: int = 0
    target_moments: Moments | None = None
    # Sums over consecutive weighted `partial_fit` calls, whose pieces may be unrepresentative.
    weighted_rows: float = 0.0
    total_weight: float = 0.0
    class_totals: Array | None = None
    trained_hashes: Array | None = None  # of the rows that validation splits have trained on
    has_unstratified_split: bool = False  # in a model from format 1
    # The data on which the watched loss has been measured since `first_comparable_epoch`.
    loss_key: str = ""
    first_comparable_epoch: int = 0


def lower_network(settings: Settings, input_width: int, output_count: int) -> Graph:
    """Return the graph of the hidden layers and the output layer. Do not modify it."""
    layers, has_tree = tuple(settings.create_layers()), settings.loss_name == TREE_LOSS
    lower = _lower_layers.__wrapped__ if settings.has_layer_list else _lower_layers
    return lower(layers, settings.init, settings.bias_init, has_tree, input_width, output_count)


@lru_cache(16)  # only for layers given by size: a user's layers may be unhashable
def _lower_layers(
    layers: tuple[Layer, ...],
    init: str,
    bias_init: float,
    has_tree: bool,
    input_width: int,
    output_count: int,
) -> Graph:
    builder = GraphBuilder(init, bias_init)
    graph = builder.graph
    features = builder.add_layers(layers, graph.add_input(INPUT, (input_width,)))
    if not has_tree:
        return builder.finish(builder.add_layers([Linear(output_count)], features))
    shape = (output_count - 1, builder.get_width(features))
    graph.add_parameter(TREE_WEIGHT, ParameterSpec(shape, decay_factor=1.0, sparse=True))
    graph.add_parameter(TREE_BIAS, ParameterSpec(shape[:1], sparse=True))
    return builder.finish(graph.add_node("identity", INPUT) if features == INPUT else features)


def get_averaged_names(settings: Settings, graph: Graph) -> list[str]:
    """Sparse parameters have no average, which would cost a pass over them in each step."""
    specs = graph.parameters if settings.ema_decay is not None else {}
    return [name for name, spec in specs.items() if spec.trainable and not spec.sparse]


class NetworkModel(TrainableModel):
    def __init__(
        self,
        settings: Settings,
        task: Task,
        features: FeaturePipeline,
        graph: Graph,
        parameters: ParameterStore,
        seed: int,
        tree: Tree | None = None,
        loss_gain: float = 1.0,
    ) -> None:
        self.settings, self.task, self.features = settings, task, features
        self.statistics = DataStatistics()
        loss = self._create_loss(settings, Loss(task.loss, gain=loss_gain, tree=tree))
        bf16 = is_bf16_requested(settings.precision, features.dtype)
        super().__init__(
            graph, features.dtype, parameters, loss, settings.optimizer_spec, seed, bf16
        )

    def configure(self, settings: Settings) -> None:
        """Adopt settings that keep the parameters' shapes."""
        old, graph = self.settings, self.graph
        if (settings.ema_decay is None) != (old.ema_decay is None):
            raise ValueError("ema_decay cannot be turned on or off after the first fit")
        bf16 = is_bf16_requested(settings.precision, self.dtype)
        loss = self._create_loss(settings, self.loss)
        layer_settings = ("activation", "dropout", "input_dropout", "norm_decay", "norm_eps")
        if any(getattr(settings, name) != getattr(old, name) for name in layer_settings):
            graph = lower_network(settings, self.features.width, self.task.output_count)
        keeps_plans = (graph, bf16, settings.loss, loss.options) == (
            self.graph,
            self.bf16,
            old.loss,
            self.loss.options,
        ) and settings.optimizer_spec.moment_kinds == self.optimizer.moment_kinds

        def commit() -> None:
            self.settings, self.optimizer = settings, settings.optimizer_spec
            if not keeps_plans:
                self.graph, self.loss, self.bf16 = graph, loss, bf16
                self.clear_caches()
                if self.moments:
                    self.match_moments()

        self.parameters.update(commit)

    def get_parameter_names(self, suffix: str) -> list[str]:
        return [name for name in self.graph.parameters if name.endswith(suffix)]

    def get_feature_name(self) -> str:
        """Return the value that the output layer reads."""
        return self.graph.outputs[0] if self.loss.tree else self.graph.nodes[-1].sources[0]

    def get_head(self) -> OutputHead:
        """With a tree, call it and use its result within `parameters.read`."""
        return (
            replace(self.task.head, tree=self.get_tree_layer())
            if self.loss.tree
            else self.task.head
        )

    def get_definition(self) -> ModelDefinition:
        def copy_public() -> Mapping[str, Array]:
            return {name: array.copy() for name, array in self.get_prediction_arrays().items()}

        arrays, head = self.parameters.read(copy_public), self.task.head
        if tree := self.loss.tree:
            layer = HierarchicalSoftmax.from_arrays(tree, arrays[TREE_WEIGHT], arrays[TREE_BIAS])
            head = replace(head, tree=layer)
        graph = set_evaluation_mode(self.graph)
        graph = graph.extract(graph.outputs, keeps_inputs=True)
        return ModelDefinition(
            graph,
            {name: arrays[name] for name in graph.parameters},
            head,
            self.features.schema,
            preprocessing=[step.get_affine_map() for step in self.features.steps],
        )

    def _create_loss(self, settings: Settings, base: Loss) -> Loss:
        if settings.loss_name != self.task.loss:
            raise ValueError("loss cannot change after the first fit")
        loss = replace(base, options=self.task.resolve_loss_options(settings.loss_options))
        if loss.name != CUSTOM_LOSS:
            return loss
        function = settings.loss if callable(settings.loss) else None
        return replace(loss, function=LossAdapter(function, self.task.labels is not None))
