# Python entry points of the hierarchical softmax.

from ops.optim.args cimport OptimizerArgs, Parameter, has_first_moment, has_second_moment, make_parameter
from runtime.enums cimport Reduction
from runtime.interface cimport CACHE_LINE, Workspace
from runtime.parallel cimport TaskSet, ceil_div, choose_thread_count, round_up, run_parallel
from simd.vector cimport LANES, real
# requires: bindings/arrays.pxi bindings/optimizer.pxi ops/hierarchical/gradients.pxi
# requires: ops/hierarchical/paths.pxi ops/hierarchical/predict.pxi ops/optim/sparse.pxi


cdef ClassTree parse_class_tree(tuple arrays):
    """From `Tree.get_native_arrays()`, which must outlive the result."""
    children, positions, depths, max_depth = arrays
    return ClassTree(
        get_dimension(depths, 0), max_depth, <int32_t*>get_array_address(children),
        <int32_t*>get_array_address(positions),
        <int32_t*>get_array_address(depths),
    )


cdef OptimizerArgs parse_tree_update(tuple update, Parameter* layer, int64_t* step) except *:
    settings, step_number, values, first_moments, second_moments, regularized = update
    cdef OptimizerArgs optimizer = parse_optimizer_args(settings)
    cdef int i
    for i in range(2):
        layer[i] = make_parameter(
            get_data_pointer(values[i]), NULL, NULL, NULL, get_dimension(values[i], 0),
            get_trailing_size(values[i], 1),
            regularized[i],
        )
        if has_first_moment(optimizer.rule):
            layer[i].first_moment = get_data_pointer(first_moments[i])
        if has_second_moment(optimizer.rule):
            layer[i].second_moment = get_data_pointer(second_moments[i])
    step[0] = step_number
    return optimizer


def tree_loss(
    tuple tree, weights, bias, x, labels, sample_weight, int reduction, dx, row_losses,
    allocate, tuple update,
):
    """Returns (loss, node gradients), or None for an invalid label or weight.

    The node gradients are written to the arrays that `allocate(count)` returns, or applied by `update`.
    """
    cdef TreeLossArgs loss = make_tree_loss_args(
        parse_class_tree(tree), get_dimension(weights, 1), get_data_pointer(weights), get_data_pointer(bias),
        get_dimension(x, 0),
        get_data_pointer(x), <int64_t*>get_array_address(labels),
    )
    loss.sample_weight = <double*>get_array_address(sample_weight)
    loss.reduction = <Reduction>reduction
    loss.dx, loss.row_losses = get_data_pointer(dx), get_data_pointer(row_losses)
    loss.groups_visits = allocate is not None or update is not None
    cdef Py_ssize_t visits = count_node_visits(&loss)
    if visits < 0:
        return None
    cdef Parameter layer[2]
    cdef OptimizerArgs optimizer
    cdef NodeGradients gradients
    cdef int64_t step = 0
    cdef double value
    if update is not None:
        optimizer = parse_tree_update(update, layer, &step)
    cdef Workspace* workspace = acquire_workspace(get_tree_loss_buffer_bytes(loss.rows, visits))
    try:
        with nogil:
            value = run_tree_loss(workspace, &loss, workspace.shared)
            if step:
                update_visited_nodes(workspace, &loss, &optimizer, step, layer)
        if allocate is None:
            return value, None
        nodes, dw, db = allocate(loss.node_count)
        gradients = NodeGradients(
            loss.node_count, <int64_t*>get_array_address(nodes), get_data_pointer(dw), get_data_pointer(db)
        )
        with nogil:
            compute_node_gradients(workspace, &loss, gradients.nodes, gradients.dw, gradients.db)
        return value, (nodes, dw, db)
    finally:
        release_workspace(workspace)


def tree_update(nodes, dw, db, tuple update):
    cdef Parameter layer[2]
    cdef int64_t step
    cdef OptimizerArgs optimizer = parse_tree_update(update, layer, &step)
    cdef Py_ssize_t node_count = get_dimension(nodes, 0)
    cdef const int64_t* indices = <int64_t*>get_array_address(nodes)
    cdef const real* weight_gradients = get_data_pointer(dw)
    cdef const real* bias_gradients = get_data_pointer(db)
    cdef Workspace* workspace = acquire_workspace(0)
    with nogil:
        update_rows(workspace, &optimizer, step, &layer[0], node_count, indices, weight_gradients)
        optimizer.max_norm = INFINITY       # it constrains the weights alone
        update_rows(workspace, &optimizer, step, &layer[1], node_count, indices, bias_gradients)
    release_workspace(workspace)


cdef TreePrediction parse_tree_prediction(tuple tree, bint returns_log, classes, values) except *:
    return TreePrediction(
        parse_class_tree(tree), get_dimension(values, 0), 0 if classes is None else get_dimension(classes, 1),
        returns_log, <int64_t*>get_array_address(classes), get_data_pointer(values),
    )


def tree_scan(tuple tree, scores, bint returns_log, classes, values):
    cdef TreeScan scan
    scan.result = parse_tree_prediction(tree, returns_log, classes, values)
    scan.scores = get_data_pointer(scores)
    scan.task_bytes = round_up(
        scan.result.k * sizeof(Candidate) + (2 * scan.result.tree.classes + LANES) * sizeof(double),
        CACHE_LINE,
    )
    cdef Workspace* workspace = acquire_workspace(0)
    scan.tasks = min(scan.result.rows, choose_thread_count(workspace, 4.0 * get_trailing_size(scores, 0)))
    release_workspace(workspace)
    workspace = acquire_workspace(scan.tasks * scan.task_bytes)
    scan.memory = workspace.shared
    with nogil:
        run_parallel(workspace, TaskSet(scan_task, &scan, scan.tasks), scan.tasks)
    release_workspace(workspace)


def tree_search(tuple tree, weights, bias, x, bint returns_log, classes, values):
    """A row that exceeds the search budget gets -1 as its first class."""
    cdef TreeSearch search = TreeSearch(
        parse_tree_prediction(tree, returns_log, classes, values), get_dimension(weights, 1),
        get_data_pointer(weights),
        get_data_pointer(bias), get_data_pointer(x),
    )
    cdef Py_ssize_t rows = search.result.rows
    cdef Workspace* workspace = acquire_workspace(0)
    cdef int threads = choose_thread_count(workspace, 3000.0 * rows)
    with nogil:
        run_parallel(workspace, TaskSet(search_task, &search, ceil_div(rows, SEARCH_TASK_ROWS)), threads)
    release_workspace(workspace)
