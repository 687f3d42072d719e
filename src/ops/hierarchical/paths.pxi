# Each row's path from its class to the root: the loss, dx, and a record of the nodes visited.
#
# Classes are numbered from 0 and inner nodes from `classes`, children before parents. A node's
# weights are row `number - classes`, and a positive score favors its second child.

from math.compensated_sum cimport CompensatedSum, add_partial_sum, get_compensated_sum, make_compensated_sum
from math.exp_log cimport vec_log1p
from math.lanes cimport pad_lanes, reduce_sum, zero
from ops.losses.terms cimport LossTerm, compute_sigmoid_term, exp_negative_abs
from ops.optim.rules cimport flush_to_zero
from runtime.enums cimport MEAN, Reduction
from runtime.interface cimport Workspace
from runtime.parallel cimport TaskSet, ceil_div, choose_thread_count, run_parallel
from simd.vector cimport (
    LANES, REAL_MIN, get_first_lane, likely, load, load_partial, multiply_add, narrow, real, splat, store,
    store_partial, vec, wide, wide_add, wide_reduce_sum, wide_zero, widen,
)
# requires: ops/losses/weights.pxi

cdef enum:
    PATH_BLOCK_SIZE = 64               # terms summed in `real` before they join a longer sum
    DOT_BLOCK_SIZE = 128 * LANES
    COMBINE_VECTORS = 8
    PATH_TASK_ROWS = 16

cdef struct ClassTree:
    Py_ssize_t classes
    Py_ssize_t max_depth
    const int32_t* children     # (classes - 1, 2)
    const int32_t* positions       # the flat index in `children` of each class and node
    const int32_t* depths       # of each class

cdef struct NodeVisit:
    int32_t node
    int32_t row
    real slope                  # the loss's derivative with respect to the node's score

cdef struct TreeLossArgs:
    ClassTree tree
    Py_ssize_t features
    const real* weights         # (classes - 1, features)
    const real* bias
    Py_ssize_t rows
    const real* x
    const int64_t* labels
    const double* sample_weight         # or NULL. A row of weight 0 visits nothing
    Reduction reduction
    real* dx                    # or NULL; does not overlap x
    real* row_losses            # or NULL
    bint groups_visits          # needed for the nodes' gradients or their update
    # Set by `run_tree_loss`, in its buffer:
    double divisor
    double* losses
    Py_ssize_t* row_starts
    NodeVisit* visits
    Py_ssize_t node_count       # distinct nodes
    Py_ssize_t* node_starts     # in `visits`, once they are grouped


cdef inline TreeLossArgs make_tree_loss_args(
    ClassTree tree, Py_ssize_t features, const real* weights, const real* bias, Py_ssize_t rows,
    const real* x, const int64_t* labels,
) noexcept nogil:
    return TreeLossArgs(
        tree=tree, features=features, weights=weights, bias=bias, rows=rows, x=x, labels=labels,
        sample_weight=NULL, reduction=MEAN, dx=NULL, row_losses=NULL, groups_visits=True, divisor=1,
        losses=NULL, row_starts=NULL, visits=NULL, node_count=0, node_starts=NULL,
    )


cdef inline double compute_node_score(
    const real* x, const real* w, real bias, Py_ssize_t features
) noexcept nogil:
    cdef double score = bias
    cdef Py_ssize_t start, stop, i, n
    cdef vec sums[4]
    cdef int j
    for start from 0 <= start < features by DOT_BLOCK_SIZE:
        i, stop = start, min(start + DOT_BLOCK_SIZE, features)
        for j in range(4):
            sums[j] = zero()
        while i + 4 * LANES <= stop:
            for j in range(4):
                sums[j] = multiply_add(load(x + i + j * LANES), load(w + i + j * LANES), sums[j])
            i += 4 * LANES
        while i < stop:
            n = stop - i
            sums[0] = multiply_add(load_partial(x + i, n), load_partial(w + i, n), sums[0])
            i += LANES
        score += get_first_lane(reduce_sum((sums[0] + sums[1]) + (sums[2] + sums[3])))
    return score


