"""Divides a graph from Dynamo into regions for fastnn and operations for PyTorch.

A region has one output, its root, and runs at the root's position. So a supported node joins the
region of its users if all of them are in one, unless an operation with side effects lies between.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor, fx

from fastnn.torch._costs import Saving, compute_min_batch_size
from fastnn.torch._lowering import (
    Lowering,
    get_example,
    is_contiguous,
    is_sequence_item,
    lower_node,
)
from fastnn.torch._tracer import (
    UnsupportedOperation,
)

MAX_EXPECTED_BATCH_SIZE = 8192
# These can modify an argument other than their result.
STATEFUL_FUNCTION_NAMES = frozenset({"batch_norm", "embedding", "embedding_bag", "instance_norm"})


RegionNodes: TypeAlias = dict[fx.Node, Lowering]  # in execution order
# By node, and the origins of its inputs. A string is the reason why the node is unsupported.
LoweringCache: TypeAlias = dict[tuple[object, ...], Lowering | str]


@dataclass(eq=False)
class Group:
    """The nodes of one region, from the root backwards."""

    nodes: list[fx.Node]
    batch: int | str | None
    epoch: int  # the number of side effects after the root


def partition_graph(graph: fx.Graph) -> tuple[list[RegionNodes], dict[fx.Node, str]]:
    """Returns the regions, and why each other tensor operation is PyTorch's."""
    operations: list[fx.Node] = []
    constants: set[fx.Node] = set()  # parameters, buffers, and what is computed from them alone
    for node in graph.nodes:
        inputs = [source for source in node.all_input_nodes if _holds_tensors(source)]
        if _is_stored_tensor(node) or (inputs and constants.issuperset(inputs)):
            constants.add(node)
        if node.op.startswith("call_") and (inputs or _holds_tensors(node)):
            operations.append(node)
    rejected: dict[fx.Node, str] = {}
    cache: LoweringCache = {}
    while True:
        remaining = [node for node in operations if node not in rejected]
        lowerings, reasons = _lower_nodes(remaining, constants, cache)
        groups = _group_nodes(graph, lowerings)
        # A region's output must have the batch first. If not, PyTorch moves the batch axis instead.
        violations = {
            origin: "changes the batch axis"
            for group in groups
            for origin in lowerings[group.nodes[0]].origins
        } or dict(item for group in groups for item in _find_violations(group, lowerings))
        if not violations:
            break
        rejected |= violations
    reasons |= rejected
    regions = []
    for group in groups:
        if _is_profitable(group, lowerings):
            regions.append({node: lowerings[node] for node in reversed(group.nodes)})
        else:
            reasons |= dict.fromkeys(group.nodes, "too small to be faster on its own")
    return regions, reasons


def _lower_nodes(
    nodes: list[fx.Node], constants: set[fx.Node], cache: LoweringCache
) -> tuple[dict[fx.Node, Lowering], dict[fx.Node, str]]:
    """Returns the supported nodes' lowerings, and the reasons for the others."""
    lowerings: dict[fx.Node, Lowering] = {}
    reasons: dict[fx.Node, str] = {}
    for node in nodes:
        parents = [lowerings.get(source) for source in node.all_input_nodes]
        key = node, *(parent.origins if parent else frozenset() for parent in parents)
        if key not in cache or is_sequence_item(node):
            try:
                cache[key] = lower_node(node, lowerings, node in constants)
            except UnsupportedOperation as error:
                cache[key] = str(error).rsplit(": ", 1)[-1]
        if isinstance(result := cache[key], Lowering):
            lowerings[node] = result
        else:
            reasons[node] = result
    return lowerings, reasons


def _holds_tensors(node: fx.Node) -> bool:
    example = get_example(node)
    items = example if isinstance(example, (tuple, list)) else [example]
    return any(isinstance(item, Tensor) for item in items)


def _is_stored_tensor(node: fx.Node) -> bool:
    return node.op == "get_attr" or (node.op == "placeholder" and "is_stored" in node.meta)


