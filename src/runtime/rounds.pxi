# Runs the same tasks for many rounds, with a barrier between rounds, inside one parallel job.
#
# A job's dispatch takes about ten transfers of a cache line between cores, and this barrier takes two.
# Like a job, a round only waits for tasks that have started: the other threads steal a late thread's.

from runtime.interface cimport CACHE_LINE, MAX_ROUND_TASKS, RoundFunction, Workspace
from runtime.parallel cimport Range, partition_range
# requires: runtime/thread_pool.pxi

cdef enum:
    STEAL_TIMEOUT_NS = 2000

# Separate lines, so that polling `finished` does not delay the owner's next claim.
cdef struct RoundTaskState:
    char claimed_padding[2 * CACHE_LINE - 8]
    int64_t claimed                     # the number of rounds that have started,
    char finished_padding[2 * CACHE_LINE - 8]
    int64_t finished                    # and that have finished

cdef struct RoundsJob:
    RoundFunction task
    void* job
    int task_count
    int threads
    int64_t round_count                 # INT64_MAX until a task returns False
    RoundTaskState states[MAX_ROUND_TASKS]
    char padding[2 * CACHE_LINE]


cdef bint try_run_round_task(RoundsJob* rounds, int index, int64_t round_index, int thread) noexcept nogil:
    """Returns False if another thread has claimed the task."""
    cdef RoundTaskState* state = &rounds.states[index]
    if atomic_read(&state.claimed) != round_index:
        return False
    if not atomic_compare_swap(&state.claimed, round_index, round_index + 1):
        return False
    if not rounds.task(rounds.job, index, thread):
        atomic_swap(&rounds.round_count, round_index + 1)
    atomic_release(&state.finished, round_index + 1)
    return True


cdef bint finish_round_task(
    RoundsJob* rounds, int index, int64_t round_index, int thread, int64_t steal_timeout_ns
) noexcept nogil:
    """Waits for the task, or runs it if it has not started by the timeout. Returns whether it did."""
    cdef int64_t elapsed_ns, start_ns = 0
    cdef bint is_claimed = False
    while atomic_read(&rounds.states[index].finished) <= round_index:
        start_ns = start_ns or get_time_ns()
        elapsed_ns = get_time_ns() - start_ns
        if not is_claimed and elapsed_ns >= steal_timeout_ns:
            if try_run_round_task(rounds, index, round_index, thread):
                return True
            is_claimed = True
        if elapsed_ns < JOIN_SPIN_TIMEOUT_NS:
            spin_hint()
        else:
            yield_thread()
    return False


cdef void run_rounds_thread(void* job, Py_ssize_t thread, char* scratch) noexcept nogil:
    cdef RoundsJob* rounds = <RoundsJob*>job
    cdef Range own = partition_range(rounds.task_count, 1, rounds.threads, thread)
    cdef int64_t round_index = 0
    cdef int offset, index
    cdef bint has_stolen = False, steals_at_once
    while round_index < atomic_read(&rounds.round_count):
        for index in range(own.start, own.stop):
            try_run_round_task(rounds, index, round_index, thread)
        steals_at_once, has_stolen = has_stolen, False
        for offset in range(rounds.task_count):
            index = (own.stop + offset) % rounds.task_count
            has_stolen |= finish_round_task(
                rounds, index, round_index, thread, 0 if steals_at_once else STEAL_TIMEOUT_NS
            )
        # A thread that was late skips to the last round that it knows to have started.
        round_index = max(round_index + 1, atomic_read(&rounds.states[own.start].claimed) - 1)


cdef void run_rounds(
    Workspace* workspace, RoundFunction task, void* job, int task_count, int threads
) noexcept nogil:
    cdef RoundsJob rounds
    cdef int index
    rounds.task, rounds.job, rounds.task_count, rounds.threads = task, job, task_count, threads
    rounds.round_count = INT64_MAX
    for index in range(task_count):
        rounds.states[index].claimed = rounds.states[index].finished = 0
    workspace.parallel_for(workspace, run_rounds_thread, &rounds, threads, threads)
