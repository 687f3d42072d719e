"""The `torch.compile` backend: replaces each supported region of Dynamo's graph by one call."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any

import torch
from torch import SymFloat, SymInt, Tensor, fx
from torch._C import _is_torch_function_mode_enabled
from torch.autograd import forward_ad
from torch.nn import functional
from torch.overrides import _pop_mode_temporarily
from torch.utils.checkpoint import checkpoint

from fastnn.torch._describe import clear_reports, record_compilation
from fastnn.torch._dropout import apply_dropout
from fastnn.torch._lowering import (
    OPERATORS,
    get_example,
    get_memory_order,
    get_static_extent,
    is_contiguous,
    is_sequence_item,
)
from fastnn.torch._partition import RegionNodes, partition_graph
from fastnn.torch._region import Region
from fastnn.torch._rules.attention import convert_attention_mask, redirect_attention_dropout
from fastnn.torch._tracer import RULES

BACKEND_NAME = "fastnn"


def compile_graph(module: fx.GraphModule, example_inputs: Sequence[object]) -> Callable[..., Any]:
    """The entry point of `torch.compile(model, backend="fastnn")`."""
    placeholders = module.graph.find_nodes(op="placeholder")
    for node, example in zip(placeholders, example_inputs, strict=True):
        source = getattr(node, "_dynamo_source", None)
        if isinstance(example, torch.nn.Parameter) or "_buffers" in repr(source):
            node.meta["is_stored"] = True
    reasons: dict[fx.Node, str | None] = {}
    compiled = _compile_module(module, reasons)
    if frame := _get_compiled_frame():
        record_compilation(frame, reasons)
        _omit_profiler_marks(frame)
    return compiled


compile_graph.reset = clear_reports  # type: ignore[attr-defined]  # for torch.compiler.reset


def _get_compiled_frame() -> Any:
    """Dynamo's translator of the current frame, or None if the backend was called directly."""
    return getattr(import_module("torch._dynamo.symbolic_convert").tls, "current_tx", None)


def _omit_profiler_marks(frame: Any) -> None:
    """For this frame only, Dynamo then emits no calls that label its own bytecode for a profiler.

    They take 10 us per call of the model, even while no profiler runs.
    """
    config = import_module("torch._dynamo.config")
    if getattr(config, "record_runtime_overhead", False):
        stack = ExitStack()
        frame.output.add_cleanup_hook(stack.close)
        stack.enter_context(config.patch(record_runtime_overhead=False))


def register_backend() -> None:
    """For a checkout without the entry point. Only then does this import Dynamo, which is slow."""
    if not entry_points(group="torch_dynamo_backends", name=BACKEND_NAME):
        import_module("torch._dynamo").register_backend(compile_graph, BACKEND_NAME)


def _compile_module(
    module: fx.GraphModule, reasons: dict[fx.Node, str | None]
) -> Callable[..., Any]:
    """Adds each operation to `reasons`, with None if it runs on fastnn."""
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    graph.output(graph.graph_copy(module.graph, copies))
    _resolve_scalars(graph)
    for node in graph.nodes:
        convert_attention_mask(node)
    _mark_gradient_modes(graph)
    regions, partition_reasons = partition_graph(graph)
    reasons |= partition_reasons
    for node in graph.nodes:  # a recomputation can be partitioned differently
        if node.target is functional.dropout:
            node.target = apply_dropout
        redirect_attention_dropout(node)
    for node in graph.find_nodes(
        op="call_function", target=torch.ops.higher_order.tag_activation_checkpoint
    ):
        _replace_checkpoint(module, node, reasons)
    for nodes in regions:  # the last one first, so each one's sources are still the original nodes
        reasons |= dict.fromkeys(nodes)
        _replace_region(graph, nodes)
    return fx.GraphModule(module, graph).forward


def _resolve_scalars(graph: fx.Graph) -> None:
    """Frees the tensor operations from symbolic scalars where it can, as the rules take numbers."""
    sizes = {
        str(get_example(node)): node
        for node in graph.find_nodes(op="placeholder")
        if isinstance(get_example(node), SymInt)
    }

    def resolve(user: fx.Node, source: fx.Node) -> Any:
        value = get_example(source)
        if type(value) is int and source.op != "placeholder":
            return value if _is_size_query(source) else source
        if not isinstance(value, (SymInt, SymFloat)):
            return source
        if value.node.expr.is_number:
            return int(value) if isinstance(value, SymInt) else float(value)
        # A guard fixes an option, such as a slope. A factor can change in every step.
        is_option = user.target in RULES and user.target not in OPERATORS and len(user.args) > 1
        if isinstance(value, SymFloat) and is_option and value.node.has_hint():
            return float(value) if getattr(functional, user.target.__name__, None) else source  # type: ignore[union-attr]
        return sizes.get(str(value), source)

    for node in graph.nodes:
        if not node.op.startswith("call_"):
            continue
        node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), partial(resolve, node))
        if node.args and len(node.all_input_nodes) > 1:
            _resolve_shape_argument(node)
    for node in reversed(graph.nodes):
        is_unused = node.op.startswith("call_") and not node.users
        if is_unused and (_is_size_query(node) or is_sequence_item(node)):
            graph.erase_node(node)


