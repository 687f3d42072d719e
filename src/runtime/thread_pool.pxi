# The thread pool and its parallel-for.
#
# Idle workers spin, then yield, then sleep. The caller publishes a job, works on it too, and steals
# the tasks of workers that have not joined. It only waits for tasks that have started.
#
# The workers are plain threads, not an OpenMP team. An OpenMP barrier waits for every thread, even
# one whose core is occupied by another library's spinning thread (30x slower beside NumPy). libgomp
# also exits the process if it cannot create a thread, and deadlocks after a fork.

from runtime.interface cimport CACHE_LINE, SCRATCH_BYTES, TaskFunction, Workspace
# requires: runtime/memory.pxi

cdef enum:
    MAX_THREADS = 256
    SPIN_TIMEOUT_NS = 4000              # an idle worker spins until this timeout,
    YIELD_TIMEOUT_NS = 300000           # yields its core until this one, and then sleeps
    JOIN_SPIN_TIMEOUT_NS = 50000        # a waiting caller sleeps sooner, to free a core for a late worker
    IDLE_TIMEOUT_US = 2000000           # the workers exit after this time without a job
    # `job_state` is epoch * JOB_EPOCH + the number of workers inside the job. An odd epoch is an open job.
    JOB_EPOCH = 1 << 16

cdef struct WorkerState:
    int64_t next_task                   # in this thread's range, from which the others may steal
    int64_t end_task
    char task_padding[2 * CACHE_LINE - 16]
    int64_t is_asleep
    PyThread_type_lock wake_lock
    char sleep_padding[2 * CACHE_LINE - 16]

cdef struct ThreadPool:
    int64_t job_state
    TaskFunction task
    void* job
    uint64_t float_mode
    int job_threads                     # threads that take part in the job, including the caller
    int capacity                        # threads that were requested, including the caller
    int size                            # threads that exist, including the caller
    int64_t is_shut_down
    int64_t last_worker_index
    int64_t reference_count
    char* scratch                       # SCRATCH_BYTES for each thread but the caller
    char padding[2 * CACHE_LINE]
    WorkerState workers[MAX_THREADS]    # index 0 is the caller

cdef ThreadPool* current_pool = NULL
cdef int64_t pool_lock = 0              # held while a job runs, and to replace `current_pool`
cdef CpuSet worker_cpus                 # the workers' affinity; if empty, they inherit the caller's


cdef inline void wake_worker(WorkerState* worker) noexcept nogil:
    if atomic_read(&worker.is_asleep) and atomic_swap(&worker.is_asleep, 0):
        PyThread_release_lock(worker.wake_lock)


cdef inline void cancel_sleep(WorkerState* worker) noexcept nogil:
    if not atomic_swap(&worker.is_asleep, 0):
        PyThread_acquire_lock(worker.wake_lock, WAIT_LOCK)      # consume the pending wake signal


cdef inline void wake_children(ThreadPool* pool, int worker_index) noexcept nogil:
    """Wakes the worker's children in a 4-ary tree, because each wake-up takes microseconds."""
    cdef int child
    for child in range(4 * worker_index + 1, min(4 * worker_index + 5, pool.job_threads)):
        wake_worker(&pool.workers[child])


cdef inline char* get_worker_scratch(const ThreadPool* pool, int worker_index) noexcept nogil:
    return pool.scratch + <size_t>(worker_index - 1) * SCRATCH_BYTES


cdef void run_tasks(ThreadPool* pool, int worker_index, char* scratch) noexcept nogil:
    """Runs the worker's own range first, so that successive jobs reuse its cache, and then steals."""
    cdef int offset
    cdef int64_t index
    cdef WorkerState* owner
    for offset in range(pool.job_threads):
        owner = &pool.workers[(worker_index + offset) % pool.job_threads]
        while atomic_read(&owner.next_task) < owner.end_task:
            index = atomic_add(&owner.next_task, 1)
            if index < owner.end_task:
                pool.task(pool.job, index, scratch)


cdef bint join_job(ThreadPool* pool, int worker_index) noexcept nogil:
    """Returns whether a job was open and included this worker."""
    cdef bint is_included = atomic_add(&pool.job_state, 1) & JOB_EPOCH and worker_index < pool.job_threads
    if is_included:
        wake_children(pool, worker_index)
        if get_float_mode() != pool.float_mode:
            set_float_mode(pool.float_mode)
        run_tasks(pool, worker_index, get_worker_scratch(pool, worker_index))
    if atomic_add(&pool.job_state, -1) % (2 * JOB_EPOCH) == 1:
        wake_worker(&pool.workers[0])       # the last worker has left a closed job
    return is_included


cdef void run_worker(void* argument) noexcept nogil:
    cdef ThreadPool* pool = <ThreadPool*>argument
    cdef int worker_index = atomic_add(&pool.last_worker_index, 1) + 1
    cdef WorkerState* worker = &pool.workers[worker_index]
    cdef int64_t epoch, joined_epoch = 0, idle_ns, idle_since = get_time_ns()
    set_thread_affinity(&worker_cpus)
    while not atomic_read(&pool.is_shut_down):
        epoch = atomic_read(&pool.job_state) // JOB_EPOCH
        if epoch != joined_epoch and epoch & 1:
            joined_epoch = epoch
            if join_job(pool, worker_index):
                idle_since = get_time_ns()
            continue
        idle_ns = get_time_ns() - idle_since
        if idle_ns < SPIN_TIMEOUT_NS:
            spin_hint()
        elif idle_ns < YIELD_TIMEOUT_NS:
            yield_thread()
        else:
            atomic_swap(&worker.is_asleep, 1)
            if atomic_read(&pool.job_state) // JOB_EPOCH != epoch or atomic_read(&pool.is_shut_down):
                cancel_sleep(worker)
            elif PyThread_acquire_lock_timed(
                worker.wake_lock, IDLE_TIMEOUT_US if worker_index == 1 else -1, 0
            ):
                idle_since = get_time_ns()
            else:
                cancel_sleep(worker)
                shut_down_if_idle(pool)
    release_pool(pool)