cdef inline void combine_block(
    bint by_node, int vectors, const NodeVisit* visits, Py_ssize_t count, const real* matrix,
    Py_ssize_t step, Py_ssize_t last_lanes, vec* sums,
) noexcept nogil:
    cdef Py_ssize_t v
    cdef const real* source
    cdef vec values
    cdef int j
    for j in range(vectors):
        sums[j] = zero()
    for v in range(count):
        source = matrix + (visits[v].node if by_node else visits[v].row) * step
        for j in range(vectors):
            values = load_partial(source + j * LANES, LANES if j < vectors - 1 else last_lanes)
            sums[j] = multiply_add(splat(visits[v].slope), values, sums[j])


cdef inline void combine_vectors(
    bint by_node, int vectors, const NodeVisit* visits, Py_ssize_t count, const real* matrix,
    Py_ssize_t step, Py_ssize_t last_lanes, real* target,
) noexcept nogil:
    cdef vec sums[COMBINE_VECTORS]
    cdef CompensatedSum totals[COMBINE_VECTORS]
    cdef Py_ssize_t v, length
    cdef int j
    if likely(count <= PATH_BLOCK_SIZE):
        combine_block(by_node, vectors, visits, count, matrix, step, last_lanes, sums)
    else:
        for j in range(vectors):
            totals[j] = make_compensated_sum()
        for v from 0 <= v < count by PATH_BLOCK_SIZE:
            length = min(<Py_ssize_t>PATH_BLOCK_SIZE, count - v)
            combine_block(by_node, vectors, visits + v, length, matrix, step, last_lanes, sums)
            for j in range(vectors):
                add_partial_sum(&totals[j], widen(sums[j]))
        for j in range(vectors):
            sums[j] = narrow(get_compensated_sum(&totals[j]))
    for j in range(vectors):
        store_partial(target + j * LANES, sums[j], LANES if j < vectors - 1 else last_lanes)


cdef inline void combine_rows(
    bint by_node, const NodeVisit* visits, Py_ssize_t count, const real* matrix, Py_ssize_t step,
    Py_ssize_t width, real* target,
) noexcept nogil:
    """The sum of each visit's slope times `matrix[node]` if `by_node`, or else `matrix[row]`."""
    cdef Py_ssize_t i = 0
    while i + COMBINE_VECTORS * LANES <= width:
        combine_vectors(by_node, COMBINE_VECTORS, visits, count, matrix + i, step, LANES, target + i)
        i += COMBINE_VECTORS * LANES
    while i + 2 * LANES <= width:
        combine_vectors(by_node, 2, visits, count, matrix + i, step, LANES, target + i)
        i += 2 * LANES
    while i < width:
        combine_vectors(by_node, 1, visits, count, matrix + i, step, width - i, target + i)
        i += LANES


cdef inline double get_tree_row_weight(const TreeLossArgs* loss, Py_ssize_t row) noexcept nogil:
    return 1 if loss.sample_weight == NULL else loss.sample_weight[row]


cdef double evaluate_path(const TreeLossArgs* loss, Py_ssize_t row) noexcept nogil:
    """Returns the row's loss, unweighted."""
    cdef real scores[PATH_BLOCK_SIZE]
    cdef real branches[PATH_BLOCK_SIZE]
    cdef NodeVisit* visits = loss.visits + loss.row_starts[row]
    cdef Py_ssize_t depth = loss.row_starts[row + 1] - loss.row_starts[row]
    cdef Py_ssize_t features = loss.features, number = loss.labels[row], start, count, i, node
    cdef const real* x = loss.x + row * features
    cdef vec factor = splat(get_tree_row_weight(loss, row) / loss.divisor)
    cdef wide total = wide_zero()
    cdef LossTerm term
    cdef vec score
    for start from 0 <= start < depth by PATH_BLOCK_SIZE:
        count = min(<Py_ssize_t>PATH_BLOCK_SIZE, depth - start)
        for i in range(count):
            node, branches[i] = loss.tree.positions[number] >> 1, loss.tree.positions[number] & 1
            visits[start + i] = NodeVisit(node, row, 0)
            scores[i] = compute_node_score(x, loss.weights + node * features, loss.bias[node], features)
            number = loss.tree.classes + node
        for i from 0 <= i < count by LANES:
            score = load_partial(scores + i, count - i)
            term = compute_sigmoid_term(score, load_partial(branches + i, count - i))
            term.loss = term.loss + vec_log1p(exp_negative_abs(score))
            total = wide_add(total, widen(pad_lanes(term.loss, count - i, zero())))
            store(scores + i, flush_to_zero(term.slope * factor, REAL_MIN))
        for i in range(count):
            visits[start + i].slope = scores[i]
    if loss.dx != NULL:
        combine_rows(True, visits, depth, loss.weights, features, features, loss.dx + row * features)
    return wide_reduce_sum(total)


