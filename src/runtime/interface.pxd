# The C interface that the runtime module exports to the kernel modules through a capsule.

cdef enum:
    CACHE_LINE = 64
    SCRATCH_BYTES = 896 * 1024          # per-thread scratch memory
    SHARED_BYTES = 4 * 1024 * 1024      # minimum size of the scratch that a call's tasks share
    MAX_ROUND_TASKS = 32

# Runs task `index` of `job`. `scratch` holds SCRATCH_BYTES, aligned to a cache line.
ctypedef void (*TaskFunction)(void* job, Py_ssize_t index, char* scratch) noexcept nogil
# Runs one round of task `index`. Returns False to make it the last round of all tasks.
ctypedef bint (*RoundFunction)(void* job, int index, int thread) noexcept nogil

# The resources of one call. They are acquired beforehand, so that a kernel cannot fail.
cdef struct Workspace:
    int threads
    char* scratch
    char* shared
    size_t shared_bytes
    void (*parallel_for)(
        Workspace* workspace, TaskFunction task, void* job, Py_ssize_t count, int threads
    ) noexcept nogil
    # Repeats the tasks, with a barrier after each round. `threads` is at most `task_count`.
    void (*run_rounds)(
        Workspace* workspace, RoundFunction task, void* job, int task_count, int threads
    ) noexcept nogil

cdef struct RuntimeApi:
    Workspace* (*acquire_workspace)(size_t shared_bytes) except NULL
    Workspace* (*try_acquire_workspace)(size_t shared_bytes) noexcept nogil
    void (*release_workspace)(Workspace* workspace) noexcept nogil
