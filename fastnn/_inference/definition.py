"""What a front end hands to `compile_model` and `export_onnx`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from fastnn._data.encoder import TableEncoder
    from fastnn._data.tables import ColumnSchema
    from fastnn._graph import Graph
    from fastnn._ops.hierarchical.softmax import HierarchicalSoftmax
    from fastnn._types import Array, Shape

TaskName: TypeAlias = Literal[
    "raw", "regression", "multiclass", "binary", "multilabel", "multioutput"
]
LinkName: TypeAlias = Literal["identity", "exp", "softmax", "logistic"]


class AffineMap(NamedTuple):
    """`(x - center) @ matrix / scale` on flattened rows, with float64 arrays.

    `center` has shape (inputs,), `scale` (outputs,) and `matrix` (inputs, outputs). Without a
    matrix, each column is mapped on its own.
    """

    center: Array
    scale: Array
    matrix: Array | None = None


class Clip(NamedTuple):
    """Limits every element to [low, high]."""

    low: float
    high: float


@dataclass(frozen=True)
class OutputHead:
    """How the graph's output becomes predictions and probabilities.

    task        link                     prediction
    raw         None                     none
    regression  identity, exp, logistic  link(output); 1-D if `flat`
    multiclass  None, softmax, identity  the element of `classes` with the largest output
    binary      None, logistic           one output; `classes[1]` if it is positive
    multilabel  None, logistic, identity 0 or 1 per output, or `classes` of that
    multioutput logistic                 a label per array of `output_classes`, from its own columns

    A classifier's link gives its probabilities: None if it has none, and "identity" if the graph
    outputs them. With a `tree` (multiclass), the graph outputs the features that the tree reads.
    `output_shape` reshapes the raw output, across the batch axis, as some ONNX files do.
    """

    task: TaskName = "raw"
    link: LinkName | None = None
    classes: Array | None = None
    flat: bool = False
    tree: HierarchicalSoftmax | None = None
    prediction_shape: tuple[int, ...] | None = None  # of a row, for regression and multilabel
    output_shape: Shape | None = None
    output_classes: tuple[Array, ...] = ()


@dataclass(frozen=True)
class ModelDefinition:
    """A trained model. Consumers copy what they keep, and modify nothing.

    `graph` is unfused and in evaluation mode, and `parameters` has an array for each of its
    parameters; their dtype is the model's. Rows pass through `encoder` or are matched to `schema`,
    and then pass through `preprocessing`, which applies to the first input.
    """

    graph: Graph
    parameters: Mapping[str, Array]
    head: OutputHead = OutputHead()
    schema: ColumnSchema | None = None
    encoder: TableEncoder | None = None
    preprocessing: Sequence[AffineMap | Clip] = ()