def _has_side_effects(node: fx.Node) -> bool:
    """For a node that PyTorch runs. It may also read what a region updates."""
    if node.op in ("placeholder", "get_attr", "output") or _is_counter_increment(node):
        return False
    example, target = get_example(node), node.target
    name = target if isinstance(target, str) else getattr(target, "__name__", "")
    module = "torch" if node.op == "call_method" else getattr(target, "__module__", None) or ""
    return (
        example is None
        or node.op == "call_module"
        or module.startswith(("torch._ops", "torch.ops"))
        or not module.startswith(("torch", "_operator", "builtins", "math"))
        or name.endswith("_")
        or name in STATEFUL_FUNCTION_NAMES
        or "out" in node.kwargs
        or bool(node.kwargs.get("inplace"))
        or (module == "_operator" and hasattr(operator, name.removeprefix("i")) and name[0] == "i")
        or any(example is get_example(source) for source in node.all_input_nodes)
    )


def _is_counter_increment(node: fx.Node) -> bool:
    """Batch norm's `num_batches_tracked.add_(1)`."""
    if node.target != "add_" or node.users or len(node.all_input_nodes) != 1:
        return False
    counter = node.all_input_nodes[0]
    return (
        _is_stored_tensor(counter)
        and get_example(counter).dtype is torch.int64
        and get_example(counter).ndim == 0
        and all(user.target == "add_" for user in counter.users)
    )


def _group_nodes(graph: fx.Graph, lowerings: dict[fx.Node, Lowering]) -> list[Group]:
    groups: list[Group] = []
    owners: dict[fx.Node, Group] = {}
    epoch = 0
    for node in reversed(graph.nodes):
        if (lowering := lowerings.get(node)) is None:
            epoch += _has_side_effects(node)
            continue
        group, *others = {owners.get(user) for user in node.users} or {None}
        if (
            group is not None
            and not (others or lowering.must_be_root)
            and group.epoch == epoch
            and (None in (group.batch, lowering.batch) or group.batch == lowering.batch)
            and all(
                (node in lowerings[u].batched_inputs) == lowering.is_batched for u in node.users
            )
        ):
            group.nodes.append(node)
            group.batch = group.batch or lowering.batch
        else:
            epoch += lowering.must_be_root
            groups.append(group := Group([node], lowering.batch, epoch))
        owners[node] = group
    return groups


def _find_violations(
    group: Group, lowerings: dict[fx.Node, Lowering]
) -> Iterator[tuple[fx.Node, str]]:
    """The nodes whose aliasing or strides a region would not reproduce."""
    members, root = set(group.nodes), group.nodes[0]

    def owns_memory(node: fx.Node | None) -> bool:
        while node in members:
            if (node := lowerings[node].base) is None:
                return True
        return False

    example = get_example(root)
    if not isinstance(example, Tensor) or not owns_memory(root):
        yield root, "modifies a shared tensor" if lowerings[root].is_in_place else "a view"
    elif not is_contiguous(example) and (
        lowerings[root].base or not any(lowerings[node].rearranges for node in members)
    ):
        yield root, "its result is not contiguous"
    for node in group.nodes[1:]:
        if lowerings[node].is_in_place and not owns_memory(node):
            yield node, "modifies a shared tensor"
    for node in group.nodes:
        base = lowerings[node].base
        if base is not None and base not in members and not isinstance(get_example(base), Tensor):
            yield node, "a view"


def _is_profitable(group: Group, lowerings: dict[fx.Node, Lowering]) -> bool:
    """With a variable batch size, the region decides in each call."""
    members = [lowerings[node] for node in group.nodes]
    # A region draws its seeds at its root's position. Checkpointing needs the same order of draws
    # with and without gradients, so the costs must not decide.
    if any(lowering.has_dropout for lowering in members) and len(members) > 1:
        return True
    saving = Saving(*map(sum, zip(*(lowering.saving for lowering in members), strict=True)))
    min_batch_size = compute_min_batch_size(saving, get_example(group.nodes[0]).requires_grad)
    batch_size = group.batch if isinstance(group.batch, int) else MAX_EXPECTED_BATCH_SIZE
    return min_batch_size <= batch_size
