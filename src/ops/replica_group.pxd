# What a kernel knows of the replicas that run one program, each on its own rows of a batch.

cdef struct ReplicaGroup:
    Py_ssize_t count            # 1: the batch is not divided, and only `first_row` is valid
    Py_ssize_t index
    Py_ssize_t first_row        # this replica's, in the batch
    Py_ssize_t row_count        # of the batch
    double* partials            # what replica 0 published before the last barrier
    Py_ssize_t partials_stride  # to the next replica's


cdef inline ReplicaGroup make_single_replica_group() noexcept nogil:
    return ReplicaGroup(1, 0, 0, 0, NULL, 0)


cdef inline double* get_replica_partials(const ReplicaGroup* group, Py_ssize_t index) noexcept nogil:
    return group.partials + index * group.partials_stride


cdef inline double sum_replica_partials(const ReplicaGroup* group, Py_ssize_t offset) noexcept nogil:
    cdef double total = 0
    cdef Py_ssize_t index
    for index in range(group.count):
        total += get_replica_partials(group, index)[offset]
    return total
