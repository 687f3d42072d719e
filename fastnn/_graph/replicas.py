"""Which training batches are divided among replicas, which src/executor/replica.pxi describes."""

from __future__ import annotations

import math
import sys
from collections.abc import Collection

from fastnn._graph.graph import Graph
from fastnn._graph.operators import get_operator

NEVER = sys.maxsize
# Above these sizes, running each kernel in parallel is as fast, and scales to more cores.
MAX_PARAMETER_BYTES = 256 * 1024
MAX_TOTAL_PARAMETER_BYTES = 2048 * 1024
# What replicas add to a step, on cores that share no cache.
OVERHEAD_ROWS = 20  # for packing and exchanging the weights, and summing their gradients
OVERHEAD_CYCLES = 40_000
BATCH_NORM_OVERHEAD_CYCLES = 20_000


def count_batch_norms(graph: Graph) -> int:
    return sum(node.operator == "batch_norm" for node in graph.nodes)


def get_min_replicated_rows(
    graph: Graph, parameter_sizes: Collection[int], itemsize: int, lane_count: int
) -> int:
    """The smallest batch that gains from replicas, for a graph with only dense gradients."""
    *layers, loss = graph.nodes
    is_supported = loss.operator == "loss" and all(
        node.operator == "batch_norm" or get_operator(node.operator).is_row_wise(node.attributes)
        for node in layers
    )
    if not (
        is_supported
        and max(parameter_sizes, default=0) * itemsize <= MAX_PARAMETER_BYTES
        and sum(parameter_sizes) * itemsize <= MAX_TOTAL_PARAMETER_BYTES
    ):
        return NEVER
    output_size = sum(graph.values[node.output].size for node in graph.nodes)
    row_cycles = (2 * sum(parameter_sizes) + 16 * output_size) / lane_count
    overhead_cycles = OVERHEAD_CYCLES + BATCH_NORM_OVERHEAD_CYCLES * count_batch_norms(graph)
    return OVERHEAD_ROWS + math.ceil(overhead_cycles / row_cycles)
