# Records when each phase of a training step and each parallel task runs, for profiling.
#
# A traced workspace may claim more threads than it has. Kernels then divide their work as they would
# on such a machine, and the available threads run those tasks.

from cpython.time cimport monotonic_ns
from libc.stdint cimport int64_t

from runtime.interface cimport TaskFunction, Workspace
from runtime.parallel cimport TaskSet, run_parallel

cdef enum:
    GATHER_PHASE = -1           # the other phases are the program's step indices
    UPDATE_PHASE = -2
    PHASE_EVENT = -1            # in place of a task index
    JOB_EVENT = -2

# A phase's start, a parallel job, or one task of the last job.
cdef struct TraceEvent:
    int64_t phase
    int64_t task
    int64_t threads             # a job's requested count, or an identifier of a task's thread
    int64_t start_ns
    int64_t stop_ns

cdef struct Trace:
    Workspace workspace         # first, so that the parallel-for finds the trace from its workspace
    Workspace* real_workspace
    TraceEvent* events
    Py_ssize_t event_count
    Py_ssize_t capacity
    int64_t phase

cdef struct TracedJob:
    TaskFunction task
    void* job
    TraceEvent* events
    int64_t phase


cdef void traced_task(void* shared_job, Py_ssize_t index, char* scratch) noexcept nogil:
    cdef const TracedJob* job = <TracedJob*>shared_job
    cdef int64_t start_ns = monotonic_ns()
    job.task(job.job, index, scratch)
    job.events[index] = TraceEvent(job.phase, index, <int64_t><size_t>scratch, start_ns, monotonic_ns())


cdef void traced_parallel_for(
    Workspace* workspace, TaskFunction task, void* job, Py_ssize_t count, int threads
) noexcept nogil:
    cdef Trace* trace = <Trace*>workspace
    cdef Workspace* real_workspace = trace.real_workspace
    cdef TraceEvent* event = trace.events + trace.event_count
    cdef TracedJob traced = TracedJob(task, job, event + 1, trace.phase)
    if min(threads, count) < 2 or trace.event_count + 1 + count > trace.capacity:
        run_parallel(real_workspace, TaskSet(task, job, count), 1)
        return
    trace.event_count += 1 + count
    event[0] = TraceEvent(trace.phase, JOB_EVENT, threads, monotonic_ns(), 0)
    run_parallel(real_workspace, TaskSet(traced_task, &traced, count), min(threads, real_workspace.threads))
    event.stop_ns = monotonic_ns()


cdef Trace make_trace(Workspace* workspace, TraceEvent* events, Py_ssize_t capacity) noexcept nogil:
    cdef Trace trace = Trace(workspace[0], workspace, events, 0, capacity, 0)
    trace.workspace.parallel_for = traced_parallel_for
    return trace


cdef inline void trace_phase(Workspace* workspace, int64_t phase) noexcept nogil:
    """Does nothing unless `workspace` is a trace's."""
    cdef Trace* trace = <Trace*>workspace
    if workspace.parallel_for == traced_parallel_for and trace.event_count < trace.capacity:
        trace.phase = phase
        trace.events[trace.event_count] = TraceEvent(phase, PHASE_EVENT, 0, monotonic_ns(), 0)
        trace.event_count += 1