cdef void path_task(void* job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef const TreeLossArgs* loss = <TreeLossArgs*>job
    cdef Py_ssize_t row
    for row in range(index * PATH_TASK_ROWS, min((index + 1) * PATH_TASK_ROWS, loss.rows)):
        loss.losses[row] = get_tree_row_weight(loss, row) * evaluate_path(loss, row)
        if loss.row_losses != NULL:
            loss.row_losses[row] = loss.losses[row]


cdef inline Py_ssize_t get_path_length(const TreeLossArgs* loss, Py_ssize_t row) noexcept nogil:
    return loss.tree.depths[loss.labels[row]] if get_tree_row_weight(loss, row) > 0 else 0


cdef Py_ssize_t count_node_visits(const TreeLossArgs* loss) noexcept nogil:
    """The total length of the rows' paths, or -1 if a label or a weight is invalid."""
    cdef Py_ssize_t row, visits = 0
    for row in range(loss.rows):
        if not (
            0 <= loss.labels[row] < loss.tree.classes and is_valid_weight(get_tree_row_weight(loss, row))
        ):
            return -1
        visits += get_path_length(loss, row)
    return visits


cdef inline size_t get_tree_loss_buffer_bytes(Py_ssize_t rows, Py_ssize_t visits) noexcept nogil:
    """No batch makes more than `rows * tree.max_depth` visits."""
    return (2 * rows + visits + 2) * sizeof(double) + 2 * visits * sizeof(NodeVisit)


cdef double sum_pairwise(const double* values, Py_ssize_t count) noexcept nogil:
    """Pairwise summation."""
    cdef double total = 0
    cdef Py_ssize_t i, half = count // 2
    if count > 16:
        return sum_pairwise(values, half) + sum_pairwise(values + half, count - half)
    for i in range(count):
        total += values[i]
    return total


cdef void sort_visits_by_node(TreeLossArgs* loss, Py_ssize_t count) noexcept nogil:
    """A radix sort by node, whose cost does not grow with the tree. It is stable."""
    cdef Py_ssize_t starts[256]
    cdef NodeVisit* visits = loss.visits
    cdef NodeVisit* buffer = visits + count
    cdef Py_ssize_t v, digit, before, visited = 0
    cdef int shift = 0
    while (loss.tree.classes - 2) >> shift:
        memset(starts, 0, sizeof(starts))
        for v in range(count):
            starts[(visits[v].node >> shift) & 255] += 1
        before = 0
        for digit in range(256):
            starts[digit], before = before, before + starts[digit]
        for v in range(count):
            digit = (visits[v].node >> shift) & 255
            buffer[starts[digit]] = visits[v]
            starts[digit] += 1
        visits, buffer = buffer, visits
        shift += 8
    for v in range(count):
        loss.node_starts[visited] = v
        visited += v == 0 or visits[v].node != visits[v - 1].node
    loss.node_starts[visited] = count
    loss.visits, loss.node_count = visits, visited


cdef double run_tree_loss(Workspace* workspace, TreeLossArgs* loss, char* buffer) noexcept nogil:
    """Returns the loss, for valid labels and weights. `buffer` has `get_tree_loss_buffer_bytes`."""
    cdef Py_ssize_t row, visits = 0
    loss.losses = <double*>buffer
    loss.row_starts = <Py_ssize_t*>(loss.losses + loss.rows)
    for row in range(loss.rows):
        loss.row_starts[row] = visits
        visits += get_path_length(loss, row)
    loss.row_starts[loss.rows] = visits
    loss.node_starts = loss.row_starts + loss.rows + 1
    loss.visits = <NodeVisit*>(loss.node_starts + visits + 1)
    loss.divisor = 1
    if loss.reduction == MEAN and visits:
        loss.divisor = loss.rows
        if loss.sample_weight != NULL:
            loss.divisor = sum_pairwise(loss.sample_weight, loss.rows)
    cdef int threads = choose_thread_count(workspace, visits * (30 + 3.0 * loss.features / LANES))
    run_parallel(workspace, TaskSet(path_task, loss, ceil_div(loss.rows, PATH_TASK_ROWS)), threads)
    if loss.groups_visits:
        sort_visits_by_node(loss, visits)
    return sum_pairwise(loss.losses, loss.rows) / loss.divisor
