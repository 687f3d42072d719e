# The visited nodes' gradients, and their update. One thread sums a node's gradient, in the order of
# the rows. The fused update consumes it from L1, and never stores it.

from ops.optim.args cimport OptimizerArgs, Parameter
from ops.optim.rules cimport UpdateConstants, make_update_constants
from runtime.interface cimport Workspace
from runtime.parallel cimport Range, TaskSet, choose_thread_count, get_range_size, run_parallel
from simd.vector cimport LANES, real
# requires: ops/hierarchical/paths.pxi ops/optim/spans.pxi

cdef enum:
    NODE_CHUNK_FEATURES = 2048           # features
    NODE_TASKS_PER_THREAD = 8
    NODE_COST = 8               # of storing or updating a node's row, in visits

cdef struct NodeGradients:
    Py_ssize_t count
    int64_t* nodes
    real* dw                    # (count, features)
    real* db

cdef struct NodeJob:
    const TreeLossArgs* loss
    const Parameter* layer      # the weights and the bias to update; NULL fills `gradients` instead
    NodeGradients gradients
    UpdateConstants constants
    double max_norm
    Py_ssize_t features
    Py_ssize_t task_count


cdef inline Py_ssize_t get_cumulative_cost(const NodeJob* job, Py_ssize_t slot) noexcept nogil:
    return slot * NODE_COST + job.loss.node_starts[slot]


cdef Py_ssize_t find_first_slot(const NodeJob* job, Py_ssize_t task) noexcept nogil:
    """Balances the tasks by cost, since a node near the root has many visits."""
    cdef Py_ssize_t middle, low = 0, high = job.gradients.count
    cdef Py_ssize_t cost = get_cumulative_cost(job, high) * task // job.task_count
    while low < high:
        middle = (low + high) // 2
        if get_cumulative_cost(job, middle) < cost:
            low = middle + 1
        else:
            high = middle
    return low


cdef real sum_visit_slopes(const NodeVisit* visits, Py_ssize_t count) noexcept nogil:
    cdef double total = 0
    cdef Py_ssize_t v, half = count // 2
    if count > PATH_BLOCK_SIZE:
        return sum_visit_slopes(visits, half) + sum_visit_slopes(visits + half, count - half)
    for v in range(count):
        total += visits[v].slope
    return total


cdef void update_node_weights(
    const NodeJob* job, Py_ssize_t node, const real* grad, Range columns
) noexcept nogil:
    cdef const Parameter* weights = &job.layer[0]
    update_span(&job.constants, weights, grad, node * job.features + columns.start, get_range_size(columns))
    if columns.stop == job.features:
        constrain_row_norm(weights, node, job.max_norm)


cdef void update_node_bias(const NodeJob* job, Py_ssize_t node, real grad) noexcept nogil:
    update_span(&job.constants, &job.layer[1], &grad, node, 1)


cdef void process_node(const NodeJob* job, Py_ssize_t slot, real* scratch) noexcept nogil:
    cdef const TreeLossArgs* loss = job.loss
    cdef const NodeVisit* visits = loss.visits + loss.node_starts[slot]
    cdef Py_ssize_t count = loss.node_starts[slot + 1] - loss.node_starts[slot]
    cdef Py_ssize_t start, width, features = job.features
    cdef real* grad
    for start from 0 <= start < features by NODE_CHUNK_FEATURES:
        width = min(<Py_ssize_t>NODE_CHUNK_FEATURES, features - start)
        grad = scratch if job.layer != NULL else job.gradients.dw + slot * features + start
        combine_rows(False, visits, count, loss.x + start, features, width, grad)
        if job.layer != NULL:
            update_node_weights(job, visits.node, grad, Range(start, start + width))
    if job.layer != NULL:
        update_node_bias(job, visits.node, sum_visit_slopes(visits, count))
    else:
        job.gradients.nodes[slot] = visits.node
        job.gradients.db[slot] = sum_visit_slopes(visits, count)


cdef void node_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef const NodeJob* job = <NodeJob*>shared_job
    cdef Py_ssize_t slot
    for slot in range(find_first_slot(job, index), find_first_slot(job, index + 1)):
        process_node(job, slot, <real*>scratch)


cdef void run_node_job(
    Workspace* workspace, const TreeLossArgs* loss, NodeGradients gradients, const OptimizerArgs* optimizer,
    int64_t step, const Parameter* layer,
) noexcept nogil:
    cdef NodeJob job
    job.loss, job.layer, job.gradients = loss, layer, gradients
    job.features = loss.features
    if layer != NULL:
        job.constants, job.max_norm = make_update_constants(optimizer, step), optimizer.max_norm
    cdef double cycles = get_cumulative_cost(&job, gradients.count) * (8 + <double>job.features / LANES)
    cdef int threads = choose_thread_count(workspace, cycles)
    job.task_count = 1 if threads == 1 else threads * NODE_TASKS_PER_THREAD
    run_parallel(workspace, TaskSet(node_task, &job, job.task_count), threads)


cdef inline void compute_node_gradients(
    Workspace* workspace, const TreeLossArgs* loss, int64_t* nodes, real* dw, real* db
) noexcept nogil:
    """After `run_tree_loss`: fills `loss.node_count` rows, by ascending node."""
    run_node_job(workspace, loss, NodeGradients(loss.node_count, nodes, dw, db), NULL, 0, NULL)


cdef inline void update_visited_nodes(
    Workspace* workspace, const TreeLossArgs* loss, const OptimizerArgs* optimizer, int64_t step,
    const Parameter* layer,
) noexcept nogil:
    """After `run_tree_loss`, with x unchanged. `layer` is the weights and the bias, without `grad`."""
    run_node_job(workspace, loss, NodeGradients(loss.node_count, NULL, NULL, NULL), optimizer, step, layer)
