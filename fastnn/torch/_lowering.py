"""Tests whether one node of Dynamo's graph can run on fastnn, and how it treats the batch."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import SymInt, Tensor, fx
from torch.nn import functional

from fastnn._graph.values import ElementType
from fastnn.torch._costs import Saving, estimate_saving
from fastnn.torch._runtime import PLAIN_TENSOR_TYPES
from fastnn.torch._tracer import (
    BATCH_FIRST,
    RULES,
    BatchPosition,
    Symbol,
    Tracer,
    UnsupportedOperation,
    require,
)

OPERATORS = frozenset(
    {operator.add, operator.sub, operator.mul, operator.truediv, operator.matmul, operator.pow}
    | {operator.iadd, operator.isub, operator.imul, operator.itruediv}
    | {operator.neg, operator.getitem}
)
REARRANGING_OPERATORS = frozenset({"expand", "grouped_linear", "matmul", "permute"})


@dataclass
class Lowering:
    """What lowering one node on its own showed."""

    batch: int | str | None  # the batch size or its expression, if an input has the batch axis
    batched_inputs: set[fx.Node]
    is_batched: bool
    base: fx.Node | None = None  # whose memory the result views or overwrites
    is_in_place: bool = False
    must_be_root: bool = False
    saving: Saving = field(default_factory=Saving)
    has_dropout: bool = False
    rearranges: bool = False  # it permutes or merges axes, or multiplies two batches
    position: BatchPosition = BATCH_FIRST
    item_positions: Sequence[BatchPosition] = ()  # if the result is a tuple
    origins: frozenset[fx.Node] = frozenset()  # the nodes that moved the batch to `position`


def get_example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def is_sequence_item(node: fx.Node) -> bool:
    return node.target is operator.getitem and isinstance(
        get_example(node.all_input_nodes[0]), (tuple, list)
    )


def _get_hint(extent: int | SymInt) -> int:
    """A length in the current call. Unlike `int`, it adds no guard."""
    hint = extent.node.hint if isinstance(extent, SymInt) else extent
    require(hint is not None, "a shape depends on the data")
    return int(hint)


def lower_node(node: fx.Node, lowerings: dict[fx.Node, Lowering], is_constant: bool) -> Lowering:
    example = get_example(node)
    if is_sequence_item(node):
        sequence = node.all_input_nodes[0]
        require(sequence in lowerings and isinstance(example, Tensor), "no such kernel")
        parent, index = lowerings[sequence], node.args[1]
        position = parent.item_positions[cast(int, index)]
        batched_inputs = {sequence} if parent.is_batched else set()
        return Lowering(
            *(parent.batch, batched_inputs, parent.is_batched, sequence),
            position=position,
            origins=frozenset() if position == BATCH_FIRST else parent.origins,
        )

    function: Any = node.target
    if node.op == "call_method":
        function = getattr(Tensor, function, None)
    attribute = node.args[1] if function is getattr else None
    is_transpose = function in (Tensor.t, torch.t) or attribute == "T"
    is_supported = is_transpose or attribute == "mT" or function in RULES or function in OPERATORS
    require(is_supported, "no such kernel")
    require(is_transpose or not is_constant, "computed from parameters alone")
    if is_transpose:
        source = node.all_input_nodes[0]
        require(
            source not in lowerings and all(map(_is_product_by(node), node.users)), "a transpose"
        )

    # The inputs that do not have the batch first.
    moved = {
        n: lowerings[n] for n in node.all_input_nodes if n in lowerings and lowerings[n].origins
    }
    tracer = Tracer()
    symbols = {
        source: _create_symbol(tracer, source, moved.get(source), node.meta["is_grad_enabled"])
        for source in node.all_input_nodes
    }
    operands = {source: symbol.operand for source, symbol in symbols.items()}
    args, kwargs = fx.map_arg((node.args, node.kwargs), symbols.__getitem__)
    try:
        result = function(*args, **kwargs)
    except TypeError:
        raise UnsupportedOperation("unsupported arguments") from None
    items = result if isinstance(result, tuple) else (result,)
    first, first_example = items[0], example[0] if isinstance(result, tuple) else example
    require(isinstance(first, Symbol), "no such kernel")
    require(first.dtype is first_example.dtype, "autocast changes its dtype")
    base = next(
        (n for n, operand in operands.items() if operand.storage is first.operand.storage), None
    )
    if is_transpose:
        return Lowering(None, set(), False, base)
    element_type: ElementType = "float" if first.is_floating_point() else "index"
    tracer.read_in_any_position(first.operand, None, element_type)

    batched_inputs = {
        source
        for source, operand in operands.items()
        if operand.source in tracer.source_names and tracer.is_batched(operand)
    }
    require(batched_inputs.issuperset(moved), "changes the batch axis")
    is_batched, position = tracer.is_batched(first.operand), first.operand.position
    batches = {
        moved[source].batch if source in moved else get_static_extent(get_example(source).shape[0])
        for source in batched_inputs
    }
    if is_batched and position == BATCH_FIRST:
        batches.add(get_static_extent(first_example.shape[0]))
    require(len(batches) <= 1, "changes the batch axis")
    rearranges = position != BATCH_FIRST or bool(moved)
    rearranges |= any(step.operator in REARRANGING_OPERATORS for step in tracer.graph.nodes)
    # Only a region that can merge all leading axes serves every sequence length with one plan.
    if rearranges:
        _require_static_shape(first_example, position.axis if is_batched else None)
        for source, operand in operands.items():
            batch_axis = operand.position.axis if source in batched_inputs else None
            _require_static_shape(get_example(source), batch_axis)
    origins = frozenset().union(*(parent.origins for parent in moved.values())) or frozenset([node])
    statistics = [
        n for n, operand in operands.items() if operand.source in tracer.running_statistics
    ]
    return Lowering(
        next(iter(batches), None),
        batched_inputs,
        is_batched,
        base,
        is_in_place=tracer.modifies_source,
        # Its update must keep its position among the other uses of the running statistics.
        must_be_root=any(len(n.users) > 1 or n.op != "placeholder" for n in statistics),
        saving=estimate_saving(tracer.graph, first_example.requires_grad),
        has_dropout=tracer.graph.stream_count > 0,
        rearranges=rearranges,
        position=position,
        item_positions=[BATCH_FIRST if item is None else item.operand.position for item in items],
        origins=frozenset() if position == BATCH_FIRST else origins,
    )


def _require_static_shape(example: Tensor, batch_axis: int | None) -> None:
    for axis, extent in enumerate(map(get_static_extent, example.shape)):
        require(axis == batch_axis or isinstance(extent, int), "a variable sequence length")


def _create_symbol(
    tracer: Tracer, source: fx.Node, lowering: Lowering | None, is_grad_enabled: bool
) -> Symbol:
    tensor = get_example(source)
    require(isinstance(tensor, Tensor), "an argument is computed at run time")
    require(tensor.device.type == "cpu", f"a tensor on {tensor.device}")
    require(
        tensor.layout is torch.strided and _has_plain_type(tensor),
        "a sparse, nested or subclassed tensor",
    )
    return tracer.create_symbol(
        [*map(_get_hint, tensor.shape)],
        tensor.dtype,
        tensor.requires_grad and is_grad_enabled,
        lowering.position if lowering else BATCH_FIRST,
    )


def get_static_extent(extent: int | SymInt) -> int | str:
    """Returns the length, or its expression if it varies."""
    return int(str(extent)) if str(extent).isdigit() else str(extent)


def _is_product_by(matrix: fx.Node) -> Any:
    products = ("matmul", "mm", torch.matmul, torch.mm, operator.matmul, functional.linear)
    return lambda user: (
        user.target in products and user.args[0] is not matrix and user.args[1:2] == (matrix,)
    )


def _has_plain_type(example: Tensor) -> bool:
    is_fake = isinstance(example, torch._subclasses.FakeTensor)
    return (is_fake or type(example) in PLAIN_TENSOR_TYPES) and not example.is_nested


def is_contiguous(example: Tensor) -> bool:
    expected = 1
    for extent, stride in zip(example.shape[::-1], example.stride()[::-1], strict=True):
        if _get_hint(extent) > 1 and _get_hint(stride) != expected:
            return False
        expected *= _get_hint(extent)
    return True


def get_memory_order(example: Tensor) -> list[int]:
    """The axes, from the largest stride to the smallest."""
    return sorted(range(example.ndim), key=lambda axis: -_get_hint(example.stride()[axis]))
