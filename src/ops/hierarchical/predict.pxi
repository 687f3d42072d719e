# Probabilities of all classes, from all the nodes' scores, and the most probable classes.
#
# A best-first search finds those after a few nodes when the model is confident. When it is not, the
# search would score most of the tree, one node at a time. So it stops after a fraction of the nodes,
# and leaves the row to a matrix product and a scan.

from math.exp_log cimport vec_log1p
from math.lanes cimport zero
from ops.losses.terms cimport exp_negative_abs
from ops.optim.rules cimport flush_to_zero
from runtime.interface cimport SCRATCH_BYTES
from runtime.parallel cimport Range, partition_range
from simd.vector cimport (
    LANES, REAL_MIN, less, likely, load_partial, load_wide, narrow, real, splat, store_partial, store_wide,
    vec, vec_min, wide, wide_add, wide_sub, widen, zero_unless,
)
# requires: ops/hierarchical/paths.pxi

cdef enum:
    DESCENT_BLOCK_SIZE = 256
    MIN_SEARCH_BUDGET = 32
    CLASSES_PER_SEARCH_NODE = 32
    SEARCH_TASK_ROWS = 4

cdef struct Candidate:
    double key
    Py_ssize_t rank             # breaks ties

cdef struct CandidateHeap:
    Candidate* items            # a min-heap
    Py_ssize_t size

cdef struct TreePrediction:
    ClassTree tree
    Py_ssize_t rows
    Py_ssize_t k                # 0 for all classes, in their own order
    bint returns_log
    int64_t* classes            # (rows, k)
    real* values                # (rows, k or classes)

cdef struct TreeScan:
    TreePrediction result
    const real* scores          # (rows, classes - 1)
    Py_ssize_t tasks
    char* memory
    Py_ssize_t task_bytes

cdef struct TreeSearch:
    TreePrediction result
    Py_ssize_t features
    const real* weights
    const real* bias
    const real* x


cdef inline bint has_lower_key(Candidate a, Candidate b) noexcept nogil:
    return a.key < b.key or (a.key == b.key and a.rank < b.rank)


cdef void push_candidate(CandidateHeap* heap, Candidate candidate) noexcept nogil:
    cdef Py_ssize_t hole = heap.size
    heap.size += 1
    while hole and has_lower_key(candidate, heap.items[(hole - 1) >> 1]):
        heap.items[hole] = heap.items[(hole - 1) >> 1]
        hole = (hole - 1) >> 1
    heap.items[hole] = candidate


cdef Candidate pop_candidate(CandidateHeap* heap) noexcept nogil:
    heap.size -= 1
    cdef Candidate minimum = heap.items[0], last = heap.items[heap.size]
    cdef Py_ssize_t hole = 0, child = 1
    while child < heap.size:
        child += child + 1 < heap.size and has_lower_key(heap.items[child + 1], heap.items[child])
        if not has_lower_key(heap.items[child], last):
            break
        heap.items[hole] = heap.items[child]
        hole, child = child, 2 * child + 1
    heap.items[hole] = last
    return minimum


cdef inline void compute_branch_probabilities(
    bint returns_log, vec score, double* first, double* second
) noexcept nogil:
    """The more probable child gets 1 minus the other's probability, in float64, so that the two sum to 1."""
    cdef vec odds = exp_negative_abs(score)
    cdef vec common, sign, favors_second
    if returns_log:
        common = vec_log1p(odds)
        store_wide(first, widen(vec_min(zero(), -score) - common))
        store_wide(second, widen(vec_min(zero(), score) - common))
        return
    favors_second = zero_unless(less(zero(), score), splat(1))
    sign = favors_second + favors_second - splat(1)
    cdef wide signed_minority = widen(sign * odds / (splat(1) + odds))
    store_wide(first, wide_add(widen(splat(1) - favors_second), signed_minority))
    store_wide(second, wide_sub(widen(favors_second), signed_minority))


cdef inline void propagate_probabilities(
    bint returns_log, const ClassTree* tree, const real* scores, double* reach
) noexcept nogil:
    """Fills `reach` with the probability of each class and node."""
    cdef double first[DESCENT_BLOCK_SIZE]
    cdef double second[DESCENT_BLOCK_SIZE]
    cdef Py_ssize_t i, start, count, classes = tree.classes, stop = classes - 1
    cdef const int32_t* children
    cdef double parent
    reach[2 * classes - 2] = 0 if returns_log else 1
    while stop:
        start = max(0, stop - DESCENT_BLOCK_SIZE)
        count, children = stop - start, tree.children + 2 * start
        for i from 0 <= i < count by LANES:
            compute_branch_probabilities(
                returns_log, load_partial(scores + start + i, count - i), first + i, second + i
            )
        for i in range(count - 1, -1, -1):
            parent = reach[classes + start + i]
            reach[children[2 * i]] = parent + first[i] if returns_log else parent * first[i]
            reach[children[2 * i + 1]] = parent + second[i] if returns_log else parent * second[i]
        stop = start