cdef void shut_down_pool(ThreadPool* pool) noexcept nogil:
    """Requires `pool_lock`."""
    global current_pool
    cdef int worker_index
    current_pool = NULL
    atomic_swap(&pool.is_shut_down, 1)
    for worker_index in range(1, pool.size):
        wake_worker(&pool.workers[worker_index])
    release_pool(pool)


cdef void shut_down_if_idle(ThreadPool* pool) noexcept nogil:
    if not atomic_swap(&pool_lock, 1):
        if current_pool == pool:
            shut_down_pool(pool)
        atomic_swap(&pool_lock, 0)


cdef void release_pool(ThreadPool* pool) noexcept nogil:
    """Drops a reference, and frees the pool with the last one."""
    cdef int worker_index
    if atomic_add(&pool.reference_count, -1) > 1:
        return
    for worker_index in range(pool.size):
        if pool.workers[worker_index].wake_lock != NULL:
            PyThread_free_lock(pool.workers[worker_index].wake_lock)
    free_aligned(pool.scratch)
    free_aligned(pool)


cdef ThreadPool* create_pool(int capacity) noexcept nogil:
    """Returns a pool without threads, smaller than `capacity` if memory is short, or NULL."""
    cdef ThreadPool* pool = <ThreadPool*>allocate_aligned(sizeof(ThreadPool), 2 * CACHE_LINE)
    if pool == NULL:
        return NULL
    memset(pool, 0, sizeof(ThreadPool))
    pool.capacity = pool.size = capacity
    pool.reference_count = 1
    while pool.size > 1:
        pool.scratch = <char*>allocate_scratch(<size_t>(pool.size - 1) * SCRATCH_BYTES)
        if pool.scratch != NULL:
            return pool
        pool.size //= 2
    release_pool(pool)
    return NULL


cdef bint start_worker(ThreadPool* pool, int worker_index) noexcept nogil:
    """Creates the worker's lock and, unless it is the caller, its thread. Returns whether that succeeded."""
    cdef PyThread_type_lock lock = PyThread_allocate_lock()
    if lock == NULL:
        return False
    PyThread_acquire_lock(lock, WAIT_LOCK)
    pool.workers[worker_index].wake_lock = lock
    if worker_index == 0:
        return True
    atomic_add(&pool.reference_count, 1)
    if PyThread_start_new_thread(run_worker, pool) != <unsigned long>-1:
        return True
    atomic_add(&pool.reference_count, -1)
    PyThread_free_lock(lock)
    return False


cdef ThreadPool* start_pool(int capacity) noexcept nogil:
    """Starts as many of `capacity - 1` workers as the system allows. Returns NULL if that is none."""
    cdef ThreadPool* pool = create_pool(capacity)
    cdef int size = 0
    if pool == NULL:
        return NULL
    while size < pool.size and start_worker(pool, size):
        size += 1
    pool.size = size
    if size > 1:
        return pool
    release_pool(pool)
    return NULL


cdef void close_job(ThreadPool* pool) noexcept nogil:
    """Stops workers from joining the job, and waits for those that have joined."""
    cdef WorkerState* caller = &pool.workers[0]
    if atomic_add(&pool.job_state, JOB_EPOCH) % JOB_EPOCH == 0:
        return
    cdef int64_t start = get_time_ns()
    while atomic_read(&pool.job_state) % JOB_EPOCH:
        if get_time_ns() - start < JOIN_SPIN_TIMEOUT_NS:
            spin_hint()
            continue
        atomic_swap(&caller.is_asleep, 1)
        if atomic_read(&pool.job_state) % JOB_EPOCH:
            PyThread_acquire_lock(caller.wake_lock, WAIT_LOCK)
        else:
            cancel_sleep(caller)


cdef void partition_tasks(
    ThreadPool* pool, TaskFunction task, void* job, int64_t count, int threads
) noexcept nogil:
    cdef int worker_index
    threads = min(threads, pool.size)
    for worker_index in range(threads):
        pool.workers[worker_index].next_task = count * worker_index // threads
        pool.workers[worker_index].end_task = count * (worker_index + 1) // threads
    pool.task = task
    pool.job = job
    pool.job_threads = threads
    pool.float_mode = get_float_mode()


cdef bint try_run_on_pool(
    Workspace* workspace, TaskFunction task, void* job, Py_ssize_t count, int threads
) noexcept nogil:
    """Runs the job and returns True, unless no worker can be started. Requires `pool_lock`."""
    global current_pool
    if current_pool != NULL and current_pool.capacity < threads:
        shut_down_pool(current_pool)
    if current_pool == NULL:
        current_pool = start_pool(max(workspace.threads, threads))
    if current_pool == NULL:
        return False
    partition_tasks(current_pool, task, job, count, threads)
    atomic_add(&current_pool.job_state, JOB_EPOCH)
    wake_children(current_pool, 0)
    run_tasks(current_pool, 0, workspace.scratch)
    close_job(current_pool)
    return True


def set_worker_affinity(cpus):
    """Sets the CPU indices on which workers that start later may run. If empty, they inherit them."""
    memset(&worker_cpus, 0, sizeof(CpuSet))
    for cpu in cpus:
        add_cpu(&worker_cpus, cpu)
