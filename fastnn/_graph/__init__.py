"""Front ends build a graph. Passes fuse it and plan its memory. One native executor runs it."""

from fastnn._graph.execution import ExecutionPlan
from fastnn._graph.folding import fold_column_maps, set_evaluation_mode
from fastnn._graph.graph import Graph
from fastnn._graph.operators import Operator, get_operator
from fastnn._graph.prediction import NonFiniteError, Predictor
from fastnn._graph.training import StepOptions, TrainingPlan
from fastnn._graph.values import Node, ParameterSpec, Value
from fastnn._native.runtime import StepStatus

__all__ = [
    "ExecutionPlan",
    "Graph",
    "Node",
    "NonFiniteError",
    "Operator",
    "ParameterSpec",
    "Predictor",
    "StepOptions",
    "StepStatus",
    "TrainingPlan",
    "Value",
    "fold_column_maps",
    "get_operator",
    "set_evaluation_mode",
]