cdef inline void emit_class(
    const TreePrediction* result, Py_ssize_t position, Py_ssize_t label, double log_probability
) noexcept nogil:
    result.classes[position] = label
    result.values[position] = log_probability if result.returns_log else exp(log_probability)


cdef void select_classes(
    const TreePrediction* result, Py_ssize_t row, const double* log_probabilities, Candidate* memory
) noexcept nogil:
    """Keeps the best k so far with the worst on top. NaN ranks first, so that it propagates."""
    cdef CandidateHeap heap = CandidateHeap(memory, 0)
    cdef Py_ssize_t label, position
    cdef double key
    for label in range(result.tree.classes):
        key = log_probabilities[label]
        if heap.size == result.k:
            if likely(key <= memory[0].key) or memory[0].key == INFINITY:
                continue
            pop_candidate(&heap)
        push_candidate(&heap, Candidate(key if key == key else INFINITY, -label))
    for position in range(result.k - 1, -1, -1):
        label = -pop_candidate(&heap).rank
        emit_class(result, row * result.k + position, label, log_probabilities[label])


cdef void scan_task(void* job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef const TreeScan* scan = <TreeScan*>job
    cdef const TreePrediction* result = &scan.result
    cdef Range rows = partition_range(result.rows, 1, scan.tasks, index)
    cdef Py_ssize_t row, i, classes = result.tree.classes
    cdef Candidate* heap = <Candidate*>(scan.memory + index * scan.task_bytes)
    cdef double* reach = <double*>(heap + result.k)
    cdef vec values
    memset(reach + 2 * classes - 1, 0, LANES * sizeof(double))
    for row in range(rows.start, rows.stop):
        if result.returns_log or result.k:
            propagate_probabilities(True, &result.tree, scan.scores + row * (classes - 1), reach)
        else:
            propagate_probabilities(False, &result.tree, scan.scores + row * (classes - 1), reach)
        if result.k:
            select_classes(result, row, reach, heap)
            continue
        for i from 0 <= i < classes by LANES:
            values = flush_to_zero(narrow(load_wide(reach + i)), REAL_MIN)
            store_partial(result.values + row * classes + i, values, classes - i)


cdef bint search_row(const TreeSearch* search, Py_ssize_t row, Candidate* memory) noexcept nogil:
    """Best-first search by negative log-probability. Returns False if it exceeds its budget.

    Nodes have negative ranks, so they are expanded before a class that ties with them is emitted.
    """
    cdef const TreePrediction* result = &search.result
    cdef Py_ssize_t classes = result.tree.classes, features = search.features
    cdef Py_ssize_t node, child, found = 0, budget = MIN_SEARCH_BUDGET + classes // CLASSES_PER_SEARCH_NODE
    cdef CandidateHeap heap = CandidateHeap(memory, 0)
    cdef const real* x = search.x + row * features
    cdef Candidate best
    cdef double score, common, key
    cdef int side
    budget = min(budget, <Py_ssize_t>(SCRATCH_BYTES // sizeof(Candidate)) - 1)
    # When no probability is above p, 1 / p nodes have been expanded, and each class needs about as many.
    cdef double max_first_key = log(<double>budget / min(result.k, 8))
    push_candidate(&heap, Candidate(0, 1 - classes))
    while found < result.k:
        best = pop_candidate(&heap)
        if best.rank >= 0:
            emit_class(result, row * result.k + found, best.rank, -best.key)
            found += 1
            continue
        if not found and best.key > max_first_key:
            return False
        node = -1 - best.rank
        score = compute_node_score(x, search.weights + node * features, search.bias[node], features)
        if budget == 0 or score != score:
            return False
        budget -= 1
        common = best.key + log1p(exp(-fabs(score)))
        for side in range(2):
            child = result.tree.children[2 * node + side]
            key = common + max(0.0, -score if side else score)
            push_candidate(&heap, Candidate(key, child if child < classes else classes - 1 - child))
    return True


cdef void search_task(void* job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef const TreeSearch* search = <TreeSearch*>job
    cdef Py_ssize_t row, first = index * SEARCH_TASK_ROWS
    for row in range(first, min(first + SEARCH_TASK_ROWS, search.result.rows)):
        if not search_row(search, row, <Candidate*>scratch):
            search.result.classes[row * search.result.k] = -1