def _resolve_shape_argument(node: fx.Node) -> None:
    """Replaces a new shape that is computed at run time by numbers, with -1 for the batch."""
    is_expansion = node.target in ("expand", "expand_as")
    if not (
        is_expansion or node.target in ("view", "reshape", "view_as", "reshape_as", torch.reshape)
    ):
        return
    source = node.all_input_nodes[0]
    shape, old_shape = ([*map(get_static_extent, get_example(n).shape)] for n in (node, source))
    variable_axes = [
        axis - len(shape) for axis, extent in enumerate(shape) if isinstance(extent, str)
    ]
    if len(variable_axes) > 1 or not shape or 0 in shape:
        return
    for axis in variable_axes:
        if is_expansion and (-axis > len(old_shape) or shape[axis] != old_shape[axis]):
            return
        shape[axis] = -1
    node.args, node.kwargs = (source, tuple(shape)), {}
    if isinstance(node.target, str):
        node.target = node.target.removesuffix("_as")


def _is_size_query(node: fx.Node) -> bool:
    """Also the conversion of a Python float, which Dynamo passes as a tensor, and size indexing."""
    if node.target == "item":
        return bool(node.all_input_nodes[0].op == "placeholder")
    if node.target is operator.getitem:
        return _is_size_query(node.all_input_nodes[0])
    return node.target in ("size", "dim", "numel") or (
        node.target is getattr and node.args[1] == "shape"
    )


def _mark_gradient_modes(graph: fx.Graph) -> None:
    is_grad_enabled = torch.is_grad_enabled()
    for node in graph.nodes:
        if node.target is torch._C._set_grad_enabled:
            is_grad_enabled = bool(node.args[0])
        node.meta["is_grad_enabled"] = is_grad_enabled


def _replace_checkpoint(
    module: fx.GraphModule, node: fx.Node, reasons: dict[fx.Node, str | None]
) -> None:
    """Dynamo's operator runs under a dispatch mode, and leaves the random state to the backend."""
    body_node, *arguments = node.args
    assert isinstance(body_node, fx.Node)
    body: fx.GraphModule = getattr(module, str(body_node.target))
    if "_checkpoint_context_fn" in body.meta:
        return  # a selective policy must see PyTorch's operations
    placeholders = body.graph.find_nodes(op="placeholder")
    for placeholder, argument in zip(placeholders, arguments, strict=True):
        if isinstance(argument, fx.Node) and "is_stored" in argument.meta:
            placeholder.meta["is_stored"] = True
    function = _compile_module(body, reasons)

    def run_checkpoint(*arguments: object) -> object:
        return checkpoint(function, *arguments, use_reentrant=False)

    reasons.pop(node, None)
    node.target, node.args, node.kwargs = run_checkpoint, tuple(arguments), {}


def _replace_region(graph: fx.Graph, nodes: RegionNodes) -> None:
    root = next(reversed(nodes))
    subgraph = fx.Graph()
    last_placeholder = subgraph.placeholder("options")
    copies: dict[fx.Node, fx.Node] = {}
    # A tensor that is both a batch and a weight becomes two arguments.
    arguments: dict[tuple[fx.Node, bool], fx.Node] = {}
    for node, lowering in nodes.items():
        for source in node.all_input_nodes:
            if source not in nodes:
                key = source, source in lowering.batched_inputs
                if key not in arguments:
                    with subgraph.inserting_after(last_placeholder):
                        last_placeholder = subgraph.placeholder(f"tensor_{len(arguments)}")
                    arguments[key] = last_placeholder
                copies[source] = arguments[key]
        copies[node] = subgraph.node_copy(node, copies.__getitem__)
    subgraph.output(copies[root])
    function = fx.GraphModule(torch.nn.Module(), subgraph).forward
    call = Region(function).call

    def run_region(*tensors: Tensor) -> Tensor:
        if forward_ad._current_level >= 0:
            return function(None, *tensors)  # type: ignore[no-any-return]
        if _is_torch_function_mode_enabled():
            # Dynamo has traced the function modes, so their effects are in the graph.
            with _pop_mode_temporarily():
                return run_region(*tensors)
        return call(None, tensors)

    with graph.inserting_before(root):
        result = graph.call_function(run_region, tuple(source for source, _ in arguments))
        if not is_contiguous(example := get_example(root)):
            result = graph.call_function(_copy_in_memory_order, (result, get_memory_order(example)))
    root.replace_all_uses_with(result)
    for node in reversed(nodes):
        graph.erase_node(node)


def _copy_in_memory_order(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    """Gives a region's output the strides that PyTorch's operations would."""
    strides, stride = [0] * len(axes), 1
    for axis in reversed(axes):
        strides[axis], stride = stride, stride * tensor.shape[axis]
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
